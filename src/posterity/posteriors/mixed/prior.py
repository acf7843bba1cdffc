"""`MixedEffects`: a prior and its posterior, for many subjects who are each treated many times."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from posterity._core.arrays import mask, numeric
from posterity._core.blas import one_blas_thread
from posterity._core.errors import (
    InputError,
    credible_level,
    finite_number,
    positive_number,
    whole_number,
)
from posterity._core.memory import require_memory
from posterity._core.randomness import stream
from posterity._core.types import Action, Start, State
from posterity.mdp.columns import ColumnSpace
from posterity.mdp.labels import Labels, as_list
from posterity.mdp.objectives import discount_of, horizon_of
from posterity.mdp.task import Task
from posterity.mdp.trajectories import MAX_REWARD, Trajectories
from posterity.posteriors.counts import Arrays
from posterity.posteriors.mixed.allocation import MEMORIES, Allocation, later_weight
from posterity.posteriors.mixed.lasting import lasting_effect
from posterity.posteriors.mixed.mediation import mediated_effects
from posterity.posteriors.mixed.model import Population, ResponseModel
from posterity.posteriors.mixed.regression import Coefficients, Priors, fit
from posterity.posteriors.mixed.robust import Responses, responses, spread, winsorised
from posterity.posteriors.mixed.terms import EFFECTS, SIZES, Centres, Terms
from posterity.posteriors.posterior import Posterior, Prior
from posterity.posteriors.rewards import Rewards

DELAYS = np.array([0.5, 0.12, 0.2, 0.13, 0.05])  # prior probabilities: of none, then of each memory
MAX_TERMS = 600
_LEFT_OUT = 0.01  # the factor on the prior sd of a term that a model leaves out
_FEWEST_REWARDS = 10  # with less, their scale is unknown
_EXTRA_COLUMNS = ("subjects", "steps", "action_probabilities", "truncated")


@dataclass(frozen=True)
class MixedEffects(Prior):
    """Rewards depend on the context, the action and past treatment, and subjects differ.

    The first action is to do nothing, and the others treat. An action reaches later rewards through
    the subject's dose, which is the share of recent decisions that were treated, and through any
    clear effect on later contexts. If rewards drift in step with the treatments given, an effect
    that never fades counts too. How much subjects differ, which parts of the context matter, and
    whether and for how long a dose matters are all learned. Rewards may be binary, counts or
    continuous, on any scale.

    The arguments are optional. Each is by the name of a term, in the units of the reward and the
    context: "nudge" is that action's effect in the average context, and "nudge*steps" and
    "nudge*place=work" are how it changes. `Posterior.parameters` lists them all.

    Args:
        mean: prior means, which are otherwise 0.
        sd: prior standard deviations, which are otherwise learned.
        subject_sd: first guesses at how much a term differs between subjects.

    Example:
        >>> import numpy as np, posterity as po
        >>> rng, who = np.random.default_rng(0), np.arange(2000) % 20
        >>> steps, nudged = rng.normal(size=(2000, 1)), rng.integers(2, size=2000)
        >>> rewards = steps[:, 0] + 0.5 * nudged + rng.normal(size=2000)
        >>> actions = np.array(["wait", "nudge"])
        >>> posterior = po.Posterior(po.Variables("steps"), actions, prior=po.MixedEffects())
        >>> posterior.update(steps, actions[nudged], rewards, steps, subject=who)
        >>> effect = posterior.parameters().loc["rewards", "nudge"]
        >>> bool(effect.low < 0.5 < effect.high)
        True

    References:
        Tomkins, Liao, Klasnja and Murphy (2021) pool subjects by random effects, and Liao,
        Greenewald, Klasnja and Murphy (2020) charge an action for the dose that it adds.
    """

    mean: Mapping[str, float] = field(default_factory=dict)
    sd: Mapping[str, float] = field(default_factory=dict)
    subject_sd: Mapping[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        checks = {"mean": finite_number, "sd": positive_number, "subject_sd": positive_number}
        for name, check in checks.items():
            if not isinstance(given := getattr(self, name), Mapping):
                raise InputError(f'{name} is by term, such as {{"nudge": 0.1}}, not {given!r}.')
            checked = {str(term): check(f"The {name} of {term}", given[term]) for term in given}
            object.__setattr__(self, name, checked)

    @classmethod
    def from_pilot(cls, pilot: "MixedPosterior") -> Self:
        """The prior that a pilot's posterior suggests. It holds none of the pilot's rows.

        The pilot counts for half of its size, since the next study will not be quite the same.
        """
        pilot.require_rewards()
        found, terms, (_, scale) = pilot.fitted.coefficients, pilot.terms, pilot.fitted.rewards
        units = scale / terms.units(pilot.fitted.centres)
        sds = np.sqrt(2 * np.diag(found.covariance))
        known = [at for at in terms.among(*EFFECTS) if units[at]]

        def by_name(numbers: np.ndarray) -> dict[str, float]:
            return {terms.names[at]: numbers[at] * units[at] for at in known if at < len(numbers)}

        return cls(by_name(found.mean), by_name(sds), by_name(found.subject_sds))

    def posterior(self, task: Task[ColumnSpace], rewards: Rewards = None) -> "MixedPosterior":
        """The posterior before any data. The task's objective says how far ahead doses count."""
        if rewards is not None or task.terminal is not None:
            raise InputError(
                "MixedEffects learns the rewards itself, and has no terminal states. Leave out "
                "the options rewards and terminal."
            )
        return MixedPosterior.of(task, self)

    def priors(self, terms: Terms, units: np.ndarray) -> Priors:
        """For standardised terms, whose coefficients are the user's times `units`."""
        means, (sds, subject_sds) = np.zeros(len(units)), terms.sizes.copy()
        delayed = np.reshape(terms.among("habituation", "dose"), (2, -1))
        is_stated = np.zeros(len(units), bool)
        for numbers, given in ((means, self.mean), (sds, self.sd), (subject_sds, self.subject_sd)):
            for name, number in given.items():
                if np.isfinite(units[at := terms.names.index(name)]):
                    numbers[at] = number * units[at]
                    is_stated[at] |= numbers is sds
        # The models to average have no delayed effect, or one memory's.
        alternatives = np.ones((1 + len(MEMORIES), len(units)))
        alternatives[:, delayed] = _LEFT_OUT
        alternatives[1 + np.arange(len(MEMORIES)), delayed] = 1
        alternatives[:, np.isin(terms.names, [*self.mean, *self.sd])] = 1
        is_stated[delayed] = is_stated[terms.at["drift"]] = True
        subject_sds = subject_sds[: terms.varying]
        return Priors(means, sds, subject_sds, terms.group_of, ~is_stated, alternatives, DELAYS)


