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
_NEGLIGIBLE = 0.01  # the discounted share of episodes at which the simulation stops
_FAR = 1e3  # standard deviations, which keeps an explosive fit finite


def time_in_tails(panel: Panel, design: Design, ratios: np.ndarray) -> np.ndarray:
    """`[low or high, column]`: the discounted share of a policy's steps in a number's tail.

    `ratios` [row] are the policy's importance ratios. The autoregression is rough, so compare the
    result with that for the behaviour policy, and not with `TAIL`.
    """
    shares, rng = np.zeros((2, len(design.columns))), stream(0)
    weights = panel.weights * ratios * (panel.steps + 1 != panel.horizon)
    rows = rng.permutation(np.flatnonzero(weights > 0))[:_MOST_ROWS]
    goes_on = panel.decay[rows] > 0
    if not goes_on.any():
        return shares
    terms = np.flatnonzero(of_kind(design.basis, "constant", *MAIN))
    terms = np.intersect1d(terms, design.within(design.value_columns))
    now, weights = design.at(terms, rows).T.astype(float), weights[rows]
    decay = _least_squares(now, panel.decay[rows], weights)
    now, weights, after = now[goes_on], weights[goes_on], design.at(terms, rows[goes_on] + 1).T
    moves = _least_squares(now, after - now, weights)
    drawn = rng.choice(len(now), _SHOCKS, p=weights / weights.sum())
    shocks = after[drawn] - now[drawn] - now[drawn] @ moves
    # A gap is filled with a middling value, which would seem to pull the number back to the middle.
    for line, gap in _numbers_with_gaps(panel, design, terms):
        is_seen = (now[:, gap] == 0) & (after[:, gap] == 0)
        if is_seen.sum() > len(terms):
            x, change, own = (
                now[is_seen],
                (after[:, line] - now[:, line])[is_seen],
                weights[is_seen],
            )
            moves[:, line] = _least_squares(x, change, own)
            shocks[:, line] = rng.choice(change - x @ moves[:, line], _SHOCKS, p=own / own.sum())
    shocks -= shocks.mean(axis=0)

    is_number = of_kind(design.basis, "linear")[terms]
    seen = stream(0).permutation(np.flatnonzero(panel.weights > 0))[:_MOST_ROWS]
    lines = design.at(terms[is_number], seen)
    least, low, high, most = np.quantile(lines, [0, TAIL, 1 - TAIL, 1], axis=1)
    # A bound at which many rows lie, such as the top of a scale, is no tail.
    low, high = np.where(low > least, low, -np.inf), np.where(high < most, high, np.inf)
    states = design.at(terms, rng.choice(np.flatnonzero(panel.first), _EPISODES)).T.astype(float)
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


def _numbers_with_gaps(panel: Panel, design: Design, terms: np.ndarray) -> list[tuple[int, int]]:
    """The places in `terms` of each such number, and of the indicator of its gaps.

    A summary of earlier rows is absent from every first row, and that is no gap.
    """
    places = {(design.basis[at].kind, design.basis[at].column): i for i, at in enumerate(terms)}
    return [
        (places["linear", column], gap)
        for (kind, column), gap in places.items()
        if kind == "missing"
        and ("linear", column) in places
        and not design.values[terms[gap]][panel.first].all()
    ]


def _least_squares(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The slight ridge is for indicators that add up to the constant."""
    weighted = x.T * weights
    return np.linalg.solve(weighted @ x + 1e-3 * np.eye(x.shape[1]), weighted @ y)
