"""Average reward, and total reward until a terminal state, in a large model.

This is the multichain policy iteration of `solvers.average`, with the same improvement steps. A
policy is evaluated in two parts, which its graph tells apart: first the recurrent classes, and then
the transient states.
"""

import numpy as np
from scipy.sparse import csgraph

from posterity._core.arrays import frozen
from posterity._core.errors import ConvergenceError
from posterity._core.jit import kernel
from posterity.mdp.tabular import Tabular, state_graph
from posterity.solvers.average import raise_bias, raise_gains
from posterity.solvers.bellman import TIE
from posterity.solvers.large.discounted import EXACT_RESIDUAL, EXACT_VALUES, Answer, Greedy
from posterity.solvers.large.iterative import Chain
from posterity.solvers.large.linear import Equations, Methods, largest
from posterity.solvers.large.ordering import best_rewards, matrix_of
from posterity.solvers.large.workers import Workers
from posterity.solvers.until_terminal import extend_to_predecessors, stay_in_free_loops

_LEAK = 1e-11  # makes a recurrent class's equations regular. Only the steps depend on it.
_EXACT_GAIN = 1e-13  # relative to the rewards
_ROUGH, _ROUGH_ITERATIONS = 1e-3, 30
_MOST_ITERATIONS = 1000
_BIAS_ROUNDING = 2e-3  # of what `raise_bias` allows for, since refinement leaves little


def average_reward(model: Tabular, start: Answer, tolerance: float, methods: Methods) -> Answer:
    """From a policy and values that are about optimal under a discount near 1."""
    policy, values = start.policy[0], start.values[0]
    gains, bias = np.zeros(len(policy)), values - (0 if (policy < 0).any() else values.mean())
    iteration = _PolicyIteration(model, policy, methods, _ROUGH_ITERATIONS)
    while not iteration.has_ended:
        if tolerance and (answer := _certified_gain(model, bias, tolerance, methods.workers)):
            return answer
        iteration.step(gains, bias)
    if not iteration.is_resolved:
        raise ConvergenceError("Rounding hides which action is better.")
    return Answer(policy[None], np.stack([bias, gains]))


def _certified_gain(
    model: Tabular, bias: np.ndarray, tolerance: float, workers: Workers
) -> Answer | None:
    """The optimal gain and the greedy policy's lie in the range of Th − h (Odoni 1969)."""
    greedy = Greedy(model, 1.0, workers)
    greedy.improve(bias)
    changes = greedy.backed_up - bias
    if not (bound := np.ptp(changes) + 2 * TIE * largest(bias)) <= tolerance:
        return None
    gains = (greedy.policy >= 0) * (changes.min() + changes.max()) / 2
    return Answer(greedy.policy[None], np.stack([bias, gains]), float(bound))


def until_terminal(model: Tabular, start: Answer, tolerance: float, methods: Methods) -> Answer:
    """As `average_reward`. It raises where gains and losses may cancel for ever."""
    states, policy = len(model.rewards), start.policy[0]
    free, doomed = np.zeros(states), np.zeros(states, bool)
    stay_in_free_loops(model, np.empty(states, np.int32), free)
    recurrent, _ = _recurrent_classes(Equations(model, methods), policy)
    if model.rewards[recurrent, policy[recurrent]].any():
        model, policy, doomed = _without_doomed(model, policy, free)

    gains, totals = np.zeros(states), np.where(doomed, 0, start.values[0])
    # Where waiting is free, the errors of rough values would lead to policies that wait for ages.
    all_cost = best_rewards(model).max() < 0
    iteration = _PolicyIteration(model, policy, methods, _ROUGH_ITERATIONS * all_cost)
    answer = Answer(policy[None], totals[None])
    while not iteration.has_ended:
        iteration.step(gains, totals)
        if (
            tolerance
            and all_cost
            and (near := certified_costs(model, totals, tolerance, methods.workers))
        ):
            answer = near
            break
    else:
        _account_for_loops(model, policy, iteration.recurrent, free > 0, gains, totals)
    answer.policy[0, doomed], answer.values[0, doomed] = start.policy[0, doomed], -np.inf
    return answer


def certified_costs(
    model: Tabular, values: np.ndarray, tolerance: float, workers: Workers
) -> Answer | None:
    """The answer until a terminal state, if `values` are exact or within `tolerance`.

    Every step must cost at least c > 0, so that a total v takes at most |v|/c steps. Then a Bellman
    residual d < c leaves the optimal values, and the greedy policy's, within |v| d/(c − d) of v.
    """
    greedy, cost = Greedy(model, 1.0, workers), -best_rewards(model).max()
    greedy.improve(values)
    residual, size = largest(greedy.backed_up - values), largest(values)
    if residual <= min(EXACT_RESIDUAL * size, EXACT_VALUES * cost):
        return Answer(greedy.policy[None], values[None])
    residual += TIE * size
    if residual < cost and (bound := 2 * size * residual / (cost - residual)) <= tolerance:
        return Answer(greedy.policy[None], values[None], float(bound))
    return None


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


class _PolicyIteration:
    """It improves `policy` in place, and at first evaluates it only roughly while it changes."""

    def __init__(self, model: Tabular, policy: np.ndarray, methods: Methods, rough: int) -> None:
        self._model, self._policy, self._rough = model, policy, rough
        self._evaluator, self._changed, self._count = _Evaluator(model, methods), True, 0
        self.has_ended = self.is_resolved = False

    @property
    def recurrent(self) -> np.ndarray:
        return self._evaluator.recurrent

    def step(self, gains: np.ndarray, bias: np.ndarray) -> None:
        """Evaluate the policy, starting from these gains and bias, and improve it."""
        model, policy, self._count = self._model, self._policy, self._count + 1
        if self._count > _MOST_ITERATIONS:
            raise ConvergenceError("The policy did not settle.")
        if self._changed:
            self._evaluator.follow(policy)
        is_exact = not self._changed or self._count > self._rough
        self._evaluator.evaluate(gains, bias, 0.0 if is_exact else _ROUGH)
        gains_differ = bool(np.ptp(gains) > 0)
        self._changed = gains_differ and raise_gains(model, policy, gains)
        if not self._changed:
            sizes, unclear = _BIAS_ROUNDING * np.abs(bias), np.ones(model.allowed.size, bool)
            self._changed, self.is_resolved = raise_bias(
                model, policy, gains, gains_differ, bias, sizes, unclear
            )
        self.has_ended = is_exact and not self._changed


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
        if len(self.recurrent):
            self._within.follow(policy, self.recurrent, 1.0)
            self._within.chain.leaks[:] = _LEAK
            _, firsts, places = np.unique(classes, return_index=True, return_inverse=True)
            self._references = firsts[places]  # one state stands for each class
        if len(self._transient):
            self._before.follow(policy, self._transient, 1.0)

    def evaluate(self, gains: np.ndarray, bias: np.ndarray, shrink: float) -> None:
        """Improve both in place, to `shrink` times their residual or, at 0, until exact."""
        recurrent, transient = self.recurrent, self._transient
        scale = largest(self._rewards)
        if len(recurrent):
            own = bias[recurrent]
            found = self._long_run_mean(self._rewards[recurrent], own, shrink)
            if not shrink:
                own -= self._long_run_mean(own, np.zeros(len(own)), 0.0)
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
