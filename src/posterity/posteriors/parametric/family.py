"""A user's function from θ to a model, on the states of one task.

`Family` calls it and checks the answer. `SmallFamily` keeps the models of many θ side by side in
one table, for compiled code. Models too large for that are in `large`.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse, special

from posterity._core.errors import InputError, whole_number
from posterity.mdp.finite import MDP, model_over
from posterity.mdp.spaces import FiniteSpace
from posterity.posteriors.counts import MEAN, VISITS, Counts
from posterity.posteriors.parametric.parameters import MAX_SCORE, Parameters
from posterity.posteriors.parametric.returned import Alignment, as_arrays

NO_NOISE, BERNOULLI = np.inf, -1.0  # otherwise the noise is a Gaussian's standard deviation
MAX_TABLE_CELLS = 200_000_000
_CHUNK_CELLS = 2_000_000
_REMEMBERED_CELLS = 10_000_000
_OVERHEAD_CELLS = 30  # what Python spends on remembering one atom
_REMEDY = "The function must give a valid model for every θ that the prior allows."


class Data(NamedTuple):
    """Counts, as the likelihood reads them. A cell is pair·(S + 1) + outcome."""

    cells: np.ndarray
    counts: np.ndarray
    visits: np.ndarray
    mean_rewards: np.ndarray
    noise: float

    @classmethod
    def of(cls, counts: Counts, noise: float) -> "Data":
        pairs, outcomes, tallies = counts.listed().T
        cells = pairs * (len(counts.terminal) + 1) + outcomes
        order = cells.argsort()  # so that not even rounding depends on the order of the data
        visits, means = counts.pairs[:, VISITS], counts.pairs[:, MEAN]
        return cls(cells[order], tallies[order].astype(float), visits, means, noise)

    def log_likelihood(self, probabilities: np.ndarray, means: np.ndarray) -> np.ndarray:
        """Of each atom up to a constant, given `[atom, cell]` of these cells and `[atom, pair]`."""
        with np.errstate(divide="ignore"):
            total = np.einsum("ac,c->a", np.log(probabilities), self.counts)
        if self.noise == BERNOULLI:
            wins = self.visits * self.mean_rewards.clip(0, 1)
            losses = special.xlog1py(self.visits - wins, -means)
            total += (special.xlogy(wins, means) + losses).sum(axis=1)
        elif self.noise != NO_NOISE:
            errors = ((means - self.mean_rewards) / self.noise) ** 2
            total -= np.einsum("ap,p->a", errors, self.visits) / 2
        return total


class Family(ABC):
    """Runs share it, and their grids share points, so most models are worked out only once.

    Attributes:
        start: the distribution of the first state, if the function returns MDPs.
        rewards_vary, rewards_by_outcome: what the models so far have shown of their rewards.
    """

    def __init__(
        self, function: Callable[..., Any], parameters: Parameters, space: FiniteSpace, median: Any
    ) -> None:
        """`median` is what the function returns at the prior's median."""
        self._function, self.parameters, self.space = function, parameters, space
        self._align = Alignment(median, space) if isinstance(median, MDP) else None
        self.start = self._align.start if self._align else None
        self._first_rewards: Any = None
        self.rewards_vary = self.rewards_by_outcome = False
        self._lock = threading.RLock()  # a user's function need not be safe in threads

    @abstractmethod
    def log_likelihood(self, data: Data) -> Callable[[np.ndarray], np.ndarray]:
        """A function of scores `[atom, parameter]`."""

    @abstractmethod
    def support(self, scores: np.ndarray) -> Any:
        """As for `TabularPrior`: the outcomes that some of these atoms allow."""

    @abstractmethod
    def reward_range(self, scores: np.ndarray) -> tuple[float, float]:
        """The lowest and highest mean reward at these atoms."""

    @abstractmethod
    def probability_range(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The cells that some of these atoms allow, and their lowest and highest probabilities."""

    def aligned(self, returned: Any) -> Any:
        """What the function returned, in the order of the task's states and actions."""
        return self._align(returned) if self._align and isinstance(returned, MDP) else returned

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def _check_shape(self, transitions: Any) -> None:
        states, actions = self.space.shape
        rows = (states * actions,) if sparse.issparse(transitions) else (states, actions)
        if transitions.shape != (*rows, states):
            raise InputError(
                f"The function returned transitions of shape {transitions.shape}, not "
                f"{(*rows, states)}."
            )

    def _checked(self, theta: np.ndarray, transitions: Any, rewards: Any) -> MDP:
        try:
            self._check_shape(transitions)
            rewards = np.zeros(self.space.shape) if rewards is None else rewards
            return model_over(self.space, transitions, rewards)
        except InputError as error:
            raise InputError(f"At {self.parameters.describe(theta)}: {error} {_REMEDY}") from None

    def _note_rewards(self, rewards: Any) -> None:
        if rewards is None or self.rewards_vary:
            return
        self.rewards_by_outcome = sparse.issparse(rewards) or rewards.ndim == 3
        rewards = sparse.csr_array(rewards).data if sparse.issparse(rewards) else rewards
        if self._first_rewards is None:
            self._first_rewards = rewards.copy()
        self.rewards_vary = not np.array_equal(rewards, self._first_rewards, equal_nan=True)


class Models(NamedTuple):
    """Many models side by side, on the cells that are positive in some."""

    cells: np.ndarray
    parameters: np.ndarray  # [atom, parameter]
    probabilities: np.ndarray  # [atom, cell]
    means: np.ndarray  # [atom, pair], the rewards

    def log_likelihood(self, data: Data) -> np.ndarray:
        at = np.minimum(self.cells.searchsorted(data.cells), len(self.cells) - 1)
        if (self.cells[at] != data.cells).any():
            return np.full(len(self.parameters), -np.inf)
        return data.log_likelihood(self.probabilities[:, at], self.means)


class SmallFamily(Family):
    def __init__(
        self, function: Callable[..., Any], parameters: Parameters, space: FiniteSpace, median: Any
    ) -> None:
        super().__init__(function, parameters, space, median)
        self._chunk = max(1, _CHUNK_CELLS // (space.allowed.size * len(space.states)))
        self._lead = len(parameters.names) + space.allowed.size
        self._forget()

    def models(self, scores: np.ndarray) -> Models:
        scores = np.ascontiguousarray(scores.clip(-MAX_SCORE, MAX_SCORE))
        keys = scores.view(f"V{scores[0].nbytes}").ravel().tolist()
        with self._lock:
            if self._table.size + _OVERHEAD_CELLS * len(self._rows) > _REMEMBERED_CELLS:
                self._forget()
            if None in (rows := list(map(self._rows.get, keys))):
                missing = list(
                    {key: at for at, key in enumerate(keys) if rows[at] is None}.values()
                )
                for start in range(0, len(missing), self._chunk):
                    chunk = missing[start : start + self._chunk]
                    cells, found = self._evaluate(self.parameters.values(scores[chunk]))
                    self._remember([keys[at] for at in chunk], cells, found, len(missing) - start)
                rows = list(map(self._rows.get, keys))
            cells, table = self._cells, self._table[np.array(rows)]
        count, probabilities = len(self.parameters.names), table[:, self._lead :]
        # Only what these very atoms reach, so that nothing depends on what other runs asked for.
        if not (used := probabilities.any(axis=0)).all():
            cells, probabilities = cells[used], probabilities[:, used]
        return Models(cells, table[:, :count], probabilities, table[:, count : self._lead])

    def log_likelihood(self, data: Data) -> Callable[[np.ndarray], np.ndarray]:
        def at(scores: np.ndarray) -> np.ndarray:
            if not len(data.cells) or not len(scores):
                return np.zeros(len(scores))
            return self.models(scores).log_likelihood(data)

        return at

    def support(self, scores: np.ndarray) -> sparse.csr_array:
        shape = self.space.allowed.size, len(self.space.states) + 1
        rows, columns = np.divmod(self.models(scores).cells, shape[1])
        return sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape)

    def reward_range(self, scores: np.ndarray) -> tuple[float, float]:
        means = self.models(scores).means
        return means.min(), means.max()

    def probability_range(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        cells, _, probabilities, _ = self.models(scores)
        return cells, probabilities.min(axis=0), probabilities.max(axis=0)

    def _forget(self) -> None:
        """A row of the table holds θ, the mean rewards, and the probabilities of the cells."""
        self._rows: dict[bytes, int] = {}
        self._cells, self._table = np.empty(0, np.int64), np.empty((0, self._lead))

    def _remember(
        self, keys: list[bytes], cells: np.ndarray, found: np.ndarray, coming: int
    ) -> None:
        known, every = len(self._rows), np.union1d(self._cells, cells)

        def columns(own: np.ndarray) -> np.ndarray:
            return np.append(np.arange(self._lead), self._lead + every.searchsorted(own))

        if known + coming > len(self._table) or len(every) > len(self._cells):
            size = coming * (self._lead + len(every))
            whole_number("Parameter values × possible transitions", size, most=MAX_TABLE_CELLS)
            table = np.zeros((2 * known + coming, self._lead + len(every)))
            table[:known, columns(self._cells)] = self._table[:known]
            self._cells, self._table = every, table
        self._table[known : known + len(keys), columns(cells)] = found
        self._rows.update(zip(keys, range(known, known + len(keys)), strict=True))

    def _evaluate(self, thetas: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        distinct: dict[bytes, Any] = {}  # under a discrete prior, many atoms have one θ
        for theta in thetas:
            if (key := theta.tobytes()) not in distinct:
                arrays = as_arrays(self.aligned(self.parameters.call(self._function, theta)))
                distinct[key] = tuple(map(self._dense, arrays))
        returned = [distinct[theta.tobytes()] for theta in thetas]
        try:
            batch = self._batch(returned)
        except ValueError:
            for theta, arrays in zip(thetas, returned, strict=True):
                self._checked(theta, *arrays)
            raise InputError("The function must return rewards of one shape for every θ.") from None
        for _, rewards in returned:
            self._note_rewards(rewards)
        flat = batch.transitions.reshape(len(thetas), -1)
        used = np.flatnonzero(flat.any(axis=0))
        means = batch.mean_rewards.reshape(len(thetas), -1)
        return used + used // len(self.space.states), np.hstack([thetas, means, flat[:, used]])

    def _dense(self, array: Any) -> Any:
        states, actions = self.space.shape
        if sparse.issparse(array) and array.shape == (states * actions, states):
            return array.toarray().reshape(states, actions, states)
        return array

    def _batch(self, returned: list[tuple[Any, Any]]) -> MDP:
        self._check_shape(returned[0][0])
        nothing = np.zeros(self.space.shape)
        return model_over(
            self.space,
            np.stack([transitions for transitions, _ in returned]),
            np.stack([nothing if rewards is None else rewards for _, rewards in returned]),
        )
