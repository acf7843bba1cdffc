"""Upper bounds on Q-values, from a hierarchical model that is fitted anew in each sweep.

The model is of a pair's *targets*, the r + γV(s') of its visits:

    target ~ Normal(Q(s, a), σ²(s, a)),     Q(s, a) ~ Normal(μ(s) + β(a), τ²(a)).

Each σ²(s, a) is shrunk towards σ²(a)·ρ(s), a term for its action and one for its state, and τ² too
scales with ρ(s). Then σ²(a), τ²(a) and β(a) are shrunk towards those of all actions. They are
estimated by empirical Bayes, with the fixed point of MacKay (1992) for τ². So an estimate leans on
the state's other actions only where actions have proved alike.

Raising one value can lower a bound, so the shortcuts of `solvers.bellman` do not hold, and neither
does any certificate of convergence. Rewards are measured in widths of their range.
"""

import math
from typing import NamedTuple

import numpy as np

from posterity._core.jit import kernel
from posterity.posteriors.counts import CAN_END, COUNT, NEXT, OUTCOME, VISITS, Counts

_TIE = 1e-9
_TINY = 1e-14  # stands in for a sum of squares, or a count, of 0
_LEAST_SPREAD = 1e-12  # so that rounding errors are not taken for noise
_MANY_PAIRS = 64  # with fewer tried, τ² is at least σ², so there is little shrinking

NOISE, SPREAD, EFFECT, PRIOR_VISITS = range(4)  # of `actions`: σ², τ², β and k


class PairSummaries(NamedTuple):
    """Each is indexed by pair. The agent writes all but the last four, which are for sweeps."""

    rewards: np.ndarray  # the mean
    reward_squares: np.ndarray  # squared deviations from it
    reward_sds: np.ndarray
    widths: np.ndarray  # z
    doubts: np.ndarray  # w
    reward_bonuses: np.ndarray  # what imagined rewards add to the mean
    best_shares: np.ndarray  # the weight of imagined moves to the best state of all
    near_shares: np.ndarray  # and of those to the best that this state has led to
    means: np.ndarray  # of the targets
    squares: np.ndarray  # their squared deviations
    best_laters: np.ndarray  # the highest γV(s') among its outcomes
    weights: np.ndarray  # b


class Hierarchy(NamedTuple):
    """A pair with n visits, whose action's prior is worth k visits, has the bound

        b·mean + (1 − b)(μ + β) + z·(2 + b)/3·σ/√(n + k) + f·w/(n + k) + bonuses,

    where b = n/(n + k); or the cap if that is lower: the highest reward, then the best state.
    The width falls by a third as b does, since one more visit then teaches little. Each bonus is
    the weight of some imagined visits, times how much better they are than those that it has had.
    """

    counts: Counts
    outcome_rewards: np.ndarray  # by entry of the counts: the sum of the rewards, unscaled
    pairs: PairSummaries
    allowed: np.ndarray  # [s, a]
    actions: np.ndarray  # [stage, quantity, a]
    tops: np.ndarray  # [stage, 2]: the highest reward, and the highest γV(s')
    values: np.ndarray  # [stage, s]: one more stage than the horizon, or else just one
    frontier: np.ndarray  # one number, f, which is 0 once every state has been seen
    sums: np.ndarray  # [4, a], room for a sweep
    pooling: float
    scale: float  # the width of the range of rewards


def first_actions(stages: int, actions: int) -> np.ndarray:
    """`Hierarchy.actions` before any data."""
    fitted = np.zeros((stages, 4, actions))
    fitted[:, SPREAD], fitted[:, PRIOR_VISITS] = 1.0, _TINY
    return fitted


@kernel
def sweep(
    model: Hierarchy,
    stage: int,
    discount: float,
    highest_reward: float,
    step_size: float,
    policy: np.ndarray,
) -> float:
    """Fit the model to a stage and back up every state. Return the span of the changes in value."""
    later, values = model.values[_next_stage(model, stage)], model.values[stage]
    top, least_spread = _fit_noise(model, stage, discount)
    model.tops[stage, 0], model.tops[stage, 1] = highest_reward, discount * top
    _clear(model.sums)
    low, high = (0.0, 0.0) if model.counts.totals[CAN_END] else (np.inf, -np.inf)
    for state in range(len(model.counts.terminal)):
        policy[state], best = _best_bound(model, stage, discount, state)
        if policy[state] >= 0:
            change = best - later[state]
            low, high = min(low, change), max(high, change)
            values[state] = later[state] + step_size * change
    _fit_spreads(model, stage, least_spread)
    return high - low


