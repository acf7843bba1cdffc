"""A fit's document in plain words, for the terminal and the page alike."""

import math
import textwrap
from collections.abc import Iterable
from typing import Any, NamedTuple

from posterity.mdp.objectives import Discounted, Horizon, UntilTerminal, objective_from_json

Document = dict[str, Any]

_TITLES = {
    "current": "Current practice",
    "learned": "Learned policy",
    "gain": "Gain",
    "optimal": "Best possible",
    "regret": "Regret",
    "best_action": "Chance of being best",
}
_SELECTION_BIAS = (
    "A policy looks too good on the log that it was learned from, so an allowance for that is "
    "taken off the estimates and lower limits of the learned policy, the gain and the best "
    "possible. It is in proportion to the regret."
)
_ACTIONS_SHOWN = 8
_WIDTH = 96
_SIMULATED = "The best possible is the best policy that the planner found, so it may be low."


class Quantity(NamedTuple):
    name: str
    title: str
    interval: dict[str, float] | None
    estimate: str
    limits: str

    @property
    def text(self) -> str:
        both = self.estimate and self.limits
        return f"{self.estimate} ({self.limits})" if both else self.estimate or self.limits


def figures(estimate: float, low: float, high: float, sign: str = "") -> list[str]:
    """To two figures of the interval's half-width, and at most six of the numbers themselves."""
    size = max(abs(estimate), abs(low), abs(high))
    if not 1e-7 < size < 1e12:
        return [f"{value:{sign}z.3g}" for value in (estimate, low, high)]
    decimals = max(1 - math.floor(math.log10(max((high - low) / 2, size * 1e-4))), 0)
    return [f"{value:{sign}z,.{decimals}f}" for value in (estimate, low, high)]


def wrapped(sentences: Iterable[str]) -> list[str]:
    """As lines for a terminal, each sentence starting one."""
    wrapper = textwrap.TextWrapper(_WIDTH, subsequent_indent="  ", break_on_hyphens=False)
    return [line for sentence in sentences for line in wrapper.wrap(sentence)]


def headline(document: Document) -> str:
    best = _best_arm(document)
    return f"{_verdict(document, keeps=not best)} {best}".strip()


def _verdict(document: Document, keeps: bool) -> str:
    """To keep current practice is no advice if that is to go on randomising."""
    gain, baseline = document["gain"], _name(document["baseline"])
    under = " under the stated model" if "model" in document["method"] else ""
    lead = (
        "Keep current practice" if keeps and document["baseline"] == "current" else "Inconclusive"
    )
    if gain is None:
        return f"{lead}: this log cannot show whether another policy would do better."
    estimate, low, high = figures(**gain)
    effect = f"{'lowers' if document['costs'] else 'raises'} {_measure(document)}"
    size = f"by about {estimate} (95% interval {low} to {high})"
    if document["verdict"] == "better":
        return f"The learned policy is better than {baseline}{under}: it {effect} {size}."
    if document["doubts"] and gain["low"] > 0:
        seems = "Under the stated model" if under else "On the outcomes seen,"
        return f"Not confirmed. {seems} the learned policy {effect} {size}. {document['doubts'][0]}"
    scale = abs((document["current"] or gain)["estimate"])
    if max(gain["high"], -gain["low"]) <= 1e-6 * scale:
        return f"{lead}: the log gives no ground for doing anything else."
    ends = (-gain["high"], -gain["low"]) if document["costs"] else (gain["low"], gain["high"])
    _, low, high = figures(gain["estimate"], *ends, sign="+")
    than = "" if lead.startswith("Keep") else f" than {baseline}"
    return (
        f"{lead}: the log does not show that the learned policy is better{than}{under}. "
        f"It could change {_measure(document)} by anything from {low} to {high}."
    )


def _best_arm(document: Document) -> str:
    if not document["randomised"] or document["best_arm"] is None:
        return ""
    rivals = [row for row in document["contrasts"] if row["policy"] != "learned"]
    if all(row["verdict"] == "better" for row in rivals):
        estimate, low, high = figures(
            rivals[0]["estimate"], rivals[0]["low"], rivals[0]["high"], "+"
        )
        return (
            f"The best arm is {document['best_arm']}: {estimate} ({low} to {high}) against "
            f"{rivals[0]['baseline']}."
        )
    rival = next(row for row in rivals if row["verdict"] != "better")
    return (
        f"Of the arms, {document['best_arm']} has the best estimate, but is not shown to beat "
        f"{rival['baseline']}."
    )


def _name(policy: str) -> str:
    return {"current": "current practice", "learned": "the learned policy"}.get(policy, policy)


def _measure(document: Document) -> str:
    reward = "cost" if document["costs"] else "reward"
    match objective_from_json(document["objective_fields"]):
        case Horizon(steps=steps):
            return f"the expected {reward}" + (f" over {steps} steps" if steps > 1 else "")
        case Discounted():
            return f"the expected total {reward} (discounted)"
        case UntilTerminal():
            return f"the expected total {reward} of an episode"
        case _:
            return f"the long-run {reward} per step"


