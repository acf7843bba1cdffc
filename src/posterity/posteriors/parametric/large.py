"""Large parametric models, which are worked out one at a time and only when they are needed.

Weighing an atom takes only the probabilities of the transitions seen. They come from the user's
`likelihood` if there is one, and otherwise from the atom's model. Such a model is kept *packed*:
a few parameters usually make few distinct probabilities, however many transitions there are, and
which transition has which of them seldom depends on θ. So atoms share that layout, and each holds
just a short list of numbers.
"""

import weakref
import zlib
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import sparse

from posterity._core.errors import InputError
from posterity._core.jit import kernel
from posterity.mdp.finite import MDP
from posterity.mdp.spaces import FiniteSpace
from posterity.mdp.tabular import SparseRows, Tabular
from posterity.mdp.validation import entry_rows
from posterity.posteriors.parametric.family import MAX_TABLE_CELLS, NO_NOISE, Data, Family
from posterity.posteriors.parametric.likelihood import Likelihood
from posterity.posteriors.parametric.parameters import Parameters
from posterity.posteriors.parametric.returned import as_arrays

_RECENT_BYTES, _RECENT_MODELS = 200_000_000, 300
_CHUNK_CELLS = 200_000
_ROUNDED_BITS = 16  # of a probability's 53, so those within about 1e-11 of each other are one
_COMPARED = 200  # transitions on which a likelihood is checked against the function
_AGREEMENT = 1e-2, 1e-4  # relative and absolute, with room for a tail that the function cuts off


@dataclass(frozen=True, eq=False)
class PackedModel:
    """Compressed rows, in which entry k has the probability `values[codes[k]]`."""

    offsets: np.ndarray
    successors: np.ndarray
    codes: np.ndarray
    values: np.ndarray
    means: np.ndarray  # [pair], the rewards

    def chances(self, pairs: np.ndarray, outcomes: np.ndarray, found: np.ndarray) -> None:
        _look_up(self.offsets, self.successors, self.codes, self.values, pairs, outcomes, found)

    def matrix(self, states: int) -> sparse.csr_array:
        """(S·A, S + 1)."""
        entries = self.values[self.codes], self.successors, self.offsets
        return sparse.csr_array(entries, (len(self.means), states + 1))

    def unpacked(self, allowed: np.ndarray) -> Tabular:
        """`allowed` has a last row for the state of unannounced endings."""
        end = 0, allowed.shape[1]
        offsets = np.pad(self.offsets, end, "edge")
        rows = SparseRows(offsets, self.successors.view(np.uint32), self.values.take(self.codes))
        return Tabular(rows, np.pad(self.means, end).reshape(allowed.shape), allowed)

    def __deepcopy__(self, memo: Any) -> Self:
        return self


