"""One simulated run of a study with a context: its design, its updates and its analysis.

It takes the steps of `Study` with arrays in place of a database. Everyone who is enrolled has a
decision in each round, and rewards arrive before the next round.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from posterity.agents.exploration import Exploration
from posterity.mdp.trajectories import Trajectories
from posterity.offline.wcls import wcls
from posterity.posteriors.mixed.allocation import NO_DOSE, drawn_actions, next_dose
from posterity.posteriors.mixed.prior import MixedEffects
from posterity.posteriors.mixed.terms import Terms
from posterity.study.analysis import adjusted_for
from posterity.study.assignment import are_enough_waiting, fixed_shares, probabilities
from posterity.study.design import Design
from posterity.study.people import DECAY, People


class Calendar(NamedTuple):
    """When decisions are made."""

    per_day: int  # for each subject
    per_week: int | None  # subjects recruited; None for all at once

    def starts(self, subjects: int) -> np.ndarray:
        """The round of each subject's first decision."""
        return np.arange(subjects) // (self.per_week or subjects) * 7 * self.per_day


class Findings(NamedTuple):
    """Of one run. Each is `[action but the first]`, and NaN where the analysis withheld it."""

    estimate: np.ndarray
    se: np.ndarray
    low: np.ndarray
    high: np.ndarray
    shift: np.ndarray  # of the true effect, where probabilities of success had to be clipped


@dataclass(eq=False)
class Trial:
    """A design meets some people. Its arrays are `[subject, step, …]`.

    Attributes:
        effects: each action's true effect on the next reward.
        uniforms: two sets of numbers between 0 and 1: to draw actions, and binary rewards.
    """

    design: Design
    calendar: Calendar
    people: People
    effects: np.ndarray
    burden: float
    is_binary: bool
    uniforms: np.ndarray

    def run(self, adapts: bool) -> float:
        """Return the mean gain in reward over never treating. If not `adapts`, it is uniform."""
        people, (subjects, decisions, count) = self.people, self.effects.shape
        self.actions = np.zeros((subjects, decisions), int)
        self.rewards = np.full((subjects, decisions), np.nan)
        self.probabilities, self.shifts = np.zeros((2, *self.effects.shape))
        doses, burdens = np.tile(NO_DOSE, (subjects, 1)), np.zeros(subjects)
        starts, gain, known, waiting = self.calendar.starts(subjects), 0.0, 0, 0
        if adapts:
            self._update(starts < 0)
        for clock in range(starts[-1] + decisions):
            who = np.flatnonzero((starts <= clock) & (clock < starts + decisions))
            if adapts and len(who) and self._is_update_due(clock, waiting, known):
                self._update(clock - starts)
                known, waiting = known + waiting, 0
            at = who, clock - starts[who]
            chances = np.full((len(who), count), 1 / count)
            if adapts:
                chances = self._probabilities(*at, doses[who])
            chances[~people.available[at]] = np.eye(count)[0]
            actions = drawn_actions(chances, self.uniforms[0][at])
            untreated = people.untreated[at][:, None]
            means = untreated + self.effects[at] - self.burden * burdens[who, None]
            if self.is_binary:
                self.shifts[at] = means.clip(0, 1) - means
                means = means.clip(0, 1)
            rewards = means[range(len(who)), actions]
            rewards = self.uniforms[1][at] < rewards if self.is_binary else rewards
            self.actions[at], self.probabilities[at] = actions, chances
            self.rewards[at] = np.where(people.reported[at], rewards, np.nan)
            gain += (chances * (means - untreated)).sum()
            waiting += people.reported[at].sum()
            doses[who] = next_dose(doses[who], actions)
            burdens[who] += (1 - DECAY) * ((actions > 0) - burdens[who])
        return gain / self.actions.size

    def findings(self) -> Findings:
        """What `Study.effects` would say, after `run`."""
        at = np.nonzero(self.people.available & self.people.reported)
        actions, contexts, controls = self.actions[at], self.people.contexts[at], None
        if len(actions) and adjusted_for(self.design, len(self.actions)):
            features = Terms(self.design.space).scaling(contexts[:0]).raw(contexts)
            controls = np.hstack([np.nan_to_num(features), np.isnan(contexts)])
        chosen, count = self.probabilities[(*at, actions)], self.effects.shape[-1]
        found = wcls(self.rewards[at], actions, chosen, at[0], controls, action_count=count)
        shifts = self.shifts[at].sum(axis=0) / max(len(actions), 1)
        columns = np.array([found.estimate, found.se, found.low, found.high])[..., 0]
        return Findings._make((*columns, shifts[1:] - shifts[0]))

    def _is_update_due(self, clock: int, waiting: int, known: int) -> bool:
        """A study that is updated by hand is taken to be updated each night."""
        if (rule := self.design.document["update_every"]) == "manual":
            return bool(waiting) and clock % self.calendar.per_day == 0
        return are_enough_waiting(rule, waiting, known)

    def _update(self, taken: np.ndarray) -> None:
        """Learn from the number of decisions that each subject has `taken`."""
        design = self.design
        who, steps = at = np.nonzero(np.arange(self.actions.shape[1]) < taken[:, None])
        contexts, ends = self.people.contexts[at], np.zeros(len(who), bool)
        seen = Trajectories(
            design.space, contexts, self.actions[at], self.rewards[at], contexts, ends
        )
        posterior = MixedEffects(**design.document["prior"]).posterior(design.task)
        posterior.add(
            replace(seen, subjects=who, steps=steps, action_probabilities=self.probabilities[at])
        )
        self._allocation = posterior.allocation()
        exploration = Exploration.of(design.document["exploration"])
        self._exploration = exploration.rates(posterior.transitions + 1, 1).item()

    def _probabilities(self, who: np.ndarray, steps: np.ndarray, doses: np.ndarray) -> np.ndarray:
        design, (floor, ceiling) = self.design, self.design.limits
        contexts = self.people.contexts[who, steps]
        chances = self._allocation.probabilities(who, steps, contexts, doses, floor.min())
        is_beyond = ((chances < floor) | (chances > ceiling)).any(axis=1)
        for row in np.flatnonzero(is_beyond | (self._exploration > 0)):
            shares = chances[row].tolist()
            chances[row] = probabilities(design, "posterior", shares, self._exploration, b"")
        if (is_new := steps < design.document.get("burn_in", 0)).any():
            shares = fixed_shares(design, "burn-in", b"")
            chances[is_new] = probabilities(design, "burn-in", shares, 0, b"")
        return chances
