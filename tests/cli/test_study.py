import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import posterity as po
from posterity.cli.app import run

CREATE = "create s.db --states 0,1,2 --actions wait,=go --discount 0.9 --reward-range 0,1"


@pytest.fixture
def study(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def command(line, status=0):
        assert run(["study", *shlex.split(line)]) == status
        printed = capsys.readouterr()
        return (
            printed.err if status else json.loads(printed.out) if "--json" in line else printed.out
        )

    return command


def test_commands_give_what_the_methods_do(study):
    study(f"{CREATE} --floor 0.1 --allowed 1=wait --terminal-states 2")
    decision = study("decide s.db --key k --subject p1 --state 1 --json")
    assert decision == po.Study("s.db").decide("k", "p1", 1).to_dict()
    assert decision["probability"] == 1
    assert study("record s.db --key k --reward -1 --next-state 2 --json")["terminated"]
    study("decide s.db --key open --subject p1 --state 0")
    assert study("status s.db --json") == po.Study("s.db").status()
    assert "1 lack an outcome" in study("status s.db")
    assert [row["next_state"] for row in study("export s.db --json")] == [2, None]
    study("export s.db --out log.csv")
    assert Path("log.csv").read_bytes().decode() == study("export s.db")
    assert study("audit s.db --json")["passed"]
    assert "overwrite the study" in study("export s.db --out s.db", 2)
    assert "already exists" in study(CREATE, 2)


def test_a_toml_file_gives_the_settings_and_flags_override_it(study):
    Path("plan").mkdir()
    Path("plan/pilot.csv").write_text("s;action;reward\nlow;wait;0,5\nlow;nudge;1\n")
    settings = """states = ["low"]\nactions = ["wait", "nudge"]\nhorizon = 1\nreward_range = [0, 1]
        floor = {nudge = 0.2}\nexploration = 0.5
        pilot = "pilot.csv"\npilot_columns.state = "s"\n"""
    Path("plan/s.toml").write_text(settings)
    design = study("create s.db --config plan/s.toml --exploration 1/t --json")
    assert (design["floor"], design["exploration"]) == ([0, 0.2], "1/t")
    assert design["pilot"]["used"] == 2
    assert "seed" not in design
    for line, message in (("flor = 0.1", "no setting 'flor'"), ("=", "not TOML")):
        Path("plan/s.toml").write_text(settings + line)
        assert message in study("create t.db --config plan/s.toml", 2)


def test_deciding_and_recording_load_no_compiled_code(study):
    study(CREATE)
    study("create c.db --context x --actions 2")
    script = """import sys
from posterity.cli.app import run
assert run("study decide s.db --key k --subject p --state 0".split()) == 0
assert run("study record s.db --key k --reward 1 --next-state 1".split()) == 0
assert run("study decide c.db --key k --subject p --context x=1".split()) == 0
assert not {"numba", "pandas", "scipy", "duckdb"} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_continuous_states_are_given_by_name(study):
    Path("s.toml").write_text('variables = {names = ["x", "y"]}\nfeatures = ["x*action"]')
    study("create s.db --config s.toml --actions 0,1 --horizon 3")
    assert "Subjects: 0" in study("status s.db")
    decision = study("decide s.db --key k --subject p --state y=2,x=-1 --json")
    assert decision["state"] == {"x": -1, "y": 2}
    assert study("record s.db --key k --reward 0 --next-state 3,4 --json")["next_state"]["y"] == 4
    assert "x=-1, y=2" in study("status s.db")


def test_a_study_with_a_context_from_flags_to_erasure(study):
    fields = "--context steps,mood --context place=home,work --actions wait,nudge"
    study(f"create s.db {fields} --burn-in 1 --burn-in-probabilities nudge=0.25 --deadline 2h")
    decision = study("decide s.db --key k --subject p --context steps=,place=work,os=ios --json")
    assert decision["state"] == {"steps": None, "mood": None, "place": "work"}
    assert decision["probabilities"] == {"wait": 0.75, "nudge": 0.25}
    line = "decide s.db --key off --subject q --context mood=1 --unavailable"
    assert study(line) == "wait (probability 1, unavailable)\n"
    assert study("record s.db --key k --reward 2 --delivered wait --json")["delivered"] == "wait"
    assert [row["os"] for row in study("export s.db --json")] == ["ios", None]
    study("withdraw s.db --subject p --erase")
    assert "Subjects erased: 1" in study("status s.db")
    assert study("audit s.db --json")["decisions"] == 1


def test_a_toml_file_gives_a_context_and_a_prior(study):
    settings = """context = {steps = "number", place = ["home", "work"]}
        actions = ["wait", "nudge"]\nprior.mean.nudge = 0.5\nfallback.nudge = 0.2\n"""
    Path("s.toml").write_text(settings)
    design = study("create s.db --config s.toml --decisions 30 --json")
    assert (design["prior"]["mean"], design["fallback"]) == ({"nudge": 0.5}, [0.8, 0.2])
    assert (design["decisions"], design["floor"]) == (30, [0.1, 0.1])
