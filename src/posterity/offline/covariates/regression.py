"""Sparse Bayesian regression on features and their products, with nothing to tune.

The model is y = Σ β · x[i] · x[j] · z[c] + noise, where x are features, x[0] = 1, and z are
contrasts between actions (or the constant 1, for an ordinary regression). The coefficients are
the sum of two parts. One is a sum of single effects (SuSiE; Wang, Sarkar, Carbonetto and Stephens
2020), which finds a few strong terms and averages over those that the data cannot tell apart.
The other is a ridge on the main terms, whose variance is set by empirical Bayes (as in SuSiE-inf;
Cui et al. 2024), and which gathers many weak effects.

There are too many products to fit at once, so each call screens them against the residuals of the
last fit (Fan and Lv 2008). Their prior probability still counts all of them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

from posterity.offline.covariates.features import MAIN, Feature, of_kind

SCREENED = 24  # terms that each call adds
MOST_MAIN = 160  # main terms that are fitted without screening
MOST_PAIRED = 72  # features whose products are candidates
LEAST_EFFECTS, MOST_EFFECTS = 6, 40
SLAB = np.array([2.5, 5.0, 15.0, 60.0]) ** 2  # prior variances, in squared standard errors
SLAB_WEIGHTS = np.array([0.45, 0.35, 0.15, 0.05])
PRIOR_MAIN, PRIOR_CURVE, PRIOR_PRODUCT = 0.55, 0.1, 0.2  # the rest is the chance of no effect
DENSE_ODDS = 0.5  # that the ridge has any variance
_CHUNK = 30_000  # rows that are predicted at once, which fit the processor's cache


class Terms(NamedTuple):
    """A fitted sum of products."""

    factors: np.ndarray  # [term, 3]: two features and a contrast
    coefficients: np.ndarray  # [term]

    def predict(self, x: np.ndarray, contrasts: int = 1) -> np.ndarray:
        """From features [feature, row], the multiplier of each contrast, as [contrast, row]."""
        out, terms = np.zeros((contrasts, x.shape[1])), self.factors.tolist()
        for rows in (slice(at, at + _CHUNK) for at in range(0, x.shape[1], _CHUNK)):
            for (i, j, c), coefficient in zip(terms, self.coefficients, strict=True):
                out[c, rows] += coefficient * (x[i, rows] * x[j, rows] if i else x[j, rows])
        return out

    def renumbered(self, features: np.ndarray) -> "Terms":
        """For a larger basis, in which this fit's features have these indices."""
        factors = np.column_stack([features[self.factors[:, :2]], self.factors[:, 2]])
        return self._replace(factors=factors)

    def to_data(self) -> dict[str, Any]:
        return {"factors": self.factors.tolist(), "coefficients": self.coefficients.tolist()}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "Terms":
        return cls(np.array(data["factors"], int), np.array(data["coefficients"], float))

    def plus(self, other: "Terms") -> "Terms":
        index, where = np.unique(
            np.vstack([self.factors, other.factors]), axis=0, return_inverse=True
        )
        both = np.r_[self.coefficients, other.coefficients]
        return Terms(index, np.bincount(where.ravel(), both, len(index)))


