"""Doubly robust scores for the value of a policy.

With ρ the ratio of the policy's probability of the logged action to the behaviour policy's, an
episode scores

    V(first state) + Σ ω ρ (r + γ V′ − V).

This is the estimator of Kallus and Uehara (2020, 2022), and for one step it is augmented inverse
probability weighting (Robins, Rotnitzky and Zhao 1994). It is unbiased if either V is the
policy's value or ω is the ratio of the two policies' distributions of states.

V starts from the held-out value of the behaviour policy, which owes nothing to the choice of
policy, and is corrected linearly by ρ-weighted temporal differences. ω starts from the product of
the earlier ratios, which is exact (Jiang and Li 2016) but grows too variable over many steps. So
the product forgets its past just fast enough to keep its variance in bounds, and is then
corrected linearly so that it balances the features of V. Only what is forgotten rests on the
Markov assumption.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from posterity.offline.covariates.nuisances import Nuisances
from posterity.offline.covariates.panel import Panel, accumulate, following, previous
from posterity.offline.covariates.values import TemporalDifferences, ValueFeatures

# Bounds on the variance of the products of earlier ratios, whose mean is 1. The whole product is
# worth more variance than a part of it, because it needs no Markov assumption.
EXACT, PARTIAL = 1.5, 0.1
RIDGE_FITTED = 1.0  # the few features that were fitted to rewards are hardly shrunk
MOST_SHAPES = 4  # actions whose advantages become features of V


@dataclass(frozen=True)
class Scores:
    """A policy's scores, and what they rest on.

    Attributes:
        totals, episodes: `[cluster]`, the sum of the scores, and the number of episodes.
        instability: `[cluster]`. For a policy chosen from the data, the difference in `totals`
            between two that were chosen from disjoint halves of it. For any other, 0.
        weights: `[row]`, the importance weight ω ρ times the row's own weight. The linear
            correction can make a few negative.
        errors: `[row]`, the temporal differences.
        actions: `[row]`, the policy's, or −1 where it leaves the choice to the behaviour policy.
        unsupported: the share of choices in which the policy does what the log almost never did.
        confounding: how much higher its value would look, were estimated propensities ignored.
        memory: 1 if ω holds the whole product of earlier ratios, down to 0 if it holds none of it.
        effective_clusters: Kish's effective sample size, from each cluster's total weight.
        extrapolated: for a fixed policy whose ω forgets, its gain over the behaviour policy.
        too_far: if the policy leads beyond the log's states, a sentence that says so.
    """

    totals: np.ndarray
    episodes: np.ndarray
    instability: np.ndarray
    weights: np.ndarray
    errors: np.ndarray
    actions: np.ndarray
    unsupported: float
    confounding: float
    memory: float
    effective_clusters: float
    extrapolated: float = 0.0
    too_far: str | None = None


def score_policy(
    panel: Panel,
    features: ValueFeatures,
    nuisances: Nuisances,
    advantages: np.ndarray,
    policy: np.ndarray,
    fold: int | None = None,
    *,
    is_fixed: bool = False,
) -> Scores:
    """Score a policy, given as an action for each row.

    An action of -1, or one that is not allowed in its row, leaves the choice to the behaviour
    policy. `advantages` [row, action] serve only as features. If `fold` is given, only that
    fold's scores are held out, and the others must not be used.
    """
    choice, occupancy = panel.choice, panel.occupancy
    index = np.arange(len(panel))
    decides = choice & (policy >= 0) & panel.allowed[index, policy]
    actions = np.where(decides, policy, -1)
    ratios = importance_ratios(panel, nuisances, actions)
    memory, products = _products(panel, ratios, occupancy)

    if panel.sequential:
        # A policy's value bends where the best action changes, which the advantages mark.
        relative = advantages - advantages.mean(axis=1, keepdims=True)
        best = relative.max(axis=1)
        shapes = [best, best**2, *relative.T[1:MOST_SHAPES], *relative.T[:MOST_SHAPES] ** 2]
    else:
        usual = np.einsum("ra,ra->r", advantages, nuisances.propensities)
        shapes = [decides * (advantages[index, policy] - usual)]
    if is_fixed and memory < 1:
        features = features.for_fixed_policy()
    features = features.plus([nuisances.outcome_fit, *shapes], carried=True, penalty=RIDGE_FITTED)
    weights = occupancy * panel.weights * ratios
    system = TemporalDifferences(features, panel.decay, weights, nuisances.folds)
    rewards = panel.rewards + following(nuisances.values, panel.decay) - nuisances.values
    fit = system.cross_fit(rewards) if fold is None else system.fit(rewards, fold)

    # Under the right weights, as much flows into each feature of the state as flows out of it.
    reached, start = occupancy * products * panel.weights, weights * products
    inflow = panel.first + previous(start * panel.decay, panel.first)
    gaps = features.total(np.stack([inflow - start, reached - start]))
    balanced = start + weights * system.balance(np.where(features.carried, *gaps))
    scores = panel.first * (nuisances.values + fit.value) + reached * fit.local
    totals = np.bincount(panel.clusters, scores + balanced * fit.errors)

    unsupported = 0.0
    if choice.any():
        # Ratios average 1 where there is overlap, so a clear shortfall shows that there is not.
        shortfall = 1 - ratios[choice].mean() - 3 * ratios[choice].std() / choice.sum() ** 0.5
        unsupported = max(nuisances.rare()[index, policy][decides].sum() / choice.sum(), shortfall)
    return Scores(
        totals=totals,
        episodes=np.bincount(panel.clusters, panel.first),
        instability=np.zeros(len(totals)),
        weights=balanced,
        errors=fit.errors,
        actions=actions,
        unsupported=float(unsupported),
        confounding=float(nuisances.confounding[index, policy] @ decides),
        memory=memory,
        effective_clusters=_effective_clusters(panel, balanced),
    )


def importance_ratios(panel: Panel, nuisances: Nuisances, actions: np.ndarray) -> np.ndarray:
    """ρ `[row]`, from a policy's actions as `Scores` holds them."""
    return np.where(actions < 0, 1.0, (actions == panel.actions) / nuisances.taken)


