"""A fit's document in plain words, for the terminal and the page alike."""

import math
from typing import Any, NamedTuple

from posterity.mdp.objectives import (
    Discounted,
    Horizon,
    UntilTerminal,
    horizon_of,
    objective_from_json,
)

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
    "A policy looks too good on the log that it was learned from. So the estimates and lower "
    "limits of the learned policy, the gain and the best possible have been reduced to allow for "
    "that."
)
_CENSORING = (
    "Among subjects with the same action and covariates, those whose follow-up ended early had the "
    "same risk of the event as the rest."
)
_MARKOV = "holds all of the past that matters. The effects of actions do not change over time."
_ESTIMATORS = {
    "tabular": "Estimator: tabular, which counts each state on its own.",
    "covariates": "Estimator: covariates, which learns from the state's columns by regression.",
}
_BEST_FITTING = "Each parameter's interval is widened, for the value that fits such logs best."
_ACTIONS_SHOWN = 8
_COLUMNS_SHOWN = 6
_SIMULATED = "The best possible is the best policy that the planner found, so it may be low."


class Quantity(NamedTuple):
    name: str
    title: str
    interval: dict[str, float] | None
    estimate: str
    limits: str

    @property
    def is_difference(self) -> bool:
        return self.name.endswith(("gain", "tailoring", "regret"))


def figures(estimate: float, low: float, high: float, sign: str = "") -> list[str]:
    """To two figures of the interval's half-width, and at most six of the numbers themselves."""
    size = max(abs(estimate), abs(low), abs(high))
    if not 1e-7 < size < 1e12:
        return [f"{value:{sign}z.3g}" for value in (estimate, low, high)]
    decimals = max(1 - math.floor(math.log10(max((high - low) / 2, size * 1e-4))), 0)
    return [f"{value:{sign}z,.{decimals}f}" for value in (estimate, low, high)]


def headline(document: Document) -> str:
    return " ".join(verdict_sentences(document))


def verdict_sentences(document: Document) -> list[str]:
    """The verdict and, if the log was randomised, the best arm and what tailoring adds to it."""
    best, is_gain = _best_arm(document), document["gain"] and document["gain"]["estimate"] > 0
    return [
        _verdict(document, keeps=not best),
        *(document["doubts"][:1] if is_gain else []),
        *([best + _tailoring(document)] if best else []),
    ]


def _verdict(document: Document, keeps: bool) -> str:
    """To keep current practice is no advice if that is to go on randomising."""
    gain, baseline = document["gain"], policy_name(document["baseline"])
    under = " under the stated model" if "model" in document["method"] else ""
    lead = (
        "Keep current practice" if keeps and document["baseline"] == "current" else "Inconclusive"
    )
    if reason := document["withheld"].get("policy"):
        return f"No policy is recommended. {reason}"
    if gain is None:
        return f"{lead}: this log cannot show whether another policy would do better."
    estimate, low, high = figures(**gain)
    effect = f"{'lowers' if document['costs'] else 'raises'} {measure(document)}"
    size = f"by about {estimate} (95% interval {low} to {high})"
    if document["verdict"] == "better":
        return f"The learned policy is better than {baseline}{under}: it {effect} {size}."
    if document["doubts"] and gain["low"] > 0:
        seems = "Under the stated model" if under else "At face value,"
        return f"Not confirmed. {seems} the learned policy {effect} {size}."
    if _is_rounding(document, gain):
        return f"{lead}: the log gives no reason to do anything else."
    ends = (-gain["high"], -gain["low"]) if document["costs"] else (gain["low"], gain["high"])
    _, low, high = figures(gain["estimate"], *ends, sign="+")
    than = "" if lead.startswith("Keep") else f" than {baseline}"
    return (
        f"{lead}: the log does not show that the learned policy is better{than}{under}. "
        f"It could change {measure(document)} by anything from {low} to {high}."
    )


def _is_rounding(document: Document, gain: dict[str, float]) -> bool:
    """As between two policies that are one and the same."""
    scale = abs((document["current"] or gain)["estimate"])
    return max(gain["high"], -gain["low"]) <= 1e-6 * scale


