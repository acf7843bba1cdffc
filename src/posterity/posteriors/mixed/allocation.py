"""From a fitted mixed-effects model to each action's probability, with a few small arrays.

An action's advantage over the first action is its effect on the next reward, plus the effect of the
dose that it adds on all the subject's later rewards. This file needs only NumPy, so that a decision
or an audit does not wait for the rest of the model to load.
"""

import math
from collections.abc import Mapping, Sequence
from operator import mul, sub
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


def next_dose(dose: np.ndarray, action: ArrayLike) -> np.ndarray:
    """The doses `[..., memory]` after the action of this index was delivered."""
    return DECAYS * dose + (np.asarray(action)[..., None] > 0) / MEMORIES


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
        """`[..., feature]`. A missing value counts as the average."""
        scaled = (self.raw(contexts) - self.centres) / self.scales
        return np.where(np.isnan(scaled), 0.0, np.minimum(np.maximum(scaled, -FARTHEST), FARTHEST))


class Allocation(NamedTuple):
    """All that a decision needs of a posterior.

    Attributes:
        scaling: of the context.
        means, variances: `[subject, action, term]`, of the coefficients of each action's advantage.
            The last subject is one not yet seen. The terms are 1, the context's features, the step,
            the doses, and the share of each dose's effect that comes before the subject's end.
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
        subject: ArrayLike,
        step: ArrayLike,
        context: np.ndarray,
        dose: np.ndarray,
        floor: float = 0.0,
    ) -> np.ndarray:
        """Each action's probability, for one decision or with a row for each of many.

        It is a softmax of the advantages, in units of their posterior standard deviation.

        Args:
            subject: an index. One that the posterior has not seen is a new subject.
            step: how many decisions the subject has had.
            context: encoded by the `ColumnSpace`.
            dose: `NO_DOSE` at first, and then what `next_dose` gives.
            floor: the least probability of any action.
        """
        row, steps = np.minimum(subject, len(self.means) - 1), np.asarray(step)[..., None]
        kept = self.discount * DECAYS
        later = (1 - kept ** np.maximum(self.horizon - 1 - steps, 0)) / (1 - kept)
        terms = np.concatenate(
            [
                steps >= 0,
                self.scaling.features(context),
                np.minimum(steps, self.last_step),
                dose,
                later * (self.discount / MEMORIES),
            ],
            axis=-1,
        )
        terms = (terms - self.offsets)[..., None, :]
        advantages = (self.means[row] * terms).sum(axis=-1)
        variance = (self.variances[row] * terms**2).sum(axis=(-2, -1))
        actions = advantages.shape[-1]
        scores = advantages * (SHARPNESS / np.sqrt(variance / (actions - 1)))[..., None]
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        return floor + (1 - actions * floor) * weights / weights.sum(axis=-1, keepdims=True)

    def probabilities_of_one(
        self, subject: int, step: int, context: Sequence[float], dose: Sequence[float], floor: float
    ) -> list[float]:
        """`probabilities` for a live decision, without NumPy's overhead on tiny arrays."""
        values = [1.0]
        for column, level, centre, scale in zip(*map(np.ndarray.tolist, self.scaling), strict=True):
            given = context[column]
            scaled = ((given if level < 0 else given == level) - centre) / scale
            values.append(min(max(scaled, -FARTHEST), FARTHEST) if given == given else 0.0)
        values += [min(step, self.last_step), *dose]
        left = max(self.horizon - 1 - step, 0)
        for decay, memory in zip(DECAYS.tolist(), MEMORIES.tolist(), strict=True):
            kept = self.discount * decay
            values.append((1 - kept**left) / (1 - kept) * self.discount / memory)
        terms, row = (
            list(map(sub, values, self.offsets.tolist())),
            min(subject, len(self.means) - 1),
        )
        squares = list(map(mul, terms, terms))
        advantages = [sum(map(mul, means, terms)) for means in self.means[row].tolist()]
        variance = sum(sum(map(mul, each, squares)) for each in self.variances[row].tolist())
        sharpness, best = SHARPNESS / math.sqrt(variance / (len(advantages) - 1)), max(advantages)
        weights = [math.exp((advantage - best) * sharpness) for advantage in advantages]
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
        parts: list[Any] = [arrays[name][()] for name in cls._fields[1:]]
        return cls(scaling, *parts)
