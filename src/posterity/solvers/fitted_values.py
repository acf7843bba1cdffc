"""The default planner for continuous states: fitted value iteration (Munos and Szepesvári 2008).

It backs values up through the simulator at some sampled states, with common random numbers for the
actions, and fits them in a basis. The fit is one fixed matrix, so a similar model is solved again
in a few milliseconds. `approximators` chooses the states and the basis.

Over a long look-ahead the errors of a fit add up, so there a search for a linear rule competes
with it, and simulation decides.
"""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self

import numpy as np

from posterity._core.blas import one_blas_thread
from posterity._core.errors import InputError
from posterity._core.jit import kernel
from posterity.mdp.columns import ColumnSpace
from posterity.mdp.continuous import (
    Policy,
    Simulator,
    returns,
)
from posterity.mdp.objectives import (
    Discounted,
    Objective,
    discount_of,
    horizon_of,
    steps_that_matter,
)
from posterity.solvers import linear_rules
from posterity.solvers.approximators import (
    MOST_BUMPS,
    Approximator,
    even_approximator,
    focused_approximator,
)
from posterity.solvers.bumps import Basis

MAX_LOOKAHEAD = 300
LONG = 100  # steps of look-ahead, from which several methods compete
_TRIAL_STEPS = 16_000  # over all the paths on which a policy is tried
_MOST_TRIAL_PATHS = 500
_OUTCOMES = 4  # simulated for each state and action, in a thorough plan
_EPSILONS = (0.0, 0.5)  # probabilities of a random action to plan for
_STORED = ("epsilon", "coefficients", "horizon", "method")
_FOCUSED, _EVEN, _RULE = "focused", "even", "rule"  # the methods, by the names that files hold


@dataclass(frozen=True, eq=False, repr=False)
class FittedPolicy(Policy):
    """Greedy in Q-values that are linear in a basis."""

    space: ColumnSpace
    approximator: Approximator
    epsilon: float
    coefficients: np.ndarray  # of Q, as [steps left − 1, action, function]
    horizon: int
    method: str = _FOCUSED  # for `_RULE`, the coefficients give scores and not values

    def q(self, states: np.ndarray, stage: int = 0) -> np.ndarray:
        """`[action, state]`, in units of the largest reward."""
        index = plan_index(self.horizon, stage, len(self.coefficients))
        points = self.space.with_indicators(states)
        return self.coefficients[index] @ self.approximator.basis(points)

    def choose(self, states: np.ndarray, stage: int) -> np.ndarray:
        return self.q(states, stage).argmax(axis=0)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """All of it but the space, under the names that files give the parts."""
        parts = self.approximator._asdict() | self.approximator.basis._asdict()
        parts |= {name: getattr(self, name) for name in _STORED}
        return {name: np.asarray(part) for name, part in parts.items() if name != "basis"}

    @classmethod
    def from_arrays(cls, space: ColumnSpace, arrays: dict[str, np.ndarray]) -> Self:
        """What `to_arrays` stored, after checking that it fits `space`."""
        actions = len(space.actions)
        try:
            basis = Basis(*(arrays[name] for name in Basis._fields))
            states, projector = (
                arrays["states"],
                np.ascontiguousarray(arrays["projector"], np.float32),
            )
            approximator = Approximator(states, basis, projector, bool(arrays["can_end"]))
            parts = float(arrays["epsilon"]), arrays["coefficients"], int(arrays["horizon"])
            policy = cls(space, approximator, *parts, str(arrays["method"]))
            fitted = projector @ policy.q(space.encode("states", states)).T
            if not fitted.T.shape == policy.coefficients.shape[1:] == (actions, len(projector)):
                raise ValueError("its shapes differ")
        except (KeyError, TypeError, ValueError, IndexError) as error:
            raise InputError(f"The stored plan is damaged ({error!r}).") from None
        return policy


