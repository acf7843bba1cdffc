"""Finished runs in a folder, so that an experiment can be resumed and reported again.

`experiment.json` holds everything that decides the results. A chunk of runs is written once, whole,
under a name of its own, and says which experiment it belongs to. So nothing is mixed up even on a
file system that ignores locks.

Another version of posterity may add to a folder only if it would have made the same runs. It shows
that by making some of the stored runs again. So does a user's own code. A chunk also has a digest
of each of the user's files that its runs depend on.
"""

import contextlib
import hashlib
import json
import logging
import secrets
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import filelock
import numpy as np
from pydantic import AliasChoices, BaseModel, Field, PlainSerializer, PlainValidator

from posterity._core.errors import InputError
from posterity._core.work import Job, tracked_job
from posterity.agents.registry import from_format_1
from posterity.experiments.comparison import Comparison
from posterity.experiments.provenance import (
    changed_versions,
    digest,
    fingerprint,
    has_users_code,
    versions,
)
from posterity.experiments.runs import ComparisonSpec, Executor, Metadata, RunTable, pending_steps
from posterity.experiments.sweeps import Sweep, Variant
from posterity.experiments.users_files import Entry, Inputs
from posterity.io.archive import read_archive, write_archive
from posterity.io.files import PathLike, atomic_path, user_path
from posterity.io.results import RUNS_INDEX, writable_folder
from posterity.io.writing import to_json
from posterity.mdp.objectives import objective_from_json, objective_to_json

# Format 1 had other keys, and fingerprints that only its own version could work out. Format 2 had
# no games, and no swept options. Format 3 had no digests of the user's files.
VERSION = 4
_CHUNKS, _LOCK, _CHUNK_KIND = "finished-runs", ".posterity.lock", "chunk of runs"
_CHUNK_NAMES = "[0-9]*-[0-9]*-[0-9]*-*.npz"
_LEAST_SECONDS, _MOST_SECONDS = 1.0, 60.0  # between chunks
_REPEATED_RUNS = 3  # of each agent in each environment

_log = logging.getLogger("posterity")


class _StoredSweep(BaseModel):
    """Each variant is its family and its options."""

    environment: Variant
    agents: list[Variant]


class _StoredComparison(BaseModel):
    """Everything that decides the runs of one comparison. These names are the stored keys."""

    environment: str
    objective: Annotated[
        Any, PlainValidator(objective_from_json), PlainSerializer(objective_to_json)
    ]
    agents: list[str]
    steps: int
    runs: int
    seed: int
    reward_range: Any
    actions: Any
    checkpoints: str  # on one line, with spaces between
    costs: bool = False
    players: tuple[str, ...] = ()
    sweep: _StoredSweep | None = None
    model: str  # a fingerprint
    agent_fingerprints: list[str] = Field(
        validation_alias=AliasChoices("agent_fingerprints", "agents' code or options")
    )

    @classmethod
    def of(cls, spec: ComparisonSpec) -> "_StoredComparison":
        metadata, source = spec.metadata, spec.source
        # A function may read a file, so its code does not tell all.
        first: Any = source.problem(0) if callable(source.env) else None
        made = first and (first.game if metadata.players else first.mdp)
        source.release()
        fields = metadata._asdict() | {
            "objective": objective_to_json(metadata.objective),
            "steps": metadata.steps,
            "sweep": metadata.sweep and metadata.sweep._asdict(),
            "reward_range": source.reward_range,
            "actions": source.grid,
            "checkpoints": " ".join(map(str, metadata.checkpoints)),
            "model": fingerprint((source.env, made)),
            "agent_fingerprints": list(map(fingerprint, spec.agents)),
        }
        return cls.model_validate_json(to_json(fields))

    def metadata(self) -> Metadata:
        checkpoints = np.array(self.checkpoints.split(), np.int64)
        return Metadata(
            self.environment,
            self.objective,
            self.agents,
            self.seed,
            self.runs,
            checkpoints,
            self.costs,
            self.players,
            Sweep(self.sweep.environment, self.sweep.agents) if self.sweep else None,
        )


