"""A fit's document in plain words, for the terminal and the page alike."""

import math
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


def headline(document: Document) -> str:
    gain = document["gain"]
    under = " under the stated model" if "model" in document["method"] else ""
    if gain is None:
        return "Keep current practice: this log cannot show whether another policy would do better."
    estimate, low, high = figures(**gain)
    if document["verdict"] == "better":
        return (
            f"The learned policy is better than current practice{under}: it raises "
            f"{_measure(document)} by about {estimate} (95% interval {low} to {high})."
        )
    if max(gain["high"], -gain["low"]) <= 1e-6 * abs(document["current"]["estimate"]):
        return "Keep current practice: the log gives no ground for doing anything else."
    _, low, high = figures(**gain, sign="+")
    return (
        f"Keep current practice: the log does not show that the learned policy is better{under}. "
        f"It could change {_measure(document)} by anything from {low} to {high}."
    )


def _measure(document: Document) -> str:
    match objective_from_json(document["objective_fields"]):
        case Horizon(steps=steps):
            return "the expected reward" + (f" over {steps} steps" if steps > 1 else "")
        case Discounted():
            return "the expected total reward (discounted)"
        case UntilTerminal():
            return "the expected total reward of an episode"
        case _:
            return "the long-run reward per step"


def quantities(document: Document) -> list[Quantity]:
    listed = [(name, _TITLES[name], document[name]) for name in list(_TITLES)[:-1]]
    if own := document["own_policy"]:
        listed[3:3] = [("own", "Your policy", own["value"]), ("own_gain", "Its gain", own["gain"])]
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
    grouped: dict[str, list[str]] = {}
    for title, reason in withheld.items():
        grouped.setdefault(reason, []).append(title.lower())
    return [f"Withheld: {', '.join(titles)}. {reason}" for reason, titles in grouped.items()]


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
        *document["notes"],
    ]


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
        "Missing entries, missed visits and dropping out say nothing of what came next.",
        "Future subjects start as those in the log did, and meet no kind of loss that it lacks.",
        kind,
        *([_SELECTION_BIAS] if method.get("selection_bias") else []),
        *([_SIMULATED] if "monte_carlo_error" in method else []),
    ]