@dataclass(frozen=True)
class FittedValues:
    """Fitted value iteration. It has nothing to tune."""

    @one_blas_thread
    def plan(
        self, model: Simulator, objective: Objective, rng: np.random.Generator, earlier: Any = None
    ) -> FittedPolicy:
        """Go some rounds, and keep what does best when simulated."""
        seed, steps = int(rng.integers(2**63)), lookahead(objective)
        if steps >= LONG and len(model.space.actions) > 1:
            return _long_plan(model, objective, seed, rng, earlier)
        found, rounds, trial = [], 1, Trial(model, objective, steps, seed)
        if earlier is None or earlier.method == _RULE:
            earlier, rounds = self.first_guess(model, objective, rng), 3
        for _ in range(rounds):
            found.append(earlier := _refined(model, objective, trial, rng, earlier))
        return trial.best(found)

    @one_blas_thread
    def replan(
        self, model: Simulator, objective: Objective, rng: np.random.Generator, earlier: Any
    ) -> FittedPolicy:
        """Solve again at the same states, or else search near the same rule."""
        approximator, steps = earlier.approximator, _trial_steps(objective, earlier.approximator)
        if earlier.method == _RULE:
            rule = earlier.coefficients[0, :, -len(approximator.basis.bumps) :]
            plane = _plane(model.space, approximator)
            rule = linear_rules.improve(model, plane, rule, steps, discount_of(objective), rng)
            return _following(rule, earlier)
        if earlier.method == _EVEN:
            found = _even_plan(model, objective, approximator, rng)
        else:
            found = _solve(model, objective, approximator, earlier.epsilon, rng, outcomes=1)
        if steps < LONG:
            return found
        return Trial(model, objective, steps, int(rng.integers(2**63))).best([earlier, found])

    def first_guess(
        self, model: Simulator, objective: Objective, rng: np.random.Generator
    ) -> FittedPolicy:
        """A rough policy, from the states that random actions reach."""
        approximator = focused_approximator(model, lookahead(objective), None, rng)
        return _solve(model, objective, approximator, 0.0, rng)

    def restore(self, space: ColumnSpace, arrays: dict[str, np.ndarray]) -> FittedPolicy:
        """The policy whose `to_arrays` gave these."""
        return FittedPolicy.from_arrays(space, arrays)


