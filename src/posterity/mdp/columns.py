"""States that are rows of named columns, each a number or a category."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias, Union

import numpy as np

from posterity._core.arrays import mask, numeric
from posterity._core.errors import InputError, whole_number
from posterity._core.types import Columns, LabelSet
from posterity.mdp.labels import Labels
from posterity.mdp.observations import has_box, named_entries
from posterity.mdp.spaces import StateSpace
from posterity.mdp.trajectories import CohortStep, Trajectories

if TYPE_CHECKING:
    import gymnasium

ACTION = "action"
LARGEST = 1e15  # of a state's entries, whose squares must fit in single precision
MAX_COLUMNS = 200
MAX_ACTIONS = 200


Bounds: TypeAlias = float | Sequence[float | None] | np.ndarray | None


@dataclass(frozen=True, init=False)
class Variables:
    """The real numbers and categories that make up a state.

    A state is a vector with the entries that `columns` names: the variables now, then as they were
    1 to `lags` steps ago, then the last `lags` actions. A past action is entered as its label
    where the labels are numbers, and otherwise as its index.

    Args:
        names: a list of names, or a count.
        low, high: bounds, one for all variables or one for each. None stands for no bound.
        inputs: the variables that come from outside, afresh at each step, whatever is done.
        categories: the labels of each variable that is a category. A dict, a data frame or a tuple
            gives its label, and an array of numbers holds the label's index.

    Example:
        >>> import posterity as po
        >>> po.Variables(["glucose", "diet"], lags=1).columns
        ('glucose', 'diet', 'glucose[-1]', 'diet[-1]', 'action[-1]')
    """

    names: tuple[str, ...]
    low: tuple[float, ...]
    high: tuple[float, ...]
    lags: int
    inputs: tuple[str, ...]
    categories: Mapping[str, tuple[Any, ...]] = field(hash=False)

    def __init__(
        self,
        names: int | Columns,
        low: Bounds = None,
        high: Bounds = None,
        lags: int = 0,
        inputs: Columns = (),
        categories: Mapping[str, LabelSet] | None = None,
    ) -> None:
        names = [names] if isinstance(names, str) else names
        if not isinstance(names, Iterable):
            count = whole_number("The number of variables", names, most=MAX_COLUMNS)
            names = [f"x{index}" for index in range(count)]
        names = tuple(Labels("variable", names))
        if ACTION in names or not all(isinstance(name, str) for name in names):
            raise InputError(f"Name each variable by text other than {ACTION!r}, not {names}.")
        lags = whole_number("lags", lags, least=0)
        whole_number("The length of a state", len(names) * (lags + 1) + lags, most=MAX_COLUMNS)
        low, high = _bound("low", low, names, -1), _bound("high", high, names, 1)
        if not (np.array(low) <= high).all():
            raise InputError("Each variable's low must be a number no greater than its high.")
        given = [inputs] if isinstance(inputs, str) else inputs
        inputs = tuple(names[at] for at in sorted(set(map(Labels("variable", names).find, given))))
        if inputs == names:
            raise InputError(
                "Every variable is listed as an input, so no dynamics are left to learn. Take "
                "at least one out of inputs."
            )
        checked = {"names": names, "low": low, "high": high, "lags": lags, "inputs": inputs}
        for name, value in (checked | {"categories": _categories(categories, names)}).items():
            object.__setattr__(self, name, value)

    @cached_property
    def columns(self) -> tuple[str, ...]:
        """Such as glucose, diet, glucose[-1], diet[-1], action[-1]."""
        lags = range(1, self.lags + 1)
        earlier = [f"{name}[-{lag}]" for lag in lags for name in self.names]
        return (*self.names, *earlier, *(f"{ACTION}[-{lag}]" for lag in lags))


def _bound(name: str, given: Any, names: tuple[str, ...], side: int) -> tuple[float, ...]:
    listed = list(given) if np.ndim(given) else [given] * len(names)
    bounds = numeric(name, [side * LARGEST if bound is None else bound for bound in listed])
    if bounds.shape != (len(names),):
        raise InputError(f"{name} must be one number, or one for each of {', '.join(names)}.")
    return tuple(bounds.clip(-LARGEST, LARGEST).tolist())


def _categories(given: Any, names: tuple[str, ...]) -> dict[str, tuple[Any, ...]]:
    if not isinstance(given, Mapping | None):
        raise InputError(
            f'categories is a dict such as {{"place": ["home", "work"]}}, not {given!r}.'
        )
    known, listed = Labels("variable", names), (given or {}).items()
    return {names[known.find(name)]: tuple(Labels(name, labels)) for name, labels in listed}


def is_continuous(states: Any) -> bool:
    """Whether `states` is `Variables`, or a Gymnasium space that is or holds a Box."""
    return isinstance(states, Variables) or has_box(states)


def _variables_of(states: Any) -> Variables:
    if isinstance(states, Variables):
        return states
    if has_box(states):
        entries = named_entries(states)
        levels = {name: entry for name, entry in entries.items() if isinstance(entry, range)}
        bounds = [(None, None) if name in levels else entry for name, entry in entries.items()]
        low, high = zip(*bounds, strict=True)
        return Variables(list(entries), low, high, categories=levels)
    if is_context(states):
        levels = {name: kind for name, kind in states.items() if not isinstance(kind, str)}
        return Variables(list(states), categories=levels)
    raise InputError(f"Continuous states are Variables(...) or a Box, not {states!r}.")


def is_context(states: Any) -> bool:
    """Whether `states` gives each column's kind, as in `{"steps": "number", "place": [...]}`."""
    return isinstance(states, Mapping) and all(
        kind == "number" if isinstance(kind, str) else np.iterable(kind) for kind in states.values()
    )


