"""The built-in environments. Each is a model that brings its own objective."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from posterity._core.errors import InputError, one_of, positive_number, whole_number
from posterity._core.options import call_with_options, parse_options
from posterity._core.randomness import generator
from posterity._core.types import Seed
from posterity.environments import published, small_models
from posterity.environments.families import glucose, river, toy
from posterity.mdp.finite import MDP
from posterity.mdp.objectives import AverageReward, Horizon

MAX_DENSE_CELLS = 250_000_000
_SPARSE_FROM = 32  # states
_RANDOM_SPARSE_FROM = 500  # states, where the concentrations of a row add up to 2 or less
_NEGLIGIBLE = 1e-18  # a probability that rounding would lose beside the rest of its row


def riverswim(states: int = 6, unreachable: int = 0) -> MDP:
    """RiverSwim (Strehl and Littman 2008), with the probabilities of Osband et al. (2013).

    Swimming left always works, and pays .005 at the first state. Swimming right is slow, and pays
    1 at the last. The horizon is 4 steps for each move across the river: 20 for 6 states.
    `unreachable` adds states that nothing leads to, for which an agent may search for ever.

    Example:
        >>> import posterity as po
        >>> river = po.riverswim()
        >>> river, river.objective
        (MDP(6 states, 2 actions), Horizon(steps=20))
    """
    states = whole_number("states", states, least=2, most=1_000_000)
    size = states + whole_number("unreachable", unreachable, least=0, most=1_000_000)
    index, spare = np.arange(states), np.arange(2 * states, 2 * size)
    back, forward = np.maximum(index - 1, 0), np.minimum(index + 1, states - 1)
    right = np.tile([0.05, 0.6, 0.35], (states, 1))
    right[0], right[-1] = (0, 0.4, 0.6), (0.4, 0.6, 0)
    rewards = np.zeros((size, 2))
    rewards[0, 0], rewards[states - 1, 1] = 0.005, 1
    transitions = _transitions(
        size,
        pairs=np.r_[spare, 2 * index, np.repeat(2 * index + 1, 3)],
        successors=np.r_[0 * spare, back, np.column_stack([back, index, forward]).ravel()],
        probabilities=np.append(np.ones(len(spare) + states), right),
    )
    return MDP(transitions, rewards, actions=["left", "right"], objective=Horizon(4 * (states - 1)))


def deepsea(size: int = 8, seed: Seed = 0, stochastic: bool = False) -> MDP:
    """DeepSea (Osband et al. 2019) on its reachable cells, numbered row by row.

    Each step descends a row, and moves left for free or right at a cost of .01/`size`. Only going
    right `size` times finds the treasure of 1. `seed` decides which action is right in each cell.

    If it is `stochastic` (Osband et al. 2020), a move right fails with probability 1/`size`, and
    rewards at the two ends of the last row have Gaussian noise of standard deviation 1.
    """
    size = whole_number("size", size, most=1000)
    rows, columns = (index[:, None] for index in np.tril_indices(size))
    is_last = rows == size - 1
    goes_right = generator(seed).integers(2, size=(len(rows), 1)) == np.arange(2)
    next_row = (rows + 1) * (rows + 2) // 2
    moved = np.where(is_last, 0, next_row + np.maximum(columns + np.where(goes_right, 1, -1), 0))
    sunk = np.where(is_last, 0, next_row + columns).repeat(2)
    fails = (goes_right & ~is_last).ravel() * (1 / size if stochastic else 0)
    pairs, risky = np.arange(moved.size), np.flatnonzero(fails)
    transitions = _transitions(
        len(rows),
        pairs=np.r_[pairs, risky],
        successors=np.r_[moved.ravel(), sunk[risky]],
        probabilities=np.r_[1 - fails, fails[risky]],
    )
    rewards = goes_right * ((columns == size - 1) - 0.01 / size)
    noise = (is_last & np.isin(columns, (0, size - 1))) * np.ones(2) if stochastic else None
    return MDP(transitions, rewards, reward_noise=noise, objective=Horizon(size))


def random_mdp(
    states: int = 10, actions: int = 5, concentration: float | None = None, seed: Seed = 0
) -> MDP:
    """Dirichlet(`concentration`) rows, 1/S by default, and Bernoulli rewards with uniform means.

    The horizon is 20. Large rows of so little concentration are kept sparse.
    """
    states, actions = whole_number("states", states), whole_number("actions", actions)
    whole_number("states² × actions", states**2 * actions, most=MAX_DENSE_CELLS)
    if concentration is None:
        concentration = 1 / states
    rng = generator(seed)
    concentrations = np.full(states, positive_number("concentration", concentration))
    if states >= _RANDOM_SPARSE_FROM and concentration * states <= 2:
        blocks = (rng.dirichlet(concentrations, actions) for _ in range(states))
        transitions = sparse.vstack([sparse.csr_array(b * (b > _NEGLIGIBLE)) for b in blocks])
    else:
        transitions = rng.dirichlet(concentrations, (states, actions))
    rewards = rng.random((states, actions))
    return MDP(transitions, rewards, reward_noise="bernoulli", objective=Horizon(20))


def one_goal(seed: Seed = 0) -> MDP:
    """Dirichlet(.3) rows on 10 states. Only the last pays, so all the noise is in the moves."""
    rewards = np.zeros((10, 5))
    rewards[-1] = 1
    return MDP(random_mdp(10, 5, 0.3, seed).transitions, rewards, objective=AverageReward())


def _transitions(
    states: int, pairs: np.ndarray, successors: np.ndarray, probabilities: np.ndarray
) -> Any:
    matrix = sparse.coo_array((probabilities, (pairs, successors)), (2 * states, states))
    return matrix if states >= _SPARSE_FROM else matrix.toarray().reshape(states, 2, states)


BUILT_IN: dict[str, Callable[..., Any]] = {
    "riverswim": riverswim,
    "deepsea": deepsea,
    "random": random_mdp,
    "sixarms": published.sixarms,
    "garnet": published.garnet,
    "bandit": published.bandit,
    "blackjack": published.blackjack,
    "icu-sepsis": published.icu_sepsis,
    "toy": toy,
    "river": river,
    "glucose": glucose,
    "one-goal": one_goal,
    "lake": small_models.lake,
    "maze": small_models.maze,
    "rooms": small_models.rooms,
    "marsh": small_models.marsh,
    "door": small_models.door,
    "lottery": small_models.lottery,
    "chain": small_models.chain,
    "lock": small_models.lock,
    "gambler": small_models.gambler,
    "inventory": small_models.inventory,
    "queue": small_models.queue,
    "repair": small_models.repair,
    "clinic": small_models.clinic,
    "booking": small_models.booking,
    "fishery": small_models.fishery,
    "battery": small_models.battery,
    "habit": small_models.habit,
}


def is_built_in(name: str) -> bool:
    """Whether text such as "random:states=100" names a built-in environment."""
    return name.partition(":")[0].strip().lower() in BUILT_IN


def environment(name: str, **options: Any) -> Any:
    """A built-in environment by name.

    Args:
        name: such as "riverswim" or, with options, "random:states=100,actions=10".
        options: those of the named environment.

    Returns:
        An `MDP`, or for "glucose" a `ContinuousMDP`. It has an objective of its own.

    Example:
        >>> import posterity as po
        >>> po.environment("random:states=100", actions=10)
        MDP(100 states, 10 actions)
    """
    if not isinstance(name, str):
        raise InputError(f"An environment's name is text, not {name!r}.")
    name, written = parse_options(name)
    if name.lower() in ("soccer", "coordination", "random-game"):
        raise InputError(f"{name} is a game. Make it with po.{name.lower().replace('-', '_')}().")
    return call_with_options(name, one_of("environment", name, BUILT_IN), written | options)


def environment_per_run(name: str) -> MDP | Callable[[np.random.Generator], MDP]:
    """A built-in, or its maker if it is random and `name` fixes no seed."""
    built_in, options = parse_options(name)
    make = one_of("environment", built_in, BUILT_IN)
    if "seed" in options or "seed" not in inspect.signature(make).parameters:
        return environment(name)
    return lambda rng: environment(name, seed=rng)
