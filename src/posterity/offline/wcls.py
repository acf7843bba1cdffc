"""Causal excursion effects from arrays, by weighted and centred least squares (WCLS).

With controls g, moderators f, the probability p of the action A that was taken, and any fixed
probabilities p̃, WCLS (Boruvka et al. 2018) solves

    Σ p̃(A)/p · (Y − g'α − Σₐ (1{A = a} − p̃(a)) f'βₐ) · [g, (1{A = a} − p̃(a)) f] = 0.

Then f'βₐ is the effect of action a against action 0, whether or not g'α is a right model. Here g
always includes f, so centring would only shift α, and is left out. For risk ratios, the estimator
of marginal excursion effects (EMEE; Qian et al. 2021) has the residual Y exp(−f'β_A) − exp(g'α).
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from posterity.offline.missing import allowance_for_losses

_SINGULAR = 1e-10  # an eigenvalue, as a share of the largest
_LEAST_CLUSTERS = 2.5  # effective ones, behind a term
_LEAST_EVENTS = 5  # expected under each action, as for a chi-squared test
_NEWTON_STEPS = 50
_BATCH = 4_000_000  # numbers held at once

_CONSTANT = "The outcome does not vary, or the columns adjusted for predict it exactly."
_NOT_IDENTIFIED = (
    "The log cannot separate this term from another. Two moderators may say the same thing, or an "
    "action may never have been taken in some category."
)
_FEW_CLUSTERS = "Fewer than three subjects or clusters bear on this term. Merge rare categories."
_FEW_EVENTS = (
    "The outcome is too rare, or too common, for a log of this size. Each action needs enough rows "
    f"to expect {_LEAST_EVENTS} with the outcome and {_LEAST_EVENTS} without it."
)
_NO_RATIO = "Some action or category has too few events, so the risk ratio has no finite estimate."
_LOSSES_DIFFER = (
    "Outcomes are missing more often after one action than another, which can bias a risk ratio. "
    "Use the differences in risk, whose intervals allow for that."
)


class Terms(NamedTuple):
    """Arrays `[action − 1, term]`: the main effect, and then its slope on each moderator.

    Where a term is withheld its numbers are NaN, and `reason` is not empty. Its interval is widened
    by `below` and `above`, for outcomes that one action lost more often than another.
    """

    estimate: np.ndarray
    se: np.ndarray
    df: np.ndarray
    reason: np.ndarray
    below: np.ndarray | float = 0.0
    above: np.ndarray | float = 0.0

    @property
    def low(self) -> np.ndarray:
        """The lower limit of the 95% interval."""
        return self.estimate - special.stdtrit(self.df, 0.975) * self.se - self.below

    @property
    def high(self) -> np.ndarray:
        """The upper limit of the 95% interval."""
        return self.estimate + special.stdtrit(self.df, 0.975) * self.se + self.above

    @property
    def p_value(self) -> np.ndarray:
        """Two-sided, against a term of 0."""
        least = np.maximum(self.estimate - self.below, -self.estimate - self.above).clip(0)
        return 2 * special.stdtr(self.df, -least / self.se)

    @classmethod
    def withheld(cls, shape: tuple[int, ...], reason: str) -> "Terms":
        nothing = np.full(shape, np.nan)
        return cls(nothing, nothing, nothing, np.full(shape, reason, object))


def wcls(
    outcomes: np.ndarray,
    actions: np.ndarray,
    probabilities: np.ndarray,
    clusters: np.ndarray,
    controls: np.ndarray | None = None,
    moderators: np.ndarray | None = None,
    *,
    action_count: int = 2,
    log_ratio: bool = False,
    excess: np.ndarray | None = None,
) -> Terms:
    """The effect of each action against action 0, with small-sample standard errors.

    Pass only the rows in which there was a choice and an outcome. Nothing may be missing.

    Args:
        outcomes, actions: `[row]`. Actions are indices below `action_count`.
        probabilities: `[row]`, of the action that was taken.
        clusters: `[row]`, equal for the rows of one subject or cluster, in any order.
        controls, moderators: `[row, column]`, without an intercept.
        log_ratio: for outcomes of 0 and 1, give logarithms of risk ratios in place of differences.
        excess: `[row]`, the share of like rows' outcomes that were lost beyond another action's.

    Example:
        >>> rng = np.random.default_rng(0)
        >>> actions = rng.integers(2, size=4000)
        >>> outcomes = 0.5 * actions + rng.normal(size=4000)
        >>> terms = wcls(outcomes, actions, np.full(4000, 0.5), np.arange(4000) // 100)
        >>> bool(terms.low[0, 0] < 0.5 < terms.high[0, 0])
        True
    """
    no_columns = np.empty((len(outcomes), 0))
    controls = no_columns if controls is None else controls
    moderators = no_columns if moderators is None else moderators
    shape = action_count - 1, 1 + moderators.shape[1]
    taken = np.bincount(actions, minlength=action_count)
    if lack := _lack_of_outcomes(outcomes, taken):
        return Terms.withheld(shape, lack)
    if log_ratio and excess is not None:
        return Terms.withheld(shape, _LOSSES_DIFFER)

    weights = _stabilised_weights(actions, probabilities, taken)
    design, to_terms = _design(actions, action_count, controls, moderators)
    basis, is_identified = _orthonormal_basis(design, weights, to_terms)
    _, clusters, sizes = np.unique(clusters, return_inverse=True, return_counts=True)
    if len(sizes) <= basis.shape[1]:
        return Terms.withheld(
            shape,
            f"The model has {basis.shape[1]} terms, so it needs more than that many subjects or "
            f"clusters, and there are {len(sizes)}.",
        )
    slopes = design @ basis
    instruments = slopes * weights[:, None]
    contrasts = to_terms @ basis
    loadings = instruments @ contrasts.T
    effective = _effective_clusters(loadings, clusters)
    if not log_ratio:
        centred = outcomes - outcomes.mean()
        solution = instruments.T @ centred
        residuals = centred - slopes @ solution
    elif found := _solve_ratios(outcomes, design, basis, instruments, len(to_terms)):
        solution, residuals, slopes = found
    else:
        return Terms.withheld(shape, _NO_RATIO)
    if residuals.std() <= 1e-9 * outcomes.std():
        return Terms.withheld(shape, _CONSTANT)

    influence = _corrected_influence(instruments, slopes, residuals, clusters, sizes)
    se = np.linalg.norm(influence @ contrasts.T, axis=0)
    # A term that rests on a minority, such as a rare category, has only its degrees of freedom.
    df = np.minimum(
        len(sizes) - basis.shape[1], np.where(effective < len(sizes) / 2, effective - 1, np.inf)
    )
    reason = np.select(
        [~is_identified, effective < _LEAST_CLUSTERS], [_NOT_IDENTIFIED, _FEW_CLUSTERS], ""
    )
    estimate, se, df = np.where(reason == "", [contrasts @ solution, se, df], np.nan)
    columns = [estimate, se, df, reason.astype(object)]
    if excess is not None:
        extremes = residuals.min(), residuals.max()
        allowances = [allowance_for_losses(shift, excess, extremes) for shift in loadings.T]
        columns += list(np.transpose([(one.below, one.above) for one in allowances]))
    return Terms(*(column.reshape(shape) for column in columns))


def is_binary(outcomes: np.ndarray) -> bool:
    """Whether every outcome is 0 or 1."""
    return bool(((outcomes == 0) | (outcomes == 1)).all())


def _lack_of_outcomes(outcomes: np.ndarray, taken: np.ndarray) -> str | None:
    if not taken[0] or not taken[1:].any():
        return "It needs outcomes under the baseline action and under another."
    if outcomes.min() == outcomes.max():
        return _CONSTANT
    rarer = min(outcomes.mean(), 1 - outcomes.mean())
    if is_binary(outcomes) and taken[taken > 0].min() * rarer < _LEAST_EVENTS:
        return _FEW_EVENTS
    return None


def _stabilised_weights(
    actions: np.ndarray, probabilities: np.ndarray, taken: np.ndarray
) -> np.ndarray:
    """p̃(A)/p, where p̃ estimates an action's mean probability. They are 1 if that is constant."""
    totals = np.bincount(actions, 1 / probabilities, len(taken))
    return taken[actions] / totals[actions] / probabilities


def _design(
    actions: np.ndarray, action_count: int, controls: np.ndarray, moderators: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The standardised columns [g, 1{A = a} f], and the map from their coefficients to β."""
    columns = np.hstack([moderators, controls]).astype(float)
    mean, sd = columns.mean(axis=0), np.where(np.ptp(columns, axis=0), columns.std(axis=0), np.inf)
    baseline = np.column_stack([np.ones(len(actions)), (columns - mean) / sd])
    count = moderators.shape[1]
    treated = [baseline[:, : count + 1] * (actions == a)[:, None] for a in range(1, action_count)]
    scale = np.where(np.isinf(sd), 1, sd)[:count]
    to_units = np.diag(np.append(1, 1 / scale))
    to_units[0, 1:] = -mean[:count] / scale
    to_terms = np.kron(np.eye(action_count - 1), to_units)
    return np.hstack([baseline, *treated]), np.pad(to_terms, ((0, 0), (baseline.shape[1], 0)))


def _orthonormal_basis(
    design: np.ndarray, weights: np.ndarray, to_terms: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Combinations of columns that are orthonormal under the weights, and the terms they fix."""
    values, vectors = np.linalg.eigh(design.T @ (design * weights[:, None]))
    is_kept = values > _SINGULAR * values[-1]
    unknown = np.linalg.norm(to_terms @ vectors[:, ~is_kept], axis=1)
    is_identified = unknown < 1e-6 * np.linalg.norm(to_terms, axis=1)
    return vectors[:, is_kept] / np.sqrt(values[is_kept]), is_identified


def _effective_clusters(loadings: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    """For each term, the number of equal clusters that would give as steady a variance.

    `loadings` `[row, term]` are the outcomes' weights in the estimates (Carter et al. 2017).
    """
    shares = np.array([np.bincount(clusters, column**2) for column in loadings.T])
    shares = shares / np.maximum(shares.max(axis=1, keepdims=True), 1e-300)
    return shares.sum(axis=1) ** 2 / np.maximum((shares**2).sum(axis=1), 1)


def _solve_ratios(
    outcomes: np.ndarray, design: np.ndarray, basis: np.ndarray, instruments: np.ndarray, terms: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """EMEE by Newton's method: the solution, the residuals, and minus their derivatives."""
    baseline, treated = design[:, :-terms] @ basis[:-terms], design[:, -terms:] @ basis[-terms:]
    solution = np.zeros(basis.shape[1])
    for _ in range(_NEWTON_STEPS):
        risk = outcomes.mean() * np.exp(baseline @ solution)
        untreated = outcomes * np.exp(-treated @ solution)
        slopes = risk[:, None] * baseline + untreated[:, None] * treated
        score = instruments.T @ (untreated - risk)
        step = np.linalg.lstsq(instruments.T @ slopes, score, rcond=None)[0]
        # α may drift for ever, in a category with no events. That leaves β as it is.
        if np.abs(treated @ step).max() < 1e-9 and np.abs(score).max() < 1e-7:
            is_finite = np.abs(treated @ solution).max() < 15
            return (solution, untreated - risk, slopes) if is_finite else None
        solution += step / max(1, np.abs((baseline + treated) @ step).max() / 2)
    return None


def _corrected_influence(
    instruments: np.ndarray,
    slopes: np.ndarray,
    residuals: np.ndarray,
    clusters: np.ndarray,
    sizes: np.ndarray,
) -> np.ndarray:
    """How far each cluster moves the solution, `[cluster, coefficient]`.

    Its residuals are multiplied by (I − H)⁻¹, where H is its leverage (Mancl and DeRouen 2001). In
    a linear model that is the change from leaving the cluster out.
    """
    width = slopes.shape[1]
    scaled = instruments @ np.linalg.pinv(instruments.T @ slopes).T
    order, starts = np.argsort(clusters, kind="stable"), np.cumsum(sizes) - sizes
    parts = []
    for size in np.unique(sizes):
        rows = order[starts[sizes == size, None] + np.arange(size)]
        # The ridge is for a control that only one cluster has, whose leverage is 1.
        identity = (1 + _SINGULAR) * np.eye(min(size, width))
        for batch in np.array_split(rows, min(len(rows), 1 + rows.size * width // _BATCH)):
            left, right, errors = scaled[batch].mT, slopes[batch], residuals[batch, None]
            if size < width:  # the two are equal, so solve the smaller system
                parts.append(left @ np.linalg.solve(identity - right @ left, errors))
            else:
                parts.append(np.linalg.solve(identity - left @ right, left @ errors))
    return np.concatenate(parts)[..., 0]