def doubt_from_losses(excess: float, estimate: float, low: float, high: float) -> str:
    _, least, most = figures(estimate, low, high, sign="+")
    return (
        f"{_excess(excess)} That could account for the difference. If the missing outcomes were "
        f"like the recorded ones, the gain would be {least} to {most}."
    )


def widened_for_losses(document: Document) -> list[str]:
    if not document["excess_loss"]:
        return []
    return [
        f"{_excess(document['excess_loss'])} The intervals are widened, so that the extra missing "
        "outcomes may be anything from the worst seen to the best."
    ]


def _excess(excess: float) -> str:
    points = f"{100 * excess:.{int(excess < 0.1)}f} percentage points"
    return f"Outcomes are missing more often after some actions than others, by up to {points}."


def _best_arm(document: Document) -> str:
    if not document["randomised"] or document["best_arm"] is None:
        return ""
    rivals = [row for row in document["contrasts"] if row["policy"] != "learned"]
    if all(row["verdict"] == "better" for row in rivals):
        estimate, low, high = figures(**_as_gain(document, rivals[0]))
        return (
            f"The best arm is {document['best_arm']}: it is better than the next, "
            f"{_arm(rivals[0])}, by about {estimate} ({low} to {high})."
        )
    rival = next(row for row in rivals if row["verdict"] != "better")
    return (
        f"Of the arms, {document['best_arm']} has the best estimate, but is not shown to beat "
        f"arm {_arm(rival)}."
    )


def _arm(contrast: dict[str, Any]) -> str:
    return str(contrast["baseline"]).removeprefix("always ")


def _tailoring(document: Document) -> str:
    [row] = [row for row in document["contrasts"] if row["policy"] == "learned"]
    if "policy" in document["withheld"]:
        return ""
    if row["verdict"] == "better":
        return " Tailoring the action adds about {} to that arm ({} to {}).".format(
            *figures(**_as_gain(document, row))
        )
    return " Tailoring the action is not shown to beat that arm." * bool(
        document["columns"]["state"]
    )


def _as_gain(document: Document, contrast: dict[str, Any]) -> dict[str, Any]:
    """A contrast of costs is a gain once its sign is turned."""
    estimate, low, high = (contrast[end] for end in ("estimate", "low", "high"))
    ends = (-estimate, -high, -low) if document["costs"] else (estimate, low, high)
    return dict(zip(("estimate", "low", "high"), ends, strict=True))


def policy_name(policy: str) -> str:
    return {"current": "current practice", "learned": "the learned policy"}.get(policy, policy)


def outcome(document: Document) -> str:
    """Its column's name, if that says anything."""
    [name] = document["columns"]["reward"] or ["reward"]
    return "cost" if document["costs"] and name == "reward" else name


def lists_states(document: Document) -> bool:
    """Whether to show the policy state by state. A threshold or a rule may say it more briefly."""
    method = document["method"]
    is_briefer = method.get("thresholds") or method.get("estimator") == "covariates"
    return bool(document["support"]) and not is_briefer


def state_heading(document: Document) -> str:
    """The columns whose values a finite state's label joins."""
    names = document["columns"]["state"]
    is_joined = all(row["state"].count(" | ") == len(names) - 1 for row in document["support"])
    return " | ".join(names) if len(names) > 1 and is_joined else "state"


def measure(document: Document) -> str:
    reward = outcome(document)
    if survival := document["method"].get("survival"):
        return f"the mean of {reward} without an event (up to {survival['restricted_to']:,g})"
    if document["stages"]:
        return f"the mean of {reward}"
    match objective_from_json(document["objective_fields"]):
        case Horizon(steps=1):
            return (
                f"the expected {reward}"
                if reward in ("reward", "cost")
                else f"the mean of {reward}"
            )
        case Horizon(steps=steps, discount=discount):
            return (
                f"the expected total {reward} over {steps} steps{' (discounted)' * (discount < 1)}"
            )
        case Discounted():
            return f"the expected total {reward} (discounted)"
        case UntilTerminal():
            return f"the expected total {reward} of an episode"
        case _:
            return f"the long-run {reward} per step"


class _Listed(NamedTuple):
    name: str
    title: str
    interval: dict[str, float] | None
    reason: str | None


