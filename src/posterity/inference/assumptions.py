"""Whether a model meets the assumptions behind Li and Laber's theorems, in plain words."""

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csgraph

from posterity._core.errors import InputError
from posterity.inference.distance import MAX_RECURRENCE_CELLS, guaranteed_visits
from posterity.inference.trust import observed_counts
from posterity.mdp.finite import MDP, checked_model
from posterity.mdp.objectives import Horizon, Objective, discount_of
from posterity.mdp.spaces import AddedEnd, FiniteSpace
from posterity.mdp.tabular import reachable, state_graph
from posterity.mdp.task import Task
from posterity.posteriors.parametric.prior import Parametric
from posterity.posteriors.posterior import Posterior
from posterity.posteriors.priors import checked_prior
from posterity.posteriors.tabular import TabularPosterior, TabularPrior
from posterity.solvers.exact import solve

_TIE = 1e-10  # relative to the values
_FAR_SCORE = 8.0  # a prior has 1e-15 of its mass beyond it
_BOUNDED = 1e-9  # a ratio of probabilities this small is taken to be heading for 0
_MOST_CORNERS = 1024


class Finding(NamedTuple):
    name: str
    holds: bool | None  # None where it could not be checked
    explanation: str
    numbers: dict[str, float]


@dataclass(frozen=True)
class Assumptions:
    """Findings, which can be looked up by name. None of their numbers is a finite-sample bound."""

    findings: list[Finding]

    def __getitem__(self, name: str) -> Finding:
        return {finding.name: finding for finding in self.findings}[name]

    def to_dict(self) -> dict[str, Any]:
        return {
            name: {"holds": holds, "explanation": explanation} | numbers
            for name, holds, explanation, numbers in self.findings
        }

    def __repr__(self) -> str:
        verdicts = {True: "holds", False: "FAILS", None: "not checked"}
        return "\n".join(
            f"{name}: {verdicts[holds]}. {why}" for name, holds, why, _ in self.findings
        )


def check_assumptions(
    model: MDP | Posterior,
    objective: Objective | None = None,
    *,
    prior: TabularPrior | None = None,
    exploration: float = 0.05,
) -> Assumptions:
    """Check a true model and a prior, or a posterior, whose mean then stands in for the truth."""
    seen = None
    if isinstance(model, TabularPosterior):
        task, prior = model.task, prior or model.prior
        objective, seen, model = objective or task.objective, observed_counts(model), model.mean()
    model = checked_model(model)
    if model.batch_size is not None:
        raise InputError("Assumptions are checked for one model, not a batch.")
    objective = model.objective_or_own(objective)
    episodic = isinstance(objective, Horizon) or bool(model.terminal.any())
    start = model.start if episodic else None

    findings = [_connection("connected", model.matrix, model.space, start, "")]
    if seen is not None:
        start = None if start is None else start[: seen.shape[1]]
        findings.append(_connection("connected-in-data", seen, task.space, start, "In the data, "))
    if not episodic:
        findings.append(_recurrence(model, exploration))
    findings += [_support(model, checked_prior(prior)), _smoothness(model, objective)]
    return Assumptions([*findings, _action_gap(model, objective)])


def _connection(
    name: str, matrix: Any, space: FiniteSpace, start: np.ndarray | None, lead: str
) -> Finding:
    """Definition 2.1. With episodes, it is enough that the start leads everywhere."""
    graph, states = state_graph(matrix, space.allowed), space.states
    if start is not None:
        missed = ~reachable(matrix, start, space.allowed) & ~space.terminal
        fault = f"state {states[missed.argmax()]!r} cannot be reached from the start"
        fine = "every state can be reached from the start"
    else:
        classes = csgraph.connected_components(graph, connection="strong")[1]
        origins, targets = (classes[ends] for ends in graph.nonzero())
        trap = int(np.isin(classes, origins[origins != targets]).argmin())
        missed = classes != classes[trap]
        fault = f"state {states[missed.argmax()]!r} cannot be reached from state {states[trap]!r}"
        fine = "every state can be reached from every other"
    sentence = lead + (f"{fault}, so no rate is promised there" if missed.any() else fine)
    return Finding(
        name, not missed.any(), f"{sentence[0].upper()}{sentence[1:]} (Definition 2.1).", {}
    )


def _recurrence(mdp: MDP, exploration: float) -> Finding:
    name = "recurrent"
    if mdp.allowed.size**2 > MAX_RECURRENCE_CELLS:
        return Finding(name, None, "The model is too large to work out Assumption 2.1's bound.", {})
    visits, steps = guaranteed_visits(mdp, exploration)
    rarest = int(np.where(mdp.allowed, visits, np.inf).argmin())
    least, pair = float(visits.flat[rarest]), mdp.space.name_pair(rarest)
    if least > 0:
        why = f"every pair can expect a share of {least:.3g} over k = {steps}, the least at {pair}"
    else:
        why = f"nothing ensures that {pair} is visited again"
    explanation = f"With exploration {exploration:g}, {why} (Assumption 2.1)."
    return Finding(name, least > 0, explanation, {"least_share": least, "steps": steps})


