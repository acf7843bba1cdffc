"""A pilot as contexts and rewards, read from a table such as a study's export."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from posterity._core.errors import InputError
from posterity._core.options import call_with_options
from posterity._core.types import TableLike
from posterity.io.columns import flags, labels, numbers
from posterity.io.loading import column_names
from posterity.io.logs.labels import Finder
from posterity.io.logs.reading import Account, Reading, open_log
from posterity.io.logs.timeline import timeline
from posterity.io.table import Table, TableOptions
from posterity.mdp.labels import Labels, as_list
from posterity.mdp.task import Task
from posterity.mdp.trajectories import Trajectories
from posterity.posteriors.mixed.prior import MixedEffects, MixedPosterior
from posterity.study.design import Design
from posterity.study.tables import probability_columns


def pilot_posterior(
    design: Design, source: TableLike, columns: Mapping[str, Any] | None
) -> tuple[MixedPosterior, Account]:
    """The default model, fitted to a pilot, and what became of the pilot's rows.

    `columns` are `fit`'s options for reading it, with `available` for the column that is false
    where there was no choice. An export's deliveries and probabilities are used where it has them.
    """
    space, names = design.as_context, design.as_context.variables.names
    given = {"subject": "subject", "time": "time", "state": names, **(columns or {})}
    context = as_list(given["state"])
    present = column_names(source, context, TableOptions(given.get("sheet")))
    if len(context) != len(names):
        raise InputError(f"Name a column of the pilot for each of {names}.")
    available = given.pop("available", "available" if "available" in present else None)
    by_action = probability_columns(space.actions)
    by_action = by_action if set(by_action) <= set(present) else []
    given.setdefault("action", "delivered" if "delivered" in present else "action")
    given["state"] = [*context, *by_action, *filter(None, [available])]

    with open_log(source, call_with_options("The pilot", Reading, given)) as (table, reading):
        if not reading.reward_columns:
            raise InputError("Name the pilot's column of rewards.")
        account = Account(len(table))
        fields = [
            _indices(table, column, space.categories[name])
            if name in space.categories
            else numbers(table, column)[0]
            for name, column in zip(names, context, strict=True)
        ]
        actions = _indices(table, reading.action, space.actions)
        rewards, *logged = numbers(table, reading.reward, *by_action)
        has_choice = flags(table, available) if available else np.ones(len(table), bool)
        line = timeline(table, reading, [*fields, actions, rewards], account)

    is_placed = np.isin(np.arange(account.rows), line.rows)
    is_usable = account.set_aside(is_placed, np.isnan(actions), "no action")
    if not design.has_context:
        is_usable = account.set_aside(is_usable, np.isnan(np.sum(fields, axis=0)), "no state")
    is_usable = is_usable[line.rows]
    rows, count = line.rows[is_usable], len(space.actions)
    space.checked_rewards(np.nan_to_num(rewards))
    probabilities = np.transpose(logged) if logged else np.full((account.rows, count), np.nan)
    probabilities[np.isnan(probabilities).any(axis=1)] = 1 / count
    probabilities[~has_choice] = np.eye(count)[0]
    contexts = space.encode("The pilot's context", np.transpose(fields))
    steps = Trajectories(
        space,
        contexts,
        np.nan_to_num(actions).astype(int),
        rewards,
        contexts,
        np.zeros(account.rows, bool),
        subjects=np.zeros(account.rows, int),
        action_probabilities=probabilities,
    ).rows(rows)
    np.copyto(steps.subjects, line.subject[is_usable])  # type: ignore[arg-type]
    posterior = MixedEffects().posterior(Task(space, None))
    posterior.add(steps)
    posterior.require_rewards()
    return posterior, account


def _indices(table: Table, column: str, known: Labels) -> np.ndarray:
    """Of each cell's label among those `known`, or NaN for an empty cell."""
    found, (places,) = labels(table, column)
    return np.array([*map(Finder(known).find, found), np.nan])[places]
