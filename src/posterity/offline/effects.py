"""`effects`: what each action does to the next outcome, in a micro-randomised trial."""

import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from scipy.special import stdtr

from posterity._core.errors import InputError, one_of
from posterity._core.types import Columns, Label, TableLike
from posterity.io.logs.covariates import Covariate
from posterity.io.logs.labels import (
    text_of,
)
from posterity.io.logs.reading import Reading
from posterity.mdp.labels import as_list, folded
from posterity.offline.markov import standardised
from posterity.offline.missing import weighted_excess_loss
from posterity.offline.trial import Trial, read_trial
from posterity.offline.wcls import Terms, is_binary, wcls
from posterity.report.effects import effects_notes, effects_text
from posterity.report.notebook import Shown

if TYPE_CHECKING:
    import pandas as pd

VERSION = 1
MAX_TERMS = 500

_ALIKE_LEVEL = 0.001


class Effects(Shown):
    """The effects of the actions against a baseline action. `effects` makes one; print it."""

    def __init__(self, document: dict[str, Any]) -> None:
        self._document = document

    def summary(self, scale: Literal["difference", "ratio"] = "difference") -> "pd.DataFrame":
        """A row for the main effect, then one for each moderator; with more actions, each in turn.

        The columns are `estimate`, `se`, and the 95% limits `low` and `high`. They are NaN where
        `withheld` gives a reason.

        Args:
            scale: "ratio" gives risk ratios, for an outcome of 0 or 1. A moderator's row is then
                the factor by which one unit multiplies the ratio. `se` is that of the logarithm.
        """
        import pandas as pd

        rows = self._document[one_of("scale", scale, {"difference": "effects", "ratio": "ratios"})]
        if rows is None:
            raise InputError("Risk ratios need an outcome that is always 0 or 1.")
        frame = pd.DataFrame(rows).set_index("term")
        return frame[["estimate", "se", "low", "high"]].astype(float)

    @property
    def withheld(self) -> dict[str, str]:
        """For each term that the log cannot support, the reason."""
        listed = {"": self._document["effects"], "ratio: ": self._document["ratios"] or []}
        return {
            scale + row["term"]: row["withheld"]
            for scale, rows in listed.items()
            for row in rows
            if row["withheld"]
        }

    def to_dict(self) -> dict[str, Any]:
        """As `posterity effects --json` prints it, with p-values and the missing outcomes."""
        return dict(self._document)

    def __repr__(self) -> str:
        return effects_text(self._document)

    def _shown(self) -> list[Any]:
        ratios = ["Risk ratios:", self.summary("ratio")] if self._document["ratios"] else []
        notes = itertools.chain(*effects_notes(self._document))
        return [f"Effect on {self._document['outcome']}:", self.summary(), *ratios, *notes]


def effects(
    log: TableLike,
    *,
    subject: Columns | None = None,
    time: str | None = None,
    action: str = "action",
    reward: str = "reward",
    probability: str | None = None,
    probability_of: Label | None = None,
    available: str | None = None,
    adjust: Columns = (),
    by: Columns = (),
    baseline: Label | None = None,
    cluster: Columns | None = None,
    categorical: Columns = (),
    missing: Label | Sequence[Label] | Mapping[str, Any] = (),
    not_missing: str | Sequence[str] | Mapping[str, Any] = (),
    date_order: Literal["dmy", "mdy", "ymd"] | None = None,
    sheet: str | int | None = None,
) -> Effects:
    """Estimate each action's effect on the outcome that follows it, in a randomised log.

    A column called `subject`, `time`, `probability` or `available` need not be named.

    Args:
        log: a file, or a pandas or Polars frame, with a row for each decision.
        subject: the column, or columns, that say whose row it is. Without one, rows are taken to be
            independent.
        time: a column of numbers or dates. It serves only to find repeated rows.
        action: the column of the action that was assigned.
        reward: the column of the outcome that followed.
        probability: a column of the probability with which the row's action was chosen. Without
            one, each action is taken to have had the same probability in every row, and effects
            are withheld if a column of `adjust` or `by` shows otherwise.
        probability_of: with two actions, the one whose probability that column always holds.
        available: a column that is false where there was no choice. Those rows are left out.
        adjust: columns, measured before the action, that predict the outcome. They narrow the
            intervals, and need not make a right model.
        by: moderators: columns, measured before the action, on which the effect may depend. The
            main effect is then that where each is 0, or in its first category.
        baseline: the action with which the others are compared. By default it is the lowest
            number. Among words it is the one taken where there was no choice, or one such as
            "control", "none" or "wait", or else the first in alphabetical order.
        cluster: the column, or columns, of a group whose subjects may be alike, such as a clinic.
        categorical: the columns whose numbers are codes.
        missing, not_missing, date_order, sheet: as for `fit`.

    Returns:
        `Effects`, whose `summary()` is a table of estimates and 95% intervals.

    Example:
        >>> import numpy as np, pandas as pd, posterity as po
        >>> rng = np.random.default_rng(0)
        >>> log = pd.DataFrame({"subject": np.arange(4000) % 40, "action": rng.random(4000) < 0.5})
        >>> log["reward"] = 0.5 * log["action"] + rng.normal(size=4000)
        >>> po.effects(log).summary()["estimate"].round(1).tolist()
        [0.5]

    References:
        Boruvka, Almirall, Witkiewitz and Murphy (2018) on weighted and centred least squares; Qian,
        Yoo, Klasnja, Almirall and Murphy (2021) on risk ratios; Mancl and DeRouen (2001) on
        standard errors with few subjects.
    """
    moderators = list(dict.fromkeys(as_list(by)))
    controls = [name for name in dict.fromkeys(as_list(adjust)) if name not in moderators]
    if not isinstance(reward, str):
        raise InputError(f"reward names the outcome's column, but it is {reward!r}.")
    for name in (*moderators, *controls):
        if folded(name) in (folded(action), folded(reward)):
            raise InputError(
                f"Columns in adjust and by must be known before the action, and {name!r} is not."
            )
    reading = Reading(
        subject=subject,
        time=time,
        state=[*moderators, *controls],
        action=action,
        reward=reward,
        probability=probability,
        probability_of=probability_of,
        date_order=date_order,
        missing=missing,
        not_missing=not_missing,
        categorical=categorical,
        sheet=sheet,
    )
    trial = read_trial(log, reading, available, as_list(cluster), moderators, baseline)
    return Effects(_analysed(trial, moderators, controls))


