"""Average reward, and total reward until a terminal state, in a large model.

A first search finds a policy that is optimal or nearly so. Unless a bound then certifies it, the
multichain policy iteration of `solvers.average` does, with the same improvement steps. It evaluates
a policy in two parts, which its graph tells apart: the recurrent classes, and then the transient
states.
"""

import numpy as np
from scipy.sparse import csgraph

from posterity._core.arrays import frozen
from posterity._core.errors import ConvergenceError
from posterity._core.jit import kernel
from posterity.mdp.tabular import Tabular, state_graph
from posterity.solvers.average import raise_bias, raise_gains
from posterity.solvers.bellman import TIE
from posterity.solvers.large.discounted import (
    EXACT_RESIDUAL,
    EXACT_VALUES,
    Answer,
    PolicyIteration,
    settled,
)
from posterity.solvers.large.iterative import Chain
from posterity.solvers.large.linear import Equations, Method, Methods, largest
from posterity.solvers.large.ordering import best_rewards, matrix_of
from posterity.solvers.until_terminal import extend_to_predecessors, stay_in_free_loops

_LEAK = 1e-11  # makes a recurrent class's equations regular. Only the steps depend on it.
_EXACT_GAIN = 1e-13  # relative to the rewards
_ROUGH, _NEARLY_EXACT = 1e-3, 1e-14  # the share of its residual that an evaluation leaves
_ROUGH_ITERATIONS = 30
_MOST_ITERATIONS = 1000
# The sizes whose rounding `raise_bias` allows for: shares of a state's own bias, which refinement
# leaves exact to a few units in the last place, and of the largest; and a multiple of the rewards.
_OWN_ROUNDING, _SHARED_ROUNDING, _MOST_ROUNDING = 2e-3, 0.1, 1e3


def average_reward(
    model: Tabular, first: PolicyIteration, tolerance: float, methods: Methods, most: int
) -> Answer:
    """Find a policy by at most `most` steps of `first`, and go on from there."""
    first = settled(first, most, lambda found: 0 < _gain_bound(found) <= tolerance)
    policy, bias = first.policy, first.values
    if 0 < (bound := _gain_bound(first)) <= tolerance:
        gains = np.full(len(bias), (first.low + first.high) / 2)
        return Answer(policy[None], np.stack([bias, gains]), bound)
    gains, _, is_resolved = _multichain_iteration(model, policy, bias, methods, _ROUGH_ITERATIONS)
    if not is_resolved:
        raise ConvergenceError("Rounding hides which action is better.")
    return Answer(policy[None], np.stack([bias, gains]))


def _gain_bound(iteration: PolicyIteration) -> float:
    """The optimal gain and the greedy policy's lie in the range of Th − h (Odoni 1969)."""
    return iteration.span + 2 * TIE * iteration.size if iteration.discount == 1 else np.inf


def until_terminal(
    model: Tabular, first: PolicyIteration, tolerance: float, methods: Methods, most: int
) -> Answer:
    """As `average_reward`. It raises where gains and losses may cancel for ever."""
    cost = -best_rewards(model).max()
    first = settled(first, most, lambda found: _total_bound(found, cost) <= tolerance)
    if tolerance < _total_bound(first, cost) < np.inf:
        first.step(min(EXACT_RESIDUAL, EXACT_VALUES * cost / first.size) / 2)
    if (bound := _total_bound(first, cost)) <= tolerance:
        return first.answer(bound)

    states, policy = len(model.rewards), first.policy.copy()
    free, doomed = np.zeros(states), np.zeros(states, bool)
    stay_in_free_loops(model, np.empty(states, np.int32), free)
    recurrent, _ = _recurrent_classes(Equations(model, methods), policy)
    if model.rewards[recurrent, policy[recurrent]].any():
        model, policy, doomed = _without_doomed(model, policy, free)
    totals = np.where(doomed, 0, first.values)
    # Where waiting is free, the errors of rough values would lead to policies that wait for ages.
    rough = _ROUGH_ITERATIONS if cost > 0 else 0
    gains, recurrent, _ = _multichain_iteration(model, policy, totals, methods, rough)
    _account_for_loops(model, policy, recurrent, free > 0, gains, totals)
    totals[doomed], policy[doomed] = -np.inf, first.policy[doomed]
    return Answer(policy[None], totals[None])


