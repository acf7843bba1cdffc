"""The prior that suits a task, from any of the ways of naming one."""

from typing import Any

from posterity._core.errors import InputError, one_of
from posterity.mdp.columns import ColumnSpace
from posterity.mdp.spaces import GameSpace
from posterity.mdp.task import Task
from posterity.posteriors.dirichlet import Dirichlet
from posterity.posteriors.games import MultiplayerPosterior
from posterity.posteriors.gaussian_process import GaussianProcess
from posterity.posteriors.linear import Linear
from posterity.posteriors.mixed.prior import MixedEffects
from posterity.posteriors.posterior import Posterior
from posterity.posteriors.regression import FunctionPrior
from posterity.posteriors.tabular import TabularPrior

FUNCTION_PRIORS: dict[str, Any] = {"linear": Linear, "gp": GaussianProcess}
COLUMN_PRIORS: dict[str, Any] = FUNCTION_PRIORS | {"mixed": MixedEffects}


def posterior_of(task: Task[Any], prior: Any = None, rewards: Any = None) -> Posterior:
    """The posterior before any data. The prior and the rewards are as `Posterior` takes them."""
    if isinstance(task.space, ColumnSpace):
        is_context = task.space.allows_missing
        usual = "mixed" if is_context else "gp" if task.features is None else "linear"
        if not (rewards is None or (callable(rewards) and not isinstance(rewards, type))):
            rewards = _column_prior("rewards", rewards, FUNCTION_PRIORS)
        prior = _column_prior("prior", usual if prior is None else prior, COLUMN_PRIORS)
        return prior.posterior(task, rewards)
    if isinstance(task.space, GameSpace):
        return MultiplayerPosterior.of(task, checked_prior(prior), rewards)
    return checked_prior(prior).posterior(task, rewards)


def checked_prior(prior: Any) -> TabularPrior:
    """A prior for finite states: by default, Dirichlet."""
    if not (prior is None or isinstance(prior, TabularPrior)):
        raise InputError(
            f"prior must be Dirichlet(), Increments() or Parametric(...), not {prior!r}."
        )
    return prior or Dirichlet()


def names_function_prior(prior: Any) -> bool:
    if isinstance(prior, str):
        return prior.strip().lower() in COLUMN_PRIORS
    return isinstance(prior, FunctionPrior | MixedEffects)


def _column_prior(name: str, prior: Any, kinds: dict[str, Any]) -> Any:
    if isinstance(prior, str):
        return one_of(f"{name} for continuous states", prior, kinds)()
    if not isinstance(prior, (FunctionPrior, *kinds.values())):
        listed = " or ".join(f"{kind.__name__}()" for kind in kinds.values())
        raise InputError(f"With continuous states, {name} may be {listed}, not {prior!r}.")
    return prior
