"""The people of a simulated study: invented, or resampled from a pilot.

    reward = what it would be untreated + effect of the action − burden × dose

All chance is drawn before the study starts, so that designs meet the same people and the same luck.
In a design with states, the state takes the place of the context, and so no action moves it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from posterity._core.errors import InputError, finite_number
from posterity.mdp.columns import LARGEST
from posterity.mdp.labels import Labels
from posterity.posteriors.mixed.prior import MixedPosterior
from posterity.posteriors.mixed.terms import Terms
from posterity.study.design import Design

DECAY = 0.85  # of the dose that a burden acts through, which is none of the model's own
_PERSISTENCE = 0.5  # of a number in the context, from one decision to the next
_PERSON, _CONTEXT = 0.2, 0.2  # shares of the untreated reward's variance; the rest is noise
_MISSING_CONTEXT = 0.1
_MEAN_ROWS = 10  # that a pilot's rate of success counts for, against a subject's own rows


class People(NamedTuple):
    """Each array is `[subject, step, …]`."""

    contexts: np.ndarray  # as the study sees them
    features: np.ndarray  # that effects depend on, centred
    untreated: np.ndarray  # the reward or, if it is binary, its probability
    available: np.ndarray
    reported: np.ndarray  # whether the reward will be


@dataclass(frozen=True, eq=False)
class Invented:
    """Numbers in the context are standard normal, and its categories are equally likely."""

    design: Design
    mean: float  # of an untreated reward
    sd: float
    rate: float | None  # of success, if rewards are binary
    availability: float
    missing: float

    @cached_property
    def terms(self) -> Terms:
        return Terms(self.design.as_context)

    def describe(self) -> dict[str, Any]:
        traits = ("sd", "rate", "availability", "missing")
        return {"pilot": None} | {name: getattr(self, name) for name in traits}

    def draw(self, shape: tuple[int, int], rng: np.random.Generator) -> People:
        space = self.terms.space
        contexts = rng.standard_normal((*shape, len(space.variables.names)))
        for step in range(1, shape[1]):
            contexts[:, step] *= np.sqrt(1 - _PERSISTENCE**2)
            contexts[:, step] += _PERSISTENCE * contexts[:, step - 1]
        for at, name in enumerate(space.variables.names):
            if name in space.categories:
                contexts[..., at] = rng.integers(len(space.categories[name]), size=shape)
        if not self.design.has_context:
            contexts = self._as_states(contexts, rng)
        everyone = np.ones(shape, bool)
        features = _centred_features(self.terms, contexts, everyone)
        signal = features @ rng.standard_normal(features.shape[-1])
        level = np.sqrt(_CONTEXT) * signal / (signal.std() or 1)
        level += np.sqrt(_PERSON) * rng.standard_normal((shape[0], 1))
        if self.rate is None:
            noise = np.sqrt(1 - _PERSON - _CONTEXT) * rng.standard_normal(shape)
            untreated = self.mean + self.sd * (level + noise)
        else:
            untreated = self.rate + min(self.rate, 1 - self.rate) * np.tanh(level) / 2
        if self.design.has_context:
            contexts[rng.random(contexts.shape) < _MISSING_CONTEXT] = np.nan
        available, reported = rng.random((2, *shape))
        return People(
            contexts, features, untreated, available < self.availability, reported >= self.missing
        )

    def _as_states(self, contexts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """No finite state is terminal, and each variable keeps within its bounds."""
        space = self.design.space
        if self.design.is_finite:
            return rng.choice(np.flatnonzero(~space.terminal), contexts.shape).astype(float)
        low, high = space.bounds
        scales = np.where((low > -LARGEST) & (high < LARGEST), (high - low) / 6, 1)
        centres = np.clip(0, low + 3 * scales, high - 3 * scales)
        return (centres + scales * contexts).clip(low, high)


@dataclass(frozen=True, eq=False)
class Resampled:
    """Each person repeats a pilot subject's contexts, availability and rewards, less any effect."""

    pilot: MixedPosterior

    @property
    def terms(self) -> Terms:
        return self.pilot.terms

    @cached_property
    def rate(self) -> float | None:
        rewards = self.pilot.seen.rewards[self.rows.reported]
        return float(rewards.mean()) if np.isin(rewards, (0, 1)).all() else None

    @cached_property
    def sd(self) -> float:
        return float(self.pilot.seen.rewards[self.rows.reported].std())

    @property
    def heterogeneity(self) -> float:
        """The largest standard deviation of an action's effect between the pilot's subjects."""
        fitted = self.pilot.fitted
        return fitted.rewards[1] * fitted.coefficients.subject_sds[self.terms.at["effect"]].max()

    def describe(self) -> dict[str, Any]:
        shares = {
            "availability": self.rows.available.mean(),
            "missing": 1 - self.rows.reported.mean(),
        }
        return {"pilot": len(self.pilot.fitted.subjects), "sd": self.sd, "rate": self.rate} | shares

    @cached_property
    def rows(self) -> People:
        """The pilot's own, in one dimension."""
        seen: Any = self.pilot.seen
        available, reported = seen.action_probabilities[:, 0] < 1, ~np.isnan(seen.rewards)
        if not (available & reported).any():
            raise InputError("The pilot has no reward from a time when a subject was available.")
        untreated = np.nan_to_num(seen.rewards - self.pilot.mean().effects(seen))
        features = _centred_features(self.terms, seen.states, available & reported)
        return People(seen.states, features, untreated, available, reported)

    def draw(self, shape: tuple[int, int], rng: np.random.Generator) -> People:
        seen: Any = self.pilot.seen
        _, starts, index, lengths = np.unique(seen.subjects, True, True, True)
        rows = self.rows
        if self.rate is not None:
            mean = rows.untreated[rows.reported].mean()
            totals = np.bincount(index, rows.untreated) + _MEAN_ROWS * mean
            rates = totals / (np.bincount(index, rows.reported) + _MEAN_ROWS)
            rows = rows._replace(untreated=rates[index])
        chosen = rng.integers(len(starts), size=(shape[0], 1))
        at = starts[chosen] + np.arange(shape[1]) % lengths[chosen]
        return People(*(column[at] for column in rows))


