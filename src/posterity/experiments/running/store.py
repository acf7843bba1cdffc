"""Finished runs in a folder, so that an experiment can be resumed and reported again.

A chunk of runs is written once, whole, under a name of its own, and says which experiment and
versions made it. So nothing is mixed up even on a file system that ignores locks.
"""

import contextlib
import json
import logging
import secrets
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from posterity._core.errors import InputError
from posterity._core.work import Job
from posterity.experiments.running.design import Design, Heading, Tally
from posterity.experiments.running.provenance import changed_versions, fingerprint, versions
from posterity.io.archive import read_archive, write_archive
from posterity.io.files import PathLike, atomic_file, user_path
from posterity.io.results import SPECIFICATION
from posterity.io.writing import to_json
from posterity.mdp.objectives import objective_from_json, objective_to_json

VERSION = 1
_CHUNKS, _LOCK, _KIND = "finished-runs", ".posterity.lock", "chunk of runs"
_LEAST_SECONDS, _MOST_SECONDS = 1.0, 60.0  # between chunks


def specification(kind: str, designs: list[Design]) -> dict[str, Any]:
    """Everything that decides the results, as JSON holds it."""
    return json.loads(to_json({"kind": kind, "comparisons": list(map(_described, designs))}))


def _described(design: Design) -> dict[str, Any]:
    heading, setting = design.heading, design.setting
    own_range = getattr(setting.env, "reward_range", None)  # one of a batch keeps the batch's
    made = None
    if callable(setting.env):  # it may read a file, so its code does not tell all
        made = setting.problem(0).mdp
        setting.release()
    return {
        "environment": heading.environment,
        "objective": objective_to_json(heading.objective),
        "agents": heading.agents,
        "steps": heading.steps,
        "runs": heading.runs,
        "seed": heading.seed,
        "reward_range": setting.reward_range,
        "actions": setting.actions,
        "checkpoints": " ".join(map(str, heading.checkpoints)),
        "model": fingerprint((setting.env, own_range, made)),
        "agents' code or options": list(map(fingerprint, design.specs)),
    }


def _heading(described: dict[str, Any]) -> Heading:
    return Heading(
        described["environment"],
        objective_from_json(described["objective"]),
        described["agents"],
        described["seed"],
        described["runs"],
        np.array(described["checkpoints"].split(), np.int64),
    )


def check_experiment(folder: PathLike, settings: dict[str, Any]) -> None:
    """Refuse a folder that holds the runs of another experiment, and say how it differs."""
    path = user_path(folder)
    stored = _stored(path)
    if stored is None or stored["settings"] == settings:
        return
    old, new = stored["settings"]["comparisons"], settings["comparisons"]
    difference = "its environments"
    for before, now in zip(old, new, strict=False):
        if keys := [key for key in now if before.get(key) != now[key]]:
            difference = f"the {keys[0]} of {before['environment']}"
            break
    changes = changed_versions(stored["versions"])
    raise InputError(
        f"{path} holds the runs of an experiment that differs in {difference}. Choose another "
        "folder, or empty this one." + (f" The versions differ too: {changes}." if changes else "")
    )


def load_tallies(folder: PathLike) -> tuple[dict[str, Any], list[Tally]]:
    """The stored specification, and its runs so far."""
    path = user_path(folder)
    if (stored := _stored(path)) is None:
        raise InputError(f"{path} holds no stored runs. Name the --out folder of compare or run.")
    with _readable(path / SPECIFICATION):
        tallies = [Tally(_heading(part)) for part in stored["settings"]["comparisons"]]
    _read_chunks(path, stored, tallies)
    return stored["settings"], tallies


@contextlib.contextmanager
def resumed(folder: Path, settings: dict[str, Any], tallies: list[Tally]) -> Iterator["RunStore"]:
    """Take the folder for this process, and put the runs that it holds into the tallies."""
    log, lock = logging.getLogger("posterity"), filelock.FileLock(folder / _LOCK)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        log.warning("Waiting for another process that is using this folder.")
        lock.acquire()
    try:
        check_experiment(folder, settings)
        fresh: dict[str, Any] = {"format": VERSION, "versions": versions(), "settings": settings}
        stored = _stored(folder) or fresh
        _read_chunks(folder, stored, tallies)
        done, total = progress_of(tallies)
        if done < total and (changes := changed_versions(stored["versions"])):
            raise InputError(
                f"The runs in {folder} were made with other versions, and new ones could differ: "
                f"{changes}. Go back to those versions, or choose another folder."
            )
        if done:
            log.warning(f"Found {done:,} of {total:,} runs already finished.")
        yield RunStore(folder, stored, tallies)
    finally:
        lock.release()


