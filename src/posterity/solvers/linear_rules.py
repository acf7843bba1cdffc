"""Search for a policy that is linear in the state, by the cross-entropy method (Rubinstein 1999).

Over hundreds of steps, the small errors of fitted values add up. A rule that is judged by simulated
returns has no such errors, and for balancing or for pumping energy a linear one is enough.

A rule is `[action, function]`: a score for each action, linear in the functions of a plane.
"""

from collections.abc import Callable

import numpy as np

from posterity.mdp.continuous import Simulator, returns_from

Plane = Callable[[np.ndarray], np.ndarray]  # states to `[function, state]`; the last is a constant

_WIDE = ((64, 3), (48, 4))  # rules, and first states for each, in the first generations
_NARROW = (12, 16)  # in the last, which leaves little to luck
_ELITE = 6
_LEAST_SD = 0.15  # of a weight, where the weights have a mean square of 1


def search(
    model: Simulator, plane: Plane, steps: int, discount: float, rng: np.random.Generator
) -> np.ndarray:
    """The best rule found."""
    shape = len(model.space.actions), len(plane(model.first_states(1, rng)))
    mean, sds, elite = np.zeros(shape), np.ones(shape), np.empty((0, *shape))
    sds[:, -1] = 0.5  # a large constant would always choose one action
    for count, starts in (*_WIDE, _NARROW):
        rules = np.concatenate([elite, rng.normal(mean, sds, (count - len(elite), *shape))])
        elite = _ranked(model, plane, rules, starts, steps, discount, rng)[:_ELITE]
        mean, sds = elite.mean(axis=0), elite.std(axis=0) + _LEAST_SD
    return elite[0]


def improve(
    model: Simulator,
    plane: Plane,
    rule: np.ndarray,
    steps: int,
    discount: float,
    rng: np.random.Generator,
) -> np.ndarray:
    """The best of `rule` and some others near it."""
    count, starts = _NARROW
    sds = np.append(0, np.geomspace(_LEAST_SD / 2, 4 * _LEAST_SD, count - 1))[:, None, None]
    rules = rule + sds * rng.standard_normal((count, *rule.shape))
    return _ranked(model, plane, rules, starts, steps, discount, rng)[0]


def _ranked(
    model: Simulator,
    plane: Plane,
    rules: np.ndarray,
    starts: int,
    steps: int,
    discount: float,
    rng: np.random.Generator,
) -> np.ndarray:
    """The rules, scaled alike and best first. All are simulated at once, from the same states."""
    rules = rules - rules.mean(axis=1, keepdims=True)
    rules /= np.sqrt((rules**2).mean(axis=(1, 2), keepdims=True))
    by_path = np.moveaxis(rules.repeat(starts, axis=0), 0, 2).astype(np.float32, order="C")

    def choose(states: np.ndarray, stage: int) -> np.ndarray:
        return (by_path * plane(states)).sum(axis=1).argmax(axis=0)

    states = np.tile(model.first_states(starts, rng), (len(rules), 1))
    totals = returns_from(model, choose, states, steps, discount, rng)
    return rules[np.argsort(-totals.reshape(len(rules), -1).mean(axis=1), kind="stable")]
