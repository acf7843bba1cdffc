"""`--help`, with a long list of options or commands grouped by purpose."""

from collections.abc import Iterable, Mapping
from typing import Any

from typer.core import TyperCommand, TyperGroup

_MOST_UNGROUPED = 10
# An option whose sense depends on the command is listed as command.option too.
OPTIONS = {
    "Objective": "horizon discount average until-terminal reward-range",
    "Columns": "subject time state action reward adjust by probability probability-of available "
    "cluster next-state stage",
    "Outcomes": "costs event restricted-to reward-table reward-on-arrival",
    "Episodes": "start terminated truncated terminal-states max-gap",
    "What to compare with": "baseline policy",
    "States and actions": "context variables states create.actions allowed bins",
    "Method": "estimator draws increments reset model features lags inputs",
    "Limits on the probabilities": "floor ceiling burn-in burn-in-probabilities fallback",
    "The simulated people": "effect heterogeneity burden sd rate availability simulate.missing "
    "per-day per-week",
    "Reading a file": "sheet categorical missing not-missing date-order",
    "Running": "seed jobs scheduler",
    "Output": "out force json help",
}
COMMANDS = {
    "Compare agents": "compare run report suite leaderboard play",
    "Learn from data": "fit recommend effects fit-game study",
    "Solve a model": "solve",
    "Check the theory": "check contraction reproduce",
    "Set up": "compile",
}
Entry = tuple[str, str]


class GroupedCommand(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        entries: dict[str, dict[str, Entry]] = {"argument": {}, "option": {}}
        for parameter in self.get_params(ctx):
            if entry := parameter.get_help_record(ctx):
                entries[parameter.param_type_name][max(parameter.opts, key=_is_long)] = entry
        listed, options = " ".join(OPTIONS.values()).split(), {}
        for flag, entry in entries["option"].items():
            name = flag.removeprefix("--")
            options[own if (own := f"{self.name}.{name}") in listed else name] = entry
        _write(formatter, "Arguments", entries["argument"], {})
        _write(formatter, "Options", options, OPTIONS if len(options) > _MOST_UNGROUPED else {})


class GroupedCommands(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        # Each summary is whole, where Typer would cut it short.
        entries = {n: (n, c.get_short_help_str(200)) for n, c in self.commands.items()}
        _write(formatter, "Commands", entries, COMMANDS)


def _is_long(flag: str) -> bool:
    return flag.startswith("--")


def _write(
    formatter: Any, rest: str, entries: Mapping[str, Entry], groups: Mapping[str, str]
) -> None:
    """Those in no group are the command's own, so they come first, under the heading `rest`."""
    grouped = {heading: names.split() for heading, names in groups.items()}
    placed = {name for names in grouped.values() for name in names}
    sections: dict[str, Iterable[str]] = {rest: [n for n in entries if n not in placed], **grouped}
    for heading, names in sections.items():
        if rows := [entries[name] for name in names if name in entries]:
            with formatter.section(heading):
                formatter.write_dl(rows)
