"""One draw of a mixed-effects posterior: the population's response to treatment, and its values.

Contexts come from outside and rewards are linear in the doses, so the value of a policy of the
context and the step has a closed form, and needs no simulation.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from posterity._core.types import Label, PolicyLike
from posterity.mdp.columns import ColumnSpace
from posterity.mdp.continuous import Policy, chooser
from posterity.mdp.trajectories import Trajectories
from posterity.posteriors.mixed.allocation import DECAYS, MEMORIES, Scaling
from posterity.posteriors.mixed.terms import EFFECTS, Centres, Terms

_CONTEXTS = 1000  # of those seen, that stand for them all
_SWEEPS = 8


@dataclass(frozen=True, eq=False)
class Population:
    """What all draws share: the contexts that subjects meet, and the terms' means."""

    terms: Terms
    centres: Centres
    seen: Trajectories

    @cached_property
    def sample(self) -> Trajectories:
        rows = np.random.default_rng(0).permutation(self.seen.size)
        return self.seen.rows(rows[:_CONTEXTS])

    @cached_property
    def regressors(self) -> np.ndarray:
        """`[context, 1 and each feature]`."""
        return _regressors(self.centres.scaling, self.sample.states)

    @cached_property
    def baseline(self) -> np.ndarray:
        """`[term]`: the mean of each that is not an effect of treatment."""
        rows = np.flatnonzero(~np.isnan(self.seen.rewards))
        means = self.terms.values(self.seen, rows)[0][:-1].mean(axis=1)
        means[self.terms.among(*EFFECTS)] = 0
        return means

    def usage(self, choices: np.ndarray) -> np.ndarray:
        """`[step, action but the first, regressor]`: its mean where the action is taken, or else 0.

        `choices` is `[step, context]`. Where there was no choice, the first action is taken.
        """
        assert self.sample.action_probabilities is not None
        weights = (self.sample.action_probabilities[:, :1] < 1) * self.regressors / self.sample.size
        actions = range(1, len(self.terms.space.actions))
        return np.stack([(choices == action) @ weights for action in actions], axis=1)

    def usage_of(self, policy: PolicyLike | Label, steps: int) -> np.ndarray:
        choose = chooser(self.terms.space, policy)
        return self.usage(np.array([choose(self.sample.states, step) for step in range(steps)]))


@dataclass(frozen=True, eq=False, repr=False)
class EffectPolicy(Policy):
    """Takes the action whose effect in the context most exceeds its cost at that step."""

    space: ColumnSpace
    scaling: Scaling
    effects: np.ndarray  # [action but the first, regressor]
    costs: np.ndarray  # [step, action but the first]

    def choose(self, states: np.ndarray, stage: Any) -> np.ndarray:
        costs = self.costs[np.minimum(stage, len(self.costs) - 1)]
        gains = _regressors(self.scaling, states) @ self.effects.T - costs[..., None, :]
        return np.where(gains.max(axis=-1) > 0, 1 + gains.argmax(axis=-1), 0)


@dataclass(frozen=True, eq=False, repr=False)
class ResponseModel:
    """How the average subject responds, with a coefficient for each standardised term."""

    population: Population
    coefficients: np.ndarray

    def value(self, usage: np.ndarray, discount: float) -> float:
        """The expected total reward of a new subject, under a policy with this `usage`."""
        population, centres = self.population, self.population.centres
        usage = usage - centres.shares[1:, None] * population.regressors.mean(axis=0)
        rates = usage[..., 0].sum(axis=1)
        rewards = (
            population.baseline @ self.coefficients
            + (usage * self._effects).sum(axis=(1, 2))
            + (usage[..., 0] * self._fading(len(usage))).sum(axis=1)
            + (self._doses(rates) * self._dose_slopes(rates)).sum(axis=1)
        )
        return float(discount ** np.arange(len(usage)) @ rewards)

    def plan(self, steps: int, discount: float) -> tuple[EffectPolicy, float]:
        """The best policy that was found, and its value.

        Each sweep prices a treatment by what it does to later rewards, under the mean of the
        policies so far, and takes the best actions at that price (Frank and Wolfe 1956).
        """
        population, centres = self.population, self.population.centres
        rates, found = np.zeros(steps), []
        for sweep in range(_SWEEPS):
            later = _smoothed(self._dose_slopes(rates)[::-1], discount)[::-1].sum(axis=1)
            now = self._doses(rates) @ self._of("habituation")
            costs = -(now + later)[:, None] - self._fading(steps)
            policy = EffectPolicy(population.terms.space, centres.scaling, self._effects, costs)
            usage = population.usage(policy.choose(population.sample.states, np.arange(steps)))
            found.append((policy, self.value(usage, discount)))
            treated = usage[..., 0].sum(axis=1) - centres.shares[1:].sum()
            rates += (treated - rates) / (sweep + 1)
        return max(found, key=lambda pair: pair[1])

    def effects(self, steps: Trajectories) -> np.ndarray:
        """Of each step's action on its own reward, at the average dose and time."""
        gains = _regressors(self.population.centres.scaling, steps.states) @ self._effects.T
        return np.where(steps.actions > 0, gains[range(steps.size), steps.actions - 1], 0)

    def _of(self, group: str) -> np.ndarray:
        return self.coefficients[self.population.terms.at[group]]

    @cached_property
    def _effects(self) -> np.ndarray:
        main = self._of("effect")
        return np.column_stack([main, self._of("moderator").reshape(len(main), -1)])

    def _fading(self, steps: int) -> np.ndarray:
        return np.outer(self.population.centres.times(np.arange(steps)), self._of("fading"))

    # Rates of treatment `[step]`, and doses, are centred as the terms are.
    def _doses(self, rates: np.ndarray) -> np.ndarray:
        centres = self.population.centres
        treated = np.tile(rates[:, None] + centres.shares[1:].sum(), len(MEMORIES))
        return _smoothed(treated, 1.0) - centres.doses

    def _dose_slopes(self, rates: np.ndarray) -> np.ndarray:
        return self._of("dose") + np.outer(rates, self._of("habituation"))

    def __repr__(self) -> str:
        return f"ResponseModel({self.population.terms.space})"


def _regressors(scaling: Scaling, contexts: np.ndarray) -> np.ndarray:
    return np.column_stack([np.ones(len(contexts)), scaling.features(contexts)])


def _smoothed(values: np.ndarray, discount: float) -> np.ndarray:
    """`[step, memory]`: the earlier `values`, weighted as in a dose and discounted."""
    from scipy.signal import lfilter

    return np.transpose(
        [
            lfilter([0, discount * (1 - decay)], [1, -discount * decay], column)
            for decay, column in zip(DECAYS, values.T, strict=True)
        ]
    )
