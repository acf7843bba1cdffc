"""A user's own formula for the probability of one transition."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from posterity._core.arrays import numeric
from posterity._core.errors import InputError
from posterity.mdp.labels import Labels
from posterity.mdp.spaces import FiniteSpace
from posterity.mdp.validation import SUM_TOLERANCE
from posterity.posteriors.parametric.parameters import Parameters


class Likelihood:
    """Calls `function(state, action, next_state, θ)` with labels or, if vectorised, arrays."""

    def __init__(
        self,
        function: Callable[..., Any],
        vectorised: bool,
        parameters: Parameters,
        space: FiniteSpace,
    ) -> None:
        self._function, self._vectorised = function, vectorised
        self._parameters, self._space = parameters, space

    def __call__(self, thetas: np.ndarray, pairs: np.ndarray, outcomes: np.ndarray) -> np.ndarray:
        """Probabilities `[atom, transition]`. An ending that names no terminal state has none."""
        chances = np.zeros((len(thetas), len(pairs)))
        named = outcomes < len(self._space.states)
        if not named.any():
            return chances
        steps = *np.divmod(pairs[named], len(self._space.actions)), outcomes[named]
        try:
            found = (self._at_once if self._vectorised else self._one_by_one)(thetas, *steps)
        except Exception as error:
            raise InputError(f"The likelihood raised {error!r}.") from error
        found = numeric("What the likelihood returns", found, copy=None)
        if found.shape != (len(thetas) * len(steps[0]),):
            raise InputError("The likelihood must return one probability for each transition.")
        chances[:, named] = found.reshape(len(thetas), -1)
        if (faulty := ~((chances >= 0) & (chances <= 1 + SUM_TOLERANCE))).any():
            atom, at = np.argwhere(faulty)[0]
            raise InputError(
                f"{self.describe(thetas[atom], pairs[at], outcomes[at], chances[atom, at])}. It "
                "must be a probability, from 0 to 1, and not its logarithm."
            )
        return chances

    def describe(self, theta: np.ndarray, pair: int, outcome: int, chance: float) -> str:
        space = self._space
        return (
            f"At {self._parameters.describe(theta)}, the likelihood of going from "
            f"{space.name_pair(pair)} to {space.states[outcome]!r} is {chance:.6g}"
        )

    def _one_by_one(self, thetas: np.ndarray, *steps: np.ndarray) -> list[Any]:
        states, actions, function = self._space.states, self._space.actions, self._function
        labelled = [
            (states[state], actions[action], states[after])
            for state, action, after in np.transpose(steps).tolist()
        ]
        return [
            function(*step, *positional, **named)
            for positional, named in map(self._parameters.arguments, thetas)
            for step in labelled
        ]

    def _at_once(self, thetas: np.ndarray, *steps: np.ndarray) -> Any:
        """Every argument has an entry for each θ and transition, along its last axis."""
        columns = [
            labels[..., np.tile(indices, len(thetas))]
            for labels, indices in zip(self._labels, steps, strict=True)
        ]
        positional, named = self._parameters.arguments(thetas.T.repeat(len(steps[0]), axis=1))
        return self._function(*columns, *positional, **named)

    @cached_property
    def _labels(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        states = _label_array(self._space.states)
        return states, _label_array(self._space.actions), states


def _label_array(labels: Labels) -> np.ndarray:
    """`[label]` or, for tuples, `[component, label]`, which unpacks as one label does."""
    array = np.array(list(labels), object).T
    is_numeric = all(isinstance(part, int | float) for part in array.flat)
    return np.array(array.tolist()) if is_numeric else array
