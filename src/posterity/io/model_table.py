"""A model from a table with a row for each outcome."""

from typing import Any, NamedTuple

import numpy as np

from posterity._core.errors import InputError
from posterity.io.columns import flags, labels, numbers
from posterity.io.loading import open_table
from posterity.io.table import Table
from posterity.mdp.finite import MDP, Outcomes, mdp_from_outcomes
from posterity.mdp.labels import folded

COLUMNS = ("state", "action", "next_state", "probability", "reward")


class _Reading(NamedTuple):
    outcomes: Outcomes
    states: list[Any]
    actions: list[Any]


def read_model_table(source: Any) -> MDP:
    with open_table(source, COLUMNS, ["terminated"]) as table:
        table.require(*COLUMNS)
        ends = flags(table, "terminated") if "terminated" in table else np.zeros(len(table), bool)
        columns = [*numbers(table, "probability", "reward"), ends]
        exact = _reading(table, columns, any_case=False)
        if not (_has_twins(exact.states) or _has_twins(exact.actions)):
            return mdp_from_outcomes(*exact)
        return _either_reading(table.name, exact, _reading(table, columns, any_case=True))


def _reading(table: Table, columns: list[np.ndarray], any_case: bool) -> _Reading:
    states, (state, next_state) = labels(table, "state", "next_state", any_case=any_case)
    actions, (action,) = labels(table, "action", any_case=any_case)
    return _Reading(Outcomes(state, action, next_state, *columns), states, actions)


def _has_twins(names: list[Any]) -> bool:
    return len(set(map(folded, names))) < len(names)


def _either_reading(source: str, exact: _Reading, merged: _Reading) -> MDP:
    """'Low' and 'low' are one state, but 'Aa' and 'aa' are two: see which makes a valid model."""
    try:
        apart = mdp_from_outcomes(*exact)
    except InputError:
        return mdp_from_outcomes(*merged)
    try:
        together = mdp_from_outcomes(*merged)
    except InputError:
        return apart
    first: dict[str, Any] = {}
    for state, ends in zip(apart.states, apart.terminal, strict=True):
        if not ends and (other := first.setdefault(folded(state), state)) != state:
            raise InputError(
                f"{source} has the states {other!r} and {state!r}, which could be one state or "
                "two. Spell them alike, or make them differ by more than letter case and spacing."
            )
    return together