def _total_bound(iteration: PolicyIteration, cost: float) -> float:
    """On the error of totals, where every step costs at least `cost`. It is 0 if they are exact.

    A total v then takes at most |v|/c steps. So a Bellman residual d < c leaves the optimal values,
    and the greedy policy's, within |v| d/(c − d) of v.
    """
    if iteration.discount < 1:
        return np.inf
    residual, size = max(iteration.high, -iteration.low), iteration.size
    if residual <= min(TIE * size, EXACT_VALUES * cost - np.spacing(size)):
        return 0.0
    residual += TIE * size
    return 2 * size * residual / (cost - residual) if residual < cost else np.inf


def _account_for_loops(
    model: Tabular,
    policy: np.ndarray,
    recurrent: np.ndarray,
    free: np.ndarray,
    gains: np.ndarray,
    totals: np.ndarray,
) -> None:
    """Make `totals` ∞ where the policy may gain for ever, and check that its other loops pay 0."""
    if len(earning := recurrent[gains[recurrent] > 0]):
        used = np.arange(model.rewards.shape[1]) == policy[:, None]
        reverse = state_graph(matrix_of(model), used).T
        totals[np.isfinite(csgraph.dijkstra(reverse, indices=earning, min_only=True))] = np.inf
    rewards = model.rewards[recurrent, policy[recurrent]]
    never_settles = rewards[~np.isin(recurrent, earning)].any()
    # Policy iteration does not enter a free loop, whose gain only ties.
    misses_a_loop = (totals[free] < -EXACT_VALUES * largest(totals[totals < np.inf])).any()
    if never_settles or misses_a_loop:
        raise ConvergenceError("The totals depend on loops that never end.")


def _without_doomed(
    model: Tabular, policy: np.ndarray, free: np.ndarray
) -> tuple[Tabular, np.ndarray, np.ndarray]:
    """Find the states from which every policy may lose for ever, and make them terminal.

    They are those from which no policy is sure to reach the `free` states, which are terminal or
    can stay in a loop of no reward. Return the model, a policy that is sure to, and their mask.
    """
    (states, actions), scratch = model.rewards.shape, np.empty_like(policy)
    matrix = matrix_of(model)
    doomed, pruned, sure = np.zeros(states, bool), model, policy.copy()
    stay_in_free_loops(model, sure, free)
    while True:
        covered = free.copy()
        extend_to_predecessors(pruned, sure, covered)
        if np.array_equal(covered == 0, doomed):
            break
        marked = model._replace(rewards=(1 - covered)[:, None].repeat(actions, axis=1))
        stay_in_free_loops(marked, scratch, covered)
        doomed = covered == 0
        allowed = model.allowed & (matrix @ doomed == 0).reshape(-1, actions) & ~doomed[:, None]
        pruned = model._replace(allowed=frozen(allowed))
    stays_doomed = (matrix @ ~doomed == 0).reshape(-1, actions) & doomed[:, None]
    if (model.rewards[stays_doomed] > 0).any():  # they might gain for ever
        return model, policy, np.zeros(states, bool)
    sure[doomed] = -1
    return pruned, sure, doomed


