"""Write `files/`, and what was found in them. Run with version 0.1.0, at commit e5569d1.

From `tests/`, run `python -m released.write_files`. Later code must never write these again: a new
format gets new files beside them.
"""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from released import uses
from released.command_line import posterity
from released.uses import ACTIONS, REWARDS, STATES, ladder
from scipy import sparse

import posterity as po

FILES = Path(__file__).with_name("files")
LABELS = {"states": STATES, "actions": ACTIONS}
MOVES = ladder(0.6)
ALLOWED = np.array([[True, True], [False, True], [True, True]])
NAMES = "default pooled-ucb psrl weak-prior-psrl ucrl2 epsilon-ts tsmdp tsde ds-psrl"
SCHEDULES = "episode doubling quarter episode-or-quarter step return dynamic powers-of-two"

MODEL_TABLE = """\
state,action,next_state,probability,reward,terminated
well,wait,well,0.9,1,false
well,wait,ill,0.1,1,false
ill,wait,ill,0.6,0.5,false
ill,wait,dead,0.4,0,true
ill,treat,well,0.8,-1,false
ill,treat,dead,0.2,-1,true
"""
GAME_TABLE = """\
state,action_kicker,action_keeper,next_state,probability,reward_kicker,reward_keeper,terminated
kick,left,left,over,1,0.6,-0.6,true
kick,left,right,over,1,0.9,-0.9,true
kick,right,left,over,1,0.95,-0.95,true
kick,right,right,over,1,0.7,-0.7,true
"""
GRID = """\
format = 1
steps = 60
runs = 2
checkpoints = 3

[[environments]]
name = "riverswim"
options = { states = [3, 4] }

[[environments]]
name = "random"
options = { states = 3, actions = 2 }
discount = 0.9

[[agents]]
name = "psrl"

[[agents]]
name = "ucrl2"
label = "optimist"
options = { radius = "osband" }
"""


def write_models():
    matrix = sparse.csr_array(MOVES.reshape(6, 3))
    by_outcome = np.arange(18).reshape(3, 2, 3) / 10
    models = {
        "dense": po.MDP(MOVES, REWARDS),
        "sparse": po.MDP(matrix, REWARDS, objective=po.AverageReward()),
        "sparse-by-outcome": po.MDP(matrix, sparse.csr_array(by_outcome.reshape(6, 3))),
        "by-outcome": po.MDP(MOVES, by_outcome, reward_noise=0.5, time_limit=9),
        "batch": po.MDP(np.stack([MOVES, ladder(0.2)]), REWARDS, objective=po.Discounted(0.8)),
        "labelled": po.MDP(
            MOVES,
            REWARDS,
            {"low": 0.25, "mid": 0.75},
            allowed=ALLOWED,
            reward_noise="bernoulli",
            objective=po.Horizon(4),
            **LABELS,
        ),
        "tuples": po.MDP(MOVES, REWARDS, states=[(0, "a"), (0, "b"), (1, "é")], actions=[-1, 2.5]),
        "terminal": po.MDP(
            MOVES, REWARDS - 1, terminal=["high"], objective=po.UntilTerminal(), **LABELS
        ),
    }
    ending = po.Posterior(2, 2, rewards=po.Beta(), reward_range=(0, 1))
    ending.update(0, 1, 1.0, 1, terminated=True)
    models["added-end"] = ending.mean()
    for name, mdp in models.items():
        po.write_model(mdp, f"models/{name}.npz")
    np.savez("models/own-arrays.npz", transitions=MOVES, rewards=REWARDS, **LABELS)
    Path("models/table.csv").write_text(MODEL_TABLE)

    # Games are read but never written, so these are files as the manual tells users to make them.
    Path("games/table.csv").write_text(GAME_TABLE)
    rng = np.random.default_rng(0)
    moves, rewards = rng.dirichlet(np.ones(2), (2, 2, 2)), rng.random((2, 2, 2, 2))
    np.savez("games/own-arrays.npz", transitions=moves, rewards=rewards, players=["Ann", "Bob"])
    return {
        "models": {path.name: uses.model(path) for path in sorted(Path("models").iterdir())},
        "games": {path.name: uses.game(path) for path in sorted(Path("games").iterdir())},
    }


