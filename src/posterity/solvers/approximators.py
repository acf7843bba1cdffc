"""Where fitted value iteration samples states, and how it measures distance between them."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from posterity.mdp.continuous import (
    Chooser,
    Simulator,
    continuing_rollout,
    endings_are_bad,
    rollout_from,
)
from posterity.mdp.trajectories import Trajectories
from posterity.solvers.bumps import Basis, basis_for, farthest_apart

if TYPE_CHECKING:
    from posterity.solvers.fitted_values import FittedPolicy

_FEWEST_BUMPS, MOST_BUMPS = 64, 256
_STATES_PER_BUMP = 12
_EVEN_BUMPS, _EVEN_STATES = 180, 1500  # where every direction counts alike
_PATHS = 96
_LEGS, _LEG_STEPS = 12, 10  # of the paths that spread out over the states
_KEPT = 1 / 3  # of the last round's states, so that a policy's old mistakes are not forgotten
_LONGEST_HOLD = 30.0  # steps, on average, of one random action
_SHARPNESS = 1.3  # above 1, weak directions fade faster than their gradients do
_FLOOR = 0.02  # the least weight of a direction, beside the strongest's


class Approximator(NamedTuple):
    """The sampled states, and the fit of values at them. A similar model can share it."""

    states: np.ndarray
    basis: Basis
    projector: np.ndarray
    can_end: bool  # badly


def _noisy(
    model: Simulator,
    policy: "FittedPolicy | None",
    paths: int,
    steps: int,
    rng: np.random.Generator,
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


def even_approximator(
    model: Simulator, earlier: "FittedPolicy | None", rng: np.random.Generator
) -> Approximator:
    """Over all that can be reached, with every column counting alike.

    Paths go in short legs, and each leg begins at states that are spread over those found so far.
    """
    space, states = model.space, model.first_states(_PATHS, rng)
    found, taken = states, []
    for _ in range(_LEGS):
        choose = _noisy(model, earlier, len(states), _LEG_STEPS, rng)
        leg = list(rollout_from(model, choose, states, _LEG_STEPS, rng))
        taken += [step for step, _ in leg]
        reached = [step.next_states[is_live & ~step.terminated] for step, is_live in leg]
        found = np.vstack([found, *reached])
        kept = rng.permutation(found)[:_EVEN_STATES]
        points = space.with_indicators(kept)
        states = kept[np.resize(farthest_apart(points / _scales(points), _PATHS // 4), _PATHS)]
    basis = basis_for(points, np.diag(1 / _scales(points)), _EVEN_BUMPS, rng)
    can_end = endings_are_bad(Trajectories.joined(taken), _LEGS * _LEG_STEPS)
    return Approximator(kept, basis, basis.projector(points, np.ones(len(kept))), can_end)


def focused_approximator(
    model: Simulator,
    steps: int,
    earlier: "FittedPolicy | None",
    rng: np.random.Generator,
    most_bumps: int = MOST_BUMPS,
) -> Approximator:
    """Over where `earlier` goes, with distances that are learned from how its values change.

    Directions that do not matter then cost nothing.
    """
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
            earlier, model.space.with_indicators(states[:MOST_BUMPS]), scales, steps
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
    policy: "FittedPolicy", states: np.ndarray, scales: np.ndarray, steps: int
) -> tuple[np.ndarray, int]:
    """From the outer products of the values' gradients; and how many bumps it calls for."""
    nudges = np.vstack([np.diag(np.where(np.isinf(scales), 0, scales / 10)), 0 * states[0]])
    nudged = (states + nudges[:, None]).reshape(-1, len(scales))
    q = policy.coefficients[-1] @ policy.approximator.basis(nudged)
    values = q.mean(axis=0, dtype=float).reshape(len(nudges), -1)
    gradients = values[:-1] - values[-1]
    sizes = np.linalg.norm(gradients, axis=0)
    if not sizes.any():
        return np.diag(1 / scales), MOST_BUMPS
    gradients /= sizes + (np.median(sizes) or sizes.max())  # so that a few cliffs do not rule
    directions, strengths, _ = np.linalg.svd(gradients, full_matrices=False)
    strengths = (strengths / strengths[0]) ** _SHARPNESS
    dimension = strengths.sum() ** 2 / (strengths @ strengths)
    # Errors grow with the directions to be covered, and with the steps to add them up over.
    bumps = int(np.clip(max(12 * 3 ** min(dimension, 3), steps), _FEWEST_BUMPS, MOST_BUMPS))
    # A poor policy's values hide directions that a good one needs, so spare bumps go to those.
    floor = _FLOOR * (np.clip(steps, _FEWEST_BUMPS, MOST_BUMPS) / _FEWEST_BUMPS) ** 1.5
    return directions * (strengths + floor) / scales[:, None], bumps


def _weights(values: np.ndarray) -> np.ndarray:
    """Fit errors relative to a state's shortfall, or disasters would take all the accuracy."""
    shortfalls = np.maximum(np.quantile(values, 0.95) - values, 0)
    return (1 + shortfalls / (shortfalls.mean() or 1)) ** -2
