"""The result of `effects` as text, for Python and the terminal alike."""

from typing import Any

from posterity.report.terminal import paragraphs, table_lines, wrapped
from posterity.report.wording import Document, figures, widened_for_losses


def effects_text(document: Document) -> str:
    outcome = document["outcome"]
    parts = [_table(f"Effect on {outcome}", document["effects"], sign="+")]
    if document["ratios"]:
        parts.append(_table(f"Risk ratio of {outcome}", document["ratios"], sign=""))
    return paragraphs(*parts, *map(wrapped, effects_notes(document)))


def effects_notes(document: Document) -> list[list[str]]:
    """The paragraphs beneath the tables."""
    return [_explanations(document), _rows_used(document), _assumptions(document)]


def _table(title: str, terms: list[dict[str, Any]], sign: str) -> list[str]:
    headers, rows = [title, "estimate", "95% interval", "p"], []
    for term in terms:
        if term["withheld"]:
            rows.append((term["term"], "withheld", "", ""))
        else:
            estimate, low, high = figures(term["estimate"], term["low"], term["high"], sign)
            chance = "<0.001" if term["p_value"] < 0.001 else f"{term['p_value']:.3f}"
            rows.append((term["term"], estimate, f"{low} to {high}", chance))
    return table_lines(headers, rows, numeric=headers[1:])


def _explanations(document: Document) -> list[str]:
    lines = []
    if document["by"]:
        where = " and ".join(f"{name} is {value}" for name, value in document["by"].items())
        lines.append(
            f"The main effect is the effect where {where}. A row with × says how it changes for "
            "one unit more of that moderator, or in that category."
        )
    withheld = [term["withheld"] for term in document["effects"] + (document["ratios"] or [])]
    lines += [f"Withheld: {reason}" for reason in dict.fromkeys(withheld) if reason]
    lines += widened_for_losses(document)
    return lines


def _rows_used(document: Document) -> list[str]:
    rows, subjects = document["rows"], document["subjects"]
    whose = f", from {subjects:,} subject{'s' * (subjects != 1)}" * document["has_subjects"]
    lines = [f"Used {rows['used']:,} of {rows['read']:,} rows{whose}."]
    lines += [f"{count:,} not used: {reason}." for reason, count in rows["unused"].items()]
    if any(action["missing"] for action in document["actions"]):
        shares = (
            f"{one['missing']:,} of {one['rows']:,} ({one['missing'] / one['rows']:.0%}) after "
            f"{one['action']}"
            for one in document["actions"]
        )
        lines.append(f"Missing outcomes: {'; '.join(shares)}.")
    for name, count in document["partly_missing"].items():
        lines.append(
            f"{name} is missing in {count:,} rows, which are kept, with a term that marks them."
        )
    return lines


def _assumptions(document: Document) -> list[str]:
    adjusted = ", ".join([*document["adjust"], *document["by"]])
    adjustment = f", adjusted for {adjusted}" if adjusted else ""
    chosen = (
        "each action was chosen with the probability that the log gives"
        if document["logged_probabilities"]
        else "actions were randomised, with the same probabilities in every row (if they varied, "
        "name their column)"
    )
    units = f"the {document['units']:,} {document['unit']} are independent"
    if not document["has_subjects"] and document["unit"] == "rows":
        units += " (if a person has several, name the subject's column)"
    assumed = [chosen, units]
    if any(action["missing"] for action in document["actions"]):
        assumed.append(
            "missing outcomes were like the recorded ones in similar rows"
            + ", apart from one action's excess" * bool(document["excess_loss"])
        )
    return [
        f"Method: weighted and centred least squares{adjustment}, with Mancl–DeRouen standard "
        "errors. An effect is on the next outcome only. It is averaged over the earlier actions "
        "that this trial took.",
        f"Assumed: {'; '.join(assumed)}.",
    ]
