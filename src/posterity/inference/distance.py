"""Li and Laber's Hellinger semi-distance between models (equation 1), and its weights μ."""

import itertools
import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from posterity._core.arrays import numeric
from posterity._core.errors import InputError, finite_number, probability, whole_number
from posterity._core.types import Label, PolicyLike
from posterity.mdp.continuous import Chooser, ContinuousMDP, Normal, Simulator, chooser, rollout
from posterity.mdp.finite import MDP, checked_model
from posterity.mdp.game import Game
from posterity.mdp.objectives import Objective, horizon_of
from posterity.mdp.policies import players_policies, policy_probabilities
from posterity.mdp.spaces import FiniteSpace
from posterity.posteriors.drawn import DrawnModel
from posterity.posteriors.posterior import Posterior
from posterity.solvers.games.profile import Coalition

MAX_RECURRENCE_CELLS = 25_000_000  # pairs²
_COUNTED = 64  # pairs at a time
_DENSE = 0.1  # the share of transitions above which a dense product is quicker
_NEGLIGIBLE = 1e-12


def hellinger(
    first: MDP | Game | Sequence[Game] | Simulator,
    second: MDP | Game | Sequence[Game] | Simulator,
    weights: "ArrayLike | Occupancy",
) -> Any:
    """d_μ = √(Σ μ(s, a) Σ (√p − √p′)²), with no factor ½. Rewards play no part in it.

    Args:
        first, second: two MDPs, two games or two continuous models. Either may be a batch of MDPs,
            or a list of games.
        weights: μ, as `distance_weights` gives it.

    Returns:
        The distance, or one for each model of a batch.

    Example:
        >>> import posterity as po
        >>> game, other = po.coordination(0.5, 0.5), po.coordination(0.5, 0.9)
        >>> round(float(po.hellinger(game, other, po.distance_weights(game))), 3)
        0.211

    References:
        Li and Laber (2019), equations (1) and (17).
    """
    if isinstance(first, Game | Sequence) or isinstance(second, Game | Sequence):
        return _between_games(first, second, weights)
    if isinstance(first, Simulator) or isinstance(second, Simulator):
        return normal_hellinger(first, second, weights)
    shape, weights = checked_model(first).space.shape, numeric("weights", weights)
    if checked_model(second).space.shape != shape or weights.shape != shape:
        raise InputError(f"Both models and the weights need the same {shape} states and actions.")
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise InputError("The weights must be finite and at least 0.")
    if first.batch_size and second.batch_size and first.batch_size != second.batch_size:
        raise InputError("Two batches must hold the same number of models.")
    if first.is_sparse and second.is_sparse:
        squares = (first.matrix.sqrt() - second.matrix.sqrt()).power(2).sum(axis=1)
    else:
        squares = ((np.sqrt(dense_matrix(first)) - np.sqrt(dense_matrix(second))) ** 2).sum(axis=-1)
    return np.sqrt(squares @ weights.ravel())


def _between_games(first: Any, second: Any, weights: Any) -> Any:
    """That between their MDPs over joint actions."""
    ones, others = (side if isinstance(side, list | tuple) else [side] for side in (first, second))
    if not (ones and others and all(isinstance(game, Game) for game in (*ones, *others))):
        raise InputError("Give two MDPs, or a game with another game or a list of games.")
    if len(ones) != len(others) and 1 not in (len(ones), len(others)):
        raise InputError("Two batches must hold the same number of models.")
    space, weights = ones[0].space, numeric("weights", weights)
    shape = len(space.states), *space.action_counts
    if weights.shape != shape or any(game.rewards.shape[1:] != shape for game in (*ones, *others)):
        raise InputError(f"Both games and the weights need the same {shape} states and actions.")
    models = ([game.mdp() for game in side] for side in (ones, others))
    pairs = itertools.product(*models) if len(ones) != len(others) else zip(*models, strict=True)
    found = np.array([hellinger(one, other, weights.reshape(space.shape)) for one, other in pairs])
    return found[0] if isinstance(first, Game) and isinstance(second, Game) else found


def dense_matrix(mdp: MDP) -> np.ndarray:
    return mdp.matrix.toarray() if mdp.is_sparse else mdp.matrix


