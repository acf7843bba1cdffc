"""Inference in a finite MDP: draw models, and solve each exactly (Li and Laber's Corollary 2.1)."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from posterity._core.errors import ConvergenceError, InputError, whole_number
from posterity._core.work import job_count
from posterity.inference import trust
from posterity.inference.blocks import Blocks, SolvedDraws
from posterity.inference.draws import MAX_DRAWS, Draws
from posterity.inference.result import Inference
from posterity.inference.ties import DRAWS_BIAS_PER_GAP, limiting_gap
from posterity.mdp.objectives import Objective, horizon_of
from posterity.mdp.policies import policy_probabilities
from posterity.mdp.validation import start_distribution
from posterity.posteriors.dirichlet import Dirichlet
from posterity.posteriors.rewards import Beta, NormalGamma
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

    def kept(array: np.ndarray, below: Any = 0.0, least: float = -np.inf) -> Draws:
        return Draws(array if solved.all() else array[solved], below=below, least=least)

    reasons = {
        "optimal_value": trust.too_thin(posterior, start, considered, trust.VISITS_FOR_VALUES),
        "best_action": trust.too_thin(posterior, start, considered, trust.VISITS_FOR_BEST_ACTION),
    }
    bias = [0.0, 0.0, 0.0]
    if _learns_each_pair(blocks) and not reasons["optimal_value"]:
        favourite = choices[max(chosen, key=chosen.__getitem__)] if chosen else None
        bias = _bias_from_ties(blocks, best, favourite, keep_q)
    stated = posterior.task.given_range
    cannot_lose = stated is not None and stated[0] >= 0 and not (best.value < 0).any()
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
        optimal_value=kept(best.value, bias[0], 0.0 if cannot_lose else -np.inf),
        optimal_values=kept(best.values, bias[1]) if keep_q else None,
        q=kept(best.q, bias[2]) if keep_q else None,
        best_action=best.wins / np.maximum(best.wins.sum(axis=1, keepdims=True), 1),
        best_candidate=chosen,
        value=None if own is None else kept(own.value),
        values=kept(own.values) if own is not None and keep_q else None,
        regret=None if regret is None else kept(regret, bias[0], -np.inf if choices else 0.0),
        withheld={name: reason for name, reason in reasons.items() if reason},
        failed=float((~solved).mean()),
        _value_of=partial(_value_of, blocks, solved),
        _parameters=partial(_parameters, blocks, solved),
    )


def _learns_each_pair(blocks: Blocks) -> bool:
    """Whether each state and action has noise of its own, for an optimum to seek out."""
    posterior = blocks.posterior
    learns_rewards = isinstance(posterior.rewards, Beta | NormalGamma)
    return isinstance(posterior.prior, Dirichlet) or (learns_rewards and not blocks.is_large)


def _bias_from_ties(
    blocks: Blocks, best: SolvedDraws, favourite: np.ndarray | None, keep_q: bool
) -> list[Any]:
    """How much too high the draws of the optimum's value, values and Q-values may be.

    `favourite` is the best-looking candidate, if there are candidates. The first draws suffice.
    """
    first = replace(blocks, draws=min(blocks.draws, _DRAWS_FOR_BIAS))
    policy = first.likeliest_policy() if favourite is None else favourite
    followed = first.following(policy, keep_q, keep_q)
    with np.errstate(invalid="ignore"):  # an action that is not allowed has a Q-value of −∞
        regrets = [best[at][: first.draws] - followed[at] for at in range(3 if keep_q else 1)]
    return [DRAWS_BIAS_PER_GAP * limiting_gap(regret) for regret in regrets]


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
