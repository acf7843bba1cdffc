"""Work that waits to be done, handed out in batches that each take about the same time."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from posterity._core.work import Job


class Work(Protocol):
    """Numbered tasks, in groups whose tasks take about equally long: the runs of each agent."""

    def run_batch(self, group: int, tasks: list[int], job: Job) -> Iterator[Any]:
        """The result of each task in turn, until the job is stopped."""

    def release(self) -> None:
        """Free whatever was remembered between batches."""


@dataclass(eq=False)
class Series:
    """The waiting tasks of one group, and the function that takes each task and its result."""

    work: Work
    group: int
    waiting: deque[int]
    collect: Callable[[int, Any], None]
    seconds: float | None = None  # that one task took


class Batch(NamedTuple):
    series: Series
    tasks: list[int]


class Backlog:
    """Any thread may use it. A batch should take `seconds`, to judge by the last of its series."""

    def __init__(self, series: Iterable[Series], seconds: float) -> None:
        self._series, self._seconds = deque(one for one in series if one.waiting), seconds
        self._lock = threading.Lock()
        self.unfinished = sum(len(one.waiting) for one in self._series)

    def next_work(self) -> Work | None:
        with self._lock:
            return self._series[0].work if self._series else None

    def take(self, workers: int) -> Batch | None:
        """No more than one worker's share of a series, so that all of them end together."""
        with self._lock:
            if not self._series:
                return None
            series = self._series[0]
            fitting = self._seconds / series.seconds if series.seconds else 1
            size = max(1, int(min(fitting, len(series.waiting) / max(workers, 1))))
            tasks = [series.waiting.popleft() for _ in range(size)]
            if not series.waiting:
                self._series.popleft()
            return Batch(series, tasks)

    def put_back(self, batch: Batch) -> None:
        with self._lock:
            if not batch.series.waiting:
                self._series.appendleft(batch.series)
            batch.series.waiting.extendleft(reversed(batch.tasks))

    def finish(self, batch: Batch, seconds: float) -> None:
        with self._lock:
            batch.series.seconds = seconds / len(batch.tasks)
            self.unfinished -= len(batch.tasks)
