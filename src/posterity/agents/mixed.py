"""Acting on a mixed-effects posterior, as a study does.

Within an episode each row of the cohort is the same subject at every step. One that terminates
leaves the cohort, and each new episode has new subjects.
"""

from dataclasses import replace
from typing import Any, Self

import numpy as np

from posterity._core.errors import InputError
from posterity.agents.cohort import CohortLearner
from posterity.agents.exploration import Exploration
from posterity.agents.learner import IS_STALE, STAGE
from posterity.mdp.spaces import StateSpace
from posterity.mdp.trajectories import CohortStep
from posterity.posteriors.mixed.allocation import NO_DOSE, drawn_actions, next_dose
from posterity.posteriors.mixed.prior import MixedPosterior

EXPLORATION = Exploration.of(0.2)  # with two actions, the floor of 0.1 that is usual in trials
_GROWTH = 1.05  # of the data, after which it refits whatever the schedule


class Cohort:
    """The subjects of this episode, with their doses and the allocation in force."""

    def __init__(self, posterior: MixedPosterior) -> None:
        """Those of the posterior's subjects whose episode has not ended carry on."""
        seen: Any = posterior.seen
        self.subjects = np.setdiff1d(seen.subjects, seen.subjects[seen.terminated | seen.truncated])
        self.doses, self.step = np.tile(NO_DOSE, (len(self.subjects), 1)), 0
        live = seen.rows(np.isin(seen.subjects, self.subjects))
        for step in range(live.steps.max(initial=-1) + 1):
            now = live.rows(live.steps == step)
            rows = self.subjects.searchsorted(now.subjects)
            self.doses[rows], self.step = next_dose(self.doses[rows], now.actions), step + 1
        self.exploration = EXPLORATION
        self.refit(posterior)

    def refit(self, posterior: MixedPosterior) -> None:
        self.allocation, self.unfitted, self.fitted = posterior.allocation(), 0, posterior.seen.size

    def members(self, count: int, first_new: int) -> tuple[np.ndarray, int, np.ndarray]:
        """The subjects, step and doses of `count` rows."""
        if not len(self.subjects):
            return first_new + np.arange(count), 0, np.tile(NO_DOSE, (count, 1))
        if count != len(self.subjects):
            raise InputError(
                f"This episode has {len(self.subjects)} subjects left, so give a row for each, in "
                f"the same order, and not {count}. For subjects who come and go, use a Study."
            )
        return self.subjects, self.step, self.doses


class MixedLearner(CohortLearner):
    """Its `rule` is a `Cohort`. It explores by itself, since the model needs the probabilities."""

    def exploring(self, exploration: Exploration | None, space: StateSpace) -> Self:
        self.rule.exploration = exploration or EXPLORATION
        return self

    def act(self, state: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return drawn_actions(self.probabilities(state, None), rng.random(len(state)))

    def probabilities(self, state: np.ndarray, draws: int | None) -> np.ndarray:
        cohort = self.rule
        subjects, step, doses = cohort.members(len(state), self.posterior.subject_count)
        floor = cohort.exploration.rates(self.steps + 1, 1)[0] / len(self.posterior.space.actions)
        return cohort.allocation.probabilities(
            subjects, np.full(len(state), step), state, doses, floor
        )

    def observe(self, transition: CohortStep) -> bool:
        cohort, rows = self.rule, transition.rows
        subjects, step, doses = cohort.members(rows.size, self.posterior.subject_count)
        probabilities = self.probabilities(rows.states, None)
        is_last = transition.truncated or self.progress[STAGE] + 1 == self.horizon
        leaves, truncated = rows.terminated | is_last, ~rows.terminated & is_last
        self.posterior.add(
            replace(
                rows, truncated=truncated, subjects=subjects, action_probabilities=probabilities
            )
        )
        cohort.subjects, cohort.step = subjects[~leaves], step + 1
        cohort.doses = next_dose(doses, rows.actions)[~leaves]
        cohort.unfitted += rows.size
        self.count_step(transition)
        if self.progress[IS_STALE] or cohort.fitted + cohort.unfitted >= _GROWTH * cohort.fitted:
            cohort.refit(self.posterior)
            self.schedule.restart()
            self.progress[IS_STALE] = 0
        return False
