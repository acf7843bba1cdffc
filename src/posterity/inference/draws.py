"""Posterior draws of a quantity, and their summaries."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np

from posterity._core.errors import credible_level
from posterity._core.formatting import digits_for, interval_text

MAX_DRAWS = 10_000_000


@dataclass(frozen=True, eq=False)
class Draws:
    """`draws` has one entry for each draw along its first axis. Summaries have its other axes.

    Attributes:
        below, above: how far an interval reaches beyond the central one. They allow for ties
            between actions.
        bias: how far the `estimate` lies below the median, for the same reason.
        least, most: what no interval or estimate passes.
    """

    draws: np.ndarray
    _: KW_ONLY
    below: np.ndarray | float = 0.0
    above: np.ndarray | float = 0.0
    bias: np.ndarray | float = 0.0
    least: float = -np.inf
    most: float = np.inf

    def entry(self, index: int) -> "Draws":
        """Those of one entry of a vector, such as one player's value."""
        below, above, bias = (
            np.broadcast_to(by, self.draws.shape[1:])[index]
            for by in (self.below, self.above, self.bias)
        )
        return replace(self, draws=self.draws[:, index], below=below, above=above, bias=bias)

    @property
    def estimate(self) -> Any:
        """The median, less any `bias`."""
        return np.clip(self.median - self.bias, self.least, self.most)

    @property
    def mean(self) -> Any:
        """Over the draws."""
        return self.draws.mean(axis=0)

    @property
    def median(self) -> Any:
        """Over the draws."""
        return self.quantile(0.5)

    @property
    def sd(self) -> Any:
        """The standard deviation over the draws."""
        with np.errstate(invalid="ignore"):  # of infinite values, it is NaN
            return self.draws.std(axis=0)

    def quantile(self, share: float) -> Any:
        """The least draw that at least this `share` of the draws do not exceed."""
        # Interpolating would turn infinite values into NaN.
        return np.quantile(self.draws, share, axis=0, method="inverted_cdf")

    def interval(self, level: float = 0.95) -> tuple[Any, Any]:
        """The central credible interval, with any allowance `below` and `above`."""
        level = credible_level(level)
        tail = round((1 - level) / 2, 12)  # or 0.95 gives a hair over 0.025, and one draw too many
        low = np.maximum(self.quantile(tail) - self.below, self.least)
        high = np.minimum(self.quantile(1 - tail) + self.above, self.most)
        return (float(low), float(high)) if self.draws.ndim == 1 else (low, high)

    def to_dict(self, level: float = 0.95) -> dict[str, Any]:
        """The `estimate`, with the interval."""
        numbers = (self.estimate, *self.interval(level))
        return dict(zip(("estimate", "low", "high"), np.array(numbers).tolist(), strict=True))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.draws, dtype=dtype, copy=copy)

    def __neg__(self) -> "Draws":
        below, above, least, most = self.above, self.below, -self.most, -self.least
        return Draws(-self.draws, below=below, above=above, bias=-self.bias, least=least, most=most)

    def __len__(self) -> int:
        return len(self.draws)

    def __repr__(self) -> str:
        if self.draws.ndim > 1:
            return f"Draws({len(self):,} of shape {self.draws.shape[1:]})"
        low, high = self.interval()
        estimate = f"{self.estimate:.{digits_for(low, high)}g}"
        return f"{estimate} (95% credible interval {interval_text(low, high)})"
