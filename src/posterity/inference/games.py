"""The posterior of a game's values, regrets and exploitability (Li and Laber's Corollary 4.1)."""

import collections
import copy
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from posterity._core.errors import ConvergenceError, InputError, whole_number
from posterity._core.randomness import stream
from posterity._core.types import PolicyLike, Start
from posterity._core.work import tracked_job
from posterity.inference import trust
from posterity.inference.draws import MAX_DRAWS, Draws
from posterity.inference.result import GAME_REGRETS, Inference, value_by_repeating
from posterity.inference.ties import BIAS_PER_GAP, DRAWS_BIAS_PER_GAP
from posterity.io.files import PathLike
from posterity.io.policies import read_policies
from posterity.mdp.game import Game, GameObjective, game_objective
from posterity.mdp.objectives import Objective, horizon_of
from posterity.mdp.policies import Policies, players_policies
from posterity.posteriors.games import MultiplayerPosterior, RunningGamePosterior
from posterity.posteriors.parametric.prior import Parametric
from posterity.posteriors.parametric.running import draw_atom
from posterity.posteriors.posterior import Posterior
from posterity.solvers.games.equilibria import solve_game
from posterity.solvers.games.profile import Coalition, Equilibrium, Profile

GAME_DRAWS = 1000
_DRAW_TOLERANCE = 1e-9
_MAX_KEPT = 100_000_000  # numbers in `parameters`
_AT_EQUILIBRIUM = ("equilibrium_value", *GAME_REGRETS)
_QUANTITIES = ("value", "exploitability", *_AT_EQUILIBRIUM)


class Regrets(NamedTuple):
    """`[k]`: how far each player's value falls from the truth's equilibrium, on either side."""

    unilateral: np.ndarray  # (20): only player k acts on a draw
    joint: np.ndarray  # (21) is the largest of these: each acts on a draw of their own
    shared: np.ndarray  # all act on the first draw


def regrets(truth: Equilibrium, drawn: Sequence[Profile]) -> Regrets:
    """`drawn` holds an equilibrium of an independent draw for each player."""

    def gap(policies: Policies) -> np.ndarray:
        return np.abs(Profile(truth.game, truth.objective, policies).value - truth.value)

    own = [profile.staged[k] for k, profile in enumerate(drawn)]
    alone = [gap([*truth.staged[:k], p, *truth.staged[k + 1 :]])[k] for k, p in enumerate(own)]
    return Regrets(np.array(alone), gap(own), gap(drawn[0].staged))


def infer_game(
    posterior: Posterior,
    objective: Objective,
    *,
    policies: Sequence[PolicyLike] | Mapping[Any, PolicyLike] | PathLike | None = None,
    start: Start | None = None,
    draws: int = GAME_DRAWS,
    seed: int = 0,
    progress: bool | None = None,
) -> Inference:
    """Draw games from a posterior, and follow one equilibrium through them.

    Args:
        policies: a policy for each player, whose values and exploitability are wanted; or a table
            of them, as for `play`. By default, the equilibrium of the posterior-mean game.
        start: the state or distribution that values are from; by default the posterior's.
        objective: a discount or a horizon.
        draws, seed, progress: as for `infer`.

    Returns:
        An `Inference`, with each player's values and regrets, and the exploitability.

    References:
        Li and Laber (2019), Corollary 4.1.
    """
    if not isinstance(posterior, MultiplayerPosterior):
        raise InputError(f"infer_game needs the posterior of a game, not {posterior!r}.")
    goal, draws = game_objective(objective), whole_number("draws", draws, most=MAX_DRAWS)
    rng, given = stream(whole_number("seed", seed, least=0)), posterior.task.space
    posterior = posterior.copy()
    again = partial(_infer_again, posterior, goal, start=start, draws=draws, seed=seed)
    running = posterior.running(_DRAW_TOLERANCE).starting_in(start)
    added, start = len(running.space.states) - len(given.states), running.start[: len(given.states)]
    reference = solve_game(running.mean(), goal, None, progress)
    followed = reference.staged
    if isinstance(policies, str | os.PathLike):
        policies = read_policies(policies, given, horizon_of(goal))
    if policies is not None:
        checked = players_policies(policies, given, horizon_of(goal))
        followed = [np.pad(policy, ((0, 0), (0, added), (0, 0))) for policy in checked]

    found: dict[str, list[Any]] = collections.defaultdict(list)
    switched, rules = 0, collections.Counter[str]()
    with tracked_job("Drawing", draws, progress) as job:
        solved = _solved_draws(running, reference, goal, rng)
        for _, (game, equilibrium, earlier) in zip(range(draws), solved, strict=False):
            profile = Profile(game, goal, followed)
            found["value"].append(profile.value)
            found["exploitability"].append(profile.exploitability)
            if equilibrium is not None:
                switched += _plays_other_actions(equilibrium, reference)
                rules[equilibrium.selection] += 1
                results = equilibrium.value, *regrets(equilibrium, earlier)
                for name, result in zip(_AT_EQUILIBRIUM, results, strict=True):
                    found[name].append(result)
            job.report(1)

    failed = 1 - len(found["equilibrium_value"]) / draws
    at_mean = Profile(reference.game, goal, followed)
    arrays = {name: np.array(found[name]) for name in _QUANTITIES}
    kept: dict[str, Any] = _allowing_for_ties(arrays, reference, at_mean, policies is None)
    return Inference(
        posterior,
        goal,
        _withheld(posterior, start, followed, failed),
        partial(value_by_repeating, again),
        partial(_parameters, posterior, draws, seed),
        equilibrium=reference,
        own_policies=policies is not None,
        **kept,
        switched=switched / draws,
        failed=failed,
        selected_by={rule: count / draws for rule, count in rules.most_common()},
    )


