"""Which labelled codes of a Stata, SPSS or SAS column may not be numbers, such as 99 "refused"."""

import re
from collections.abc import Collection, Mapping

import numpy as np

from posterity.io.frames import as_text

_NO_ANSWER = re.compile(
    r"refus|\bdeclined to|prefer not|\bmissing\b|unknown|\binap|\binvalid|\bskipped\b"
    r"|(do ?n.?t|not|does ?n.?t) know|^(dk|na|n/a|nr|rf)\b|\b(no|non).?(answer|data|reply)"
    r"|\bnot (applicable|answered|ascertained|asked|assessed|available|collected|done|measured"
    r"|recorded|reported|stated)|keine angabe|wei(ß|ss) nicht|verweigert|ne sait pas|no sabe",
    re.IGNORECASE,
)
# The codes that surveys keep for answers that are not on the scale.
_SPECIAL_CODE = re.compile(r"-\d+|[789]|([5-8])\1+|9+[5-9]|99+\d")
_OWN_CODE_FIRST = re.compile(r"^\[?-?\d+\s*[.:=)\]]\s+")


def doubtful_codes(values: Collection[float], labels: Mapping[float, str]) -> list[float]:
    """Those of a column's distinct `values` that may stand for a missing answer.

    Either the label says so, or the code is a special one that is not part of a scale. The second
    test does not depend on the language.
    """
    if {*values} <= {0, 1}:  # yes or no, even if no is called "refused" or "not available"
        return []
    labels = {code: _OWN_CODE_FIRST.sub("", label) for code, label in labels.items()}
    special = {code for code, label in labels.items() if _is_special(code, label)}
    scale = _scale(sorted({*values, *labels}), special)

    def is_on_scale(code: float) -> bool:
        if code == min(labels) == -max(labels):  # as in −5 "much worse" to 5 "much better"
            return True
        if 0 < code < 10 and len(labels) == 2 and min(labels) <= min(values) <= max(values) <= code:
            return True  # the top of a short scale, of which only the ends have labels
        if code not in scale:
            return False
        has_labelled_ends = scale[0] in labels and scale[-1] in labels and code > 0
        return has_labelled_ends or 0 < code < 10 or all(value in labels for value in values)

    return [
        code
        for code in sorted(labels.keys() & values)
        if _NO_ANSWER.search(labels[code]) or (code in special and not is_on_scale(code))
    ]


def _is_special(code: float, label: str) -> bool:
    """A label such as "week 8" or "99 or more" shows that its code is a number."""
    text = as_text(code)
    return bool(_SPECIAL_CODE.fullmatch(text)) and text not in re.findall(r"-?\d+", label)


def _scale(codes: list[float], special: set[float]) -> list[float]:
    """The ordinary codes, with the special ones that follow on from them with no wider gap."""
    ordinary = [code for code in codes if code not in special] or codes[:1]
    step = np.diff(ordinary).max(initial=1)
    runs = np.split(codes, np.flatnonzero(np.diff(codes) > step) + 1)
    return next(run.tolist() for run in runs if ordinary[0] in run)