def _analysed(trial: Trial, moderators: list[str], controls: list[str]) -> dict[str, Any]:
    seen = trial.account.set_aside(
        np.ones(len(trial.actions), bool), np.isnan(trial.outcomes), "no outcome"
    )
    if not seen.any():
        raise InputError(f"{trial.reading.reward} is empty wherever there was a choice of action.")
    covariates = {
        name: one._replace(values=one.values[seen]) for name, one in trial.covariates.items()
    }
    widths = {name: len(one.levels or [0]) for name, one in covariates.items()}
    terms = sum(widths.values()) + (len(trial.labels) - 1) * (
        1 + sum(widths[x] for x in moderators)
    )
    if terms > MAX_TERMS:
        raise InputError(
            f"The model would have {terms:,} terms, and the most is {MAX_TERMS}. Use fewer "
            "actions, columns or categories."
        )
    columns = {name: _regressors(name, one) for name, one in covariates.items()}
    for name in moderators:
        if not columns[name][0]:
            raise InputError(f"{name} does not vary in the rows used, so it cannot be a moderator.")
    modifying, adjusting = (
        {term: values for name in names for term, values in columns[name][0].items()}
        for names in (moderators, controls)
    )
    arrays = [column[seen] for column in (trial.outcomes, trial.actions, trial.probabilities)]
    arrays.append(trial.clusters[seen])
    arrays += [np.reshape([*one.values()], (-1, seen.sum())).T for one in (adjusting, modifying)]
    count = len(trial.labels)
    unshared = _not_always_possible(trial) or _not_always_alike(trial)
    excess = _excess_loss(trial, moderators, seen)

    def estimated(log_ratio: bool) -> list[dict[str, Any]]:
        if unshared:
            found = Terms.withheld((count - 1, 1 + len(modifying)), unshared)
        else:
            found = wcls(*arrays, action_count=count, log_ratio=log_ratio, excess=excess)
        return _rows(found, trial.labels, list(modifying), log_ratio)

    return {
        "format": VERSION,
        "outcome": trial.reading.reward,
        "baseline": text_of(trial.labels[0]),
        "effects": estimated(False),
        "ratios": estimated(True) if is_binary(arrays[0]) else None,
        "by": {name: columns[name][1] for name in moderators},
        "adjust": controls,
        "actions": _outcomes_by_action(trial, seen),
        "excess_loss": 0.0 if excess is None else float(excess.max()),
        "partly_missing": {
            name: int(gaps)
            for name, one in covariates.items()
            if (gaps := np.isnan(one.values).sum())
        },
        "logged_probabilities": trial.reading.probability is not None,
        "has_subjects": bool(trial.reading.subject),
        "subjects": len(np.unique(trial.subjects[seen])),
        "unit": trial.unit,
        "units": len(np.unique(trial.clusters[seen])),
        "rows": trial.account.to_dict(),
    }