class _StoredExperiment(BaseModel):
    kind: str
    comparisons: list[_StoredComparison]


class _Index(BaseModel):
    """`experiment.json`. The settings stay as they were written, since they name the folder."""

    format: int
    versions: dict[str, str]
    settings: dict[str, Any]

    def origin(self) -> dict[str, Any]:
        """What each chunk of this experiment carries."""
        hashed = hashlib.sha256(repr(json.dumps(self.settings)).encode() + b"\0")
        return {"versions": self.versions, "settings": hashed.hexdigest()[:16]}


class RunStore:
    """The runs in a folder, as a table for each comparison."""

    def __init__(self, folder: Path, index: _Index) -> None:
        self._folder, self._index, self._origin = folder, index, index.origin()
        self._experiment = _StoredExperiment.model_validate(index.settings)
        self.kind, self.settings = self._experiment.kind, index.settings
        self.tables = [RunTable(stored.metadata()) for stored in self._experiment.comparisons]
        self._made_by: set[str] = set()  # the versions of posterity that made the runs
        self._files: list[Entry] = []  # of the user's, that the stored runs depend on

    @classmethod
    def read(cls, folder: PathLike) -> "RunStore":
        file = user_path(folder) / RUNS_INDEX
        if not file.exists():
            raise InputError(
                f"{folder} holds no stored runs. Name the --out folder of compare or run."
            )
        try:
            document = json.loads(file.read_bytes())
            is_newer = document["format"] > VERSION
            store = None if is_newer else cls(file.parent, _Index.model_validate(document))
        except (LookupError, TypeError, ValueError, RecursionError):
            raise InputError(
                f"{file} is damaged, or was not written by posterity. Choose another folder."
            ) from None
        if store is None:
            raise InputError(f"{folder} was written by a newer posterity. Upgrade it.")
        for chunk in (file.parent / _CHUNKS).glob(_CHUNK_NAMES):
            store._read_chunk(chunk)
        return store

    def progress(self) -> tuple[int, int]:
        """The number of runs that are finished, and the number in all."""
        done = [table.done for table in self.tables]
        return sum(int(part.sum()) for part in done), sum(part.size for part in done)

    def comparisons(self) -> list[Comparison]:
        return [table.comparison(self.settings) for table in self.tables]

    def as_stored(self, specs: list[ComparisonSpec]) -> list[ComparisonSpec]:
        """With the agents that their names meant in this folder's format."""
        if self._index.format > 1:
            return specs
        return [replace(spec, agents=list(map(from_format_1, spec.agents))) for spec in specs]

    def mismatch(
        self,
        wanted: "RunStore",
        specs: list[ComparisonSpec],
        executor: Executor,
        progress: bool | None,
    ) -> str | None:
        """Why these runs cannot be taken as those of `wanted`, if they could differ."""
        has_fingerprints = self._index.format > 1
        changed = self._inputs(specs).changed(
            lambda paths: executor.map(lambda _: list(map(digest, paths)), 1, Job())[0]
        )
        reason = changed and f"runs that depend on {changed}, which has changed since"
        if difference := _difference(self._experiment, wanted._experiment, has_fingerprints):
            also = f". They are {reason}" if reason else ""
            return f"the runs of an experiment that differs in {difference}{also}"
        if reason:
            return reason
        done, total = self.progress()
        libraries = {k: v for k, v in self._index.versions.items() if k != "posterity"}
        if done < total and changed_versions(libraries):
            return "runs that were made with other versions of libraries, so new ones could differ"
        is_other_version = bool(self._made_by - {versions()["posterity"]})
        checks_all = not has_fingerprints or (done < total and is_other_version)
        return self._mismatch_on_repeating(self.as_stored(specs), checks_all, executor, progress)

    def _inputs(self, specs: list[ComparisonSpec]) -> Inputs:
        watched = [(spec.source.env, spec.agents) for spec in specs if spec.files is not None]
        return Inputs(watched, self._files)

    def _mismatch_on_repeating(
        self,
        specs: list[ComparisonSpec],
        checks_all: bool,
        executor: Executor,
        progress: bool | None,
    ) -> str | None:
        """Repeat some runs of every agent, or else one of each that involves a user's code."""
        for spec, table in zip(specs, self.tables, strict=True):
            counts = [_REPEATED_RUNS] * len(spec.agents)
            if not checks_all:
                is_own = has_users_code(spec.source.env)
                counts = [is_own or has_users_code(agent) for agent in spec.agents]
            chosen = table.done & (table.done.cumsum(axis=1) <= np.c_[counts])
            now = _repeated(spec, chosen, executor, progress)
            for agent in _differing(now, table.curves, chosen):
                runs = f"runs of {spec.metadata.agents[agent]} on {spec.metadata.environment}"
                own = chosen & (np.arange(len(chosen)) == agent)[:, None]
                if checks_all or not _differing(now, _repeated(spec, own, executor, progress), own):
                    return (
                        f"{runs} that come out differently now. The model or the agent has "
                        "changed, or a file or module that it reads"
                    )
                _log.warning(
                    f"The {runs} differ each time, so the stored ones cannot be checked. To make "
                    "them repeatable, take all random numbers from the rng that you are given."
                )
        return None

    def refusal(self, mismatch: str) -> InputError:
        changes = changed_versions(self._index.versions)
        return InputError(
            f"{self._folder} holds {mismatch}. "
            + (f"This is {changes}. " if changes else "")
            + "Choose another folder, or start again with --force (in Python, force=True)."
        )

    @contextlib.contextmanager
    def saving(self, specs: list[ComparisonSpec], job: Job) -> Iterator[None]:
        """Save from a thread, which costs the runs nothing, and once more however the job ends."""
        saved = [table.done.copy() for table in self.tables]
        save_new_runs = partial(self._save_new_runs, specs, saved, self._inputs(specs))
        ended, started = threading.Event(), time.monotonic()
        errors: list[Exception] = []

        def pause() -> float:
            """A hundredth of the time so far, so that a long job does not make many files."""
            return min(max((time.monotonic() - started) / 100, _LEAST_SECONDS), _MOST_SECONDS)

        def keep_saving() -> None:
            try:
                while not ended.wait(pause()):
                    save_new_runs()
            except Exception as error:
                errors.append(error)
                job.stopped = True

        saver = threading.Thread(target=keep_saving, daemon=True)
        saver.start()
        try:
            yield
        finally:
            ended.set()
            saver.join()
            save_new_runs()
        if errors:
            raise errors[0]

    def _save_new_runs(
        self, specs: list[ComparisonSpec], saved_by_table: list[np.ndarray], inputs: Inputs
    ) -> None:
        for number, (table, saved) in enumerate(zip(self.tables, saved_by_table, strict=True)):
            for agent in np.flatnonzero((table.done & ~saved).any(axis=1)).tolist():
                runs = np.flatnonzero(table.done[agent] & ~saved[agent])
                used = (table.files.pop((agent, run), ()) for run in runs.tolist())
                files = inputs.entries(set(specs[number].files or ()).union(*used))
                self._write_chunk(number, agent, runs, files)
                saved[agent, runs] = True

    def _write_chunk(self, number: int, agent: int, runs: np.ndarray, files: list[Entry]) -> None:
        # Not before there is a run to keep, so that a false start leaves the folder free.
        if not (self._folder / RUNS_INDEX).exists():
            with atomic_path(self._folder / RUNS_INDEX) as draft:
                draft.write_bytes(to_json(self._index.model_dump()).encode())
        (self._folder / _CHUNKS).mkdir(exist_ok=True)
        table = self.tables[number]
        document = {
            "origin": self._origin,
            "made_by": versions()["posterity"],
            "comparison": number,
            "agent": agent,
            "withheld": {r: table.withheld[r] for r in runs.tolist() if r in table.withheld},
            "files": files,
        }
        path = self._folder / _CHUNKS / f"{number}-{agent}-{runs[0]}-{secrets.token_hex(4)}.npz"
        arrays = {"runs": runs, "curves": table.curves[agent, runs]}
        write_archive(path, _CHUNK_KIND, VERSION, document, arrays)

    def _read_chunk(self, file: Path) -> None:
        try:
            _, document, arrays = read_archive(file, _CHUNK_KIND, VERSION)
        except InputError:
            raise InputError(
                f"Cannot read {file}. Delete it, to have its runs made again."
            ) from None
        if document["origin"] != self._origin:
            raise InputError(
                f"{file} comes from another experiment, or from other versions. Move it away, or "
                "choose another folder."
            )
        table, at = self.tables[document["comparison"]], (document["agent"], arrays["runs"])
        table.curves[at], table.done[at] = arrays["curves"], True
        table.withheld |= {int(run): reason for run, reason in document["withheld"].items()}
        self._files += document.get("files", [])
        self._made_by.add(document.get("made_by", self._index.versions["posterity"]))


