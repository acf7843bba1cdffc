"""Li and Laber's (2019) examples: the toy, their RiverSwim, and patients with type 1 diabetes."""

import numpy as np

from posterity._core.errors import one_of, probability
from posterity._core.types import Start
from posterity.mdp.columns import ColumnSpace, Variables
from posterity.mdp.continuous import ContinuousMDP
from posterity.mdp.finite import MDP
from posterity.mdp.objectives import Discounted, Horizon


def toy_model(theta1: float, theta2: float) -> tuple[np.ndarray, np.ndarray]:
    """The transitions and rewards of `toy`, as a parametric prior takes them."""
    to_second = np.array([[1 - theta2, theta2], [1 - theta1, theta1]])
    return np.stack([1 - to_second, to_second], axis=2), np.array([[2, 1.5], [0.5, 1]])


def toy(theta1: float = 0.2, theta2: float = 0.4) -> MDP:
    """Li and Laber's toy example: two states, two actions, and a discount of .25."""
    arrays = toy_model(probability("theta1", theta1), probability("theta2", theta2))
    return MDP(*arrays, objective=Discounted(0.25))


def river_model(theta: float, slips: bool = True) -> tuple[np.ndarray, np.ndarray]:
    """The transitions and rewards of `river`, as a parametric prior takes them."""
    here = np.eye(6)
    left, right = here[[0, 0, 1, 2, 3, 4]], here[[1, 2, 3, 4, 5, 5]]
    rewards = np.zeros((6, 2))
    rewards[0, 0], rewards[5, 1] = 2, 10
    swim = theta * right + (1 - theta) * (left if slips else here)
    return np.stack([left, swim], axis=1), rewards


def river(theta: float = 0.5, start: Start = 1, failure: str = "slip") -> MDP:
    """Li and Laber's RiverSwim, on states 1 to 6, with a discount of .99.

    A move right works with probability `theta`. If it fails the swimmer slips left, which is what
    their table fits, or with `failure="stay"` stays, which is what their text says.
    """
    slips = one_of("failure", failure, {"slip": True, "stay": False})
    return MDP(
        *river_model(probability("theta", theta), slips),
        start,
        states=range(1, 7),
        actions=["left", "right"],
        objective=Discounted(0.99),
    )


INTERCEPT = 10.0
COEFFICIENTS = {
    "glucose": 0.9,
    "diet": 0.1,
    "exercise": -0.01,
    "glucose[-1]": 0.0,
    "diet[-1]": 0.1,
    "exercise[-1]": -0.01,
    "action[-1]": -10.0,
    "action": -4.0,
}
NOISE_SD = 5.0

_SPACE = ColumnSpace.of(
    Variables(["glucose", "diet", "exercise"], lags=1, inputs=["diet", "exercise"]), 2
)
_SLOPES = np.array([COEFFICIENTS[column] for column in _SPACE.variables.columns])


def glucose(patients: int = 70, horizon: int = 50) -> ContinuousMDP:
    """A cohort whose glucose follows an AR(2) process. Action 1 gives insulin.

    It is a simulation, and not dosing advice. Agents are told the reward and the form of the
    regression, but none of its coefficients.
    """
    return ContinuousMDP(
        _SPACE.variables,
        _SPACE.actions,
        _dynamics,
        _rewards,
        _start,
        objective=Horizon(horizon),
        subjects=patients,
        features=tuple(COEFFICIENTS),
        density=lambda states, actions: (_expected(states, actions), NOISE_SD**2),
    )


def _expected(states: np.ndarray, actions: np.ndarray) -> np.ndarray:
    return INTERCEPT + states @ _SLOPES + COEFFICIENTS["action"] * actions


def _diet_and_exercise(count: int, rng: np.random.Generator) -> np.ndarray:
    return rng.normal(0, 10, (count, 2)) * (rng.random((count, 2)) < 0.6)


def _dynamics(states: np.ndarray, actions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    level = _expected(states, actions) + NOISE_SD * rng.standard_normal(len(states))
    return np.column_stack([level, _diet_and_exercise(len(states), rng)])


def _rewards(states: np.ndarray, actions: np.ndarray, next_states: np.ndarray) -> np.ndarray:
    level = next_states[:, 0]
    too_low = -0.005 * level**2 + 0.95 * level - 45
    return np.where(level < 70, too_low, -0.0002 * level**2 + 0.022 * level - 0.5)


def _start(count: int, rng: np.random.Generator) -> np.ndarray:
    """Lags begin equal to the current values, and one unscored random step sets them apart."""
    values = np.column_stack([rng.normal(250, 25, count), _diet_and_exercise(count, rng)])
    earlier, actions = rng.integers(2, size=(2, count))
    states = np.column_stack([values, values, earlier])
    return _SPACE.advance(states, actions, _dynamics(states, actions, rng))
