"""A wide table, with a row for each subject and columns for each stage, as a log of decisions."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from posterity._core.errors import InputError
from posterity.io.columns import flags, numbers, ranks
from posterity.io.loading import open_table
from posterity.io.logs.covariates import Covariate, CovariateLog, read_covariate, read_covariate_log
from posterity.io.logs.labels import refuse_continuous, refuse_identifiers, sorted_labels
from posterity.io.logs.reading import Reading
from posterity.io.table import Table
from posterity.mdp.labels import as_list

if TYPE_CHECKING:
    import pandas as pd

_PER_STAGE = ("time", "next_state", "terminated", "truncated", "available", "event")


class Stage(NamedTuple):
    """The columns of one stage. Its `state` holds those that are first known there."""

    action: str
    state: Sequence[str] = ()
    reward: str | None = None
    probability: str | None = None
    available: str | None = None

    @property
    def columns(self) -> list[str]:
        return [*self.state, self.action, *filter(None, self[2:])]


def checked_stages(stages: Any) -> list[Stage]:
    example = '[{"state": ["age"], "action": "A1"}, {"action": "A2", "reward": "outcome"}]'
    if not (isinstance(stages, list | tuple) and stages):
        raise InputError(f"stages is a list with a dict for each stage, such as {example}.")
    checked = []
    for number, stage in enumerate(stages, 1):
        if not isinstance(stage, Mapping) or "action" not in stage or stage.keys() - Stage._fields:
            raise InputError(
                f"Stage {number} needs an action, and may have a state, reward, probability and "
                f"available, as in {example}. It is {stage!r}."
            )
        checked.append(Stage(**stage)._replace(state=as_list(stage.get("state"))))
        if not all(isinstance(name, str) for name in checked[-1].columns):
            raise InputError(f"A column's name is text, but stage {number} is {stage!r}.")
    if not any(stage.reward for stage in checked):
        raise InputError("No stage has a reward. Name the outcome's column in the last one.")
    for at, stage in enumerate(checked):
        later = {name for other in checked[at:] for name in (other.action, other.reward)}
        if known := later.intersection(stage.state):
            raise InputError(
                f"{known.pop()} is not known until after the choice at stage {at + 1}, so it "
                "cannot be in that stage's state."
            )
    return checked


def first_known(stages: Sequence[Stage]) -> dict[str, int]:
    """For each column of the state, the first stage that may look at it."""
    known: dict[str, int] = {}
    for at, stage in enumerate(stages):
        known |= {name: at for name in stage.state if name not in known}
    return known


def read_stages(source: Any, reading: Reading, horizon: int) -> CovariateLog:
    """Read a wide table. The result's reading names the user's own columns, for the report."""
    stages = checked_stages(reading.stages)
    if horizon != len(stages):
        raise InputError(
            f"With {len(stages)} stages the objective is a horizon of {len(stages)}. Leave it out."
        )
    data = read_covariate_log(*_long_table(source, stages, reading), horizon)
    named = replace(
        data.reading,
        action=", ".join(stage.action for stage in stages),
        reward=" + ".join(stage.reward for stage in stages if stage.reward),
        subject=reading.subject or data.reading.subject,
        cluster=reading.cluster,
        categorical=reading.categorical,
        missing=reading.missing,
        stages=[stage._asdict() for stage in stages],
    )
    return replace(data, reading=named)


def _long_table(
    source: Any, stages: Sequence[Stage], reading: Reading
) -> tuple["pd.DataFrame", Reading]:
    """A row for each stage that a subject reached, and how to read those rows.

    A stage sees its own columns and all the earlier ones. A stage that names no reward pays 0.
    """
    import pandas as pd

    plain = Reading()
    for name in ("state", "action", "reward", "probability", *_PER_STAGE):
        if getattr(reading, name) != getattr(plain, name):
            raise InputError(f"With stages, leave {name} out, and name each stage's columns.")
    known = first_known(stages)
    wanted = [name for stage in stages for name in stage.columns]
    wanted = list(dict.fromkeys([*wanted, *reading.adjust, *reading.cluster, *reading.subject]))
    with open_table(source, wanted, (), reading.table_options) as table:
        table.refuse_misspelt_options()
        count, names = len(table), [stage.action for stage in stages]
        for name in names:
            refuse_continuous(table, name, "Group its values into a few actions")
            refuse_identifiers(table, name)
        labels, actions = sorted_labels(table, *names)
        rewards = np.array([_numbers(table, stage.reward, 0.0) for stage in stages])
        logged = np.array([_numbers(table, stage.probability, np.nan) for stage in stages])
        available = np.array(
            [flags(table, s.available) if s.available else np.ones(count, bool) for s in stages]
        )
        covariates = {name: read_covariate(table, name) for name in (*known, *reading.adjust)}
        subjects = _subjects(table, reading, [*actions, *rewards], covariates)
        table.require(*reading.cluster)
        clusters = ranks(table, *reading.cluster) if reading.cluster else subjects

    # A subject who has no action or outcome from some stage on has dropped out before it.
    is_seen = np.array(actions) >= 0
    is_seen |= ~np.isnan(rewards) & [[bool(stage.reward)] for stage in stages]
    is_reached = np.logical_or.accumulate(is_seen[::-1])[::-1]
    is_reached[0] = True
    stage, row = np.nonzero(is_reached)
    chosen = np.array(actions)[stage, row]
    columns = {
        name: _decoded(one.levels, np.where(stage >= known.get(name, 0), one.values[row], np.nan))
        for name, one in covariates.items()
    }
    own = {
        "subject": subjects[row],
        "time": stage,
        "action": _decoded(labels, np.where(chosen < 0, np.nan, chosen)),
        "reward": rewards[stage, row],
        "available": available[stage, row],
        "terminated": stage == len(stages) - 1,
    }
    own |= {"cluster": clusters[row]} if reading.cluster else {}
    own |= {"probability": logged[stage, row]} if any(s.probability for s in stages) else {}
    roles: dict[str, Any] = {role: f"the stage's {role}" for role in own}
    frame = pd.DataFrame(columns | {roles[role]: values for role, values in own.items()})
    categorical = [name for name, one in covariates.items() if one.levels]
    long = replace(reading, state=list(known), categorical=categorical, missing=(), **roles)
    return frame, replace(long, sheet=None, max_gap=np.inf)


def _numbers(table: Table, name: str | None, otherwise: float) -> np.ndarray:
    return numbers(table, name)[0] if name else np.full(len(table), otherwise)


def _subjects(
    table: Table, reading: Reading, contents: list[np.ndarray], covariates: dict[str, Covariate]
) -> np.ndarray:
    """Numbers for the rows that do not depend on their order."""
    if not reading.subject:
        return np.lexsort([*contents, *(one.values for one in covariates.values())]).argsort()
    table.require(*reading.subject)
    subjects = ranks(table, *reading.subject)
    repeated = np.flatnonzero(np.bincount(subjects)[subjects] > 1)
    table.refuse_rows(repeated, "a repeated subject", "With stages, give each subject one row.")
    return subjects


def _decoded(levels: list[Any] | None, values: np.ndarray) -> np.ndarray:
    if levels is None:
        return values
    return np.array([*map(str, levels), None], object)[np.nan_to_num(values, nan=-1).astype(int)]
