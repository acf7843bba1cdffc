"""How a study stands."""

import sqlite3
from collections.abc import Iterator, Sequence
from typing import Any

from posterity.study.design import Design
from posterity.study.outcomes import IS_WHOLE
from posterity.study.states import FiniteStates
from posterity.study.store import Arrays, single

_LATEST = 10
_STANDING = "o.id = (SELECT max(id) FROM outcomes WHERE decision = o.decision)"


def tallies(database: sqlite3.Connection) -> dict[str, int]:
    decisions = single(database, "SELECT count(*) FROM decisions")
    # Counting all and taking away the few that were replaced spares a search for each row.
    whole, corrections = database.execute(
        f"SELECT total({IS_WHOLE}), count(replaces) FROM outcomes o"
    ).fetchone()
    whole -= single(
        database,
        f"SELECT total({IS_WHOLE}) FROM outcomes o WHERE id IN (SELECT replaces FROM outcomes)",
    )
    dropouts = f"""SELECT count(DISTINCT subject) FROM outcomes o
        CROSS JOIN decisions d ON d.id = o.decision WHERE dropout AND {_STANDING}"""
    return {
        "subjects": single(database, "SELECT count(*) FROM subjects"),
        "dropouts": single(database, dropouts),
        "decisions": decisions,
        "outcomes": int(whole),
        "missing": decisions - int(whole),
        "corrections": corrections,
    }


def states_to_show(database: sqlite3.Connection, design: Design) -> Sequence[Any]:
    """All finite states, or those of the latest decisions."""
    if isinstance(design.states, FiniteStates):
        return range(len(design.states.space.states))
    latest = database.execute("SELECT state FROM decisions ORDER BY id DESC LIMIT ?", [_LATEST])
    return list(dict.fromkeys(state for (state,) in latest))


def policy_rows(
    design: Design, plans: Arrays, exploration: float, step: int, shown: Sequence[Any]
) -> Iterator[dict[str, Any]]:
    """For each allowed pair: how often it is assigned, and how sure it is to be the best."""
    states = design.states
    for state in shown:
        if not states.allowed(state).any():
            continue
        chance_best = states.chance_best(plans, step, state)
        probabilities = design.probabilities(chance_best, exploration, state)
        for action in states.allowed(state).nonzero()[0]:
            seen = {"transitions": int(plans["visits"][state, action])} if "visits" in plans else {}
            yield {
                "state": states.shown(state),
                "action": states.actions[action],
                "probability": probabilities[action],
                "chance_best": chance_best[action],
                **seen,
            }
