"""A study's records as tables, and a summary of how it stands."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any

import numpy as np

from posterity.mdp.labels import Labels
from posterity.study.assignment import FALLBACKS, Policy, Situation, Source
from posterity.study.design import Design, Stored
from posterity.study.outcomes import IS_STANDING, is_whole
from posterity.study.store import Database, single

if TYPE_CHECKING:
    import pandas as pd

_CHUNK = 50_000  # rows held as Python objects at a time
_LATEST = 10  # decisions, at whose continuous states the policy is shown
_FLAGS = ("terminated", "dropout", "replaced", "available", "late")
_TYPES = {"time": int, "step": int, "version": int, "probability": float, "reward": float}
_TYPES |= dict.fromkeys(_FLAGS, bool)
_TEXTS = ("key", "subject", "decided_at", "recorded_at", "source")
OWN_COLUMNS = frozenset([*_TYPES, *_TEXTS, "action", "delivered"])


def decision_table(database: Database, design: Design) -> "pd.DataFrame":
    """A row for each decision, with its outcome as it stands."""
    by_action = "probabilities," if design.has_context else ""
    query = f"""SELECT key, name AS subject, time, state, action, probability, reward, next_state,
            terminated, dropout, step, version, decided_at, source != 'unavailable' AS available,
            coalesce(delivered, action) AS delivered, late, source, {by_action} d.extras,
            o.extras AS next_extras
        FROM decisions d JOIN subjects s ON s.id = d.subject
        LEFT JOIN outcomes o ON o.id = (SELECT max(id) FROM outcomes WHERE decision = d.id)
        ORDER BY d.id"""
    return _table(database, design, query)


def history_table(database: Database, design: Design) -> "pd.DataFrame":
    """A row for each outcome that was ever recorded."""
    query = f"""SELECT key, reward, next_state, terminated, dropout, recorded_at,
            NOT {IS_STANDING} AS replaced, coalesce(delivered, action) AS delivered, late,
            o.extras AS next_extras
        FROM outcomes o JOIN decisions d ON d.id = o.decision ORDER BY o.id"""
    return _table(database, design, query)


def _table(database: Database, design: Design, query: str) -> "pd.DataFrame":
    import pandas as pd

    cursor = database.execute(query)
    names = [column[0] for column in cursor.description]
    frames: list[pd.DataFrame] = []
    while (rows := cursor.fetchmany(_CHUNK)) or not frames:
        cells = np.array(rows, object).reshape(-1, len(names)).T
        columns: dict[str, Any] = {}
        for name, column in zip(names, cells, strict=True):
            for label, values in _typed(design, name, column):
                while label.lower() in map(str.lower, columns):  # a field of the user's has it too
                    label += "_"
                columns[label] = values
        frames.append(pd.DataFrame(columns))
    return pd.concat(frames, ignore_index=True)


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
        yield name, cells.astype(_TYPES[name]) if name in _TYPES else cells.tolist()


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
    """All finite states, or those of the latest decisions. With a context, each person differs."""
    if design.is_finite:
        return np.flatnonzero(~design.space.terminal).tolist()
    query = "SELECT state FROM decisions ORDER BY id DESC LIMIT ?"
    latest = database.execute(query, [0 if design.has_context else _LATEST])
    return list(dict.fromkeys(state for (state,) in latest))


def policy_rows(
    policy: Policy, source: Source, step: int, states: Sequence[Any]
) -> Iterator[dict[str, Any]]:
    """For each allowed pair: how often it is assigned, and how sure it is to be the best."""
    design, visits = policy.design, policy.plans.get("visits")
    for state in states:
        chance_best = policy.chance_best(Situation(step, state))
        chances = policy.assignment(source, Situation(step, state)).probabilities
        for action in np.flatnonzero(design.allowed(state)):
            yield {
                "state": design.shown(state),
                "action": design.space.actions[action],
                "probability": chances[action],
                "chance_best": chance_best[action],
                **({} if visits is None else {"transitions": int(visits[state, action])}),
            }