class Trial:
    """Simulates policies in a model, all with the same random numbers."""

    def __init__(self, model: Simulator, objective: Objective, steps: int, seed: int) -> None:
        paths = min(_TRIAL_STEPS // lookahead(objective), _MOST_TRIAL_PATHS)
        arguments = paths, steps, discount_of(objective), seed
        self._returns = cache(lambda policy: returns(model, policy.choose, *arguments))

    def best(self, policies: list[FittedPolicy]) -> FittedPolicy:
        """In a tie, the later."""
        if len(policies) == 1:
            return policies[0]
        return max(policies[::-1], key=lambda policy: self._returns(policy).mean())


def _trial_steps(objective: Objective, approximator: Approximator) -> int:
    """Where an ending is bad, a slow drift may reach one after the look-ahead."""
    return steps_that_matter(objective, 0.05, MAX_LOOKAHEAD * (2 if approximator.can_end else 1))


def _long_plan(
    model: Simulator,
    objective: Objective,
    seed: int,
    rng: np.random.Generator,
    earlier: FittedPolicy | None,
) -> FittedPolicy:
    """Here any one method may fail, so several compete, and `earlier` stays unless it is beaten."""
    fitted = _even_plan(model, objective, even_approximator(model, earlier, rng), rng)
    steps, found = _trial_steps(objective, fitted.approximator), [earlier] if earlier else []
    trial, plane = Trial(model, objective, steps, seed), _plane(model.space, fitted.approximator)
    rule = linear_rules.search(model, plane, steps, discount_of(objective), rng)
    found += [_following(rule, fitted), fitted]
    if earlier is None:
        for _ in range(3):
            found.append(fitted := _refined(model, objective, trial, rng, fitted))
    elif trial.best(found).method != _RULE:
        found.append(_refined(model, objective, trial, rng, fitted, MOST_BUMPS // 2))
    return trial.best(found)


def _even_plan(
    model: Simulator, objective: Objective, approximator: Approximator, rng: np.random.Generator
) -> FittedPolicy:
    """A discount keeps the errors of a coarse fit from adding up over the whole look-ahead."""
    discount = min(discount_of(objective), 1 - 4 / max(lookahead(objective), LONG))
    found = _solve(model, Discounted(discount), approximator, 0.0, rng, outcomes=1)
    return replace(found, method=_EVEN)


def _refined(
    model: Simulator,
    objective: Objective,
    trial: Trial,
    rng: np.random.Generator,
    earlier: FittedPolicy,
    most_bumps: int = MOST_BUMPS,
) -> FittedPolicy:
    """One round, with distances that are learned from the values of `earlier`."""
    approximator = focused_approximator(model, lookahead(objective), earlier, rng, most_bumps)
    # Where an ending is bad, planning for random slips leaves a margin for errors of fit.
    epsilons = _EPSILONS if approximator.can_end else (0.0,)
    return trial.best([_solve(model, objective, approximator, slips, rng) for slips in epsilons])


def _plane(space: ColumnSpace, approximator: Approximator) -> linear_rules.Plane:
    return lambda states: approximator.basis.plane(space.with_indicators(states))


def _following(rule: np.ndarray, like: FittedPolicy) -> FittedPolicy:
    """The policy of a linear rule, in the basis of another."""
    coefficients = np.zeros_like(like.coefficients[:1])
    coefficients[0, :, -rule.shape[1] :] = rule
    return replace(like, coefficients=coefficients, method=_RULE)


def plan_index(horizon: int, stage: int, count: int) -> int:
    """Which to follow of `count` plans for 1, 2, … steps left. The last serves for any more."""
    return min(max(horizon - stage, 1), count) - 1 if horizon else count - 1


def lookahead(objective: Objective) -> int:
    """The number of backups in a plan."""
    return steps_that_matter(objective, 0.05, MAX_LOOKAHEAD)


def _solve(
    model: Simulator,
    objective: Objective,
    approximator: Approximator,
    epsilon: float,
    rng: np.random.Generator,
    outcomes: int = _OUTCOMES,
) -> FittedPolicy:
    """Backward induction, where later actions are random with probability `epsilon`."""
    rewards, successors = _expectations(model, approximator, outcomes, rng)
    discount, projector = discount_of(objective), approximator.projector
    q = np.empty((lookahead(objective), *rewards.shape), np.float32)
    q[0] = rewards
    _back_up(q, projector, successors, discount, epsilon)
    q = q if horizon_of(objective) else q[-1:]
    coefficients = (q.reshape(-1, q.shape[2]) @ projector.T).reshape(*q.shape[:2], -1)
    return FittedPolicy(model.space, approximator, epsilon, coefficients, horizon_of(objective))


@kernel(allocates=True, vectorise=True)
def _back_up(
    q: np.ndarray, projector: np.ndarray, successors: np.ndarray, discount: float, epsilon: float
) -> None:
    """Fill in `q[steps left − 1, action, state]`, which begins with the rewards."""
    stages, actions, states = q.shape
    values, weights = np.empty(states, np.float32), np.empty(len(projector), np.float32)
    for left in range(1, stages):
        low = high = np.float32(0)
        for state in range(states):
            best = total = q[left - 1, 0, state]
            for action in range(1, actions):
                best, total = (
                    max(best, q[left - 1, action, state]),
                    total + q[left - 1, action, state],
                )
            values[state] = best + epsilon * (total / actions - best)
            low, high = min(low, values[state]), max(high, values[state])
        np.dot(projector, values, weights)
        for action in range(actions):
            ahead = q[left, action]
            np.dot(weights, successors[action], ahead)
            # Held within the values that were fitted, errors cannot feed on themselves.
            for state in range(states):
                ahead[state] = q[0, action, state] + discount * min(max(ahead[state], low), high)


def _expectations(
    model: Simulator, approximator: Approximator, outcomes: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Of the reward `[action, state]`, and of the next basis `[action, function, state]`."""
    actions, (functions, count) = len(model.space.actions), approximator.projector.shape
    rewards = np.zeros((actions, count))
    successors = np.empty((actions, functions, count), np.float32)
    for outcome, seed in enumerate(rng.integers(2**63, size=outcomes)):
        for action, total in enumerate(successors):
            step = model.step(
                approximator.states, np.full(count, action), np.random.default_rng(seed)
            )
            rewards[action] += step.rewards
            points = model.space.with_indicators(step.next_states)
            later = approximator.basis(points, None if outcome else total)
            if step.terminated.any():
                later *= ~step.terminated
            if outcome:
                total += later
    if outcomes > 1:
        successors /= outcomes
    return (rewards / (np.abs(rewards).max() or 1)).astype(np.float32), successors
