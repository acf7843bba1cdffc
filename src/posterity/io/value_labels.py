"""Which labelled codes of a Stata, SPSS or SAS column may not be numbers, such as 99 "refused".

The labels' words are never read. They may be in any language, and 6 after 1 to 5 could as well be
"don't know" as the top of the scale.
"""

from collections.abc import Set

# The labelled points of the usual rating scales, narrowest first. Not 1, 4 and 7, since that may be
# a scale of four, with 7 for a refusal.
_ANCHORS = (
    *({1, 5}, {1, 7}, {-3, 3}, {-3, 0, 3}, {1, 10}),
    *({0, 10}, {0, 5, 10}, {-5, 5}, {-5, 0, 5}, {0, 100}, {0, 50, 100}),
)


def doubtful_codes(values: Set[float], labelled: Set[float], missing: Set[float]) -> Set[float]:
    """Those of a column's `values` that have a label, and cannot be told to be amounts.

    `missing` is the codes that the user has said are missing in this very column.
    """
    labelled = labelled - missing
    if values <= {0, 1}:  # yes or no, even if no is called "refused" or "not available"
        return set()
    if missing and values <= labelled and _is_unbroken(labelled, min(values), max(values)):
        return set()
    for anchors in _ANCHORS:
        low, high = min(anchors), max(anchors)
        is_anchored = {code for code in labelled if low <= code <= high} == anchors
        is_within = all(low < value < high for value in values - labelled)
        if is_anchored and is_within and values != anchors:  # 1 and 5 alone are often yes and no
            return values & labelled - anchors
    return values & labelled


def _is_unbroken(codes: Set[float], low: float, high: float) -> bool:
    return sum(low <= code <= high for code in codes) == high - low + 1
