"""Against a real scheduler and worker processes, which cannot see the user's folder."""

import asyncio
import os
import signal
import socket
import sys
from pathlib import Path

import numpy as np
import pytest

import posterity as po
from posterity.cli.app import run
from posterity.experiments import provenance

distributed = pytest.importorskip("distributed")
pytestmark = pytest.mark.slow

GRID = {
    "steps": 100,
    "runs": 6,
    "horizon": 5,
    "environments": ["own.model", "own.drawn"],
    "agents": ["psrl", "psrl:prior=own.prior", "own.Wanderer:offset=1"],
}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    elsewhere = tmp_path_factory.mktemp("workers")
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=2,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            memory_limit="2GB",
            local_directory=elsewhere,
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        client.run(os.chdir, elsewhere)
        yield client


def assert_same(result, expected):
    for name in ("reward_curves", "regret_curves", "mistake_curves"):
        np.testing.assert_equal(getattr(result, name), getattr(expected, name))
    assert result.to_dict() == expected.to_dict()


def test_users_agents_and_parametric_models_give_the_local_results(client, project):
    remote = po.run_experiment(GRID, client=client, out="out")
    assert not Path("begun").exists()
    assert not any(client.run(lambda: "own" in sys.modules).values())
    for name, local in po.run_experiment(GRID).items():
        assert_same(remote[name], local)
        assert_same(po.load_results("out")[name], local)


def test_a_file_that_only_the_workers_have_is_checked_there(client, project):
    class Reader:
        def act(self, state):
            return len(Path("rates.txt").read_text()) % 2

        def observe(self, *step, **flags):
            pass

    client.run(lambda: Path("rates.txt").write_text("1"))
    settings = {"steps": 5, "runs": 2, "client": client, "out": "out"}
    for _ in range(2):
        po.compare("riverswim", Reader, **settings)
    client.run(lambda: Path("rates.txt").write_text("2"))
    with pytest.raises(po.InputError, match=r"rates\.txt, which has changed"):
        po.compare("riverswim", Reader, **settings)


@pytest.mark.parametrize(
    "env",
    [
        "model.csv",
        "random",
        "Blackjack-v1 --reward-range -1,1 --agents ucrl2",
        "glucose --steps 3 --runs 2 --agents psrl",
        "coordination --steps 20 --runs 3 --agents ds-psrl,own.Wanderer",
    ],
)
def test_the_command_takes_a_schedulers_address(client, project, capsys, env):
    line = f"compare --horizon 4 --steps 50 --runs 9 --json {env}".split()
    assert run(line) == 0
    local = capsys.readouterr().out
    assert run([*line, "--scheduler", client.scheduler.address]) == 0
    assert capsys.readouterr().out == local


def test_a_killed_worker_changes_nothing(client, tmp_path):
    """The model is large enough to be sent once, so the worker may take the only copy with it."""
    model, here, killed = po.random_mdp(100, 2), os.getpid(), tmp_path / "killed"

    def deadly(rng):
        if os.getpid() != here and rng.random() < 0.2 and not killed.exists():
            killed.write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)
        return model

    remote = po.compare(deadly, "psrl", steps=100, runs=40, client=client)
    assert_same(remote, po.compare(deadly, "psrl", steps=100, runs=40))
    client.wait_for_workers(2)
    assert int(killed.read_text()) not in client.run(os.getpid).values()


def test_an_agents_error_comes_back(client):
    class Wild:
        def act(self, state):
            return 7

        def observe(self):
            pass

    with pytest.raises(po.InputError, match=r"Wild\.act returned 7"):
        po.compare("riverswim", Wild, client=client)


def test_a_worker_with_other_versions_is_refused(client, monkeypatch):
    monkeypatch.setitem(provenance.versions(), "numpy", "0.1")
    with pytest.raises(po.InputError, match=r"worker has other versions.*numpy"):
        po.compare("riverswim", client=client)


def test_a_worker_with_too_little_memory_is_refused(client):
    model = po.riverswim(12_000)
    with pytest.raises(po.InputError, match=r"On a worker.*only 2\.0 GB"):
        po.compare(model, "psrl", po.Discounted(0.1), client=client)


def test_bad_ways_to_name_a_cluster(client):
    import dask

    with pytest.raises(po.InputError, match="cannot be used with a cluster"):
        po.compare("riverswim", jobs=2, client=client)
    with pytest.raises(po.InputError, match="Give a Dask Client"):
        po.compare("riverswim", client="")
    with socket.socket() as deaf, dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}):
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(po.InputError, match="Cannot reach"):
            po.compare("riverswim", client=f"tcp://127.0.0.1:{deaf.getsockname()[1]}")


def test_an_asynchronous_client_is_refused():
    async def compare():
        local = {"host": "127.0.0.1", "port": 0, "dashboard_address": "127.0.0.1:0"}
        async with (
            distributed.Scheduler(dashboard=False, **local) as scheduler,
            distributed.Client(scheduler.address, asynchronous=True) as client,
        ):
            po.compare("riverswim", "psrl", steps=10, runs=2, client=client)

    with pytest.raises(po.InputError, match="without asynchronous=True"):
        asyncio.run(compare())
