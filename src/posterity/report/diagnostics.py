"""A fit's diagnostics in plain sentences."""

from typing import Any, NamedTuple

_NAMED = 5  # columns


class Finding(NamedTuple):
    title: str
    passed: bool | None  # None where there is nothing to pass or fail
    text: str

    @property
    def line(self) -> str:
        return f"{self.title}{' (CAUTION)' * (self.passed is False)}: {self.text}"


def findings(diagnostics: dict[str, Any]) -> list[Finding]:
    writers = {
        "overlap": ("Overlap", _overlap),
        "effective_sample_size": ("Effective sample size", _effective_size),
        "balance": ("Balance", _balance),
        "markov": ("Markov assumption", _markov),
        "sensitivity": ("Hidden confounder", _sensitivity),
    }
    return [
        Finding(title, diagnostics[name].get("passed"), write(diagnostics[name]))
        for name, (title, write) in writers.items()
        if diagnostics[name].get("learned", 0) is not None  # as it is with no policy to check
    ]


def percent(share: float) -> str:
    """Never 0% or 100% by rounding."""
    if 0 < share < 0.001:
        return "under 0.1%"
    if 0.995 <= share < 1:
        return "over 99%"
    return f"{share:.1%}".replace(".0%", "%") if share < 0.1 else f"{share:.0%}"


def _overlap(overlap: dict[str, Any]) -> str:
    rare = f"a probability under {percent(overlap['rare_below'])}"
    if not overlap["learned"]:
        return f"The learned policy never takes an action that had {rare} in the log."
    return (
        f"In {percent(overlap['learned'])} of decisions the learned policy takes an action that "
        f"had {rare} there." + ("" if overlap["passed"] else " The log says little about those.")
    )


def _effective_size(sizes: dict[str, Any]) -> str:
    return (
        f"Weighted to follow the learned policy, the {sizes['rows']:,} decisions are worth about "
        f"{sizes['learned']:,.0f}."
    )


def _balance(balance: dict[str, Any]) -> str:
    if not (columns := balance["columns"]):
        return "There is nothing on which to compare the actions."
    before, after = (max(column[when] for column in columns) for when in ("before", "after"))
    sizes = (
        f"Rows with different actions differ by up to {before:.2f} standard deviations before "
        f"weighting, and {after:.2f} after."
    )
    if balance["passed"]:
        return sizes + (" Chance could explain that." if after > 0.1 else "")
    failed = [column["column"] for column in columns if not column["passed"]]
    more = f" and {len(failed) - _NAMED} more" if len(failed) > _NAMED else ""
    return (
        f"{sizes} They remain unlike in {', '.join(failed[:_NAMED])}{more}, so the comparison may "
        "be confounded."
    )


def _markov(test: dict[str, Any]) -> str:
    if test["withheld"]:
        return f"Not tested. {test['withheld']}"
    chance = "p < 0.001" if test["p_value"] < 0.001 else f"p = {test['p_value']:.2g}"
    if test["passed"] and test["p_value"] >= 0.05:
        return f"Earlier rows add nothing detectable to the state ({chance})."
    found = (
        f"Beyond the state and action, {percent(test['explained'])} of the variance of "
        f"{test['outcome']} is explained by {test['past']} ({chance})."
    )
    if test["passed"]:
        return f"{found} That is slight."
    if test["is_partly_modelled"]:
        return f"{found} The estimates use a summary of earlier rows, which may not hold all of it."
    return f"{found} Values over several steps may be off; try adding it to the state."


def _sensitivity(found: dict[str, Any]) -> str:
    if found["withheld"]:
        return found["withheld"]
    return (
        "If actions were not randomised, something unrecorded would have to explain at least "
        f"{percent(found['to_change_verdict'])} of the remaining variance of both the action and "
        f"the outcome to change the verdict, and {percent(found['to_remove_gain'])} to remove the "
        f"gain. For comparison, the state explains {percent(found['state_explains_action'])} of "
        f"the action and {percent(found['state_explains_reward'])} of the reward."
    )