def _centred_features(terms: Terms, contexts: np.ndarray, counted: np.ndarray) -> np.ndarray:
    """In the user's units, with a mean of 0 over the rows `counted`. A missing one is 0."""
    raw = np.ma.masked_invalid(terms.scaling(contexts[counted][:0]).raw(contexts))
    return np.ma.filled(raw - raw[counted].mean(axis=0), 0)


@dataclass(frozen=True, eq=False)
class Response:
    """What treatment truly does.

    Attributes:
        coefficients: `[action but the first, 1 and each feature]`.
        heterogeneity: the standard deviation of an action's effect between subjects.
        burden: what one treatment takes from all later rewards together.
    """

    coefficients: np.ndarray
    heterogeneity: float = 0.0
    burden: float = 0.0

    @staticmethod
    def names(terms: Terms) -> list[str]:
        """Of the coefficients, row by row."""
        return [terms.names[at] for at in terms.of_advantage[:, : 1 + len(terms.features)].flat]

    @staticmethod
    def coefficients_of(terms: Terms, effect: float | Mapping[str, float]) -> np.ndarray:
        """From one effect for every treatment, or from some by the name of their term."""
        by_term = (
            effect if isinstance(effect, Mapping) else dict.fromkeys(terms.groups["effect"], effect)
        )
        names = Labels("term", Response.names(terms))
        numbers = np.zeros((len(terms.space.actions) - 1, 1 + len(terms.features)))
        for name, number in by_term.items():
            numbers.flat[names.find(str(name))] = finite_number("effect", number)
        return numbers

    @property
    def is_null(self) -> bool:
        return not (self.coefficients.any() or self.heterogeneity or self.burden)

    def null(self) -> "Response":
        """No action does anything, to anyone, now or later."""
        return Response(0 * self.coefficients)

    def draw(self, people: People, rng: np.random.Generator) -> np.ndarray:
        """`[subject, step, action]`: each one's effect on the next reward."""
        own = rng.standard_normal((len(people.features), 1, len(self.coefficients)))
        effects = self.coefficients[:, 0] + people.features @ self.coefficients[:, 1:].T
        return np.pad(effects + self.heterogeneity * own, ((0, 0), (0, 0), (1, 0)))
