"""The unknowns of a user's function, and their priors.

The posterior is worked out on the parameters' standard normal scores. Every prior is then N(0, I)
with no edges, and a posterior far out in a tail keeps its digits.
"""

import contextlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from posterity._core.errors import InputError, whole_number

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
        columns = zip(self._marginals, scores.clip(-MAX_SCORE, MAX_SCORE).T, strict=True)
        return np.column_stack([marginal.at(own) for marginal, own in columns])

    def vector(self, theta: Any) -> np.ndarray:
        """θ from the form in which the prior was given."""
        try:
            listed = [theta[name] for name in self.names] if isinstance(theta, Mapping) else theta
            return np.array(listed, float).reshape(len(self.names))
        except (KeyError, TypeError, ValueError):
            raise InputError(f"Give a number for each of {', '.join(self.names)}.") from None

    def check_function(self, function: Any, name: str = "function", *first: str) -> None:
        """`first` names the arguments that come before θ."""
        try:
            self._apply(inspect.signature(function).bind, np.zeros(len(self.names)), first)
        except TypeError as error:
            takes = {dict: "its parameters by name", list: "one vector", float: "one number"}
            arguments = ", ".join([*first, takes[self._form]])
            raise InputError(f"With this prior, the {name} takes {arguments}: {error}.") from None

    def call(self, function: Callable[..., Any], theta: np.ndarray) -> Any:
        try:
            return self._apply(function, theta)
        except Exception as error:
            raise InputError(
                f"At {self.describe(theta)}, the function raised {error!r}."
            ) from error

    def arguments(self, theta: np.ndarray) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """θ as a function takes it, by position and by name. It may be `[parameter, case]`."""
        if self._form is list:
            return (theta.copy(),), {}
        values = theta.tolist() if theta.ndim == 1 else list(theta)
        if any(self.discrete):  # so that the function can count and index with them
            pairs = zip(values, self.discrete, strict=True)
            values = [_whole_if_possible(x) if discrete else x for x, discrete in pairs]
        if self._form is dict:
            return (), dict(zip(self.names, values, strict=True))
        return (values[0],), {}

    def _apply(
        self, function: Callable[..., Any], theta: np.ndarray, first: tuple[Any, ...] = ()
    ) -> Any:
        positional, named = self.arguments(theta)
        return function(*first, *positional, **named)

    def describe(self, theta: np.ndarray) -> str:
        return ", ".join(
            f"{name} = {value:.6g}" for name, value in zip(self.names, theta, strict=True)
        )


def _whole_if_possible(value: Any) -> Any:
    if isinstance(value, float):
        return int(value) if value.is_integer() else value
    return value if (value % 1).any() else value.astype(np.int64)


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
