"""Choose how to solve a large sparse model, by trying the cheapest ways first.

1. If every move is between states with nearby numbers, elimination is exact and takes linear time.
2. Policy iteration by sweeps, in the user's order, suits a model that mixes fast.
3. Otherwise the states are renumbered and swept outwards, which solves a model with a goal.
4. Policy iteration goes on from there, by multigrid or, failing that, by sparse LU.
5. Where rounding defeats those, elimination may still succeed, since it never subtracts.
"""

import contextlib
from collections.abc import Callable

import numpy as np

from posterity._core.blas import one_blas_thread
from posterity._core.errors import ConvergenceError
from posterity._core.jit import kernel
from posterity.mdp.objectives import AverageReward, Discounted, Horizon, Objective
from posterity.mdp.tabular import Tabular
from posterity.solvers.average import NEARLY_UNDISCOUNTED
from posterity.solvers.elimination import MAX_CELLS, envelope_of
from posterity.solvers.large import long_run
from posterity.solvers.large.discounted import (
    Answer,
    PolicyIteration,
    backward_induction,
    discounted,
)
from posterity.solvers.large.linear import Method, Methods
from posterity.solvers.large.ordering import (
    banded_order,
    best_rewards,
    likely_order,
    renumbered,
    windowed_values,
)
from posterity.solvers.large.workers import Workers

_NARROW = 12  # the longest move, in state numbers, at which elimination is quickest
_QUICK_ITERATIONS, _MOST_ITERATIONS = 16, 10_000
# Each layer cuts the graph in two, and LU makes such cuts dense. Beyond these it could take hours.
_FEW_STATES, _WIDEST_LAYER = 5000, 3000

Eliminate = Callable[[Tabular], Answer]
"""The solver for small models, which raises `ConvergenceError` if it cannot certify an answer."""


@one_blas_thread
def solve_large(
    model: Tabular,
    objective: Objective,
    tolerance: float,
    workers: Workers,
    eliminate: Eliminate,
    start: np.ndarray | None = None,
) -> Answer:
    """Solve a model with sparse rows, exactly or to within `tolerance`, perhaps from a guess."""
    if isinstance(objective, Horizon):
        return backward_induction(model, objective, workers)
    if _is_within_band(model, _NARROW):
        with contextlib.suppress(ConvergenceError):
            return eliminate(model)
    with contextlib.suppress(ConvergenceError):
        methods = Methods(workers, Method.UNPRECONDITIONED, Method.GAUSS_SEIDEL)
        return _iterate(model, objective, tolerance, start, methods, _QUICK_ITERATIONS)
    with contextlib.suppress(ConvergenceError):
        order, layers = likely_order(model)
        ordered = renumbered(model, order)
        if _is_within_band(ordered, _NARROW):
            with contextlib.suppress(ConvergenceError):
                return _restored(eliminate(ordered), order)
        return _restored(_solve_ordered(ordered, layers, objective, tolerance, workers), order)

    if _envelope_fits(banded := renumbered(model, order := banded_order(model))):
        return _restored(eliminate(banded), order)
    if _envelope_fits(model):
        return eliminate(model)
    raise ConvergenceError("The model is too large for elimination.")


def _restored(answer: Answer, order: np.ndarray) -> Answer:
    """The answer for a renumbered model, in the original numbers."""
    policy, values = np.empty_like(answer.policy), np.empty_like(answer.values)
    policy[:, order], values[:, order] = answer.policy, answer.values
    return Answer(policy, values, answer.error_bound)


def _solve_ordered(
    model: Tabular, layers: np.ndarray, objective: Objective, tolerance: float, workers: Workers
) -> Answer:
    is_average = isinstance(objective, AverageReward)
    discount = NEARLY_UNDISCOUNTED if is_average else _first_discount(model, objective)
    values = windowed_values(model, layers, discount, workers)
    can_factorise = len(values) <= _FEW_STATES or np.diff(layers).max() <= _WIDEST_LAYER
    last = Method.FACTORISATION if can_factorise else Method.LONG_MULTIGRID
    methods = Methods(workers, Method.GAUSS_SEIDEL, last)
    return _iterate(model, objective, tolerance, values, methods, _MOST_ITERATIONS)


def _iterate(
    model: Tabular,
    objective: Objective,
    tolerance: float,
    start: np.ndarray | None,
    methods: Methods,
    most: int,
) -> Answer:
    discount = _first_discount(model, objective)
    iteration = PolicyIteration(model, discount, start, methods)
    if isinstance(objective, Discounted):
        return discounted(iteration, tolerance, most)
    if isinstance(objective, AverageReward):
        return long_run.average_reward(model, iteration, tolerance, methods, most)
    return long_run.until_terminal(model, iteration, tolerance, methods, most)


def _first_discount(model: Tabular, objective: Objective) -> float:
    """That under which to look for a policy: 1 only where the Bellman equation has one solution."""
    if isinstance(objective, Discounted):
        return objective.discount
    rewards = best_rewards(model)
    if isinstance(objective, AverageReward):
        return 1.0 if rewards.min() > -np.inf else NEARLY_UNDISCOUNTED
    return 1.0 if rewards.max() < 0 else NEARLY_UNDISCOUNTED


def _envelope_fits(model: Tabular) -> bool:
    """Whether elimination has room for the chain of each state's first action."""
    policy = np.where(model.allowed.any(axis=1), model.allowed.argmax(axis=1), -1)
    return _envelope_cells(model, policy.astype(np.int32)) <= MAX_CELLS


@kernel(allocates=True)
def _envelope_cells(model: Tabular, policy: np.ndarray) -> int:
    return envelope_of(model, policy).cells


@kernel
def _is_within_band(model: Tabular, width: int) -> bool:
    states, actions = model.rewards.shape
    offsets, successors, _ = model.rows
    for state in range(states):
        for position in range(offsets[state * actions], offsets[(state + 1) * actions]):
            if abs(successors[position] - state) > width:
                return False
    return True
