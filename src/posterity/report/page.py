"""A fit as one HTML page, with no script and nothing to fetch."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from posterity.report import wording
from posterity.report.wording import Document, Quantity

_ROWS_SHOWN = 1000


def template(name: str) -> Template:
    """One of this package's, in which users' text stays text."""
    environment = Environment(
        loader=PackageLoader("posterity.report", ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"count": "{:,}".format, "percent": "{:.0%}".format}
    return environment.get_template(name)


def fit_page(document: Document) -> str:
    quantities = wording.quantities(document)
    values = [row for row in quantities if not row.name.endswith(("gain", "regret"))]
    differences = [row for row in quantities if row not in values]
    support = document["support"]
    if len(support) > _ROWS_SHOWN:
        support = sorted(support, key=lambda row: -row["state_rows"])[:_ROWS_SHOWN]
    return template("fit.html").render(
        fit=document,
        charts={"Values": _chart(values, None), "Differences": _chart(differences, 0.0)},
        reasons=wording.reasons(document),
        model_findings=wording.model_findings(document),
        rows_used=wording.rows_used(document),
        assumptions=wording.assumptions(document),
        support=support,
    )


def _chart(rows: list[Quantity], mark: float | None) -> dict[str, Any]:
    """Each interval's place on an axis that they share, as percentages of its length."""
    ends = [end for row in rows if row.interval for end in row.interval.values()]
    ends += [] if mark is None else [mark]
    low, width = min(ends, default=0), max(ends, default=0) - min(ends, default=0)

    def place(value: float) -> float:
        return round(4 + 92 * (value - low) / width, 2) if width else 50.0

    return {
        "zero": None if mark is None else place(mark),
        "rows": [
            (row, {name: place(end) for name, end in (row.interval or {}).items()}) for row in rows
        ],
    }
