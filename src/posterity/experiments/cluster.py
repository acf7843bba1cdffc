"""Runs on a Dask cluster. Workers need posterity, and none of the user's files."""

import contextlib
import functools
import logging
import pickle
import queue
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import Any

from distributed import Client, Future, KilledWorker, as_completed, get_worker

from posterity._core.errors import InputError, PosterityError
from posterity._core.memory import require_memory
from posterity._core.work import Job
from posterity.experiments.batches import Backlog, Batch
from posterity.experiments.ownership import pickled_with_code
from posterity.experiments.provenance import changed_versions, versions
from posterity.experiments.runs import (
    ComparisonSpec,
    Result,
    RunResult,
    RunTable,
    curves_size,
    pending_runs,
)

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


@dataclass(frozen=True)
class Cluster:
    client: Client

    def check_memory(self, specs: list[ComparisonSpec]) -> None:
        """Each worker checks its own, since it may join at any time."""
        remedy = "Use fewer runs or checkpoints."
        require_memory("This", {"the curves": curves_size(specs)}, remedy)

    def complete(self, specs: list[ComparisonSpec], tables: list[RunTable], job: Job) -> None:
        sent: dict[Future[Any], Batch] = {}
        for spec in specs:
            spec.release()
        with self._watching(sent):
            self._dispatch(Backlog(pending_runs(specs, tables), _BATCH_SECONDS), sent, job)

    def map(self, task: Callable[[int], Result], count: int, job: Job) -> list[Result]:
        _say_if_idle(self.client)
        shipped, wanted = _shipped(self.client, pickled_with_code(task)), versions()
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

    def _dispatch(self, backlog: Backlog, sent: dict["Future[Any]", Batch], job: Job) -> None:
        """Keep each of the workers' threads two batches ahead."""
        client, threads, looked = self.client, 0, -_LOOK_SECONDS
        returned: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()
        shipped: Any = functools.lru_cache(1)(lambda spec: _shipped(client, _packed(spec)))
        _say_if_idle(client)
        while backlog.unfinished and not job.stopped:
            if time.monotonic() - looked > _LOOK_SECONDS:
                threads, looked = sum(client.nthreads().values()), time.monotonic()
            while len(sent) < 2 * max(threads, 1) and (batch := backlog.take(threads)):
                arguments = shipped(batch.series.work), versions(), batch.series.group, batch.tasks
                sent[future := client.submit(run_batch, *arguments, pure=False)] = batch
                future.add_done_callback(returned.put)
            try:
                future = returned.get(timeout=_LOOK_SECONDS)
            except queue.Empty:
                continue
            batch, (seconds, steps, results) = sent.pop(future), future.result()
            for run, result in zip(batch.tasks, results, strict=True):
                batch.series.collect(run, result)
            backlog.finish(batch, seconds)
            job.report(steps)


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
    try:
        return pickled_with_code(spec)
    except (pickle.PicklingError, TypeError) as error:
        raise InputError(
            f"Cannot send {spec.metadata.environment} and its agents to the cluster: {error}. If "
            "one holds an open file, a lock or a connection, create that inside the agent or "
            "the model."
        ) from None


def run_batch(
    packed: bytes, wanted: dict[str, str], agent: int, runs: list[int]
) -> tuple[float, int, list[RunResult]]:
    """On a worker. Return the seconds and the steps taken, and the results."""
    _require_versions(wanted)
    with _unpacking:
        spec = _unpacked(packed)
    with contextlib.nullcontext() if spec.is_compiled[agent] else _interpreting:
        started = time.perf_counter()
        results = list(spec.run_batch(agent, runs, Job()))
        return time.perf_counter() - started, len(runs) * spec.metadata.steps, results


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
