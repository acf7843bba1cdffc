"""Findings in the user's labels, as plain data: the JSON, and all that a report draws on."""

from typing import Any

import numpy as np

from posterity.io.logs.labels import text_of
from posterity.mdp.objectives import Horizon, Objective
from posterity.offline.findings import Appraisal, Findings
from posterity.offline.log import Log
from posterity.report.wording import headline

VERSION = 1
_PRIORITIES = 10


def fit_document(
    log: Log, objective: Objective, findings: Findings, own: Appraisal | None
) -> dict[str, Any]:
    optimal, regret, best = findings.optimum
    quantities = {
        "current": findings.current,
        "learned": findings.learned.value,
        "gain": findings.learned.gain,
        "optimal": optimal,
        "regret": regret,
        "best_action": best if isinstance(best, str) else _by_label(log, best),
    }
    policies = [_by_label(log, policy) for policy in findings.policy]
    document = {
        "format": VERSION,
        "verdict": findings.learned.verdict,
        "headline": "",
        "objective": str(objective),
        "transitions": len(log),
        "subjects": int(np.count_nonzero(np.bincount(log.subject))),
        "episodes": len(log.starts),
        "rows": log.account.to_dict(),
        "notes": _notes(log),
        **_with_reasons(quantities),
        "own_policy": None if own is None else appraisal_document(own),
        "method": findings.method,
        "policy": policies[0],
    }
    if isinstance(objective, Horizon):
        document["policy_by_step"] = policies
    document |= {"support": support(log, findings), "more_data": _priorities(log, findings.doubt)}
    return document | {"headline": headline(document)}


def appraisal_document(appraisal: Appraisal) -> dict[str, Any]:
    return {"verdict": appraisal.verdict} | _with_reasons(appraisal._asdict())


def support(log: Log, findings: Findings, stage: int = 0) -> list[dict[str, Any]]:
    """A row for each action that the policy takes in each state, and for a state with none."""
    policy, best = findings.policy[stage], findings.optimum.best_action
    state_rows = log.visits.sum(axis=1)
    listed = policy > 0
    listed[~listed.any(axis=1) & ~log.space.terminal, 0] = True
    rows = []
    for state, action in np.argwhere(listed).tolist():
        row = {"state": text_of(log.space.states[state]), "state_rows": int(state_rows[state])}
        if policy[state, action]:
            has_chance = not isinstance(best, str) and stage == 0
            row |= {
                "action": text_of(log.space.actions[action]),
                "probability": float(policy[state, action]),
                "basis": "current practice" if findings.keeps_practice[stage, state] else "learned",
                "action_rows": int(log.visits[state, action]),
                "current_share": float(log.practice[state, action]),
                "chance_best": float(best[state][action]) if has_chance else None,
            }
        rows.append(
            {name: row.get(name) for name in _SUPPORT} | {"basis": row.get("basis", "no data")}
        )
    return rows


_SUPPORT = (
    "state",
    "action",
    "probability",
    "basis",
    "state_rows",
    "action_rows",
    "current_share",
    "chance_best",
)


def _with_reasons(quantities: dict[str, Any]) -> dict[str, Any]:
    withheld = {name: found for name, found in quantities.items() if isinstance(found, str)}
    given = {
        name: found._asdict() if isinstance(found, tuple) else found  # type: ignore[attr-defined]
        for name, found in quantities.items()
    }
    return given | dict.fromkeys(withheld) | {"withheld": withheld}


def _by_label(log: Log, shares: np.ndarray) -> dict[str, dict[str, float]]:
    states, actions = (list(map(text_of, names)) for names in (log.space.states, log.space.actions))
    labelled: dict[str, dict[str, float]] = {}
    for state, action in np.argwhere(shares).tolist():
        labelled.setdefault(states[state], {})[actions[action]] = float(shares[state, action])
    return labelled


def _priorities(log: Log, doubt: np.ndarray) -> list[dict[str, Any]]:
    """The states of most doubt, each with the allowed action that it has tried least."""
    least = np.where(log.space.allowed, log.visits, np.inf).argmin(axis=1)
    return [
        {
            "state": text_of(log.space.states[state]),
            "share": float(doubt[state]),
            "rows": int(log.visits[state].sum()),
            "least_tried": text_of(log.space.actions[least[state]]),
            "least_tried_rows": int(log.visits[state, least[state]]),
        }
        for state in np.argsort(-doubt.round(12), kind="stable")[:_PRIORITIES]
        if doubt[state] >= 0.001
    ]


def _notes(log: Log) -> list[str]:
    notes = list(log.account.notes)
    if barred := int(log.visits[~log.space.allowed].sum()):
        notes.append(
            f"{barred:,} rows took an action that is not allowed. They count as current practice, "
            "but the learned policy never takes one."
        )
    return notes
