"""One simulated run of a study: its design, its updates and its analysis.

It takes the steps of `Study` with arrays in place of a database. Everyone who is enrolled has a
decision in each round, and rewards arrive before the next round.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np

from posterity.mdp.objectives import UntilTerminal
from posterity.mdp.trajectories import Trajectories
from posterity.offline.wcls import wcls
from posterity.posteriors.mixed.allocation import NO_DOSE, drawn_actions, next_dose
from posterity.posteriors.mixed.terms import Terms
from posterity.study.analysis import adjusted_for
from posterity.study.assignment import (
    Policy,
    Situation,
    Source,
    are_enough_waiting,
    fixed_shares,
    probabilities,
)
from posterity.study.design import Design, to_doubles
from posterity.study.learning import News, draft
from posterity.study.people import DECAY, People

ENDING = 0.1  # the chance that a step ends its episode, in a design that has endings
_BARRED = 0.05  # of the decisions: an action that was impossible in more cannot be compared

Places = tuple[np.ndarray, np.ndarray]
"""Some decisions: their subjects, and how many decisions each had before."""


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
    shift: np.ndarray  # of the true effect, where rewards had to be kept within bounds


@dataclass(frozen=True, kw_only=True)
class _Simulated(News):
    """Every step so far, from arrays and not from a store."""

    seen: Trajectories

    def steps(self) -> Trajectories:
        return self.seen

    def every_step(self) -> Trajectories:
        return self.seen

    def censored_steps(self) -> Trajectories:
        return self.seen.rows(slice(0))


@dataclass(eq=False)
class Trial(ABC):
    """A design meets some people. Its arrays are `[subject, step, …]`.

    Attributes:
        effects: each action's true effect on the next reward.
        uniforms: sets of numbers between 0 and 1: to draw actions, binary rewards and endings.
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
        self._begin()
        bounds = (0, 1) if self.is_binary else self.design.document["reward_bounds"]
        starts, burdens = self.calendar.starts(subjects), np.zeros(subjects)
        gain, known, waiting = 0.0, 0, 0
        if adapts:
            self._update(starts < 0, 0)
        for clock in range(starts[-1] + decisions):
            if not len(who := np.flatnonzero((starts <= clock) & (clock < starts + decisions))):
                continue
            if adapts and self._is_update_due(clock, waiting, known):
                self._update(clock - starts, self._policy.version.id + 1)
                known, waiting = known + waiting, 0
            at = who, clock - starts[who]
            allowed, is_away = self._allowed(at), ~people.available[at]
            chances = self._chances(at) if adapts else allowed / allowed.sum(axis=1, keepdims=True)
            chances[is_away] = np.eye(count)[allowed[is_away].argmax(axis=1)]
            actions = drawn_actions(chances, self.uniforms[0][at])
            untreated = people.untreated[at][:, None]
            unbounded = untreated + self.effects[at] - self.burden * burdens[who, None]
            means = unbounded.clip(*bounds)
            rewards = means[range(len(who)), actions]
            rewards = self.uniforms[1][at] < rewards if self.is_binary else rewards
            self.actions[at], self.probabilities[at] = actions, chances
            self.rewards[at] = np.where(people.reported[at], rewards, np.nan)
            self.shifts[at] = means - unbounded
            gain += (chances * (means - untreated.clip(*bounds))).sum()
            waiting += people.reported[at].sum()
            burdens[who] += (1 - DECAY) * ((actions > 0) - burdens[who])
            self._advance(at)
        return gain / self.actions.size

    def findings(self) -> Findings:
        """What `Study.effects` would say, after `run`."""
        has_choice = self.probabilities.max(axis=-1) < 1
        at: Any = np.nonzero(has_choice & self.people.reported)
        actions, controls = self.actions[at], None
        if len(actions) and adjusted_for(self.design, len(self.actions)):
            controls = self._controls(at)
        chosen, count = self.probabilities[(*at, actions)], self.effects.shape[-1]
        found = wcls(self.rewards[at], actions, chosen, at[0], controls, action_count=count)
        if count > 2 and (self.probabilities[at] == 0).sum(axis=0).max() > _BARRED * len(actions):
            found = found.withheld((count - 1, 1), "The actions were not tried in like cases.")
        shifts = self.shifts[at].sum(axis=0) / max(len(actions), 1)
        columns = np.array([found.estimate, found.se, found.low, found.high])[..., 0]
        return Findings._make((*columns, shifts[1:] - shifts[0]))

    def _is_update_due(self, clock: int, waiting: int, known: int) -> bool:
        """A study that is updated by hand is taken to be updated each night."""
        if (rule := self.design.document["update_every"]) == "manual":
            return bool(waiting) and clock % self.calendar.per_day == 0
        return are_enough_waiting(rule, waiting, known)

    def _update(self, taken: np.ndarray, number: int) -> None:
        """Make version `number`, from as many decisions as each subject has `taken`."""
        seen = self._seen(np.arange(self.actions.shape[1]) < taken[:, None])
        news = _Simulated(cast(Any, None), self.design, {}, seen=seen)
        self._policy = Policy(self.design, *draft(news, number)[:2])

    def _allowed(self, at: Places) -> np.ndarray:
        """`[decision, action]`."""
        return np.ones(self.effects[at].shape, bool)

    def _controls(self, at: Places) -> np.ndarray:
        """`[decision, term]`, that the analysis adjusts for."""
        contexts = self.people.contexts[at]
        features = Terms(self.design.as_context).scaling(contexts[:0]).raw(contexts)
        return np.hstack([np.nan_to_num(features), np.isnan(contexts)])

    @abstractmethod
    def _begin(self) -> None:
        """Put every subject at their start."""

    @abstractmethod
    def _chances(self, at: Places) -> np.ndarray:
        """`[decision, action]`, under the version in force."""

    @abstractmethod
    def _advance(self, at: Places) -> None:
        """Move subjects on, past these decisions."""

    @abstractmethod
    def _seen(self, is_made: np.ndarray) -> Trajectories:
        """The steps that an update learns from."""


