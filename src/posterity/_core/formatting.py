"""Numbers as they are shown to people."""

import math


def digits_for(low: float, high: float) -> int:
    """Enough significant figures to tell the ends of an interval apart."""
    if not (low < high and math.isfinite(high - low)):
        return 4
    size = max(abs(low), abs(high))
    return min(max(math.ceil(math.log10(size / (high - low))) + 2, 4), 12)


def interval_text(low: float, high: float) -> str:
    digits = digits_for(low, high)
    return f"{low:.{digits}g} to {high:.{digits}g}"