def _listed(document: Document) -> list[_Listed]:
    """Values, and then gains. Only a randomised log lists the arms that it cannot value."""

    def named(name: str, title: str = "") -> _Listed:
        return _Listed(name, title or _TITLES[name], document[name], document["withheld"].get(name))

    values = [named("current"), named("learned")]
    gains = [named("gain", f"Gain over {policy_name(document['baseline'])}")]
    if rule := document.get("rule"):
        reasons = rule["withheld"]
        values.append(_Listed("rule", "Simple rule", rule["value"], reasons.get("value")))
        gains.append(_Listed("rule_gain", "Simple rule's gain", rule["gain"], reasons.get("gain")))
    if own := document["own_policy"]:
        values.append(_Listed("own", "Your policy", own["value"], own["withheld"].get("value")))
        gains.append(
            _Listed("own_gain", "Your policy's gain", own["gain"], own["withheld"].get("gain"))
        )
    for action, interval in document["arms"].items():
        if interval or document["randomised"]:
            reason = document["arms_withheld"].get(action)
            values.append(_Listed("arm", f"Always {action}", interval, reason))
    for row in sorted(document["contrasts"], key=lambda row: row["policy"] != "learned"):
        interval = None if row["withheld"] else _as_gain(document, row)
        if row["policy"] != "learned":
            title = f"Gain of {document['best_arm']} over {_arm(row)}"
            gains += [_Listed("arm_gain", title, interval, row["withheld"])] * document[
                "randomised"
            ]
        elif row["baseline"] != document["baseline"]:
            gains.append(
                _Listed("tailoring", f"Gain over {row['baseline']}", interval, row["withheld"])
            )
    if reason := document["withheld"].get("policy"):  # which the headline gives
        return [row for row in (*values, *gains) if row.reason != reason]
    if document["method"].get("estimator") == "covariates":  # which never bounds the optimum
        return [*values, *gains]
    return [*values, named("optimal"), *gains, named("regret")]


def quantities(document: Document) -> list[Quantity]:
    rows = []
    for name, title, interval, _ in _listed(document):
        row = Quantity(name, title, interval, "withheld", "")
        if interval is not None:
            sign = "+" if row.is_difference and name != "regret" else ""
            estimate, low, high = figures(**interval, sign=sign)
            row = row._replace(estimate=estimate, limits=f"{low} to {high}")
            if row.is_difference and _is_rounding(document, interval):
                row = row._replace(estimate="0", limits="0 to 0")
            elif name == "regret" and "model" not in document["method"]:
                row = row._replace(estimate="", limits=f"at most {high}")
        rows.append(row)
    return rows


def reasons(document: Document) -> list[str]:
    """Doubts that the headline leaves out, and why each quantity is withheld, each given once."""
    withheld = {row.title: row.reason for row in _listed(document)}
    if _TITLES["optimal"] in withheld:
        withheld[_TITLES["best_action"]] = document["withheld"].get("best_action")
    of_the_model = ("parameter", "thresholds")
    withheld |= {k: why for k, why in document["withheld"].items() if k.startswith(of_the_model)}
    grouped: dict[str, list[str]] = {}
    for title, reason in withheld.items():
        if reason:
            grouped.setdefault(reason, []).append(title[0].lower() + title[1:])
    own, said = document["own_policy"], headline(document)
    doubts = dict.fromkeys(document["doubts"], "")
    for row in document["contrasts"]:
        sides = f" for {policy_name(row['policy'])} against {row['baseline']}"
        doubts |= {doubt: sides for doubt in row["doubts"] if doubt not in doubts}
    return [
        *(f"Not confirmed{of}: {doubt}" for doubt, of in doubts.items() if doubt not in said),
        *(f"Your policy: {doubt}" for doubt in (own["doubts"] if own else ())),
        *(f"Withheld: {', '.join(titles)}. {reason}" for reason, titles in grouped.items()),
    ]


def rule_value(rule: dict[str, Any]) -> str:
    """What a rule gains over the baseline, and whether that is shown."""
    if rule["gain"] is None:
        return f"Its gain is withheld. {rule['withheld']['gain']}"
    estimate, low, high = figures(**rule["gain"], sign="+")
    if rule["verdict"] != "better" and rule["gain"]["low"] > 0:
        return f"Its gain seems to be {estimate} ({low} to {high}), but that is not confirmed."
    shown = "is better than" if rule["verdict"] == "better" else "is not shown to beat"
    return f"This rule {shown} the baseline: its gain is {estimate} (95% interval {low} to {high})."


