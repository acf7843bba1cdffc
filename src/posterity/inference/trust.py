"""Which posterior summaries the data can support.

An unstructured prior knows nothing of a pair that was hardly tried, and an optimum seeks out just
those pairs, so the numbers then describe the prior. A parametric prior is the user's own claim
about them, and is taken at its word.
"""

import numpy as np
from scipy import sparse

from posterity.mdp.spaces import FiniteSpace
from posterity.mdp.tabular import reachable
from posterity.posteriors.dirichlet import Dirichlet
from posterity.posteriors.posterior import Posterior
from posterity.posteriors.tabular import TabularPosterior

VISITS_FOR_VALUES = 10
VISITS_FOR_BEST_ACTION = 30
MOST_FAILED = 0.005  # a share of the draws that cannot move a 95% interval far


def observed_counts(posterior: TabularPosterior) -> sparse.csr_array:
    """Transitions seen, with the user's prior counts, as an (S·A, S) matrix."""
    states, actions = posterior.task.space.shape
    pairs, outcomes, counts = posterior.counts.listed().T
    seen = sparse.csr_array((counts, (pairs, outcomes)), (states * actions, states + 1))[:, :states]
    prior_counts = getattr(posterior.prior, "counts", None)
    return seen if prior_counts is None else seen + prior_counts


def too_thin(
    posterior: TabularPosterior, start: np.ndarray, used: np.ndarray, needed: int
) -> str | None:
    """Why the pairs of `used[s, a]` that can be reached have too little data, if they do."""
    prior, space = posterior.prior, posterior.task.space
    if not isinstance(prior, Dirichlet):
        return None
    visits = posterior.visits
    if prior.counts is not None:
        visits = visits + sparse.csr_array(prior.counts).sum(axis=1).reshape(space.shape)
    thin = used & (visits < needed) & reachable(observed_counts(posterior), start, used)[:, None]
    return thinness(space, thin, visits, needed) if thin.any() else None


def thinness(space: FiniteSpace, thin: np.ndarray, visits: np.ndarray, needed: int) -> str:
    least = int(np.where(thin, visits, np.inf).argmin())
    others = f", and {thin.sum() - 1:,} more have too few" if thin.sum() > 1 else ""
    return (
        f"It needs {needed} visits to each pair that it depends on, but {space.name_pair(least)} "
        f"has {visits.flat[least]:.0f}{others}."
    )


def too_few_uses(posterior: Posterior, each_action: bool = False) -> str | None:
    """With continuous states, why values would describe only the prior, if they would."""
    actions, visits = posterior.space.actions, posterior.visits
    # Doses on a grid inform one another, so only some of them need to have been tried.
    place = -2 if posterior.space.has_doses and len(actions) > 1 and not each_action else 0
    if visits[least := np.argsort(visits, kind="stable")[place]] < VISITS_FOR_VALUES:
        return (
            f"It needs {VISITS_FOR_VALUES} uses of an action to learn its effect, but "
            f"{actions[least]!r} has {visits[least]}."
        )
    return None