def distance_weights(
    model: MDP | Game | Simulator | Posterior,
    objective: Objective | None = None,
    *,
    policy: PolicyLike | Label | Sequence[PolicyLike] | Mapping[Any, PolicyLike] = None,
    exploration: float = 1.0,
    decay: float | None = None,
) -> Any:
    """The paper's μ as `[s, a]`, scaled to sum to 1. A posterior's mean stands in for the truth.

    With episodes (Lemma 2.2), it is Σ `decay`^t P(S_t = s, A_t = a) under `policy`. By default the
    policy is uniform, and the decay is 1 − 1/H, or .99 with no horizon. Without episodes
    (Assumption 2.1), it is what any policy that explores at the rate `exploration` is sure of.

    For a game it is `[s, a1, …, aK]`. Each player has a `policy`, and explores independently.
    With continuous states it is always the first of these, as simulated pairs and their weights.
    """
    if isinstance(model, Posterior):
        objective, model = objective or model.task.objective, model.mean()
    objective = objective or getattr(model, "objective", None)
    horizon = horizon_of(objective) if objective else 0
    if decay is None:
        decay = 1 - 1 / max(horizon, 2) if horizon else 0.99
    if not 0 < finite_number("decay", decay) < 1:
        raise InputError(f"decay must be between 0 and 1, not {decay}.")
    if isinstance(model, Simulator):
        return simulated_occupancy(model, policy, decay, horizon)
    if isinstance(model, Game) and policy is not None:
        policy = _joint_policy(model, policy, horizon)
    if not isinstance(model, Game) and checked_model(model).batch_size is not None:
        raise InputError("The weights belong to one model, not a batch.")
    if horizon or model.space.terminal.any():
        uniform = model.space.uniform_policy()
        shares = policy_probabilities(uniform if policy is None else policy, model.space, horizon)
        weights = _occupancy(model, shares, decay, horizon)
    else:
        weights = guaranteed_visits(model, exploration)[0]
    if not weights.any():
        raise InputError(
            "No state-action pair is sure to be visited again, so the distance has no weights. "
            "Give exploration above 0 and a model in which some state can be reached from every "
            "state. Or use an objective with episodes."
        )
    counts = [len(own.actions) for own in _choosers(model)]
    return weights.reshape(-1, *counts) / weights.sum()


def _choosers(model: MDP | Game) -> Sequence[FiniteSpace]:
    return model.space.own if isinstance(model, Game) else [model.space]


def _joint_policy(game: Game, policies: Any, horizon: int) -> np.ndarray:
    """`[s, j]`, after an axis of stages if there is a horizon."""
    staged, everyone = players_policies(policies, game.space, horizon), Coalition(game.space, ())
    joint = np.array([everyone.probabilities(staged, stage)[:, 0] for stage in range(horizon or 1)])
    return joint if horizon else joint[0]


def _occupancy(mdp: MDP | Game, policy: np.ndarray, decay: float, horizon: int) -> np.ndarray:
    total, alive, step = np.zeros(mdp.space.shape), mdp.start, 0
    while alive.sum() > _NEGLIGIBLE and (step < horizon or not horizon):
        pairs = alive[:, None] * policy[min(step, len(policy) - 1)]
        total, alive, step = total + pairs, decay * (pairs.ravel() @ mdp.matrix), step + 1
    return total


