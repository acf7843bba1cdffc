"""Runs on a Dask cluster. Workers need posterity, and none of the user's files."""

import contextlib
import functools
import logging
import pickle
import queue
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import Any, NamedTuple

import cloudpickle
from distributed import Client, Future, KilledWorker, as_completed, get_worker

from posterity._core.errors import InputError, PosterityError
from posterity._core.memory import require_memory
from posterity._core.work import Job
from posterity.agents.loop import Pace
from posterity.experiments.provenance import changed_versions, is_users_module, versions
from posterity.experiments.runs import ComparisonSpec, Result, RunResult, RunTable, curves_size

_BATCH_SECONDS = 1.0  # long beside Dask's cost for a task, and little to lose with a worker
_LOOK_SECONDS = 0.5  # between counts of the workers
_SENT_WITH_EACH_BATCH = 100_000  # bytes; a larger spec is sent once

_unpacking, _interpreting = threading.Lock(), threading.Lock()


@contextlib.contextmanager
def connected(client: object) -> Iterator[Client]:
    """The user's client, which stays open, or one of our own to a scheduler's address."""
    if isinstance(client, Client):
        if client.asynchronous:
            raise InputError(
                "This Dask Client is asynchronous, and a comparison waits for its runs. Give one "
                "made without asynchronous=True."
            )
        yield client
        return
    if not (isinstance(client, str) and client.strip()):
        raise InputError(f"Give a Dask Client or a scheduler's address, not {client!r}.")
    try:
        own = Client(client.strip(), set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot reach a Dask scheduler at {client} ({error}). Give the address that it prints "
            "when it starts."
        ) from None
    with own:
        yield own


class _Batch(NamedTuple):
    table: RunTable
    agent: int
    runs: list[int]


@dataclass(frozen=True)
class Cluster:
    client: Client

    def check_memory(self, specs: list[ComparisonSpec]) -> None:
        """Each worker checks its own, since it may join at any time."""
        remedy = "Use fewer runs or checkpoints."
        require_memory("This", {"the curves": curves_size(specs)}, remedy)

    def complete(self, specs: list[ComparisonSpec], tables: list[RunTable], job: Job) -> None:
        dispatch = _Dispatch(self.client)
        with self._watching(dispatch.sent):
            dispatch.run(specs, tables, job)

    def map(self, task: Callable[[int], Result], count: int, job: Job) -> list[Result]:
        _say_if_idle(self.client)
        shipped, wanted = _shipped(self.client, cloudpickle.dumps(task)), versions()
        futures = [
            self.client.submit(run_task, shipped, wanted, at, pure=False) for at in range(count)
        ]
        with self._watching(futures):
            for future in as_completed(futures, loop=self.client.loop):
                future.result()
                job.report(1)
            return list(self.client.gather(futures))

    @contextlib.contextmanager
    def _watching(self, futures: Iterable["Future[Any]"]) -> Iterator[None]:
        """Explains the cluster's failures, and cancels whatever is left."""
        try:
            yield
        except KilledWorker:
            raise PosterityError(
                "Several workers died while they held the same runs. See their logs; they may need "
                "more memory or time."
            ) from None
        except (CancelledError, OSError) as error:
            if self.client.status == "running" and isinstance(error, OSError):
                raise  # from the user's own code
            raise PosterityError(f"The cluster stopped answering: {error}") from None
        finally:
            if self.client.status == "running":
                self.client.cancel(list(futures))