class ContextTrial(Trial):
    """Of a design with a context. Each subject has their doses."""

    def _begin(self) -> None:
        self._doses = np.tile(NO_DOSE, (len(self.actions), 1))

    def _chances(self, at: Places) -> np.ndarray:
        design, (floor, ceiling), (who, steps) = self.design, self.design.limits, at
        allocation, exploration = self._policy.allocation, self._policy.version.exploration
        contexts = self.people.contexts[at]
        chances = allocation.probabilities(who, steps, contexts, self._doses[who], floor.min())
        is_beyond = ((chances < floor) | (chances > ceiling)).any(axis=1)
        for row in np.flatnonzero(is_beyond | (exploration > 0)):
            shares = chances[row].tolist()
            chances[row] = probabilities(design, "posterior", shares, exploration, b"")
        if (is_new := steps < design.document.get("burn_in", 0)).any():
            shares = fixed_shares(design, "burn-in", b"")
            chances[is_new] = probabilities(design, "burn-in", shares, 0, b"")
        return chances

    def _advance(self, at: Places) -> None:
        self._doses[at[0]] = next_dose(self._doses[at[0]], self.actions[at])

    def _seen(self, is_made: np.ndarray) -> Trajectories:
        who, steps = at = np.nonzero(is_made)
        contexts, ends = self.people.contexts[at], np.zeros(len(who), bool)
        taken = contexts, self.actions[at], self.rewards[at], contexts, ends
        known = {"subjects": who, "steps": steps, "action_probabilities": self.probabilities[at]}
        return Trajectories(self.design.space, *taken, **known)


class StateTrial(Trial):
    """Of a design with states. A subject whose episode ends starts another.

    Attributes:
        states, stages: before each decision and after the last: the encoded state, and the place
            within the horizon.
        ends: whether each step terminates its episode.
    """

    def _begin(self) -> None:
        design, space, contexts = self.design, self.design.space, self.people.contexts
        self._values = np.concatenate([contexts, contexts[:, :1]], axis=1)
        self.stages = np.zeros(self._values.shape[:2], int)
        has_endings = isinstance(design.objective, UntilTerminal)
        if design.is_finite:
            self.states = self._values[..., 0].astype(int)
            has_endings |= space.terminal.any()
        else:  # before the study, the variables were as they are at its start, and no one treated
            lags = space.variables.lags
            untreated = np.full((*self.stages.shape, lags), space.codes[0])
            self.states = np.concatenate([*[self._values] * (1 + lags), untreated], axis=-1)
        self.ends = self.uniforms[2] < ENDING * has_endings

    def _allowed(self, at: Places) -> np.ndarray:
        if self.design.is_finite:
            return self.design.space.allowed[self.states[at]]
        return super()._allowed(at)

    def _chances(self, at: Places) -> np.ndarray:
        burn_in, chances = self.design.document.get("burn_in", 0), []
        columns = at[1].tolist(), self.stages[at].tolist(), self.states[at].tolist()
        for time, stage, state in zip(*columns, strict=True):
            source: Source = "burn-in" if time < burn_in else "posterior"
            situation = Situation(stage, state if self.design.is_finite else to_doubles(state))
            chances.append(self._policy.assignment(source, situation).probabilities)
        return np.array(chances)

    def _advance(self, at: Places) -> None:
        design, after, stages = self.design, (at[0], at[1] + 1), self.stages[at] + 1
        self.stages[after] = stages * (~self.ends[at] & (stages < design.horizon))
        if not design.is_finite:
            step = self.states[at], self.actions[at], self._values[after]
            self.states[after] = design.space.advance(*step)

    def _seen(self, is_made: np.ndarray) -> Trajectories:
        times, who = np.nonzero((is_made & self.people.available & self.people.reported).T)
        at = who, times
        space, after, ends = self.design.space, self.states[who, times + 1], self.ends[at]
        if self.design.is_finite:
            after[ends] = space.terminal.argmax() if space.terminal.any() else -1
        else:  # as stored, without its lags
            after = after[:, : len(space.variables.names)]
        taken = self.states[at], self.actions[at], self.rewards[at]
        return Trajectories(space, *taken, after, ends, steps=self.stages[at])

    def _controls(self, at: Places) -> np.ndarray:
        return super()._controls(at) if self.design.is_finite else self.states[at]