def guaranteed_visits(mdp: MDP | Game, exploration: float) -> tuple[np.ndarray, int]:
    """Assumption 2.1's αμ(s, a), and its k: the fewest steps that make all it can positive.

    That is the least share of the next k steps that a pair can expect, from any pair before and
    under any policy that acts uniformly with probability δ. An adversary who minimises the visits
    chooses the rest of the time, so it is k steps of dynamic programming for each pair. In a game
    each player has a coin of their own, and `a` is a joint action.
    """
    probability("exploration", exploration)
    pairs = whole_number(
        "The number of pairs", mdp.space.allowed.size, most=MAX_RECURRENCE_CELLS**0.5
    )
    matrix = sparse.csr_array(mdp.matrix)
    if matrix.nnz > _DENSE * math.prod(matrix.shape):
        matrix = matrix.toarray()
    # Each counted pair is a problem of its own, so a few at a time keep memory from growing as n².
    blocks = np.array_split(np.arange(pairs), -(-pairs // _COUNTED))
    shares = partial(_least_shares, mdp, matrix, exploration)
    found = [shares(block) for block in blocks]
    steps = max(int(np.count_nonzero(own, axis=1).argmax()) for own in found)
    sure = [
        own[steps] if steps < len(own) else shares(block, steps)[steps]
        for own, block in zip(found, blocks, strict=True)
    ]
    return np.concatenate(sure).reshape(mdp.space.shape), steps


def _least_shares(
    mdp: MDP | Game, matrix: Any, exploration: float, counted: np.ndarray, least_steps: int = 0
) -> np.ndarray:
    """`[k, counted pair]`, from k = 0 to `least_steps`, and on until no more can turn positive."""
    (states, actions), allowed = mdp.space.shape, mdp.space.allowed
    uniforms = [own.uniform_policy() for own in _choosers(mdp)]
    ahead: np.ndarray = np.zeros((allowed.size, len(counted)))  # [pair before, pair counted]
    shares, positives = [np.zeros(len(counted))], -1
    for step in range(1, states + 2):
        q, earlier = ahead, 1
        q[counted, np.arange(len(counted))] += 1
        for uniform in uniforms:  # q becomes the visits after choosing an action, or exploring
            q = q.reshape(states, earlier, uniform.shape[1], -1)
            q = (1 - exploration) * q + exploration * (uniform[:, None, None] @ q)
            earlier *= uniform.shape[1]
        visits = q.reshape(states, actions, -1).min(axis=1, where=allowed[..., None], initial=step)
        ahead = matrix @ np.where(mdp.space.terminal[:, None], 0, visits)
        shares.append(ahead.min(axis=0, where=allowed.reshape(-1, 1), initial=step) / step)
        before, positives = positives, int(np.count_nonzero(ahead))
        if positives in (before, ahead.size) and step >= least_steps:
            break
    return np.array(shares)


POINTS = 4000
_LONGEST = 500  # steps of an occupancy


class Occupancy(NamedTuple):
    """μ, as simulated pairs whose weights sum to 1."""

    states: np.ndarray
    actions: np.ndarray  # indices
    weights: np.ndarray


def simulated_occupancy(model: Any, policy: Any, decay: float, horizon: int) -> Occupancy:
    """Σ `decay`^t P(S_t, A_t), under `policy` or else uniformly random actions."""
    rng, steps = np.random.default_rng(0), min(horizon or _LONGEST, _LONGEST)
    paths = max(POINTS // steps, 50)
    choose = at_random(model, rng) if policy is None else chooser(model.space, policy)
    parts = [
        (step.states, step.actions, decay**stage * is_live)
        for stage, (step, is_live) in enumerate(rollout(model, choose, paths, steps, rng))
    ]
    states, actions, weights = map(np.concatenate, zip(*parts, strict=True))
    return Occupancy(states, actions, weights / weights.sum())


def at_random(model: Any, rng: np.random.Generator) -> Chooser:
    return lambda states, _: rng.integers(len(model.space.actions), size=len(states))


def normal_hellinger(first: Any, second: Any, where: Any) -> float:
    """Of the variables that follow the dynamics. Inputs are left out."""
    if not all(isinstance(model, ContinuousMDP | DrawnModel) for model in (first, second)):
        raise InputError("Both models must be continuous, or both finite.")
    if not isinstance(where, Occupancy):
        raise InputError("For continuous models, the weights come from distance_weights.")
    if first.space.variables.columns != second.space.variables.columns:
        raise InputError("Both models need the same variables.")
    if first.space.categorical_outputs:
        raise InputError(
            "The Hellinger distance compares normal densities, so it cannot be used with a "
            "categorical variable that changes."
        )
    laws = (model.normal(where.states, where.actions) for model in (first, second))
    return float(np.sqrt(where.weights @ _squared_distances(*laws)))


def _squared_distances(first: Normal, second: Normal) -> np.ndarray:
    """∫ (√p − √q)², which is 2 − 2 × Bhattacharyya's coefficient."""
    pooled, apart = (first.covariance + second.covariance) / 2, first.means - second.means
    one, other, both = np.linalg.slogdet([first.covariance, second.covariance, pooled])[1]
    if np.isinf(both):
        raise InputError(
            "The Hellinger distance compares densities, and a variable with no noise has none. "
            "Give every variable some noise."
        )
    lengths = (apart * np.linalg.solve(pooled, apart.T).T).sum(axis=1)
    return np.maximum(-2 * np.expm1((one + other) / 4 - both / 2 - lengths / 8), 0)
