"""The default planner for continuous states: fitted value iteration (Munos and Szepesvári 2008).

Each round samples states by following the last policy, with noise. It measures distance between
them by how that policy's values change, so that directions which do not matter cost nothing. It
then backs values up through the simulator, with common random numbers for the actions, and fits
them in a basis of normalised radial functions, or *bumps*, and a plane. The fit is one fixed
matrix, so a similar model is solved again in a few milliseconds.
"""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np

from posterity._core.blas import one_blas_thread
from posterity._core.errors import InputError
from posterity._core.jit import kernel
from posterity.mdp.columns import ColumnSpace
from posterity.mdp.continuous import (
    Chooser,
    Policy,
    Simulator,
    continuing_rollout,
    endings_are_bad,
    returns,
    rollout_from,
)
from posterity.mdp.objectives import (
    Discounted,
    Objective,
    discount_of,
    horizon_of,
    steps_that_matter,
)
from posterity.solvers import linear_rules
from posterity.solvers.bumps import Basis, basis_for, farthest_apart

MAX_LOOKAHEAD = 300
LONG = 100  # steps of look-ahead, from which plans differ enough by luck to be compared
_FEWEST_BUMPS, _MOST_BUMPS = 64, 256
_STATES_PER_BUMP = 12
_EVEN_BUMPS, _EVEN_STATES = 180, 1500  # where every direction counts alike
_PATHS = 96
_LEGS, _LEG_STEPS = 12, 10  # of the paths that spread out over the states
_TRIAL_STEPS = 16_000  # over all the paths on which a policy is tried
_MOST_TRIAL_PATHS = 500
_OUTCOMES = 4  # simulated for each state and action, in a thorough plan
_KEPT = 1 / 3  # of the last round's states, so that a policy's old mistakes are not forgotten
_LONGEST_HOLD = 30.0  # steps, on average, of one random action
_EPSILONS = (0.0, 0.5)  # probabilities of a random action to plan for
_STORED = ("epsilon", "coefficients", "horizon", "method")
_FOCUSED, _EVEN, _RULE = "focused", "even", "rule"  # the methods, by the names that files hold
_SHARPNESS = 1.3  # above 1, weak directions fade faster than their gradients do
_FLOOR = 0.02  # the least weight of a direction, beside the strongest's


class Approximator(NamedTuple):
    """The sampled states, and the fit of values at them. A similar model can share it."""

    states: np.ndarray
    basis: Basis
    projector: np.ndarray
    can_end: bool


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
        return self.coefficients[index] @ self.approximator.basis(
            self.space.with_indicators(states)
        )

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
        try:
            basis = Basis(*(arrays[name] for name in Basis._fields))
            states, projector = arrays["states"], arrays["projector"]
            approximator = Approximator(states, basis, projector, bool(arrays["can_end"]))
            parts = float(arrays["epsilon"]), arrays["coefficients"], int(arrays["horizon"])
            policy = cls(space, approximator, *parts, str(arrays["method"]))
            fitted = projector @ policy.q(space.encode("states", states)).T
            if fitted.T.shape != policy.coefficients.shape[1:] or fitted.shape[1] != len(
                space.actions
            ):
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
        steps, trial = lookahead(objective), Trial(model, objective, rng)
        if steps >= LONG and len(model.space.actions) > 1:
            return _long_plan(model, objective, trial, rng, earlier)
        found, rounds = [], 1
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
        approximator, steps = earlier.approximator, lookahead(objective)
        if earlier.method == _RULE:
            rule = earlier.coefficients[0, :, -len(approximator.basis.bumps) :]
            plane = _plane(model.space, approximator)
            rule = linear_rules.improve(model, plane, rule, steps, discount_of(objective), rng)
            return _following(rule, earlier)
        if earlier.method == _EVEN:
            found = _even_plan(model, objective, approximator, rng)
        else:
            found = _solve(model, objective, approximator, earlier.epsilon, rng, outcomes=1)
        return found if steps < LONG else Trial(model, objective, rng).best([earlier, found])

    def first_guess(
        self, model: Simulator, objective: Objective, rng: np.random.Generator
    ) -> FittedPolicy:
        """A rough policy, from the states that random actions reach."""
        approximator = _new_approximator(model, lookahead(objective), None, rng)
        return _solve(model, objective, approximator, 0.0, rng)

    def restore(self, space: ColumnSpace, arrays: dict[str, np.ndarray]) -> FittedPolicy:
        """The policy whose `to_arrays` gave these."""
        return FittedPolicy.from_arrays(space, arrays)