@contextlib.contextmanager
def resumed(
    out: PathLike,
    kind: str,
    specs: list[ComparisonSpec],
    executor: Executor,
    progress: bool | None,
    force: bool,
) -> Iterator[RunStore]:
    """Take the folder for this process, with the runs that it holds of this experiment.

    Any other runs are refused or, with `force`, deleted.
    """
    index, folder = _new_index(kind, specs), writable_folder(out)
    lock = filelock.FileLock(folder / _LOCK)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        _log.warning("Waiting for another process that is using this folder.")
        lock.acquire()
    try:
        store = RunStore(folder, index)
        if (folder / RUNS_INDEX).exists():
            stored = RunStore.read(folder)
            if (mismatch := stored.mismatch(store, specs, executor, progress)) is None:
                store = stored
                _log.warning("Found {:,} of {:,} runs already finished.".format(*store.progress()))
            elif force:
                for file in [*(folder / _CHUNKS).glob(_CHUNK_NAMES), folder / RUNS_INDEX]:
                    file.unlink()
            else:
                raise stored.refusal(mismatch)
        yield store
    finally:
        lock.release()


def _repeated(
    spec: ComparisonSpec, chosen: np.ndarray, executor: Executor, progress: bool | None
) -> np.ndarray:
    """A table's curves, in which only the runs `chosen[agent, run]` are filled in."""
    table = RunTable(spec.metadata)
    table.done = ~chosen
    if chosen.any():
        with tracked_job("Checking stored runs", pending_steps([table]), progress) as job:
            executor.complete([spec], [table], job)
    return table.curves


