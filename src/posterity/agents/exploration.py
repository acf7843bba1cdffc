"""ε-greedy exploration (Li and Laber's Algorithm 1), which wraps any learner."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from posterity._core.blas import one_blas_thread
from posterity._core.errors import InputError, finite_number, probability
from posterity.mdp.policies import with_exploration
from posterity.mdp.spaces import FiniteSpace, StateSpace

_STRETCH = 16_384  # steps whose rates are worked out at a time; a power of 2
_NUMBER = r"\d*\.?\d+(?:e-?\d+)?"
_DECAY = re.compile(
    rf"(?:(?P<over>{_NUMBER})/t|(?:(?P<times>{_NUMBER})\*)?t(?:\^|\*\*)\(?-(?P<power>{_NUMBER})\)?)"
)


@dataclass(frozen=True)
class _Power:
    scale: float
    power: float


@dataclass(frozen=True)
class Exploration:
    """δ_t, the probability of a uniformly random action at step t = 1, 2, …"""

    rule: _Power | Callable[[int], float]

    @classmethod
    def of(cls, rule: Any) -> "Exploration":
        """From a number, text such as "1/t", "t^-0.25" or "2*t^-0.5", or a function of t."""
        if callable(rule):
            return cls(lambda step: rule(step))  # hashed by identity, whatever `rule` is
        if not isinstance(rule, str):
            return cls(_Power(probability("exploration", rule), 0.0))
        written = _DECAY.fullmatch(rule.replace(" ", "").lower())
        if not written:
            raise InputError(
                f"Cannot read exploration={rule!r}. Give a probability, 1/t, t^-0.25, 2*t^-0.5, or "
                "a function of t."
            )
        scale = written["over"] or written["times"] or 1
        return cls(_Power(float(scale), float(written["power"] or 1)))

    def rates(self, first: int, count: int) -> np.ndarray:
        """δ_t for `count` steps from t = `first`. One above 1 counts as 1."""
        if isinstance(self.rule, _Power):
            rates = (
                self.rule.scale * np.arange(first, first + count, dtype=float) ** -self.rule.power
            )
        else:
            steps = range(first, first + count)
            rates = np.array([finite_number(f"exploration({t})", self.rule(t)) for t in steps])
        if (rates < 0).any():
            raise InputError(f"exploration({first + (rates < 0).argmax()}) is negative.")
        return np.minimum(rates, 1.0)

    def wrap(
        self, learner: Any, space: StateSpace, steps: int, *, compiled: bool = True
    ) -> "EpsilonGreedy":
        """For a learner that has observed `steps` steps.

        Compiled code cannot call a user's function, so only for that is it called in advance.
        """
        if compiled or isinstance(self.rule, _Power):
            rates = _stretch_of_rates(self, steps // _STRETCH)
        else:
            rates = self.rates(steps + 1, 1)
        if isinstance(space, FiniteSpace):
            kind, allowed = EpsilonGreedy, space.allowed
        else:
            kind, allowed = CohortEpsilonGreedy, np.ones((1, len(space.actions)), bool)
        choices = np.argsort(~allowed, axis=1, kind="stable")
        return kind(learner, choices, allowed.sum(axis=1), rates, np.array([steps]))


NO_EXPLORATION = Exploration.of(0)


@lru_cache(maxsize=64)
def _stretch_of_rates(exploration: Exploration, stretch: int) -> np.ndarray:
    return exploration.rates(stretch * _STRETCH + 1, _STRETCH)


class EpsilonGreedy(NamedTuple):
    """The coin comes first, so a step that explores draws and solves nothing."""

    learner: Any
    choices: np.ndarray  # [s, a]: each state's allowed actions, then the others
    choice_counts: np.ndarray
    rates: np.ndarray  # for the current stretch of steps, whose length is a power of 2
    observed: np.ndarray  # one number: the steps so far

    def act(self, state: Any, rng: np.random.Generator) -> Any:
        if rng.random() < self.rates[self.observed.item() & (len(self.rates) - 1)]:
            return int(self.choices[state, int(rng.random() * self.choice_counts[state])])
        return self.learner.act(state, rng)

    def observe(self, transition: Any) -> bool:
        observed = self.observed.item() + 1
        self.observed[0] = observed
        return self.learner.observe(transition) or observed & (len(self.rates) - 1) == 0

    @property
    def steps(self) -> int:
        return self.observed.item()

    @property
    def rate(self) -> float:
        """The probability of exploring at the coming step."""
        return self.rates[self.steps % len(self.rates)]

    def probabilities(self, state: Any, draws: int | None) -> np.ndarray:
        greedy = self.learner.probabilities(state, draws) if self.rate < 1 else 0.0
        return with_exploration(greedy, self.rate, self._allowed(state))

    def _allowed(self, state: Any) -> np.ndarray:
        return self.choices[state].argsort() < self.choice_counts[state]


class CohortEpsilonGreedy(EpsilonGreedy):
    """Each subject has a coin of its own. All explore until the learner is ready to plan."""

    @one_blas_thread
    def act(self, state: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        explores = rng.random(len(state)) < self.rate
        random = rng.integers(self.choices.size, size=len(state))
        return (
            random if explores.all() else np.where(explores, random, self.learner.act(state, rng))
        )

    @property
    def rate(self) -> float:
        return super().rate if getattr(self.learner, "is_ready", True) else 1.0

    def _allowed(self, state: np.ndarray) -> np.ndarray:
        return np.ones((len(state), self.choices.size), bool)


def greedy_part(learner: Any) -> Any:
    """The learner inside any exploration."""
    return getattr(learner, "learner", learner)
