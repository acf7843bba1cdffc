"""`Fit`: what an estimator found in a log, for Python, for JSON and for the report."""

import copy
import itertools
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from posterity._core.errors import InputError
from posterity._core.types import Label, PolicyLike, Range, Seed, TableLike
from posterity.io.files import PathLike
from posterity.io.logs.labels import text_of
from posterity.io.logs.reading import Reading
from posterity.mdp.labels import as_list
from posterity.mdp.objectives import Horizon, Objective, objective_to_json
from posterity.offline.diagnostics import Checks, Diagnostics
from posterity.offline.estimator import Estimate, Estimator, Interval, Optimum, Target, is_learned
from posterity.offline.missing import losses_by_action
from posterity.offline.policies import (
    Summary,
    decode_policy,
    encode_policy,
    is_randomised,
    named_action,
    policy_table,
    summarise,
)
from posterity.offline.rules import FoundRule, Rule
from posterity.report import wording
from posterity.report.origin import Origin
from posterity.report.text import fit_text

if TYPE_CHECKING:
    import pandas as pd

    from posterity.agents.agent import Agent
    from posterity.inference.result import Inference
    from posterity.offline.recommend import Recommender
    from posterity.posteriors.posterior import Posterior

VERSION = 1
MOST_ARMS = 8  # in a report
_OF_THE_POLICY = ("per_step", "thresholds", "selection_bias", "monte_carlo_error")
_LOSSES_DIFFER = "Outcomes are missing more often after some actions than after others."
_CHECK_FAILED = "A check of balance or of the Markov assumption failed"

Side: TypeAlias = Label | PolicyLike | TableLike | Rule
"""An action to take always, "current", "learned", or a policy."""


class Comparison(NamedTuple):
    gain: Estimate
    doubts: list[str]

    @property
    def verdict(self) -> str:
        if self.doubts:
            return "inconclusive"
        return "better" if self.gain.low > 0 else "worse" if self.gain.high < 0 else "inconclusive"


