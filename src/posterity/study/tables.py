"""A study's records as tables, and a summary of how it stands."""

import json
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any

import numpy as np

from posterity.mdp.labels import Labels
from posterity.posteriors.mixed.allocation import NO_DOSE
from posterity.study.assignment import FALLBACKS, Policy, Situation, Source
from posterity.study.design import Design, Stored, to_doubles
from posterity.study.outcomes import IS_STANDING, is_whole
from posterity.study.store import Database, single

if TYPE_CHECKING:
    import pandas as pd

_LATEST = 10  # decisions, at whose continuous states the policy is shown
_FLAGS = ("terminated", "dropout", "replaced", "available", "late")
_TYPES = {"time": int, "step": int, "version": int, "probability": float, "reward": float}
_TYPES |= dict.fromkeys(_FLAGS, bool)
_TEXTS = ("key", "subject", "decided_at", "recorded_at", "source")
OWN_COLUMNS = frozenset([*_TYPES, *_TEXTS, "action", "delivered"])

Columns = dict[str, Any]


def decision_table(database: Database, design: Design) -> "pd.DataFrame":
    """A row for each decision, with its outcome as it stands."""
    # The tables are joined here, which takes a quarter less time than in SQLite.
    by_action = ["probabilities"] * design.has_context
    before = ["key", "subject", "time", "state", "action", "probability"]
    after = ["step", "version", "decided_at"]
    last = ["source", *by_action, "extras"]
    own = ", ".join([*before, *after, *last])
    made = _columns(database, design, f"SELECT id, {own} FROM decisions ORDER BY id")
    outcome = _standing_outcomes(database, design, made["id"])
    names = dict(database.execute("SELECT id, name FROM subjects"))
    made["subject"] = [*map(names.get, made["subject"])]  # from a list, pandas infers the type
    made["available"] = made["source"] != "unavailable"
    made["delivered"] = np.where(np.isnan(outcome["other"]), made["action"], outcome["other"])
    order = [*before, "reward", "next_state", "terminated", "dropout", *after]
    order += ["available", "delivered", "late", *last, "next_extras"]
    return _table(design, {name: (made | outcome)[name] for name in order})


def _standing_outcomes(database: Database, design: Design, decisions: np.ndarray) -> Columns:
    """The last outcome of each of these decisions. For one that has none, the cells are empty."""
    query = """SELECT decision, reward, next_state, terminated, dropout, delivered AS other, late,
            extras AS next_extras
        FROM outcomes UNION ALL SELECT 0, NULL, NULL, 0, 0, NULL, 0, NULL"""
    outcomes = _columns(database, design, query)
    owners = outcomes.pop("decision")
    rows = np.full(max(owners.max(), decisions.max(initial=0)) + 1, -1)
    np.maximum.at(rows, owners, np.arange(len(owners)))
    return {name: cells[rows[decisions]] for name, cells in outcomes.items()}


def history_table(database: Database, design: Design) -> "pd.DataFrame":
    """A row for each outcome that was ever recorded."""
    query = f"""SELECT key, reward, next_state, terminated, dropout, recorded_at,
            NOT {IS_STANDING} AS replaced, coalesce(delivered, action) AS delivered, late,
            o.extras AS next_extras
        FROM outcomes o JOIN decisions d ON d.id = o.decision ORDER BY o.id"""
    return _table(design, _columns(database, design, query))


def _columns(database: Database, design: Design, query: str) -> Columns:
    cursor = database.execute(query)
    names = [column[0] for column in cursor.description]
    kinds = _TYPES | dict.fromkeys(("id", "decision", "action"), int) | {"other": float}
    kinds |= dict.fromkeys(("state", "next_state"), float if design.is_finite else object)
    rows = np.fromiter(cursor, [(name, kinds.get(name, object)) for name in names])
    return {name: rows[name] for name in names}


def _table(design: Design, stored: Columns) -> "pd.DataFrame":
    import pandas as pd

    columns: dict[str, Any] = {}
    for name, cells in stored.items():
        for label, values in _typed(design, name, cells):
            while label.lower() in map(str.lower, columns):  # a field of the user's has it too
                label += "_"
            columns[label] = values
    return pd.DataFrame(columns)


def _typed(design: Design, name: str, cells: Any) -> Iterator[tuple[str, Any]]:
    """The table's columns that come from one of the query's."""
    space, prefix = design.space, "next_" * name.startswith("next_")
    if design.has_context and name in ("next_state", "terminated"):
        return
    if name.endswith("extras"):
        yield from _extra_columns(prefix, cells)
    elif name.endswith("state") and not design.is_finite:
        rows = design.encoded(cells, is_next=bool(prefix))
        for column, values in zip(space.variables.columns, rows.T, strict=False):
            levels = space.categories.get(column)
            yield prefix + column, _label_column(levels, values) if levels else values
    elif name.endswith("state"):
        yield name, _label_column(space.states, cells)
    elif name == "probabilities":
        chances = probability_rows(design, cells)
        yield from zip(probability_columns(space.actions), chances.T, strict=True)
    elif name in ("action", "delivered"):
        yield name, _label_column(space.actions, cells)
    else:
        yield name, cells