def importance(document: Document) -> list[str]:
    shares = list(document.get("importance", {}).items())[:_COLUMNS_SHOWN]
    listed = ", ".join(f"{name} ({share:.0%})" for name, share in shares)
    return [
        f"The learned policy depends most on {listed}. That describes the policy, and is no proof "
        "that those columns affect the outcome."
    ] * bool(shares)


def model_findings(document: Document) -> list[str]:
    method, lines = document["method"], []
    for turn in method.get("thresholds", ()):
        limits = f"{turn['low'] or 'never'} to {turn['high'] or 'never'}"
        lines.append(f"Choose {turn['action']} from state {turn['estimate']} (95%: {limits}).")
    if "per_step" in method:
        each = figures(**method["per_step"])
        lines.append("The learned policy's value per step: {} (95%: {} to {}).".format(*each))
    for check in method.get("checks", ()):
        outcome = "passed" if check["passed"] else "FAILED" if check["decisive"] else "CAUTION"
        lines.append(f"Model check, {outcome}: {check['detail']}")
    if method.get("resamples") and method.get("parameters"):
        lines.append(_BEST_FITTING)
    return lines


def parameters(document: Document) -> list[tuple[str, str, str]]:
    """A model's parameters, each with its estimate and limits."""
    named = document["method"].get("parameters", {})
    written = {name: figures(**interval) for name, interval in named.items()}
    return [(name, estimate, f"{low} to {high}") for name, (estimate, low, high) in written.items()]


def rows_used(document: Document) -> list[str]:
    rows, subjects, read = document["rows"], document["subjects"], document["subjects_read"]
    whose = f"{subjects:,}{f' of {read:,}' * (read > subjects)} subject{'s' * (read != 1)}"
    return [
        f"Used {rows['used']:,} of {rows['read']:,} rows, from {whose}.",
        *filter(None, [_ESTIMATORS.get(document["method"].get("estimator"))]),
        *(f"{count:,} not used: {reason}." for reason, count in rows["unused"].items()),
        *_losses(document["losses"]),
        *widened_for_losses(document),
        *_censoring(document["method"].get("survival")),
        *document["notes"],
    ]


def _censoring(survival: dict[str, Any] | None) -> list[str]:
    if not survival:
        return []
    return [
        f"Follow-up ended without an event before {survival['restricted_to']:,g} in "
        f"{survival['censored']:.1%} of rows."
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
            + (
                "They are widened to hold what the log itself shows. Where it has no rows, they "
                f"still assume that the model ({method['model']}) is right."
                if method.get("resamples")
                else f"They hold only if the model ({method['model']}) is right."
            )
        )
    elif "units" not in method:
        kind = f"The intervals are 95% {method['intervals']} intervals."
    else:
        kind = (
            f"The intervals are 95% confidence intervals. They assume that the {method['units']:,} "
            f"{method['unit']} are independent. The learned policy is judged on rows that it was "
            "not learned from."
        )
    adjusted = " and the columns adjusted for" * bool(document["columns"]["adjust"])
    is_markov = method.get(
        "markov", horizon_of(objective_from_json(document["objective_fields"])) != 1
    )
    state = "The state, with a summary of earlier rows," if method.get("history") else "The state"
    chosen = (
        "Each action was chosen with the probability that the log gives."
        if document["diagnostics"]["overlap"]["probabilities"] == "logged"
        else f"Nothing but the state{adjusted} affected both the choice of action and what "
        "followed. Randomisation ensures that. Without it, the gain can be wrong in size or sign: "
        "for example, if the sicker patients in a state were treated more often."
    )
    return [
        chosen,
        *([f"{state} {_MARKOV}"] if is_markov else []),
        *([_CENSORING] if method.get("survival") else []),
        "Missing outcomes, missed visits and dropouts would have been like the recorded rows with "
        "the same state and action."
        + " That is not assumed of those that one action has in excess."
        * bool(document["excess_loss"]),
        "Future subjects start in states like those in the log.",
        "There is no rare, very bad outcome that the log happens to lack.",
        kind,
        *([_SELECTION_BIAS] if method.get("selection_bias") else []),
        *([_SIMULATED] if "monte_carlo_error" in method else []),
    ]
