"""A learned policy applied to new rows, and the plain data in which it is saved.

The saved form holds what is needed to read rows as the log was read, and the policy: a table of
finite states, or the coefficients of a policy for covariates or of a model's plan. It holds no
code.
"""

import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from posterity._core.errors import InputError, whole_number
from posterity._core.types import TableLike
from posterity.io.columns import flags, numbers, ranks
from posterity.io.files import PathLike, user_path
from posterity.io.loading import column_names, open_table
from posterity.io.logs.covariates import terminal_codes
from posterity.io.logs.labels import Finder, sorted_labels
from posterity.io.logs.stages import Stage, checked_stages, first_known
from posterity.io.logs.timeline import Clock
from posterity.io.logs.times import time_readings
from posterity.io.table import Table, TableOptions
from posterity.mdp.columns import ColumnSpace, Variables
from posterity.mdp.continuous import Policy
from posterity.mdp.labels import Labels
from posterity.mdp.objectives import horizon_of
from posterity.offline.covariates.features import Episodes
from posterity.offline.covariates.panel import last_choices
from posterity.offline.covariates.policy import HistoryPolicy
from posterity.offline.estimator import Estimator
from posterity.offline.plans import choose_by_stage, plan_from_data
from posterity.offline.policies import action_labels, is_listed
from posterity.offline.state_columns import state_columns

if TYPE_CHECKING:
    import pandas as pd

FORMAT = 1
_READING = (
    *("subject", "time", "action", "available", "terminated", "reward_on_arrival", "date_order"),
    *("categorical", "missing", "not_missing", "stages"),
)
_UNKNOWN = -1.0  # the code of a category that the log did not have

Choose = Callable[[Episodes, np.ndarray], np.ndarray]  # with whether each row has a choice


def recommend(
    folder: PathLike,
    rows: TableLike,
    *,
    stage: int | None = None,
    sheet: str | int | None = None,
) -> "pd.Series":
    """Apply the policy that `Fit.save` wrote to a folder. The rest is as for `Fit.recommend`.

    Example:
        >>> import tempfile, pandas as pd, posterity as po
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     po.fit(po.example_log(), po.Discounted(0.9), draws=0).save(folder)
        ...     po.recommend(folder, pd.DataFrame({"state": ["mild"]})).tolist()
        ['coach']
    """
    return Recommender.load(folder).recommend(rows, stage, sheet)


