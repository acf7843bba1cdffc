"""`posterity study`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import posterity as po
from posterity._core.errors import PosterityError
from posterity.cli import flags
from posterity.cli.flags import assignments, option, parts
from posterity.cli.output import note, number, print_json, print_table, say

_ROWS_SHOWN = 40

study = typer.Typer(
    name="study", help="Run a live adaptive study, kept in one file.", no_args_is_help=True
)

StudyArgument = Annotated[Path, typer.Argument(metavar="STUDY", help="The study's file.")]
KeyFlag = Annotated[str, option("TEXT", "Your name for the decision, such as p1-day3.")]


@study.command()
def create(
    path: StudyArgument,
    config: Annotated[Path | None, option("FILE.toml", "Settings. Flags override them.")] = None,
    states: Annotated[str | None, option("N|X,Y", "The states, or their number.")] = None,
    actions: Annotated[str | None, option("N|X,Y", "The actions, or their number.")] = None,
    variables: Annotated[
        str | None, option("X,Y", "In place of --states: real numbers, under a linear model.")
    ] = None,
    horizon: flags.HorizonFlag = None,
    discount: flags.DiscountFlag = None,
    average: flags.AverageFlag = False,
    until_terminal: flags.UntilTerminalFlag = False,
    reward_range: Annotated[
        str | None, option("LOW,HIGH", "The lowest and highest mean reward of a step.")
    ] = None,
    terminal_states: Annotated[str | None, option("X,Y", "States that end an episode.")] = None,
    allowed: Annotated[
        list[str] | None, option("STATE=X,Y", "This state's only actions. Give it for each.")
    ] = None,
    exploration: Annotated[
        str | None, option("P", "The chance of a random action, or t^-0.25.  [default: 0.05]")
    ] = None,
    floor: Annotated[str | None, option("P|ACTION=P", "The least probability.")] = None,
    ceiling: Annotated[str | None, option("P|ACTION=P", "The greatest probability.")] = None,
    update_every: Annotated[
        str | None, option("N|auto|manual", "Outcomes between updates.  [default: auto]")
    ] = None,
    draws: Annotated[int | None, option("N", "From each posterior.  [default: 500]")] = None,
    pilot: Annotated[Path | None, option("LOG", "A log to learn from first.")] = None,
    agent: Annotated[str | None, option("NAME", "A sampling agent, with its options.")] = None,
    seed: Annotated[int | None, option("N", "By default random, as a trial needs.")] = None,
    as_json: flags.JsonFlag = False,
) -> None:
    """Make a new study. An existing file is never overwritten."""
    from posterity.cli.study_settings import (
        creation_arguments,
        labels,
        limits,
        number_or_text,
        read_settings,
    )

    choices = {state: parts(text) for state, text in assignments("--allowed", allowed).items()}
    flagged = {
        "states": labels(states),
        "actions": labels(actions),
        "variables": parts(variables) or None,
        "objective": flags.chosen_objective(horizon, discount, average, until_terminal),
        "reward_range": flags.number_pair("--reward-range", reward_range),
        "terminal": parts(terminal_states) or None,
        "allowed": choices or None,
        "exploration": number_or_text(exploration),
        "floor": limits("--floor", floor),
        "ceiling": limits("--ceiling", ceiling),
        "update_every": number_or_text(update_every),
        "draws": draws,
        "pilot": pilot,
        "agent": agent,
        "seed": seed,
    }
    written = {} if config is None else read_settings(config)
    created = po.Study.create(path, **creation_arguments(written, flagged))
    note(f"Created {path}")
    if account := created.design.get("pilot"):
        note(_pilot_line(account))
    if as_json:
        print_json(created.design)


@study.command()
def decide(
    path: StudyArgument,
    key: KeyFlag,
    subject: Annotated[str, option("TEXT", "Whom the decision is for.")],
    state: Annotated[str, option("STATE", "The subject's state now: a label, or X=1,Y=2.")],
    step: Annotated[
        int | None, option("N", "Within the horizon, from 0. By default, the subject's next.")
    ] = None,
    as_json: flags.JsonFlag = False,
) -> None:
    """Draw an action and store it. The same key gives the same answer again."""
    opened = po.Study(path)
    decision = opened.decide(key, subject, _state(opened, state), step=step)
    if as_json:
        print_json(decision.to_dict())
    else:
        chance = number(decision.probability)
        say(f"{decision.action} (probability {chance}, posterior version {decision.version})")


@study.command()
def record(
    path: StudyArgument,
    key: KeyFlag,
    reward: Annotated[float | None, option("R", "The reward that followed.")] = None,
    next_state: Annotated[str | None, option("STATE", "The state that followed.")] = None,
    terminated: Annotated[bool, option("", "No reward can follow.", "--terminated")] = False,
    dropout: Annotated[
        bool | None, option("", "The subject left. It may stand alone.", "--dropout/--no-dropout")
    ] = None,
    restore: Annotated[bool, option("", "Go back to a corrected outcome.", "--restore")] = False,
    as_json: flags.JsonFlag = False,
) -> None:
    """Store what followed a decision. A repeat changes nothing; a change is a correction."""
    opened = po.Study(path)
    outcome = opened.record(
        key, reward, _state(opened, next_state), terminated, dropout=dropout, restore=restore
    )
    if as_json:
        print_json(outcome.to_dict())
    else:
        say(f"{key}: {outcome.status} outcome")


@study.command()
def update(path: StudyArgument, as_json: flags.JsonFlag = False) -> None:
    """Learn from every outcome so far."""
    version = po.Study(path).update()
    if as_json:
        print_json({"version": version})
    else:
        say(f"Posterior version {version} knows every outcome so far.")


@study.command()
def status(
    path: StudyArgument,
    step: Annotated[int, option("N", "Within the horizon, the step whose policy to show.")] = 0,
    as_json: flags.JsonFlag = False,
) -> None:
    """Show enrolment, missing outcomes, and the policy with its uncertainty."""
    (print_json if as_json else _print_status)(po.Study(path).status(step))


@study.command()
def export(
    path: StudyArgument,
    out: Annotated[Path | None, option("FILE.csv", "Write here, not to stdout.")] = None,
    history: Annotated[
        bool, option("", "List every outcome ever recorded instead.", "--history")
    ] = False,
    as_json: flags.JsonFlag = False,
) -> None:
    """Give a row for each decision, as `posterity fit` reads it."""
    from posterity.io.files import user_path
    from posterity.io.writing import csv_text, write_csv

    opened = po.Study(path)
    if out is not None:
        flags.check_csv_output(user_path(out), opened.path, "study")
    table = opened.history() if history else opened.export()
    if out is not None:
        write_csv(table, out)
        note(f"Wrote {len(table):,} rows to {out}")
    if as_json:
        print_json(table.to_dict("records"))
    elif out is None:
        typer.echo(csv_text(table).encode(), nl=False)


@study.command()
def audit(path: StudyArgument, as_json: flags.JsonFlag = False) -> None:
    """Verify every decision from the file alone. It exits with 1 if any fails."""
    result = po.Study(path).audit()
    if as_json:
        print_json(result.to_dict())
    elif result:
        say(f"Decisions verified: all {result.decisions:,}.")
    else:
        print_table(["key", "fault"], list(result.faults.items())[:_ROWS_SHOWN])
    if not result:
        raise PosterityError(f"{len(result.faults):,} of {result.decisions:,} decisions fail.")


@study.command()
def backup(
    path: StudyArgument, copy: Annotated[Path, typer.Argument(metavar="COPY", help="A new file.")]
) -> None:
    """Copy a study, safely even while others write to it."""
    po.Study(path).backup(copy)
    note(f"Wrote {copy}")


def _state(opened: "po.Study", text: str | None) -> Any:
    if text is None or "variables" not in opened.design:
        return text
    return assignments("The state", parts(text)) if "=" in text else parts(text)


def _pilot_line(account: dict[str, Any]) -> str:
    unused = "".join(f"; {count:,}: {reason}" for reason, count in account["unused"].items())
    return f"Pilot: {account['used']:,} of {account['read']:,} rows used{unused}"


def _print_status(status: dict[str, Any]) -> None:
    say("Subjects: {subjects:,}, of whom {dropouts:,} dropped out".format(**status))
    say("Decisions: {decisions:,}, of which {missing:,} lack an outcome".format(**status))
    say("Corrections: {corrections:,}".format(**status))
    if status["pilot"]:
        say(_pilot_line(status["pilot"]))
    due = ", which the next decision will learn from" if status["update_due"] else ""
    say(f"Posterior: version {status['version']}, and {status['waiting']:,} newer outcomes{due}")
    if not (rows := status["policy"]):
        return
    say()
    step = "" if status["step"] is None else f", step {status['step']}"
    say(f"Policy ({status['objective']}{step}, exploration {number(status['exploration'])})")
    headers = [name.replace("_", " ") for name in rows[0]]
    cells = [[_cell(*entry) for entry in row.items()] for row in rows[:_ROWS_SHOWN]]
    print_table(headers, cells, numeric=headers[2:])
    if len(rows) > _ROWS_SHOWN:
        say(f"... and {len(rows) - _ROWS_SHOWN:,} more rows. --json gives them all.")


def _cell(name: str, value: Any) -> Any:
    if isinstance(value, dict):
        return ", ".join(f"{variable}={number(entry)}" for variable, entry in value.items())
    return f"{value:.1%}" if name in ("probability", "chance_best") else value