def _multichain_iteration(
    model: Tabular, policy: np.ndarray, bias: np.ndarray, methods: Methods, rough_iterations: int
) -> tuple[np.ndarray, np.ndarray, bool]:
    """Improve `policy` and `bias` in place.

    Return the gains, the recurrent states, and whether rounding left every comparison clear.
    """
    methods.last = max(methods.last, Method.LONG_MULTIGRID)  # rather than begin again
    evaluator, gains, changed = _Evaluator(model, methods), np.zeros(len(policy)), True
    tried: set[int] = set()
    for iteration in range(_MOST_ITERATIONS):
        if changed and iteration >= rough_iterations:
            if (key := hash(policy.tobytes())) in tried:  # only rounding can bring one back
                break
            tried.add(key)
        if changed:
            evaluator.follow(policy)
        is_last = not changed
        shrink = _ROUGH if iteration < rough_iterations else _NEARLY_EXACT
        evaluator.evaluate(gains, bias, 0.0 if is_last else shrink)
        gains_differ = bool(np.ptp(gains) > 0)
        if changed := gains_differ and raise_gains(model, policy, gains):
            continue
        # Ties are as wide as those that ended the first search, if the rewards can bear that.
        least = min(_SHARED_ROUNDING * largest(bias), _MOST_ROUNDING * evaluator.scale)
        sizes = np.maximum(_OWN_ROUNDING * np.abs(bias), least)
        unclear = np.ones(model.allowed.size, bool)
        changed, is_resolved = raise_bias(model, policy, gains, gains_differ, bias, sizes, unclear)
        if is_last and not changed:
            return gains, evaluator.recurrent, is_resolved
    raise ConvergenceError("The policy did not settle.")


class _Evaluator:
    """The gains and the bias of one policy."""

    def __init__(self, model: Tabular, methods: Methods) -> None:
        self._model = model
        self._within, self._before = Equations(model, methods), Equations(model, methods)

    def follow(self, policy: np.ndarray) -> None:
        """Take up this policy, until it changes."""
        model, self._policy = self._model, policy
        self._longest: float | None = None
        self.recurrent, classes = _recurrent_classes(self._before, policy)
        is_transient = policy >= 0
        is_transient[self.recurrent] = False
        self._transient, self._ends = np.flatnonzero(is_transient), (policy < 0).any()
        self._rewards = model.rewards[np.arange(len(policy)), policy] * (policy >= 0)
        self.scale = largest(self._rewards)
        if len(self.recurrent):
            self._within.follow(policy, self.recurrent, 1.0)
            self._within.chain.leaks[:] = _LEAK
            _, firsts, places = np.unique(classes, return_index=True, return_inverse=True)
            self._references = firsts[places]  # one state stands for each class
        if len(self._transient):
            self._before.follow(policy, self._transient, 1.0)

    def evaluate(self, gains: np.ndarray, bias: np.ndarray, shrink: float) -> None:
        """Improve both in place, to `shrink` times their residual or, at 0, until exact."""
        recurrent, transient, scale = self.recurrent, self._transient, self.scale
        if len(recurrent):
            own = bias[recurrent]
            found = self._long_run_mean(self._rewards[recurrent], own, shrink)
            if not shrink:
                own -= self._long_run_mean(own, np.zeros(len(own)), EXACT_VALUES / 10)
            gains[recurrent], bias[recurrent] = _merged(found, _EXACT_GAIN * scale), own
        if not len(transient):
            return

        steps = 1.0 if shrink else self._longest_stay()
        reachable = np.unique(np.append(gains[recurrent], [0.0] * int(self._ends)))
        if len(reachable) == 1:
            gains[transient] = reachable[0]
        else:
            self._solve_transient(gains, 0.0, 0.0, _EXACT_GAIN / 10 / self._longest_stay())
            gains[transient] = _merged(gains[transient], _EXACT_GAIN * scale, reachable)
        right = self._rewards[transient] - gains[transient]
        self._solve_transient(bias, right, shrink, min(EXACT_RESIDUAL, EXACT_VALUES / steps))

    def _longest_stay(self) -> float:
        """A bound on the expected steps among the transient states, which multiply a residual."""
        if self._longest is None:
            steps = np.zeros(len(self._transient))
            self._before.refine(steps, np.ones(len(steps)), 0.5)
            self._longest = 2 * float(steps.max())
        return self._longest

    def _solve_transient(
        self, values: np.ndarray, right: np.ndarray | float, shrink: float, exact_share: float
    ) -> None:
        """Solve x = `right` + Px at the transient states, given `values` at the others."""
        residual, start_size = np.empty(len(self._transient)), largest(values)
        _drifts(self._model, self._policy, self._transient, values, residual)
        residual += right
        own, size = values[self._transient], max(start_size, largest(residual))
        self._before.refine(own, residual, max(shrink * largest(residual), exact_share * size))
        values[self._transient] = own
        if not shrink and largest(values) < start_size / 4:  # so the goal was too coarse
            values[self._transient] = 0
            self._solve_transient(values, right, shrink, exact_share)

    def _long_run_mean(self, quantity: np.ndarray, bias: np.ndarray, shrink: float) -> np.ndarray:
        """That of `quantity` in each recurrent state's class. Its `bias` is improved in place.

        With a leak ε, the step for a residual is its mean/ε + its bias + O(ε), so it gives both.
        """
        equations, references = self._within, self._references
        bias *= quantity.any()  # steps would only ever approach a bias of 0
        residual = quantity + _LEAK * bias - equations.image(bias)
        means = residual[references]
        residual -= means

        def take(step: np.ndarray, _: bool) -> None:
            shared = step[references]
            step -= shared
            np.add(bias, step, out=bias)
            np.add(means, _LEAK * shared, out=means)
            np.add(residual, _LEAK * (step - shared) - equations.image(step), out=residual)

        goal = max(shrink * largest(residual), _EXACT_GAIN / 2 * largest(quantity))
        equations.reduce(residual, goal, take)
        return means