@kernel
def back_up(model: Hierarchy, stage: int, discount: float, state: int) -> int:
    """Bring one state's value up to date under the last fit, and return its best action."""
    actions, later = model.counts.actions, model.values[_next_stage(model, stage)]
    for pair in range(state * actions, (state + 1) * actions):
        if model.counts.pairs[pair, VISITS] > 0:
            _summarise(model, np.uint64(pair), discount, later)
    choice, model.values[stage, state] = _best_bound(model, stage, discount, state)
    return choice


@kernel(inline=True)
def _next_stage(model: Hierarchy, stage: int) -> int:
    return min(stage + 1, len(model.values) - 1)


@kernel(inline=True)
def _clear(sums: np.ndarray) -> None:
    for row in range(len(sums)):
        for action in range(sums.shape[1]):
            sums[row, action] = 0.0


@kernel(inline=True)
def _summarise(model: Hierarchy, pair: np.uint64, discount: float, later: np.ndarray) -> float:
    """Write the mean and squares of a pair's targets. Return the squares of γV(s') alone."""
    entries, pairs = model.counts.entries, model.pairs
    # One pass, about the first value, so that a sure outcome has no variance at all.
    origin, entry = later[np.uint64(entries[pair, OUTCOME])], np.uint64(entries[pair, NEXT])
    pairs.means[pair] = pairs.rewards[pair] + discount * origin
    pairs.squares[pair], pairs.best_laters[pair] = pairs.reward_squares[pair], discount * origin
    if not entry:
        return 0.0
    total, squares, products, best = 0.0, 0.0, 0.0, 0.0
    while entry:
        step = discount * (later[np.uint64(entries[entry, OUTCOME])] - origin)
        total += entries[entry, COUNT] * step
        squares += entries[entry, COUNT] * step * step
        products += model.outcome_rewards[entry] * step
        entry, best = np.uint64(entries[entry, NEXT]), max(best, step)
    mean = total / model.counts.pairs[pair, VISITS]
    squares = max(squares - total * mean, 0.0)
    # A reward that ends an episode can cancel the value that ends with it.
    products = products / model.scale - pairs.rewards[pair] * total
    pairs.means[pair] += mean
    pairs.best_laters[pair] += best
    pairs.squares[pair] = max(pairs.squares[pair] + squares + 2 * products, 0.0)
    return squares


@kernel(inline=True)
def _fit_noise(model: Hierarchy, stage: int, discount: float) -> tuple[float, float]:
    """Summarise each pair, and fit σ²(a) and k(a).

    Return the best value of a state acted in, and the part of τ² that is assumed.
    """
    states, actions = len(model.counts.terminal), model.counts.actions
    later, fitted, pooling = (
        model.values[_next_stage(model, stage)],
        model.actions[stage],
        model.pooling,
    )
    _clear(model.sums)
    squares, freedoms = model.sums[0], model.sums[1]
    top = 0.0 if model.counts.totals[CAN_END] else -np.inf
    all_squares, all_freedom, of_moves, of_targets = 0.0, 0.0, 0.0, _TINY
    tried, most_noise = pooling, 0.0
    for state in range(states):
        for action in range(actions):
            pair = np.uint64(state * actions + action)
            freedom = model.counts.pairs[pair, VISITS] - 1
            if freedom < 0:
                continue
            top, tried = max(top, later[state]), tried + 1
            moves = _summarise(model, pair, discount, later)
            if freedom > 0:
                own, weight = model.pairs.squares[pair], 1 / (freedom + pooling)
                squares[action] += weight * own
                freedoms[action] += weight * freedom
                all_squares, all_freedom = all_squares + own, all_freedom + freedom
                of_moves, of_targets = of_moves + weight * moves, of_targets + weight * own
    # Weighted by visits, this is the noise that a pair would have if it were like the favourites.
    pooled = all_squares / max(all_freedom, 1.0)
    # Only the noise of moves calls for shrinking. After a sure move the next value is exact, and
    # shrinking it at each step would hide a distant prize.
    share = min(of_moves / of_targets, 1.0)
    for action in range(actions):
        noise = (squares[action] + pooling * pooled) / (freedoms[action] + pooling)
        fitted[NOISE, action], most_noise = noise, max(most_noise, noise)
    # Few pairs can look alike by chance, and an agent that believed it would stop exploring.
    least_spread = most_noise * (_MANY_PAIRS / tried) ** 1.5 + _LEAST_SPREAD
    for action in range(actions):
        spread = max(fitted[SPREAD, action], least_spread)  # it was fitted to earlier values
        fitted[SPREAD, action] = spread
        fitted[PRIOR_VISITS, action] = max(share * fitted[NOISE, action] / spread, _TINY)
    return (top if top > -np.inf else 0.0), least_spread


