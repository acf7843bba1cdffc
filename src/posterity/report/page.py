"""A fit as one HTML page, with no script and nothing to fetch."""

import math
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from posterity.report import wording
from posterity.report.diagnostics import findings, percent
from posterity.report.methods import methods
from posterity.report.origin import Origin
from posterity.report.wording import Document, Quantity

_STATES_SHOWN = 100
_ROWS_SHOWN = 30  # of actions, and of columns
_TICK_LETTERS = 28  # that fit along an axis
_FARTHEST = 25  # an arm may lie this many times the policies' span away, and still be drawn


def template(name: str) -> Template:
    """One of this package's, in which users' text stays text."""
    environment = Environment(
        loader=PackageLoader("posterity.report", ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"count": "{:,.0f}".format, "percent": percent}
    return environment.get_template(name)


def fit_page(document: Document, origin: Origin | None = None) -> str:
    quantities = wording.quantities(document)
    values = [row for row in quantities if not row.is_difference]
    gains = [row for row in quantities if row.is_difference]
    support = document["support"]
    if len(support) > _STATES_SHOWN:
        support = sorted(support, key=lambda row: -row["state_rows"])[:_STATES_SHOWN]
    paragraph, references = methods(document)
    return template("fit.html").render(
        fit=document,
        origin=origin,
        outcome=wording.outcome(document),
        measure=wording.measure(document),
        verdict=wording.verdict_sentences(document),
        values=_forest(values, has_zero=False),
        gains=_forest(gains, has_zero=True),
        reasons=wording.reasons(document),
        model_findings=wording.model_findings(document),
        parameters=wording.parameters(document),
        rows_used=wording.rows_used(document),
        findings=findings(document["diagnostics"]),
        actions=_actions(document["diagnostics"]),
        balance=_balance(document["diagnostics"]["balance"]["columns"]),
        assumptions=wording.assumptions(document),
        methods=paragraph,
        references=references,
        support=support if wording.lists_states(document) else [],
        rule_value=document.get("rule") and wording.rule_value(document["rule"]),
        state_heading=wording.state_heading(document),
    )


class _Axis:
    """Places, as percentages of its length, and round numbers to mark."""

    def __init__(self, values: list[float]) -> None:
        self.low, self.width = min(values), max(values) - min(values)
        if self.width <= 1e-9 * abs(self.low) or self.width < 1e-300:
            self.width = 0

    def place(self, value: float) -> float:
        return round(5 + 90 * (value - self.low) / self.width, 2) if self.width else 50.0

    def ticks(self) -> list[tuple[float, str]]:
        if not self.width:
            return []
        power = 10.0 ** math.floor(math.log10(self.width / 7))
        for step in (power * multiple for multiple in (1, 2, 5, 10, 20, 50)):
            first, last = math.ceil(self.low / step), math.floor((self.low + self.width) / step)
            marks = [at * step for at in range(first, last + 1)]
            labels = [f"{x:z,.8g}" if abs(x) < 1e7 else f"{x:.4g}" for x in marks]
            if (max(map(len, labels), default=0) + 2) * self.width / step <= _TICK_LETTERS:
                break
        return list(zip(map(self.place, marks), labels, strict=True))


def _forest(rows: list[Quantity], has_zero: bool) -> dict[str, Any]:
    """A forest plot: each interval's place on an axis that they share."""
    intervals = [row.interval if row.estimate and row.interval else {} for row in rows]
    policies = (one for row, one in zip(rows, intervals, strict=True) if "arm" not in row.name)
    if near := [end for interval in policies for end in interval.values()]:
        reach = _FARTHEST * (max(near) - min(near)) or math.inf
        intervals = [
            one if one and abs(one["estimate"] - near[0]) <= reach else {} for one in intervals
        ]
    ends = [end for interval in intervals for end in interval.values()]
    axis = _Axis([*ends, 0.0] if has_zero or not ends else ends)
    places = [{name: axis.place(end) for name, end in one.items()} for one in intervals]
    return {
        "zero": axis.place(0) if has_zero and ends else None,
        "ticks": axis.ticks(),
        "rows": list(zip(rows, places, strict=True)),
    }


def _actions(diagnostics: dict[str, Any]) -> list[dict[str, Any]]:
    """The commonest, in their own order."""
    sizes = diagnostics["effective_sample_size"]["actions"]
    shown = sorted(sizes, key=lambda action: -sizes[action]["rows"])[:_ROWS_SHOWN]
    return [
        sizes[action] | {"action": action, "rare": share}
        for action, share in diagnostics["overlap"]["actions"].items()
        if action in shown
    ]


def _balance(columns: list[dict[str, Any]]) -> dict[str, Any]:
    """The least balanced columns, placed on one axis."""
    columns = sorted(columns, key=lambda column: -max(column["before"], column["after"]))
    axis = _Axis([0.0, 0.2, *(column[when] for column in columns for when in ("before", "after"))])
    return {
        "ticks": axis.ticks(),
        "zero": axis.place(0.1),
        "rows": [
            (column, axis.place(column["before"]), axis.place(column["after"]))
            for column in columns[:_ROWS_SHOWN]
        ],
    }
