"""Every feature through Python, the command line and HTTP, on a small input and a large one.

Run `python benchmarks/features.py [PARTS OF NAMES]` on an idle Unix machine. "Large" is ten times
the usual size. Each cell is a process of its own, after a first run has filled the cache. Python's
time is for the call alone, once libraries and kernels are loaded; the command's is for everything.
A request's is the median of five, to a service that is already running.
"""

import itertools
import multiprocessing
import os
import resource
import shutil
import statistics
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from processes import measure_process, megabytes

import posterity as po

Work = Callable[[], object]
DISCOUNTED = po.Discounted(0.95)
COVARIATES = [f"x{column}" for column in range(10)]
DESIGN = {
    "context": {"steps": "number"},
    "actions": ["wait", "nudge"],
    "decisions": 140,
    "update_every": "manual",
}
TRIAL_SIZES = 1000, 100_000
ERASED = itertools.count(1)  # in Python; the command erases subject 4, and the service those from 5


class Feature(NamedTuple):
    unit: str
    sizes: tuple[int, int]
    python: Callable[[int], Work]  # prepares the input, and returns what is timed
    command: str = ""  # {} stands for the size; it may use files that `python` wrote
    request: str = ""  # a method and a path, for the service of the trial of that size
    body: dict[str, object] | None = None


def solving(states: int) -> Work:
    po.write_model(po.random_mdp(states, 10, seed=1), f"model{states}.npz")
    return lambda: po.solve(po.read_model(f"model{states}.npz"), DISCOUNTED)


def inferring(draws: int) -> Work:
    log = po.simulate_log(po.random_mdp(seed=1), np.full((10, 5), 0.2), subjects=100, steps=20)
    posterior = po.fit(log, DISCOUNTED).agent("psrl").posterior
    return partial(po.infer, posterior, policy=np.zeros(10, int), draws=draws)


def fitting(rows: int) -> Work:
    model, uniform = po.random_mdp(50, 4, seed=1), np.full((50, 4), 0.25)
    po.simulate_log(model, uniform, subjects=rows // 50, steps=50).to_csv(
        f"log{rows}.csv", index=False
    )
    return partial(po.fit, f"log{rows}.csv", DISCOUNTED)


def saving(rows: int) -> Work:
    fit = fitting(rows)
    return lambda: fit().save("report", force=True)


