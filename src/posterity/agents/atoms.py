"""Planning from a parametric posterior whose rewards are not drawn too.

An atom is then a whole model, so it is solved when it is first drawn, and never again.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from posterity._core.jit import kernel
from posterity._core.loops import copy_rows, largest_size
from posterity.agents.learner import require_plan
from posterity.mdp.objectives import AverageReward, Discounted, Objective, checked_objective
from posterity.mdp.tabular import Tabular
from posterity.mdp.task import Task
from posterity.posteriors.parametric.running import (
    AtomPosterior,
    LargeAtomPosterior,
    draw_atom,
    load_atom,
)
from posterity.solvers.average import NEARLY_UNDISCOUNTED
from posterity.solvers.exact import planner_near
from posterity.solvers.planners import Planner, planner_for, solve_afresh

_TIE = 1e-12  # relative to the values


def atom_rule(
    running: AtomPosterior | LargeAtomPosterior, task: Task, before: Any = None
) -> "SolveAtom | SolveLargeAtom":
    """The rule for these atoms. The plan of the rule `before` them stays in force."""
    if isinstance(before, SolveLargeAtom):
        kept = {theta.tobytes() for theta in running.parameters}
        return replace(before, solved={k: v for k, v in before.solved.items() if k in kept})
    objective = checked_objective(task.objective)
    if isinstance(objective, AverageReward):
        objective = Discounted(NEARLY_UNDISCOUNTED)
    planner, atoms = planner_for(objective, *task.space.with_end.shape), len(running.parameters)
    policy = planner.policy.copy() if before is None else before.policy
    if isinstance(running, LargeAtomPosterior):
        return SolveLargeAtom(policy, objective, {})
    policies = np.empty((atoms, *planner.policy.shape), np.int32)
    return SolveAtom(policy, planner, policies, np.zeros(atoms, bool))


class SolveAtom(NamedTuple):
    policy: np.ndarray
    planner: Planner
    policies: np.ndarray  # [atom, stage, s]
    is_solved: np.ndarray

    def plan(self, posterior: AtomPosterior, rng: np.random.Generator) -> None:
        atom = draw_atom(posterior.table.weights, rng.random())
        if not self.is_solved[atom]:
            load_atom(posterior.table, atom, posterior.model)
            posterior.rewards.draw_means(posterior.counts.pairs, posterior.model, rng)
            require_plan(solve_afresh(self.planner, posterior.model, self.policies[atom]))
            self.is_solved[atom] = True
        copy_rows(self.policy, self.policies[atom])


@dataclass(frozen=True, eq=False)
class SolveLargeAtom:
    """Under a discount, a solve starts from the solution of the nearest atom solved so far."""

    policy: np.ndarray
    objective: Objective
    solved: dict[bytes, Planner]  # by θ, so that they outlast a renewal

    def plan(self, posterior: LargeAtomPosterior, rng: np.random.Generator) -> None:
        atom = draw_atom(posterior.weights, rng.random())
        if (key := posterior.parameters[atom].tobytes()) not in self.solved:
            self.solved[key] = self._solve(posterior, atom, rng)
        self.policy[:] = self.solved[key].policy

    def _solve(self, posterior: LargeAtomPosterior, atom: int, rng: np.random.Generator) -> Planner:
        model, objective, scores = posterior.model_of(atom), self.objective, posterior.atoms.scores
        posterior.rewards.draw_means(posterior.counts.pairs, model, rng)
        nearest = posterior.parameters[np.linalg.norm(scores - scores[atom], axis=1).argsort()]
        near = next(filter(None, (self.solved.get(theta.tobytes()) for theta in nearest)), None)
        planner = planner_near(
            objective, model, near if isinstance(objective, Discounted) else None
        )
        require_plan(planner.solve(model))
        if isinstance(objective, Discounted):
            _first_best(model, objective.discount, planner.values[0], planner.policy[0])
        return planner

    def __deepcopy__(self, memo: Any) -> Self:
        """A copy has a plan of its own, and shares the solutions."""
        return replace(self, policy=self.policy.copy())


@kernel
def _first_best(model: Tabular, discount: float, values: np.ndarray, policy: np.ndarray) -> None:
    """Take the first of tied actions, so that a plan does not depend on where its solve began."""
    tie = _TIE * largest_size(values)
    for state in range(len(policy)):
        if policy[state] > 0:
            least = _q(model, discount, values, state, policy[state]) - tie
            for action in range(policy[state]):
                if (
                    model.allowed[state, action]
                    and _q(model, discount, values, state, action) >= least
                ):
                    policy[state] = action
                    break


@kernel(inline=True)
def _q(model: Tabular, discount: float, values: np.ndarray, state: int, action: int) -> float:
    later = model.rows.expect(state * model.rewards.shape[1] + action, values)
    return model.rewards[state, action] + discount * later