def join_folds(
    panel: Panel, folds: np.ndarray, parts: Iterable[Scores], halves: list[Scores]
) -> Scores:
    """The scores of a way of choosing a policy: each fold's, for the policy chosen without it."""
    by_row, by_cluster = folds, np.empty(len(halves[0].totals), int)
    by_cluster[panel.clusters] = folds
    totals, (weights, errors) = np.empty(len(by_cluster)), np.empty((2, len(by_row)))
    actions = np.empty(len(by_row), int)
    unsupported, confounding, memory = [], [], []
    for fold, part in enumerate(parts):
        np.copyto(totals, part.totals, where=by_cluster == fold)
        np.copyto(actions, part.actions, where=by_row == fold)
        np.copyto(errors, part.errors, where=by_row == fold)
        np.copyto(weights, part.weights, where=by_row == fold)
        unsupported.append(part.unsupported)
        confounding.append(part.confounding)
        memory.append(part.memory)
    return Scores(
        totals=totals,
        episodes=halves[0].episodes,
        instability=halves[0].totals - halves[1].totals,
        weights=weights,
        errors=errors,
        actions=actions,
        unsupported=float(np.mean(unsupported)),
        confounding=float(np.mean(confounding)),
        memory=min(memory),
        effective_clusters=_effective_clusters(panel, weights),
    )


def _effective_clusters(panel: Panel, weights: np.ndarray) -> float:
    choice = panel.choice
    counted = np.abs(weights) * choice if choice.any() else np.abs(weights)
    mass = np.bincount(panel.clusters, counted)
    return float(mass.sum() ** 2 / max(mass @ mass, 1e-300))


def _products(panel: Panel, ratios: np.ndarray, occupancy: np.ndarray) -> tuple[float, np.ndarray]:
    """The memory κ, and the products c = 1 + κ (c ρ − 1) of earlier ratios [row].

    κ is chosen by the variance that c would have if the ratios were independent. Its variance in
    the sample would mislead, since a long product is 0 in nearly every episode.
    """
    if not panel.sequential:
        return 1.0, np.ones(len(panel))
    age = accumulate(1.0 * ~panel.first, ~panel.first).astype(int)
    counts, squares = np.bincount(age, occupancy), np.bincount(age, occupancy * (ratios - 1) ** 2)
    # The first choice may be the only one, as in a trial that assigns each subject once.
    spread = np.full(len(counts), squares[1:].sum() / (counts[1:].sum() or 1))
    spread[0] = squares[0] / counts[0]
    for memory in [1.0, *np.arange(18, -1, -1) / 20]:
        with np.errstate(over="ignore", invalid="ignore"):
            by_age = accumulate(memory**2 * spread, memory**2 * (1 + spread))
            variance = counts[1:] @ by_age[:-1] / counts.sum()
        if variance <= (EXACT if memory == 1 else PARTIAL):
            break
    earlier = previous(ratios, panel.first)
    return float(memory), accumulate(np.where(panel.first, 1, 1 - memory), memory * earlier)