class Trial:
    """Simulates policies in a model, all with the same random numbers."""

    def __init__(self, model: Simulator, objective: Objective, rng: np.random.Generator) -> None:
        steps, seed = lookahead(objective), rng.integers(2**63)
        paths = min(_TRIAL_STEPS // steps, _MOST_TRIAL_PATHS)
        arguments = paths, steps, discount_of(objective), seed
        self._returns = cache(lambda policy: returns(model, policy.choose, *arguments))

    def best(self, policies: list[FittedPolicy]) -> FittedPolicy:
        """In a tie, the later."""
        if len(policies) == 1:
            return policies[0]
        return max(policies[::-1], key=lambda policy: self._returns(policy).mean())


def _long_plan(
    model: Simulator,
    objective: Objective,
    trial: Trial,
    rng: np.random.Generator,
    earlier: FittedPolicy | None,
) -> FittedPolicy:
    """Here any one method may fail, so several compete, and `earlier` stays unless it is beaten."""
    steps, found = lookahead(objective), [] if earlier is None else [earlier]
    fitted = _even_plan(model, objective, _even_approximator(model, earlier, rng), rng)
    plane = _plane(model.space, fitted.approximator)
    rule = linear_rules.search(model, plane, steps, discount_of(objective), rng)
    found += [_following(rule, fitted), fitted]
    if earlier is None:
        for _ in range(3):
            found.append(fitted := _refined(model, objective, trial, rng, fitted))
    elif trial.best(found).method != _RULE:
        found.append(_refined(model, objective, trial, rng, fitted, _MOST_BUMPS // 2))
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
    most_bumps: int = _MOST_BUMPS,
) -> FittedPolicy:
    """One round, with distances that are learned from the values of `earlier`."""
    approximator = _new_approximator(model, lookahead(objective), earlier, rng, most_bumps)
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


def _noisy(
    model: Simulator, policy: FittedPolicy | None, paths: int, steps: int, rng: np.random.Generator
) -> Chooser:
    """Each path mixes random actions into the policy's, at a rate of its own."""
    random = _sticky_actions(len(model.space.actions), paths, steps, rng)
    explores = rng.random((steps, paths)) < rng.random(paths) ** 2

    def choose(states: np.ndarray, stage: int) -> np.ndarray:
        if policy is None:
            return random[stage]
        return np.where(explores[stage], random[stage], policy.choose(states, 0))

    return choose


def _scales(points: np.ndarray) -> np.ndarray:
    """Standard deviations, but infinite for a constant column."""
    scales = points.std(axis=0)
    return np.where(scales <= 1e-9 * np.abs(points[0]), np.inf, scales)


def _even_approximator(
    model: Simulator, earlier: FittedPolicy | None, rng: np.random.Generator
) -> Approximator:
    """Over all that can be reached, with every column counting alike.

    Paths go in short legs, and each leg begins at states that are spread over those found so far.
    """
    space, states = model.space, model.first_states(_PATHS, rng)
    found = states
    for _ in range(_LEGS):
        choose = _noisy(model, earlier, len(states), _LEG_STEPS, rng)
        leg = rollout_from(model, choose, states, _LEG_STEPS, rng)
        reached = [step.next_states[is_live & ~step.terminated] for step, is_live in leg]
        found = np.vstack([found, *reached])
        kept = rng.permutation(found)[:_EVEN_STATES]
        points = space.with_indicators(kept)
        states = kept[np.resize(farthest_apart(points / _scales(points), _PATHS // 4), _PATHS)]
    basis = basis_for(points, np.diag(1 / _scales(points)), _EVEN_BUMPS, rng)
    return Approximator(kept, basis, basis.projector(points, np.ones(len(kept))), False)


def _new_approximator(
    model: Simulator,
    steps: int,
    earlier: FittedPolicy | None,
    rng: np.random.Generator,
    most_bumps: int = _MOST_BUMPS,
) -> Approximator:
    paths = max(_PATHS, 2 * _FEWEST_BUMPS * _STATES_PER_BUMP // steps)
    visited = continuing_rollout(
        model, _noisy(model, earlier, paths, steps, rng), paths, steps, rng
    )
    # Early steps are favoured: paths are most varied there, and soon settle down.
    order = np.argsort(rng.exponential(size=visited.size) * np.arange(1, steps + 1).repeat(paths))
    states, can_end = visited.states[order], endings_are_bad(visited, steps)
    scales = _scales(model.space.with_indicators(states))
    metric, bumps = np.diag(1 / scales), _FEWEST_BUMPS
    if earlier is not None:
        metric, bumps = _metric(
            earlier, model.space.with_indicators(states[:_MOST_BUMPS]), scales, steps
        )
    bumps = min(bumps, most_bumps)
    states = states[: bumps * _STATES_PER_BUMP]
    weights = np.ones(len(states))
    if earlier is not None:
        kept = rng.permutation(earlier.approximator.states)[: int(_KEPT * len(states))]
        states[len(states) - len(kept) :] = kept
        weights = _weights(earlier.q(states).max(axis=0).astype(float))
    points = model.space.with_indicators(states)
    basis = basis_for(points, metric, bumps, rng)
    return Approximator(states, basis, basis.projector(points, weights), can_end)


def _sticky_actions(actions: int, paths: int, steps: int, rng: np.random.Generator) -> np.ndarray:
    """`[step, path]`. Some paths hold each action for long, and so get far from the start."""
    changes = rng.random((steps, paths)) < _LONGEST_HOLD ** -rng.random(paths)
    last_change = np.maximum.accumulate(changes * np.arange(steps)[:, None])
    return np.take_along_axis(rng.integers(actions, size=(steps, paths)), last_change, axis=0)


def _metric(
    policy: FittedPolicy, states: np.ndarray, scales: np.ndarray, steps: int
) -> tuple[np.ndarray, int]:
    """From the outer products of the values' gradients; and how many bumps it calls for."""
    nudges = np.vstack([np.diag(np.where(np.isinf(scales), 0, scales / 10)), 0 * states[0]])
    nudged = (states + nudges[:, None]).reshape(-1, len(scales))
    q = policy.coefficients[-1] @ policy.approximator.basis(nudged)
    values = q.mean(axis=0, dtype=float).reshape(len(nudges), -1)
    gradients = values[:-1] - values[-1]
    sizes = np.linalg.norm(gradients, axis=0)
    if not sizes.any():
        return np.diag(1 / scales), _MOST_BUMPS
    gradients /= sizes + (np.median(sizes) or sizes.max())  # so that a few cliffs do not rule
    directions, strengths, _ = np.linalg.svd(gradients, full_matrices=False)
    strengths = (strengths / strengths[0]) ** _SHARPNESS
    dimension = strengths.sum() ** 2 / (strengths @ strengths)
    # Errors grow with the directions to be covered, and with the steps to add them up over.
    bumps = int(np.clip(max(12 * 3 ** min(dimension, 3), steps), _FEWEST_BUMPS, _MOST_BUMPS))
    # A poor policy's values hide directions that a good one needs, so spare bumps go to those.
    floor = _FLOOR * (np.clip(steps, _FEWEST_BUMPS, _MOST_BUMPS) / _FEWEST_BUMPS) ** 1.5
    return directions * (strengths + floor) / scales[:, None], bumps


def _weights(values: np.ndarray) -> np.ndarray:
    """Fit errors relative to a state's shortfall, or disasters would take all the accuracy."""
    shortfalls = np.maximum(np.quantile(values, 0.95) - values, 0)
    return (1 + shortfalls / (shortfalls.mean() or 1)) ** -2