class SparseRegression:
    """A weighted regression that can be fitted to one target after another.

    Args:
        basis, x: the features, and their values `[feature, row]`.
        z: the contrasts `[contrast, row]`.
        weights: `[row]`, in proportion to the precision of each row.
    """

    def __init__(
        self, basis: Sequence[Feature], x: np.ndarray, z: np.ndarray, weights: np.ndarray
    ) -> None:
        self.x, self.root = x, np.sqrt(weights / max(weights.mean(), 1e-300)).astype(np.float32)
        self.z = z.astype(np.float32) * self.root
        self.rows = max(int(np.count_nonzero(weights * z.any(axis=0))), 1)
        self.root = self.root * z.any(axis=0)
        self.main = of_kind(basis, *MAIN)
        self.paired = np.flatnonzero(self.main | of_kind(basis, "above", "below"))
        self.index = np.empty((0, 3), int)
        self.design = np.empty((0, x.shape[1]), np.float32)
        self.gram = np.empty((0, 0))
        self.fitted = np.zeros(x.shape[1], np.float32)
        self._spreads = [
            np.einsum("fr,fr,r->f", x, x, size) - (x @ size) ** 2 / (size.sum() + np.float32(1e-12))
            for size in self.z * self.z
        ]
        main = np.flatnonzero(self.main)
        start = [0, *main] if len(main) * len(z) <= MOST_MAIN else [0]
        self._add(np.array([(0, j, c) for j in start for c in range(len(z))]))

        products = max(len(self.paired) * (len(self.paired) + 1) / 2, 1)
        curves = max(len(basis) - 1 - len(main), 1)
        self.prior = np.where(self.main, PRIOR_MAIN / max(len(main), 1), PRIOR_CURVE / curves)
        self.prior, self.product_prior = self.prior / len(z), PRIOR_PRODUCT / products / len(z)

    def fit(self, target: np.ndarray, *, screen: bool = True, caution: float = 1.0) -> Terms:
        """The posterior mean, if the noise had `caution` times the variance that it seems to."""
        scale = float(np.abs(target).max()) or 1.0
        y = (target / scale).astype(np.float32) * self.root
        if screen:
            self._add(self._screen(y - self.fitted / np.float32(scale)))
        # The intercepts are integrated out, so that an indicator competes as if it were centred.
        k = len(self.z)
        moments = (self.design @ y).astype(float)
        ridge = 1 + 1e-6 * self.rows + (caution - 1) * self.gram.diagonal()[:k].mean() / 2
        inverse = np.linalg.inv(self.gram[:k, :k] + ridge * np.eye(k))
        project = self.gram[k:, :k] @ inverse
        gram = self.gram[k:, k:] - project @ self.gram[:k, k:]
        total = float(y @ y) - moments[:k] @ inverse @ moments[:k]
        i, j, _ = self.index[k:].T
        prior = np.where(i > 0, self.product_prior, self.prior[j])
        usable = np.flatnonzero(gram.diagonal() > 1e-4 * self.gram.diagonal()[k:] + 1e-6)
        slopes = np.zeros(len(gram))
        if len(usable) and total > 1e-9:
            slopes[usable] = _posterior_mean(
                gram[np.ix_(usable, usable)],
                (moments[k:] - project @ moments[:k])[usable],
                total,
                self.rows / caution,
                prior[usable],
                ((i == 0) & self.main[j])[usable],
            )
        coefficients = np.r_[inverse @ (moments[:k] - self.gram[:k, k:] @ slopes), slopes] * scale
        self.fitted = coefficients.astype(np.float32) @ self.design
        kept = np.r_[np.ones(k, bool), slopes**2 * gram.diagonal() > 1e-4 * total / self.rows]
        dropped = self.gram[:k][:, ~kept] @ coefficients[~kept]
        coefficients[:k] += inverse @ dropped
        return Terms(self.index[kept], coefficients[kept])

    def _add(self, index: np.ndarray) -> None:
        i, j, c = index.T
        new = self.x[i] * self.x[j] * self.z[c]
        across = self.design @ new.T
        self.gram = np.block([[self.gram, across], [across.T, new @ new.T]])
        self.index, self.design = np.vstack([self.index, index]), np.vstack([self.design, new])

    def _screen(self, residuals: np.ndarray) -> np.ndarray:
        """The terms not yet fitted whose score statistics, with their priors, are the largest."""
        x, found, evidence = self.x, [], []
        noise = float(residuals @ residuals) / self.rows + 1e-30
        for c, z in enumerate(self.z):
            size = z * z
            total = size.sum() + np.float32(1e-12)
            product = z * residuals - size * (z @ residuals / total)
            single = (x @ product) ** 2 / (np.abs(self._spreads[c]) + 1e-3 * total) / noise
            found.append(np.column_stack([np.zeros(len(x)), np.arange(len(x)), np.full(len(x), c)]))
            evidence.append(single / 2 + np.log(self.prior))

            paired = np.sort(self.paired[np.argsort(-single[self.paired])[:MOST_PAIRED]])
            # A few thousand rows give the products' variances well enough to rank them.
            some = slice(None, None, max(len(z) // 3000, 1))
            few, mass = x[paired, some], size[some] * (total / (size[some].sum() + 1e-12))
            spread = (few * few * mass) @ (few * few).T - ((few * mass) @ few.T) ** 2 / total
            double = _products(x, paired, product) ** 2 / (np.abs(spread) + 1e-3 * total) / noise
            i, j = np.triu_indices(len(paired))
            distinct = (i != j) | (few != few * few).any(axis=1)[i]  # an indicator is its square
            i, j = i[distinct], j[distinct]
            found.append(np.column_stack([paired[i], paired[j], np.full(len(i), c)]))
            evidence.append(double[i, j] / 2 + np.log(self.product_prior))
        index = np.vstack(found).astype(int)
        key = np.array([len(x) * len(self.z), len(self.z), 1])
        fresh = ~np.isin(index @ key, self.index @ key)
        return index[fresh][np.argsort(-np.concatenate(evidence)[fresh])[:SCREENED]]


def _products(x: np.ndarray, features: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Σ weights · x[i] · x[j], for each pair of these features."""
    total, step = np.zeros((len(features), len(features)), np.float32), _CHUNK // 10
    for rows in (slice(at, at + step) for at in range(0, len(weights), step)):
        part = x[features, rows]
        total += (part * weights[rows]) @ part.T
    return total


def fit_sparse(
    basis: Sequence[Feature], x: np.ndarray, target: np.ndarray, weights: np.ndarray
) -> Terms:
    """An ordinary regression of a target [row] on features [feature, row]."""
    centre = target.mean()
    regression = SparseRegression(basis, x, np.ones((1, len(target))), weights)
    regression.fit(target - centre, screen=False)
    regression.fit(target - centre)
    terms = regression.fit(target - centre)
    terms.coefficients[0] += centre
    return terms


def strong_terms(basis: Sequence[Feature], x: np.ndarray, target: np.ndarray) -> Terms:
    """The constant, and those terms of an ordinary regression that pass their standard errors."""
    terms = fit_sparse(basis, x, target, np.ones(len(target)))
    spreads = np.array([(x[i] * x[j]).std() for i, j, _ in terms.factors])
    strong = np.abs(terms.coefficients) * spreads * len(target) ** 0.5 > target.std()
    strong[0] = True
    return Terms(terms.factors[strong], terms.coefficients[strong])


def fit_logistic(basis: Sequence[Feature], x: np.ndarray, labels: np.ndarray) -> Terms:
    """The log odds of labels [row], by Newton's method on the terms that a linear fit selects."""
    labels = 1.0 * labels
    factors = strong_terms(basis, x, labels).factors
    products = (x[factors[:, 0]] * x[factors[:, 1]]).astype(float)
    ridge, slopes = np.r_[0.01, np.full(len(products) - 1, 2.0)], np.zeros(len(products))
    for _ in range(25):
        fitted = expit(slopes @ products)
        hessian = (products * (fitted * (1 - fitted))) @ products.T + np.diag(ridge)
        step = np.linalg.solve(hessian, products @ (labels - fitted) - ridge * slopes)
        slopes += step / max(np.abs(step).max() / 2, 1)
        if np.abs(step).max() < 1e-2:
            break
    return Terms(factors, slopes)


def _posterior_mean(
    gram: np.ndarray,
    moments: np.ndarray,
    total: float,
    rows: float,
    prior: np.ndarray,
    dense: np.ndarray,
) -> np.ndarray:
    """Iterative Bayesian stepwise selection, from X'X [term, term], X'y [term] and y'y."""
    size = gram.diagonal()
    shrink = SLAB / (1 + SLAB)
    log_prior = np.log(prior) + (np.log(SLAB_WEIGHTS) - np.log1p(SLAB) / 2)[:, None]
    log_null = np.log(1 - PRIOR_MAIN - PRIOR_CURVE - PRIOR_PRODUCT)
    eigenvalues, vectors = np.linalg.eigh(gram[np.ix_(dense, dense)])
    eigenvalues = eigenvalues.clip(0)
    typical = size[dense].mean() if dense.any() else 1.0
    variances = np.r_[0, np.geomspace(0.1, 1000, 9)][:, None] / typical
    log_dense = np.r_[0, np.full(9, np.log(DENSE_ODDS / 9))]
    log_dense -= np.log1p(variances * eigenvalues).sum(axis=1) / 2
    gains = variances / (1 + variances * eigenvalues)

    effects, ridge = [np.zeros(len(gram)) for _ in range(LEAST_EFFECTS)], np.zeros(len(gram))
    mean, left, noise = np.zeros(len(gram)), moments.copy(), total / rows
    for _ in range(30):
        before, strong = mean, 0
        for effect in effects:
            own = left + gram @ effect
            estimates = own / size
            odds = log_prior + shrink[:, None] * (own * estimates / (2 * noise))
            top = max(odds.max(), log_null)
            odds, null = np.exp(odds - top), np.exp(log_null - top)
            mass = odds.sum() + null
            effect[:] = shrink @ odds * estimates / mass
            left = own - gram @ effect
            strong += null < 0.02 * mass
        own = left + gram @ ridge
        rotated = own[dense] @ vectors
        odds = log_dense + gains @ rotated**2 / (2 * noise)
        odds = np.exp(odds - odds.max())
        ridge[dense] = vectors @ (odds @ gains * rotated / odds.sum())
        left = own - gram @ ridge
        mean = np.sum(effects, axis=0) + ridge
        noise = max(total - mean @ (moments + left), 1e-6 * total) / max(rows - strong, 1)
        if strong + 2 > len(effects) and len(effects) < MOST_EFFECTS:
            effects += [np.zeros(len(gram)), np.zeros(len(gram))]
        elif (mean - before) @ gram @ (mean - before) < 0.05 * noise:
            break
    return mean