def _support(mdp: MDP, prior: Any) -> Finding:
    """Assumption 2.2: c ≤ p_θ/p_θ₀ ≤ d, at the prior's atoms and its far corners."""
    name, source = "bounded-ratio", "(Assumption 2.2)"
    if not isinstance(prior, Parametric):
        why = "A Dirichlet prior lets a probability come as near to 0 as it likes"
        return Finding(name, False, f"{why} {source}. A parametric prior kept from 0 meets it.", {})
    if isinstance(mdp.states[-1], AddedEnd):
        raise InputError("A parametric prior needs a model whose endings are terminal states.")
    task = Task(mdp.space, None, None)
    sides = itertools.product((-_FAR_SCORE, _FAR_SCORE), repeat=len(prior.parameters.names))
    corners = np.array(list(itertools.islice(sides, _MOST_CORNERS)))
    scores = np.vstack([prior.first_atoms(task).scores, corners])
    cells, lowest, highest = prior.family(task).probability_range(scores)
    pairs, successors = np.divmod(cells, len(mdp.states) + 1)
    truth = np.asarray(mdp.matrix[pairs, successors])
    if (truth > 0).sum() < (mdp.matrix > 0).sum():
        return Finding(name, False, f"The model makes a move that no θ allows {source}.", {})
    with np.errstate(divide="ignore", invalid="ignore"):
        lows = np.where(truth > 0, lowest / truth, 1)
        highs = highest / truth
    numbers = {"c": float(lows.min()), "d": float(highs.max())}
    if numbers["c"] > _BOUNDED and numbers["d"] < np.inf:
        why = "Every θ's probabilities are {c:.3g} to {d:.3g} times the truth's".format(**numbers)
        return Finding(name, True, f"{why} {source}.", numbers)
    at = int(highs.argmax() if numbers["d"] == np.inf else lows.argmin())
    move = f"The move from {mdp.space.name_pair(pairs[at])} to {mdp.states[successors[at]]!r}"
    why = "is possible for some θ but not in truth" if truth[at] == 0 else "can be made ever rarer"
    return Finding(name, False, f"{move} {why} {source}.", numbers)


def _smoothness(mdp: MDP, objective: Objective) -> Finding:
    """Assumption 2.3 only serves to make values move no faster than the transitions."""
    discount = discount_of(objective)
    product = discount * float(mdp.matrix.max()) * int(mdp.allowed.sum())
    rewards = np.append(mdp.mean_rewards[mdp.allowed], [0.0] * bool(mdp.terminal.any()))
    paper = f"Assumption 2.3's γC₁C₂λ < 1 {'holds' if product < 1 else 'fails'}, at {product:.4g}"
    if isinstance(objective, Horizon):
        steps = np.arange(objective.steps)
        slope = np.ptp(rewards) * (steps @ discount**steps)
    elif discount < 1:
        slope = discount * np.ptp(rewards) / (1 - discount) ** 2
    else:
        why = "With no discount or horizon, how far values move depends on how fast the model mixes"
        return Finding("smooth-values", None, f"{why}. {paper}.", {"product": product})
    why = f"A value moves by at most {slope:.4g} times the largest total variation in a row"
    numbers = {"slope": float(slope), "product": product}
    return Finding("smooth-values", True, f"{why}, which is all that is needed. {paper}.", numbers)


def _action_gap(mdp: MDP, objective: Objective) -> Finding:
    """Theorem 3.1's b."""
    name, (states, actions) = "action-gap", mdp.space.shape
    q = solve(mdp.in_rewards(), objective).q.reshape(-1, states, actions)
    has_choice = np.isfinite(q).sum(axis=2) > 1
    has_choice[:, mdp.terminal] = False
    if not has_choice.any():
        return Finding(name, True, "No state has a choice of actions.", {})
    stages, places = np.nonzero(has_choice)
    ranked = np.argsort(-q[has_choice], axis=1, kind="stable")[:, :2]
    gaps = -np.diff(np.take_along_axis(q[has_choice], ranked, 1))[:, 0]
    at, size = int(gaps.argmin()), np.abs(q[np.isfinite(q)]).max()
    first, second = (mdp.actions[action] for action in ranked[at])
    where = f"In state {mdp.states[places[at]]!r}" + (
        f" at step {stages[at]}" if len(q) > 1 else ""
    )
    if gaps[at] <= _TIE * size:
        why = f"{where}, actions {first!r} and {second!r} tie, so no data can settle on one"
        return Finding(name, False, f"{why} (Theorem 3.1).", {"gap": 0.0})
    why = f"{where}, action {first!r} beats {second!r} by {gaps[at]:.4g}, the smallest gap"
    return Finding(name, True, f"{why} (Theorem 3.1).", {"gap": float(gaps[at])})
