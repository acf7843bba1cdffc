"""From designs to results: the one path of `compare` and of experiments."""

import contextlib
from typing import Any

from posterity._core.errors import InputError
from posterity._core.work import tracked_job
from posterity.experiments.comparison import MEASURES, TABLES, Comparison
from posterity.experiments.comparisons import Comparisons, figure_names
from posterity.experiments.running import store
from posterity.experiments.running.design import Design, Tally
from posterity.experiments.running.executors import chosen_executor
from posterity.io.files import PathLike
from posterity.io.results import claim_folder

ONE, GRID = "comparison", "experiment"


def conduct(
    kind: str,
    designs: list[Design],
    out: PathLike | None,
    jobs: int | None,
    client: Any,
    progress: bool | None,
) -> Any:
    """A `Comparison` if `kind` is ONE, and otherwise `Comparisons`."""
    with contextlib.ExitStack() as stack:
        executor = stack.enter_context(chosen_executor(jobs, client))
        executor.check_memory(designs)
        tallies, settings, kept = [Tally(design.heading) for design in designs], None, None
        if out is not None:
            settings = store.specification(kind, designs)
            store.check_experiment(out, settings)
            figures = MEASURES if kind == ONE else figure_names(len(designs))
            folder = claim_folder(out, settings, TABLES, figures)  # before the work, not after it
            kept = stack.enter_context(store.resumed(folder, settings, tallies))
        steps = sum(int((~tally.done).sum()) * tally.heading.steps for tally in tallies)
        with (
            tracked_job("Running", steps, progress) as job,
            kept.saving(job) if kept else contextlib.nullcontext(),
        ):
            executor.complete(designs, tallies, job)
        result = _result(kind, tallies, settings)
        if out is not None:
            result.save(out)
        return result


def load_results(folder: PathLike) -> Comparison | Comparisons:
    """What `compare` or `run_experiment` stored under `out`. It needs neither model nor agents."""
    settings, tallies = store.load_tallies(folder)
    done, total = store.progress_of(tallies)
    if done < total:
        raise InputError(
            f"{folder} holds {done:,} of {total:,} runs. Repeat its command to finish."
        )
    return _result(settings["kind"], tallies, settings)


def _result(kind: str, tallies: list[Tally], settings: Any) -> Comparison | Comparisons:
    results = [tally.comparison(settings) for tally in tallies]
    return results[0] if kind == ONE else Comparisons(results)