class Fitted(NamedTuple):
    coefficients: Coefficients  # of standardised terms, for standardised rewards
    centres: Centres
    rewards: tuple[float, float]  # their centre and scale
    subjects: np.ndarray  # those who have a reward, in the order of `coefficients`
    mediated: np.ndarray  # [action but the first, memory]: effects through later contexts
    lasting: float  # of a treatment on each later reward, or 0 unless that is probable


class MixedPosterior(Posterior):
    """It keeps every step that it has `seen`, and is fitted to them all when it is next asked."""

    task: Task[ColumnSpace]
    prior: MixedEffects
    _parts: tuple[Trajectories, ...]  # joined when they are next read

    def _begin(self, rewards: Any) -> None:
        self.terms, self._labels = Terms(self.space), dict[Any, int]()
        whole_number(
            "The number of terms (about twice the actions times the numbers and categories)",
            len(self.terms.names),
            most=MAX_TERMS,
        )
        self._parts = (self._completed(self.space.no_steps(), np.empty(0, int)),)
        self._lengths = np.zeros(0, int)  # [subject]: the next step of each
        effects = Labels("term", [self.terms.names[at] for at in self.terms.among(*EFFECTS)])
        effects.find_all([*self.prior.mean, *self.prior.sd])
        varying = effects[: len(self.terms.among("effect", "moderator"))]
        Labels("term", varying).find_all(list(self.prior.subject_sd))

    @property
    def seen(self) -> Trajectories:
        """Every step so far, in order of subject and then of time."""
        if len(self._parts) > 1:
            seen: Any = Trajectories.joined(self._parts)
            order = seen.subjects * self._lengths.max() + seen.steps
            is_ordered = (np.diff(order) > 0).all()
            self._parts = (seen if is_ordered else seen.rows(order.argsort(kind="stable")),)
        return self._parts[0]

    @property
    def visits(self) -> np.ndarray:
        seen = self.seen
        return np.bincount(seen.actions[~np.isnan(seen.rewards)], minlength=len(self.space.actions))

    @property
    def is_ready(self) -> bool:
        """Whether it has seen enough rewards to know their scale, and so to learn from them."""
        return bool(len(self.fitted.subjects))

    @property
    def subject_count(self) -> int:
        """One more than the highest index of a subject."""
        return len(self._lengths)

    def update(
        self,
        state: State,
        action: Action,
        reward: ArrayLike,
        next_state: State = None,
        terminated: ArrayLike = False,
        *,
        subject: Any = 0,
        available: ArrayLike = True,
        probabilities: ArrayLike | None = None,
    ) -> None:
        """Learn from one step, or from sequences of them. On an error, nothing is learned.

        Args:
            state: the context.
            action: the one that was delivered.
            reward: NaN where it is missing. The step then counts only towards the dose.
            next_state, terminated: not used, since the context comes from outside.
            subject: a label, or one for each step. Each subject's steps must come in order.
            available: False where there was no choice but the first action.
            probabilities: those with which each action might have been chosen, as `[action]` or
                `[step, action]`. Where they varied, give them: they guard against a wrong baseline.
        """
        rewards = numeric("reward", reward)
        is_missing = np.isnan(rewards)
        steps = self.space.trajectories(state, action, np.where(is_missing, 0, rewards), state)
        labels, shape = as_list(subject), (steps.size, len(self.space.actions))
        if len(labels) not in (1, steps.size):
            raise InputError(f"Give one subject, or one for each of the {steps.size} steps.")
        given = np.full(shape, 1 / shape[1]) if probabilities is None else probabilities
        given = numeric("probabilities", given)
        is_fit = given.shape in (shape, shape[1:]) and (given >= 0).all()
        if not (is_fit and np.allclose(given.sum(axis=-1), 1, atol=1e-3)):
            raise InputError("probabilities must have an entry for each action, and add up to 1.")
        is_available = mask("available", available, (steps.size,) if np.ndim(available) else ())
        given = np.where(is_available[..., None], given, np.eye(shape[1])[0])
        new = [label for label in dict.fromkeys(labels) if label not in self._labels]
        self._labels = self._labels | {n: self.subject_count + at for at, n in enumerate(new)}
        subjects = [self._labels[label] for label in labels]
        columns = {
            "rewards": rewards.reshape(-1),
            "subjects": np.broadcast_to(subjects, steps.size),
            "action_probabilities": np.broadcast_to(given, shape),
        }
        self.add(replace(steps, **columns))

    def add(self, steps: Trajectories) -> None:
        """`update`, for encoded steps. Those with no `steps` follow their subject's last."""
        if not steps.size:
            return
        subjects = np.zeros(steps.size, int) if steps.subjects is None else steps.subjects
        self._lengths = np.pad(self._lengths, (0, max(subjects.max() + 1 - len(self._lengths), 0)))
        added: Any = self._completed(steps, subjects)
        np.maximum.at(self._lengths, subjects, added.steps + 1)
        self._parts += (added,)
        vars(self).pop("fitted", None)

    def _completed(self, steps: Trajectories, subjects: np.ndarray) -> Trajectories:
        """With the columns that the model and its agent read, and no others."""
        times, probabilities = steps.steps, steps.action_probabilities
        if times is None:
            order, times = subjects.argsort(kind="stable"), np.empty(steps.size, int)
            times[order] = np.arange(steps.size) - subjects[order].searchsorted(subjects[order])
            times += self._lengths[subjects] if steps.size else 0
        if probabilities is None:
            actions = len(self.space.actions)
            probabilities = np.full((steps.size, actions), 1 / actions)
        is_cut = np.zeros(steps.size, bool) if steps.truncated is None else steps.truncated
        extra = dict(zip(_EXTRA_COLUMNS, (subjects, times, probabilities, is_cut), strict=True))
        return Trajectories(self.space, *steps, **extra)

    @cached_property
    @one_blas_thread
    def fitted(self) -> Fitted:
        seen: Any = self.seen
        terms, rows = self.terms, np.flatnonzero(~np.isnan(seen.rewards))
        if len(rows) < _FEWEST_REWARDS or not spread(winsorised(seen.rewards[rows])):
            rows = rows[:0]
        subjects, starts, index = np.unique(seen.subjects[rows], True, True)
        size = 8 * len(terms.names)
        parts = {"steps": 2 * size * len(rows), "subjects": 5 * size * terms.varying * len(starts)}
        require_memory("The mixed-effects model", parts, "Use fewer categories or actions.")

        table, centres = terms.values(seen, rows)
        if len(rows):
            rough = table[terms.among("intercept", "context", "effect", "moderator", "curvature")]
            found = responses(seen.rewards[rows], rough, index)
        else:
            found = Responses(np.empty(0), np.empty(0), 0.0, self._guessed_scale())
        table[-1] = found.values
        priors = self.prior.priors(terms, terms.units(centres) / found.scale)
        table /= found.noise
        coefficients = fit(table, np.append(starts, len(rows)), priors)
        table *= found.noise  # in place, since a copy would double the memory
        mediated = mediated_effects(terms, seen, rows, table, coefficients.mean)
        horizon, discount = self._outlook
        reach = max(later_weight(horizon, horizon, discount, centres.last_step), 1)
        lasting = lasting_effect(terms, table, priors, coefficients, reach)
        rewards = found.centre, found.scale
        return Fitted(coefficients, centres, rewards, subjects, mediated, lasting)

    @property
    def _outlook(self) -> tuple[float, float]:
        """The horizon, which may be infinite, and the discount."""
        if objective := self.task.objective:
            return horizon_of(objective) or math.inf, discount_of(objective)
        return math.inf, 1.0

    def _guessed_scale(self) -> float:
        """Before any rewards, one at which the effects that the prior states are typical."""
        stated = [abs(self.prior.mean.get(action, 0)) for action in self.terms.groups["effect"]]
        return max(stated) / SIZES["effect"][0] or 1.0

    def allocation(self) -> Allocation:
        """The probabilities with which to act on it, as a function held in a few small arrays."""
        coefficients, centres, _, subjects, mediated, lasting = self.fitted
        rows = np.full(subjects.max(initial=-1) + 2, len(subjects))
        rows[subjects] = range(len(subjects))
        chosen, features = self.terms.of_advantage, len(self.terms.features)
        units = np.ones(chosen.shape[1])
        units[1 + features] = centres.step_scale
        shape = len(rows), len(self.space.actions), len(units) + 1
        means, variances = np.zeros((2, *shape))
        means[:, 1:, :-1] = coefficients.subject_means[rows][:, chosen] / units
        variances[:, 1:, :-1] = coefficients.subject_variances[rows][:, chosen] / units**2
        means[:, 1:, -1 - len(MEMORIES) : -1] += mediated
        means[:, 1:, -1] = lasting
        offsets = np.zeros(shape[-1])
        offsets[1 + features : -1 - len(MEMORIES)] = centres.last_step / 2, *centres.doses
        return Allocation(
            centres.scaling, means, variances, offsets, centres.last_step, *self._outlook
        )

    def mean(self, start: State | Start | None = None) -> ResponseModel:
        return self._models(self.fitted.coefficients.mean[None], start)[0]

    def _sample(self, count: int, rng: np.random.Generator, start: Any, alone: bool) -> Any:
        return self._models(self.fitted.coefficients.sample(count, rng), start)

    def _models(self, coefficients: np.ndarray, start: Any) -> list[ResponseModel]:
        self.require_rewards()
        if start is not None:
            raise InputError(
                "MixedEffects draws contexts from those that it has seen, so it takes no start. "
                "Leave start= out."
            )
        centre, scale = self.fitted.rewards
        coefficients = coefficients * scale
        coefficients[:, self.terms.at["intercept"]] += centre
        population = Population(self.terms, self.fitted.centres, self.seen)
        return [ResponseModel(population, row) for row in coefficients]

    def parameter_rows(self, level: float = 0.95) -> list[dict[str, Any]]:
        """The population's effects, and their standard deviation between subjects."""
        self.require_rewards()
        found, tail = self.fitted.coefficients, (1 - credible_level(level)) / 2
        units = self.fitted.rewards[1] / self.terms.units(self.fitted.centres)
        numbers = np.quantile(found.sample(10_000, stream(0)), [0.5, tail, 1 - tail], axis=0)
        sds = np.pad(found.subject_sds, (0, len(units) - self.terms.varying))
        return [
            {"target": "rewards", "term": self.terms.names[at]}
            | dict(zip(("estimate", "low", "high"), numbers[:, at] * units[at], strict=True))
            | {"subject_sd": sds[at] * units[at], "identified": bool(units[at])}
            for at in self.terms.among(*EFFECTS)
        ]

    def require_rewards(self) -> None:
        """Refuse to go on unless it `is_ready`."""
        if not self.is_ready:
            raise InputError(
                f"MixedEffects needs {_FEWEST_REWARDS} rewards that are not all the same, to know "
                f"their scale. It has {self.transitions}."
            )

    def to_arrays(self) -> Arrays:
        return self.seen.to_arrays() | {name: getattr(self.seen, name) for name in _EXTRA_COLUMNS}

    def restore(self, arrays: Arrays) -> None:
        steps = Trajectories.from_arrays(self.space, arrays)
        if steps.size:
            self.space.encode("state", steps.states)
            self.space.actions.take(steps.actions)
        if (np.abs(steps.rewards) > MAX_REWARD).any():
            raise InputError("Every reward must be a finite number.")
        self.add(replace(steps, **{name: arrays[name] for name in _EXTRA_COLUMNS}))
