"""A user's function from θ to a model: its parameters, and its models at many θ.

The posterior is worked out on the parameters' standard normal scores. Every prior is then N(0, I)
with no edges, and a posterior far out in a tail keeps its digits.
"""

import contextlib
import inspect
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse, special

from posterity._core.arrays import numeric
from posterity._core.errors import InputError, whole_number
from posterity.mdp.finite import MDP, model_over
from posterity.mdp.spaces import FiniteSpace
from posterity.posteriors.counts import MEAN, VISITS, Counts

MAX_PARAMETERS = 50
MAX_SCORE = 37.0  # the normal tail beyond it underflows


Distribution = object  # of one variable, from either generation of `scipy.stats`


class Parameters:
    """Independent SciPy distributions: one, a list, or a dict by name."""

    def __init__(self, prior: Any) -> None:
        self._form = dict if isinstance(prior, Mapping) else list if np.iterable(prior) else float
        if self._form is dict:
            named = {str(name): distribution for name, distribution in prior.items()}
        elif self._form is list:
            named = {f"theta[{index}]": distribution for index, distribution in enumerate(prior)}
        else:
            named = {"theta": prior}
        whole_number("The number of parameters", len(named), most=MAX_PARAMETERS)
        self.names = list(named)
        self._marginals = [_Marginal.of(*item) for item in named.items()]
        self.discrete = [marginal.is_discrete for marginal in self._marginals]

    def values(self, scores: np.ndarray) -> np.ndarray:
        """θ from scores, both `[atom, parameter]`."""
        columns = zip(self._marginals, scores.T, strict=True)
        return np.column_stack([marginal.at(own) for marginal, own in columns])

    def vector(self, theta: Any) -> np.ndarray:
        """θ from the form in which the prior was given."""
        try:
            listed = [theta[name] for name in self.names] if isinstance(theta, Mapping) else theta
            return np.array(listed, float).reshape(len(self.names))
        except (KeyError, TypeError, ValueError):
            raise InputError(f"Give a number for each of {', '.join(self.names)}.") from None

    def check_function(self, function: Any) -> None:
        try:
            self._apply(inspect.signature(function).bind, np.zeros(len(self.names)))
        except TypeError as error:
            takes = {dict: "its parameters by name", list: "one vector", float: "one number"}
            raise InputError(
                f"With this prior, the function takes {takes[self._form]}: {error}."
            ) from None

    def call(self, function: Callable[..., Any], theta: np.ndarray) -> Any:
        try:
            return self._apply(function, theta)
        except Exception as error:
            raise InputError(
                f"At {self.describe(theta)}, the function raised {error!r}."
            ) from error

    def _apply(self, function: Callable[..., Any], theta: np.ndarray) -> Any:
        if self._form is list:
            return function(theta.copy())
        values = theta.tolist()
        if any(self.discrete):  # so that the function can count and index with them
            pairs = zip(values, self.discrete, strict=True)
            values = [int(x) if discrete and x.is_integer() else x for x, discrete in pairs]
        if self._form is dict:
            return function(**dict(zip(self.names, values, strict=True)))
        return function(values[0])

    def describe(self, theta: np.ndarray) -> str:
        return ", ".join(
            f"{name} = {value:.6g}" for name, value in zip(self.names, theta, strict=True)
        )


class _Marginal(NamedTuple):
    """One parameter's prior. Each pair is for the lower tail and the upper."""

    quantiles: tuple[Any, Any]
    tails: tuple[Any, Any]
    median: float
    is_discrete: bool

    @classmethod
    def of(cls, name: str, distribution: Any) -> "_Marginal":
        for methods in (("ppf", "isf", "cdf", "sf"), ("icdf", "iccdf", "cdf", "ccdf")):
            with contextlib.suppress(AttributeError, TypeError):
                lower, upper, *tails = (getattr(distribution, method) for method in methods)
                if np.ndim(median := lower(0.5)) == 0 and np.isfinite(median):
                    is_flat = median in lower(np.array([0.5 - 1e-7, 0.5 + 1e-7]))
                    return cls((lower, upper), (tails[0], tails[1]), float(median), is_flat)
        raise InputError(
            f"The prior of {name} must be one valid SciPy distribution of one variable, such as "
            "scipy.stats.beta(2, 5)."
        )

    def at(self, scores: np.ndarray) -> np.ndarray:
        """The values whose normal scores these are."""
        values, tails = np.empty(len(scores)), special.ndtr(-np.abs(scores))
        for upper, side in enumerate((scores <= 0, scores > 0)):
            if side.any():
                with np.errstate(all="ignore"):
                    values[side] = self.quantiles[upper](tails[side])
            # Many distributions find an upper quantile from 1 − tail, which rounds to 1.
            if (lost := side & ~np.isfinite(values)).any():
                values[lost] = self._by_bisection(tails[lost], upper)
        return values

    def _by_bisection(self, tails: np.ndarray, upper: int) -> np.ndarray:
        sign, low, high = 2 * upper - 1, np.full(len(tails), -50.0), np.full(len(tails), 700.0)
        for _ in range(64):  # on the log of the distance from the median
            middle = (low + high) / 2
            is_short = self.tails[upper](self.median + sign * np.exp(middle)) > tails
            low, high = np.where(is_short, middle, low), np.where(is_short, high, middle)
        values = self.median + sign * np.exp(high)
        return values.round() if self.is_discrete else values


NO_NOISE, BERNOULLI = np.inf, -1.0  # otherwise the noise is a Gaussian's standard deviation
MAX_MODEL_CELLS = 10_000_000
MAX_TABLE_CELLS = 200_000_000
_CHUNK_CELLS = 2_000_000
_REMEMBERED_CELLS = 10_000_000
_OVERHEAD_CELLS = 30  # what Python spends on remembering one atom
_REMEDY = "The function must give a valid model for every θ that the prior allows."