def _regressors(name: str, covariate: Covariate) -> tuple[dict[str, np.ndarray], str]:
    """Its columns by name, and the value at which they are all 0.

    A missing number is replaced by the mean, with an indicator. Under randomisation that leaves the
    effect unbiased (White and Thompson 2005).
    """
    values, levels = covariate
    is_missing = np.isnan(values)
    known, columns, reference = np.unique(values[~is_missing]), {}, "0"
    if not len(known):
        return {}, reference
    if levels is not None:
        reference = text_of(levels[int(known[0])])
        columns = {f"{name} = {text_of(levels[int(at)])}": values == at for at in known[1:]}
    elif len(known) > 1:
        columns = {name: np.where(is_missing, values[~is_missing].mean(), values)}
    else:
        reference = f"{known[0]:g}"
    return columns | ({f"{name} is missing": is_missing} if is_missing.any() else {}), reference


def _not_always_possible(trial: Trial) -> str | None:
    """Weighted by 1/probability, an action's rows stand for all those in which it was possible."""
    if len(trial.labels) == 2 or trial.reading.probability is None:
        return None
    for at, label in enumerate(trial.labels):
        shortfall = np.bincount(trial.clusters, 1 - (trial.actions == at) / trial.probabilities)
        error = np.sqrt(len(shortfall) * shortfall[np.bincount(trial.clusters) > 0].var())
        if shortfall.sum() > 0.05 * len(trial.actions) + 4 * error:
            return (
                f"The logged probabilities show that {label!r} was not possible in every row. So "
                "the actions' rows are not comparable. Keep only the rows in which all were "
                "possible."
            )
    return None


def _not_always_alike(trial: Trial) -> str | None:
    """Without logged probabilities, no column may predict the action: a clustered score test."""
    clusters = np.unique(trial.clusters, return_inverse=True)[1]
    if trial.reading.probability is not None or not (df := clusters.max()):
        return None
    taken = [standardised(1.0 * (trial.actions == at)) for at in range(1, len(trial.labels))]
    sizes, found = np.bincount(clusters), []
    for name, covariate in trial.covariates.items():
        for column in (standardised(1.0 * x) for x in _regressors(name, covariate)[0].values()):
            for products in (column * one for one in taken):
                totals = np.bincount(clusters, products) - sizes * products.mean()
                variance = max(totals @ totals * (df + 1) / df, products @ products, len(products))
                found.append((abs(products.sum()) / variance**0.5, name))
    if not found or 2 * len(found) * stdtr(df, -max(found)[0]) >= _ALIKE_LEVEL:
        return None
    return (
        f"The action depends on {max(found)[1]}, so its probability was not the same in every row. "
        "Name the column of probabilities (--probability). If there is none, use fit, which "
        "estimates them."
    )


def _rows(
    terms: Terms, labels: list[Any], moderators: list[str], is_ratio: bool
) -> list[dict[str, Any]]:
    ends = {"estimate": terms.estimate, "low": terms.low, "high": terms.high}
    with np.errstate(over="ignore"):
        figures = {name: np.exp(end) if is_ratio else end for name, end in ends.items()}
    figures |= {"se": terms.se, "df": terms.df, "p_value": terms.p_value}
    rows = []
    for (at, term), reason in np.ndenumerate(terms.reason):
        action, moderator = text_of(labels[at + 1]), moderators[term - 1] if term else None
        contrast = f"{action} vs {text_of(labels[0])}"
        rows.append(
            {
                "term": f"{contrast} × {moderator}" if term else contrast,
                "action": action,
                "moderator": moderator,
                **{name: None if reason else float(x[at, term]) for name, x in figures.items()},
                "withheld": reason or None,
            }
        )
    return rows


def _outcomes_by_action(trial: Trial, seen: np.ndarray) -> list[dict[str, Any]]:
    taken = np.bincount(trial.actions)
    lacking = np.bincount(trial.actions[~seen], minlength=len(taken))
    return [
        {"action": text_of(label), "rows": int(rows), "missing": int(gaps)}
        for label, rows, gaps in zip(trial.labels, taken, lacking, strict=True)
    ]


def _excess_loss(trial: Trial, moderators: list[str], seen: np.ndarray) -> np.ndarray | None:
    """For each row with an outcome, its action's excess of lost outcomes, if any action has one.

    Rows are compared within each category of the moderators, and each half of their numbers.
    """
    if seen.all():
        return None
    strata = np.zeros(len(seen), int)
    for values, levels in (trial.covariates[name] for name in moderators):
        codes = values if levels else np.sign(values - np.nanmean(values))
        codes = np.unique(codes, return_inverse=True)[1]
        strata = np.unique(strata * (codes.max() + 1) + codes, return_inverse=True)[1]
    count = len(trial.labels)
    excess = weighted_excess_loss(strata, trial.actions, count, trial.probabilities, ~seen)
    return excess[strata, trial.actions][seen] if excess.any() else None
