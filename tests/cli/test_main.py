import signal
import subprocess
import sys
from importlib.metadata import version

from posterity import ConvergenceError
from posterity.cli.app import run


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
from posterity.io.files import atomic_file

@app.command()
def slow(path: str):
    with atomic_file(path):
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
