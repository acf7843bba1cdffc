"""Priors on each pair's mean reward: known, Beta or normal-gamma."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias, Union

import numpy as np
from numpy.typing import ArrayLike

from posterity._core.arrays import frozen, numeric
from posterity._core.errors import InputError, finite_number, one_of, positive_number
from posterity._core.jit import compiled_protocol, kernel
from posterity._core.loops import copy_rows
from posterity.mdp.tabular import Tabular
from posterity.mdp.task import Task
from posterity.mdp.trajectories import MAX_REWARD
from posterity.posteriors.counts import MEAN, SQUARES, VISITS
from posterity.posteriors.gamma import gamma

if TYPE_CHECKING:
    from posterity.posteriors.regression import FunctionPrior

ANY_REWARD = (-MAX_REWARD, MAX_REWARD)
_LEAST_PRECISION = 1e-100  # a gamma draw of small shape can round to 0


@compiled_protocol
class RewardPosterior(Protocol):
    def draw_means(self, pairs: np.ndarray, model: Tabular, rng: np.random.Generator) -> None:
        """Write a draw of the mean rewards into the model, given `Counts.pairs`."""

    def expected_means(self, pairs: np.ndarray) -> np.ndarray | None:
        """Their posterior mean, or None where the dynamics supply them. Never compiled."""


@dataclass(frozen=True, eq=False)
class KnownRewards:
    """Mean rewards `[s, a]` that need no learning. By default, those of the model being run."""

    means: Any = None

    def __post_init__(self) -> None:
        if self.means is not None:
            object.__setattr__(self, "means", frozen(numeric("Known rewards", self.means)))

    def running(self, task: Task) -> RewardPosterior:
        means = task.rewards if self.means is None else self.means
        shape, allowed = task.space.shape, task.space.allowed
        if means is None or means.shape != shape or not np.isfinite(means[allowed]).all():
            raise InputError(
                f"Give known rewards as finite numbers [state, action], shape {shape}."
            )
        return _Known(np.where(allowed, means, 0.0))

    def bounds(self, task: Task) -> tuple[float, float]:
        """The rewards that can be observed."""
        return ANY_REWARD


@dataclass(frozen=True)
class ModelledRewards:
    """Rewards that the prior on the dynamics supplies."""

    is_bernoulli: bool

    def running(self, task: Task) -> RewardPosterior:
        return Unchanged()

    def bounds(self, task: Task) -> tuple[float, float]:
        return (0.0, 1.0) if self.is_bernoulli else ANY_REWARD


@dataclass(frozen=True, eq=False)
class ArrivalRewards:
    """A known reward for each outcome, so that a pair's mean is as uncertain as its transitions."""

    by_outcome: np.ndarray  # S + 1

    def running(self, task: Task) -> RewardPosterior:
        return _OnArrival(np.array(self.by_outcome, float))

    def bounds(self, task: Task) -> tuple[float, float]:
        return ANY_REWARD


@dataclass(frozen=True)
class Beta:
    """A Beta prior on the mean, stretched over `reward_range`, which no reward may leave.

    It is conjugate for rewards at the two ends. One between them counts as part success and part
    failure, which overstates the uncertainty if anything.
    """

    successes: float = 1.0
    failures: float = 1.0

    def __post_init__(self) -> None:
        positive_number("Beta's successes", self.successes)
        positive_number("Beta's failures", self.failures)

    def running(self, task: Task) -> RewardPosterior:
        """The posterior of the mean rewards, for kernels."""
        low, high = task.reward_range
        return _Beta(float(self.successes), float(self.failures), low, high - low)

    def bounds(self, task: Task) -> tuple[float, float]:
        """The rewards that can be observed."""
        return task.reward_range


@dataclass(frozen=True)
class NormalGamma:
    """Gaussian rewards: precision τ ~ Gamma(shape, rate), and mean ~ N(mean, 1/(strength·τ)).

    By default `mean` is the top of `reward_range` and `rate` is such that the noise is guessed to
    be `noise` times its width. For a range of (0, 1), the defaults are the prior of Osband, Russo
    and Van Roy.
    """

    mean: float | None = None
    strength: float = 1.0
    shape: float = 0.5
    rate: float | None = None
    noise: float = 1.0

    def __post_init__(self) -> None:
        if self.mean is not None:
            finite_number("NormalGamma's mean", self.mean)
        if self.rate is not None:
            positive_number("NormalGamma's rate", self.rate)
        positive_number("NormalGamma's strength", self.strength)
        positive_number("NormalGamma's shape", self.shape)
        positive_number("NormalGamma's noise", self.noise)

    def running(self, task: Task) -> RewardPosterior:
        """The posterior of the mean rewards, for kernels."""
        mean = task.reward_range[1] if self.mean is None else self.mean
        rate = self.rate or self.shape * (self.noise * np.ptp(task.reward_range)) ** 2
        return _NormalGamma(float(mean), float(self.strength), float(self.shape), float(rate))

    def bounds(self, task: Task) -> tuple[float, float]:
        """The rewards that can be observed."""
        return ANY_REWARD


RewardPrior = KnownRewards | ArrivalRewards | ModelledRewards | Beta | NormalGamma


