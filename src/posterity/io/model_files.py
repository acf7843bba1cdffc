"""`read_model` and `write_model`."""

import copy
import os
from pathlib import Path
from typing import Any

import numpy as np

from posterity._core.errors import InputError
from posterity.io.files import PathLike
from posterity.io.model_archive import read_model_archive, write_model_archive
from posterity.mdp.finite import MDP, checked_model
from posterity.mdp.labels import Labels, folded
from posterity.mdp.spaces import AddedEnd
from posterity.mdp.validation import start_distribution


def read_model(source: Any, start: Any = None) -> MDP:
    """Read a model from an `.npz`, or from a table with a row for each outcome.

    Args:
        source: the path of an `.npz`, CSV, TSV or Parquet file, or a pandas or Polars frame. A
            table has the columns state, action, next_state, probability and reward, and optionally
            terminated. Rows that repeat a next state add up.
        start: a state or a distribution. By default, that of the `.npz`, or the first state.
    """
    if is_npz(source):
        mdp = read_model_archive(source)
    else:
        from posterity.io.model_table import read_model_table

        mdp = read_model_table(source)
    return mdp if start is None else starting_from(mdp, start)


def write_model(mdp: MDP, path: PathLike) -> None:
    """Save the whole of a model as an `.npz`, for `read_model`."""
    checked_model(mdp)
    if not is_npz(path):
        raise InputError(f"A model is saved as an .npz file, so {path} needs that ending.")
    write_model_archive(mdp, path)


def starting_from(mdp: MDP, start: Any) -> MDP:
    """The same model from another start. A state may be written as text, as a command gives it."""
    moved = copy.copy(mdp)
    moved.start = start_distribution(start_among(start, mdp.states), mdp.space)
    return moved


def start_among(start: Any, states: Labels) -> Any:
    """A start as the user wrote it, in terms of the states of a model read from a file."""
    if isinstance(start, str) and states.get(start) is None:
        alike = [state for state in states if folded(state) == folded(start)]
        return alike[0] if len(alike) == 1 else start
    if isinstance(states[-1], AddedEnd) and np.shape(start) == (len(states) - 1,):
        return np.append(start, 0)
    return start


def is_npz(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == ".npz"
