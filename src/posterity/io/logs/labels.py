"""A log's labels and finite states, whatever the order and spelling in which it was saved."""

import itertools
import numbers as abstract
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from posterity._core.arrays import numeric
from posterity._core.errors import InputError, whole_number
from posterity.io.columns import labels, loosely, natural_order, number_in, numbers
from posterity.io.logs.reading import Reading
from posterity.io.scans import name_key
from posterity.io.table import Table
from posterity.mdp.labels import Labels, folded

_TRUTHS = {"true": True, "false": False}
_LEVEL = r"[-+.,\d]+"
_NUMBER = r"[-+−(]?[.,]?\d[\d.,'’ ]*([eE][-+]?\d+)?[)%]?"
MAX_BINS = 10_000
ONLY_STATE = "all"  # of a log that has no column for one
_ROWS_SAMPLED = 100_000
_MANY_SUBJECTS = 10  # too many to have a label each by chance
_FEW_LABELS = 20
_MANY_COMBINATIONS = 10_000
_NAME_FOR_SUBJECTS = re.compile(
    r"(u?subj(ect)?|patient|participant|person|user|customer|client|student)(id|name|no|number)?"
    r"|(first|last|full|sur)?name|p?id|mrn|ssn|email"
)


def text_of(label: Any) -> str:
    """A label as results write it."""
    return " | ".join(map(str, label)) if isinstance(label, tuple) else str(label)


def key_of(label: Any, as_numbers: bool = True) -> Any:
    """What the spellings of a label share: 'Low ' and 'low', '0,5' and 0.5, 'a|1' and ('a', 1)."""
    parts = label if isinstance(label, tuple | list) else str(label).split("|")
    if len(parts) != 1:
        return tuple(key_of(part, as_numbers) for part in parts)
    text = loosely(parts[0])
    if not as_numbers:
        return text
    return _TRUTHS.get(text, text) if (number := number_in(text)) is None else number


def sorted_labels(table: Table, *names: str) -> tuple[list[Any], list[np.ndarray]]:
    """Like `labels`, but sorted, and as numbers or truth values if all of them are."""
    found, columns = labels(table, *names, decimals=True)
    if all(loosely(label) in _TRUTHS or loosely(label) in ("0", "1") for label in found):
        found = list(map(key_of, found))
    are_words = any(isinstance(label, str) for label in found)
    distinct = sorted(found, key=natural_order) if are_words else sorted(set(found))
    place = {label: at for at, label in enumerate(distinct)}
    return distinct, recoded(columns, [place[label] for label in found])


def recoded(columns: Sequence[np.ndarray], codes: Any) -> list[np.ndarray]:
    """Each index replaced by its code, and −1 kept for an empty cell."""
    lookup = np.append(codes, -1).astype(np.int32)
    return [lookup[column] for column in columns]


class Finder:
    """Looks labels up in any of their spellings, but keeps codes such as 0 and 00 apart."""

    def __init__(self, known: Labels) -> None:
        self.known = known
        self._spelt = {key_of(label, as_numbers=False): at for at, label in enumerate(known)}
        self._alike: dict[Any, int | None] = {}
        for at, key in enumerate(map(key_of, known)):
            self._alike[key] = None if key in self._alike else at

    def get(self, label: Any) -> int | None:
        place = self._spelt.get(key_of(label, as_numbers=False))
        return self._alike.get(key_of(label)) if place is None else place

    def find(self, label: Any) -> int:
        if (place := self.get(label)) is None:
            kind = self.known.kind
            raise InputError(f"Unknown {kind} {label!r}. The {kind}s are {self.known}.")
        return place


def as_declared(
    kind: str, declared: Any, found: list[Any], columns: list[np.ndarray]
) -> tuple[Labels, list[np.ndarray]]:
    """The labels that the user lists, if any, and the columns as indices into them."""
    if not found:
        raise InputError(f"The log's {kind} column is empty.")
    if declared is None:
        return Labels(kind, found), columns
    finder = Finder(Labels(kind, declared))
    return finder.known, recoded(columns, [finder.find(label) for label in found])


class TooManyStates(InputError):
    """A column of the state has too many values to be labels, though it may serve as a number."""


class StateColumns(NamedTuple):
    labels: Labels
    terminal: list[bool]
    columns: list[np.ndarray]  # the state and, if the log has it, the next; −1 where missing
    unseen_terminal: list[Any]
    cuts: dict[str, list[float]]  # of each column that has bins


class _Part(NamedTuple):
    labels: list[Any]
    columns: list[np.ndarray]