def progress_of(tallies: list[Tally]) -> tuple[int, int]:
    return sum(int(tally.done.sum()) for tally in tallies), sum(t.done.size for t in tallies)


class RunStore:
    def __init__(self, folder: Path, stored: dict[str, Any], tallies: list[Tally]) -> None:
        self._folder, self._stored, self._tallies = folder, stored, tallies
        self._saved = [tally.done.copy() for tally in tallies]
        self._origin = _origin(stored)

    @contextlib.contextmanager
    def saving(self, job: Job) -> Iterator[None]:
        """Save from a thread, which costs the runs nothing, and once more however the job ends."""
        ended, started = threading.Event(), time.monotonic()
        errors: list[Exception] = []

        def pause() -> float:
            """A hundredth of the time so far, so that a long job does not make many files."""
            return min(max((time.monotonic() - started) / 100, _LEAST_SECONDS), _MOST_SECONDS)

        def keep_saving() -> None:
            try:
                while not ended.wait(pause()):
                    self._save()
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
            self._save()
        if errors:
            raise errors[0]

    def _save(self) -> None:
        for number, (tally, saved) in enumerate(zip(self._tallies, self._saved, strict=True)):
            for agent in np.flatnonzero((tally.done & ~saved).any(axis=1)).tolist():
                runs = np.flatnonzero(tally.done[agent] & ~saved[agent])
                self._write_chunk(number, agent, runs)
                saved[agent, runs] = True

    def _write_chunk(self, number: int, agent: int, runs: np.ndarray) -> None:
        # Not before there is a run to keep, so that a false start leaves the folder free.
        if not (self._folder / SPECIFICATION).exists():
            with atomic_file(self._folder / SPECIFICATION) as file:
                file.write(to_json(self._stored).encode())
        (self._folder / _CHUNKS).mkdir(exist_ok=True)
        tally = self._tallies[number]
        withheld = {run: tally.withheld[run] for run in runs.tolist() if run in tally.withheld}
        document = {"comparison": number, "agent": agent, "withheld": withheld}
        write_archive(
            self._folder / _CHUNKS / f"{number}-{agent}-{runs[0]}-{secrets.token_hex(4)}.npz",
            _KIND,
            VERSION,
            document | {"origin": self._origin},
            {"runs": runs, "curves": tally.curves[agent, runs]},
        )


def _stored(folder: Path) -> dict[str, Any] | None:
    if not (folder / SPECIFICATION).exists():
        return None
    with _readable(folder / SPECIFICATION):
        stored = json.loads((folder / SPECIFICATION).read_bytes())
        is_newer = stored["format"] > VERSION
        if not is_newer:
            _origin(stored)
    if is_newer:
        raise InputError(f"{folder} was written by a newer posterity. Upgrade it.")
    return stored


@contextlib.contextmanager
def _readable(file: Path) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{file} is damaged, or is not ours. Choose another folder.") from None


def _origin(stored: dict[str, Any]) -> dict[str, Any]:
    return {"versions": stored["versions"], "settings": fingerprint(json.dumps(stored["settings"]))}


def _read_chunks(folder: Path, stored: dict[str, Any], tallies: list[Tally]) -> None:
    origin = _origin(stored)
    for file in (folder / _CHUNKS).glob("[0-9]*.npz"):
        try:
            _, document, arrays = read_archive(file, _KIND, VERSION)
        except InputError:
            raise InputError(
                f"Cannot read {file}. Delete it, to have its runs made again."
            ) from None
        if document["origin"] != origin:
            raise InputError(
                f"{file} comes from another experiment, or from other versions. Move it away, or "
                "choose another folder."
            )
        tally, at = tallies[document["comparison"]], (document["agent"], arrays["runs"])
        tally.curves[at], tally.done[at] = arrays["curves"], True
        tally.withheld |= {int(run): reason for run, reason in document["withheld"].items()}