class _Dispatch:
    """Keeps each thread two batches ahead, and sizes batches by the time that earlier ones took."""

    def __init__(self, client: Client) -> None:
        self.client, self.threads = client, 0
        self.sent: dict[Future[Any], _Batch] = {}
        self._seconds: dict[tuple[RunTable, int], float] = {}  # for one run of an agent

    def run(self, specs: list[ComparisonSpec], tables: list[RunTable], job: Job) -> None:
        returned: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()
        submissions, looked = self._submissions(specs, tables), -_LOOK_SECONDS
        _say_if_idle(self.client)
        while not job.stopped:
            if time.monotonic() - looked > _LOOK_SECONDS:
                self.threads, looked = sum(self.client.nthreads().values()), time.monotonic()
            while len(self.sent) < 2 * max(self.threads, 1) and (new := next(submissions, None)):
                self.sent[new[0]] = new[1]
                new[0].add_done_callback(returned.put)
            if not self.sent:
                return
            try:
                future = returned.get(timeout=_LOOK_SECONDS)
            except queue.Empty:
                continue
            (table, agent, runs), (seconds, results) = self.sent.pop(future), future.result()
            self._seconds[table, agent] = seconds / len(runs)
            for run, result in zip(runs, results, strict=True):
                table.add(agent, run, result)
            job.report(len(runs) * table.metadata.steps)

    def _submissions(
        self, specs: list[ComparisonSpec], tables: list[RunTable]
    ) -> Iterator[tuple["Future[Any]", _Batch]]:
        for spec, table in zip(specs, tables, strict=True):
            spec.source.release()
            if table.done.all():
                continue
            shipped = _shipped(self.client, _packed(spec))
            for agent in range(len(spec.agents)):
                pending = table.pending(agent)
                while pending:
                    fitting = _BATCH_SECONDS / self._seconds.get((table, agent), _BATCH_SECONDS)
                    size = max(1, int(min(fitting, len(pending) / max(self.threads, 1))))
                    runs, pending = pending[:size], pending[size:]
                    arguments = shipped, versions(), agent, runs
                    future = self.client.submit(run_batch, *arguments, pure=False)
                    yield future, _Batch(table, agent, runs)


def _say_if_idle(client: Client) -> None:
    if not client.nthreads():
        logging.getLogger("posterity").warning("Waiting for the cluster's first worker.")


def _shipped(client: Client, packed: bytes) -> Any:
    if len(packed) <= _SENT_WITH_EACH_BATCH:
        return packed
    # Dask advises scattering, but what is scattered is lost with the worker that holds it.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        return client.submit(bytes, packed, pure=False)


def _packed(spec: ComparisonSpec) -> bytes:
    """Pickled with the user's own code in it, and not just its name."""
    registered = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
    modules = [
        module
        for name, module in list(sys.modules.items())
        if is_users_module(name) and module.__name__ == name and name not in registered
    ]
    try:
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        return cloudpickle.dumps(spec)
    except (pickle.PicklingError, TypeError) as error:
        raise InputError(
            f"Cannot send {spec.metadata.environment} and its agents to the cluster: {error}. "
            "Open files, locks and connections inside the agent or the model that uses them."
        ) from None
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def run_batch(
    packed: bytes, wanted: dict[str, str], agent: int, runs: list[int]
) -> tuple[float, list[RunResult | None]]:
    """On a worker. Return the seconds taken, and the results."""
    _require_versions(wanted)
    with _unpacking:
        spec = _unpacked(packed)
    with contextlib.nullcontext() if spec.is_compiled[agent] else _interpreting:
        started, job, pace = time.perf_counter(), Job(), Pace()
        results = [spec.run(agent, run, job, pace) for run in runs]
        return max(time.perf_counter() - started, 1e-6), results


def run_task(packed: bytes, wanted: dict[str, str], index: int) -> Any:
    """On a worker."""
    _require_versions(wanted)
    with _interpreting:
        return pickle.loads(packed)(index)


def _require_versions(wanted: dict[str, str]) -> None:
    if changes := changed_versions(wanted):
        raise InputError(
            f"A worker has other versions, so its results could differ: {changes}. Install the "
            "same ones everywhere."
        )


@functools.lru_cache(maxsize=2)
def _unpacked(packed: bytes) -> ComparisonSpec:
    """Remembered, so that a worker solves the model and compiles the user's components once."""
    spec, worker = pickle.loads(packed), get_worker()
    shared, sizes = spec.memory
    require_memory(
        f"On a worker, {spec.metadata.environment}",
        {"the model": shared + 2 * len(packed), "its runs": worker.state.nthreads * max(sizes)},
        "Give each worker more memory or fewer threads.",
        worker.memory_manager.memory_limit or 0,
    )
    spec.source.problem(0)
    return spec