def _merged(gains: np.ndarray, error: float, known: np.ndarray | None = None) -> np.ndarray:
    """Make gains equal to one another, or to 0 or one of the `known`, if within `error` of it."""
    if known is None:
        distinct = np.unique(gains[np.abs(gains) > 2 * error])
        known = np.union1d(distinct[np.diff(distinct, prepend=-np.inf) > error], [0.0])
    nearest = known[np.searchsorted((known[1:] + known[:-1]) / 2, gains)]
    return np.where(np.abs(nearest - gains) <= 2 * error, nearest, gains)


def _recurrent_classes(equations: Equations, policy: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The recurrent states, and a label of each one's class. It works in `equations`' memory."""
    live = np.flatnonzero(policy >= 0)
    equations.follow(policy, live, 1.0)
    chain = equations.chain
    count, components = csgraph.connected_components(chain.graph(), connection="strong")
    is_closed = np.ones(count, bool)
    _mark_open_components(chain, components, is_closed)
    is_recurrent = is_closed[components]
    return live[is_recurrent], components[is_recurrent]


@kernel
def _mark_open_components(chain: Chain, components: np.ndarray, is_closed: np.ndarray) -> None:
    for state in range(len(components)):
        leaves = chain.leaks[state] > 0
        for position in range(chain.moves.offsets[state], chain.moves.offsets[state + 1]):
            successor, probability = chain.moves.entry(state, position)
            leaves |= (probability > 0) & (components[successor] != components[state])
        if leaves:
            is_closed[components[state]] = False


@kernel
def _drifts(
    model: Tabular, policy: np.ndarray, states: np.ndarray, values: np.ndarray, drifts: np.ndarray
) -> None:
    """Write Px − x at `states`."""
    for place in range(len(states)):
        state, total = states[place], 0.0
        row = state * model.rewards.shape[1] + policy[state]
        start, stop = model.rows.extent(row)
        for position in range(start, stop):
            successor, probability = model.rows.entry(row, position)
            total += probability * (values[successor] - values[state])
        drifts[place] = total