def quantities(document: Document) -> list[Quantity]:
    listed = [(name, _TITLES[name], document[name]) for name in list(_TITLES)[:-1]]
    if own := document["own_policy"]:
        listed[3:3] = [("own", "Your policy", own["value"]), ("own_gain", "Its gain", own["gain"])]
    arms = document["arms"].items() if document["randomised"] else ()
    listed += [("arm", f"Always {action}", interval) for action, interval in arms]
    rows = []
    for name, title, interval in listed:
        estimate, limits = "withheld", ""
        if interval is not None:
            estimate, low, high = figures(**interval, sign="+" if name.endswith("gain") else "")
            limits = f"{low} to {high}"
            if name == "regret" and "model" not in document["method"]:
                estimate, limits = "", f"at most {high}"
        rows.append(Quantity(name, title, interval, estimate, limits))
    return rows


def reasons(document: Document) -> list[str]:
    """Why each quantity is withheld, with each reason given once."""
    withheld = {_TITLES[name]: reason for name, reason in document["withheld"].items()}
    if own := document["own_policy"]:
        titles = {"value": "Your policy", "gain": "Its gain"}
        withheld |= {titles[name]: reason for name, reason in own["withheld"].items()}
    if document["randomised"]:
        withheld |= {f"Always {arm}": reason for arm, reason in document["arms_withheld"].items()}
    grouped: dict[str, list[str]] = {}
    for title, reason in withheld.items():
        grouped.setdefault(reason, []).append(title[0].lower() + title[1:])
    doubts = [f"Your policy: {doubt}" for doubt in own["doubts"]] if own else []
    lines = [f"Withheld: {', '.join(titles)}. {reason}" for reason, titles in grouped.items()]
    return doubts + lines


def model_findings(document: Document) -> list[str]:
    method, lines = document["method"], []
    for turn in method.get("thresholds", ()):
        limits = f"{turn['low'] or 'never'} to {turn['high'] or 'never'}"
        lines.append(f"Choose {turn['action']} from state {turn['estimate']} (95%: {limits}).")
    named = (
        {"The learned policy's value per step": method["per_step"]} if "per_step" in method else {}
    )
    for name, interval in (named | method.get("parameters", {})).items():
        lines.append("{}: {} (95%: {} to {}).".format(name, *figures(**interval)))
    for check in method.get("checks", ()):
        outcome = "passed" if check["passed"] else "FAILED" if check["decisive"] else "CAUTION"
        lines.append(f"Model check, {outcome}: {check['detail']}")
    return lines


def rows_used(document: Document) -> list[str]:
    rows, subjects = document["rows"], document["subjects"]
    used = f"Used {rows['used']:,} of {rows['read']:,} rows, from {subjects:,} subject"
    return [
        f"{used}{'s' * (subjects != 1)}.",
        *(f"{count:,} not used: {reason}." for reason, count in rows["unused"].items()),
        *_losses(document["losses"]),
        *document["notes"],
    ]


def _losses(by_action: dict[str, dict[str, int]]) -> list[str]:
    lines = []
    for kind, title in (("missing", "Missing outcomes"), ("dropout", "Dropout")):
        shares = {
            action: row[kind] / row["decisions"]
            for action, row in by_action.items()
            if row["decisions"]
        }
        if any(shares.values()):
            highest = sorted(shares, key=lambda action: -shares[action])[:_ACTIONS_SHOWN]
            lines.append(f"{title}: {', '.join(f'{shares[a]:.1%} after {a}' for a in highest)}.")
    return lines


def assumptions(document: Document) -> list[str]:
    method = document["method"]
    if "model" in method:
        kind = (
            f"The intervals are 95% credible intervals, from {method['draws']:,} posterior draws. "
            f"They hold only if the model ({method['model']}) is right."
        )
    elif "units" not in method:
        kind = f"The intervals are 95% {method['intervals']} intervals."
    else:
        kind = (
            f"The intervals are 95% confidence intervals. They take {method['units']:,} "
            f"{method['unit']} to be independent, and judge the learned policy on rows that it was "
            "not learned from."
        )
    chosen = (
        "Each action was chosen with the probability that the log gives."
        if method.get("logged_probabilities")
        else "Nothing but the state bore on both the choice of action and what followed. If worse "
        "cases in the same state got more treatment, say, the gain can be wrong in size or sign."
    )
    return [
        chosen,
        "The state holds all of the past that matters, and its rules do not change over time.",
        "Given the state and action, missing entries, missed visits and dropping out say nothing "
        "of what came next.",
        "Future subjects start as those in the log did, and meet no kind of loss that it lacks.",
        kind,
        *([_SELECTION_BIAS] if method.get("selection_bias") else []),
        *([_SIMULATED] if "monte_carlo_error" in method else []),
    ]