def _distinct_values(probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Codes and values. Scaling rows to sum to 1 changes last digits, so those do not count."""
    import pandas as pd

    keys = probabilities.view(np.int64) + (1 << (_ROUNDED_BITS - 1))
    keys >>= _ROUNDED_BITS
    codes, distinct = pd.factorize(keys, size_hint=1024)
    values = np.empty(len(distinct))
    values[codes] = probabilities
    return codes.astype(np.uint16 if len(values) <= 2**16 else np.uint32), values


@kernel
def _look_up(
    offsets: np.ndarray,
    successors: np.ndarray,
    codes: np.ndarray,
    values: np.ndarray,
    pairs: np.ndarray,
    outcomes: np.ndarray,
    found: np.ndarray,
) -> None:
    for at in range(len(pairs)):
        start, stop = offsets[pairs[at]], offsets[pairs[at] + 1]
        entry = start + np.searchsorted(successors[start:stop], outcomes[at])
        is_possible = entry < stop and successors[entry] == outcomes[at]
        found[at] = values[codes[entry]] if is_possible else 0.0


class LargeFamily(Family):
    """It keeps the latest models, up to a fixed size, and finds any that an agent still holds."""

    def __init__(
        self,
        function: Callable[..., Any],
        parameters: Parameters,
        space: FiniteSpace,
        median: Any,
        likelihood: Likelihood | None,
    ) -> None:
        super().__init__(function, parameters, space, median)
        self.likelihood, self._returned = likelihood, median
        self._models: weakref.WeakValueDictionary[bytes, PackedModel]
        self._shared: weakref.WeakValueDictionary[int, np.ndarray]
        self._models, self._shared = weakref.WeakValueDictionary(), weakref.WeakValueDictionary()
        self._recent: deque[PackedModel] = deque(maxlen=_RECENT_MODELS)
        theta = parameters.values(np.zeros((1, len(parameters.names))))[0]
        self.median = self._keep(theta, median)
        if likelihood is not None:
            self._check_agreement(likelihood, theta)

    def model(self, theta: np.ndarray) -> PackedModel:
        with self._lock:
            known = self._models.get(theta.tobytes())
            return known or self._keep(theta, self.parameters.call(self._function, theta))

    def chances(self, thetas: np.ndarray, pairs: np.ndarray, outcomes: np.ndarray) -> np.ndarray:
        """Probabilities `[atom, transition]`."""
        if self.likelihood is not None:
            with self._lock:
                return self.likelihood(thetas, pairs, outcomes)
        found = np.empty((len(thetas), len(pairs)))
        for theta, row in zip(thetas, found, strict=True):
            self.model(theta).chances(pairs, outcomes, row)
        return found

    def held_models(self, thetas: np.ndarray) -> list[PackedModel]:
        """The models that weighing these atoms at each step needs, for an agent to hold on to."""
        if self.likelihood is not None:
            return []
        count = len(np.unique(thetas, axis=0))
        self.check_size(count, len(self.median.values), "distinct probabilities")
        return [self.model(theta) for theta in thetas]

    def check_size(self, atoms: int, entries: int, what: str) -> None:
        if self.likelihood is None and atoms * entries > MAX_TABLE_CELLS:
            raise InputError(
                f"The posterior needs the model at {atoms:,} values of θ, with {entries:,} {what} "
                f"in each, which is over the limit of {MAX_TABLE_CELLS:,} in all. Give Parametric "
                "the probability of one transition, as likelihood=, or use fewer parameters."
            )

    def log_likelihood(self, data: Data) -> Callable[[np.ndarray], np.ndarray]:
        pairs, outcomes = np.divmod(data.cells, len(self.space.states) + 1)
        uses_rewards = data.noise != NO_NOISE
        size = 1 if uses_rewards else max(1, _CHUNK_CELLS // max(len(pairs), 1))
        known: dict[bytes, float] = {}  # a grid returns to its points, and a discrete θ recurs

        def at(scores: np.ndarray) -> np.ndarray:
            if not len(pairs):
                return np.zeros(len(scores))
            keys = [theta.tobytes() for theta in self.parameters.values(scores)]
            new = [key for key in dict.fromkeys(keys) if key not in known]
            for start in range(0, len(new), size):
                chunk = new[start : start + size]
                thetas = np.array([np.frombuffer(key) for key in chunk])
                means = self.model(thetas[0]).means[None] if uses_rewards else np.empty(0)
                logs = data.log_likelihood(self.chances(thetas, pairs, outcomes), means)
                known.update(zip(chunk, logs.tolist(), strict=True))
            return np.array([known[key] for key in keys])

        return at

    def support(self, scores: np.ndarray) -> "Support":
        return Support(self, self._distinct(scores))

    def reward_range(self, scores: np.ndarray) -> tuple[float, float]:
        means = (self.model(theta).means for theta in self._distinct(scores))
        ends = np.array([(own.min(), own.max()) for own in means])
        return ends.min(), ends.max()

    def probability_range(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        states = len(self.space.states)
        lows = highs = self.median.matrix(states)
        for theta in self._distinct(scores):
            matrix = self.model(theta).matrix(states)
            lows, highs = lows.minimum(matrix), highs.maximum(matrix)
        pairs, outcomes = entry_rows(highs), highs.indices
        return pairs * (states + 1) + outcomes, lows[pairs, outcomes], highs.data

    def __reduce__(self) -> tuple[Any, ...]:
        """For other processes: without the models that were worked out."""
        parts = self._function, self.parameters, self.space, self._returned, self.likelihood
        return type(self), parts

    def _distinct(self, scores: np.ndarray) -> np.ndarray:
        return np.unique(self.parameters.values(scores), axis=0)

    def _keep(self, theta: np.ndarray, returned: Any) -> PackedModel:
        model = self.aligned(returned)
        transitions, rewards = as_arrays(model)
        if not (isinstance(model, MDP) and np.array_equal(model.allowed, self.space.allowed)):
            model = self._checked(theta, transitions, rewards)
        self._check_shape(model.transitions)
        self._note_rewards(rewards)
        matrix = sparse.csr_array(model.matrix)
        codes, values = _distinct_values(matrix.data)
        packed = PackedModel(
            self._share(matrix.indptr.astype(np.int64)),
            self._share(matrix.indices.astype(np.int32)),
            self._share(codes),
            values,
            self._share(model.mean_rewards.flatten()),
        )
        self._models[theta.tobytes()] = packed
        self._recent.append(packed)
        while len(self._recent) > 1 and self._recent_bytes() > _RECENT_BYTES:
            self._recent.popleft()
        return packed

    def _share(self, array: np.ndarray) -> np.ndarray:
        """An equal array that another model holds, if there is one."""
        known = self._shared.setdefault(zlib.crc32(array.data), array)
        return known if known.dtype == array.dtype and np.array_equal(known, array) else array

    def _recent_bytes(self) -> int:
        sizes = {id(part): part.nbytes for model in self._recent for part in vars(model).values()}
        return sum(sizes.values())

    def _check_agreement(self, likelihood: Likelihood, theta: np.ndarray) -> None:
        """On transitions spread over the model in proportion to their probabilities."""
        median = self.median
        chances = median.values[median.codes]
        totals = chances.cumsum()
        entries = totals.searchsorted(np.random.default_rng(0).random(_COMPARED) * totals[-1])
        pairs = median.offsets.searchsorted(entries, "right") - 1
        outcomes, expected = median.successors[entries].astype(np.int64), chances[entries]
        found = likelihood(theta[None], pairs, outcomes)[0]
        if (differs := ~np.isclose(found, expected, *_AGREEMENT)).any():
            at = differs.argmax()
            raise InputError(
                f"{likelihood.describe(theta, pairs[at], outcomes[at], found[at])}, but the "
                f"function gives {expected[at]:.6g}. They must describe the same model."
            )


@dataclass(frozen=True)
class Support:
    """Indexed by pairs and outcomes as a sparse matrix is, but worked out only where asked."""

    family: LargeFamily
    thetas: np.ndarray

    def __getitem__(self, cells: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        pairs, outcomes = (np.array(part, np.int64) for part in cells)
        found = np.empty(len(pairs))
        self.family.median.chances(pairs, outcomes, found)
        for theta in self.thetas:
            if not len(left := np.flatnonzero(found == 0)):
                break
            found[left] = self.family.chances(theta[None], pairs[left], outcomes[left])[0]
        return found