def read_states(table: Table, reading: Reading, horizon: int = 0) -> StateColumns:
    bins = _bins_by_column(reading)
    parts, cuts = [], {}
    for at, name in enumerate(reading.state):
        names = (name, *reading.next_state[at : at + 1])
        if name in bins:
            values = numbers(table, *names)
            cuts[name] = _cut_points(name, values[0], bins[name]).tolist()
            parts.append(binned(name, values, cuts[name]))
        else:
            remedy = (
                f"Cut it into bins, with --bins {name}=5 or cut points as --bins {name}=1,2.5 (in "
                f"Python, bins={{{name!r}: 5}}). Or state a model: --model linear or --model gp"
            )
            # Over many steps, a level such as wear may pass through each number just once.
            try:
                refuse_continuous(table, name, remedy)
                refuse_subjects(table, name, reading)
                if reading.states is None and (horizon == 1 or not table.all_match(name, _LEVEL)):
                    refuse_identifiers(table, name)
            except InputError as error:
                raise TooManyStates(str(error)) from None
            parts.append(_Part(*sorted_labels(table, *names)))
    if not parts:
        [only] = Labels("state", reading.states or [ONLY_STATE])[:1]
        parts.append(_Part([only], [np.zeros(len(table), np.int32)]))
    whole = parts[0] if len(parts) == 1 else _combined(parts, reading)
    labels, columns = as_declared("state", reading.states, *whole)

    places = (
        list(map(Finder(labels).get, reading.terminal_states)) if reading.terminal_states else []
    )
    if places and all(place is None for place in places):
        raise InputError(
            f"The terminal state {reading.terminal_states[0]!r} is not in the log, whose states "
            f"are {labels}."
        )
    terminal = np.isin(np.arange(len(labels)), [at for at in places if at is not None])
    unseen = [name for name, at in zip(reading.terminal_states, places, strict=True) if at is None]
    return StateColumns(labels, terminal.tolist(), columns, unseen, cuts)


def _bins_by_column(reading: Reading) -> dict[str, Any]:
    bins = {} if reading.bins is None else reading.bins
    if not isinstance(bins, Mapping):
        raise InputError(
            "bins must be a dict by column, such as {'age': 4} for four bins or {'age': [40, "
            "65]} for cut points."
        )
    columns = {folded(name): name for name in reading.state}
    if strays := [name for name in bins if folded(name) not in columns]:
        raise InputError(f"There are bins for {strays[0]!r}, which is not a column of the state.")
    return {columns[folded(name)]: rule for name, rule in bins.items()}


def _cut_points(name: str, column: np.ndarray, rule: Any) -> np.ndarray:
    if isinstance(rule, abstract.Number):
        count = whole_number(f"The number of bins of {name}", rule, least=2, most=MAX_BINS)
        values = column[~np.isnan(column)]
        if not len(values):
            raise InputError(f"The log's column {name!r} is empty.")
        cuts = np.unique(np.quantile(values, np.arange(1, count) / count, method="higher"))
    else:
        cuts = numeric(f"The cut points of {name}", rule)
        if cuts.ndim != 1 or not (len(cuts) and np.isfinite(cuts).all()) or any(np.diff(cuts) <= 0):
            raise InputError(f"The cut points of {name} must be finite numbers that increase.")
    return cuts


def binned(name: str, columns: list[np.ndarray], rule: Any) -> _Part:
    """A bin holds its lower end."""
    cuts = _cut_points(name, columns[0], rule)
    for digits in range(6, 18):
        if len(set(ends := [f"{cut:.{digits}g}" for cut in cuts])) == len(cuts):
            break
    between = (f"{low} to <{high}" for low, high in itertools.pairwise(ends))
    codes = [np.where(np.isnan(x), -1, cuts.searchsorted(x, "right")) for x in columns]
    return _Part([f"<{ends[0]}", *between, f">={ends[-1]}"], [c.astype(np.int32) for c in codes])


def is_quantity(table: Table, name: str) -> bool:
    """And not a category. A column that is mostly numbers is, so a stray word in it is refused."""
    is_number = f"regexp_full_match({table.column(name)}::VARCHAR, $${_NUMBER}$$)"
    return not table.is_categorical(name) and (
        table.is_numeric(name) or table.count(is_number) >= 0.9 * table.counts(name)[0]
    )


def refuse_continuous(table: Table, name: str, remedy: str) -> None:
    """Measurements seldom repeat, so each would be a label with nothing to learn from."""
    value = f"try_cast(replace({table.column(name)}::VARCHAR, ',', '.') AS DOUBLE)"
    rows, distinct = table.counts(name)
    if table.is_categorical(name) or distinct <= max(_FEW_LABELS, rows / 30):
        return
    if table.count(f"{value} IS NOT NULL") < rows / 2:
        return
    if distinct > max(500, rows / 2) or table.any(f"{value} != round({value})"):
        raise InputError(
            f"{name} looks continuous, or like identifiers: it has {distinct:,} values in "
            f"{rows:,} rows, too many to learn from. {remedy}."
        )


