import json
import sys
from pathlib import Path

import pytest

import posterity as po
from posterity._core.options import split_names
from posterity.agents.registry import AGENTS
from posterity.cli.app import run

SMALL = "--steps 200 --runs 3"
OWN_AGENT = """
class Always:
    def __init__(self, action):
        self.action = action

    def act(self, state):
        return self.action

    def observe(self, *step, **flags):
        pass
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("constant_agent.py").write_text(OWN_AGENT)
    rows = "a,low,a,1,0\na,high,a,1,1\nb,low,b,1,0\nb,high,b,1,5\n"
    Path("model.csv").write_text("state,action,next_state,probability,reward\n" + rows)


@pytest.fixture
def printed(capsys):
    def posterity(line):
        assert run(line.split()) == 0
        return capsys.readouterr().out

    return posterity


def test_json_is_the_python_result_for_any_jobs(printed):
    expected = po.compare("riverswim", steps=200, runs=3, seed=4).to_dict()
    for jobs in (1, 3):
        line = f"compare riverswim {SMALL} --seed 4 --jobs {jobs} --json"
        assert json.loads(printed(line)) == expected
    assert set(expected["agents"]["psrl"]["regret"]) == {"mean", "se", "median"}


def test_the_table_names_agents_with_their_options(printed):
    table = printed(f"compare riverswim {SMALL} --agents psrl,ucrl2:delta=0.1,radius=osband")
    assert "riverswim, horizon 20: 3 runs of 200 steps" in table
    assert "psrl − ucrl2:delta=0.1,radius=osband" in table


def test_an_option_may_be_a_list_of_numbers(printed):
    Path("last.py").write_text(OWN_AGENT.replace("= action", "= action[-1]"))
    agents = "last.Always:action=1,0,last.Always:action=0,0,2"
    line = f"compare bandit:means=0.2,0.5,0.9 --agents {agents} --steps 10 --runs 1 --json"
    regrets = [own["regret"]["mean"] for own in json.loads(printed(line))["agents"].values()]
    assert regrets == pytest.approx([7, 0])
    assert split_names("a:x=1,-2.5 vs b:y=3,4,c") == ["a:x=1,-2.5 vs b:y=3,4", "c"]
    bandit = {"name": "bandit", "options": {"means": [[0.2, 0.9], [0.1, 0.3, 0.4]]}}
    grid = {"environments": [bandit], "agents": ["last.Always:action=1,0"], "steps": 10, "runs": 1}
    assert po.run_experiment(grid).summary()["regret"].tolist() == pytest.approx([7, 3])


def test_help_names_every_agent(printed):
    shown = "".join(printed("compare --help").split())
    assert [name for name in AGENTS if name not in shown] == []


@pytest.mark.parametrize(("start", "regret"), [("", 200), ("--start b", 1000)])
def test_a_users_agent_on_a_users_model(printed, start, regret):
    agent = "constant_agent.Always:action=0"
    line = f"compare model.csv --horizon 2 {SMALL} --agents {agent} {start} --json"
    assert json.loads(printed(line))["agents"][agent]["regret"]["mean"] == regret


@pytest.mark.slow
def test_an_unknown_model_gives_reward(printed):
    line = "compare Blackjack-v1 --horizon 3 --steps 20 --runs 2 --agents ucrl2 --reward-range -1,1"
    assert "No regret is given" in printed(f"{line} --out results")
    assert Path("results/reward.png").exists()
    assert json.loads(printed(f"{line} --json"))["agents"]["ucrl2"]["regret"] is None


@pytest.mark.slow
def test_a_folder_takes_the_same_experiment_again_and_no_other(printed, capsys):
    for jobs in (1, 2):
        printed(f"compare riverswim {SMALL} --jobs {jobs} --out results")
    before = Path("results/runs.csv").read_bytes()
    assert run(f"compare riverswim {SMALL} --seed 1 --out results".split()) == 2
    assert "another folder" in capsys.readouterr().err
    assert Path("results/runs.csv").read_bytes() == before


def test_a_users_file_is_noticed_before_the_work(capsys):
    Path("summary.csv").write_text("mine")
    assert run(f"compare riverswim {SMALL} --out .".split()) == 2
    assert not capsys.readouterr().out
    assert Path("summary.csv").read_text() == "mine"


def test_reproduce(printed):
    rows = json.loads(printed("reproduce psrl --runs 2 --json"))["rows"]
    assert {"case", "method", "published", "mean", "se"} <= set(rows[0])
    assert "68.8" in printed("reproduce psrl --runs 1")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compare riverswam", "nor a built-in"),
        ("compare riverswim:length=3", "no option 'length'"),
        ("compare model.csv", "--horizon H"),
        ("compare FrozenLake-v1", "--horizon H"),
        ("compare Blackjack-v1 --horizon 3", "reward_range"),
        ("compare riverswim --average --horizon 3", "only one objective"),
        ("compare riverswim --agents prsl", "Choose from"),
        ("compare riverswim --agents psrl,psrl", "twice"),
        ("compare riverswim --agents ,", "at least one"),
        ("compare riverswim --agents absent.Agent", "Cannot import"),
        ("compare riverswim --agents constant_agent.Always", "action"),
        ("compare riverswim --runs 0", "runs must"),
        ("compare riverswim --reward-range 1", "two numbers"),
        ("compare riverswim --start nowhere", "nowhere"),
        ("compare riverswim --out model.csv", "Name a folder"),
        ("reproduce poster", "psrl"),
        ("reproduce psrl --runs 0", "runs must"),
    ],
)
def test_bad_input_exits_2_with_one_message(line, message, capsys):
    assert run(line.split()) == 2
    result, errors = capsys.readouterr()
    assert not result
    assert message in errors
    assert errors.count("Error:") == 1
