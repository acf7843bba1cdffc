"""A randomised log as `effects` reads it: rows that stand alone, with no next state."""

import re
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from posterity._core.errors import InputError
from posterity._core.types import Label, TableLike
from posterity.io.columns import flags, loosely, numbers, ranks
from posterity.io.loading import open_table
from posterity.io.logs.covariates import Covariate, read_covariate
from posterity.io.logs.labels import (
    Finder,
    as_declared,
    refuse_continuous,
    refuse_identifiers,
    refuse_subjects,
    sorted_labels,
)
from posterity.io.logs.probabilities import check_probabilities, read_probabilities
from posterity.io.logs.reading import Account, Reading
from posterity.io.logs.timeline import timeline
from posterity.mdp.labels import Labels
from posterity.mdp.trajectories import MAX_REWARD

_CONTROL = re.compile(r"control|placebo|none|nothing|wait|off|usual( care)?|no([ _-].*)?")


class Trial(NamedTuple):
    """The rows in which there was a choice. Action 0 is the baseline."""

    reading: Reading
    account: Account
    labels: list[Any]
    actions: np.ndarray
    outcomes: np.ndarray
    probabilities: np.ndarray
    subjects: np.ndarray
    clusters: np.ndarray
    unit: str
    covariates: dict[str, Covariate]


def read_trial(
    log: TableLike,
    reading: Reading,
    available: str | None,
    cluster: list[str],
    moderators: list[str],
    baseline: Label | None,
) -> Trial:
    required = list(dict.fromkeys([*reading.columns, *cluster, *filter(None, [available])]))
    roles = ("subject", "time", "probability", "available")
    unnamed = [role for role in roles if role not in required]
    with open_table(log, required, unnamed, reading.table_options) as table:
        table.refuse_misspelt_options()
        found = {role: role for role in unnamed if role in table}
        found |= {"subject": "subject"} if "subject" in table else {}
        available = available or found.get("available")
        reading = _with_usual_columns(reading, found)
        account = Account(len(table))
        has_choice = flags(table, available) if available else np.ones(len(table), bool)
        refuse_continuous(table, reading.action, "Group its values into a few actions")
        refuse_subjects(table, reading.action, reading)
        refuse_identifiers(table, reading.action)
        labels, (chosen,) = as_declared("action", None, *sorted_labels(table, reading.action))
        outcomes, *logged = numbers(table, reading.reward, *filter(None, [reading.probability]))
        too_large = np.flatnonzero(np.abs(outcomes) > MAX_REWARD)
        table.refuse_rows(too_large, "an outcome beyond ±1e100", "Rescale it.")
        probabilities = np.full(len(table), 0.5)  # any constant gives the same weights
        if logged:
            logged[0] = np.where(has_choice, logged[0], np.nan)
            probabilities = read_probabilities(table, reading, labels, chosen, logged[0])
        for name in moderators:
            refuse_subjects(table, name, reading)
        covariates = {name: read_covariate(table, name) for name in reading.state}
        groups = ranks(table, *cluster) if cluster else np.zeros(len(table), int)
        contents = [chosen, outcomes, probabilities, *(one.values for one in covariates.values())]
        line = timeline(table, reading, contents, account)

    rows, usable = line.rows, np.ones(len(line.rows), bool)
    for faulty, reason in (
        (~has_choice | (probabilities == 1), "there was no choice of action"),
        (chosen < 0, "no action"),
        (np.isnan(probabilities), "no probability"),
        (groups < 0, "no cluster"),
    ):
        usable = account.set_aside(usable, faulty[rows], reason)
    rows, subjects = rows[usable], line.subject[usable]
    tried = np.unique(chosen[rows]).tolist()
    if len(tried) < 2:
        raise InputError(
            f"An effect compares actions, but the {len(rows):,} rows in which there was a choice "
            f"hold {'only ' + repr(labels[tried[0]]) if tried else 'none'}."
        )
    first = _baseline(labels, tried, baseline, chosen[~has_choice])
    order = [first, *(at for at in tried if at != first)]
    actions = np.argsort(order)[np.searchsorted(tried, chosen[rows])]
    clusters, unit = _independent_units(subjects, groups[rows] if cluster else None)
    if logged:
        check_probabilities(reading, labels, chosen[rows], probabilities[rows], clusters)
    return Trial(
        reading,
        account,
        [labels[at] for at in order],
        actions,
        outcomes[rows],
        probabilities[rows],
        subjects,
        clusters,
        unit,
        {name: one._replace(values=one.values[rows]) for name, one in covariates.items()},
    )


def _with_usual_columns(reading: Reading, found: dict[str, str]) -> Reading:

    subject = reading.subject or found.get("subject")
    return replace(
        reading,
        subject=subject,
        time=reading.time or (found.get("time") if subject else None),
        probability=reading.probability or found.get("probability"),
        max_gap=np.inf,  # no row leans on the next, so gaps do not matter
    )


def _baseline(labels: Labels, tried: list[int], named: Label | None, forced: np.ndarray) -> int:
    if named is not None:
        if (place := Finder(labels).find(named)) not in tried:
            raise InputError(f"The baseline {named!r} was never taken where there was a choice.")
        return place
    if not isinstance(labels[0], str):
        return tried[0]
    default = np.unique(forced[forced >= 0]).tolist()
    controls = [at for at in tried if _CONTROL.fullmatch(loosely(labels[at]))]
    return next(
        at for at in (default if len(default) == 1 else []) + controls + tried if at in tried
    )


def _independent_units(subjects: np.ndarray, groups: np.ndarray | None) -> tuple[np.ndarray, str]:
    """With one subject, each randomisation is still independent of the past, so rows serve."""
    is_alone, is_repeated = subjects[0] == subjects[-1], np.diff(subjects) == 0
    if groups is None:
        if is_alone or not is_repeated.any():
            return np.arange(len(subjects)), "rows"
        return subjects, "subjects"
    if not is_alone and (is_repeated & (np.diff(groups) != 0)).any():
        raise InputError("A subject is in more than one cluster. Give each subject just one.")
    return groups, "clusters"