def refuse_identifiers(table: Table, name: str, most: float = np.inf) -> None:
    """Labels that hardly repeat may be people's names, which a report would list."""
    rows, distinct = table.counts(name)
    if distinct > min(max(_FEW_LABELS, 0.75 * rows), max(500, rows / 2), max(most, rows / 30)):
        raise InputError(
            f"{name} looks like identifiers: it has {distinct:,} values in {rows:,} rows, too many "
            "to learn from. If it says whose row it is, name it as the subject. Otherwise group "
            "its values."
        )


def refuse_subjects(table: Table, name: str, reading: Reading) -> None:
    """Refuse, as a state or an action, a column that says whose row it is."""
    if reading.subject:
        is_subject = _renames_subjects(table, name, reading.subject)
    else:
        is_listed = (reading.states if name in reading.state else reading.actions) is not None
        is_subject = not is_listed and _seems_subjects(table, name, reading.time)
    if is_subject:
        remedy = "" if reading.subject else " If it does not, list its values as states or actions."
        raise InputError(
            f"{name} identifies the subjects, so it cannot be a state or an action: nothing "
            f"learned would apply to anyone else, and the report would list them.{remedy}"
        )


def is_name_for_subjects(name: str) -> bool:
    """Such as patient_id or USUBJID."""
    return bool(_NAME_FOR_SUBJECTS.fullmatch(name_key(name)))


def _renames_subjects(table: Table, name: str, subject: Sequence[str]) -> bool:
    """Whether each subject has a label of their own. A few may share one, as namesakes do."""
    if [folded(name)] == list(map(folded, subject)):
        return True
    labels, subjects, pairs, _ = _distinct_pairs(table, name, subject)
    least = 0.8 * subjects if labels > _FEW_LABELS else subjects
    return subjects == pairs >= _MANY_SUBJECTS and labels >= least


def _seems_subjects(table: Table, name: str, time: str | None) -> bool:
    """By its name, or because many labels share the same times and each has one row at a time."""
    if is_name_for_subjects(name):
        return table.counts(name)[1] >= _MANY_SUBJECTS
    if time is None or table.all_match(name, r"[-+.,\d]+"):
        return False
    labels, times, pairs, rows = _distinct_pairs(table, name, [time])
    return labels > _FEW_LABELS and pairs == rows >= _MANY_SUBJECTS * times


def _distinct_pairs(table: Table, name: str, others: Sequence[str]) -> tuple[int, ...]:
    """In a sample of rows: how many labels, values of the `others`, pairs of those, and rows."""
    other = f"row({', '.join(map(table.column, others))})"
    return table.database.rows(
        f"""SELECT count(DISTINCT label), count(DISTINCT other), count(DISTINCT (label, other)),
            count(*)
        FROM (SELECT {table.column(name)} AS label, {other} AS other FROM cells
            WHERE label IS NOT NULL LIMIT {_ROWS_SAMPLED})"""
    )[0]


def _combined(parts: list[_Part], reading: Reading) -> _Part:
    """The combinations that occur, as tuples. A terminal value in one column is a state itself."""
    codes = np.array([np.concatenate(part.columns) for part in parts])
    ending = np.full(codes.shape[1], -1)
    endings: list[Any] = []
    for name in reading.terminal_states:
        if (place := _terminal_value(name, parts, reading)) is not None:
            ending[(codes[place[0]] == place[1]) & (ending < 0)] = len(endings)
            endings.append(name)
    complete = (codes >= 0).all(axis=0) & (ending < 0)
    codes = codes[:, complete]
    combination = np.zeros(codes.shape[1], np.int64)
    most = max(_MANY_COMBINATIONS, 0.75 * len(parts[0].columns[0]))
    for part, column in zip(parts, codes, strict=True):
        _, first, combination = np.unique(
            combination * len(part.labels) + column, return_index=True, return_inverse=True
        )
        if len(first) > most and reading.states is None and not reading.bins:
            raise TooManyStates(
                f"The state's columns have over {most:,.0f} combinations of values, too many to "
                "count. Use fewer columns, or the estimator for covariates."
            )
    found = [
        tuple(part.labels[code] for part, code in zip(parts, example, strict=True))
        for example in codes[:, first].T
    ]
    [whole] = recoded([ending], len(found) + np.arange(len(endings)))
    whole[complete] = combination
    return _Part(found + endings, np.split(whole, len(parts[0].columns)))


def _terminal_value(name: Any, parts: list[_Part], reading: Reading) -> tuple[int, int] | None:
    """The column and the code that `value` or `column=value` names."""
    places = [
        (at, code)
        for at, (column, part) in enumerate(zip(reading.state, parts, strict=True))
        for code, label in enumerate(part.labels)
        if key_of(name) in (key_of(label), key_of(f"{column}={label}"))
    ]
    if len(places) > 1:
        raise InputError(
            f"The terminal state {name!r} is in more than one column. Write it as "
            f"'{reading.state[places[0][0]]}={name}'."
        )
    return places[0] if places else None
