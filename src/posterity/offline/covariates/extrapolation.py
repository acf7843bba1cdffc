"""How far a policy leads from the states of the log.

Where weights forget their past, the value function says what a policy's states are worth, and
beyond the log's states it is a straight line that nothing has tested. The scores cannot show that
error: the rows that would reveal it are the ones that the log lacks. So the policy's states are
simulated, from a vector autoregression on the rows that acted as it would.
"""

import numpy as np

from posterity._core.randomness import stream
from posterity.offline.covariates.features import MAIN, Design, of_kind
from posterity.offline.covariates.intervals import MOST_UNSUPPORTED
from posterity.offline.covariates.panel import Panel

TAIL = 0.01  # of the log's rows, at each end of a column
_MOST_ROWS, _EPISODES, _SHOCKS, _MOST_STEPS = 20_000, 500, 5000, 1000
_LEAST_ROWS = 10  # with every number, for each term of the autoregression
_NEGLIGIBLE = 0.01  # the discounted share of episodes at which the simulation stops
_FAR = 1e3  # standard deviations, which keeps an explosive fit finite


def time_in_tails(panel: Panel, design: Design, ratios: np.ndarray) -> np.ndarray:
    """`[low or high, column]`: the discounted share of a policy's steps in a number's tail.

    `ratios` [row] are the policy's importance ratios. The autoregression is rough, so compare the
    result with that for the behaviour policy, and not with `TAIL`.
    """
    shares, rng = np.zeros((2, len(design.columns))), stream(0)
    weights = panel.weights * ratios * (panel.steps + 1 != panel.horizon)
    terms = np.flatnonzero(of_kind(design.basis, "constant", *MAIN))
    terms = np.intersect1d(terms, design.within(design.value_columns))
    # A gap is filled with a middling value, which would seem to pull the state back to the middle.
    first, is_whole = panel.first, _has_every_number(panel, design, terms)
    stays_whole = is_whole & (np.roll(is_whole, -1) | (panel.decay == 0))
    if (
        np.count_nonzero(weights * stays_whole) >= _LEAST_ROWS * len(terms)
        and is_whole[first].any()
    ):
        weights, first = weights * stays_whole, first & is_whole
    rows = rng.permutation(np.flatnonzero(weights > 0))[:_MOST_ROWS]
    goes_on = panel.decay[rows] > 0
    if not goes_on.any():
        return shares
    now, weights = design.at(terms, rows).T.astype(float), weights[rows]
    decay = _least_squares(now, panel.decay[rows], weights)
    now, weights, after = now[goes_on], weights[goes_on], design.at(terms, rows[goes_on] + 1).T
    moves = _least_squares(now, after - now, weights)
    drawn = rng.choice(len(now), _SHOCKS, p=weights / weights.sum())
    shocks = after[drawn] - now[drawn] - now[drawn] @ moves
    shocks -= shocks.mean(axis=0)

    is_number = of_kind(design.basis, "linear")[terms]
    seen = stream(0).permutation(np.flatnonzero(panel.weights > 0))[:_MOST_ROWS]
    lines = design.at(terms[is_number], seen)
    least, low, high, most = np.quantile(lines, [0, TAIL, 1 - TAIL, 1], axis=1)
    # A bound at which many rows lie, such as the top of a scale, is no tail.
    low, high = np.where(low > least, low, -np.inf), np.where(high < most, high, np.inf)
    states = design.at(terms, rng.choice(np.flatnonzero(first), _EPISODES)).T.astype(float)
    mass, total, in_tails = np.ones(_EPISODES), 0.0, np.zeros((2, len(lines)))
    for _ in range(min(panel.horizon or _MOST_STEPS, _MOST_STEPS)):
        in_tails += mass @ np.stack([states[:, is_number] < low, states[:, is_number] > high])
        total, mass = total + mass.sum(), mass * (states @ decay).clip(0, 1)
        if mass.mean() < _NEGLIGIBLE:
            break
        states += states @ moves + shocks[rng.integers(_SHOCKS, size=_EPISODES)]
        states = states.clip(-_FAR, _FAR)
    shares[:, [design.basis[at].column for at in terms[is_number]]] = in_tails / total
    return shares


def reason_against_tails(panel: Panel, excess: np.ndarray, names: dict[int, str]) -> str | None:
    """From a policy's `time_in_tails` less the behaviour policy's, in the columns with `names`."""
    excess = excess[:, list(names)]
    # The log places a tail only to within about one cluster's rows.
    if excess.max(initial=0) <= MOST_UNSUPPORTED + 1 / (panel.clusters.max() + 1):
        return None
    is_high, at = divmod(int(excess.argmax()), len(names))
    name = list(names.values())[at]
    return (
        f"The policy seems to lead beyond the log's states. In about {excess.max():.0%} of its "
        f"steps, by a rough simulation, {name} would be {'higher' if is_high else 'lower'} than in "
        f"{1 - TAIL:.0%} of the log's rows, so the log cannot show what would follow. Use a "
        "shorter horizon or a smaller discount, or state a model."
    )


def _has_every_number(panel: Panel, design: Design, terms: np.ndarray) -> np.ndarray:
    """`[row]`. A summary of earlier rows is absent from every first row, and that is no gap."""
    numbers = {design.basis[at].column for at in terms if design.basis[at].kind == "linear"}
    is_whole = np.ones(len(panel), bool)
    for at in terms[of_kind(design.basis, "missing")[terms]]:
        is_gap = design.values[at] > 0
        if design.basis[at].column in numbers and not is_gap[panel.first].all():
            is_whole &= ~is_gap
    return is_whole


def _least_squares(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The slight ridge is for indicators that add up to the constant."""
    weighted = x.T * weights
    return np.linalg.solve(weighted @ x + 1e-3 * np.eye(x.shape[1]), weighted @ y)