StateSet: TypeAlias = Union[
    LabelSet, Variables, "gymnasium.Space[Any]", Mapping[str, str | Sequence[Any]]
]
"""Finite states as a `LabelSet`; continuous ones as `Variables` or a Box; or a study's context."""


@dataclass(frozen=True, eq=False)
class ColumnSpace(StateSpace):
    """Encoded states are `[subject, column]` floats, and actions are indices.

    A column that has `categories` holds the index of its label. Where the space `allows_missing`,
    a missing value is NaN.
    """

    variables: Variables
    actions: Labels
    categories: Mapping[str, Labels] = field(default_factory=dict)
    allows_missing: bool = False

    @staticmethod
    def of(
        states: Any,
        actions: Any,
        categories: Mapping[str, Any] | None = None,
        allows_missing: bool = False,
    ) -> "ColumnSpace":
        states = _variables_of(states)
        if is_continuous(actions):
            raise InputError(
                "Give a continuous action as a grid: actions=[-2, 0, 2], or --actions -2,0,2."
            )
        actions = Labels("action", actions)
        whole_number("The number of actions", len(actions), most=MAX_ACTIONS)
        given = {**states.categories, **(categories or {})}
        levels = {name: Labels(name, labels) for name, labels in given.items()}
        return ColumnSpace(states, actions, levels, allows_missing)

    @cached_property
    def labels(self) -> np.ndarray:
        """The actions, as users' functions receive them."""
        if len({(isinstance(label, str), np.shape(label)) for label in self.actions}) > 1:
            return np.fromiter(self.actions, object)
        return np.array(list(self.actions))

    @cached_property
    def has_doses(self) -> bool:
        """Whether the actions' labels are numbers."""
        return all(isinstance(label, numbers.Real) for label in self.actions)

    @cached_property
    def codes(self) -> np.ndarray:
        """The number that stands for each action in a state or a feature."""
        return (self.labels if self.has_doses else np.arange(len(self.actions))).astype(float)

    @cached_property
    def regressors(self) -> np.ndarray:
        """A row for each action to regress on: its numbers, or else an indicator of it."""
        if self.labels.dtype.kind in "iuf":
            return self.labels.reshape(len(self.actions), -1).astype(float)
        return np.eye(len(self.actions))

    @cached_property
    def bounds(self) -> np.ndarray:
        bounds = np.array([self.variables.low, self.variables.high])
        for at, labels in self.levels.items():
            bounds[:, at : at + 1] = [0], [len(labels) - 1]
        return bounds

    @cached_property
    def levels(self) -> dict[int, Labels]:
        """The labels of each column that is a category, lags included."""
        names = self.variables.names * (self.variables.lags + 1)
        return {
            at: self.categories[name] for at, name in enumerate(names) if name in self.categories
        }

    def with_indicators(self, states: np.ndarray) -> np.ndarray:
        """With an indicator of each label in place of its index, which has no order or size."""
        if not self.levels:
            return states
        sources, indices = self._indicated
        points = states.T.take(sources, axis=0)  # by column, which is quicker
        points[-len(indices) :] = points[-len(indices) :] == indices
        return points.T

    @cached_property
    def _indicated(self) -> tuple[np.ndarray, np.ndarray]:
        """The column behind each of `with_indicators`, and the label that each indicator is of."""
        plain = np.delete(np.arange(len(self.variables.columns)), list(self.levels))
        marks = np.array([(at, k) for at, own in self.levels.items() for k in range(len(own))])
        return np.append(plain, marks[:, 0]), marks[:, 1:]

    @cached_property
    def is_input(self) -> np.ndarray:
        return np.isin(self.variables.names, self.variables.inputs)

    @cached_property
    def outputs(self) -> np.ndarray:
        """The columns of the numbers that follow the dynamics."""
        return np.setdiff1d(np.flatnonzero(~self.is_input), list(self.levels))

    @cached_property
    def categorical_outputs(self) -> list[int]:
        return [at for at in np.flatnonzero(~self.is_input).tolist() if at in self.levels]

    @cached_property
    def inputs(self) -> np.ndarray:
        return np.flatnonzero(self.is_input)

    def advance(self, states: np.ndarray, actions: np.ndarray, values: np.ndarray) -> np.ndarray:
        """The next states, given the variables' next `values`."""
        if not self.variables.lags:
            return values
        kept = len(self.variables.names) * self.variables.lags
        past_actions = states[:, -self.variables.lags : -1]
        parts = values, states[:, :kept], self.codes[actions][:, None], past_actions
        return np.concatenate(parts, axis=1)

    def checked_states(self, name: str, given: Any) -> np.ndarray:
        """From one state, a row for each subject, or a mapping or data frame by column."""
        columns, given = self.variables.columns, self._by_column(given)
        if hasattr(given, "keys"):
            if missing := [column for column in columns if column not in given]:
                raise InputError(f"{name} lacks {missing[0]!r}. It needs {', '.join(columns)}.")
            listed = [self._numbers(at, given[column]) for at, column in enumerate(columns)]
            states = numeric(name, listed).T
        else:
            states = numeric(name, given)
        if states.ndim not in (1, 2) or states.shape[-1] != len(columns) or not states.size:
            raise InputError(
                f"{name} must hold {len(columns)} numbers ({', '.join(columns)}), or a row of them "
                f"for each subject. Its shape is {states.shape}."
            )
        if not ((np.abs(states) <= LARGEST) | (self.allows_missing and np.isnan(states))).all():
            raise InputError(f"{name} must hold finite numbers, of size at most {LARGEST:g}.")
        self.check_indices(name, states)
        return states

    def check_indices(self, name: str, values: np.ndarray) -> None:
        """Refuse a number that stands for no label of its category."""
        for at, labels in self.levels.items():
            own = values[..., at : at + 1]
            if ((own < 0) | (own >= len(labels)) | (own > np.floor(own))).any():
                raise InputError(
                    f"In {name}, {self.variables.columns[at]} must be the index of one of "
                    f"{labels}: a whole number from 0 to {len(labels) - 1}."
                )

    def arguments(self) -> dict[str, Any]:
        plain = {"states": self.variables, "actions": self.actions}
        if not (self.categories or self.allows_missing):
            return plain
        return plain | {"categories": dict(self.categories), "allows_missing": self.allows_missing}

    def encode(self, name: str, states: Any) -> np.ndarray:
        return np.atleast_2d(self.checked_states(name, states))

    def encode_choice(self, state: Any) -> np.ndarray:
        return self.encode("state", state)

    def decode_action(self, action: np.ndarray, state: Any) -> Any:
        return self.actions[action[0]] if self.is_one_state(state) else self.labels[action]

    def encode_step(
        self, state: Any, action: Any, reward: Any, next_state: Any, terminated: Any, truncated: Any
    ) -> CohortStep:
        rows = self.trajectories(state, action, reward, next_state, terminated)
        is_cut = mask("truncated", truncated, (rows.size,) if np.ndim(truncated) else ())
        ends, is_over = bool(rows.terminated.all()), bool((rows.terminated | is_cut).all())
        return CohortStep(rows, rows.rewards.mean(), ends, is_over)

    def no_steps(self) -> Trajectories:
        states = np.empty((0, len(self.variables.columns)))
        actions, ends = np.empty(0, np.int64), np.empty(0, bool)
        return Trajectories(self, states, actions, np.empty(0), states, ends)

    def is_one_state(self, given: Any) -> bool:
        """Whether a user gave one state, rather than a row for each subject."""
        if hasattr(given := self._by_column(given), "keys"):
            return np.ndim(given[self.variables.columns[0]]) == 0
        return np.ndim(given) == 1

    def _one_row(self, entry: Any) -> Any:
        return entry if hasattr(entry := self._by_column(entry), "keys") else [entry]

    def _by_column(self, given: Any) -> Any:
        """As a mapping, if it is a Gymnasium observation in parts, or has labels that are text."""
        columns = self.variables.columns
        if isinstance(given, Mapping) and not all(column in given for column in columns):
            entries = named_entries(given)
            return entries if all(column in entries for column in columns) else given
        if isinstance(given, tuple) and len(entries := named_entries(given)) == len(columns):
            return dict(zip(columns, entries.values(), strict=True))
        if self.levels and isinstance(given, list):
            table = np.array(given, object)
            if table.shape[-1] == len(columns) and any(isinstance(x, str) for x in table.flat):
                return dict(zip(columns, table.T.tolist(), strict=True))
        return given

    def _numbers(self, column: int, values: Any) -> Any:
        """Categories as their indices. None and NaN stay missing."""
        if column not in self.levels:
            return values
        if np.ndim(values):
            return [self._numbers(column, value) for value in values]
        return np.nan if values is None or values != values else self.levels[column].find(values)

    def __str__(self) -> str:
        return f"{', '.join(self.variables.names)}; {len(self.actions)} actions"
