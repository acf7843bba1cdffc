"""A fit's diagnostics in plain sentences."""

from typing import Any, NamedTuple

MARKOV_LEVEL = 0.01
_NAMED = 5  # columns
_FEW_ROWS = "The intervals are wider for having so few such rows, so the verdict allows for this."
_WIDENED = "The intervals are widened to allow for a fault of this size."


class Finding(NamedTuple):
    title: str
    passed: bool | None  # None where there is nothing to pass or fail
    text: str

    @property
    def line(self) -> str:
        return f"{self.title}{f' ({self.label.upper()})' * bool(self.label)}: {self.text}"

    @property
    def label(self) -> str:
        """A failure withholds the verdict, and a caution does not."""
        if self.passed is not False:
            return ""
        return "Failed" if self.title in ("Balance", "Markov assumption") else "Caution"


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


def doubts(diagnostics: dict[str, Any]) -> list[str]:
    """For each failed check that withholds a verdict, why it does."""
    balance, memory, found = diagnostics["balance"], diagnostics["markov"], []
    if balance["passed"] is False:
        found.append(
            f"The balance check failed: rows with different actions differ in {_unlike(balance)}, "
            "even after weighting. That could account for a difference in outcomes."
        )
    if memory["passed"] is False:
        found.append(
            f"The Markov check failed: {memory['outcome']} depends on {memory['past']}, which the "
            "state leaves out. That can bias a value over several steps."
        )
    return found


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
    found = (
        f"In {percent(overlap['learned'])} of decisions the learned policy takes an action that "
        f"had {rare} there."
    )
    return found if overlap["passed"] else f"{found} {_FEW_ROWS}"


def _effective_size(sizes: dict[str, Any]) -> str:
    found = (
        f"For judging the learned policy, the log's {sizes['rows']:,} decisions are worth about "
        f"{sizes['learned']:,.0f} that follow it."
    )
    return found if sizes["passed"] else f"{found} {_FEW_ROWS}"


def _balance(balance: dict[str, Any]) -> str:
    if not (columns := balance["columns"]):
        return "There are no columns on which to compare the actions' rows."
    before, after = (max(column[when] for column in columns) for when in ("before", "after"))
    sizes = (
        f"Rows with different actions differ by up to {before:.2f} standard deviations before "
        f"weighting, and {after:.2f} after."
    )
    if balance["passed"]:
        return sizes + (" Chance could explain that." if after > 0.1 else "")
    remedy = (
        "Check that the column of probabilities is right."
        if balance["is_logged"]
        else "Give the probabilities of the actions if you have them, or add to the state what "
        "the choice of action depended on."
    )
    return f"{sizes} They still differ in {_unlike(balance)}. {remedy} {_WIDENED}"


def _unlike(balance: dict[str, Any]) -> str:
    failed = [column["column"] for column in balance["columns"] if not column["passed"]]
    more = f" and {len(failed) - _NAMED} more columns" if len(failed) > _NAMED else ""
    return ", ".join(failed[:_NAMED]) + more


def _markov(test: dict[str, Any]) -> str:
    if test["withheld"]:
        return f"Not tested. {test['withheld']}"
    chance = "p < 0.001" if test["p_value"] < 0.001 else f"p = {test['p_value']:.2g}"
    if test["passed"] and test["p_value"] >= MARKOV_LEVEL:
        return f"Earlier rows do not clearly improve on the state's predictions ({chance})."
    given = "the state, the action and a summary of earlier rows"
    found = (
        f"Given {given if test['is_partly_modelled'] else 'the state and action'}, "
        f"{percent(test['explained'])} of the variance of {test['outcome']} is explained by "
        f"{test['past']} ({chance})."
    )
    if test["passed"]:
        return f"{found} That is too little to fail the check."
    if test["is_partly_modelled"]:
        return f"{found} Add that to the state, as a column. {_WIDENED}"
    return (
        f"{found} Add that to the state, as a column. Or use --estimator covariates, which takes "
        f"account of each subject's earlier actions and rewards. {_WIDENED}"
    )


def _sensitivity(found: dict[str, Any]) -> str:
    if found["withheld"]:
        return found["withheld"]
    return (
        "If actions were not randomised, something unrecorded may have affected both them and the "
        "outcome. To change the verdict, it would have to explain "
        f"{percent(found['to_change_verdict'])} of the variance that the state leaves in each. To "
        f"remove the whole gain, it would have to explain {percent(found['to_remove_gain'])}. For "
        f"comparison, the state explains {percent(found['state_explains_action'])} of the variance "
        f"of the action, and {percent(found['state_explains_reward'])} of that of the reward."
    )
