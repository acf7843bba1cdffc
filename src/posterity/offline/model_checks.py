"""Whether a stated model agrees with the log that it was fitted to."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse, special

from posterity.mdp.objectives import discount_of
from posterity.offline.findings import Finding
from posterity.offline.log import Log
from posterity.report.wording import figures
from posterity.solvers.solution import Evaluation

_LEVEL = 0.001
_LEAST_EXPECTED = 5
_MATERIAL = 0.1  # of the spread in what steps are worth; a smaller error is only a caution
_LEEWAY = 2  # times a 95% interval's reach, so that a right model all but never fails


class Check(NamedTuple):
    name: str
    passed: bool
    decisive: bool  # whether failing it takes the model's numbers away
    detail: str


def check_transitions(log: Log, matrix: Any) -> Check:
    """Pearson's test, with each pair's rare outcomes pooled.

    A large log shows up any simplification, so this is a caution: what decides is the values.
    """
    matrix = sparse.csr_array(matrix)
    rows = log.space.allowed.ravel()[log.pair]
    seen = sparse.csr_array(
        (np.ones(rows.sum()), (log.pair[rows], log.outcome[rows])), matrix.shape
    )
    visits, size = seen.sum(axis=1), matrix.shape[0]
    expected = sparse.coo_array(matrix * visits[:, None])
    common = expected.data >= _LEAST_EXPECTED
    pair, outcome, due = expected.row[common], expected.col[common], expected.data[common]
    if not len(pair):
        return Check("transitions", True, False, "No pair has enough rows to test its next states.")
    counts = seen[pair, outcome]
    rest_seen, rest_due = (visits - np.bincount(pair, x, size) for x in (counts, due))
    misfit = np.bincount(pair, (counts - due) ** 2 / due, size)
    misfit += (rest_seen - rest_due) ** 2 / np.maximum(rest_due, 1)
    chance = special.chdtrc(len(pair), misfit.sum())
    if chance >= _LEVEL:
        return Check("transitions", True, False, f"Next states fit the model (p = {chance:.2g}).")
    detail = (
        f"Next states depart from the model (p < {_LEVEL}), most of all after "
        f"{log.space.name_pair(int(misfit.argmax()))}. The intervals do not allow for that."
    )
    return Check("transitions", False, False, detail)


def check_returns(log: Log, modelled: Evaluation) -> Check:
    """Rewards and the values of where steps led, against what the model expected of those steps."""
    mdp, discount = modelled.mdp, discount_of(modelled.objective)
    rows = log.space.allowed.ravel()[log.pair]
    values = np.where(np.isfinite(modelled.values), modelled.values, 0)
    expected = mdp.mean_rewards.ravel() + discount * (mdp.matrix @ values)
    targets, action = (log.reward + discount * values[log.outcome])[rows], log.action[rows]
    surprises = targets - expected[log.pair[rows]]
    # By action, since errors of opposite sign would cancel and yet mislead the choice.
    totals, squares = (np.bincount(action, surprises**power) for power in (1, 2))
    scores = np.abs(totals) / np.maximum(np.sqrt(squares), 1e-6 * np.abs(expected).max() + 1e-300)
    errors = totals / np.maximum(np.bincount(action), 1) * (scores > _LEEWAY * special.ndtri(0.975))
    if not errors.any():
        return Check("returns", True, True, "What followed each action is what the model expects.")
    worst = int(np.abs(errors).argmax())
    detail = (
        f"What followed action {log.space.actions[worst]!r} was worth {abs(errors[worst]):.2g} "
        f"{'more' if errors[worst] > 0 else 'less'} than the model expects, which is "
        f"{scores[worst]:.1f} standard errors."
    )
    return Check("returns", False, bool(abs(errors[worst]) > _MATERIAL * targets.std()), detail)


def check_value(name: str, modelled: float, observed: Finding) -> list[Check]:
    """Against the log's own interval for the same policy, if it supports one."""
    if isinstance(observed, str):
        return []
    estimate, low, high = observed
    reach = _LEEWAY * (estimate - low if modelled < estimate else high - estimate)
    passed = abs(modelled - estimate) <= max(reach, (high - low) / 2, 0.01 * abs(estimate))
    shown = figures(modelled, low, high)
    detail = (
        f"The model values {name} at {shown[0]}, and the log alone at {shown[1]} to {shown[2]}."
    )
    return [Check(f"value of {name}", bool(passed), True, detail)]