class Models(NamedTuple):
    """Many models side by side. A cell is pair·(S + 1) + next state, and is positive in some."""

    cells: np.ndarray
    parameters: np.ndarray  # [atom, parameter]
    probabilities: np.ndarray  # [atom, cell]
    means: np.ndarray  # [atom, pair], the rewards

    def log_likelihood(self, data: "Data") -> np.ndarray:
        """Of each atom, up to a constant."""
        at = np.minimum(self.cells.searchsorted(data.cells), len(self.cells) - 1)
        if (self.cells[at] != data.cells).any():
            return np.full(len(self.parameters), -np.inf)
        with np.errstate(divide="ignore"):
            total = np.einsum("ac,c->a", np.log(self.probabilities[:, at]), data.counts)
        if data.noise == BERNOULLI:
            wins = data.visits * data.mean_rewards.clip(0, 1)
            losses = special.xlog1py(data.visits - wins, -self.means)
            total += (special.xlogy(wins, self.means) + losses).sum(axis=1)
        elif data.noise != NO_NOISE:
            errors = ((self.means - data.mean_rewards) / data.noise) ** 2
            total -= np.einsum("ap,p->a", errors, data.visits) / 2
        return total


class Data(NamedTuple):
    """Counts, as the likelihood reads it."""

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


def as_arrays(returned: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """Transitions and any rewards, copied, from whatever a user's function may return."""
    if returned is None:
        raise InputError("The function returned None. Return the transitions.")
    if isinstance(returned, MDP):
        returned = returned.transitions, returned.rewards
    if isinstance(returned, tuple) and len(returned) == 2:
        return _dense("transitions", returned[0]), _dense("rewards", returned[1])
    return _dense("transitions", returned), None


def check_same_space(returned: FiniteSpace, given: FiniteSpace) -> None:
    """A returned model is read by position, so its labels must not say otherwise."""
    if returned.shape != given.shape:
        return  # `Family` names the shapes
    for own, other in ((returned.states, given.states), (returned.actions, given.actions)):
        if own != other and set(own) == set(other):
            raise InputError(
                f"The function's model lists the {own.kind}s as {own}, but here they are {other}. "
                "List them in the same order."
            )
    if (barred := given.allowed & ~returned.allowed).any():
        raise InputError(
            f"The function's model does not allow {given.name_pair(barred.argmax())}. Give that "
            "model's terminal= and allowed= here too."
        )


def _dense(name: str, array: Any) -> np.ndarray:
    if type(array) is np.ndarray and array.dtype == float:
        return array.copy()
    if sparse.issparse(array):
        whole_number(
            "A parametric model's states² × actions", np.prod(array.shape), most=MAX_MODEL_CELLS
        )
        return array.toarray().reshape(array.shape[1], -1, array.shape[1])
    return numeric(f"The function's {name}", array)


class Family:
    """Runs share it, and their grids share points, so most models are worked out only once."""

    def __init__(
        self, function: Callable[..., Any], parameters: Parameters, space: FiniteSpace
    ) -> None:
        self._function, self.parameters, self.space = function, parameters, space
        states, actions = space.shape
        self._shape = states, actions, states
        cells = whole_number(
            "A parametric model's states² × actions", states**2 * actions, most=MAX_MODEL_CELLS
        )
        self._chunk = max(1, _CHUNK_CELLS // cells)
        self._lead = len(parameters.names) + space.allowed.size
        self._forget()
        self._first_rewards: np.ndarray | None = None
        self.rewards_vary = False
        self._lock = threading.Lock()  # a user's function need not be safe in threads

    @property
    def rewards_by_outcome(self) -> bool:
        return self._first_rewards is not None and self._first_rewards.ndim == 3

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

    def log_likelihood(self, scores: np.ndarray, data: Data) -> np.ndarray:
        if not len(data.cells) or not len(scores):
            return np.zeros(len(scores))
        return self.models(scores).log_likelihood(data)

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
                distinct[key] = as_arrays(self.parameters.call(self._function, theta))
        returned = [distinct[theta.tobytes()] for theta in thetas]
        try:
            batch = self._checked(returned)
        except ValueError:
            for theta, arrays in zip(thetas, returned, strict=True):
                try:
                    self._checked([arrays])
                except InputError as error:
                    fault = str(error).replace("model 0, ", "")
                    raise InputError(
                        f"At {self.parameters.describe(theta)}: {fault} {_REMEDY}"
                    ) from None
            raise InputError("The function must return rewards of one shape for every θ.") from None
        if returned[0][1] is not None:
            if self._first_rewards is None:
                self._first_rewards = returned[0][1]
            self.rewards_vary = self.rewards_vary or not all(
                np.array_equal(rewards, self._first_rewards, equal_nan=True)
                for _, rewards in returned
                if rewards is not None
            )
        flat = batch.transitions.reshape(len(thetas), -1)
        used = np.flatnonzero(flat.any(axis=0))
        means = batch.mean_rewards.reshape(len(thetas), -1)
        return used + used // self._shape[0], np.hstack([thetas, means, flat[:, used]])

    def _checked(self, returned: list[tuple[np.ndarray, np.ndarray | None]]) -> MDP:
        space = self.space
        if (shape := returned[0][0].shape) != self._shape:
            raise InputError(
                f"The function returned transitions of shape {shape}, not {self._shape}."
            )
        nothing = np.zeros(space.shape)
        return model_over(
            space,
            np.stack([transitions for transitions, _ in returned]),
            np.stack([nothing if rewards is None else rewards for _, rewards in returned]),
        )
