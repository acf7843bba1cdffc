"""Agents in plain Python, in several processes."""

import contextlib
import os
import random
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import posterity as po
from posterity.experiments import cores
from posterity.experiments.batches import Backlog, Series


def wait_until(is_so):
    for _ in range(6000):
        if is_so():
            return
        time.sleep(0.02)
    pytest.fail("It never happened.")


def noisy_agent(folder, in_worker=lambda: None):
    """It draws from every generator. In this process it waits until a worker has had a turn."""
    parent = os.getpid()

    class Noisy:
        def __init__(self, rng):
            self.rng = rng

        def act(self, state):
            if os.getpid() != parent:
                (folder / "helped").touch()
                in_worker()
            wait_until((folder / "helped").exists)
            return (self.rng.integers(2) + random.getrandbits(1) + np.random.randint(2)) % 2  # noqa: NPY002

        def observe(self, *step, **flags):
            pass

    return Noisy


def rewards(agent, jobs):
    return po.compare("random", {"it": agent}, steps=20, runs=6, jobs=jobs).reward_curves["it"]


@pytest.mark.slow
def test_workers_give_the_result_of_one_process(tmp_path, caplog):
    np.testing.assert_equal(rewards(noisy_agent(tmp_path), 2), rewards(noisy_agent(tmp_path), 1))
    assert [said for said in caplog.messages if "runs in the interpreter" not in said] == []


@pytest.mark.slow
def test_the_runs_of_a_worker_that_dies_are_made_here(tmp_path, caplog):
    agent = noisy_agent(tmp_path, partial(os._exit, 1))
    np.testing.assert_equal(rewards(agent, 2), rewards(agent, 1))
    assert "it died" in caplog.text


def test_an_agent_that_cannot_be_sent_runs_here(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(cores, "_ALONE_SECONDS", 0)
    lock = threading.Lock()

    class Locked:
        def act(self, state):
            wait_until(lambda: "cannot pickle" in caplog.text)
            return int(lock.locked())

        def observe(self, *step, **flags):
            pass

    assert rewards(Locked, 2).shape == (6, 20)
    assert "cannot pickle" in caplog.text


def test_a_job_that_ends_soon_starts_no_process_and_leaves_the_generators(tmp_path, monkeypatch):
    started = []
    monkeypatch.setattr(cores, "_ALONE_SECONDS", 600)
    monkeypatch.setattr(cores, "Worker", lambda: started.append(1))
    (tmp_path / "helped").touch()
    before = random.getstate()
    rewards(noisy_agent(tmp_path), 4)
    assert not started
    assert random.getstate() == before


SCRIPT = """
import os
from pathlib import Path
import posterity as po

class Endless:
    def act(self, state):
        Path(f"{os.getpid()}.pid").touch()
        return 0

    def observe(self, *step, **flags):
        pass

po.compare("riverswim", Endless, steps=10**12, runs=2, jobs=2)
"""


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="it sends signals")
@pytest.mark.parametrize("ending", ["SIGINT", "SIGKILL"])
def test_a_script_needs_no_guard_and_leaves_no_worker(tmp_path, ending):
    def has_ended(file):
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(int(file.stem)).status() == psutil.STATUS_ZOMBIE
        return True

    Path(tmp_path, "script.py").write_text(SCRIPT)
    script = subprocess.Popen([sys.executable, "script.py"], cwd=tmp_path, stderr=subprocess.PIPE)
    try:
        wait_until(lambda: len(list(tmp_path.glob("*.pid"))) == 2)
        script.send_signal(getattr(signal, ending))
        errors = script.communicate(timeout=120)[1].decode()
    finally:
        script.kill()
    assert errors.count("Traceback") == (ending == "SIGINT")
    wait_until(lambda: all(map(has_ended, tmp_path.glob("*.pid"))))


@given(st.lists(st.integers(0, 30)), st.integers(1, 8), st.randoms(use_true_random=False))
def test_a_backlog_gives_each_task_once(counts, workers, rng):
    series = [Series(None, at, deque(range(count)), print) for at, count in enumerate(counts)]
    backlog, done, held = Backlog(series, 1.0), [], []
    while backlog.unfinished:
        held += filter(None, (backlog.take(workers) for _ in range(workers - len(held))))
        backlog.put_back(held.pop(rng.randrange(len(held))))
        batch = backlog.take(workers)
        backlog.finish(batch, rng.random())
        done += [(batch.series.group, task) for task in batch.tasks]
    assert sorted(done) == [(at, task) for at, count in enumerate(counts) for task in range(count)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "make", [partial(po.environment, "glucose"), partial(po.random_game, 2, 2, kind="zero-sum")]
)
def test_workers_repeat_continuous_states_and_games(make, tmp_path, caplog):
    parent = os.getpid()

    def waiting(rng):
        """Runs here begin once a worker has made the first problem, and then one of its own."""
        if os.getpid() != parent:
            (tmp_path / str(rng.integers(2**62))).touch()
        elif threading.current_thread() is not threading.main_thread():
            wait_until(lambda: len(list(tmp_path.iterdir())) > 1)
        return make()

    compare = partial(po.compare, waiting, "ds-psrl", steps=6, runs=4)
    assert compare(jobs=2).curves().equals(compare(jobs=1).curves())
    assert not caplog.text