class Recommender:
    """`saved` is plain data. Its policy is None if that is code, which `choose` then supplies."""

    def __init__(self, saved: dict[str, Any], choose: Choose | None = None) -> None:
        self.saved, self.reading, self.horizon = saved, saved["reading"], saved["horizon"]
        self.actions, policy = Labels("action", saved["actions"]), saved["policy"]
        self.columns, self.clock = saved["columns"], Clock(**saved["clock"])
        self._choose = choose or self._restored(policy)

    @classmethod
    def of(cls, estimator: Estimator, verdict: str) -> "Recommender":
        space, reading = estimator.steps.space, estimator.data.reading
        horizon, choose = horizon_of(estimator.objective), None
        columns: list[dict[str, Any]] = [{"name": name} for name in reading.state]
        if isinstance(space, ColumnSpace):
            for column in columns:
                if labels := space.categories.get(column["name"]):
                    ends = terminal_codes(column["name"], labels, reading.terminal_states)
                    column |= {"levels": list(labels), "terminal": ends}
            policy, needs = estimator.saved_policy(), ["action"] * bool(space.variables.lags)
            if policy is None:
                choose = _planned(estimator.policy, horizon)
            elif policy.get("history"):
                needs = ["action", "reward"]
        else:
            parts, bins = state_columns(estimator.data), reading.bins or {}
            for column, levels in zip(columns, parts.levels, strict=True):
                name = column["name"]
                column |= {"cuts": list(bins[name])} if name in bins else {"levels": levels}
            policy = _table(estimator, parts.codes, parts.last_actions)
            needs = ["action"] * (parts.last_actions is not None)
        if estimator.policy_withheld:
            policy, choose = {"kind": "withheld", "reason": estimator.policy_withheld}, None
        options = {name: getattr(reading, name) for name in _READING}
        saved = {
            "format": FORMAT,
            "reading": options | {"reward": next(iter(reading.reward_columns), None)},
            "clock": estimator.data.clock._asdict(),
            "horizon": horizon,
            "costs": estimator.data.costs,
            "verdict": verdict,
            "columns": columns,
            "actions": list(space.actions),
            "needs_earlier": needs,
            "policy": policy,
        }
        return cls(saved, choose)

    @classmethod
    def load(cls, folder: PathLike) -> "Recommender":
        file = user_path(folder)
        file = file / "result.json" if file.is_dir() else file
        if not file.is_file():
            raise InputError(f"{folder} holds no result of a fit. Make one with fit --out DIR.")
        try:
            saved = json.loads(file.read_bytes()).get("saved_policy")
            if saved is None:
                problem = "holds no saved policy. Fit the log again, with --out"
            elif saved["format"] != FORMAT:
                problem = f"has a policy of format {saved['format']}. Upgrade posterity to read it"
            elif saved["policy"] is None:
                problem = (
                    "is from an estimator that cannot save its policy. Use fit.recommend in Python"
                )
            else:
                return cls(saved)._tried()
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            problem = "is damaged. Fit the log again, with --out"
        raise InputError(f"{file} {problem}.")

    def _restored(self, policy: dict[str, Any]) -> Choose:
        if policy["kind"] != "plan":
            return _CHOOSERS[policy["kind"]](policy)
        variables = Variables([column["name"] for column in self.columns], lags=policy["lags"])
        levels = {column["name"]: column["levels"] for column in self.columns if "levels" in column}
        space = ColumnSpace.of(variables, self.actions, levels)
        return _planned(plan_from_data(space, policy), self.horizon)

    def _tried(self) -> "Recommender":
        """Damage shows on one made-up row, before it can be blamed on the user's."""
        zero, states = np.zeros(1, int), np.zeros((1, max(len(self.columns), 1)))
        self._choose(Episodes(states, zero, 1.0 * zero, zero, zero == 0), zero == 0)
        return self

    def recommend(self, rows: TableLike, stage: int | None, sheet: str | int | None) -> "pd.Series":
        import pandas as pd

        if reason := (self.saved["policy"] or {}).get("reason"):
            raise InputError(f"This fit recommends nothing. {reason}")
        if stage is not None and not self.reading["stages"]:
            raise InputError("This fit has no stages, so leave out stage.")
        index = rows.index if isinstance(rows, pd.DataFrame) else None
        if index is not None and not len(index):
            return pd.Series([], index, object, "action")
        listed = (self.reading[name] for name in ("categorical", "missing", "not_missing"))
        options = TableOptions(sheet, *listed)
        if self.reading["stages"]:
            places, chosen = self._for_wide_rows(rows, options, stage)
        else:
            places, chosen = self._for_long_rows(rows, options)
        actions = np.full(getattr(rows, "shape", [places.max() + 1])[0], -1)
        actions[places] = chosen
        found = action_labels(self.actions, actions)
        return found if index is None else found.set_axis(index)

    def labelled(
        self, rows: TableLike, actions: "pd.Series", sheet: str | int | None
    ) -> "pd.DataFrame":
        """The actions beside each row's number, and its subject and time if it has them."""
        import pandas as pd

        found = pd.DataFrame({"row": np.arange(1, len(actions) + 1)})
        names = [*self.reading["subject"], *filter(None, [self.reading["time"]])]
        options = TableOptions(sheet)
        first = column_names(rows, [column["name"] for column in self.columns], options)[:1]
        with open_table(rows, first, [x for x in names if x not in first], options) as table:
            for name in filter(table.__contains__, names):
                cells = table.array(f"coalesce({table.column(name)}::VARCHAR, '')")
                found[name] = pd.Series(cells, table.array("position"))
        return found.assign(action=actions)

    def _for_long_rows(self, rows: TableLike, options: TableOptions) -> list[np.ndarray]:
        """Each row's place in the table, and its action."""
        reading, needs = self.reading, self.saved["needs_earlier"]
        required = [column["name"] for column in self.columns]
        required += filter(None, [reading["available"]])
        optional = []
        if needs or self.horizon > 1:
            roles = ["time", "terminated", *needs]
            optional = [*reading["subject"], *filter(None, map(reading.get, roles))]
        required = list(dict.fromkeys(required)) or column_names(rows, (), options)[:1]
        optional = [name for name in dict.fromkeys(optional) if name not in required]
        with open_table(rows, required, optional, options) as table:
            order, first, steps = self._in_order(table, is_wanted=bool(needs) or self.horizon > 1)
            actions, rewards = np.full(len(table), -1), np.full(len(table), np.nan)
            is_earlier = ~np.roll(first, -1)
            if is_earlier.any() and (lacking := [x for x in needs if reading[x] not in table]):
                raise InputError(
                    f"The policy looks at each subject's earlier {lacking[0]}s, so the rows need "
                    f"the column {reading[lacking[0]]!r}."
                )
            if is_earlier.any() and "action" in needs:
                actions = self._actions(table, reading["action"], order[is_earlier])[order]
            if is_earlier.any() and "reward" in needs:
                rewards = self._rewards(table, reading["reward"])[order]
                rewards = np.roll(rewards, -1) if reading["reward_on_arrival"] else rewards
            available = _available(table, reading["available"])[order]
            states, places = self._states(table)[order], table.array("position")[order]
        for values, column in zip(states.T, self.columns, strict=False):
            available &= ~np.isin(values, column.get("terminal", []))
        chosen = self._choose(Episodes(states, actions, rewards, steps, first), available)
        return [places, np.where(available, chosen, -1)]

    def _in_order(self, table: Table, is_wanted: bool) -> list[np.ndarray]:
        """The rows by subject and time, whether each starts an episode, and its step."""
        reading, index = self.reading, np.arange(len(table))
        subjects, times = index, np.zeros(len(table))
        has_time = is_wanted and reading["time"] in table
        if has_time:
            table.require(reading["time"])
            times = time_readings(table, reading["time"], reading["date_order"])[0]
        if is_wanted and reading["subject"] and all(name in table for name in reading["subject"]):
            table.require(*reading["subject"])
            subjects = ranks(table, *reading["subject"])
        elif has_time and not reading["subject"]:
            subjects = 0 * index
        order = np.lexsort([times, subjects])
        times, is_new = times[order], np.diff(subjects[order], prepend=-1) != 0
        gaps = np.diff(times, prepend=0) * ~is_new
        remedy = f"Give each of a subject's rows its own {reading['time'] or 'time'}."
        table.refuse_rows(order[~is_new & (gaps == 0)], "a subject's time repeated", remedy)
        first = is_new
        if is_wanted and reading["terminated"] in table and not reading["reward_on_arrival"]:
            first = first | np.roll(flags(table, reading["terminated"])[order], 1)

        count = index + self.clock.missed(gaps).cumsum()
        start = np.maximum.accumulate(np.where(first, index, 0))
        steps = count - count[start]
        if has_time and self.clock.gap and self.clock.origin is not None:
            # Where all the log's subjects began at one time, a later first row is a later step.
            late = np.rint((times - self.clock.origin) / self.clock.gap).astype(int)
            steps += np.where(is_new & (late > 0) & (late < self.horizon), late, 0)[start]
        if self.horizon:  # reaching it starts a new episode
            first = first | (np.diff(steps // self.horizon, prepend=0) > 0)
            steps = steps % self.horizon
        return [order, first, steps]

    def _for_wide_rows(
        self, rows: TableLike, options: TableOptions, stage: int | None
    ) -> list[np.ndarray]:
        """By default each row is at the last stage whose columns and earlier actions it has."""
        stages = checked_stages(self.reading["stages"])
        known, last = first_known(stages), len(stages) - 1
        asked = 0 if stage is None else whole_number("stage", stage, 1, len(stages)) - 1
        required = _needed(stages, asked) or column_names(rows, (), options)[:1]
        optional = [name for name in _needed(stages, last) if name not in required]
        with open_table(rows, required, optional, options) as table:
            count, reached = len(table), asked
            while stage is None and reached < last:
                if not all(name in table for name in _needed(stages, reached + 1)):
                    break
                reached += 1
            actions, rewards = np.full((count, reached + 1), -1), np.zeros((count, reached + 1))
            for at, earlier in enumerate(stages[:reached]):
                actions[:, at] = self._actions(table, earlier.action, np.arange(count))
                rewards[:, at] = self._rewards(table, earlier.reward) if earlier.reward else 0
            available = np.transpose(
                [_available(table, s.available) for s in stages[: reached + 1]]
            )
            states, places = self._states(table), table.array("position")
        is_due = (actions < 0) & available
        due = is_due.argmax(axis=1) if stage is None else np.full(count, reached)
        due = np.where(is_due.any(axis=1), due, reached)
        steps = np.tile(np.arange(reached + 1), count)
        is_known = steps[:, None] >= [known[column["name"]] for column in self.columns]
        states = np.repeat(states, reached + 1, axis=0)
        states = np.where(is_known, states, np.nan) if self.columns else states
        episodes = Episodes(states, actions.ravel(), rewards.ravel(), steps, steps == 0)
        chosen = self._choose(episodes, available.ravel()).reshape(count, -1)
        return [places, chosen[np.arange(count), due]]

    def _states(self, table: Table) -> np.ndarray:
        """`[row, column]`: numbers, or indices of levels or bins. With no state, one of zeros."""
        states = np.zeros((len(table), max(len(self.columns), 1)), order="F")
        for values, column in zip(states.T, self.columns, strict=False):
            if column["name"] not in table:
                values[:] = np.nan
            elif "levels" in column:
                values[:] = _codes(table, column["name"], Labels("category", column["levels"]))
            else:
                values[:] = numbers(table, column["name"])[0]
                if "cuts" in column:
                    bins = np.searchsorted(column["cuts"], values, "right")
                    values[:] = np.where(np.isnan(values), np.nan, bins)
        return states

    def _actions(self, table: Table, name: str, earlier: np.ndarray) -> np.ndarray:
        codes = _codes(table, name, self.actions)
        table.refuse_rows(
            earlier[codes[earlier] == _UNKNOWN],
            "an action that the log did not have",
            f"The actions are {self.actions}.",
            show=name,
        )
        return np.nan_to_num(codes, nan=-1).astype(int)

    def _rewards(self, table: Table, name: str) -> np.ndarray:
        return numbers(table, name)[0] * (-1 if self.saved["costs"] else 1)


def _needed(stages: list[Stage], last: int) -> list[str]:
    """The columns that a recommendation at one stage reads."""
    names = [name for stage in stages[: last + 1] for name in (*stage.state, stage.available)]
    names += [name for stage in stages[:last] for name in (stage.action, stage.reward)]
    return list(dict.fromkeys(filter(None, names)))


def _available(table: Table, name: str | None) -> np.ndarray:
    return flags(table, name) if name else np.ones(len(table), bool)


def _codes(table: Table, name: str, levels: Labels) -> np.ndarray:
    found, (column,) = sorted_labels(table, name)
    places = map(Finder(levels).get, found)
    return np.array([*(_UNKNOWN if at is None else at for at in places), np.nan])[column]


# Each kind of policy


def _table(estimator: Estimator, codes: np.ndarray, last: np.ndarray | None) -> dict[str, Any]:
    is_learned = is_listed(estimator) & (estimator.policy.max(axis=2) > 1 - 1e-9)
    if estimator.keeps_current is not None:
        is_learned &= ~estimator.keeps_current
    return {
        "kind": "table",
        "states": codes.tolist(),
        "last_actions": None if last is None else last.tolist(),
        "actions": np.where(is_learned, estimator.policy.argmax(axis=2), -1).tolist(),
    }


def _from_table(policy: dict[str, Any]) -> Choose:
    actions = np.pad(np.array(policy["actions"], int), [(0, 0), (0, 1)], constant_values=-1)
    lasts = policy["last_actions"] or [-1] * len(policy["states"])
    keys = ((*(codes or [0]), last) for codes, last in zip(policy["states"], lasts, strict=True))
    index = {key: at for at, key in enumerate(keys) if min(key[:-1]) >= 0}

    def choose(rows: Episodes, available: np.ndarray) -> np.ndarray:
        last = last_choices(np.where(available, rows.actions, -1), rows.first)
        keys = np.column_stack([np.nan_to_num(rows.states, nan=-1), last]).astype(int)
        states = np.array([index.get(key, -1) for key in map(tuple, keys.tolist())])
        return actions[np.minimum(rows.steps, len(actions) - 1), states]

    return choose


def _planned(plan: Policy, horizon: int) -> Choose:
    """A model's plan leaves to current practice a row with a new label, or a value lacking."""
    lags = range(1, plan.space.variables.lags + 1)

    def choose(rows: Episodes, available: np.ndarray) -> np.ndarray:
        # As in the log, a step with no choice and no action counts as the first action.
        actions = np.where((rows.actions < 0) & ~available, 0, rows.actions)
        codes = np.append(plan.space.codes, np.nan)[actions]
        earlier = [np.roll(x, lag, axis=0) for x in (rows.states, codes) for lag in lags]
        states, chosen = np.column_stack([rows.states, *earlier]), np.full(len(codes), -1)
        is_known = ~np.isnan(states).any(axis=1)
        is_known &= (states[:, list(plan.space.levels)] != _UNKNOWN).all(axis=1)
        for lag in lags:
            is_known &= ~np.roll(rows.first, lag - 1)
        stages = rows.steps * bool(horizon)
        chosen[is_known] = choose_by_stage(plan.choose, states[is_known], stages[is_known])
        return chosen

    return choose


_CHOOSERS: dict[str, Callable[[dict[str, Any]], Choose]] = {
    "table": _from_table,
    "withheld": lambda _: lambda rows, available: np.full(len(available), -1),
    "covariates": lambda policy: HistoryPolicy.from_data(policy).choose,
}
