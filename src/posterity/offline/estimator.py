"""The interface of an off-policy estimator: trajectories and a policy in, an `Estimate` out."""

import math
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import numpy as np

from posterity._core.errors import InputError
from posterity._core.types import Range, Seed, TableLike
from posterity.io.logs.reader import Dataset, read_log
from posterity.io.logs.reading import Reading
from posterity.mdp.continuous import Chooser, Policy
from posterity.mdp.objectives import Objective, horizon_of
from posterity.mdp.trajectories import Trajectories
from posterity.report.wording import figures

if TYPE_CHECKING:
    from posterity.agents.agent import Agent
    from posterity.inference.result import Inference
    from posterity.offline.rules import FoundRule
    from posterity.posteriors.posterior import Posterior

Target: TypeAlias = Literal["current", "learned", "rule"] | np.ndarray | Chooser
"""A policy to evaluate: the behaviour policy, the learned one, its rule, or one fixed in advance.

With finite states a fixed policy is probabilities `[stage, s, a]`, with one stage unless it changes
over a horizon. Otherwise it is a function from states and the stage to the indices of actions.
"""


def is_learned(policy: Target | None) -> bool:
    return isinstance(policy, str) and policy in ("learned", "rule")


class Interval(NamedTuple):
    """An estimate and the limits of its 95% interval."""

    estimate: float
    low: float
    high: float

    def __str__(self) -> str:
        return "{} (95% interval {} to {})".format(*figures(*self))


class Estimate(NamedTuple):
    """A number with its 95% interval or, if the data cannot support one, the reason why.

    Example:
        >>> import posterity as po
        >>> po.Estimate(0.5, 0.1, 0.9).interval
        Interval(estimate=0.5, low=0.1, high=0.9)
        >>> po.Estimate.withheld("The action was never tried.").interval is None
        True
    """

    estimate: float
    low: float
    high: float
    reason: str | None = None

    @classmethod
    def withheld(cls, reason: str) -> "Estimate":
        """No number, and why. Its `estimate`, `low` and `high` are NaN."""
        return cls(math.nan, math.nan, math.nan, reason)

    @property
    def interval(self) -> Interval | None:
        """The three numbers, or None if they are withheld."""
        return None if self.reason else Interval(*map(float, self[:3]))


class Allowance(NamedTuple):
    """How far an estimate could be off, if some actions lose more of their outcomes than others."""

    excess: float = 0.0  # the most by which an action's share of lost outcomes passes another's
    below: float = 0.0
    above: float = 0.0
    limits: tuple[float, float] = (-math.inf, math.inf)  # that the truth cannot pass

    def widened(self, found: Estimate) -> Estimate:
        low, high = np.clip([found.low - self.below, found.high + self.above], *self.limits)
        return found._replace(low=float(low), high=float(high))


class Optimum(NamedTuple):
    """The best value of any policy, and how far the learned policy falls short of it."""

    optimal: Estimate
    regret: Estimate
    best_action: np.ndarray | str  # [s, a]: the probability that each is best, or why it is unknown

    @classmethod
    def withheld(cls, reason: str) -> "Optimum":
        return cls(Estimate.withheld(reason), Estimate.withheld(reason), reason)


