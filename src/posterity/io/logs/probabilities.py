"""A log's probabilities of its actions, checked against the actions that were taken."""

import numpy as np

from posterity._core.errors import InputError
from posterity.io.logs.labels import Finder, text_of
from posterity.io.logs.reading import Reading
from posterity.io.table import Table
from posterity.mdp.labels import Labels

_BEYOND_CHANCE = 5  # standard errors
_ROUNDING = 0.05  # the most by which a written probability, such as 0.12 for 1/8, is out


def read_probabilities(
    table: Table, reading: Reading, actions: Labels, chosen: np.ndarray, logged: np.ndarray
) -> np.ndarray:
    """The probability of each row's own action, or NaN, from the numbers that were `logged`."""
    is_impossible = (logged < 0) | (logged > 1)
    if reading.probability_of is not None:
        if len(actions) > 2:
            raise InputError(
                f"With {len(actions)} actions, the probability of one does not give the others'. "
                "Log the probability of the action that was taken, and leave out probability_of."
            )
        is_named = chosen == Finder(actions).find(reading.probability_of)
        logged = np.where(chosen < 0, np.nan, np.where(is_named, logged, 1 - logged))
    table.refuse_rows(
        np.flatnonzero(is_impossible | (logged == 0)),
        "an impossible probability",
        "Give the chance with which the row's action was chosen: above 0, and at most 1. If it is "
        "always that of one action, name it with --probability-of (probability_of in Python).",
        show=reading.probability,
    )
    return logged


def check_probabilities(
    reading: Reading,
    actions: Labels,
    chosen: np.ndarray,
    probabilities: np.ndarray,
    groups: np.ndarray,
) -> None:
    """Refuse probabilities under which the actions would not have been taken as often as they were.

    Args:
        chosen, probabilities: each decision's action, and the logged probability of that action.
        groups: each decision's subject or cluster, as an index.
    """
    is_random = (chosen >= 0) & (probabilities < 1)
    chosen, probabilities, groups = chosen[is_random], probabilities[is_random], groups[is_random]
    if not len(chosen):
        return
    row_of_group = np.zeros(groups.max() + 1, np.intp)
    row_of_group[groups] = np.arange(len(groups))
    if (chosen[row_of_group[groups]] == chosen).all():  # whole groups were randomised, once each
        rows = row_of_group[np.bincount(groups) > 0]
        chosen, probabilities = chosen[rows], probabilities[rows]
    if not (evidence := _misfit(actions, chosen, probabilities)):
        return
    remedy = (
        "Give the probability with which each row's own action was chosen, which is 1 where there "
        "was no choice; or mark those rows with --available."
    )
    if len(actions) == 2 and reading.probability_of is None:
        fitting = [
            action
            for at, action in enumerate(actions)
            if not _misfit(
                actions, chosen, np.where(chosen == at, probabilities, 1 - probabilities)
            )
        ]
        action = (fitting or actions)[-1]
        remedy = (
            f"If it is always the probability of {action!r}, say --probability-of "
            f"{text_of(action)} (probability_of={action!r} in Python). Otherwise, g{remedy[1:]}"
        )
    raise InputError(
        f"The column {reading.probability!r} does not fit the actions: {evidence}. {remedy}"
    )


def _misfit(actions: Labels, chosen: np.ndarray, probabilities: np.ndarray) -> str | None:
    """The evidence against the probabilities p, if there is more than chance would give.

    The mean of Σ 1{action = a}/p is the number of rows in which a was possible (Horvitz and
    Thompson 1952). That is at most all of them, and at least two actions were possible in each.
    """
    rows, weights = len(chosen), 1 / np.maximum(probabilities, 1e-100)
    totals = np.bincount(chosen, weights, len(actions))
    errors = np.sqrt(np.bincount(chosen, weights * (weights - 1), len(actions)))
    excess = totals - rows * (1 + _ROUNDING) - _BEYOND_CHANCE * errors
    if excess.max() > 0:
        at = int(excess.argmax())
        return (
            f"weighted by 1/probability, the rows with {actions[at]!r} stand for "
            f"{totals[at]:,.0f} decisions, but there were {rows:,}"
        )
    # An action of probability p > 1/2 is taken with that probability. With just two actions, every
    # row shows what p was, so the number of such rows can be tested from both sides. With more, a
    # row shows only that p was at most 1 − its own probability.
    is_likelier = probabilities > 0.5
    likelier = np.maximum(probabilities, 1 - probabilities)[probabilities != 0.5]
    surplus = is_likelier.sum() - likelier.sum()
    variance = (likelier * (1 - likelier)).sum()
    slack = _BEYOND_CHANCE**2 / 6  # Bernstein's inequality, which holds for rare actions too
    limit = slack + np.sqrt(slack**2 + _BEYOND_CHANCE**2 * variance) + 0.01 * rows
    if (abs(surplus) if len(actions) == 2 else surplus) > limit:
        return (
            f"an action with a probability over 0.5 was taken in {is_likelier.sum():,} rows, where "
            f"{'' if len(actions) == 2 else 'at most '}about {likelier.sum():,.0f} were expected"
        )
    return None
