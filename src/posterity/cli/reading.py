"""The flags that say how to read a log, which `fit` and `fit-game` share."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

import typer

from posterity._core.errors import InputError
from posterity.cli.flags import assignments, option, parts

if TYPE_CHECKING:
    from posterity.report.origin import Origin

Subject = Annotated[
    str | None,
    option("C[,C]", "The column that identifies the subject, such as a patient's number."),
]
Time = Annotated[str | None, option("C", "The column of times, as numbers or dates.")]
State = Annotated[
    str, option("C[,C]", "The columns of the state: those that the policy may depend on.")
]
NextState = Annotated[
    str | None,
    option(
        "C[,C]", "The columns of the next state.  [default: the state in the subject's next row]"
    ),
]
Terminated = Annotated[
    str | None,
    option("C", "A column that is true where an episode ends.", "--terminated", "--done"),
]
Truncated = Annotated[
    str | None, option("C", "A column that is true where an episode was cut short.")
]
TerminalStates = Annotated[str | None, option("X,Y", "States that end an episode.")]
Bins = Annotated[
    list[str] | None,
    option(
        "C=N|C=X,Y", "Cut column C into N bins with equally many rows, or at the values X and Y."
    ),
]
RewardOnArrival = Annotated[
    bool,
    option(
        "",
        "Credit each row's reward to the action in the subject's previous row.",
        "--reward-on-arrival",
    ),
]
MaxGap = Annotated[
    float | None,
    option(
        "T",
        "The longest time between two rows that still counts as one step. For dates it is in days.",
    ),
]
DateOrder = Annotated[
    str | None,
    option("dmy|mdy|ymd", "The order of day, month and year, for dates such as 01/02/2024."),
]
Missing = Annotated[
    str | None,
    option("X,Y", "Values that mean missing, such as -99. Write pain=99 for one column only."),
]
States = Annotated[
    str | None,
    option(
        "N|X,Y", "A list of all the states in order, or their number N for the states 0 to N − 1."
    ),
]

_LISTS = "subject state next_state terminal_states missing not_missing categorical".split()  # noqa: SIM905
_AS_GIVEN = "time terminated truncated reward_on_arrival max_gap date_order sheet".split()  # noqa: SIM905


def reading_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """These flags among a command's arguments, as `po.fit` takes them."""
    states = given["states"]
    return {
        **{name: parts(given[name]) for name in _LISTS},
        **{name: given[name] for name in _AS_GIVEN},
        "bins": {name: _bins(rule) for name, rule in assignments("--bins", given["bins"]).items()},
        "states": int(states) if states and states.isdecimal() else parts(states) or None,
    }


def _bins(rule: str) -> int | list[float]:
    try:
        return int(rule) if rule.isdecimal() else [float(cut) for cut in parts(rule)]
    except ValueError:
        raise InputError(f"--bins takes a number of bins, or cut points: not {rule!r}.") from None


def origin_of(context: typer.Context, source: str = "log") -> "Origin":
    """The command as it was given, without the flags that leave the result as it is."""
    from posterity.report.origin import of_command

    given = [
        (flag.opts[0], value)
        for flag in context.command.params
        if flag.name not in (source, "out", "force", "as_json", "jobs")
        if (value := context.params[str(flag.name)]) not in (flag.default, None)
    ]
    return of_command(context.params[source], given, str(context.command.name))