class Estimator(ABC):
    """Learns a policy from a log, and estimates the values of policies.

    A subclass writes `learn` and `estimate`; the other methods have defaults. Pass an instance to
    `fit` as `estimator`. `fit` works on a copy, on which it first sets these attributes.

    Attributes:
        data: the log as it was read, with the account of its rows.
        objective: what a policy's value is.
        seed, draws, jobs: as they were given to `fit`.
        policy: what `learn` returned.
        keeps_current: with finite states, `learn` may set it to mark `[stage, s]` where the policy
            is the behaviour policy for want of data.
        occurs: likewise, to mark the states that can occur at each stage. No others are listed.
        policy_withheld: `learn` may set it to the reason why its policy must not be recommended.
    """

    data: Dataset
    objective: Objective
    seed: int
    draws: int | None
    jobs: int | None
    policy: Any
    keeps_current: np.ndarray | None = None
    occurs: np.ndarray | None = None
    policy_withheld: str | None = None

    @property
    def steps(self) -> Trajectories:
        """The log's steps, in order of subject and time."""
        return self.data.trajectories

    def read(self, log: TableLike, reading: Reading, objective: Objective) -> Dataset:
        """Read the log. By default its states are finite."""
        return read_log(log, reading, horizon_of(objective))

    def fit(
        self,
        data: Dataset,
        objective: Objective,
        seed: int = 0,
        draws: int | None = None,
        jobs: int | None = None,
    ) -> None:
        """Take the data, and learn from them."""
        self.data, self.objective = data, objective
        self.seed, self.draws, self.jobs = seed, draws, jobs
        self.policy = self.learn()

    @abstractmethod
    def learn(self) -> np.ndarray | Policy:
        """The policy to recommend. With finite states it is probabilities `[stage, s, a]`."""

    @abstractmethod
    def estimate(self, policy: Target, baseline: Target | None = None) -> Estimate:
        """A policy's value or, given a baseline, its value less the baseline's.

        "current" is the behaviour policy. "learned" is the one that `learn` chose from these same
        data, so its estimate must allow for selection bias. Any other was fixed in advance.
        """

    def allowance(self, policy: Target, baseline: Target | None = None) -> Allowance:
        """By how much `Fit` widens that estimate's interval, for outcomes that the log lost."""
        return Allowance()

    def allow_for(self, flaw: str) -> None:  # noqa: B027
        """`Fit` says why the log's steps are not as a model assumes, before it asks for numbers."""

    def doubts(self, policy: Target, baseline: Target) -> list[str]:
        """Reasons not to believe that either side is better, though their interval says so."""
        return []

    def arm(self, action: int) -> Target:
        """The policy that takes one action wherever it is allowed."""
        from posterity.offline.policies import constant_policy

        return constant_policy(action, self.data)

    def optimum(self) -> Optimum:
        """The optimal value, the learned policy's regret, and which actions may be best."""
        return Optimum.withheld("This estimator does not bound the best possible value.")

    def method(self) -> dict[str, Any]:
        """Plain data on how the estimates were made, for the report."""
        return {"intervals": "confidence"}

    def rule(self) -> "FoundRule | None":
        """A small tree like the learned policy. If there is one, `estimate` must take "rule"."""
        return None

    def saved_policy(self) -> dict[str, Any] | None:
        """With columns as states, the learned policy as plain data, if it has such a form."""
        return None

    def propensities(self) -> np.ndarray | None:
        """With columns as states, any estimates `[step, action]` of the behaviour policy."""
        return None

    def further_columns(self, steps: np.ndarray) -> np.ndarray | None:
        """With columns as states, any numbers `[step, column]` that values rest on beside those."""
        return None

    def uncertainty_by_state(self) -> np.ndarray | None:
        """With finite states, each one's share of the uncertainty: where more data would help."""
        return None

    def posterior(self) -> "Posterior":
        """A posterior that has seen the log. By default its prior is Dirichlet."""
        from posterity.offline.posterior import finite_posterior
        from posterity.offline.sequences import as_read

        return finite_posterior(as_read(self.data), self.objective)

    def inference(self) -> "Inference":
        """The posterior draws behind the estimates, if they rest on any."""
        raise InputError("This fit has no model. For draws, use infer(fit.posterior).")

    def agent(
        self, name: str | None, reward_range: Range | None, rng: Seed, options: dict[str, Any]
    ) -> "Agent":
        """An online agent that has seen the log; see `Fit.agent`."""
        from posterity.offline.posterior import finite_agent
        from posterity.offline.sequences import as_read

        data = as_read(self.data)
        return finite_agent(data, self.objective, None, name, reward_range, rng, options)
