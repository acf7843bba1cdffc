"""`infer`: the posterior of values and regret, for any kind of posterior."""

from collections.abc import Mapping, Sequence
from typing import Any

from posterity._core.errors import InputError, whole_number
from posterity._core.types import Label, PolicyLike, Start, State
from posterity.inference.exact import infer_exactly
from posterity.inference.games import GAME_DRAWS, infer_game
from posterity.inference.mixed import infer_mixed
from posterity.inference.result import Inference
from posterity.inference.rollouts import infer_by_rollouts
from posterity.mdp.objectives import Objective, checked_objective
from posterity.posteriors.mixed.prior import MixedPosterior
from posterity.posteriors.posterior import Posterior
from posterity.posteriors.regression import RegressionPosterior
from posterity.posteriors.tabular import TabularPosterior
from posterity.solvers.approximate import SimulationPlanner


def infer(
    posterior: Posterior,
    objective: Objective | None = None,
    *,
    policy: PolicyLike | Label = None,
    candidates: Sequence[PolicyLike] | Mapping[Any, PolicyLike] | None = None,
    start: State | Start | None = None,
    draws: int | None = None,
    keep_q: bool | None = None,
    paths: int | None = None,
    planner: str | SimulationPlanner | None = None,
    seed: int = 0,
    jobs: int | None = None,
    progress: bool | None = None,
) -> Inference:
    """Draw models from a posterior, and find the values of policies in each.

    A finite MDP is solved exactly, and a game as in `infer_game`. With continuous states each draw
    is simulated. A policy is then a function of a row for each subject, or one action; and `start`
    is states to choose among, by default those in which subjects began.

    Args:
        posterior: such as `agent.posterior`.
        objective: by default, that of the agent whose posterior it is.
        policy: a policy, in any form that `evaluate` takes, whose value and regret are wanted.
        candidates: policies to choose among, as a list or a dict by name. By default the optimum
            is over all policies.
        start: the state or distribution that values are from; by default that of a parametric
            prior's MDP, or else the first state.
        draws: by default 2,000; in a game 1,000, and with continuous states 200.
        paths, planner: with continuous states, the rollouts in each draw, and as for `plan`.
        keep_q: whether to keep each draw's Q-values and values by state; by default, if they are
            under 10 million numbers.
        seed: the result depends on it, and not on `jobs`.
        jobs: threads; by default, one for each core.
        progress: whether to show a bar; by default, at a terminal or in a notebook.

    Returns:
        An `Inference`, with the draws and their summaries.

    Example:
        >>> import posterity as po
        >>> posterior = po.Posterior(1, ["a", "b"], rewards=po.Beta(), reward_range=(0, 1))
        >>> posterior.update([0] * 80, ["a", "b"] * 40, [0, 1] * 40, [0] * 80)
        >>> found = po.infer(posterior, po.Horizon(1), policy={0: "a"})
        >>> found.regret.interval()[0] > 0.8
        True

    References:
        Li and Laber (2019), Corollaries 2.1 and 4.1.
    """
    if not isinstance(posterior, Posterior):
        raise InputError(f"infer needs a Posterior, such as agent.posterior, not {posterior!r}.")
    objective = checked_objective(objective or posterior.task.objective)
    shared: dict[str, Any] = {"start": start, "progress": progress}
    shared["seed"] = whole_number("seed", seed, least=0)
    is_simulated = isinstance(posterior, RegressionPosterior)
    if not is_simulated and (paths is not None or planner is not None):
        raise InputError(
            "paths and planner are for continuous states. This model is solved exactly, so "
            "leave them out."
        )
    if not isinstance(posterior, TabularPosterior) and (candidates is not None or keep_q):
        raise InputError("candidates and keep_q are for finite states, and one player.")
    match posterior:
        case TabularPosterior():
            shared |= {"candidates": candidates, "keep_q": keep_q, "jobs": jobs}
            found = infer_exactly(posterior, objective, policy=policy, draws=draws, **shared)
            return found.speaking_of(costs=posterior.prior.costs)
        case RegressionPosterior():
            shared |= {"paths": paths, "planner": planner}
            return infer_by_rollouts(posterior.copy(), objective, policy, draws=draws, **shared)
        case MixedPosterior():
            return infer_mixed(posterior.copy(), objective, policy, draws=draws, **shared)
    shared |= {"policies": policy, "draws": GAME_DRAWS if draws is None else draws}
    return infer_game(posterior, objective, **shared)
