"""Inference in a finite MDP: draw models, and solve each exactly (Li and Laber's Corollary 2.1)."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from posterity._core.errors import ConvergenceError, InputError, whole_number
from posterity._core.work import job_count
from posterity.inference import trust
from posterity.inference.blocks import Blocks, SolvedDraws
from posterity.inference.draws import MAX_DRAWS, Draws
from posterity.inference.result import Inference
from posterity.inference.ties import DRAWS_BIAS_PER_GAP, estimated_bias, limiting_gap
from posterity.mdp.objectives import AverageReward, Objective, discount_of, horizon_of
from posterity.mdp.policies import policy_probabilities
from posterity.mdp.validation import start_distribution
from posterity.posteriors.parametric.prior import Parametric
from posterity.posteriors.parametric.returned import as_arrays
from posterity.posteriors.rewards import KnownRewards, ModelledRewards
from posterity.posteriors.tabular import TabularPosterior

MAX_KEPT = 250_000_000  # numbers, over all draws
_KEPT_UNASKED = 10_000_000
_DRAWS_FOR_BIAS = 200


def infer_exactly(
    posterior: TabularPosterior,
    objective: Objective,
    *,
    policy: Any,
    candidates: Any,
    start: Any,
    draws: int | None,
    keep_q: bool | None,
    seed: int,
    jobs: int | None,
    progress: bool | None,
) -> Inference:
    space = posterior.task.space
    draws = whole_number("draws", 2000 if draws is None else draws, most=MAX_DRAWS)
    if keep_q is None:
        keep_q = draws * space.allowed.size <= _KEPT_UNASKED
    if keep_q:
        whole_number("draws × states × actions", draws * space.allowed.size, most=MAX_KEPT)
    followed = (
        None if policy is None else policy_probabilities(policy, space, horizon_of(objective))
    )
    choices = {
        name: policy_probabilities(candidate, space, horizon_of(objective))
        for name, candidate in _named(candidates).items()
    }
    own_start = posterior.task.start
    own_start = posterior.prior.start(posterior.task) if own_start is None else own_start
    start = start_distribution(own_start if start is None else start, space)
    blocks = Blocks(posterior.copy(), objective, start, draws, seed, job_count(jobs), progress)

    considered: Any = space.allowed
    if choices:
        best, chosen = _best_candidate(blocks, choices, keep_q)
        considered = np.max([choice.max(axis=0) for choice in choices.values()], axis=0) > 0
    else:
        best, chosen = blocks.optimum(keep_q, keep_q), None
    own = None if followed is None else blocks.following(followed, keep_q)

    solved = ~np.isnan(best.value) & (True if own is None else ~np.isnan(own.value))
    if (~solved).mean() > trust.MOST_FAILED:
        raise ConvergenceError(
            f"{(~solved).sum():,} of {draws:,} drawn models could not be solved accurately, "
            "because some of their states are almost never reached from others. Use a horizon "
            "or a discount, or more data."
        )

    def kept(array: np.ndarray, **allowances: Any) -> Draws:
        return Draws(array if solved.all() else array[solved], **allowances)

    reasons = {
        "optimal_value": trust.too_thin(posterior, start, considered, trust.VISITS_FOR_VALUES),
        "best_action": trust.too_thin(posterior, start, considered, trust.VISITS_FOR_BEST_ACTION),
    }
    ties: list[dict[str, Any]] = [{}, {}, {}]
    is_in_doubt = choices or (np.count_nonzero(best.votes, axis=2) > 1).any()
    if is_in_doubt and not reasons["optimal_value"]:
        ranked = (
            [choices[name] for name in sorted(chosen, key=chosen.__getitem__)] if chosen else []
        )
        ties = _allowances_for_ties(blocks, best, None if choices else own, ranked, keep_q)
    least = _least_value(posterior, objective)
    least = -np.inf if (best.value < least).any() else least
    regret = None
    if own is not None and followed is not None:
        used = followed.max(axis=0) > 0
        reasons["value"] = trust.too_thin(posterior, start, used, trust.VISITS_FOR_VALUES)
        reasons["regret"] = reasons["optimal_value"] or reasons["value"]
        regret = np.subtract(
            best.value, own.value, out=np.zeros(draws), where=best.value != own.value
        )
        regret = regret if choices else np.maximum(regret, 0)  # below 0 only by rounding
    return Inference(
        blocks.posterior,
        objective,
        optimal_value=kept(best.value, **ties[0], least=least),
        optimal_values=kept(best.values, **ties[1]) if keep_q else None,
        q=kept(best.q, **ties[2]) if keep_q else None,
        best_action=best.wins / np.maximum(best.wins.sum(axis=1, keepdims=True), 1),
        best_candidate=chosen,
        value=None if own is None else kept(own.value),
        values=kept(own.values) if own is not None and keep_q else None,
        regret=None
        if regret is None
        else kept(regret, **ties[0], least=-np.inf if choices else 0.0),
        withheld={name: reason for name, reason in reasons.items() if reason},
        failed=float((~solved).mean()),
        _value_of=partial(_value_of, blocks, solved),
        _parameters=partial(_parameters, blocks, solved),
    )


def _allowances_for_ties(
    blocks: Blocks,
    best: SolvedDraws,
    own: SolvedDraws | None,
    candidates: list[np.ndarray],
    keep_q: bool,
) -> list[dict[str, Any]]:
    """For the optimum's value, values and Q-values, as `Draws` takes them. The first draws suffice.

    The optimum is worth no less than a policy that the data did not choose, so its estimate stays
    above those of a plain policy and of the user's `own`. `candidates` end with the best-looking.
    """
    if candidates:
        plain, favourite = candidates[0], candidates[-1]
    else:
        space = blocks.posterior.task.space
        likeliest = np.where(space.allowed, best.votes, -1).argmax(axis=2)
        plain = space.uniform_policy()[None]
        favourite = np.eye(len(space.actions))[likeliest] * space.allowed
    followed = blocks.following(favourite, keep_q, keep_q, _DRAWS_FOR_BIAS)
    others = [blocks.following(plain, keep_q, keep_q, _DRAWS_FOR_BIAS), *filter(None, [own])]

    def allowances(at: int) -> dict[str, Any]:
        regrets = best[at][:_DRAWS_FOR_BIAS] - followed[at]
        bias = estimated_bias(regrets)
        for other in filter(len, (found[at] for found in others)):
            bias = np.fmin(bias, Draws(best[at][: len(other)]).median - Draws(other).median)
        return {"below": DRAWS_BIAS_PER_GAP * limiting_gap(regrets), "bias": np.maximum(bias, 0)}

    with np.errstate(invalid="ignore"):  # an action that is not allowed has a Q-value of −∞
        return [allowances(at) for at in range(3 if keep_q else 1)]


def _least_value(posterior: TabularPosterior, objective: Objective) -> float:
    """That of the worst reward at every step, or 0 if none is negative, as episodes may end."""
    task, prior, rewards = posterior.task, posterior.prior, posterior.rewards
    worst = rewards.bounds(task)[0] if task.given_range is None else task.given_range[0]
    if isinstance(rewards, KnownRewards):
        worst = (task.rewards if rewards.means is None else rewards.means)[task.space.allowed].min()
    elif isinstance(rewards, ModelledRewards) and isinstance(prior, Parametric):
        worst = worst if prior.family(task).rewards_vary else as_arrays(prior.at_median)[1].min()
    discount, horizon = discount_of(objective), horizon_of(objective) or np.inf
    steps = horizon if discount == 1 else (1 - discount**horizon) / (1 - discount)
    if not worst < 0:
        return 0.0 if worst >= 0 else -np.inf
    return float(worst * (1 if isinstance(objective, AverageReward) else steps))


def _value_of(blocks: Blocks, solved: np.ndarray, policy: Any) -> Draws | str:
    space, horizon = blocks.posterior.task.space, horizon_of(blocks.objective)
    followed = policy_probabilities(policy, space, horizon)
    used, needed = followed.sum(axis=0) > 0, trust.VISITS_FOR_VALUES
    reason = trust.too_thin(blocks.posterior, blocks.start, used, needed)
    return reason or Draws(blocks.following(followed, by_state=False).value[solved])


def _parameters(blocks: Blocks, solved: np.ndarray) -> dict[str, Draws]:
    return {name: Draws(draws.draws[solved]) for name, draws in blocks.parameters().items()}


def _named(candidates: Any) -> dict[Any, Any]:
    if candidates is None:
        return {}
    if not np.iterable(candidates) or not len(candidates):  # type: ignore[arg-type]
        raise InputError("candidates must be a list of policies, or a dict of them by name.")
    return dict(candidates) if isinstance(candidates, Mapping) else dict(enumerate(candidates))


def _best_candidate(
    blocks: Blocks, candidates: dict[Any, np.ndarray], keep_q: bool
) -> tuple[SolvedDraws, dict[Any, float]]:
    """In each draw, the findings of the candidate worth most; and each one's chance of being it."""
    values = np.empty((len(candidates), blocks.draws))
    best = None
    for index, candidate in enumerate(candidates.values()):
        found = blocks.following(candidate, keep_q, keep_q)
        values[index], best = found.value, best or found
        better = ~(found.value <= best.value) & ~np.isnan(best.value)
        for so_far, array in zip(best[: 3 if keep_q else 1], found, strict=False):
            so_far[better] = array[better]
    assert best is not None
    tied = np.isclose(values, best.value, rtol=1e-10, atol=0)
    wins = (tied / np.maximum(tied.sum(axis=0), 1)).sum(axis=1)
    first_steps = np.array([candidate[0] for candidate in candidates.values()])
    chances = dict(zip(candidates, (wins / max(wins.sum(), 1)).tolist(), strict=True))
    return best._replace(wins=np.tensordot(wins, first_steps, 1)), chances
