"""`posterity study`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import posterity as po
from posterity._core.errors import InputError, PosterityError
from posterity._core.options import converted
from posterity.cli import flags
from posterity.cli.flags import assignments, option, parts
from posterity.cli.output import note, number, print_json, print_table, say

_ROWS_SHOWN = 40
_RARE_COUNTS = {
    "withdrawn": "Subjects withdrawn",
    "erased": "Subjects erased",
    "unavailable": "Decisions with the subject unavailable",
    "fallbacks": "Decisions made by a fallback",
    "overdue": "Rewards overdue",
    "late": "Rewards that came after the deadline",
}

study = typer.Typer(
    name="study", help="Run a live adaptive study, kept in one file.", no_args_is_help=True
)

StudyArgument = Annotated[Path, typer.Argument(metavar="STUDY", help="The study's file.")]
KeyFlag = Annotated[
    str, option("TEXT", "A unique name that you give the decision, such as p1-day3.")
]


@study.command()
def create(
    path: StudyArgument,
    config: Annotated[
        Path | None, option("FILE.toml", "A file of settings. Other options override it.")
    ] = None,
    context: Annotated[
        list[str] | None,
        option(
            "NAME[=X,Y]",
            "One field of the context: NAME for a number, or NAME=X,Y for categories. Repeat the "
            "option for each field.",
        ),
    ] = None,
    decisions: Annotated[
        int | None, option("N", "How many decisions each subject has, in a study with a context.")
    ] = None,
    states: Annotated[str | None, option("N|X,Y", "The states, or their number.")] = None,
    actions: Annotated[str | None, option("N|X,Y", "The actions, or their number.")] = None,
    variables: Annotated[
        str | None,
        option(
            "X,Y",
            "The names of numeric state variables, in place of --states. They get a linear model.",
        ),
    ] = None,
    horizon: flags.HorizonFlag = None,
    discount: flags.DiscountFlag = None,
    average: flags.AverageFlag = False,
    until_terminal: flags.UntilTerminalFlag = False,
    reward_range: flags.RewardRangeFlag = None,
    terminal_states: Annotated[str | None, option("X,Y", "States that end an episode.")] = None,
    allowed: Annotated[
        list[str] | None,
        option(
            "STATE=X,Y",
            "The only actions allowed in a state. Repeat the option for each such state.",
        ),
    ] = None,
    exploration: Annotated[
        str | None,
        option(
            "P",
            "The probability of a uniformly random action, or a formula such as t^-0.25.  "
            "[default: 0.05; with a context, 0]",
        ),
    ] = None,
    floor: Annotated[
        str | None,
        option(
            "P|ACTION=P",
            "The lowest probability that an action may have.  [default: 0; with a context, "
            "0.2/actions]",
        ),
    ] = None,
    ceiling: Annotated[
        str | None, option("P|ACTION=P", "The highest probability that an action may have.")
    ] = None,
    burn_in: Annotated[
        int | None,
        option("N", "How many of each subject's first decisions have fixed probabilities."),
    ] = None,
    burn_in_probabilities: Annotated[
        str | None, option("ACTION=P", "The probabilities during the burn-in.  [default: equal]")
    ] = None,
    fallback: Annotated[
        str | None,
        option(
            "ACTION=P",
            "The probabilities to use while updates fail.  [default: those of the last good "
            "update]",
        ),
    ] = None,
    deadline: Annotated[
        str | None,
        option(
            "TIME",
            "How long after a decision its reward may come and still be learned from, such as 36h.",
        ),
    ] = None,
    blind: Annotated[
        bool,
        option("", "Hide the policy from `status`. A study with a context always does.", "--blind"),
    ] = False,
    update_every: Annotated[
        str | None,
        option(
            "N|auto|manual",
            "How many outcomes come between updates of the posterior.  [default: auto]",
        ),
    ] = None,
    draws: Annotated[
        int | None,
        option("N", "How many models each update draws from the posterior.  [default: 500]"),
    ] = None,
    pilot: Annotated[
        Path | None, option("LOG", "A log of earlier data, to learn from before the study starts.")
    ] = None,
    sheet: flags.SheetFlag = None,
    agent: Annotated[
        str | None,
        option("NAME", "A posterior sampling agent, with any options as name:key=value."),
    ] = None,
    seed: Annotated[
        int | None,
        option(
            "N",
            "The seed of the random assignments. Leave it out of a real trial, so that no one "
            "can foresee them.",
        ),
    ] = None,
    as_json: flags.JsonFlag = False,
) -> None:
    """Make a new study. An existing file is never overwritten."""
    from posterity.study.creation import StudySettings

    choices = {state: parts(text) for state, text in assignments("--allowed", allowed).items()}
    flagged = {
        "context": _context(context) if context else None,
        "decisions": decisions,
        "states": _labels(states),
        "actions": _labels(actions),
        "variables": parts(variables) or None,
        "objective": flags.chosen_objective(horizon, discount, average, until_terminal),
        "reward_range": flags.number_pair("--reward-range", reward_range),
        "terminal": parts(terminal_states) or None,
        "allowed": choices or None,
        "exploration": _number_or_text(exploration),
        "floor": _by_action("--floor", floor),
        "ceiling": _by_action("--ceiling", ceiling),
        "burn_in": burn_in,
        "burn_in_probabilities": _by_action("--burn-in-probabilities", burn_in_probabilities),
        "fallback": _by_action("--fallback", fallback),
        "deadline": deadline,
        "blind": blind or None,
        "update_every": _number_or_text(update_every),
        "draws": draws,
        "pilot": pilot and Path(flags.with_table_options(str(pilot), sheet)),
        "agent": agent,
        "seed": seed,
    }
    written = StudySettings() if config is None else StudySettings.read(config)
    arguments = written.arguments(flagged)
    if "states" in arguments:
        flags.required_objective(arguments["objective"])
    created = po.Study.create(path, **arguments)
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
    state: Annotated[
        str,
        option("STATE", "The state or context now: a label, or X=1,Y=2.", "--state", "--context"),
    ],
    unavailable: Annotated[
        bool, option("", "The subject cannot be treated now.", "--unavailable")
    ] = False,
    step: Annotated[
        int | None,
        option(
            "N",
            "The number of this decision for the subject, counted from 0.  [default: their next]",
        ),
    ] = None,
    as_json: flags.JsonFlag = False,
) -> None:
    """Draw an action and store it. The same key gives the same answer again."""
    opened = po.Study(path)
    decision = opened.decide(
        key, subject, _state(opened, state), available=not unavailable, step=step
    )
    if as_json:
        print_json(decision.to_dict())
    else:
        source: str = decision.source
        if source in ("posterior", "stale"):
            source = f"{source} version {decision.version}"
        say(f"{decision.action} (probability {number(decision.probability)}, {source})")


@study.command()
def record(
    path: StudyArgument,
    key: KeyFlag,
    reward: Annotated[float | None, option("R", "The reward that followed.")] = None,
    next_state: Annotated[str | None, option("STATE", "The state that followed.")] = None,
    terminated: Annotated[
        bool,
        option(
            "", "The episode ended, as after a death. No more reward can follow.", "--terminated"
        ),
    ] = False,
    delivered: Annotated[
        str | None,
        option(
            "ACTION",
            "The action that the subject really received. It can be recorded without a reward.",
        ),
    ] = None,
    dropout: Annotated[
        bool | None,
        option(
            "",
            "The subject left the study. It can be recorded without a reward.",
            "--dropout/--no-dropout",
        ),
    ] = None,
    restore: Annotated[
        bool, option("", "Undo a correction, by recording the earlier outcome again.", "--restore")
    ] = False,
    confirm: Annotated[
        bool,
        option("", "Accept a reward that is far outside the study's reward range.", "--confirm"),
    ] = False,
    as_json: flags.JsonFlag = False,
) -> None:
    """Store what followed a decision. A repeat changes nothing; a change is a correction."""
    opened = po.Study(path)
    outcome = opened.record(
        key,
        reward,
        _state(opened, next_state),
        terminated,
        delivered=delivered,
        dropout=dropout,
        restore=restore,
        confirm=confirm,
    )
    if as_json:
        print_json(outcome.to_dict())
    else:
        say(f"{key}: {outcome.status} outcome{', after the deadline' * outcome.late}")


@study.command()
def withdraw(
    path: StudyArgument,
    subject: Annotated[str, option("TEXT", "The subject who withdraws.")],
    erase: Annotated[
        bool, option("", "Also remove their name and records, for good.", "--erase")
    ] = False,
) -> None:
    """Give a subject no more decisions."""
    po.Study(path).withdraw(subject, erase=erase)
    note("The subject is erased. Backups and exports are not." if erase else "Withdrawn.")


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
    step: Annotated[
        int, option("N", "In a study with a horizon, the step whose policy to show.")
    ] = 0,
    unblind: Annotated[bool, option("", "Show the policy of a blind study.", "--unblind")] = False,
    as_json: flags.JsonFlag = False,
) -> None:
    """Show enrolment and missing outcomes. Unless the study is blind, show its policy too."""
    (print_json if as_json else _print_status)(po.Study(path).status(step, policy=unblind or None))


@study.command()
def export(
    path: StudyArgument,
    out: Annotated[
        Path | None, option("FILE.csv", "Write the table to this file, and do not print it.")
    ] = None,
    history: Annotated[
        bool,
        option(
            "",
            "List every outcome that was ever recorded, including those later corrected.",
            "--history",
        ),
    ] = False,
    force: flags.ForceFlag = False,
    as_json: flags.JsonFlag = False,
) -> None:
    """Give a row for each decision, as `posterity fit` reads it."""
    from posterity.io.files import user_path
    from posterity.io.writing import csv_text, write_csv

    opened = po.Study(path)
    if out is not None:
        flags.check_output(user_path(out), path, "study")
    table = opened.history() if history else opened.export()
    if out is not None:
        write_csv(table, out, "history" if history else "export", force=force, like=path)
        note(f"Wrote {len(table):,} rows to {out}")
    if as_json:
        print_json(table.to_dict("records"))
    elif out is None:
        typer.echo(csv_text(table).encode(), nl=False)


@study.command()
def audit(path: StudyArgument, as_json: flags.JsonFlag = False) -> None:
    """Verify every decision and outcome from the file alone. It exits with 1 if any fails."""
    result = po.Study(path).audit()
    if as_json:
        print_json(result.to_dict())
    elif result:
        say(f"Decisions verified: all {result.decisions:,}.")
        say(f"Outcomes verified: all {result.outcomes:,}.")
    else:
        print_table(["key", "fault"], list(result.faults.items())[:_ROWS_SHOWN])
    if not result:
        raise PosterityError(
            "The audit failed, so the file was damaged or edited. Faults: "
            f"{len(result.faults):,}. Compare it with a backup."
        )


@study.command()
def backup(
    path: StudyArgument,
    copy: Annotated[
        Path, typer.Argument(metavar="COPY", help="The file to make. It must not exist yet.")
    ],
    force: flags.ForceFlag = False,
) -> None:
    """Copy a study, safely even while others write to it."""
    po.Study(path).backup(copy, force=force)
    note(f"Wrote {copy}")


@study.command()
def serve(
    path: StudyArgument,
    port: Annotated[
        int, option("N", "The port to listen on, or 0 for any free one.  [default: 8000]")
    ] = 8000,
    host: Annotated[
        str, option("ADDRESS", "The address to listen on.  [default: 127.0.0.1]")
    ] = "127.0.0.1",
    update_every: Annotated[
        str | None,
        option(
            "TIME",
            "The time between updates, such as 24h.  [default: as the study's own setting says]",
        ),
    ] = None,
) -> None:
    """Serve the study over HTTP. Requests need the token in POSTERITY_TOKEN, or a new one."""
    try:
        from posterity.study import service
    except ModuleNotFoundError as error:
        message = f"The service needs {error.name}. Install it: pip install 'posterity[server]'."
        raise InputError(message) from None
    service.serve(po.Study(path), host, port, update_every, announce=note)


def _state(opened: "po.Study", text: str | None) -> Any:
    design = opened.design
    if text is None or ("states" in design and not text.startswith("state=")):
        return text
    if "context" in design:  # a field with nothing after its = is missing
        if not all("=" in part for part in parts(text)):
            raise InputError("Give the context as NAME=VALUE, with commas between.")
        pairs = (part.partition("=")[::2] for part in parts(text))
        return {name.strip(): value.strip() or None for name, value in pairs}
    return assignments("The state", parts(text)) if "=" in text else parts(text)


def _context(texts: list[str]) -> dict[str, Any]:
    """From such as steps,mood and place=home,work."""
    fields: dict[str, Any] = {}
    for text in texts:
        names, _, kind = (part.strip() for part in text.partition("="))
        fields |= dict.fromkeys(parts(names), "number" if kind in ("", "number") else _labels(kind))
    return fields


def _labels(text: str | None) -> int | list[Any] | None:
    """A count, or a list whose labels are numbers if all of them are written as numbers."""
    if text is None or text.strip().isdecimal():
        return None if text is None else int(text)
    texts = parts(text)
    numbers = list(map(converted, texts))
    is_numeric = all(
        not isinstance(n, str) and str(n) == t for n, t in zip(numbers, texts, strict=True)
    )
    return numbers if is_numeric else texts


def _by_action(flag: str, text: str | None) -> Any:
    if text is None or "=" not in text:
        return _number_or_text(text)
    return {action: converted(value) for action, value in assignments(flag, parts(text)).items()}


def _number_or_text(text: str | None) -> Any:
    return None if text is None else converted(text.strip())


def _pilot_line(account: dict[str, Any]) -> str:
    unused = "".join(f"; {count:,}: {reason}" for reason, count in account["unused"].items())
    return f"Pilot: {account['used']:,} of {account['read']:,} rows used{unused}"


def _print_status(status: dict[str, Any]) -> None:
    say("Subjects: {subjects:,}, of whom {dropouts:,} dropped out".format(**status))
    say("Decisions: {decisions:,}, of which {missing:,} lack an outcome".format(**status))
    say("Corrections: {corrections:,}".format(**status))
    for name, meaning in _RARE_COUNTS.items():
        if status[name]:
            say(f"{meaning}: {status[name]:,}")
    if status["update_failure"]:
        say(f"The last update failed: {status['update_failure']}")
    if status["pilot"]:
        say(_pilot_line(status["pilot"]))
    due = ", which the next decision will learn from" if status["update_due"] else ""
    say(f"Posterior: version {status['version']}, and {status['waiting']:,} newer outcomes{due}")
    if not (rows := status["policy"]):
        return
    say()
    step = "" if status["step"] is None else f", step {status['step']}"
    aim = status["objective"] or "for a new subject"
    say(f"Policy ({aim}{step}, exploration {number(status['exploration'])})")
    headers = [name.replace("_", " ") for name in rows[0]]
    cells = [[_cell(*entry) for entry in row.items()] for row in rows[:_ROWS_SHOWN]]
    print_table(headers, cells, numeric=headers[2:])
    if len(rows) > _ROWS_SHOWN:
        say(f"... and {len(rows) - _ROWS_SHOWN:,} more rows. --json gives them all.")


def _cell(name: str, value: Any) -> Any:
    if isinstance(value, dict):
        return ", ".join(f"{field}={_field(entry)}" for field, entry in value.items())
    return f"{value:.1%}" if name in ("probability", "chance_best") else value


def _field(value: Any) -> str:
    return number(value) if isinstance(value, float) else "" if value is None else str(value)
