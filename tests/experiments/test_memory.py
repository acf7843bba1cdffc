import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import posterity as po
from posterity._core import memory
from posterity._core.work import Job
from posterity.agents.footprint import problem_size
from posterity.cli.app import run
from posterity.experiments.runs import comparison_spec, curves_size


def peak_of(work):
    tracemalloc.start()
    work()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


@pytest.mark.parametrize(
    ("model", "agent", "horizon", "options"),
    [
        (po.random_mdp(500, 10), "psrl", 5, {"steps": 10, "runs": 1}),  # the agent's draw
        (po.riverswim(400), "ucrl2", 1000, {"steps": 10, "runs": 1}),  # the gaps
        (po.random_mdp(200, 5, 1), "psrl", 5, {"steps": 10, "runs": 1}),  # the outcomes
        (po.riverswim(), "psrl", 20, {"steps": 1000, "runs": 200, "checkpoints": 1000}),
    ],
)
def test_the_estimate_is_near_the_measured_peak(model, agent, horizon, options):
    objective = po.Horizon(horizon)
    po.compare(model, agent, po.Horizon(2), steps=1, runs=1)
    spec = comparison_spec(model, agent, objective, **options)
    running = curves_size([spec]) + spec.memory.shared + spec.memory.per_run[0]
    estimate = max(running, problem_size(model, objective).peak)
    peak = peak_of(lambda: po.compare(model, agent, objective, jobs=1, **options).to_dict())
    assert 0.9 * peak < estimate < 2.2 * peak


@pytest.mark.slow
def test_psrl_on_2000_states_and_10_actions_needs_far_less_than_a_gigabyte():
    env = "random:states=2000,actions=10"
    po.compare("random:states=500", "psrl", steps=1, runs=1)
    assert peak_of(lambda: po.compare(env, "psrl", steps=100, runs=2, jobs=2)) < 200e6


def test_a_large_random_model_is_the_dense_one_to_rounding():
    dense = np.random.default_rng(3).dirichlet(np.full(500, 1 / 500), (500, 2))
    sparse = po.random_mdp(500, 2, seed=3).transitions
    assert np.abs(sparse.toarray() - dense.reshape(-1, 500)).max() < 1e-14


@pytest.mark.parametrize(
    ("line", "part"),
    [
        ("riverswim:states=5000", "action gaps"),
        ("riverswim --runs 100000", "for the curves"),
        ("riverswim:states=20000 --discount 0.1 --agents psrl", "1.1 GB for one run"),
    ],
)
def test_too_large_a_job_is_refused_with_its_estimate(line, part, project, monkeypatch, capsys):
    monkeypatch.setenv("POSTERITY_MEMORY_GB", "0.5")
    assert run(f"compare {line} --out out".split()) == 2
    message = capsys.readouterr().err
    assert part in message
    assert "only 500 MB is available" in message
    assert not Path("out").exists()


def test_fewer_threads_run_where_memory_holds_no_more(monkeypatch):
    model, asked, run_threads = po.riverswim(5000), [], Job.run
    spec = comparison_spec(model, "psrl", po.Horizon(2), steps=1, runs=8)
    room = curves_size([spec]) + spec.memory.shared + 3.5 * spec.memory.per_run[0]
    monkeypatch.setenv("POSTERITY_MEMORY_GB", str(room / 1e9))
    monkeypatch.setattr(Job, "run", lambda *given: (asked.append(given[-1]), run_threads(*given)))
    po.compare(model, "psrl", po.Horizon(2), steps=1, runs=8, jobs=64)
    assert asked[-1] == 3


@pytest.mark.skipif(not Path("/proc/self/cgroup").exists(), reason="for Linux")
def test_a_containers_limit_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_CONTROL_GROUPS", tmp_path)
    (tmp_path / "memory.max").write_text("max\n")
    assert memory.room_for(1e9) > 1000
    (tmp_path / "memory.max").write_text("1000\n")
    assert memory.room_for(1e9) == 1000
