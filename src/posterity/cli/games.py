"""`posterity play` and `posterity fit-game`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from posterity._core.errors import InputError
from posterity.cli import flags, reading
from posterity.cli.flags import option, parts
from posterity.cli.output import note, print_json, print_text


def play(
    context: typer.Context,
    game: Annotated[
        str,
        typer.Argument(
            metavar="GAME",
            help="A built-in (soccer, coordination, random-game:players=3), a table or an .npz; "
            "or module.name for a Game or PettingZoo environment, or a function that makes one.",
        ),
    ],
    agent: Annotated[
        str,
        typer.Option(
            "--agent",
            "--agents",
            metavar="A|'A vs B'",
            help="The agent for all the players, or one for each. Name them as for compare.",
        ),
    ] = "epsilon-ts",
    opponents: Annotated[
        str | None,
        option(
            "FILE",
            "A table of fixed policies for some players. Its columns are state, player, action "
            "and optionally probability, as solve --out writes them.",
        ),
    ] = None,
    no_exploit: Annotated[
        bool,
        option(
            "",
            "Play the equilibrium even against fixed players, and not the best response to them.",
            "--no-exploit",
        ),
    ] = False,
    draws: Annotated[
        str,
        typer.Option(
            metavar="shared|separate",
            help="Whether players with the same agent act on one posterior draw, or on one each.",
        ),
    ] = "shared",
    steps: Annotated[int, typer.Option(metavar="N", help="Steps to play.")] = 1000,
    horizon: flags.HorizonFlag = None,
    discount: flags.DiscountFlag = None,
    reward_range: flags.RewardRangeFlag = None,
    start: flags.StartFlag = None,
    sheet: flags.SheetFlag = None,
    categorical: flags.CategoricalFlag = None,
    not_missing: flags.NotMissingFlag = None,
    seed: flags.SeedFlag = 0,
    out: Annotated[
        Path | None, option("DIR", "Write log.csv, policies.csv, result.json and report.html here.")
    ] = None,
    force: flags.ForceFlag = False,
    as_json: flags.JsonFlag = False,
) -> None:
    """Let agents learn a game, in one run. For many, use compare.

    A built-in brings its own objective; give one for any other game.
    """
    objective = flags.chosen_objective(horizon, discount, False, False)
    bounds = flags.number_pair("--reward-range", reward_range)

    import posterity as po
    from posterity.experiments.experiment import named_agent
    from posterity.io.results import INPUT, claim_folder, input_checksums
    from posterity.io.sources import resolve_playable

    name = flags.with_table_options(game, sheet, categorical, not_missing)
    env = flags.chosen_game(name, start) or resolve_playable(name)
    if start is not None and not isinstance(env, po.Game):
        raise InputError(
            "--start needs a game whose model is known, and this one's is not. Leave it out."
        )
    _require_objective(objective or getattr(env, "objective", None))
    origin = reading.origin_of(context, "game")
    settings = {"command": origin.code, INPUT: input_checksums(game, opponents)}
    if out is not None:
        claim_folder(out, settings, ["log", "policies"], ["play"], ["report"], force=force)
    options: dict[str, Any] = {"opponents": opponents, "exploit": not no_exploit, "draws": draws}
    run = po.play(
        env, named_agent(agent), objective, steps=steps, reward_range=bounds, seed=seed, **options
    )
    _finish(run, origin, settings, out, force, as_json)


def fit_game(
    context: typer.Context,
    log: Annotated[
        str, typer.Argument(metavar="LOG", help="A table, such as a CSV or Excel file.")
    ],
    subject: reading.Subject = None,
    time: reading.Time = None,
    state: reading.State = "state",
    action: Annotated[
        str | None, option("C,C", "Each player's action.  [default: every action_NAME]")
    ] = None,
    reward: Annotated[
        str | None, option("C,C", "Each player's reward.  [default: every reward_NAME]")
    ] = None,
    next_state: reading.NextState = None,
    terminated: reading.Terminated = None,
    truncated: reading.Truncated = None,
    terminal_states: reading.TerminalStates = None,
    horizon: flags.HorizonFlag = None,
    discount: flags.DiscountFlag = None,
    bins: reading.Bins = None,
    states: reading.States = None,
    reward_on_arrival: reading.RewardOnArrival = False,
    max_gap: reading.MaxGap = None,
    date_order: reading.DateOrder = None,
    missing: reading.Missing = None,
    not_missing: flags.NotMissingFlag = None,
    categorical: flags.CategoricalFlag = None,
    sheet: flags.SheetFlag = None,
    reward_range: flags.RewardRangeFlag = None,
    kind: Annotated[
        str | None,
        option(
            "KIND",
            "The kind of game: cooperative, zero-sum or general-sum. By default it follows from "
            "the logged rewards.",
        ),
    ] = None,
    policies: Annotated[
        str | None,
        option(
            "FILE",
            "A table of policies to evaluate in place of the equilibrium. Its columns are state, "
            "player, action and optionally probability, as solve --out writes them.",
        ),
    ] = None,
    draws: Annotated[
        int, typer.Option(metavar="N", min=100, help="How many games to draw from the posterior.")
    ] = 1000,
    seed: flags.SeedFlag = 0,
    out: Annotated[
        Path | None,
        option("DIR", "Write summary.csv, policies.csv, result.json and report.html here."),
    ] = None,
    force: flags.ForceFlag = False,
    as_json: flags.JsonFlag = False,
) -> None:
    """Find a game's equilibrium from a log, and say how sure it is.

    The log has a row for each step, with action_NAME and reward_NAME for each player. The rest is
    read as fit reads it. Give a discount or a horizon.
    """
    options = reading.reading_options(locals())
    objective = flags.chosen_objective(horizon, discount, False, False)
    _require_objective(objective)
    options |= {"action": parts(action) or None, "reward": parts(reward) or None, "kind": kind}
    options["reward_range"] = flags.number_pair("--reward-range", reward_range)

    import posterity as po
    from posterity.io.results import INPUT, claim_folder, input_checksums

    origin = reading.origin_of(context)
    settings = {"command": origin.code, INPUT: input_checksums(log, policies)}
    if out is not None:
        claim_folder(out, settings, ["summary", "policies"], pages=["report"], force=force)
    found = po.fit_game(log, objective, policies=policies, draws=draws, seed=seed, **options)
    _finish(found, origin, settings, out, force, as_json)


def _require_objective(objective: object) -> None:
    if objective is None:
        raise InputError(
            "The answer depends on the objective. Give --horizon H, --discount G or both."
        )


def _finish(
    result: Any, origin: Any, settings: dict[str, Any], out: Path | None, force: bool, as_json: bool
) -> None:
    from dataclasses import replace

    from posterity.report.games import text_of

    if out is not None:
        replace(result, origin=origin).save(out, settings, force=force)
    if as_json:
        print_json(result.to_dict())
    else:
        print_text(text_of(result.to_dict()))
    if out is not None:
        note(f"Wrote the tables, result.json and {out / 'report.html'}")