def finite_agents():
    counts = sparse.csr_array(2 * MOVES.reshape(6, 3))
    return (
        {name: {"name": name} for name in NAMES.split()}
        | {f"schedule-{name}": {"schedule": name} for name in SCHEDULES.split()}
        | {
            "rewards-beta": {"rewards": po.Beta(2, 1)},
            "rewards-by-name": {"name": "psrl:rewards=beta,concentration=0.5"},
            "rewards-normal-gamma": {"rewards": po.NormalGamma(0.5, 2, 1.5, 0.3)},
            "rewards-known": {"rewards": REWARDS},
            "dirichlet-counts": {"prior": po.Dirichlet(0.2, 2 * MOVES, MOVES > 0)},
            "dirichlet-sparse": {"prior": po.Dirichlet(counts=counts)},
            "increments": {"prior": po.Increments(steps=(-1, 1))},
            "increments-resets": {"prior": po.Increments({0: 0}, steps=(-1, 2))},
            "parametric-grid": {"name": "epsilon-ts"},
            "parametric-particles": {"name": "tsde"},
            "exploration-constant": {"exploration": 0.3},
            "exploration-decay": {"exploration": "2*t^-0.5"},
            "exploration-function": {},
            "pooled-ucb-exploring": {"name": "pooled-ucb", "exploration": 0.2},
            "pooled-ucb-horizon": {"name": "pooled-ucb", "objective": po.Horizon(7)},
            "ucrl2-options": {"name": "ucrl2:radius=osband,delta=0.2", "objective": po.Horizon(7)},
            "horizon": {"objective": po.Horizon(7)},
            "average": {"objective": po.AverageReward()},
            "labelled": LABELS | {"allowed": ALLOWED},
            "labelled-terminal": LABELS | {"terminal": ["high"], "objective": po.UntilTerminal()},
            "terminal-untold": {},
            "mersenne-twister": {"rng": np.random.Generator(np.random.MT19937(1))},
        }
    )


def continuous_agents():
    lagged = po.Variables("level", low=0, high=10, lags=1)
    return {
        "continuous-linear": {"name": "epsilon-ts", "prior": po.Linear(), "exploration": 0.2},
        "continuous-lags": {
            "name": "ds-psrl",
            "states": lagged,
            "prior": po.Linear(["level", "level[-1]", "action=fill"]),
            "objective": po.Horizon(4),
        },
        "continuous-gp": {"prior": po.GaussianProcess(20)},
        "continuous-known-rewards": {
            "name": "tsde",
            "prior": po.Linear(prior_sd=2, noise_sd=0.3),
            "planner": po.FittedQ(iterations=2, tuples=100, trees=2),
        },
    }


def write_agents():
    expected = {}
    for name, options in (finite_agents() | continuous_agents()).items():
        task = {"name": "psrl", "objective": po.Discounted(0.8), "rng": 1}
        if is_continuous := name.startswith("continuous"):
            task |= {"states": po.Variables("level", 0, 10), "actions": ["wait", "fill"]}
        else:
            task |= {"states": 3, "actions": 2, "reward_range": (0, 1)}
        agent = po.agent(**task | options | uses.code_for(name))
        step = uses.step_continuous if is_continuous else uses.step_finite
        step(agent, name, steps=5 if is_continuous else 40, seed=1)
        agent.save(f"agents/{name}.npz")
        resumed = po.load_agent(f"agents/{name}.npz", **uses.code_for(name))
        held, played = uses.agent_holds(resumed, name), uses.agent_goes_on(resumed, name)
        assert is_continuous or played == uses.agent_goes_on(agent, name), name
        expected[name] = {"holds": held, "goes on": played}
    return {"agents": expected}


def write_runs():
    Path("runs/grid.toml").write_text(GRID)
    expected = {}
    for name, run in (("compare", uses.compare), ("experiment", uses.experiment)):
        finished, unfinished = Path(f"runs/{name}-finished"), Path(f"runs/{name}-unfinished")
        run(finished)
        expected[name] = uses.results(run())
        for file in list(finished.iterdir()):  # figures are large, and are never read back
            if file.suffix in (".png", ".pdf", ".lock"):
                file.unlink()
        # As a kill leaves it: no results yet, and the second agent's runs still to be made.
        shutil.copytree(
            finished, unfinished, ignore=shutil.ignore_patterns("*.csv", "result.json", "?-1-*")
        )
    return {"runs": expected}


