"""Dynamics that are linear in a user's features, with normal noise.

Features are named by text, such as "glucose[-1]", "dose^2" or "glucose*action=insulin", which is
parsed here and never run as code.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from posterity._core.errors import InputError, positive_number, whole_number
from posterity.mdp.columns import ACTION, ColumnSpace
from posterity.mdp.continuous import Feature, returned
from posterity.mdp.task import Task
from posterity.mdp.trajectories import Trajectories
from posterity.posteriors.conjugate import (
    Moments,
    Regression,
    conjugate,
    with_known_noise,
)
from posterity.posteriors.regression import FunctionPrior, RegressionPosterior
from posterity.posteriors.rewards import Rewards

MAX_FEATURES = 2000
RIDGE = 1e-4  # one sd of a feature may move the target by some 100 sd of the noise
LEAST_FREEDOM = 3  # with less, a coefficient has no finite variance


@dataclass(frozen=True)
class Linear(FunctionPrior):
    """Each variable's next value is an intercept, plus slopes on the features, plus noise.

    By default the prior is vague on the data's own scale, and the noise covariance is learned.

    Args:
        features: names such as "glucose[-1]", "action", "action=insulin", "dose^2" or
            "glucose*action", "place=home" for a category, or functions of `(states, actions)`. By
            default every entry of the state, an effect of each action, and its interaction with
            each variable.
        prior_sd, noise_sd: give both for Li and Laber's prior, in which every coefficient is
            N(0, `prior_sd`²) and the noise is known.
    """

    features: Sequence[Feature] | None = None
    prior_sd: float | None = None
    noise_sd: float | None = None

    def __post_init__(self) -> None:
        if self.features is not None:
            listed = self.features
            features = (listed,) if isinstance(listed, str) or not np.iterable(listed) else listed
            object.__setattr__(self, "features", tuple(features))
            whole_number("The number of features", len(self.features), 0, MAX_FEATURES)
            if not all(isinstance(each, str) or callable(each) for each in self.features):
                raise InputError(f"Each feature must be a name or a function. Check {listed!r}.")
        if (self.prior_sd is None) != (self.noise_sd is None):
            raise InputError("Give both prior_sd and noise_sd for a fixed prior, or neither.")
        if self.prior_sd is not None:
            positive_number("prior_sd", self.prior_sd)
            positive_number("noise_sd", self.noise_sd)

    def for_other_targets(self) -> "Linear":
        """A fixed prior is in the units of the variables, so it cannot serve for rewards."""
        return Linear(self.features)

    def for_categories(self) -> "Linear":
        """The user's features may leave out the category itself, which most often stays put."""
        return Linear()

    def posterior(self, task: Task[ColumnSpace], rewards: Rewards = None) -> RegressionPosterior:
        """With no features of its own, it takes any that the task tells."""
        prior = replace(self, features=task.features) if self.features is None else self
        return RegressionPosterior.of(task, prior, rewards)

    def choose(
        self, space: ColumnSpace, first: Trajectories, targets: np.ndarray
    ) -> "_LinearBasis":
        features = NamedFeatures(space, self.features)
        whole_number("The number of features", len(features.names), 0, MAX_FEATURES)
        return _LinearBasis(self, features)


@dataclass(frozen=True)
class _LinearBasis:
    prior: Linear
    features: "NamedFeatures"

    def regression(self, moments: Moments) -> Regression | None:
        prior, count = self.prior, len(self.features.names)
        if prior.prior_sd and prior.noise_sd:
            return with_known_noise(moments, count, prior.prior_sd, prior.noise_sd)
        if moments.size <= LEAST_FREEDOM:
            return None
        ridges = np.full(len(moments.mean) - count, RIDGE)
        found = conjugate(moments, moments.scales()[:count], ridges, vague=True)
        return found if found.freedom >= LEAST_FREEDOM else None


Column = Callable[[np.ndarray, np.ndarray], np.ndarray]  # of states and actions' indices

_POWER = re.compile(r"(.+?)\s*\^\s*([1-4])")
_LARGEST = 1e100  # so that sums of squares stay finite


class NamedFeatures:
    """Each is a product of factors joined by `*`, or a function of states and actions."""

    def __init__(self, space: ColumnSpace, features: Sequence[Any] | None) -> None:
        terms = _default_terms(space) if features is None else [[term] for term in features]
        self.names = ["*".join(map(_name, term)) for term in terms]
        self._terms = [[f for part in term for f in _factors(space, part)] for term in terms]

    def __call__(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        columns = np.ones((len(self._terms), len(states)))
        for column, factors in zip(columns, self._terms, strict=True):
            for factor in factors:
                column *= factor(states, actions)
        return columns.clip(-_LARGEST, _LARGEST, out=columns).T


def _name(feature: Any) -> str:
    return feature if isinstance(feature, str) else getattr(feature, "__name__", "function")


def _default_terms(space: ColumnSpace) -> list[list[str]]:
    """Every column, an effect of each action, and its interaction with each variable."""
    variables, others = space.variables, [f"={label}" for label in space.actions[1:]]
    past = variables.columns[len(variables.columns) - variables.lags :]
    named = [
        [f"{name}={label}" for label in space.levels[at][1:]] if at in space.levels else [name]
        for at, name in enumerate(variables.columns)
        if name not in past
    ]
    columns = [name for own in named for name in own]
    present = [name for own in named[: len(variables.names)] for name in own]
    effects = [action + label for action in (*past, ACTION) for label in others]
    interactions = [[name, ACTION + label] for label in others for name in present]
    return [[name] for name in columns + effects] + interactions


def _factors(space: ColumnSpace, text: Any) -> list[Column]:
    if callable(text):
        return [lambda s, a: returned(_name(text), text(s, space.labels[a]), (len(s),))]
    text = text.strip()
    if (factor := _factor(space, text)) is not None:
        return [factor]
    if "*" in text and "**" not in text:
        return [factor for part in text.split("*") for factor in _factors(space, part)]
    if power := _POWER.fullmatch(text):
        return _factors(space, power[1]) * int(power[2])
    raise InputError(
        f"Cannot read the feature {text!r}. Use {', '.join(space.variables.columns)}, "
        f"{ACTION}={space.actions[-1]} and the like; join them by *, or raise one by ^2 to ^4."
    )


def _factor(space: ColumnSpace, text: str) -> Column | None:
    columns = space.variables.columns
    name, equals, label = (text, "", "") if text in columns else map(str.strip, text.partition("="))
    if name != ACTION and name not in columns:
        return None
    at = None if name == ACTION else columns.index(name)

    def number(states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return space.codes[actions] if at is None else states[:, at]

    if at in space.levels:
        indices = {str(level): index for index, level in enumerate(space.levels[at])}
        if label not in indices:
            raise InputError(f"{name} is a category, so write {name}={space.levels[at][-1]}.")
        return lambda states, _: states[:, at] == indices[label]
    is_action = at is None or at >= len(columns) - space.variables.lags
    if not equals:
        if is_action and not space.has_doses and len(space.actions) > 2:
            raise InputError(f"The actions are not numbers, so write {name}={space.actions[-1]}.")
        return number
    codes = dict(zip(map(str, space.actions), space.codes, strict=True))
    if not is_action or label not in codes:
        return None
    return lambda states, actions: number(states, actions) == codes[label]