class Fit:
    """A policy learned from a log, and what is known of it. `fit` makes one.

    Each number is an `Interval` of `estimate`, `low` and `high`. It is None if the log cannot
    support it, and `withheld` then gives the reason. With `costs`, values are costs.

    Attributes:
        estimator: the fitted `Estimator`, whose `steps` are the log's trajectories.
        origin: the name of the log and the call that made the fit, for the report.
    """

    origin: Origin | None = None
    _study_file: PathLike | None = None  # whose permissions the saved files take

    def __init__(
        self,
        estimator: Estimator,
        policy: PolicyLike | TableLike | None = None,
        baseline: Side = "current",
        costs: bool = False,
    ) -> None:
        self.estimator, self._costs = estimator, costs
        self._arms: dict[int, Target] = {}
        self._checks = Checks(estimator)
        if self._checks.has_failed:
            estimator.allow_for(_CHECK_FAILED)
        self._baseline, self._baseline_name = self._encoded(baseline)
        if self._baseline_name == "learned":
            raise InputError(
                "The learned policy cannot be its own baseline. Name an action or a policy."
            )
        self._own = None if policy is None else self.evaluate(policy)
        self._excess = estimator.allowance("learned", self._baseline).excess
        reason = estimator.policy_withheld or (_LOSSES_DIFFER if self._excess else None)
        reason = reason or (f"{_CHECK_FAILED}." if self._checks.has_failed else None)
        optimum = Optimum.withheld(reason) if reason else estimator.optimum()
        optimal, regret, self._best_action = optimum
        self._comparison = self._compare("learned", self._baseline)
        self._estimates = {
            "current": self._value("current"),
            "learned": self._value("learned"),
            "gain": self._comparison.gain,
            "optimal": optimal,
            "regret": regret,
        }

    @property
    def objective(self) -> Objective:
        """What a policy's value is."""
        return self.estimator.objective

    @property
    def verdict(self) -> str:
        """Whether the learned policy is "better" than the baseline, or "inconclusive".

        It is "better" if the gain's whole interval is above 0, and there are no `doubts`.
        """
        return "better" if self._comparison.verdict == "better" else "inconclusive"

    @property
    def doubts(self) -> list[str]:
        """Why the verdict is "inconclusive" although there seems to be a gain."""
        return self._comparison.doubts

    @property
    def current(self) -> Interval | None:
        """The value of current practice: the behaviour policy, which made the log."""
        return self._estimates["current"].interval

    @property
    def learned(self) -> Interval | None:
        """The value of the learned policy."""
        return self._estimates["learned"].interval

    @property
    def gain(self) -> Interval | None:
        """How much better the learned policy is than the baseline. With costs, what it saves."""
        return self._estimates["gain"].interval

    @cached_property
    def optimal(self) -> Interval | None:
        """The best value that any policy could have."""
        found = self._estimates["optimal"]
        return None if found.reason else self._signed(self._no_less_than_others(found)).interval

    @property
    def regret(self) -> Interval | None:
        """How far the learned policy falls short of the optimal value."""
        return self._estimates["regret"].interval

    @property
    def arms(self) -> dict[Any, Interval | None]:
        """For each action, the value of taking it wherever there is a choice and it is allowed."""
        actions = self.estimator.steps.space.actions
        return {
            action: found.interval for action, found in zip(actions, self._arm_values, strict=True)
        }

    def contrast(self, policy: Side, baseline: Side = "current") -> Interval | None:
        """The value of one policy less that of another, or None if the log cannot support it.

        Args:
            policy, baseline: each is an action to take always, "current", "learned", this
                fit's `rule`, or a policy as for `evaluate`.

        Example:
            >>> import posterity as po
            >>> fit = po.fit(po.example_log(), po.Discounted(0.9), draws=0)
            >>> fit.contrast("coach", "wait").low > 0
            True
        """
        sides = (self._encoded(side)[0] for side in (policy, baseline))
        return self._signed(self._estimate(*sides)).interval

    @property
    def withheld(self) -> dict[str, str]:
        """For each quantity that the log cannot support, the reason."""
        others = {"best_action": self._best_action, "policy": self.estimator.policy_withheld}
        others |= self.estimator.method().get("withheld", {})
        return _reasons(self._estimates) | {k: x for k, x in others.items() if isinstance(x, str)}

    @cached_property
    def diagnostics(self) -> Diagnostics:
        """Checks on what the verdict rests on, as a dict that prints in sentences.

        Its keys are `overlap`, `effective_sample_size`, `balance`, `markov` and `sensitivity`.
        """
        return self._checks.diagnostics(self._comparison.gain, self.verdict == "better")

    @property
    def policy(self) -> Any:
        """The learned policy, or None if it is `withheld`.

        With finite states it is `{state: {action: probability}}` in the log's labels; for a
        horizon, the first step's. Otherwise call it on a state, or on a row for each subject.
        """
        return None if self.estimator.policy_withheld else decode_policy(self.estimator)

    def recommend(
        self, rows: TableLike, *, stage: int | None = None, sheet: str | int | None = None
    ) -> "pd.Series":
        """The learned policy's action for each row, whatever the verdict.

        Args:
            rows: with the log's columns for the state and `available`. Over several steps they also
                need the subject and time, and each subject's earlier rows, with their actions and
                rewards. A row's own action and reward are never read.
            stage: for a fit with `stages`, the one to decide, counted from 1. By default, each row
                is at the last stage whose columns and earlier actions it has.
            sheet: for a table in a workbook, its sheet.

        Returns:
            A Series in the order of `rows`. It is missing where there is no choice, or where the
            policy leaves the choice to current practice.

        Example:
            >>> import pandas as pd, posterity as po
            >>> fit = po.fit(po.example_log(), po.Discounted(0.9), draws=0)
            >>> fit.recommend(pd.DataFrame({"state": ["mild", "unheard of"]})).tolist()
            ['coach', None]
        """
        return self._recommender.recommend(rows, stage, sheet)

    @cached_property
    def rule(self) -> Rule | None:
        """A small tree that prints as text, with its own value."""
        if self._found_rule is None:
            return None
        tree, columns, _ = self._found_rule
        comparison = self._compare("rule", self._baseline)
        found = {"value": self._value("rule"), "gain": comparison.gain}
        return Rule(
            tree.described(columns, self.estimator.steps.space.actions),
            found["value"].interval,
            found["gain"].interval,
            "better" if comparison.verdict == "better" else "inconclusive",
            _reasons(found),
        )

    @property
    def importance(self) -> dict[str, float]:
        """The columns that matter to the policy, with shares that add up to about 1.

        A share is of what is lost when columns are shuffled. It describes the policy, and is not
        evidence that the column matters: for that, compare the policy with the best arm.
        """
        return dict(self._found_rule.importance) if self._found_rule else {}

    def policy_table(self) -> "pd.DataFrame":
        """Each state's action and the rows behind it; for a horizon, at each step from 0.

        With continuous states it has each logged state, the action taken, and the policy's first.
        """
        return policy_table(self.estimator, self._summary)

    def evaluate(self, policy: Side, sheet: str | int | None = None) -> dict[str, Any]:
        """The `value`, `gain` and `verdict` of a policy that was not chosen by looking at this log.

        The verdict is "better" or "worse" than the baseline, or "inconclusive".

        Args:
            policy: a dict or a function from a state to an action or to `{action: probability}`, a
                table of state, action and perhaps probability, or an array. States that it omits
                keep current practice. With continuous states it is a function of a row for each
                subject. With covariates it is given a frame of the state's columns and the
                `step`, and may return None for current practice. One action means always to take
                it.
            sheet: for a table in a workbook, its sheet.
        """
        target, _ = self._encoded(policy if sheet is None else f"{policy!s}:sheet={sheet}")
        comparison = self._compare(target, self._baseline)
        found = {"value": self._value(target), "gain": comparison.gain}
        return {
            "verdict": comparison.verdict,
            **_numbers(found),
            "withheld": _reasons(found),
            "doubts": comparison.doubts,
        }

    @property
    def posterior(self) -> "Posterior":
        """Given the log, under the stated model or else a Dirichlet prior."""
        return self.estimator.posterior()

    @property
    def inference(self) -> "Inference":
        """The posterior draws behind a fit under a model with finite states."""
        return self.estimator.inference().speaking_of(costs=self._costs)

    def agent(
        self,
        name: str | None = None,
        *,
        reward_range: Range | None = None,
        rng: Seed = None,
        **options: Any,
    ) -> "Agent":
        """An online agent that has seen the log.

        Args:
            name: by default one that samples, so as to keep the fit's prior.
            reward_range: the lowest and highest mean reward; by default, the log's.
            rng: a seed or a NumPy Generator.
            options: the named agent's options.
        """
        return self.estimator.agent(name, reward_range, rng, options)

    def to_dict(self) -> dict[str, Any]:
        """As `posterity fit --json` prints it. A report draws on nothing else."""
        estimator, summary = self.estimator, self._summary
        steps, account, best = estimator.steps, estimator.data.account, summary.best_action
        assert steps.subjects is not None
        assert steps.starts is not None
        policies = [summary.by_label(policy) for policy in summary.policy]
        method = {name: x for name, x in estimator.method().items() if name != "withheld"}
        if "per_step" in method:
            each = Estimate(**method["per_step"])
            method |= _numbers(
                {"per_step": self._signed(self._checks.allowance(each).widened(each))}
            )
        if estimator.policy_withheld:
            method = {name: x for name, x in method.items() if name not in _OF_THE_POLICY}
        uncertainty = None if estimator.policy_withheld else estimator.uncertainty_by_state()
        document = {
            "format": VERSION,
            "verdict": self.verdict,
            "headline": "",
            "objective": str(self.objective),
            "objective_fields": objective_to_json(self.objective),
            "columns": _columns(estimator.data.reading),
            "stages": len(estimator.data.reading.stages or ()),
            "transitions": steps.size,
            "subjects": int(np.count_nonzero(np.bincount(steps.subjects))),
            "episodes": len(steps.starts),
            "subjects_read": estimator.data.subjects_read,
            "losses": losses_by_action(estimator.data),
            "excess_loss": self._excess,
            "rows": account.to_dict(),
            "notes": [*account.notes, *summary.notes],
            "costs": self._costs,
            "baseline": self._baseline_name,
            **_numbers(self._estimates),
            "optimal": self.optimal and self.optimal._asdict(),
            "doubts": self.doubts,
            **copy.deepcopy(self._arms_document),
            "best_action": None if best is None else summary.by_label(best),
            "withheld": self.withheld,
            "own_policy": self._own,
            "rule": self.rule and self.rule.to_dict(),
            "importance": self.importance,
            "method": method,
            "diagnostics": copy.deepcopy(dict(self.diagnostics)),
            "policy": policies[0],
            **({"policy_by_step": policies} if isinstance(self.objective, Horizon) else {}),
            "support": summary.support(),
            "more_data": summary.priorities(uncertainty),
        }
        return document | {
            "headline": wording.headline(document),
            "reasons": wording.reasons(document),
            "assumptions": wording.assumptions(document),
        }

    def save(
        self, folder: PathLike, settings: dict[str, Any] | None = None, *, force: bool = False
    ) -> None:
        """Write `policy.csv`, `result.json` and `report.html`.

        `recommend` applies the policy, which `result.json` holds as data.

        A folder that holds other results is refused, unless they came from the same `settings` or
        `force` is true.
        """
        from posterity.io.results import write_results
        from posterity.report.page import fit_page

        document = self.to_dict()
        pages = {"report": fit_page(document, self.origin)}
        document["saved_policy"] = self._recommender.saved
        tables = {"policy": self.policy_table()}
        write_results(
            folder, settings, document, tables, {}, pages, force=force, like=self._study_file
        )

    def __repr__(self) -> str:
        return fit_text(self.to_dict())

    @cached_property
    def _recommender(self) -> "Recommender":
        from posterity.offline.recommend import Recommender

        return Recommender.of(self.estimator, self.verdict)

    @cached_property
    def _found_rule(self) -> FoundRule | None:
        return None if self.estimator.policy_withheld else self.estimator.rule()

    @cached_property
    def _summary(self) -> Summary:
        return summarise(self.estimator, self._best_action)

    @cached_property
    def _arm_values(self) -> list[Estimate]:
        return [self._value(self._arm(at)) for at in range(len(self.estimator.steps.space.actions))]

    def _arm(self, action: int) -> Target:
        if action not in self._arms:
            self._arms[action] = self.estimator.arm(action)
        return self._arms[action]

    def _encoded(self, side: Any) -> tuple[Target, str]:
        """A policy as the estimator takes it, and what a report calls it."""
        if isinstance(side, str) and side in ("current", "learned"):
            return ("current" if side == "current" else "learned"), side
        actions = self.estimator.steps.space.actions
        if isinstance(side, Rule) and side is vars(self).get("rule"):
            return "rule", "the rule"
        if (action := named_action(side, actions)) is not None:
            return self._arm(action), f"always {text_of(actions[action])}"
        return encode_policy(side, self.estimator), "the given policy"

    def _no_less_than_others(self, optimal: Estimate) -> Estimate:
        """No policy beats the best one, though its own estimate may be higher by chance."""
        count = len(self.estimator.steps.space.actions)
        others: list[Target] = ["current", *map(self._arm, range(count * (count <= MOST_ARMS)))]
        others += ["rule"] if self._found_rule else []
        found = [optimal, *map(self._estimate, others)]
        best = max(one.estimate for one in found if not one.reason)
        return optimal._replace(estimate=best, high=max(optimal.high, best))

    def _signed(self, found: Estimate) -> Estimate:
        """Estimators maximise, so costs were negated for them."""
        if not self._costs:
            return found
        return Estimate(-found.estimate, -found.high, -found.low, found.reason)

    def _seen(self, policy: Target, baseline: Target | None) -> Estimate:
        """Before any allowance for lost outcomes or failed checks."""
        if (reason := self.estimator.policy_withheld) and any(map(is_learned, (policy, baseline))):
            return Estimate.withheld(reason)
        return self.estimator.estimate(policy, baseline)

    def _estimate(self, policy: Target, baseline: Target | None = None) -> Estimate:
        seen = self._seen(policy, baseline)
        if seen.reason:
            return seen
        found = self.estimator.allowance(policy, baseline).widened(seen)
        is_logged = baseline is None and isinstance(policy, str) and policy == "current"
        return found if is_logged else self._checks.allowance(seen).widened(found)

    def _value(self, policy: Target) -> Estimate:
        return self._signed(self._estimate(policy))

    def _compare(self, policy: Target, baseline: Target) -> Comparison:
        seen = self._seen(policy, baseline)
        if seen.reason:
            return Comparison(seen, [])
        lost = self.estimator.allowance(policy, baseline)
        if _is_clear(gain := lost.widened(seen)):
            doubts = self.estimator.doubts(policy, baseline) or self._checks.doubts()
        else:
            doubts = [wording.doubt_from_losses(lost.excess, *seen[:3])] * _is_clear(seen)
        return Comparison(self._checks.allowance(seen).widened(gain), doubts)

    @cached_property
    def _arms_document(self) -> dict[str, Any]:
        """The arms; the best against each other one; and the learned policy against the best."""
        labels = list(map(text_of, self.estimator.steps.space.actions))
        values = (
            dict(zip(labels, self._arm_values, strict=True)) if len(labels) <= MOST_ARMS else {}
        )
        given = [at for at, found in enumerate(values.values()) if not found.reason]
        given.sort(key=lambda at: values[labels[at]].estimate, reverse=not self._costs)
        names = [f"always {labels[at]}" for at in given]
        sides: dict[str, Target] = dict(zip(names, map(self._arm, given), strict=True))
        sides["learned"] = "learned"
        pairs = [
            *itertools.product(names[:1], names[1:]),
            *itertools.product(["learned"], names[:1]),
        ]
        contrasts = []
        for policy, baseline in pairs:
            comparison = self._compare(sides[policy], sides[baseline])
            found = self._signed(comparison.gain)
            contrasts.append(
                {"policy": policy, "baseline": baseline}
                | (found.interval._asdict() if found.interval else dict.fromkeys(Interval._fields))
                | {
                    "verdict": comparison.verdict,
                    "withheld": found.reason,
                    "doubts": comparison.doubts,
                }
            )
        return {
            "randomised": is_randomised(self.estimator.data),
            "arms": _numbers(values),
            "arms_withheld": _reasons(values),
            "best_arm": labels[given[0]] if len(given) > 1 else None,
            "contrasts": contrasts,
        }

    def _repr_html_(self) -> str:
        from posterity.report.notebook import framed
        from posterity.report.page import fit_page

        return framed(fit_page(self.to_dict(), self.origin))


def _is_clear(gain: Estimate) -> bool:
    return bool(gain.low > 0 or gain.high < 0)


def _columns(reading: Reading) -> dict[str, list[str]]:
    roles = {
        role: as_list(getattr(reading, role, ()))
        for role in ("action", "state", "adjust", "cluster")
    }
    return roles | {"reward": list(reading.reward_columns)}


def _numbers(estimates: dict[str, Estimate]) -> dict[str, dict[str, float] | None]:
    return {name: found.interval and found.interval._asdict() for name, found in estimates.items()}


def _reasons(estimates: dict[str, Estimate]) -> dict[str, str]:
    return {name: found.reason for name, found in estimates.items() if found.reason}
