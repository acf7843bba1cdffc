"""The service as a real process, on loopback."""

import base64
import http.client
import io
import itertools
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pandas as pd
import psutil
import pytest
from study import CONTEXT, Service

import posterity as po

pytestmark = pytest.mark.slow
pytest.importorskip("fastapi_offline")

VISIT = {"subject": "p1", "context": {"steps": 4217.5, "mood": None, "place": "home"}}


@pytest.fixture
def serve(tmp_path):
    started = []

    def start(*flags, token="secret", **changes):
        if not (path := tmp_path / "s.db").exists():
            po.Study.create(path, **CONTEXT | changes)
        started.append(Service(path, *flags, token=token))
        return started[-1]

    yield start
    for server in started:
        if server.process.returncode is None:
            server.kill()


def eventually(condition):
    for _ in range(1200):
        if found := condition():
            return found
        time.sleep(0.05)
    pytest.fail("It never happened.")


def test_a_back_end_decides_records_updates_and_exports(serve, tmp_path):
    server = serve()
    status, decision = server.request("PUT", "/decisions/p1/day%201", VISIT)
    assert (status, decision["key"], decision["probability"]) == (200, "p1/day 1", 0.5)
    retry = {"subject": "p1", "state": VISIT["context"]}
    assert server.request("PUT", "/decisions/p1/day%201", retry) == (200, decision)
    outcome = "PUT", "/decisions/p1/day%201/outcome", {"reward": 1, "delivered": "wait"}
    assert [server.request(*outcome)[1]["status"] for _ in range(2)] == ["new", "repeated"]
    assert server.request("POST", "/updates") == (200, {"version": 1})
    assert server.request("GET", "/status")[1] == po.Study(tmp_path / "s.db").status()
    table = pd.read_csv(io.StringIO(server.request("GET", "/export")[1]))
    assert table[["steps", "reward", "delivered"]].iloc[0].tolist() == [4217.5, 1, "wait"]

    for status, request in (
        (409, ("/decisions/p1/day%201", VISIT | {"subject": "p2"})),
        (404, ("/decisions/unknown/outcome", {"reward": 1})),
        (422, ("/decisions/k", VISIT | {"avialable": False})),
        (422, ("/decisions/k", VISIT | {"context": {"place": "gym"}})),
        (422, ("/decisions/k", b'{"subject": ')),
        (422, ("/decisions/p1/day%201/outcome", b'{"reward": NaN}')),
        (200, ("/subjects/p1/withdrawal", {})),
        (409, ("/decisions/k", VISIT)),
    ):
        assert server.request("PUT", *request)[0] == status, request
    assert server.kill() == ""  # so no context is in the log


def test_every_path_needs_the_token_and_a_request_has_a_limit(serve):
    server = serve(token=None)
    listening = psutil.Process(server.process.pid).net_connections()
    assert {each.laddr.ip for each in listening} == {"127.0.0.1"}
    paths = server.request("GET", "/openapi.json")[1]["paths"]
    assert {"/decisions/{key}", "/decisions/{key}/outcome", "/updates"} <= set(paths)
    routes = [(method.upper(), path) for path in paths for method in paths[path]]
    for route in (*routes, ("GET", "/docs"), ("GET", "/openapi.json")):
        for given in ("", "Bearer", "Bearer wrong", server.token, "Basic é"):
            assert server.request(*route, Authorization=given)[0] == 401

    password = "Basic " + base64.b64encode(f"anyone:{server.token}".encode()).decode()
    status, page = server.request("GET", "/docs", Authorization=password)
    assert (status, "https://" in page) == (200, False)
    assert server.request("POST", "/updates", Authorization=password)[0] == 401
    assert server.request("PUT", "/decisions/k", b" " * 70_000)[0] == 413
    assert server.request("PUT", "/decisions/k", iter([b" " * 35_000] * 2))[0] == 413
    assert server.request("GET", "/status")[1]["decisions"] == 0


def test_kills_among_concurrent_clients_lose_nothing_acknowledged(serve, tmp_path):
    actions, rewards = {}, {}

    def client(server, subject):
        """After each restart it begins again, so it also retries all that it has sent."""
        for day in itertools.count():
            path = f"/decisions/{(key := f'{subject}-{day}')}"
            try:
                action = server.request("PUT", path, VISIT | {"subject": subject})[1]["action"]
                assert actions.setdefault(key, action) == action
                outcome = server.request("PUT", f"{path}/outcome", {"reward": day / 7})[1]
                rewards[key] = outcome["reward"]
            except (OSError, http.client.HTTPException):
                return

    for target in (40, 80, 120):
        server = serve()
        with ThreadPoolExecutor(6) as pool:
            clients = [pool.submit(client, server, f"p{number % 4}") for number in range(6)]
            try:
                eventually(lambda target=target: len(rewards) >= target)
            finally:
                server.kill()
        for each in clients:
            each.result()
        table = po.Study(tmp_path / "s.db").export().set_index("key")
        assert actions.items() <= table["action"].to_dict().items()
        assert rewards.items() <= table["reward"].to_dict().items()
    assert po.Study(tmp_path / "s.db").audit()


@pytest.mark.parametrize(
    ("flags", "rule"), [((), "auto"), (("--update-every", "1s"), "manual")], ids=["rule", "clock"]
)
def test_updates_come_by_themselves_and_no_decision_waits(serve, flags, rule):
    server = serve(*flags, update_every=rule)
    server.request("PUT", "/decisions/a", VISIT)
    server.request("PUT", "/decisions/a/outcome", {"reward": 1})
    [worker] = eventually(psutil.Process(server.process.pid).children)
    worker.suspend()  # it is still loading, and holds no lock
    try:
        assert server.request("PUT", "/decisions/b", VISIT)[1]["version"] == 0
    finally:
        worker.resume()
    eventually(lambda: server.request("GET", "/status")[1]["version"])
    assert server.request("PUT", "/decisions/c", VISIT)[1]["version"] == 1


def test_an_update_that_dies_or_fails_marks_the_decisions_that_follow(serve, tmp_path):
    server = serve()
    server.request("PUT", "/decisions/a", VISIT)
    server.request("PUT", "/decisions/a/outcome", {"reward": 1})
    with ThreadPoolExecutor(1) as pool:
        update = pool.submit(server.request, "POST", "/updates")
        eventually(psutil.Process(server.process.pid).children)[0].kill()
    assert update.result()[0] == 500
    assert server.request("PUT", "/decisions/b", VISIT)[1]["source"] == "stale"
    assert "killed" in server.request("GET", "/status")[1]["update_failure"]

    with closing(sqlite3.connect(tmp_path / "s.db")) as database, database:
        database.execute("UPDATE decisions SET probabilities = '[x]'")
    assert "JSONDecodeError" in server.request("POST", "/updates")[1]["detail"]
