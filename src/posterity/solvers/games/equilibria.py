"""`solve` for a game. The method for its kind proposes policies, and best responses certify them.

A cooperative game is an MDP over joint actions, and a zero-sum game has minimax values. A
general-sum game may have many equilibria: the one chosen is the end of the logit path or, given the
equilibrium of a similar game, the one near it. In a large game, annealing or value iteration
stands in for the path.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from posterity._core.errors import ConvergenceError, InputError, whole_number
from posterity._core.randomness import stream
from posterity._core.work import tracked_job
from posterity.mdp.game import COOPERATIVE, GENERAL_SUM, ZERO_SUM, Game, GameObjective
from posterity.mdp.objectives import Discounted, Horizon, Objective, horizon_of
from posterity.mdp.policies import Policies, players_policies
from posterity.mdp.tabular import Tabular, as_rows
from posterity.solvers.bellman import MAX_STAGE_PAIRS
from posterity.solvers.games import nash_iteration
from posterity.solvers.games.annealing import Annealing
from posterity.solvers.games.logit import LogitPath, Report
from posterity.solvers.games.profile import (
    Coalition,
    Equilibrium,
    Profile,
    backup,
    is_plainly_nash,
    one_step_gains,
    planned,
)
from posterity.solvers.games.zero_sum import minimax

MAX_UNKNOWNS = 20_000
_ANNEALED_FROM = 50  # states
_GUESSES = 40  # from value iteration
_LAST_RESORT = 30_000_000  # states² × steps along the path, where annealing has failed
_LAST_RESORT_UP_TO = 500  # states. Beyond, those steps are too few, and each can take seconds
_FROM_UNIFORM = "the end of the logit path from uniform play"
_FROM_ELSEWHERE = "the end of a logit path from fixed, uneven play"
_NEAR = "Newton's method from the given equilibrium"
_FROM_NEAR = "the end of the logit path from the given equilibrium"
_ANNEALED = "logit annealing from uniform play"
_ITERATED = "value iteration over each state's equilibria, where annealing did not settle"
_DAMPED_NEAR = "damped Newton steps from the given equilibrium"
_BACKWARD = "backward induction: each stage game's equilibrium near that of the step after"
_BACKWARD_NEAR = "backward induction: each stage game's equilibrium near the given one"
_LEAST_WEIGHT = 0.02  # a path cannot start from a probability of 0
_OTHER_CENTRES = 6

# General-sum games from these sizes take about a second.
_MANY_STAGE_GAMES, _MANY_UNKNOWNS = 1000, 300


def solve_game(
    game: Game,
    objective: Objective | None = None,
    near: Profile | None = None,
    progress: bool | None = False,
) -> Equilibrium:
    """If `progress` is None, a long solve shows a bar at a terminal."""
    objective = game.objective_or_own(objective)
    cells = horizon_of(objective) * game.payoffs[0].size
    whole_number("Horizon × states × joint actions", cells, least=0, most=MAX_STAGE_PAIRS)
    if near is not None:
        _check_near(game, objective, near)
    if progress is False or (progress is None and not _takes_long(game, objective)):
        return _certified(game, objective, near, lambda _: None)
    with tracked_job("Solving", 1, progress) as job:
        shown = 0.0

        def report(share: float) -> None:
            nonlocal shown
            job.report(max(share - shown, 0))
            shown = max(share, shown)

        equilibrium = _certified(game, objective, near, report)
        report(1)
        return equilibrium


def _takes_long(game: Game, objective: GameObjective) -> bool:
    if game.kind != GENERAL_SUM:
        return False
    if horizon := horizon_of(objective):
        return horizon * len(game.states) >= _MANY_STAGE_GAMES
    return len(game.states) * sum(game.space.action_counts) >= _MANY_UNKNOWNS


def _certified(
    game: Game, objective: GameObjective, near: Profile | None, report: Callable[[float], None]
) -> Equilibrium:
    least = np.inf
    for policies, selection in _candidates(game, objective, near, report):
        equilibrium = Equilibrium(game, objective, policies, selection)
        if is_plainly_nash(equilibrium) or equilibrium.nash:
            return equilibrium
        least = min(least, equilibrium.exploitability)
    best = f": the best policies found can be exploited by {least:.3g}" if least < np.inf else ""
    raise ConvergenceError(
        f"Could not certify an equilibrium{best}. Use a horizon, or a discount further from 1."
    )


def evaluate_game(game: Game, policies: Any, objective: Objective | None = None) -> Profile:
    """`evaluate` for a game."""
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
    game: Game, objective: GameObjective, near: Profile | None, report: Callable[[float], None]
) -> Iterator[tuple[Policies, str]]:
    if game.kind == COOPERATIVE:
        yield _best_joint_policy(game, objective), "the best joint policy"
    elif game.kind == ZERO_SUM:
        guess = near.values[0] if near else None
        yield minimax(game, objective, guess), "minimax, whose values all equilibria share"
    else:
        yield from _general_sum_candidates(game, objective, near, report)


def _best_joint_policy(game: Game, objective: GameObjective) -> Policies:
    space = game.space
    model = Tabular(as_rows(game.matrix), game.payoffs[0].copy(), space.allowed)
    joint = planned(model, objective).policy
    return [
        (np.eye(count)[part[joint]] * ~space.terminal[:, None])
        for count, part in zip(space.action_counts, space.choices, strict=True)
    ]


def _general_sum_candidates(
    game: Game, objective: GameObjective, near: Profile | None, report: Report
) -> Iterator[tuple[Policies, str]]:
    """Policies for the caller to certify, each with the rule that selected it."""
    allowed = [own.allowed for own in game.space.own]
    guesses = _side_by_side(near.staged) * np.hstack(allowed) if near else None
    if isinstance(objective, Horizon):
        policies = _backward(game, objective, guesses, report)
        yield policies, _BACKWARD_NEAR if near else _BACKWARD
        return
    whole_number(
        "For a discounted general-sum game, states × (players + all their actions)",
        len(game.states) * (len(game.players) + sum(game.space.action_counts)),
        most=MAX_UNKNOWNS,
    )
    guess, values = (guesses[0], near.values) if near and guesses is not None else (None, None)
    found = _search(game.matrix, game.payoffs, objective, allowed, guess, values, report)
    for policy, rule in found:
        yield _by_player(game, policy[None]), rule


def _search(
    matrix: Any,
    payoffs: np.ndarray,
    objective: Discounted,
    allowed: list[np.ndarray],
    guess: np.ndarray | None,
    values: np.ndarray | None,
    report: Report = lambda _: None,
) -> Iterator[tuple[np.ndarray, str]]:
    # Each player's payoffs are scaled to a range of 1, so that their units select nothing.
    spans = np.ptp(payoffs, axis=(1, 2))[:, None]
    spans = np.where(spans > 0, spans, np.maximum(np.abs(payoffs[:, 0, :1]), 1e-100))
    problem = matrix, payoffs / spans[..., None], objective.discount, allowed
    shape = len(allowed[0]), sum(mask.shape[1] for mask in allowed)
    if shape[0] >= _ANNEALED_FROM:
        if guess is not None and values is not None:
            yield Annealing(*problem).from_guess(guess, values / spans, report), _DAMPED_NEAR
        yield from _search_large(problem, shape, report)
        return
    path = LogitPath(*problem)
    if guess is not None and values is not None:
        if (policy := path.newton(guess, values / spans)) is not None:
            yield policy, _NEAR
        if (policy := path.follow(guess + _LEAST_WEIGHT, 1, report)) is not None:
            yield policy, _FROM_NEAR
    for care in (1, 4):
        if (policy := path.follow(np.ones(shape), care, report)) is not None:
            yield policy, _FROM_UNIFORM
    # Symmetry can make the path branch. From almost any other centre, it does not.
    for attempt in range(_OTHER_CENTRES):
        weights = stream(0, attempt).uniform(0.2, 1, shape)
        if (policy := path.follow(weights, 1 + attempt, report)) is not None:
            yield policy, _FROM_ELSEWHERE


def _search_large(
    problem: tuple[Any, np.ndarray, float, list[np.ndarray]], shape: tuple[int, int], report: Report
) -> Iterator[tuple[np.ndarray, str]]:
    annealing, counts = Annealing(*problem), [mask.shape[1] for mask in problem[-1]]
    yield annealing.from_uniform(report), _ANNEALED
    if len(counts) == 2 and max(counts) <= nash_iteration.MOST_ACTIONS:
        for guess in itertools.islice(nash_iteration.guesses(*problem), _GUESSES):
            yield Annealing(*problem).from_guess(*guess, report, rounds=1), _ITERATED
            yield annealing.go_on(report, is_patient=False), _ANNEALED  # it may settle after all
    yield annealing.go_on(report, is_patient=True), _ANNEALED
    if shape[0] <= _LAST_RESORT_UP_TO:
        steps = 1 + _LAST_RESORT // shape[0] ** 2
        if (policy := LogitPath(*problem).follow(np.ones(shape), 1, report, steps)) is not None:
            yield policy, _FROM_UNIFORM


def _backward(
    game: Game, objective: Horizon, guesses: np.ndarray | None, report: Report
) -> Policies:
    space, horizon = game.space, objective.steps
    plan = np.zeros((horizon, len(game.states), sum(space.action_counts)))
    policies, everyone = _by_player(game, plan), Coalition(space, ())
    values = np.zeros(game.payoffs.shape[:2])

    def values_of(q: np.ndarray, stage: int) -> np.ndarray:
        return everyone.expect(everyone.probabilities(policies, stage), q)[..., 0]

    for stage in reversed(range(horizon)):
        q = backup(game, game.payoffs, objective.discount * values)
        has_guess = guesses is not None or stage + 1 < horizon
        if has_guess:
            plan[stage] = (
                plan[stage + 1] if guesses is None else guesses[min(stage, len(guesses) - 1)]
            )
        values = values_of(q, stage)
        unsettled = ~space.terminal
        if has_guess:
            rounding = 1e-14 * np.abs(q).max(axis=(1, 2))[:, None]
            unsettled = (one_step_gains(space, plan[stage], q, values) > rounding).any(axis=0)
        for state in np.flatnonzero(unsettled):
            at = slice(state, state + 1)
            allowed = [own.allowed[at] for own in space.own]
            guess = plan[stage, at] if has_guess else None
            plan[stage, at] = _stage_equilibrium(q[:, at], allowed, guess, values[:, at])
            report((horizon - 1 - stage + state / len(game.states)) / horizon)
        values = values_of(q, stage)
    return policies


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
    ends = itertools.accumulate(game.space.action_counts, initial=0)
    return [plan[..., start:stop] for start, stop in itertools.pairwise(ends)]