def _allowing_for_ties(
    found: dict[str, np.ndarray], equilibrium: Profile, followed: Profile, is_chosen: bool
) -> dict[str, Draws]:
    """Draws whose intervals reach further by their bias, as `inference.ties` explains.

    Policies that were chosen from the same data have a selection bias too, and a regret is 0 where
    everything ties.
    """

    def widened(name: str, bias: np.ndarray, least: float = -np.inf) -> Draws:
        return Draws(
            found[name], below=np.maximum(bias, 0), above=np.maximum(-bias, 0), least=least
        )

    def gap(name: str, at_mean: np.ndarray | float) -> np.ndarray:
        return found[name].mean(axis=0) - at_mean if len(found[name]) else np.zeros_like(at_mean)

    in_value = gap("equilibrium_value", equilibrium.value)
    in_exploitability = gap("exploitability", followed.exploitability)
    return {
        "value": widened("value", BIAS_PER_GAP * in_value * is_chosen),
        "equilibrium_value": widened("equilibrium_value", DRAWS_BIAS_PER_GAP * in_value),
        "exploitability": widened("exploitability", DRAWS_BIAS_PER_GAP * in_exploitability, 0.0),
    } | {name: Draws(found[name], below=np.inf, least=0.0) for name in GAME_REGRETS}


def _infer_again(
    posterior: Posterior, objective: Objective, policies: Any, **options: Any
) -> Inference:
    return infer_game(posterior, objective, policies=policies, **options)


def _parameters(posterior: MultiplayerPosterior, draws: int, seed: int) -> dict[str, Draws]:
    """Those of the games that the same seed drew."""
    running, rng, prior = posterior.running(_DRAW_TOLERANCE), stream(seed), posterior.prior
    found = collections.defaultdict(list)
    for _ in range((unused := len(running.space.players)) + draws):
        if isinstance(prior, Parametric):  # a draw's first random number chooses its atom
            atom = draw_atom(running.dynamics.weights, copy.deepcopy(rng).random())
            own = dict(zip(prior.parameters.names, running.dynamics.parameters[atom], strict=True))
            running.sample(rng)
        else:
            game = running.sample(rng)
            matrix = game.matrix.toarray() if sparse.issparse(game.matrix) else game.matrix
            own = {
                "transitions": matrix.reshape(*game.rewards.shape[1:], -1),
                "rewards": game.rewards,
            }
            whole_number("Draws × transitions", draws * matrix.size, most=_MAX_KEPT)
        for name, value in own.items():
            found[name].append(value)
    return {name: Draws(np.array(values[unused:])) for name, values in found.items()}


def _solved_draws(
    running: RunningGamePosterior,
    reference: Equilibrium,
    objective: GameObjective,
    rng: np.random.Generator,
) -> Iterator[tuple[Game, Equilibrium | None, list[Equilibrium]]]:
    """Draws, each with its equilibrium if it has one, and those of the K draws before it."""
    players = len(running.space.players)
    earlier = collections.deque([reference] * players, maxlen=players)
    count = 0
    while True:
        game = running.sample(rng)
        try:
            equilibrium = solve_game(game, objective, reference)
        except ConvergenceError:
            equilibrium = None
        if (count := count + 1) > players:
            yield game, equilibrium, list(earlier)
        if equilibrium is not None:
            earlier.append(equilibrium)


def _plays_other_actions(first: Profile, second: Profile) -> bool:
    pairs = zip(first.staged, second.staged, strict=True)
    return any(((one > 0) != (other > 0)).any() for one, other in pairs)


def _withheld(
    posterior: MultiplayerPosterior, start: np.ndarray, followed: Policies, failed: float
) -> dict[str, str]:
    space, needed = posterior.task.space, trust.VISITS_FOR_VALUES
    ever = [policy[:, : len(start)].max(axis=0, keepdims=True) for policy in followed]
    used = Coalition(space, ()).probabilities(ever)[:, 0] > 0
    dynamics, allowed = posterior.parts[0], space.allowed
    at_equilibrium = trust.too_thin(dynamics, start, allowed, needed)
    if failed > trust.MOST_FAILED:
        at_equilibrium = f"{failed:.1%} of draws have no equilibrium that could be certified."
    reasons = dict.fromkeys(_AT_EQUILIBRIUM, at_equilibrium) | {
        "value": trust.too_thin(dynamics, start, used, needed),
        "exploitability": trust.too_thin(dynamics, np.ones(len(start)), allowed, needed),
    }
    return {name: reason for name, reason in reasons.items() if reason}
