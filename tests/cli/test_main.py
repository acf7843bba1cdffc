import io
import signal
import subprocess
import sys
from importlib.metadata import version

import pytest
import typer

from posterity import ConvergenceError
from posterity.cli.app import app, run
from posterity.cli.output import say, tolerate_any_encoding


def start(*arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, *arguments], text=True, **pipes)


def test_help_imports_nothing_heavy():
    shown, imports = start("-X", "importtime", "-m", "posterity", "--help").communicate()
    assert "solve" in shown
    imported = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "typer" in imported
    assert not imported & {"numpy", "numba", "pandas", "duckdb", "rich"}


def test_version(capsys):
    assert run(["--version"]) == 0
    assert capsys.readouterr().out == f"posterity {version('posterity')}\n"


def test_an_uncertified_answer_exits_1_with_its_message(monkeypatch, capsys):
    def fail(*_):
        raise ConvergenceError("Could not certify \x1b[2J")

    monkeypatch.setattr("posterity.solvers.exact.solve", fail)
    assert run(["solve", "riverswim"]) == 1
    assert capsys.readouterr().err == "Error: Could not certify \\x1b[2J\n"


def test_a_closed_pipe_is_quiet():
    with start("-m", "posterity", "solve", "riverswim") as process:
        process.stdout.close()
        assert [line for line in process.stderr if "Compiling" not in line] == []


WRITES_SLOWLY = """
import signal, time
from posterity.cli.app import app, main
from posterity.io.files import atomic_path

@app.command()
def slow(path: str):
    with atomic_path(path):
        print("writing", flush=True)
        time.sleep(60)

signal.signal(signal.SIGINT, signal.default_int_handler)
main()
"""


def test_ctrl_c_exits_130_and_leaves_no_half_written_file(tmp_path):
    process = start("-c", WRITES_SLOWLY, "slow", str(tmp_path / "out.csv"))
    assert process.stdout.readline() == "writing\n"
    process.send_signal(signal.SIGINT)
    assert process.communicate() == ("", "")
    assert process.returncode == 130
    assert not list(tmp_path.iterdir())


def command_lines(command, *names):
    yield list(names)
    for name, part in getattr(command, "commands", {}).items():
        yield from command_lines(part, *names, name)


def test_every_help_can_be_printed_in_windows_code_page(monkeypatch):
    for line in command_lines(typer.main.get_command(app)):
        monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
        assert run([*line, "--help"]) == 0
        assert b"Usage: posterity" in sys.stdout.buffer.getvalue()


def test_letters_that_the_encoding_lacks_are_spelled_out(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    tolerate_any_encoding()
    say("é − 猫")
    assert sys.stdout.buffer.getvalue().rstrip() == b"\xe9 - \\u732b"


def test_long_help_is_grouped_and_loses_no_option(capsys):
    commands = typer.main.get_command(app).commands
    for path, command in [(["fit"], commands["fit"]), (["compare"], commands["compare"])]:
        assert run([*path, "--help"]) == 0
        shown = capsys.readouterr().out
        assert shown.index("Objective:") < shown.index("  --horizon H") < shown.index("Output:")
        flags = [option.opts[0] for option in command.params if option.param_type_name == "option"]
        assert [flag for flag in flags if f"\n  {flag}" not in shown] == []


@pytest.mark.slow
def test_nothing_is_left_to_compile_after_compiling_ahead(tmp_path, monkeypatch):
    monkeypatch.setenv("POSTERITY_CACHE", str(tmp_path))
    shown, notes = start("-m", "posterity", "compile", "fit").communicate()
    assert str(tmp_path) in shown
    assert "done once" in notes
    shown, notes = start("-m", "posterity", "fit", "example", "--discount", ".8").communicate()
    assert "current practice" in shown
    assert "Compiling" not in notes


@pytest.mark.parametrize("arguments", [["everything"], ["--agents", "nobody"]])
def test_compile_refuses_an_unknown_name(arguments, capsys):
    assert run(["compile", *arguments]) == 2
    assert "Choose from" in capsys.readouterr().err
