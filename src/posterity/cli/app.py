"""The list of commands, and how any of them ends."""

import contextlib
import gc
import os
import signal
import sys
from typing import Annotated, Any, NoReturn

import typer

from posterity._core.errors import InputError, PosterityError
from posterity.cli import study_analysis
from posterity.cli.compare import compare, leaderboard, report, run_file, suite
from posterity.cli.compile import compile_ahead
from posterity.cli.diagnostics import check, contraction, reproduce
from posterity.cli.effects import effects
from posterity.cli.fit import fit, recommend
from posterity.cli.games import fit_game, play
from posterity.cli.help import GroupedCommand, GroupedCommands
from posterity.cli.output import tolerate_any_encoding
from posterity.cli.solve import solve
from posterity.cli.study import study
from posterity.report.terminal import printable

app = typer.Typer(
    cls=GroupedCommands,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Rich's help takes several times as long to appear
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (compare, suite, fit, recommend, effects, solve, contraction, check, reproduce):
    app.command()(command)
app.command()(play)
app.command("fit-game")(fit_game)
app.command("run")(run_file)
app.command("compile")(compile_ahead)
app.command()(report)
app.command()(leaderboard)
for analysis in (study_analysis.simulate, study_analysis.report, study_analysis.effects):
    study.command()(analysis)
app.add_typer(study)
for registered in (*app.registered_commands, *study.registered_commands):
    registered.cls = GroupedCommand


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"posterity {version('posterity')}")
        raise typer.Exit


@app.callback()
def _posterity(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Bayesian decisions in Markov decision processes."""


def run(arguments: list[str] | None = None) -> int:
    """Run a command and return its exit status: 2 for bad input, 1 for other failures."""
    tolerate_any_encoding()
    try:
        app(arguments, prog_name="posterity")
    except SystemExit as ending:  # Typer ends this way, and quietly on a closed pipe
        return int(ending.code or 0)
    except (InputError, OSError) as error:
        return _fail(error, 2)
    except PosterityError as error:
        return _fail(error, 1)
    except MemoryError:
        return _fail("There is not enough memory for this. Try a smaller problem.", 1)
    return 0


def _fail(message: object, status: int) -> int:
    print("Error:", "\n".join(map(printable, str(message).split("\n"))), file=sys.stderr)
    return status


def main() -> NoReturn:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _interrupt)
    # Collecting among the objects of imported libraries would take a fifth of a short command.
    gc.set_threshold(200_000)
    status = run()
    gc.freeze()
    sys.exit(status)


def _interrupt(*_: Any) -> NoReturn:
    """Exit at once: compilers and databases swallow a KeyboardInterrupt, or turn it into theirs."""
    if os.isatty(2):
        os.write(2, b"\x1b[?25h\n")  # a progress bar hides the cursor
    with contextlib.suppress(KeyError, AttributeError):  # not yet imported, so nothing is written
        sys.modules["posterity.io.files"].discard_drafts()
    os._exit(130)
