"""The default planner for continuous states: fitted value iteration (Munos and Szepesvári 2008).

Each round samples states by following the last policy, with noise. It measures distance between
them by how that policy's values change, so that directions which do not matter cost nothing. It
then backs values up through the simulator, with common random numbers for the actions, and fits
them in a basis of normalised radial functions, or *bumps*, and a plane. The fit is one fixed
matrix, so a similar model is solved again in a few milliseconds.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import linalg

from posterity._core.blas import one_blas_thread
from posterity._core.errors import InputError
from posterity.mdp.columns import ColumnSpace
from posterity.mdp.continuous import Policy, Simulator, continuing_rollout, returns
from posterity.mdp.objectives import Objective, discount_of, horizon_of, steps_that_matter

MAX_LOOKAHEAD = 300
_FEWEST_BUMPS, _MOST_BUMPS = 64, 256
_STATES_PER_BUMP = 12
_PATHS = 96
_TRIAL_STEPS = 16_000  # over all the paths on which a policy is tried
_MOST_TRIAL_PATHS = 500
_OUTCOMES = 4  # simulated for each state and action, in a thorough plan
_KEPT = 1 / 3  # of the last round's states, so that a policy's old mistakes are not forgotten
_LONGEST_HOLD = 30.0  # steps, on average, of one random action
_EPSILONS = (0.0, 0.5)  # probabilities of a random action to plan for
_SHARPNESS = 1.3  # above 1, weak directions fade faster than their gradients do
_FLOOR = 0.02  # the least weight of a direction, beside the strongest's

_NEIGHBOUR = 3  # a bump's width is set by the distance to this nearest other
_WIDTH = 1.5
_RIDGE = 3e-4
_FARTHEST = 1e3  # widths; beyond it single precision cannot tell the bumps apart
_FAINTEST = -30.0  # on the log scale: smaller numbers are slow to compute with


class Basis(NamedTuple):
    """Bumps that sum to one, and a plane.

    Single precision doubles the speed, and its rounding is far below the error of the fit.
    """

    centre: np.ndarray
    metric: np.ndarray  # [column, direction], in widths
    bumps: np.ndarray  # [direction and a constant, bump]: the log of each bump is linear
    spreads: np.ndarray  # of the states in each direction

    def __call__(self, states: np.ndarray) -> np.ndarray:
        """`[function, state]`."""
        directions, count = len(self.spreads), self.bumps.shape[1]
        values = np.empty((count + directions + 1, len(states)), np.float32)
        heights, plane = values[:count], values[count:]
        plane[:-1] = (self.metric.T @ (states - self.centre).T).clip(-_FARTHEST, _FARTHEST)
        plane[-1] = 1
        np.matmul(self.bumps.T, plane, out=heights)
        heights -= heights.max(axis=0)
        np.exp(np.maximum(heights, _FAINTEST, out=heights), out=heights)
        heights *= 1 / heights.sum(axis=0)
        plane[:-1] /= self.spreads[:, None]
        return values

    def projector(self, states: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The matrix that takes values at `states` to their weighted least-squares fit.

        A bump's coefficient is shrunk to the mean of the values under it, not to 0.
        """
        values, count = self(states).astype(float), self.bumps.shape[1]
        weighted = values * weights
        gram = weighted @ values.T
        ridge = _RIDGE * gram.diagonal()[:count].mean()
        weighted[:count] *= 1 + ridge / weighted[:count].sum(axis=1, keepdims=True)
        return (linalg.inv(gram + ridge * np.eye(len(gram))) @ weighted).astype(np.float32)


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

    def q(self, states: np.ndarray, stage: int = 0) -> np.ndarray:
        """`[action, state]`, in units of the largest reward."""
        index = plan_index(self.horizon, stage, len(self.coefficients))
        return self.coefficients[index] @ self.approximator.basis(states)

    def choose(self, states: np.ndarray, stage: int) -> np.ndarray:
        return self.q(states, stage).argmax(axis=0)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """All of it but the space, under the names that files give the parts."""
        parts = self.approximator._asdict() | self.approximator.basis._asdict()
        parts |= {name: getattr(self, name) for name in ("epsilon", "coefficients", "horizon")}
        return {name: np.asarray(part) for name, part in parts.items() if name != "basis"}

    @classmethod
    def from_arrays(cls, space: ColumnSpace, arrays: dict[str, np.ndarray]) -> Self:
        """What `to_arrays` stored, after checking that it fits `space`."""
        try:
            basis = Basis(*(arrays[name] for name in Basis._fields))
            states, projector = arrays["states"], arrays["projector"]
            approximator = Approximator(states, basis, projector, bool(arrays["can_end"]))
            parts = float(arrays["epsilon"]), arrays["coefficients"], int(arrays["horizon"])
            policy = cls(space, approximator, *parts)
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
        """Go some rounds, more for a longer look-ahead, and keep what does best when simulated."""
        steps, trial = lookahead(objective), rng.integers(2**63)
        scores: dict[FittedPolicy, float] = {}

        def score(policy: FittedPolicy) -> float:
            if policy not in scores:
                paths = min(_TRIAL_STEPS // steps, _MOST_TRIAL_PATHS)
                arguments = paths, steps, discount_of(objective), trial
                scores[policy] = returns(model, policy.choose, *arguments).mean()
            return scores[policy]

        def best(policies: list[FittedPolicy]) -> FittedPolicy:
            return max(policies[::-1], key=score) if len(policies) > 1 else policies[0]

        if earlier is None:
            earlier = _solve(model, objective, _new_approximator(model, steps, None, rng), 0.0, rng)
            rounds = 3 + steps // 100
        else:
            rounds = 1 + steps // 100
        found = []
        for _ in range(rounds):
            approximator = _new_approximator(model, steps, earlier, rng)
            # Where episodes can end, planning for random slips leaves a margin for errors of fit.
            epsilons = _EPSILONS if approximator.can_end else (0.0,)
            earlier = best([_solve(model, objective, approximator, t, rng) for t in epsilons])
            found.append(earlier)
        return best(found)

    @one_blas_thread
    def replan(
        self, model: Simulator, objective: Objective, rng: np.random.Generator, earlier: Any
    ) -> FittedPolicy:
        return _solve(model, objective, earlier.approximator, earlier.epsilon, rng, outcomes=1)

    def restore(self, space: ColumnSpace, arrays: dict[str, np.ndarray]) -> FittedPolicy:
        """The policy whose `to_arrays` gave these."""
        return FittedPolicy.from_arrays(space, arrays)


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
    for left in range(1, len(q)):
        values = q[left - 1].max(axis=0)
        if epsilon:
            values += epsilon * (q[left - 1].mean(axis=0) - values)
        ahead = (projector @ values) @ successors
        # Held within the values that were fitted, errors cannot feed on themselves.
        np.minimum(np.maximum(ahead, min(values.min(), 0)), max(values.max(), 0), out=ahead)
        q[left] = rewards + discount * ahead
    q = q if horizon_of(objective) else q[-1:]
    coefficients = (q.reshape(-1, q.shape[2]) @ projector.T).reshape(*q.shape[:2], -1)
    return FittedPolicy(model.space, approximator, epsilon, coefficients, horizon_of(objective))


def _expectations(
    model: Simulator, approximator: Approximator, outcomes: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Of the reward `[action, state]`, and of the next basis `[action, function, state]`."""
    actions, (functions, count) = len(model.space.actions), approximator.projector.shape
    rewards = np.zeros((actions, count))
    successors = np.zeros((actions, functions, count), np.float32)
    for seed in rng.integers(2**63, size=outcomes):
        for action in range(actions):
            step = model.step(
                approximator.states, np.full(count, action), np.random.default_rng(seed)
            )
            rewards[action] += step.rewards
            later = approximator.basis(step.next_states)
            if step.terminated.any():
                later *= ~step.terminated
            successors[action] += later
    successors /= outcomes
    return (rewards / (np.abs(rewards).max() or 1)).astype(np.float32), successors


def _new_approximator(
    model: Simulator, steps: int, earlier: FittedPolicy | None, rng: np.random.Generator
) -> Approximator:
    paths = max(_PATHS, 2 * _FEWEST_BUMPS * _STATES_PER_BUMP // steps)
    random = _sticky_actions(len(model.space.actions), paths, steps, rng)
    explores = rng.random((steps, paths)) < rng.random(paths) ** 2

    def choose(states: np.ndarray, stage: int) -> np.ndarray:
        if earlier is None:
            return random[stage]
        return np.where(explores[stage], random[stage], earlier.choose(states, 0))

    visited = continuing_rollout(model, choose, paths, steps, rng)
    # Early steps are favoured: paths are most varied there, and soon settle down.
    states = visited.states[
        np.argsort(rng.exponential(size=visited.size) * np.arange(1, steps + 1).repeat(paths))
    ]
    scales = states.std(axis=0)
    scales[scales <= 1e-9 * np.abs(states[0])] = np.inf  # a constant column
    metric, bumps = np.diag(1 / scales), _FEWEST_BUMPS
    if earlier is not None:
        metric, bumps = _metric(earlier, states[:_MOST_BUMPS], scales, steps)
    states = states[: bumps * _STATES_PER_BUMP]
    weights = np.ones(len(states))
    if earlier is not None:
        kept = rng.permutation(earlier.approximator.states)[: int(_KEPT * len(states))]
        states[len(states) - len(kept) :] = kept
        weights = _weights(earlier.q(states).max(axis=0).astype(float))
    basis = basis_for(states, metric, bumps, rng)
    return Approximator(
        states, basis, basis.projector(states, weights), bool(visited.terminated.any())
    )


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
    values = policy.q(nudged).mean(axis=0, dtype=float).reshape(len(nudges), -1)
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


def basis_for(
    states: np.ndarray, metric: np.ndarray, count: int, rng: np.random.Generator
) -> Basis:
    """Up to `count` bumps, spread over `states` as distance is measured by `metric`."""
    centre = states.mean(axis=0)
    points = (states - centre) @ metric
    peaks = points[_kmeans_seeds(points, count, rng)]
    squares = (peaks**2).sum(axis=1)
    apart = np.sort(squares[:, None] + squares - 2 * peaks @ peaks.T, axis=1)
    typical = max(np.median(apart[:, min(_NEIGHBOUR, len(peaks) - 1)]), 1e-5 * squares.max())
    width = _WIDTH * np.sqrt(typical) or 1.0
    bumps = np.vstack([peaks.T / width, -squares / (2 * width**2)]).astype(np.float32)
    spreads = np.maximum(points.std(axis=0) / width, 1).astype(np.float32)
    return Basis(centre, metric / width, bumps, spreads)


def _kmeans_seeds(points: np.ndarray, count: int, rng: np.random.Generator) -> list[int]:
    """The seeding of k-means++, which reaches into the tails."""
    chosen, nearest, by_direction = [0], np.full(len(points), np.inf), points.T.copy()
    for share in rng.random(count - 1):
        distances = ((by_direction - by_direction[:, chosen[-1], None]) ** 2).sum(axis=0)
        totals = np.minimum(nearest, distances, out=nearest).cumsum()
        if totals[-1] == 0:
            break
        chosen.append(int(totals.searchsorted(share * totals[-1])))
    return chosen