Rewards: TypeAlias = Union[str, RewardPrior, "FunctionPrior", ArrayLike, Callable[..., Any], None]
"""A prior on rewards or its name; or known mean rewards, as an array or a function."""


def reward_prior(rewards: Any, dynamics: Any) -> RewardPrior:
    """From a prior, its name, or known means. By default the dynamics' own, or normal-gamma."""
    if rewards is None:
        supplied = dynamics.supplies_rewards
        return (
            ModelledRewards(dynamics.supplied_noise == "bernoulli") if supplied else NormalGamma()
        )
    if isinstance(rewards, str):
        names: dict[str, Any] = {"normal-gamma": NormalGamma, "beta": Beta, "known": KnownRewards}
        return one_of("reward prior", rewards, names)()
    return rewards if isinstance(rewards, RewardPrior) else KnownRewards(rewards)


class Unchanged(NamedTuple):
    unused: bool = False  # compiled code has no empty tuples with methods

    def draw_means(self, pairs: np.ndarray, model: Tabular, rng: np.random.Generator) -> None:
        pass

    def expected_means(self, pairs: np.ndarray) -> None:
        pass


class _Known(NamedTuple):
    means: np.ndarray

    def draw_means(self, pairs: np.ndarray, model: Tabular, rng: np.random.Generator) -> None:
        copy_rows(model.rewards, self.means)

    def expected_means(self, pairs: np.ndarray) -> np.ndarray:
        return self.means


class _OnArrival(NamedTuple):
    by_outcome: np.ndarray

    def draw_means(self, pairs: np.ndarray, model: Tabular, rng: np.random.Generator) -> None:
        _expect_arrivals(self.by_outcome, model)

    def expected_means(self, pairs: np.ndarray) -> None:
        return None


@kernel
def _expect_arrivals(by_outcome: np.ndarray, model: Tabular) -> None:
    states, actions = model.rewards.shape
    for state in range(states):
        for action in range(actions):
            if model.allowed[state, action]:
                model.rewards[state, action] = model.rows.expect(
                    state * actions + action, by_outcome
                )


class _Beta(NamedTuple):
    successes: float
    failures: float
    low: float
    width: float

    def draw_means(self, pairs: np.ndarray, model: Tabular, rng: np.random.Generator) -> None:
        _draw_beta(self, pairs, model.rewards, rng)

    def expected_means(self, pairs: np.ndarray) -> np.ndarray:
        strength = self.successes + self.failures
        return _shrunk(pairs, self.low + self.width * self.successes / strength, strength)


def _shrunk(pairs: np.ndarray, mean: float, strength: float) -> np.ndarray:
    return mean + (pairs[:, MEAN] - mean) * pairs[:, VISITS] / (pairs[:, VISITS] + strength)


@kernel
def _draw_beta(
    prior: _Beta, pairs: np.ndarray, rewards: np.ndarray, rng: np.random.Generator
) -> None:
    actions = rewards.shape[1]
    for state in range(len(pairs) // actions):
        for action in range(actions):
            pair = state * actions + action
            visits, share = pairs[pair, VISITS], (pairs[pair, MEAN] - prior.low) / prior.width
            wins = visits * min(max(share, 0.0), 1.0)
            probability = rng.beta(prior.successes + wins, prior.failures + (visits - wins))
            rewards[state, action] = prior.low + prior.width * probability


class _NormalGamma(NamedTuple):
    mean: float
    strength: float
    shape: float
    rate: float
    highest: float = math.inf  # at which draws are capped

    def draw_means(self, pairs: np.ndarray, model: Tabular, rng: np.random.Generator) -> None:
        _draw_normal_gamma(self, pairs, model.rewards, rng)

    def expected_means(self, pairs: np.ndarray) -> np.ndarray:
        return _shrunk(pairs, self.mean, self.strength)

    def draw_noise(
        self, pairs: np.ndarray, means: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """The standard deviations that go with drawn `means[..., pair]`. Never compiled."""
        squares = pairs[:, SQUARES] + pairs[:, VISITS] * (pairs[:, MEAN] - means) ** 2
        squares += self.strength * (means - self.mean) ** 2
        shapes = np.broadcast_to(self.shape + (pairs[:, VISITS] + 1) / 2, means.shape)
        variances = (self.rate + squares / 2) / np.maximum(rng.gamma(shapes), _LEAST_PRECISION)
        return np.minimum(np.sqrt(variances), MAX_REWARD)


@kernel
def _draw_normal_gamma(
    prior: _NormalGamma, pairs: np.ndarray, rewards: np.ndarray, rng: np.random.Generator
) -> None:
    actions = rewards.shape[1]
    for state in range(len(pairs) // actions):
        for action in range(actions):
            pair = state * actions + action
            visits, departure = pairs[pair, VISITS], pairs[pair, MEAN] - prior.mean
            strength = prior.strength + visits
            shift = departure * visits / strength
            rate = prior.rate + (pairs[pair, SQUARES] + prior.strength * departure * shift) / 2
            precision = max(gamma(prior.shape + visits / 2, rng), _LEAST_PRECISION)
            spread = math.sqrt(rate / (strength * precision))
            mean = prior.mean + shift + spread * rng.standard_normal()
            rewards[state, action] = min(mean, prior.highest)
