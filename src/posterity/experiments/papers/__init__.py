"""The papers' tables and figures, one module each, with the published numbers beside ours."""

import importlib

from posterity._core.errors import one_of
from posterity.experiments.papers.reproduction import Reproduction, Settings

_MODULES = {
    "psrl": "poster",
    "toy": "toy",
    "riverswim": "river",
    "glucose": "glucose",
    "games": "games",
}


def reproduce(
    name: str,
    runs: int | None = None,
    *,
    seed: int = 0,
    jobs: int | None = None,
    progress: bool | None = None,
) -> Reproduction:
    """Rerun a published experiment."""
    paper = importlib.import_module(f"{__name__}.{one_of('experiment', name, _MODULES)}")
    return paper.reproduce(Settings(paper.RUNS if runs is None else runs, seed, jobs, progress))
