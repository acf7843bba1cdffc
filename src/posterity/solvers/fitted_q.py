"""Fitted Q iteration (Ernst, Geurts and Wehenkel 2005), with any scikit-learn regressor."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from posterity._core.errors import InputError, whole_number
from posterity._core.randomness import generator
from posterity._core.types import LabelSet, Seed
from posterity.mdp.columns import ColumnSpace, Variables
from posterity.mdp.continuous import Policy, Simulator, continuing_rollout
from posterity.mdp.objectives import Objective, checked_objective, discount_of, horizon_of
from posterity.mdp.trajectories import Trajectories
from posterity.solvers.fitted_values import plan_index

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator

MAX_TUPLES = 10_000_000
_PATH_LENGTH = 30


@dataclass(frozen=True, eq=False, repr=False)
class RegressorPolicy(Policy):
    """Greedy in Q-values that regressors predict."""

    space: ColumnSpace
    regressors: list[Any]  # of Q, by the steps left − 1
    horizon: int
    discount: float
    tuples: Trajectories
    seeds: list[int]  # one for each iteration

    def choose(self, states: np.ndarray, stage: int) -> np.ndarray:
        regressor = self.regressors[plan_index(self.horizon, stage, len(self.regressors))]
        return _q(regressor, self.space, states).argmax(axis=0)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """A regressor is code, so what is stored is all that is needed to fit it again."""
        numbers = {name: np.array(getattr(self, name)) for name in ("horizon", "discount", "seeds")}
        return self.tuples.to_arrays() | numbers


@dataclass(frozen=True)
class FittedQ:
    """Regress reward + discount × the next state's best Q on the state and action, repeatedly.

    Args:
        regressor: it is cloned for each fit. By default a random forest of `trees` trees.
        iterations: how many steps the policy looks ahead.
        tuples: how many transitions are simulated, by random actions.
        trees: the size of the default forest.

    Example:
        >>> import posterity as po
        >>> planner = po.FittedQ(iterations=3, tuples=500)
        >>> policy = po.plan(po.glucose(), po.Discounted(0.9), planner=planner)
        >>> policy([300, 0, 0, 300, 0, 0, 0])
        1

    References:
        Ernst, Geurts and Wehenkel (2005), Tree-based batch mode reinforcement learning.
    """

    regressor: "BaseEstimator | None" = None
    iterations: int = 5
    tuples: int = 2100
    trees: int = 10

    def __post_init__(self) -> None:
        for name in ("iterations", "tuples", "trees"):
            object.__setattr__(self, name, whole_number(name, getattr(self, name), most=MAX_TUPLES))
        if self.regressor is not None and not hasattr(self.regressor, "get_params"):
            raise InputError(f"regressor must be one of scikit-learn's, not {self.regressor!r}.")

    def plan(
        self,
        model: Simulator,
        objective: Objective,
        rng: np.random.Generator,
        earlier: Policy | None = None,
    ) -> RegressorPolicy:
        """A policy from transitions simulated in `model`. It makes no use of `earlier`."""
        steps = min(horizon_of(objective) or _PATH_LENGTH, _PATH_LENGTH)
        paths, actions = -(-self.tuples // steps), len(model.space.actions)
        tuples = continuing_rollout(
            model, lambda *_: rng.integers(actions, size=paths), paths, steps, rng
        )
        return self.from_transitions(model.space, tuples.rows(slice(self.tuples)), objective, rng)

    replan = plan

    def fit(
        self,
        state: ArrayLike,
        action: ArrayLike,
        reward: ArrayLike,
        next_state: ArrayLike,
        terminated: ArrayLike = False,
        *,
        states: Variables | LabelSet,
        actions: LabelSet,
        objective: Objective,
        rng: Seed = 0,
    ) -> RegressorPolicy:
        """A policy straight from logged transitions, with no model.

        Args:
            state, action, reward, next_state, terminated: a row for each transition.
            states: the variables, as for `ContinuousMDP`.
            actions: their labels, or their number.
            objective: what the policy is to maximise.
            rng: the seed of the regressors.
        """
        space = ColumnSpace.of(states, actions)
        logged = space.trajectories(state, action, reward, next_state, terminated)
        return self.from_transitions(space, logged, checked_objective(objective), generator(rng))

    def from_transitions(
        self,
        space: ColumnSpace,
        tuples: Trajectories,
        objective: Objective,
        rng: np.random.Generator,
    ) -> RegressorPolicy:
        """As `fit`, from transitions that are already encoded."""
        horizon = horizon_of(objective)
        iterations = min(self.iterations, horizon or self.iterations)
        seeds = [int(rng.integers(2**32)) for _ in range(iterations)]
        return self._iterate(space, horizon, discount_of(objective), tuples, seeds)

    def restore(self, space: ColumnSpace, arrays: dict[str, np.ndarray]) -> RegressorPolicy:
        """The policy whose `to_arrays` gave these."""
        tuples, seeds = Trajectories.from_arrays(space, arrays), arrays["seeds"].tolist()
        horizon, discount = int(arrays["horizon"]), float(arrays["discount"])
        return self._iterate(space, horizon, discount, tuples, seeds[: self.iterations])

    def _iterate(
        self,
        space: ColumnSpace,
        horizon: int,
        discount: float,
        tuples: Trajectories,
        seeds: list[int],
    ) -> RegressorPolicy:
        regressors = list[Any]()
        inputs, targets = _inputs(space, tuples.states, tuples.actions), tuples.rewards
        for seed in seeds:
            if regressors:
                ahead = _q(regressors[-1], space, tuples.next_states).max(axis=0)
                targets = tuples.rewards + discount * ahead * ~tuples.terminated
            regressors.append(self._new_regressor(seed).fit(inputs, targets))
        kept = regressors if horizon else regressors[-1:]
        return RegressorPolicy(space, kept, horizon, discount, tuples, seeds)

    def _new_regressor(self, seed: int) -> Any:
        from sklearn.base import clone
        from sklearn.ensemble import RandomForestRegressor

        given = RandomForestRegressor(self.trees) if self.regressor is None else self.regressor
        unseeded = [
            name
            for name, value in given.get_params().items()
            if name.endswith("random_state") and value is None
        ]
        return clone(given).set_params(**dict.fromkeys(unseeded, seed))


def _inputs(space: ColumnSpace, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
    return np.hstack([space.with_indicators(states), space.regressors[actions]])


def _q(regressor: Any, space: ColumnSpace, states: np.ndarray) -> np.ndarray:
    """`[action, state]`."""
    count = len(space.actions)
    inputs = _inputs(space, np.tile(states, (count, 1)), np.arange(count).repeat(len(states)))
    return regressor.predict(inputs).reshape(count, -1)
