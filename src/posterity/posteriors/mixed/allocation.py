"""From a fitted mixed-effects model to each action's probability, with a few small arrays.

An action's advantage over the first action is its effect on the next reward, plus the effect of the
dose that it adds on all the subject's later rewards. This file needs only NumPy, so that a decision
or an audit does not wait for the rest of the model to load.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from operator import mul, sub
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

# A dose is an exponentially weighted share of the subject's past decisions that were treated.
MEMORIES = np.array([2.0, 5.0, 15.0, 50.0])  # about how many decisions each dose remembers
DECAYS = 1 - 1 / MEMORIES
NO_DOSE = np.zeros(len(MEMORIES))
NO_DOSE.flags.writeable = False

FARTHEST = 4.0  # standard deviations, beyond which a value of the context counts as no further
# Thompson sampling has a sharpness of about 1.7. The floor explores too, so more is better.
SHARPNESS = 16.0
_USUAL_STAY = 100.0  # decisions, at the least, of a subject who has no set number

# The formulas below take a namespace `xp`. With NumPy, each quantity is an array over decisions.
# With this one it is a float, which for a single live decision is several times quicker.
_FLOATS = SimpleNamespace(
    minimum=min, maximum=max, exp=math.exp, where=lambda test, yes, no: yes if test else no
)
_DECAYS = DECAYS.tolist()


def next_dose(dose: np.ndarray, action: ArrayLike) -> np.ndarray:
    """The doses `[..., memory]` after the action of this index was delivered."""
    return DECAYS * dose + (np.asarray(action)[..., None] > 0) / MEMORIES


def later_weight(left: Any, horizon: float, discount: float, last_step: float) -> Any:
    """The total weight of a subject's next `left` rewards.

    With no end and no discount, subjects are taken to go on for as long again as the furthest has.
    """
    if discount < 1:
        return discount * (1 - discount**left) / (1 - discount)
    return left if horizon < math.inf else max(last_step, _USUAL_STAY)


def drawn_actions(probabilities: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
    """An action's index for each row of `probabilities`, from a number between 0 and 1 for each."""
    return (probabilities.cumsum(axis=1)[:, :-1] <= uniforms[:, None]).sum(axis=1)


class Scaling(NamedTuple):
    """Turns a context into features: standardised numbers, and centred indicators of categories."""

    columns: np.ndarray  # [feature]: the column that it is made from
    levels: np.ndarray  # the category that it indicates, or −1 for a number
    centres: np.ndarray
    scales: np.ndarray

    def raw(self, contexts: np.ndarray) -> np.ndarray:
        """`[..., feature]`, before centring. A missing value stays NaN."""
        values = contexts[..., self.columns]
        return np.where(self.levels < 0, values, np.maximum(1 - np.abs(values - self.levels), 0))

    def features(self, contexts: np.ndarray) -> np.ndarray:
        """`[row, feature]`. A missing value counts as the average."""
        return np.reshape(
            [*self.each_feature(np, contexts.T)], (len(self.columns), len(contexts))
        ).T

    def each_feature(self, xp: Any, context: Any) -> Iterator[Any]:
        """From the context's values `[column]`."""
        for column, level, centre, scale in zip(*map(np.ndarray.tolist, self), strict=True):
            given = context[column]
            scaled = ((given if level < 0 else given == level) - centre) / scale
            yield xp.where(given == given, xp.minimum(xp.maximum(scaled, -FARTHEST), FARTHEST), 0.0)


class Allocation(NamedTuple):
    """All that a decision needs of a posterior.

    Attributes:
        scaling: of the context.
        means, variances: `[subject, action, term]`, of the coefficients of each action's advantage.
            The last subject is one not yet seen. The terms are 1, the context's features, the step,
            the doses, the share of each dose's effect that comes before the subject's end, and the
            weight of their later rewards. A stored one may lack that last term, which is then 0.
        offsets: `[term]`, by which each is centred.
        last_step: the latest that the data reach. A trend is not carried beyond it.
        horizon: the decisions that each subject has, or infinity.
        discount: of a later reward, for each step.
    """

    scaling: Scaling
    means: np.ndarray
    variances: np.ndarray
    offsets: np.ndarray
    last_step: float
    horizon: float
    discount: float

    def probabilities(
        self,
        subjects: np.ndarray,
        steps: np.ndarray,
        contexts: np.ndarray,
        doses: np.ndarray,
        floor: float = 0.0,
    ) -> np.ndarray:
        """`[decision, action]`, for arguments with a row for each decision.

        Args:
            subjects: indices. One that the posterior has not seen is a new subject.
            steps: how many decisions the subject has had.
            contexts: encoded by the `ColumnSpace`.
            doses: `NO_DOSE` at first, and then what `next_dose` gives.
            floor: the least probability of any action.
        """
        rows = np.minimum(subjects, len(self.means) - 1)
        own = (part[rows, 1:].transpose(1, 2, 0) for part in (self.means, self.variances))
        return np.transpose(self._softmax(np, steps, contexts.T, doses.T, floor, *own))

    def of_decision(
        self, subject: int, step: int, context: Sequence[float], dose: Sequence[float], floor: float
    ) -> list[float]:
        """One row of `probabilities`."""
        row = min(subject, len(self.means) - 1)
        means, variances = self.means[row, 1:].tolist(), self.variances[row, 1:].tolist()
        return self._softmax(_FLOATS, step, context, dose, floor, means, variances)

    def _softmax(
        self, xp: Any, step: Any, context: Any, dose: Any, floor: float, means: Any, variances: Any
    ) -> list[Any]:
        """Of the advantages, in units of their posterior standard deviation.

        `means` and `variances` are the subject's, as `[action but the first][term]`.
        """
        values = [1.0, *self.scaling.each_feature(xp, context), xp.minimum(step, self.last_step)]
        values.extend(dose)
        left, discount = xp.maximum(self.horizon - 1 - step, 0), self.discount
        for decay in _DECAYS:
            kept = discount * decay
            values.append((1 - kept**left) * ((discount - kept) / (1 - kept)))
        values.append(later_weight(left, self.horizon, discount, self.last_step))
        terms = list(map(sub, values, self.offsets.tolist()))
        squares = list(map(mul, terms, terms))
        advantages = [0.0] + [sum(map(mul, each, terms)) for each in means]
        variance = sum([sum(map(mul, each, squares)) for each in variances]) / len(variances)
        sharpness, best = SHARPNESS / variance**0.5, reduce(xp.maximum, advantages)
        weights = [xp.exp((advantage - best) * sharpness) for advantage in advantages]
        share = (1 - len(weights) * floor) / sum(weights)
        return [floor + share * weight for weight in weights]

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Plain arrays of numbers, by name."""
        parts = self.scaling._asdict() | self._asdict()
        return {name: np.asarray(part) for name, part in parts.items() if name != "scaling"}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """What `to_arrays` gave."""
        scaling = Scaling(*(arrays[name] for name in Scaling._fields))
        stored = (arrays[name] for name in cls._fields[1:])
        parts: list[Any] = [part if part.ndim else part.item() for part in stored]
        return cls(scaling, *parts)
