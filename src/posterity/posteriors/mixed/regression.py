"""A normal linear mixed model whose prior variances are learned from the data.

    y = X β + Z b[subject] + noise,    where Z is the first columns of X

Subjects are eliminated by a Schur complement, so the work is linear in their number. Each
coefficient's prior standard deviation is its group's times a factor of its own, both uncertain, so
that a few large effects stand out and the rest shrink. They are integrated on a grid against what
the data say of each coefficient alone, as in expectation propagation (Minka 2001). The result
depends only on the data, and not on earlier fits.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

_FACTORS = np.arange(-5, 6.0)  # the grid of standard deviations, as powers of 2 times the typical
GROUP_SPREAD, OWN_SPREAD = 1.0, 1.2  # in the same powers
_ROUNDS = 3


class Priors(NamedTuple):
    """Of each term's coefficient."""

    means: np.ndarray
    sds: np.ndarray
    subject_sds: np.ndarray  # for the first terms, which vary by subject
    groups: np.ndarray
    is_learned: np.ndarray  # whether the data may revise `sds`
    alternatives: (
        np.ndarray
    )  # [model, term]: factors on `sds` and `means`, in the models to average
    weights: np.ndarray  # [model]: prior probabilities


class Likelihood(NamedTuple):
    """What the data alone say of β."""

    precision: np.ndarray
    shift: np.ndarray  # the precision times the mean


class Coefficients(NamedTuple):
    """The posterior. That of β is a mixture of normals, with one for each model."""

    weights: np.ndarray  # [model]
    means: np.ndarray  # [model, term]
    covariances: np.ndarray
    subject_sds: np.ndarray
    subject_means: np.ndarray  # [subject, term], of β + b; the last subject is a new one
    subject_variances: np.ndarray
    likelihood: Likelihood
    sds: np.ndarray  # of the prior of β, as the data revised them

    @property
    def mean(self) -> np.ndarray:
        return self.subject_means[-1]

    @property
    def covariance(self) -> np.ndarray:
        return _mixture_covariance(self.weights, self.means, self.covariances)

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """`[draw, term]`, of β."""
        models = rng.choice(len(self.weights), count, p=self.weights)
        draws = rng.standard_normal((count, self.means.shape[1]))
        for model, root in enumerate(np.linalg.cholesky(self.covariances)):
            draws[models == model] = self.means[model] + draws[models == model] @ root.T
        return draws


class _Eliminated(NamedTuple):
    covariances: np.ndarray  # [subject, q, q], of b given β
    gains: np.ndarray  # [subject, q, term + 1]: the mean of b given β is gains @ (−β, 1)
    likelihood: Likelihood


def fit(table: np.ndarray, bounds: np.ndarray, priors: Priors) -> Coefficients:
    """From X and then y as `[term + 1, row]`, with unit noise. `bounds` part the subjects' rows."""
    varying = len(priors.subject_sds)
    blocks, total = np.empty((len(bounds) - 1, varying, len(table))), np.zeros((len(table),) * 2)
    for block, (start, stop) in zip(blocks, pairwise(bounds.tolist()), strict=True):
        products = table[:, start:stop] @ table[:, start:stop].T
        block[:] = products[:varying]
        total += products

    first = _eliminate(blocks, total, priors.subject_sds)
    sds = _population_sds(first.likelihood, priors, priors.sds)
    factors = np.sqrt(priors.weights @ priors.alternatives**2)
    mean, _ = _solve(first.likelihood, priors.means, sds * factors)
    subject_sds = _revised_sds(
        first.gains @ np.append(-mean, 1),
        np.einsum("sii->si", first.covariances),
        priors.subject_sds,
        priors.subject_sds,
        priors.groups[:varying],
    )
    second = _eliminate(blocks, total, subject_sds)
    sds = _population_sds(second.likelihood, priors, sds)
    starts, scales = priors.means * priors.alternatives, sds * priors.alternatives
    weights, means, covariances = model_average(second.likelihood, priors.weights, starts, scales)

    mean = weights @ means
    covariance = _mixture_covariance(weights, means, covariances)
    subject_means = np.tile(mean, (len(bounds), 1))
    subject_means[:-1, :varying] += second.gains @ np.append(-mean, 1)
    variances = np.tile(np.diag(covariance), (len(bounds), 1))
    slopes = np.eye(varying, len(mean)) - second.gains[..., :-1]
    spread = (slopes.reshape(-1, len(mean)) @ covariance).reshape(slopes.shape)
    variances[:-1, :varying] = np.einsum("sij,sij->si", spread, slopes)
    variances[:-1, :varying] += np.einsum("sii->si", second.covariances)
    variances[-1, :varying] += subject_sds**2
    return Coefficients(
        weights, means, covariances, subject_sds, subject_means, variances, second.likelihood, sds
    )