def fitting_increments(rows: int) -> Work:
    """A machine with 20 levels of wear."""
    wear = 0.3 * np.eye(20) + 0.7 * np.eye(20)[np.minimum(np.arange(20) + 1, 19)]
    costs = np.column_stack([-0.2 * np.arange(20), np.full(20, -10)])
    machine = po.MDP(np.stack([wear, wear[[0] * 20]], axis=1), costs)
    log = po.simulate_log(machine, np.tile([0.92, 0.08], (20, 1)), subjects=rows // 50, steps=50)
    log.to_csv(f"wear{rows}.csv", index=False)
    return partial(po.fit, f"wear{rows}.csv", DISCOUNTED, prior=po.Increments({1: 0}))


def fitting_columns(model: str, prior: Callable[[], object], sizes: tuple[int, int]) -> Feature:
    def prepare(rows: int) -> Work:
        return partial(po.fit, trial_log(rows), po.Horizon(10), state=["x0", "x1"], prior=prior())

    command = f"fit trial{{}}.csv --horizon 10 --state x0,x1 --model {model}"
    return Feature("rows", sizes, prepare, command)


def running(runs: int) -> Work:
    """A grid of two environments and two agents, with every run stored."""
    Path(f"grid{runs}.toml").write_text(
        f'runs = {runs}\n[[environments]]\nname = "riverswim"\noptions = {{states = [6, 12]}}\n'
        '[[agents]]\nname = "psrl"\n[[agents]]\nname = "ucrl2"'
    )
    shutil.rmtree(f"grid{runs}", ignore_errors=True)  # or it would resume
    return partial(po.run_experiment, f"grid{runs}.toml", out=f"grid{runs}")


def reporting(runs: int) -> Work:
    if not Path(f"stored{runs}").exists():
        po.compare("riverswim", runs=runs, out=f"stored{runs}")
    return lambda: po.load_results(f"stored{runs}").to_dict()


def deciding(decisions: int) -> Work:
    """One more decision, in a study that has made this many."""
    path = Path(f"study{decisions}.db")
    if not path.exists():
        study = po.Study.create(
            path, states=10, actions=2, objective=DISCOUNTED, reward_range=(0, 1)
        )
        for key in range(decisions):
            study.decide(str(key), str(key % 50), key % 10)
            study.record(str(key), reward=key % 3 == 0, next_state=key % 7)
        study.update()
    return lambda: po.Study(path).decide(str(time.time_ns()), "0", 0)


def shop(capacity: int) -> po.MDP:
    """An inventory in which an order takes a day."""

    def outcomes(state: tuple[int, int], order: int) -> list[tuple[float, tuple[int, int], float]]:
        left = [max(state[0] - demand, 0) for demand in range(5)]
        return [(0.2, (kept + state[1], order), kept + 9 * (kept == 0)) for kept in left]

    return po.MDP.from_function(
        (0, 0), lambda state: range(min(40, capacity - sum(state)) + 1), outcomes, costs=True
    )


def trial_log(rows: int) -> str:
    """Fifty randomised decisions for each subject, with ten covariates."""
    rng, path = np.random.default_rng(1), f"trial{rows}.csv"
    log = pd.DataFrame(rng.normal(size=(rows, 10)).round(3), columns=COVARIATES)
    log["subject"], log["time"] = np.divmod(np.arange(rows), 50)
    log["action"] = rng.integers(2, size=rows)
    log["reward"] = rng.normal(log.x0 + log.action * log.x1).round(3)
    log.to_csv(path, index=False)
    return path


def fitting_covariates(rows: int) -> Work:
    return partial(po.fit, trial_log(rows), po.Horizon(1), state=COVARIATES)


def recommending(rows: int) -> Work:
    if not Path("saved").exists():
        fitting_covariates(2000)().save("saved")
    return partial(po.recommend, "saved", trial_log(rows))


def fitting_game(rows: int) -> Work:
    uniform = [np.full((5, 2), 0.5)] * 2
    po.play(po.random_game(5, 2), uniform, steps=rows).to_frame().to_csv(f"game{rows}.csv")
    return partial(po.fit_game, f"game{rows}.csv", DISCOUNTED)


def trial(decisions: int) -> po.Study:
    """A study with a context, whose subjects have each had a hundred decisions."""
    path = Path(f"trial{decisions}.db")
    if not path.exists():
        study, rng = po.Study.create(None, **DESIGN), np.random.default_rng(1)
        for key in range(decisions):
            study.decide(str(key), str(key % (decisions // 100)), {"steps": rng.normal()})
            study.record(str(key), rng.normal())
        study.update()
        study.backup(path)
    return po.Study(path)


def recording(decisions: int) -> Work:
    return partial(trial(decisions).record, "1", np.random.default_rng().normal())


def updating(decisions: int) -> Work:
    recording(decisions)()  # so that there is something to learn
    return trial(decisions).update


def simulating_study(runs: int) -> Work:
    settings = 'context = {steps = "number"}\nactions = ["wait", "nudge"]\ndecisions = 40'
    Path("design.toml").write_text(settings)
    return partial(po.simulate_study, "design.toml", subjects=40, runs=runs)


def of_trial(method: str, command: str, request: str = "") -> Feature:
    def prepare(decisions: int) -> Work:
        return getattr(trial(decisions), method)

    return Feature("decisions", TRIAL_SIZES, prepare, f"study {command}", request)


FEATURES = {
    "solve": Feature("states", (20, 1000), solving, "solve model{}.npz --discount 0.95 --json"),
    "solve, from a function": Feature(
        "units of stock",
        (10, 400),
        lambda capacity: lambda: po.solve(shop(capacity), po.AverageReward()),
        "solve features.shop:capacity={} --average",
    ),
    "compare": Feature(
        "runs",
        (10, 1000),
        lambda runs: partial(po.compare, "riverswim", runs=runs),
        "compare riverswim --runs {}",
    ),
    "compare, parametric": Feature(
        "runs",
        (10, 1000),
        lambda runs: partial(po.compare, "river", "epsilon-ts:prior=river", runs=runs),
        "compare river --agents epsilon-ts:prior=river --runs {}",
    ),
    "compare, continuous": Feature(
        "runs",
        (2, 50),
        lambda runs: partial(po.compare, "glucose", "epsilon-ts", runs=runs),
        "compare glucose --agents epsilon-ts --runs {}",
    ),
    "compare, a game": Feature(
        "runs",
        (2, 100),
        lambda runs: partial(po.compare, "random-game", "psrl", runs=runs),
        "compare random-game --agents psrl --runs {}",
    ),
    "run": Feature("runs", (10, 1000), running, "run grid{0}.toml --out grid{0}"),
    "report": Feature("runs", (10, 1000), reporting, "report stored{}"),
    "suite": Feature(
        "runs",
        (2, 1000),
        lambda runs: partial(po.suite, "default", runs=runs),
        "suite --agents default --runs {}",
    ),
    "plan": Feature("steps", (10, 500), lambda steps: partial(po.plan, po.glucose(horizon=steps))),
    "check": Feature(
        "states",
        (20, 1000),
        lambda states: partial(po.check_assumptions, po.random_mdp(states, 5), DISCOUNTED),
        "check random:states={},actions=5 --discount 0.95",
    ),
    "infer": Feature("draws", (200, 20_000), inferring),
    "contraction": Feature(
        "runs",
        (5, 500),
        lambda runs: partial(po.contraction, "toy", runs=runs),
        "contraction toy --runs {}",
    ),
    "fit": Feature("rows", (5000, 1_000_000), fitting, "fit log{}.csv --discount 0.95"),
    "fit, covariates": Feature(
        "rows",
        (1000, 200_000),
        fitting_covariates,
        f"fit trial{{}}.csv --horizon 1 --state {','.join(COVARIATES)}",
    ),
    "fit, covariates over steps": Feature(
        "rows",
        (1000, 200_000),
        lambda rows: partial(po.fit, trial_log(rows), DISCOUNTED, state=COVARIATES),
        f"fit trial{{}}.csv --discount 0.95 --state {','.join(COVARIATES)}",
    ),
    "fit, and save": Feature(
        "rows", (5000, 1_000_000), saving, "fit log{}.csv --discount 0.95 --out report --force"
    ),
    "fit, increments": Feature(
        "rows",
        (5000, 1_000_000),
        fitting_increments,
        "fit wear{}.csv --discount 0.95 --increments --reset 1=0",
    ),
    "fit, linear": fitting_columns("linear", po.Linear, (1000, 200_000)),
    "fit, Gaussian process": fitting_columns("gp", po.GaussianProcess, (1000, 200_000)),
    "recommend": Feature("rows", (100, 200_000), recommending, "recommend saved trial{}.csv"),
    "effects": Feature(
        "rows",
        (1000, 200_000),
        lambda rows: partial(po.effects, trial_log(rows), by=["x1"], adjust=["x0"]),
        "effects trial{}.csv --by x1 --adjust x0",
    ),
    "fit_game": Feature(
        "rows", (1000, 100_000), fitting_game, "fit-game game{}.csv --discount .95"
    ),
    "play": Feature(
        "steps",
        (1000, 100_000),
        lambda steps: partial(po.play, "random-game", "psrl", steps=steps),
        "play random-game --agents psrl --steps {}",
    ),
    "solve, zero-sum game": Feature(
        "states",
        (5, 200),
        lambda states: partial(po.solve, po.random_game(states, 4, kind="zero-sum")),
        "solve random-game:states={},actions=4,kind=zero-sum --json",
    ),
    "solve, general-sum game": Feature(
        "states",
        (3, 50),
        lambda states: partial(po.solve, po.random_game(states, 3)),
        "solve random-game:states={},actions=3 --json",
    ),
    "study decide": Feature(
        "decisions", (10, 2000), deciding, "study decide study{}.db --key new --subject 0 --state 0"
    ),
    "study decide, by context": Feature(
        "decisions",
        TRIAL_SIZES,
        lambda size: partial(trial(size).decide, str(time.time_ns()), "0", {"steps": 1}),
        "study decide trial{}.db --key new --subject 0 --state steps=1",
        "PUT /decisions/new{}",
        {"subject": "0", "context": {"steps": 1}},
    ),
    "study record": Feature(
        "decisions",
        TRIAL_SIZES,
        recording,
        "study record trial{}.db --key 2 --reward 0.5",
        "PUT /decisions/{}/outcome",
        {"reward": 0.5},
    ),
    "study update": Feature(
        "decisions", TRIAL_SIZES, updating, "study update trial{}.db", "POST /updates"
    ),
    "study status": of_trial("status", "status trial{}.db", "GET /status"),
    "study export": of_trial("export", "export trial{}.db", "GET /export"),
    "study audit": of_trial("audit", "audit trial{}.db"),
    "study report": of_trial("report", "report trial{0}.db --out trial{0}.html", "GET /report"),
    "study effects": of_trial("effects", "effects trial{}.db"),
    "study backup": Feature(
        "decisions",
        TRIAL_SIZES,
        lambda size: partial(trial(size).backup, "copy.db", force=True),
        "study backup trial{}.db copy.db --force",
    ),
    "study withdraw, erasing": Feature(
        "decisions",
        TRIAL_SIZES,
        lambda size: partial(trial(size).withdraw, str(next(ERASED)), erase=True),
        "study withdraw trial{}.db --subject 4 --erase",
        "PUT /subjects/{}/withdrawal",
        {"erase": True},
    ),
    "study simulate": Feature(
        "runs", (4, 200), simulating_study, "study simulate design.toml --subjects 40 --runs {}"
    ),
}


def time_python(name: str, size: int) -> tuple[float, float]:
    feature = FEATURES[name]
    feature.python(size)()  # a large input may need other kernels than a small one
    work = feature.python(size)
    started = time.perf_counter()
    work()
    seconds, peak = (
        time.perf_counter() - started,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
    )
    feature.python(size)  # so that the command has the same work to do
    return seconds, megabytes(peak)


def in_python(name: str, size: int) -> tuple[float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(time_python, name, size).result()


def on_command_line(command: str) -> tuple[float, float]:
    seconds, _, peak = measure_process(["-m", "posterity", *command.split()])
    return seconds, peak


def over_http(request: str, body: object, size: int) -> float:
    from study import Service

    (method, path), service = request.split(), Service(Path(f"trial{size}.db"))
    keys, rng = itertools.count(5), np.random.default_rng()

    def correct() -> None:  # so that an update has something to learn
        service.request("PUT", "/decisions/0/outcome", {"reward": rng.normal()})

    def ask() -> None:
        status, answer = service.request(method, path.format(next(keys)), body)
        assert status == 200, answer

    try:
        return statistics.median(timeit.repeat(ask, correct, number=1, repeat=5))
    finally:
        service.kill()


def cell(seconds: float, memory: float = 0) -> str:
    shown = f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"
    return f"{shown}, {memory:,.0f} MB" if memory else shown


def main(*chosen: str) -> None:
    print("| Feature | Size | Python | Command line | HTTP |\n|---|--:|--:|--:|--:|")
    for name, (unit, sizes, _, command, request, body) in FEATURES.items():
        if any(part in name for part in chosen or [""]):
            for size in sizes:
                python = cell(*in_python(name, size))
                shell = cell(*on_command_line(command.format(size))) if command else "–"
                served = cell(over_http(request, body, size)) if request else "–"
                print(f"| {name} | {size:,} {unit} | {python} | {shell} | {served} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        paths = os.environ.get("PYTHONPATH", ""), str(Path(__file__).resolve().parent)
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))  # for `features.shop`
        os.chdir(folder)
        main(*sys.argv[1:])
