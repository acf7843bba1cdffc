"""A study under kills, at a million decisions, as a service, and through to `fit`'s intervals.

Run `python benchmarks/study.py` with `kills [KILLS]`, `speed [DECISIONS]`, `memory [PEOPLE]`,
`service [SECONDS]`, `coverage [STUDIES]` or `null [STUDIES] [SUBJECTS] [DECISIONS]`.
"""

import asyncio
import gc
import http.client
import itertools
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
import psutil
from calibration import QUANTITIES, trial
from log_families import DISCOUNTED, Case, random_case

import posterity as po
from posterity.study import store
from posterity.study.assignment import drawn_action, uniform_draw
from posterity.study.design import Design

SETTINGS: dict[str, Any] = {"objective": DISCOUNTED, "reward_range": (0, 1)}
PLACES = ["home", "work", "other"]
CONTEXT: dict[str, Any] = {
    "context": {"steps": "number", "mood": "number", "place": PLACES},
    "actions": ["wait", "nudge"],
    "decisions": 140,
    "update_every": "manual",
    "seed": 0,
}
TOKEN = "for-this-benchmark-only"


def without_syncs() -> Any:
    """For simulations, which need not outlast a power cut."""
    return mock.patch.object(store, "DURABILITY", "PRAGMA synchronous = OFF")


def _write_until_killed(path: Path, name: int, receipts: Path) -> None:
    """Each answer is noted only after the study has returned it."""
    study, rng = po.Study(path), np.random.default_rng(name)
    with receipts.open("a", buffering=1) as file:
        for count in itertools.count():
            key = f"{name}-{count}"
            decision = study.decide(key, f"p{rng.integers(20)}", int(rng.integers(3)))
            file.write(json.dumps([key, "action", decision.action]) + "\n")
            file.write(json.dumps([key, "probability", decision.probability]) + "\n")
            reward = study.record(key, rng.random(), int(rng.integers(3))).reward
            file.write(json.dumps([key, "reward", reward]) + "\n")


def killed_writers(folder: Path, kills: int, writers: int = 4) -> dict[str, int]:
    """Keep several writers going, and again and again kill one, or all, at a random moment."""
    path, receipts = folder / "study.db", folder / "receipts"
    po.Study.create(path, states=3, actions=2, update_every=5, **SETTINGS)
    rng, names, fork = (
        np.random.default_rng(0),
        itertools.count(),
        multiprocessing.get_context("fork"),
    )
    running: list[Any] = []
    unfinished = failed = 0
    for round_ in range(1, kills + 1):
        while len(running) < writers:
            running.append(
                fork.Process(target=_write_until_killed, args=(path, next(names), receipts))
            )
            running[-1].start()
        time.sleep(rng.uniform(0.02, 0.3))
        is_total = round_ % 2 == 0 or round_ == kills
        victims = list(running) if is_total else [running[rng.integers(writers)]]
        for victim in victims:
            victim.kill()
        for victim in victims:
            victim.join()
            failed += victim.exitcode != -9
            running.remove(victim)
        unfinished += is_total and Path(f"{path}-journal").exists()
        po.Study(path)

    study = po.Study(path)
    table = study.export().set_index("key")
    noted = [json.loads(line) for line in receipts.read_text().splitlines()]
    study.update()
    status = study.status()
    return {
        "writers killed": next(names),
        "kills of all that left a commit unfinished": unfinished,
        "decisions": len(table),
        "versions": status["version"],
        "acknowledged values": len(noted),
        "lost or changed": sum(table[name].get(key) != value for key, name, value in noted),
        "writers that failed": failed,
        "audit faults": len(study.audit().faults),
        "outcomes miscounted": abs(
            sum(row["transitions"] for row in status["policy"]) - int(table["reward"].count())
        ),
    }


