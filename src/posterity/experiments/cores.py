"""Runs on this machine's cores: compiled ones in threads, and interpreted ones in processes."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from posterity._core.blas import one_blas_thread
from posterity._core.memory import require_memory, room_for
from posterity._core.processes import Worker
from posterity._core.work import Job
from posterity.agents.loop import Pace
from posterity.experiments.batches import Backlog, Batch, Series, Work
from posterity.experiments.ownership import pickled_with_code
from posterity.experiments.runs import ComparisonSpec, Result, RunTable, curves_size, pending_runs

_ALONE_SECONDS = 0.5  # a job that ends sooner starts no process
_BATCH_SECONDS = 0.25
_PROCESS_SIZE = 200_000_000  # bytes, for Python and the libraries


@dataclass(frozen=True)
class Cores:
    """An executor that uses `jobs` cores, or fewer where memory holds no more runs."""

    jobs: int

    def check_memory(self, specs: list[ComparisonSpec]) -> None:
        remedy = "Use fewer runs or checkpoints, a shorter horizon, or a machine with more memory."
        curves = curves_size(specs)
        for spec in specs:
            shared, per_run = spec.memory
            parts = {"the curves": curves, "the model": shared, "one run": max(per_run)}
            require_memory(spec.metadata.environment, parts, remedy)

    def complete(self, specs: list[ComparisonSpec], tables: list[RunTable], job: Job) -> None:
        """Interpreted runs come first, so that a fault in a user's own code shows early."""
        curves = curves_size(specs)
        largest = max(spec.memory.shared + max(spec.memory.per_run) for spec in specs)
        self._share(pending_runs(specs, tables, compiled=False), job, largest, curves + largest)
        for spec, table in zip(specs, tables, strict=True):
            shared, per_run = spec.memory
            room = room_for(curves + shared + self.jobs * max(per_run)) - curves - shared
            for agent, size in enumerate(per_run):
                if not job.stopped and (runs := table.pending(agent)):
                    spec.source.problem(0)  # before the threads, which would each work it out
                    task = partial(_add_run, spec, table, agent, runs, job, Pace())
                    job.run(task, len(runs), int(max(1, min(self.jobs, room / max(size, 1)))))
            spec.release()

    def map(self, task: Callable[[int], Result], count: int, job: Job) -> list[Result]:
        results: dict[int, Result] = {}
        self._share([Series(_Calls(task), 0, deque(range(count)), results.__setitem__)], job)
        return [results[index] for index in range(count)]

    def _share(self, series: Iterable[Series], job: Job, each: int = 0, here: int = 0) -> None:
        """`each` is the bytes that a worker's tasks need, and `here` those of this process."""
        backlog, size = Backlog(series, _BATCH_SECONDS), each + _PROCESS_SIZE
        if backlog.unfinished and not job.stopped:
            wanted = min(self.jobs, backlog.unfinished) - 1
            room = room_for(here + wanted * size) - here
            _Team(backlog, job, int(max(0, min(wanted, room / size)))).run()


def _add_run(
    spec: ComparisonSpec,
    table: RunTable,
    agent: int,
    runs: list[int],
    job: Job,
    pace: Pace,
    index: int,
) -> None:
    if result := spec.run(agent, runs[index], job, pace):
        table.add(agent, runs[index], result)


@dataclass(frozen=True)
class _Calls:
    task: Callable[[int], Any]

    def run_batch(self, group: int, tasks: list[int], job: Job) -> Iterator[Any]:
        with one_blas_thread:
            for index in tasks:
                if not job.stopped:
                    yield self.task(index)
                    job.report(1)

    def release(self) -> None:
        pass


class _Team:
    """This process starts at once. Workers join it when they are ready, so nothing waits for them.

    Whatever fails in a worker is done again here. So an error in a user's code is raised with its
    own traceback, and code that cannot leave this process still runs.
    """

    def __init__(self, backlog: Backlog, job: Job, workers: int) -> None:
        self._backlog, self._job, self._size = backlog, job, 1 + workers
        self._workers: list[Worker] = []
        self._ended, self._lock = threading.Event(), threading.Lock()
        self._packed: tuple[Work, bytes] | None = None
        self._has_warned = False

    def run(self) -> None:
        def member(number: int) -> None:
            (self._feed_worker if number else self._work_here)()

        try:
            self._job.run(member, self._size, self._size)
        finally:
            self._end()

    def _work_here(self) -> None:
        backlog, job, held = self._backlog, self._job, None
        try:
            while backlog.unfinished and not job.stopped:
                if (batch := backlog.take(self._size)) is None:
                    time.sleep(0.005)  # the workers have the rest, and may yet give some back
                    continue
                if held not in (None, batch.series.work):
                    held.release()
                held, started = batch.series.work, time.perf_counter()
                self._collect(batch, held.run_batch(batch.series.group, batch.tasks, job), started)
        finally:
            self._end()

    def _feed_worker(self) -> None:
        backlog, job, batch = self._backlog, self._job, None
        if self._ended.wait(_ALONE_SECONDS) or (held := backlog.next_work()) is None:
            return
        try:
            packed = self._pickled(held)
            with self._lock:
                if self._ended.is_set():
                    return
                self._workers.append(worker := Worker())
            worker.call(packed, (0, []), job)  # it takes no task until it has imported everything
            while not job.stopped and (batch := backlog.take(self._size)):
                work, started = batch.series.work, time.perf_counter()
                changed = None if work is held else self._pickled(held := work)
                results = worker.call(changed, (batch.series.group, batch.tasks), job)
                self._collect(batch, results, started)
        except Exception as error:  # a user's objects may refuse to be pickled in any way
            if batch:
                backlog.put_back(batch)
            if not (self._ended.is_set() or self._has_warned):
                self._has_warned = True
                logging.getLogger("posterity").warning(
                    "A worker process could not help (%s), so this one goes on without it.", error
                )

    def _collect(self, batch: Batch, results: Iterable[Any], started: float) -> None:
        for at, result in enumerate(results):
            batch.series.collect(batch.tasks[at], result)
        self._backlog.finish(batch, time.perf_counter() - started)

    def _pickled(self, work: Work) -> bytes:
        with self._lock:
            if self._packed is None or self._packed[0] is not work:
                self._packed = work, pickled_with_code(work.run_batch)
            return self._packed[1]

    def _end(self) -> None:
        self._ended.set()
        with self._lock:
            while self._workers:
                self._workers.pop().stop()
