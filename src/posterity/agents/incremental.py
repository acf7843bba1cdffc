"""Posterior sampling in a large model with no horizon, where a draw costs thousands of steps.

A new draw is due whenever a pair is first tried or its visits double, which at first is nearly
every step. Within an episode it is put off until the last draw is old enough to have paid for
itself, and meanwhile the last draw is conditioned on each step that called for a new one.

If a row P is Dirichlet with total concentration n, then after a step to s' the row
(1 − w)P + wδ(s') with w ~ Beta(1, n) is a draw from the new posterior. At the mean of w, that moves
the pair's Q-value towards r + γV(s') by 1/(n + 1).
"""

from typing import Any, NamedTuple

import numpy as np

from posterity._core.jit import kernel
from posterity.agents.learner import IS_STALE, ModelLearner, keep_time, planning_discount
from posterity.mdp.tabular import Tabular
from posterity.mdp.trajectories import Transition
from posterity.posteriors.counts import STEPS, VISITS, Arrays, Counts
from posterity.posteriors.tabular import RunningPosterior

LEAST_PAIRS = 1000  # below which every draw is made when it is due
_PAIRS_DRAWN_A_STEP = 100  # at most, on average, apart from the draws that begin episodes


class RevisedDraw(NamedTuple):
    policy: np.ndarray
    solver: Any  # the rule that draws and solves, with the same `policy`, and `values`
    q: np.ndarray  # [s, a], and −∞ where not allowed
    next_draw: np.ndarray  # one number: the first step at which one may be made in mid-episode

    def plan(self, posterior: RunningPosterior, rng: np.random.Generator) -> None:
        self.solver.plan(posterior, rng)
        discount = planning_discount(self.solver.discount, posterior.counts)
        _write_q(posterior.model, discount, self.solver.values, self.q)
        self.next_draw[0] = posterior.counts.totals[STEPS] + self.q.size // _PAIRS_DRAWN_A_STEP


def revised_draw(solver: Any, actions: int) -> RevisedDraw:
    q = np.zeros((len(solver.values), actions))
    return RevisedDraw(solver.policy, solver, q, np.zeros(1, np.int64))


class IncrementalLearner(ModelLearner):
    def observe(self, transition: Transition) -> bool:
        was_stale = self.progress[IS_STALE]
        keep_time(self.schedule, self.horizon, self.progress, transition)
        needs_service, counts = self.posterior.update(transition), self.posterior.counts
        goes_on = not (transition.terminated or transition.truncated)
        is_early = counts.totals[STEPS] < self.rule.next_draw[0]
        if self.progress[IS_STALE] > was_stale and goes_on and is_early:
            _revise(self.rule, counts, transition)
            self.progress[IS_STALE] = 0
        return needs_service

    def working_state(self) -> Arrays:
        return super().working_state() | {"q": self.rule.q, "next_draw": self.rule.next_draw}


@kernel
def _write_q(model: Tabular, discount: float, values: np.ndarray, q: np.ndarray) -> None:
    states, actions = q.shape
    for state in range(states):
        for action in range(actions):
            later = discount * model.rows.expect(state * actions + action, values)
            is_allowed = model.allowed[state, action]
            q[state, action] = model.rewards[state, action] + later if is_allowed else -np.inf


@kernel(inline=True)
def _revise(rule: RevisedDraw, counts: Counts, transition: Transition) -> None:
    state, action, reward, successor, _, _ = transition
    q, policy = rule.q, rule.policy[0]
    later = q[successor, policy[successor]] if policy[successor] >= 0 else 0.0
    target = reward + planning_discount(rule.solver.discount, counts) * later
    visits = counts.pairs[state * counts.actions + action, VISITS]
    q[state, action] += (target - q[state, action]) / (visits + 1)
    for other in range(counts.actions):
        if q[state, other] > q[state, policy[state]]:
            policy[state] = other