def _fill(study: po.Study, decisions: int) -> None:
    """Rows as `decide` and `record` would write them under version 0, in one transaction."""
    policy, rng = pd.DataFrame(study.status()["policy"]), np.random.default_rng(0)
    best, chances = (
        policy[c].to_numpy().reshape(50, 4).tolist() for c in ("chance_best", "probability")
    )
    texts = [(json.dumps(b), json.dumps(c)) for b, c in zip(best, chances, strict=True)]
    now, subjects, design = store.now(), 5000, Design({"seed": "0"}, {})

    def rows() -> Iterator[tuple[Any, ...]]:
        for at, state in enumerate(rng.integers(50, size=decisions).tolist()):
            day, subject = divmod(at, subjects)
            key = f"p{subject}-day{day}"
            uniform = uniform_draw(design, at + 1, key)
            action = drawn_action(chances[state], uniform)
            drawn = *texts[state], uniform, action, chances[state][action]
            yield at + 1, key, subject + 1, day, 0, state, 0, *drawn, now, "posterior", None, None

    def outcomes() -> Iterator[tuple[Any, ...]]:
        for at, state in enumerate(rng.integers(50, size=decisions).tolist(), 1):
            yield at, at, rng.random(), state, 0, 0, None, now, None, 0, None

    with store.Store(study.path).writing() as database:
        database.execute("PRAGMA cache_size = -400000")
        for subject in range(subjects):
            names = subject + 1, f"p{subject}", f"p{subject}"
            store.insert(database, "subjects", *names, 0, store.checksum(names))
        for table, made in (("decisions", rows()), ("outcomes", outcomes())):
            for cells in made:
                store.insert(database, table, *cells, store.checksum(cells))
        database.execute("UPDATE progress SET last_decision = ?1, last_outcome = ?1", [decisions])


def _report(name: str, call: Callable[[int], Any], repeats: int, prepare: Any = None) -> None:
    times = []
    for repeat in range(repeats):
        if prepare:
            prepare(repeat)
        start = time.perf_counter(), time.process_time()
        call(repeat)
        times.append((time.perf_counter() - start[0], time.process_time() - start[1]))
    wall, processor = 1000 * np.median(times, axis=0)
    print(f"| {name} | {wall:,.1f} | {processor:,.1f} |", flush=True)


def _sync(folder: Path) -> None:
    with (folder / "probe").open("ab", buffering=0) as file:
        file.write(b".")
        os.fsync(file.fileno())


def speed(folder: Path, decisions: int = 1_000_000) -> None:
    path = folder / "study.db"
    study = po.Study.create(path, states=50, actions=4, update_every="manual", seed=0, **SETTINGS)
    _fill(study, decisions)

    def thousand_more(batch: int) -> None:
        with without_syncs():
            for at in range(1000):
                study.record(study.decide(f"{batch}-{at}", f"p{at}", at % 50).key, 0.5, at % 49)

    print("| Call | Median ms | Processor ms |\n|---|---|---|")
    _report("update, every outcome new", lambda _: study.update(), 1)
    _report("open", lambda _: po.Study(path), 20)
    _report("one sync of the disk, for scale", lambda _: _sync(folder), 200)
    _report("decide", lambda at: study.decide(at, f"p{at}", at % 50), 200)
    _report("record", lambda at: study.record(at, 1.0, at % 50), 200)
    _report("update, 1,000 outcomes new", lambda _: study.update(), 5, thousand_more)
    _report(
        "update after a correction", lambda _: study.update(), 5, lambda at: study.record(at, 0, 0)
    )
    for name in ("status", "export", "audit"):
        _report(name, lambda _, name=name: getattr(study, name)(), 1)
    print(f"\nThe file holds {path.stat().st_size / 1e6:.0f} MB.")


def _context(rng: np.random.Generator) -> dict[str, Any]:
    return {"steps": rng.normal(), "mood": rng.normal(), "place": PLACES[rng.integers(3)]}


def _context_study(people: int, days: int = 100) -> tuple[po.Study, list[float]]:
    """In memory, with the processor time that a decision and its outcome took on each day."""
    study, rng = po.Study.create(None, **CONTEXT), np.random.default_rng(0)
    times = []
    for day in range(days):
        visits = [(f"p{n}-day{day}", f"p{n}", _context(rng), rng.normal()) for n in range(people)]
        start = time.process_time()
        for key, subject, context, reward in visits:
            study.decide(key, subject, context)
            study.record(key, reward)
        times.append((time.process_time() - start) / people)
        if day == 2:
            study.update()
    return study, times