@kernel(inline=True)
def _state_mean(model: Hierarchy, stage: int, state: int) -> tuple[float, float, float]:
    """μ(s); its precision, which is 0 if no action has been tried; and the best γV(s') seen."""
    actions, fitted, pairs = model.counts.actions, model.actions[stage], model.pairs
    total, precision, best = 0.0, 0.0, -np.inf
    for action in range(actions):
        pair = np.uint64(state * actions + action)
        visits = model.counts.pairs[pair, VISITS]
        pairs.weights[pair] = visits / (visits + fitted[PRIOR_VISITS, action])
        own = pairs.weights[pair] / fitted[SPREAD, action]
        total += own * (pairs.means[pair] - fitted[EFFECT, action])
        precision += own
        if visits:
            best = max(best, pairs.best_laters[pair])
    return (total / precision if precision else 0.0), precision, best


@kernel(inline=True)
def _state_noise(model: Hierarchy, stage: int, state: int) -> float:
    """ρ(s): the state's squares, over those that its actions have elsewhere."""
    actions, noises = model.counts.actions, model.actions[stage, NOISE]
    observed = expected = model.pooling * mean_of(noises) + _TINY
    for action in range(actions):
        pair = np.uint64(state * actions + action)
        freedom = model.counts.pairs[pair, VISITS] - 1
        if freedom > 0:
            weight = 1 / (freedom + model.pooling)
            observed += weight * model.pairs.squares[pair]
            expected += weight * freedom * noises[action]
    return observed / expected


@kernel(inline=True)
def mean_of(vector: np.ndarray) -> float:
    total = 0.0
    for index in range(len(vector)):
        total += vector[index]
    return total / len(vector)


@kernel(inline=True)
def _best_bound(model: Hierarchy, stage: int, discount: float, state: int) -> tuple[int, float]:
    """An action, or −1 if none is allowed, and its bound. Ties go to the least tried."""
    actions, fitted, pairs = model.counts.actions, model.actions[stage], model.pairs
    state_mean, precision, near = _state_mean(model, stage, state)
    near = max(near, discount * model.values[_next_stage(model, stage), state])
    state_noise = _state_noise(model, stage, state)
    top = model.tops[stage, 1]
    cap, choice, best, fewest = model.tops[stage, 0] + top, -1, 0.0, 0.0
    for action in range(actions):
        if not model.allowed[state, action]:
            continue
        pair = np.uint64(state * actions + action)
        bound, visits = cap, model.counts.pairs[pair, VISITS]
        if precision:
            prior_mean, weight = state_mean + fitted[EFFECT, action], pairs.weights[pair]
            residual = pairs.means[pair] - prior_mean
            count = visits + fitted[PRIOR_VISITS, action]
            doubt = pairs.doubts[pair]
            bonus = model.frontier[0] * doubt / count
            if visits:
                _tally(model.sums, fitted, action, residual, weight, precision, state_noise)
                later = pairs.means[pair] - pairs.rewards[pair]
                bonus += max(top - later, 0.0) * pairs.best_shares[pair]
                bonus += weight * (near - later) * pairs.near_shares[pair]
                bonus += pairs.reward_bonuses[pair]
            else:
                bonus += (cap - prior_mean) * doubt / (count + doubt)
            squares = pairs.squares[pair] + model.pooling * state_noise * fitted[NOISE, action]
            error = (2 + weight) / 3 * math.sqrt(squares / ((visits + model.pooling) * count))
            estimate = prior_mean + weight * residual
            bound = min(estimate + pairs.widths[pair] * error + bonus, cap)
        if choice < 0 or bound > best + _TIE or (bound > best - _TIE and visits < fewest):
            choice, best, fewest = action, bound, visits
    return choice, best


@kernel(inline=True)
def _tally(
    sums: np.ndarray,
    fitted: np.ndarray,
    action: int,
    residual: float,
    weight: float,
    state_precision: float,
    state_noise: float,
) -> None:
    """Add a pair's evidence on its action's τ² and β, less the part that went to fit μ(s)."""
    precision = weight / fitted[SPREAD, action]
    freedom, precision = 1 - precision / state_precision, precision / state_noise
    sums[0, action] += (weight * residual) ** 2 / state_noise
    sums[1, action] += weight * freedom
    sums[2, action] += precision * (residual + freedom * fitted[EFFECT, action])
    sums[3, action] += precision * freedom


@kernel(inline=True)
def _fit_spreads(model: Hierarchy, stage: int, least_spread: float) -> None:
    """Fit τ²(a) and β(a) to what `_tally` gathered."""
    fitted, pooling, sums = model.actions[stage], model.pooling, model.sums
    pooled = least_spread + mean_of(sums[0]) / (mean_of(sums[1]) + pooling / len(sums[1]))
    for action in range(model.counts.actions):
        fitted[SPREAD, action] = (sums[0, action] + pooling * pooled) / (sums[1, action] + pooling)
        fitted[EFFECT, action] = sums[2, action] / (sums[3, action] + pooling / pooled)