def _mixture_covariance(weights: np.ndarray, means: np.ndarray, within: np.ndarray) -> np.ndarray:
    apart = means - weights @ means
    return np.tensordot(weights, within, 1) + apart.T * weights @ apart


def _eliminate(blocks: np.ndarray, total: np.ndarray, subject_sds: np.ndarray) -> _Eliminated:
    covariances = np.linalg.inv(blocks[..., : len(subject_sds)] + np.diag(subject_sds**-2))
    gains = covariances @ blocks
    left = total - blocks.reshape(-1, len(total)).T @ gains.reshape(-1, len(total))
    return _Eliminated(covariances, gains, Likelihood(left[:-1, :-1], left[:-1, -1]))


def _solve(data: Likelihood, means: np.ndarray, sds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The posterior mean and covariance of β, under independent normal priors."""
    outer = np.outer(sds, sds)
    covariance = np.linalg.inv(data.precision * outer + np.eye(len(sds))) * outer
    return means + covariance @ (data.shift - data.precision @ means), covariance


def _population_sds(data: Likelihood, priors: Priors, sds: np.ndarray) -> np.ndarray:
    learned, averaged = priors.is_learned, np.sqrt(priors.weights @ priors.alternatives**2)
    sds = sds.copy()
    for _ in range(_ROUNDS - 1):
        mean, covariance = _solve(data, priors.means, sds * averaged)
        moves, variances = (mean - priors.means)[None, learned], np.diag(covariance)[None, learned]
        sds[learned] = _revised_sds(
            moves, variances, sds[learned], priors.sds[learned], priors.groups[learned]
        )
    return sds


def _revised_sds(
    means: np.ndarray,
    variances: np.ndarray,
    sds: np.ndarray,
    typical: np.ndarray,
    groups: np.ndarray,
) -> np.ndarray:
    """`[term]`: prior sds that shrink as much as the whole mixture of sds would.

    `means` and `variances` are `[instance, term]`: the posterior under the prior N(0, `sds`²).
    """
    precisions = np.maximum(1 / variances - sds**-2, 1e-9 * sds**-2)  # from the data alone
    grid = (typical * 2 ** _FACTORS[:, None]) ** 2  # [factor, term]
    ratios = 1 + grid[:, None] * precisions
    fits = (grid[:, None] * (means / variances) ** 2 / ratios - np.log(ratios)).sum(axis=1) / 2
    likelihoods = np.exp(fits - fits.max(axis=0))

    own = _tails(_FACTORS - _FACTORS[:, None], OWN_SPREAD)  # [group's factor, own factor]
    evidence = own @ likelihoods
    logs = np.log(evidence) @ (groups[:, None] == groups)  # of the whole group, for each term
    shared = _tails(_FACTORS, GROUP_SPREAD)[:, None] * np.exp(logs - logs.max(axis=0))
    posterior = likelihoods * (own.T @ (shared / evidence))
    posterior /= 1 + grid * precisions.sum(axis=0) / max(len(means), 1)
    return np.sqrt((posterior * grid).sum(axis=0) / posterior.sum(axis=0))


def _tails(distances: np.ndarray, spread: float) -> np.ndarray:
    """Probabilities along the last axis, from a logistic density with this standard deviation."""
    weights = np.cosh(distances * (0.9 / spread)) ** -2
    return weights / weights.sum(axis=-1, keepdims=True)


def model_average(
    data: Likelihood, weights: np.ndarray, means: np.ndarray, sds: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Each model's posterior probability, mean and covariance, from its prior ones."""
    logs, solved = np.log(weights), []
    for model, (start, own) in enumerate(zip(means, sds, strict=True)):
        mean, covariance = _solve(data, start, own)
        pull = data.shift - data.precision @ start
        logs[model] += (start @ (data.shift + pull) + pull @ (mean - start)) / 2
        logs[model] += np.linalg.slogdet(covariance / np.outer(own, own))[1] / 2
        solved.append((mean, covariance))
    weights = np.exp(logs - logs.max())
    return weights / weights.sum(), *map(np.array, zip(*solved, strict=True))