def probability_columns(actions: Labels) -> list[str]:
    """Those of a study with a context, which exports every action's probability."""
    return [f"probability_{action}" for action in actions]


def probability_rows(design: Design, texts: Sequence[str]) -> np.ndarray:
    """`[decision, action]`, from the JSON in which decisions hold them."""
    numbers = json.loads(f"[{','.join(text[1:-1] for text in texts)}]")
    return np.array(numbers, float).reshape(-1, len(design.space.actions))


def _extra_columns(prefix: str, cells: Any) -> Iterator[tuple[str, list[Any]]]:
    if not cells.any():
        return
    rows: list[dict[str, Any]] = [json.loads(cell) if cell else {} for cell in cells]
    for name in dict.fromkeys(name for row in rows for name in row):
        values = [row.get(name) for row in rows]
        yield prefix + name, [json.dumps(v) if isinstance(v, list | dict) else v for v in values]


def _label_column(labels: Labels, indices: Sequence[float | None]) -> Any:
    import pandas as pd

    from posterity.io.logs.labels import text_of

    places = np.nan_to_num(np.array(indices, float), nan=-1).astype(int)
    if all(type(label) is int for label in labels):
        whole = pd.array(list(labels)).take(places, allow_fill=True)
        return whole if (places < 0).any() else whole.to_numpy()
    if all(isinstance(label, float | int) for label in labels):
        return pd.Series(list(labels)).reindex(places).to_numpy()
    return np.array([*map(text_of, labels), None], object)[places]


def tallies(database: Database, design: Design) -> dict[str, int]:
    """Counts of subjects, decisions and outcomes. None of them is by action."""
    decisions = single(database, "SELECT count(*) FROM decisions")
    query = "SELECT source, count(*) FROM decisions WHERE source != 'posterior' GROUP BY source"
    sources = Counter(dict(database.execute(query).fetchall()))
    # Counting all and taking away the few that were replaced spares a search for each row.
    counting = f"SELECT total({is_whole(design)}), total(late), count(reward) FROM outcomes o"
    replaced = f"{counting} WHERE id IN (SELECT replaces FROM outcomes)"
    every, gone = (np.array(database.execute(q).fetchone(), int) for q in (counting, replaced))
    whole, late, _ = (every - gone).tolist()
    dropouts = f"""SELECT count(DISTINCT subject) FROM outcomes o
        CROSS JOIN decisions d ON d.id = o.decision WHERE dropout AND {IS_STANDING}"""
    withdrawn, erased = database.execute(
        "SELECT count(*), count(erasure) FROM withdrawals"
    ).fetchone()
    return {
        "subjects": single(database, "SELECT count(*) FROM subjects") - erased,
        "dropouts": single(database, dropouts),
        "withdrawn": withdrawn - erased,
        "erased": erased,
        "decisions": decisions,
        "unavailable": sources["unavailable"],
        "fallbacks": sum(sources[name] for name in FALLBACKS),
        "outcomes": whole,
        "missing": decisions - whole,
        "overdue": _overdue(database, design),
        "late": late,
        "corrections": int(gone[-1]),
    }


def _overdue(database: Database, design: Design) -> int:
    """Decisions whose deadline has passed with no reward."""
    if (deadline := design.document.get("deadline")) is None:
        return 0
    query = """SELECT count(*) FROM decisions d WHERE decided_at < ? AND NOT EXISTS (
        SELECT 1 FROM outcomes WHERE decision = d.id AND reward IS NOT NULL
    )"""
    cutoff = datetime.now(UTC) - timedelta(seconds=deadline)
    return int(single(database, query, cutoff.isoformat(timespec="milliseconds")))


def states_to_show(database: Database, design: Design) -> Sequence[Stored]:
    """All finite states, or those of the latest decisions."""
    if design.is_finite:
        return np.flatnonzero(~design.space.terminal).tolist()
    query = "SELECT state FROM decisions ORDER BY id DESC LIMIT ?"
    latest = database.execute(query, [_LATEST])
    return list(dict.fromkeys(state for (state,) in latest))


def policy_rows(
    policy: Policy, source: Source, step: int, states: Sequence[Any]
) -> Iterator[dict[str, Any]]:
    """For each allowed pair: how often it is assigned, and how sure it is to be the best.

    With a context, it is for a new subject who has not been treated.
    """
    design, visits = policy.design, policy.plans.get("visits")
    newcomer = (sys.maxsize, to_doubles(NO_DOSE)) if design.has_context else ()
    for state in states:
        situation = Situation(step, state, *newcomer)
        chance_best = policy.chance_best(situation)
        chances = policy.assignment(source, situation).probabilities
        for action in np.flatnonzero(design.allowed(state)):
            yield {
                "state": design.shown(state),
                "action": design.space.actions[action],
                "probability": chances[action],
                **({} if design.has_context else {"chance_best": chance_best[action]}),
                **({} if visits is None else {"transitions": int(visits[state, action])}),
            }
