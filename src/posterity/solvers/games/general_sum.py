"""General-sum games: the end of the logit path, or the equilibrium near a given one."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from posterity._core.errors import ConvergenceError, whole_number
from posterity._core.randomness import stream
from posterity.mdp.game import Game, GameObjective
from posterity.mdp.objectives import Discounted, Horizon
from posterity.mdp.policies import Policies
from posterity.solvers.games.path import LogitPath, Reached
from posterity.solvers.games.profile import Profile
from posterity.solvers.games.responses import Coalition, backup

MAX_UNKNOWNS = 20_000
FROM_UNIFORM = "the end of the logit path from uniform play"
_FROM_ELSEWHERE = "the end of a logit path from fixed, uneven play"
_NEAR = "Newton's method from the given equilibrium"
_FROM_NEAR = "the end of the logit path from the given equilibrium"
_BACKWARD = "backward induction: each stage game's equilibrium near that of the step after"
_BACKWARD_NEAR = "backward induction: each stage game's equilibrium near the given one"
_BLUR = 0.02  # a path cannot start from a chance of 0
_OTHER_CENTRES = 6


def candidates(
    game: Game, objective: GameObjective, near: Profile | None, reached: Reached
) -> Iterator[tuple[Policies, str]]:
    """Policies for the caller to certify, each with the rule that selected it."""
    allowed = [own.allowed for own in game.space.own]
    guesses = _side_by_side(near.staged) * np.hstack(allowed) if near else None
    if isinstance(objective, Horizon):
        policies = _backward(game, objective.steps, guesses, reached)
        yield policies, _BACKWARD_NEAR if near else _BACKWARD
        return
    whole_number(
        "For a discounted general-sum game, states × (players + all their actions)",
        len(game.states) * (len(game.players) + sum(game.space.action_counts)),
        most=MAX_UNKNOWNS,
    )
    guess, values = (guesses[0], near.values) if near and guesses is not None else (None, None)
    found = _search(game.matrix, game.payoffs, objective, allowed, guess, values, reached)
    for policy, rule in found:
        yield _by_player(game, policy[None]), rule


def _search(
    matrix: Any,
    payoffs: np.ndarray,
    objective: Discounted,
    allowed: list[np.ndarray],
    guess: np.ndarray | None,
    values: np.ndarray | None,
    reached: Reached = lambda _: None,
) -> Iterator[tuple[np.ndarray, str]]:
    # Each player's payoffs are scaled to a range of 1, so that their units select nothing.
    spans = np.ptp(payoffs, axis=(1, 2))[:, None]
    spans = np.where(spans > 0, spans, np.maximum(np.abs(payoffs[:, 0, :1]), 1e-100))
    path = LogitPath(matrix, payoffs / spans[..., None], objective.discount, allowed)
    if guess is not None and values is not None:
        if (policy := path.newton(guess, values / spans)) is not None:
            yield policy, _NEAR
        if (policy := path.follow(guess + _BLUR, 1, reached)) is not None:
            yield policy, _FROM_NEAR
    shape = np.hstack(allowed).shape
    for care in (1, 4):
        if (policy := path.follow(np.ones(shape), care, reached)) is not None:
            yield policy, FROM_UNIFORM
    # Symmetry can make the path branch. From almost any other centre, it does not.
    for attempt in range(_OTHER_CENTRES):
        weights = stream(0, attempt).uniform(0.2, 1, shape)
        if (policy := path.follow(weights, 1 + attempt, reached)) is not None:
            yield policy, _FROM_ELSEWHERE


def _backward(game: Game, horizon: int, guesses: np.ndarray | None, reached: Reached) -> Policies:
    space = game.space
    plan = np.zeros((horizon, len(game.states), sum(space.action_counts)))
    policies, everyone = _by_player(game, plan), Coalition(space, ())
    values = np.zeros(game.payoffs.shape[:2])

    def values_of(q: np.ndarray, stage: int) -> np.ndarray:
        return everyone.expect(everyone.chances(policies, stage), q)[..., 0]

    for stage in reversed(range(horizon)):
        q = backup(game, game.payoffs, values)
        has_guess = guesses is not None or stage + 1 < horizon
        if has_guess:
            plan[stage] = (
                plan[stage + 1] if guesses is None else guesses[min(stage, len(guesses) - 1)]
            )
        values = values_of(q, stage)
        unsettled = _can_gain(game, policies, stage, q, values) if has_guess else ~space.terminal
        for state in np.flatnonzero(unsettled):
            at = slice(state, state + 1)
            allowed = [own.allowed[at] for own in space.own]
            guess = plan[stage, at] if has_guess else None
            plan[stage, at] = _stage_equilibrium(q[:, at], allowed, guess, values[:, at])
            reached((horizon - 1 - stage + state / len(game.states)) / horizon)
        values = values_of(q, stage)
    return policies


def _can_gain(
    game: Game, policies: Policies, stage: int, q: np.ndarray, values: np.ndarray
) -> np.ndarray:
    """`[s]`: whether some player would change their action in the stage games `q`."""
    gains = np.zeros(len(game.states), bool)
    for player in range(len(q)):
        alone = Coalition(game.space, [player])
        excess = alone.expect(alone.chances(policies, stage), q[player]) - values[player, :, None]
        gains |= (alone.allowed & (excess > 1e-14 * np.abs(q[player]).max())).any(axis=1)
    return gains


def _stage_equilibrium(
    q: np.ndarray, allowed: list[np.ndarray], guess: np.ndarray | None, values: np.ndarray
) -> np.ndarray:
    no_future = np.zeros((q.shape[2], 1))
    for policy, _ in _search(no_future, q, Discounted(0), allowed, guess, values):
        return policy
    raise ConvergenceError("Could not find an equilibrium of one of the stage games.")


def _side_by_side(policies: Policies) -> np.ndarray:
    """`[stage, s, slot]`, though some of the policies may be stationary."""
    stages = max(map(len, policies))
    return np.concatenate([own.repeat(stages // len(own), axis=0) for own in policies], axis=2)


def _by_player(game: Game, plan: np.ndarray) -> Policies:
    """Views of `[stage, s, slot]`."""
    return np.split(plan, np.cumsum(game.space.action_counts)[:-1], axis=2)