def write_fit():
    log = po.simulate_log(po.MDP(MOVES, REWARDS, **LABELS), np.full((3, 2), 0.5), 30, 10)
    log.to_csv("fit/log.csv", index=False)
    posterity("fit fit/log.csv --discount 0.8 --draws 0 --out fit/out")
    line = "fit fit/log.csv --discount 0.8 --draws 0 --policy fit/out/policy.csv --json"
    return {"fit": {"line": line, "document": json.loads(posterity(line))}}


def studies():
    pilot = po.simulate_log(po.MDP(MOVES, REWARDS, **LABELS), np.full((3, 2), 0.5), 5, 6)
    rng = np.random.default_rng(0)
    level, pushed = rng.uniform(2, 8, 12), np.arange(12) % 2
    after = rng.normal(0.8 * level + 2 * pushed, 0.3)
    tanks = pd.DataFrame({"subject": range(12), "level": level, "after": after}).assign(
        time=0, action=np.array(ACTIONS)[pushed], reward=-np.abs(after - 5)
    )
    return {
        "finite": {
            "pilot": pilot.rename(columns={"subject": "id"}),
            "pilot_columns": {"subject": "id"},
            "floor": 0.1,
            "ceiling": {"push": 0.8},
        },
        "beta-horizon-terminal": {
            "agent": "psrl:rewards=beta",
            "objective": po.Horizon(3),
            "terminal": ["high"],
            "allowed": {"mid": ["push"]},
            "exploration": "t^-0.25",
            "update_every": 4,
        },
        "dirichlet-known-rewards": {
            "prior": po.Dirichlet(0.5, MOVES, MOVES > 0),
            "rewards": REWARDS,
            "objective": po.AverageReward(),
            "update_every": "manual",
        },
        "increments": {"prior": po.Increments(steps=(-1, 1)), "update_every": 4},
        "continuous": {
            "states": po.Variables("level"),
            "prior": po.Linear(["level", "action=push", "level*action"]),
            "objective": po.Discounted(0.5),
            "reward_range": None,
            "pilot": tanks,
            "pilot_columns": {"next_state": "after"},
            "update_every": "manual",
        },
    }


def write_studies():
    expected = {}
    for name, settings in studies().items():
        usual = LABELS | {"objective": po.Discounted(0.8), "reward_range": (0, 1), "seed": 7}
        study = po.Study.create(f"studies/{name}.db", **usual | settings)
        for number in range(12):
            decision = uses.study_decision(study, name, number)
            outcome = uses.study_outcome(name, decision, number)
            if number == 0:
                study.record(decision.key, **outcome | {"reward": 0.5})
            if number == 9:
                study.record(decision.key, dropout=True)
            elif number < 10:
                study.record(decision.key, **outcome)
            if number == 6:
                study.update()
        with tempfile.TemporaryDirectory() as scratch:
            copy = po.Study(shutil.copy(study.path, scratch))
            held = uses.study_holds(copy)
            expected[name] = {"holds": held, "goes on": uses.study_goes_on(copy, name)}
    shutil.make_archive("studies", "zip", base_dir="studies")  # their pages are mostly empty
    shutil.rmtree("studies")
    return {"studies": expected}


def main():
    assert posterity("--version").split() == ["posterity", "0.1.0"]
    for folder in ("models", "games", "agents", "runs", "fit", "studies"):
        (FILES / folder).mkdir(parents=True)  # never over the files that are there
    with contextlib.chdir(FILES):
        expected = write_models() | write_agents() | write_runs() | write_fit() | write_studies()
    sections = [
        f'"{kind}": {{\n'
        + ",\n".join(f'  "{name}": {json.dumps(found)}' for name, found in files.items())
        + "\n}"
        for kind, files in uses.plain(expected).items()
    ]
    (FILES / "expected.json").write_text("{\n" + ",\n".join(sections) + "\n}\n")


if __name__ == "__main__":
    main()