def memory(folder: Path, people: int = 1000) -> None:
    study, times = _context_study(people)
    print(f"A decision and its outcome: {1e6 * np.median(times):.0f} µs of the processor.")
    print("| Call | Median ms | Processor ms |\n|---|---|---|")
    _report("update", lambda _: study.update(), 3, lambda at: study.record("p0-day0", at))
    _report("audit", lambda _: study.audit(), 1)


class Service:
    """`posterity study serve` as a process, on a free port of loopback."""

    def __init__(self, path: Path, *flags: str, token: str | None = TOKEN) -> None:
        command = [sys.executable, "-m", "posterity", "study", "serve", path, "--port", "0", *flags]
        environment = os.environ | {"POSTERITY_TOKEN": token or ""}
        self.process = subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)
        self.token = token or self.process.stderr.readline().split()[-1]
        self.announced = self.process.stderr.readline()
        self.port = int(self.announced.rpartition(":")[2])
        self._own = threading.local()

    def request(self, method: str, path: str, body: Any = None, **headers: str) -> tuple[int, Any]:
        """The status and the answer. Each thread keeps a connection open."""
        if not hasattr(self._own, "connection"):
            self._own.connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        usual = {"Authorization": f"Bearer {self.token}", "Content-Type": "application/json"}
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        try:
            self._own.connection.request(method, path, body, usual | headers)
            response = self._own.connection.getresponse()
            answer = response.read().decode()
        except (OSError, http.client.HTTPException):
            self._own.connection.close()
            raise
        is_json = response.getheader("Content-Type") == "application/json"
        return response.status, json.loads(answer) if is_json else answer

    def kill(self) -> str:
        """End it with no warning, and return the rest of its log."""
        self.process.kill()
        return self.process.communicate()[1]


async def _visit_at_rate(server: Service, bodies: list[Any], rate: int) -> list[float]:
    """The seconds that each decision took. One thread sends them all, so that it costs little."""
    idle: asyncio.LifoQueue[Any] = asyncio.LifoQueue()
    for _ in range(128):
        idle.put_nowait(None)

    async def put(path: str, body: Any) -> None:
        connection = await idle.get()
        if connection is None or connection[0].at_eof():
            connection = await asyncio.open_connection("127.0.0.1", server.port)
        reader, writer = connection
        text, token = json.dumps(body), f"Authorization: Bearer {server.token}"
        lines = f"PUT {path} HTTP/1.1", "Host: localhost", token, f"Content-Length: {len(text)}"
        writer.write("\r\n".join([*lines, "", text]).encode())
        head = await reader.readuntil(b"\r\n\r\n")
        assert head.split()[1] == b"200", head
        await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
        idle.put_nowait(connection)

    async def visit(number: int, due: float) -> float:
        await put(f"/decisions/{number}", bodies[number])
        waited = time.perf_counter() - due
        await put(f"/decisions/{number}/outcome", {"reward": 0.5})
        return waited

    start, visits = time.perf_counter(), []
    for number in range(len(bodies)):
        await asyncio.sleep((due := start + number / rate) - time.perf_counter())
        visits.append(asyncio.create_task(visit(number, due)))
    return await asyncio.gather(*visits)


def service(folder: Path, seconds: int = 30, rate: int = 200) -> None:
    """Decisions at a fixed rate, each with its outcome, while updates run one after another.

    A decision's time counts from when it was due to be sent, so a queue cannot hide.
    """
    _context_study(1000)[0].backup(folder / "study.db")
    server, rng, is_over = Service(folder / "study.db"), np.random.default_rng(1), threading.Event()
    bodies = [{"subject": f"p{n % 1000}", "context": _context(rng)} for n in range(seconds * rate)]

    def keep_updating() -> set[int]:
        versions = set()
        while not is_over.wait(0.01):
            versions.add(server.request("POST", "/updates")[1]["version"])
        return versions

    try:
        server.request("GET", "/status")
        gc.freeze()  # a pause of this client would count against the service
        with ThreadPoolExecutor(1) as pool:
            updates, start = pool.submit(keep_updating), time.perf_counter()
            try:
                visits = asyncio.run(_visit_at_rate(server, bodies, rate))
            finally:
                taken = time.perf_counter() - start
                is_over.set()
        processor = sum(psutil.Process(server.process.pid).cpu_times()[:2])
    finally:
        server.kill()
    median, slow = 1000 * np.quantile(visits, [0.5, 0.99])
    print(
        f"{len(visits) / taken:.0f} decisions a second and as many outcomes, during "
        f"{len(updates.result())} updates. Median {median:.1f} ms; 99th percentile {slow:.1f} ms. "
        f"The service used {processor / taken:.0%} of a core."
    )
    _report("one sync of the disk, for scale", lambda _: _sync(folder), 200)


