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
from posterity.mdp.game import COOPERATIVE, GENERAL_SUM, Game
from posterity.mdp.objectives import Horizon, Objective, discount_of
from posterity.mdp.spaces import AddedEnd, FiniteSpace
from posterity.mdp.tabular import reachable, state_graph
from posterity.mdp.task import Task
from posterity.posteriors.games import MultiplayerPosterior, over_joint_actions
from posterity.posteriors.parametric.prior import Parametric
from posterity.posteriors.posterior import Posterior
from posterity.posteriors.priors import checked_prior
from posterity.posteriors.tabular import TabularPosterior, TabularPrior
from posterity.solvers.exact import solve
from posterity.solvers.games.equilibria import solve_game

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
    model: MDP | Game | Posterior,
    objective: Objective | None = None,
    *,
    prior: TabularPrior | None = None,
    exploration: float = 0.05,
) -> Assumptions:
    """Check a finite model and a prior against the assumptions of Li and Laber's theorems.

    Args:
        model: the true MDP or game; or a posterior, whose mean then stands in for the truth.
        objective: by default, the model's own.
        prior: it gives the set of parameters. By default the posterior's, or else `Dirichlet()`.
        exploration: the probability of a uniformly random action; in a game, for each player.

    Returns:
        Findings by name, each with whether it `holds`, an `explanation` and its `numbers`.

    Example:
        >>> import posterity as po
        >>> po.check_assumptions(po.coordination())["connected"].holds
        True

    References:
        Li and Laber (2019), sections 2 to 4.
    """
    seen = None
    if isinstance(model, TabularPosterior | MultiplayerPosterior):
        dynamics = model.parts[0] if isinstance(model, MultiplayerPosterior) else model
        task, prior, seen = model.task, prior or model.prior, observed_counts(dynamics)
        objective, model = objective or task.objective, model.mean()
    truth = model if isinstance(model, Game) else checked_model(model)
    mdp, prior = truth.mdp() if isinstance(truth, Game) else truth, checked_prior(prior)
    if mdp.batch_size is not None:
        raise InputError("Assumptions are checked for one model, not a batch.")
    objective = truth.objective_or_own(objective)
    episodic = isinstance(objective, Horizon) or bool(mdp.terminal.any())
    start = mdp.start if episodic else None

    findings = [_connection("connected", mdp.matrix, mdp.space, start, "")]
    if seen is not None:
        start = None if start is None else start[: seen.shape[1]]
        findings.append(_connection("connected-in-data", seen, task.space, start, "In the data, "))
    if not episodic:
        findings.append(_recurrence(truth, exploration))
    ranges = _ranges(
        mdp, over_joint_actions(prior, truth.space) if isinstance(truth, Game) else prior
    )
    findings += [_support(mdp, ranges), _smoothness(truth, objective, ranges)]
    if isinstance(truth, Game):
        return Assumptions([*findings, *_of_equilibrium(truth, objective)])
    return Assumptions([*findings, _action_gap(mdp, objective)])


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


def _recurrence(mdp: MDP | Game, exploration: float) -> Finding:
    name = "recurrent"
    if mdp.space.allowed.size**2 > MAX_RECURRENCE_CELLS:
        return Finding(name, None, "The model is too large to work out Assumption 2.1's bound.", {})
    visits, steps = guaranteed_visits(mdp, exploration)
    rarest = int(np.where(mdp.space.allowed, visits, np.inf).argmin())
    least, pair = float(visits.flat[rarest]), mdp.space.name_pair(rarest)
    if least > 0:
        why = f"every pair can expect a share of {least:.3g} over k = {steps}, the least at {pair}"
    else:
        why = f"nothing ensures that {pair} is visited again"
    explanation = f"With exploration {exploration:g}, {why} (Assumption 2.1)."
    return Finding(name, least > 0, explanation, {"least_share": least, "steps": steps})