def _differing(curves: np.ndarray, others: np.ndarray, chosen: np.ndarray) -> list[int]:
    """The agents whose chosen runs differ by more than a solver's rounding."""
    return [
        agent
        for agent, runs in enumerate(chosen)
        if not np.allclose(curves[agent, runs], others[agent, runs], 1e-9, 0, equal_nan=True)
    ]


def _new_index(kind: str, specs: list[ComparisonSpec]) -> _Index:
    used = dict(versions())
    if not any(spec.is_continuous for spec in specs):
        del used["scikit-learn"]  # only planners for continuous states use it
    experiment = _StoredExperiment(kind=kind, comparisons=list(map(_StoredComparison.of, specs)))
    return _Index(format=VERSION, versions=used, settings=experiment.model_dump(mode="json"))


def _difference(
    old: _StoredExperiment, new: _StoredExperiment, has_fingerprints: bool
) -> str | None:
    """The first thing in which two experiments differ."""
    ignored = ("sweep",) if has_fingerprints else ("sweep", "model", "agent_fingerprints")
    for before, now in zip(old.comparisons, new.comparisons, strict=False):
        for key, value in now:
            if key not in ignored and getattr(before, key) != value:
                part = "agents' code or options" if key == "agent_fingerprints" else key
                return f"the {part} of {before.environment}"
    is_same = old.kind == new.kind and len(old.comparisons) == len(new.comparisons)
    return None if is_same else "its environments"
