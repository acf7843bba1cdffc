"""The types of what users pass in."""

import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, Union

import numpy as np
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    import gymnasium
    import pandas as pd
    import polars as pl
    from scipy import sparse

Label: TypeAlias = Hashable
"""The name of a state, an action or a player: text, a number, or a tuple of those."""

LabelSet: TypeAlias = Union[int, Sequence[Any], np.ndarray, "gymnasium.Space[Any]"]
"""A count, which stands for 0, 1, 2, …; a list of labels; or a discrete Gymnasium space."""

State: TypeAlias = Union[Label, ArrayLike, Mapping[str, Any], "pd.DataFrame"]
"""A label or, with continuous states, numbers in order or by name. Where it is said, many."""

Action: TypeAlias = Label | ArrayLike
"""A label; in a game, one for each player. Where it is said, many."""

Matrix: TypeAlias = Union[ArrayLike, "sparse.sparray", "sparse.spmatrix"]
"""A dense array, or a SciPy sparse matrix."""

Range: TypeAlias = Sequence[float] | np.ndarray
"""The lowest value and the highest."""

Start: TypeAlias = Label | Mapping[Any, float] | ArrayLike
"""A state, or probabilities of states by label or in order."""

PolicyLike: TypeAlias = ArrayLike | Mapping[Any, Any] | Callable[..., Any]
"""Action indices or probabilities, a dict by state, or where it is said a function of the state."""

Seed: TypeAlias = int | np.random.Generator | np.random.SeedSequence | None
"""A seed or a NumPy Generator. None takes fresh entropy."""

TableLike: TypeAlias = Union[str, os.PathLike[str], "pd.DataFrame", "pl.DataFrame"]
"""A file, or a pandas or Polars frame."""

Columns: TypeAlias = str | Sequence[str]
"""The name of a column, or of several."""