class _Ranges(NamedTuple):
    """The transitions that some θ allows, with their lowest and highest probabilities."""

    cells: np.ndarray
    lowest: np.ndarray
    highest: np.ndarray


def _ranges(mdp: MDP, prior: TabularPrior) -> _Ranges | None:
    """At a parametric prior's atoms and far corners. Under any other, they run from 0 to 1."""
    if not isinstance(prior, Parametric):
        return None
    if isinstance(mdp.states[-1], AddedEnd):
        raise InputError(
            "A parametric prior needs a model whose episodes end only in terminal states. Add a "
            "terminal state for the outcomes that are marked as terminated."
        )
    task = Task(mdp.space, None, None)
    sides = itertools.product((-_FAR_SCORE, _FAR_SCORE), repeat=len(prior.parameters.names))
    corners = np.array(list(itertools.islice(sides, _MOST_CORNERS)))
    scores = np.vstack([prior.first_atoms(task).scores, corners])
    return _Ranges(*prior.family(task).probability_range(scores))


def _support(mdp: MDP, ranges: _Ranges | None) -> Finding:
    """Assumption 2.2: c ≤ p_θ/p_θ₀ ≤ d."""
    name, source = "bounded-ratio", "(Assumption 2.2)"
    if ranges is None:
        why = "A Dirichlet prior lets a probability come as near to 0 as it likes"
        return Finding(name, False, f"{why} {source}. A parametric prior kept from 0 meets it.", {})
    cells, lowest, highest = ranges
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


def _smoothness(model: MDP | Game, objective: Objective, ranges: _Ranges | None) -> Finding:
    """Assumption 2.3 only serves to make values move no faster than the transitions.

    Its C₁ is 1, its C₂ is the highest probability under any θ, and λ counts the pairs.
    """
    space, discount = model.space, discount_of(objective)
    highest = 1.0 if ranges is None else float(max(ranges.highest.max(), model.matrix.max()))
    product = discount * highest * int(space.allowed.sum())
    numbers = {"C2": highest, "product": product}
    paper = (
        f"Assumption 2.3's γC₁C₂λ < 1 {'holds' if product < 1 else 'fails'}, at {product:.4g}: the "
        f"prior allows a probability of up to C₂ = {highest:.4g}"
    )
    rewards = (model.payoffs if isinstance(model, Game) else model.mean_rewards[None])[
        :, space.allowed
    ]
    span = np.ptp(np.pad(rewards, ((0, 0), (0, int(space.terminal.any())))), axis=1).max()
    if isinstance(objective, Horizon):
        steps = np.arange(objective.steps)
        slope = span * (steps @ discount**steps)
    elif discount < 1:
        slope = discount * span / (1 - discount) ** 2
    else:
        why = "With no discount or horizon, how far values move depends on how fast the model mixes"
        return Finding("smooth-values", None, f"{why}. {paper}.", numbers)
    why = f"A value moves by at most {slope:.4g} times the largest total variation in a row"
    if isinstance(model, Game) and model.kind == GENERAL_SUM:
        why += ", if the policies are fixed. An equilibrium may jump"
    else:
        why += ", which is all that is needed"
    return Finding("smooth-values", True, f"{why}. {paper}.", {"slope": float(slope)} | numbers)


def _of_equilibrium(game: Game, objective: Objective) -> list[Finding]:
    if game.kind == COOPERATIVE:
        gap = _action_gap(game.mdp(), objective)
    else:
        why = "Theorem 3.1 is for one agent, or for players with the same rewards."
        gap = Finding("action-gap", None, why, {})
    check = solve_game(game, objective).assumption_4_1
    why = "While one other player keeps to the equilibrium, "
    if check.holds:
        why += "no player gains, whatever the rest do"
    else:
        why += (
            f"player {check.player!r} can still gain {check.violation:.4g} in state {check.state!r}"
        )
    explanation = f"{why} (Assumption 4.1)."
    return [
        gap,
        Finding("best-responses", check.holds, explanation, {"violation": check.violation}),
    ]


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
