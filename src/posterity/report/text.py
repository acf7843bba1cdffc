"""A fit as text: what `print(fit)` and `posterity fit` both show."""

from posterity.report import wording
from posterity.report.diagnostics import findings
from posterity.report.terminal import paragraphs, printable, table_lines, wrapped
from posterity.report.wording import Document

_STATES_SHOWN = 20


def fit_text(document: Document) -> str:
    headers = [document["objective"], "estimate", f"95% {document['method']['intervals']} interval"]
    rows = [(row.title, row.estimate, row.limits) for row in wording.quantities(document)]
    parameters = wording.parameters(document)
    checks = (finding.line for finding in findings(document["diagnostics"]))
    is_measured = document["method"].get("estimator") == "continuous model"
    return paragraphs(
        [printable(document["headline"])],
        table_lines(headers, rows, numeric=headers[1:]),
        wrapped([*wording.reasons(document), *wording.model_findings(document)]),
        table_lines(["parameter", *headers[1:]], parameters, headers[1:]) if parameters else [],
        _policy(document) if wording.lists_states(document) else [],
        _rule(document) if is_measured or not wording.lists_states(document) else [],
        wrapped(wording.rows_used(document)),
        ["Checks:", *wrapped(checks, "- ")],
        ["Assumed:", *wrapped(wording.assumptions(document), "- ")],
    )


def _rule(document: Document) -> list[str]:
    if not document.get("rule") or document["method"].get("thresholds"):
        return []
    if "question" not in document["rule"]["tree"]:
        return wrapped([f"Simple rule: always {document['rule']['text']}."])
    tree = (f"  {printable(line)}" for line in document["rule"]["text"].split("\n"))
    return ["Simple rule:", *tree, *wrapped(wording.importance(document))]


def _policy(document: Document) -> list[str]:
    support = list({row["state"]: row for row in document["support"]}.values())
    hidden = len(support) - _STATES_SHOWN
    if hidden > 0:
        support = sorted(support, key=lambda row: -row["state_rows"])[:_STATES_SHOWN]
    headers = [wording.state_heading(document), "learned action", "rows", "done now", "chance best"]
    rows = []
    for row in support:
        cells = [row["state"], f"({row['basis']})", f"{row['state_rows']:,}", "", ""]
        if row["basis"] == "learned":
            chance = row["chance_best"]
            cells[1], cells[3] = row["action"], f"{row['current_share']:.0%}"
            cells[4] = "" if chance is None else ">99%" if chance > 0.99 else f"{chance:.0%}"
        rows.append(cells)
    width = len(headers) - (document["best_action"] is None)
    lines = table_lines(headers[:width], [cells[:width] for cells in rows], numeric=headers[2:])
    if hidden > 0:
        lines.append(
            f"... and {hidden:,} rarer states. policy.csv, or policy_table(), has them all."
        )
    if len(document.get("policy_by_step", ())) > 1:
        lines.append("These are for the first step. policy.csv, or policy_table(), has every step.")
    return lines
