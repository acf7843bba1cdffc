"""A study under kills, at a million decisions, and through to `fit`'s intervals.

Run `python benchmarks/study.py kills [KILLS]`, `... speed [DECISIONS]` or `... coverage [STUDIES]`.
"""

import itertools
import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
from calibration import QUANTITIES, trial
from log_families import DISCOUNTED, Case, random_case

import posterity as po
from posterity.study import store
from posterity.study.decisions import drawn_action, uniform_draw
from posterity.study.design import Design

SETTINGS: dict[str, Any] = {"objective": DISCOUNTED, "reward_range": (0, 1)}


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
            yield at + 1, key, subject + 1, day, 0, state, 0, *drawn, now, "posterior", None

    def outcomes() -> Iterator[tuple[Any, ...]]:
        for at, state in enumerate(rng.integers(50, size=decisions).tolist(), 1):
            yield at, at, rng.random(), state, 0, 0, None, now, None, 0, None

    with store.Store(study.path).writing() as database:
        database.execute("PRAGMA cache_size = -400000")
        names = [[f"p{subject}"] for subject in range(subjects)]
        database.executemany("INSERT INTO subjects VALUES (NULL, ?1, ?1)", names)
        for table, made in (("decisions", rows()), ("outcomes", outcomes())):
            for cells in made:
                store.insert(database, table, *cells, store.checksum(*cells))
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


def speed(folder: Path, decisions: int = 1_000_000) -> None:
    path = folder / "study.db"
    study = po.Study.create(path, states=50, actions=4, update_every="manual", seed=0, **SETTINGS)
    _fill(study, decisions)

    def thousand_more(batch: int) -> None:
        with without_syncs():
            for at in range(1000):
                study.record(study.decide(f"{batch}-{at}", f"p{at}", at % 50).key, 0.5, at % 49)

    def sync(_: int) -> None:
        with (folder / "probe").open("ab", buffering=0) as file:
            file.write(b".")
            os.fsync(file.fileno())

    print("| Call | Median ms | Processor ms |\n|---|---|---|")
    _report("update, every outcome new", lambda _: study.update(), 1)
    _report("open", lambda _: po.Study(path), 20)
    _report("one sync of the disk, for scale", sync, 200)
    _report("decide", lambda at: study.decide(at, f"p{at}", at % 50), 200)
    _report("record", lambda at: study.record(at, 1.0, at % 50), 200)
    _report("update, 1,000 outcomes new", lambda _: study.update(), 5, thousand_more)
    _report(
        "update after a correction", lambda _: study.update(), 5, lambda at: study.record(at, 0, 0)
    )
    for name in ("status", "export", "audit"):
        _report(name, lambda _, name=name: getattr(study, name)(), 1)
    print(f"\nThe file holds {path.stat().st_size / 1e6:.0f} MB.")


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


def kills(folder: Path, count: int = 200) -> None:
    for name, value in killed_writers(folder, count).items():
        print(f"{name}: {value:,}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        run = {"kills": kills, "speed": speed, "coverage": coverage}[sys.argv[1]]
        run(Path(scratch), *map(int, sys.argv[2:]))
