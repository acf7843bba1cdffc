"""`solve` for a game: each kind's solver proposes, and best responses certify."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from posterity._core.errors import ConvergenceError, InputError, whole_number
from posterity._core.work import tracked_job
from posterity.mdp.game import COOPERATIVE, GENERAL_SUM, ZERO_SUM, Game, GameObjective
from posterity.mdp.objectives import horizon_of
from posterity.mdp.policies import Policies, players_policies
from posterity.mdp.tabular import Tabular, as_rows
from posterity.solvers.games.profile import Equilibrium, Profile
from posterity.solvers.games.responses import planned
from posterity.solvers.games.zero_sum import minimax
from posterity.solvers.horizon import MAX_STAGE_PAIRS

# General-sum games from these sizes take about a second.
_MANY_STAGE_GAMES, _MANY_UNKNOWNS = 1000, 300


def solve_game(
    game: Game, objective: Any = None, near: Profile | None = None, progress: bool | None = False
) -> Equilibrium:
    objective = game.objective_or_own(objective)
    cells = horizon_of(objective) * game.payoffs[0].size
    whole_number("Horizon × states × joint actions", cells, least=0, most=MAX_STAGE_PAIRS)
    if near is not None:
        _check_near(game, objective, near)
    if progress is False or (progress is None and not _takes_long(game, objective)):
        return _certified(game, objective, near, lambda _: None)
    with tracked_job("Solving", 1, progress) as job:
        shown = 0.0

        def reached(share: float) -> None:
            nonlocal shown
            job.report(max(share - shown, 0))
            shown = max(share, shown)

        equilibrium = _certified(game, objective, near, reached)
        reached(1)
        return equilibrium


def _takes_long(game: Game, objective: GameObjective) -> bool:
    if game.kind != GENERAL_SUM:
        return False
    if horizon := horizon_of(objective):
        return horizon * len(game.states) >= _MANY_STAGE_GAMES
    return len(game.states) * sum(game.space.action_counts) >= _MANY_UNKNOWNS


def _certified(
    game: Game, objective: GameObjective, near: Profile | None, reached: Callable[[float], None]
) -> Equilibrium:
    least = np.inf
    for policies, selection in _candidates(game, objective, near, reached):
        equilibrium = Equilibrium(game, objective, policies, selection)
        if equilibrium.nash:
            return equilibrium
        least = min(least, equilibrium.exploitability)
    best = f": the best policies found can be exploited by {least:.3g}" if least < np.inf else ""
    raise ConvergenceError(
        f"Could not certify an equilibrium{best}. Use a horizon, or a discount further from 1."
    )


def evaluate_game(game: Game, policies: Any, objective: Any = None) -> Profile:
    objective = game.objective_or_own(objective)
    return Profile(game, objective, players_policies(policies, game.space, horizon_of(objective)))


def _check_near(game: Game, objective: GameObjective, near: Any) -> None:
    if not (
        isinstance(near, Profile)
        and [policy.shape[1:] for policy in near.staged] == [own.shape for own in game.space.own]
        and all(len(policy) in (1, horizon_of(objective)) for policy in near.staged)
    ):
        raise InputError(
            "near must be an equilibrium of a game with the same states, actions and horizon."
        )


def _candidates(
    game: Game, objective: GameObjective, near: Profile | None, reached: Callable[[float], None]
) -> Iterator[tuple[Policies, str]]:
    if game.kind == COOPERATIVE:
        yield _best_for_all(game, objective), "the best joint policy"
    elif game.kind == ZERO_SUM:
        guess = near.values[0] if near else None
        yield minimax(game, objective, guess), "minimax, whose values all equilibria share"
    else:
        from posterity.solvers.games.general_sum import candidates

        yield from candidates(game, objective, near, reached)


def _best_for_all(game: Game, objective: GameObjective) -> Policies:
    space = game.space
    model = Tabular(as_rows(game.matrix), game.payoffs[0].copy(), space.allowed)
    joint = planned(model, objective).policy
    return [
        (np.eye(count)[part[joint]] * ~space.terminal[:, None])
        for count, part in zip(space.action_counts, space.choices, strict=True)
    ]
