"""The options that several commands share."""

import inspect
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from posterity._core.errors import InputError
from posterity.mdp.objectives import Objective

if TYPE_CHECKING:
    from posterity.mdp.finite import MDP
    from posterity.mdp.game import Game

HorizonFlag = Annotated[
    int | None,
    typer.Option("--horizon", metavar="H", help="Judge by the total reward over H steps."),
]
DiscountFlag = Annotated[
    float | None,
    typer.Option(
        "--discount",
        metavar="G",
        help="Discount rewards by the factor G a step. It can be used with --horizon.",
    ),
]
AverageFlag = Annotated[
    bool, typer.Option("--average", help="Judge by the average reward per step in the long run.")
]
UntilTerminalFlag = Annotated[
    bool, typer.Option("--until-terminal", help="Judge by the total reward until the episode ends.")
]
RewardRangeFlag = Annotated[
    str | None,
    typer.Option(
        "--reward-range", metavar="LOW,HIGH", help="The lowest and highest mean reward of a step."
    ),
]
ForceFlag = Annotated[
    bool, typer.Option("--force", help="Replace earlier results or files where the output goes.")
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
_SOURCES = (
    "A built-in (riverswim, deepsea, blackjack, random:states=100), a Gymnasium id "
    "(FrozenLake-v1:map_name=8x8), a table such as a CSV or Excel file, an .npz, or "
    "module.name for a model of your own, or a function that makes one."
)
EnvArgument = Annotated[str, typer.Argument(metavar="ENV", help=_SOURCES)]
ModelArgument = Annotated[str, typer.Argument(metavar="MODEL", help=_SOURCES)]
StartFlag = Annotated[
    str | None,
    typer.Option(
        metavar="STATE", help="The starting state. For a table, the default is its first state."
    ),
]
SheetFlag = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="The sheet of a workbook to read.  [default: the one with the columns]"
    ),
]
CategoricalFlag = Annotated[
    str | None,
    typer.Option(
        metavar="C[,C]", help="Columns that hold categories, even if they look like numbers."
    ),
]
NotMissingFlag = Annotated[
    str | None,
    typer.Option(
        metavar="X,Y",
        help="Values that look missing but are real, such as NA for North America. Write pain=all "
        "if every labelled code of a column is an amount.",
    ),
]
StepsFlag = Annotated[
    int | None, typer.Option(metavar="N", help="Steps in each run.  [default: 10000]")
]
SeedFlag = Annotated[int, typer.Option(metavar="N", help="The same seed gives the same result.")]
JobsFlag = Annotated[int | None, typer.Option(metavar="N", help="Cores to use.  [default: all]")]
OutFlag = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Write tables and figures to this folder.")
]
StoreFlag = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR",
        help="Keep runs, tables and figures in this folder. Repeat the command to resume.",
    ),
]
SchedulerFlag = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Run on the Dask cluster of this scheduler.")
]

_OBJECTIVE_FLAGS = "--horizon H, --discount G or both, --average or --until-terminal"


def chosen_objective(
    horizon: int | None, discount: float | None, average: bool, until_terminal: bool
) -> Objective | None:
    """The objective that the four flags name, if any."""
    from posterity.mdp.settings import ObjectiveSettings

    return ObjectiveSettings(
        horizon=horizon, discount=discount, average=average, until_terminal=until_terminal
    ).objective()


def required_objective(chosen: Objective | None, own: Objective | None = None) -> Objective:
    """The chosen objective, or else the model's own."""
    objective = chosen or own
    if objective is None:
        raise InputError(f"The answer depends on the objective. Give one of {_OBJECTIVE_FLAGS}.")
    return objective


def option(metavar: str, meaning: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=meaning, show_default=False)


def parts(text: str | None) -> list[str]:
    """Split at commas, except within double quotes."""
    import csv

    [cells] = csv.reader([" ".join((text or "").splitlines())], skipinitialspace=True)
    return [cell.strip() for cell in cells if cell.strip()]


def assignments(flag: str, texts: list[str] | None) -> dict[str, str]:
    pairs = [text.partition("=")[::2] for text in texts or ()]
    if not all(map(all, pairs)):
        raise InputError(f"{flag} takes NAME=VALUE.")
    return {name.strip(): value.strip() for name, value in pairs}


def check_output(out: Path, source: Path, kind: str, ending: str = ".csv") -> None:
    if out.exists() and source.exists() and out.samefile(source):
        raise InputError(f"--out would overwrite the {kind}, {source}. Name another file.")
    if out.suffix.lower() != ending:
        raise InputError(f"--out writes {ending[1:].upper()}, so {out} needs the ending {ending}.")


def numbers(flag: str, text: str) -> list[float]:
    try:
        return [int(x) if x.is_integer() else x for x in map(float, text.split(","))]
    except ValueError:
        raise InputError(f"{flag} takes numbers with commas between, not {text!r}.") from None


def number_pair(flag: str, text: str | None) -> tuple[float, float] | None:
    if text is None:
        return None
    try:
        low, high = map(float, text.split(","))
    except ValueError:
        raise InputError(f"{flag} takes two numbers with a comma between, not {text!r}.") from None
    return low, high


def with_table_options(
    name: str, sheet: str | None, categorical: str | None = None, not_missing: str | None = None
) -> str:
    """A file's name with these flags as its own options, as in book.xlsx:sheet=Model."""
    given = {"sheet": sheet, "categorical": categorical, "not_missing": not_missing}
    return name + "".join(f":{key}={value}" for key, value in given.items() if value)


def chosen_model(model: str, start: str | None) -> "MDP":
    """The one model that MODEL and --start name."""
    from posterity.io.models import starting_from
    from posterity.io.sources import resolve_model

    mdp = resolve_model(model)
    if mdp.batch_size is not None:
        raise InputError(f"{model} holds {mdp.batch_size} models. Work with a batch in Python.")
    return mdp if start is None else starting_from(mdp, start)


def chosen_game(model: str, start: str | None) -> "Game | None":
    """The game that MODEL and --start name, if they name one."""
    from posterity.io.models import starting_from
    from posterity.io.sources import resolve_game

    game = resolve_game(model)
    return game if game is None or start is None else starting_from(game, start)


def chosen_environment(env: str, start: str | None, objective: Objective | None) -> Any:
    """What ENV and --start name. It is refused if neither it nor a flag gives an objective."""
    from posterity.environments.builtins import is_built_in
    from posterity.experiments.sources import named_source

    chosen = named_source(env) if start is None else chosen_model(env, start)
    if not (is_built_in(env) or inspect.isfunction(getattr(chosen, "func", chosen))):
        required_objective(objective, getattr(chosen, "objective", None))
    return chosen