def simulated_study(
    path: Path, rng: np.random.Generator, effect: float, subjects: int = 60, days: int = 20
) -> Case:
    """Default settings. Outcomes arrive at the end of each day, and one in twenty never does."""
    mdp = random_case(rng, 4, 2, steps=1, effect=effect).mdp
    study = po.Study.create(path, states=4, actions=2, seed=int(rng.integers(2**63)), **SETTINGS)
    states = rng.integers(4, size=subjects)
    practice = np.zeros((4, 2))
    for day in range(days):
        made = [study.decide(f"{who}-{day}", who, state) for who, state in enumerate(states)]
        for who in rng.permutation(subjects):
            pair = made[who].state, made[who].action
            practice[pair[0]] += list(made[who].probabilities.values())
            states[who] = rng.choice(4, p=mdp.transitions[pair])
            if rng.random() > 0.05:
                study.record(made[who].key, rng.normal(mdp.mean_rewards[pair], 0.5), states[who])
    return Case(study.export(), mdp, practice / practice.sum(axis=1, keepdims=True), DISCOUNTED, {})


def coverage(folder: Path, studies: int = 100) -> None:
    """Current practice is each state's mean of the logged probabilities."""
    print(f"| Actions | {' | '.join(QUANTITIES)} | Says better |\n{'|---' * 7}|")
    for family, (name, effect) in enumerate({"differ": 1.0, "are all alike": 0.0}.items()):
        with without_syncs():
            results = pd.DataFrame(
                trial(
                    simulated_study(
                        folder / f"{name}{at}", np.random.default_rng([family, at]), effect
                    )
                )
                for at in range(studies)
            )
        cells = [f"{results[each].mean():.0%} of {results[each].count()}" for each in QUANTITIES]
        print(f"| {name} | {' | '.join(cells)} | {results['better'].mean():.0%} |", flush=True)


def null_study(seed: int, subjects: int, decisions: int) -> po.Study:
    """The default design, on people who differ, and whose rewards have mean 0 whatever is done."""
    fields = {name: CONTEXT[name] for name in ("context", "actions")}
    study = po.Study.create(None, **fields, decisions=decisions, seed=seed)
    rng = np.random.default_rng(seed)
    levels = rng.normal(0, 0.45, subjects)
    for day in range(decisions):
        rewards = {}
        for who, level in enumerate(levels):
            context = _context(rng)
            key = study.decide(f"{who}-{day}", who, context, available=rng.random() < 0.8).key
            if rng.random() < 0.9:
                rewards[key] = rng.normal(level + 0.45 * context["steps"], 0.77)
        for key, reward in rewards.items():
            study.record(key, reward)
    return study


def null_findings(study: po.Study) -> dict[str, float]:
    """Whether each interval of `study.fit()` holds 0, and NaN where it is withheld."""
    fit = study.fit(jobs=1)
    intervals = {"gain": fit.gain, "current": fit.current, "learned": fit.learned}
    intervals |= {f"always {arm}": fit.arms.get(arm) for arm in CONTEXT["actions"]}
    intervals["nudge - wait"] = fit.contrast("nudge", "wait")
    covers = {
        name: np.nan if found is None else float(found.low <= 0 <= found.high)
        for name, found in intervals.items()
    }
    return covers | {"says better": float(fit.verdict == "better")}


def null(folder: Path, studies: int = 1000, subjects: int = 40, decisions: int = 20) -> None:
    found = (null_findings(null_study(seed, subjects, decisions)) for seed in range(studies))
    print(pd.DataFrame(found).agg(["mean", "count"]).T)


def kills(folder: Path, count: int = 200) -> None:
    for name, value in killed_writers(folder, count).items():
        print(f"{name}: {value:,}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        runs = (kills, speed, memory, service, coverage, null)
        run = {each.__name__: each for each in runs}[sys.argv[1]]
        run(Path(scratch), *map(int, sys.argv[2:]))
