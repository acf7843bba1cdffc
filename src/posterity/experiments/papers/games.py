"""Li and Laber's section 4: what contracts with data in a game, and what does not."""

from functools import partial
from typing import Any

import numpy as np

from posterity._core.randomness import stream
from posterity._core.work import tracked_job
from posterity.environments.games import coordination, random_game
from posterity.experiments.cores import Cores
from posterity.experiments.reproduce import Reproduction, Row, RunOptions
from posterity.inference.estimates import fitted_rate, mean_over_runs
from posterity.inference.reference import GameReference
from posterity.mdp.game import KINDS, Game
from posterity.mdp.task import Task
from posterity.posteriors.dirichlet import Dirichlet
from posterity.posteriors.games import MultiplayerPosterior, RunningGamePosterior

_SIZES = np.array([10, 100, 1000, 10_000, 100_000])  # observations of each state and joint action
_MEASURES = {
    "distance": "distance (17)",
    "regret-20": "regret (20)",
    "regret-21": "regret (21)",
    "exploitability": "exploitability",
}
_ERRORS = ("distance", "unilateral_regret", "joint_regret", "exploitability")  # as `contraction`
_WAYS = ("separate", "shared")
_TIED_TRIALS = 5  # for each run, since each is only a coin's toss
_ROUNDING = 1e-12
_RUNS_FOR_A_PROCESS = 15  # fewer would not repay its start

_NOTES = [
    "The paper has no experiment on games. Each run has a random game of 5 states and 3 × 3 "
    "actions, known rewards, a discount of .95, and n observations of each state and joint action.",
    "Each player solves a draw of their own. The measures are in the true game, with the μ of "
    "Assumption 2.1 and each regret the larger of the players'.",
    "Each mean is at n = 100,000. A slope is that of the log mean on log n, from n = 10; theory "
    "gives −0.5 or steeper. It is missing where the mean reaches 0.",
    "Regret (20) is 0 whenever a player keeps to the actions of the true equilibrium, in any "
    "proportions. It can flatter a policy that exploitability does not.",
    "In cooperative games the means come from the few runs with a near tie, in which the players "
    "miscoordinate. They are noisy, and the medians are 0.",
    "In the tied game two equilibria are equally good. With separate draws the players "
    "miscoordinate a third of the time at any n, so regret (21) does not go to 0. A shared draw "
    "cures that.",
]


def reproduce(settings: RunOptions) -> Reproduction:
    runs, seed = settings.runs, settings.seed
    processes = min(settings.jobs, max(runs // _RUNS_FOR_A_PROCESS, 1))
    with tracked_job("Solving", runs, settings.progress) as job:
        done = Cores(processes).map(partial(_run, seed), runs, job)
    results = {case: np.transpose([run[case] for run in done], (2, 0, 1)) for case in done[0]}

    rows = []
    for kind in KINDS:
        for measure, values in zip(_MEASURES, results[kind], strict=True):
            rows.append(Row.of_runs(kind, measure, None, values[:, -1]))
            if np.isfinite((rate := fitted_rate(_SIZES, values)).slope):
                rows.append(Row(kind, f"{measure}-slope", None, *rate))
    names = [f"{measure}-{way}" for measure in ("miscoordination", "regret-21") for way in _WAYS]
    for name, values in zip(names, results["tied"], strict=True):
        rows.append(Row.of_runs("tied", name, None, values[:, -1]))
    title = "Contraction in Markov games (Li and Laber, section 4)"
    return Reproduction(title, runs, rows, _NOTES, {"games": lambda: _figure(results)})


def _run(seed: int, run: int) -> dict[str, np.ndarray]:
    """For each case, `[size, measure]`."""
    curves = {}
    for index, kind in enumerate(KINDS):
        rng = stream(seed, run, index)
        curves[kind] = _contraction(random_game(kind=kind, seed=rng), rng)
    rng = stream(seed, run, len(KINDS))
    return curves | {"tied": np.mean([_tie(rng) for _ in range(_TIED_TRIALS)], axis=0)}


def _posterior(game: Game, size: int, rng: np.random.Generator) -> RunningGamePosterior:
    """After `size` observations of each state and joint action."""
    posterior = MultiplayerPosterior.of(Task(game.space), Dirichlet(), game.rewards)
    counts = rng.multinomial(size, game.matrix)
    seen, unused = np.argwhere(counts), np.zeros(len(counts))
    [part] = posterior.parts
    batch = np.column_stack([seen, counts[counts > 0]])
    part.counts = part.counts.with_batch(batch, unused, unused)
    return posterior.running(_ROUNDING)


def _contraction(game: Game, rng: np.random.Generator) -> np.ndarray:
    """`[size, measure]`."""
    reference = GameReference(game, None, draws=1)
    found = [reference(_posterior(game, size, rng), rng) for size in _SIZES]
    return np.array([[errors[name] for name in _ERRORS] for errors in found])


def _tie(rng: np.random.Generator) -> np.ndarray:
    """`[size, measure]`: whether the hunters part, and regret (21), under each way to draw."""
    game, found = coordination(), []
    reference = GameReference(game, None, draws=1)
    for size in _SIZES:
        drawn = reference.solved_draws(_posterior(game, size, rng), rng)
        first, errors = drawn[0].policies[0][0], reference.errors(drawn)
        apart = [1 - first @ profile.policies[1][0] for profile in drawn[::-1]]
        found.append([*apart, errors["joint_regret"], errors["shared_regret"]])
    return np.array(found)


def _figure(results: dict[str, np.ndarray]) -> Any:
    from posterity.report import curves, style

    def band(values: np.ndarray) -> curves.Band:
        """Formed on the log scale, since rare large values would take a plain one below 0."""
        mean, _, _, high = mean_over_runs(values)
        factor = np.exp(np.divide(high - mean, mean, out=np.zeros_like(mean), where=mean > 0))
        return curves.Band(mean, mean / factor, mean * factor)

    def bands(names: Any, values: np.ndarray) -> dict[str, curves.Band]:
        return dict(zip(names, map(band, values), strict=True))

    figure, panels = style.panels(2, 2)
    observations = "Observations of each state and joint action"
    for axes, kind in zip(panels, KINDS, strict=False):
        lines = curves.draw_totals(axes, _SIZES, bands(_MEASURES.values(), results[kind]), log=True)
        lines["1/√n"] = curves.draw_slope(axes, _SIZES, 3 * results[kind][:, :, 0].mean(), -0.5)
        style.legend(axes, lines)
        style.label(axes, observations, "Mean, with 95% band", f"Random {kind} games")
    tied = panels[-1]
    lines = curves.draw_bands(
        tied, _SIZES, bands([f"{w} draws" for w in _WAYS], results["tied"][:2])
    )
    lines["1/3"] = curves.draw_slope(tied, _SIZES, 1 / 3, 0)
    tied.set(xscale="log", ylim=(-0.02, 0.6))
    style.legend(tied, lines)
    style.label(tied, observations, "Chance of miscoordination", "The tied game")
    return figure
