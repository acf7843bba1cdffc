"""`fit` and `fit_game`: read a log, and hand it to the estimator that suits it."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from posterity._core.errors import InputError, one_of, whole_number
from posterity._core.types import Columns, Label, LabelSet, PolicyLike, TableLike
from posterity._core.work import job_count
from posterity.io.files import PathLike
from posterity.io.logs.covariates import MOST_ACTIONS, needs_finite_states
from posterity.io.logs.labels import TooManyStates
from posterity.io.logs.reader import Dataset, read_log
from posterity.io.logs.reading import GameReading, Reading
from posterity.io.logs.stages import checked_stages
from posterity.mdp.objectives import (
    AverageReward,
    Horizon,
    Objective,
    checked_objective,
    horizon_of,
)
from posterity.mdp.trajectories import Trajectories
from posterity.offline.empirical import start_distribution
from posterity.offline.estimator import Estimator
from posterity.offline.result import Fit, Side
from posterity.offline.tabular import Tabular
from posterity.report.origin import of_call

if TYPE_CHECKING:
    from posterity.inference.result import Inference
    from posterity.posteriors.regression import FunctionPrior
    from posterity.posteriors.rewards import Beta, NormalGamma
    from posterity.posteriors.tabular import TabularPrior

LEAST_DRAWS = 100  # whose "95%" interval holds 94% of the posterior, on average
_FOR_COVARIATES = ("adjust", "event")
_FEW_STATES = 20
_ROWS_FOR_ONE_STEP, _ROWS_FOR_MANY_STEPS = 200, 10  # for each action, in the median row's state
_MOST_MISSING = 0.05  # of the rows, that may be left out for lacking part of their state
_LEAST_SUBJECTS = 10

Bins: TypeAlias = Mapping[str, int | Sequence[float]]
Allowed: TypeAlias = Mapping[Any, Any] | Callable[[Any, Any], bool] | TableLike | ArrayLike


def fit(
    log: TableLike,
    objective: Objective | None = None,
    *,
    subject: Columns | None = None,
    time: str | None = None,
    state: Columns = "state",
    adjust: Columns = (),
    action: str = "action",
    reward: str | Callable[..., ArrayLike] | None = None,
    reward_table: TableLike | None = None,
    event: str | None = None,
    restricted_to: float | None = None,
    stages: Sequence[Mapping[str, Columns]] | None = None,
    next_state: Columns | None = None,
    terminated: str | None = None,
    truncated: str | None = None,
    probability: str | None = None,
    probability_of: Label | None = None,
    terminal_states: Label | Sequence[Label] = (),
    bins: Bins | None = None,
    states: LabelSet | None = None,
    actions: LabelSet | None = None,
    allowed: Allowed | None = None,
    reward_on_arrival: bool = False,
    max_gap: float | None = None,
    date_order: Literal["dmy", "mdy", "ymd"] | None = None,
    missing: Label | Sequence[Label] | Mapping[str, Any] = (),
    not_missing: str | Sequence[str] | Mapping[str, Any] = (),
    categorical: Columns = (),
    sheet: str | int | None = None,
    cluster: Columns | None = None,
    available: str | None = None,
    costs: bool = False,
    baseline: Side = "current",
    policy: PolicyLike | TableLike | None = None,
    prior: "TabularPrior | FunctionPrior | Literal['linear', 'gp'] | None" = None,
    lags: int = 0,
    inputs: Columns = (),
    estimator: Estimator | Literal["tabular", "covariates"] | None = None,
    draws: int | None = None,
    seed: int = 0,
    jobs: int | None = None,
) -> Fit:
    """Learn a policy from a log, and say whether it beats current practice.

    A column that has the name of its role, such as `subject` or `time`, need not be named.

    Args:
        log: a file, or a pandas or Polars frame, with a row for each decision.
        objective: what to maximise. Values are from the states in which the log's episodes began.
        subject: the column, or columns, that say whose row it is. Without one, the log is a
            single trajectory.
        time: a column of numbers or dates.
        state: the column, or columns, of the state: what the policy may look at. They may be
            numbers or categories, and partly missing. Rows of one step may have none.
        adjust: further columns, which only remove confounding and noise.
        action: the column of the action.
        reward: the column of the reward that followed the row's action, or a function of
            `(state, action)` or `(state, action, next_state)`.
        reward_table: in place of `reward`, a table with a `reward` column and any of the state,
            action and next state.
        event: if the reward is a time to an event, a column that is false where it was censored.
            Values are then restricted mean survival times.
        restricted_to: the time up to which survival counts. By default, a round one up to which
            half of each arm was followed.
        stages: for a table with one row for each subject, a dict for each stage. It names that
            stage's `action`, and any `state`, `reward`, `probability` and `available`. A stage
            sees the earlier stages' columns too. The objective may then be left out.
        next_state: a column for each of `state`. By default, the state in the subject's next row.
        terminated: a column that is true where nothing can follow the row's action.
        truncated: a column that is true where an episode was cut short, as by a time limit.
        probability: a column of the probability with which the action was chosen.
        probability_of: with two actions, the one whose probability that column always holds.
        terminal_states: the states in which an episode ends.
        bins: for a numeric column of the state, its cut points or a number of equally full bins.
        states, actions: a count or a list, where the order matters or the log lacks some.
        allowed: the actions that a policy may take: a dict from states to lists of actions, a
            function of `(state, action)`, or a table of those two. Other states allow any.
        reward_on_arrival: a row's reward and `terminated` belong to the action before it.
        max_gap: the longest time between rows that is one step, in days if times are dates. By
            default, one and a half usual gaps if rows come at regular times, and else no limit.
        date_order: for dates such as 01/02/2024.
        missing: what stands for an empty cell, beside the usual markers such as NA. A mapping,
            such as {"pain": [8, 9]}, gives a column markers of its own.
        not_missing: usual markers, such as "NA", that are labels in this log; or "pain=all", if
            every labelled code of that column is a real value.
        categorical: the columns whose cells are codes, so that 1.1 and 1.10 are two labels.
        sheet: a workbook's sheet, by name or counted from 1. By default, the one with the columns.
        cluster: the column, or columns, of groups of subjects that may be alike, such as clinics.
            Folds and standard errors then go by cluster.
        available: a column that is false where there was no choice. Every policy does there what
            the log did.
        costs: the rewards are costs, so less is better. Values are then costs, and the gain is
            what is saved.
        baseline: what the gain and the verdict are against: "current" for the behaviour policy,
            an action to take always, or a policy as for `Fit.evaluate`.
        policy: one of your own to evaluate as well; see `Fit.evaluate`.
        prior: a model of the dynamics, such as `Increments` or `Parametric`. With one, intervals
            are those of its posterior. Without, they are confidence intervals that need no model.
            With `Linear` or `GaussianProcess` the states are real numbers, and a function given as
            the reward is as for `ContinuousMDP`.
        lags, inputs: for those two, as for `Variables`.
        estimator: by default "tabular" where states recur often enough to be counted, and otherwise
            "covariates". Or a `DoublyRobust` with your own learners, or an `Estimator` of your own.
        draws: from the posterior, at least 100. By default, a number that suits the size of the
            log. Without a model, 0 does without them.
        seed: for the folds and the draws. The order of rows changes nothing.
        jobs: threads; by default, one for each core. The result does not depend on it.

    Returns:
        A `Fit`, with the policy, its gain over current practice and a verdict.

    Example:
        >>> import posterity as po
        >>> fit = po.fit(po.example_log(), po.Discounted(0.9), draws=0)
        >>> fit.verdict, fit.policy["mild"]
        ('better', {'coach': 1.0})

    References:
        Precup, Sutton and Singh (2000) on importance weights; Chernozhukov et al. (2018) on
        cross-fitting; Li and Laber (2019) on the posterior of values and regret.
    """
    origin, options = of_call(fit, locals()), _reading_options(locals())
    if stages is not None and objective is None:
        objective = Horizon(len(checked_stages(stages)))
    objective = checked_objective(objective)
    draws = None if draws is None else _checked_draws(draws, prior)
    seed, jobs = whole_number("seed", seed, least=0), job_count(jobs)
    chosen = _named_estimator(estimator, prior, lags, inputs)
    if getattr(prior, "supplies_rewards", False):
        if costs and not getattr(prior, "costs", False):
            raise InputError(
                "The model's function returns rewards. Give its MDP costs=True, or leave costs out."
            )
        costs = getattr(prior, "costs", False)
        options["reward"] = _reward_under_model(prior, reward, reward_table)
    chosen, data = _read(log, Reading(**options), objective, chosen, [policy, baseline])
    chosen.fit(_negated(data) if costs else data, objective, seed, draws, jobs)
    result = Fit(chosen, policy, baseline, bool(costs))
    result.origin = origin
    return result


def _read(
    log: TableLike,
    reading: Reading,
    objective: Objective,
    named: Estimator | None,
    policies: list[Any],
) -> tuple[Estimator, Dataset]:
    """The estimator that was named or else the one that suits the log, and the log as it reads."""
    option = next((name for name in _FOR_COVARIATES if getattr(reading, name)), None)
    option = "stages" if reading.stages is not None else option
    if option is None and named is not None:
        return named, named.read(log, reading, objective)
    if option is None:
        tabular = Tabular()
        has_choice = not (needs_finite_states(reading) or isinstance(objective, AverageReward))
        try:
            data = tabular.read(log, reading, objective)
        except TooManyStates:
            if not has_choice:
                raise
        else:
            is_by_state = any(isinstance(one, Mapping | np.ndarray | list) for one in policies)
            if is_by_state or not (has_choice and _is_thin(data, horizon_of(objective))):
                return tabular, data

    from posterity.offline.covariates.estimator import DoublyRobust

    estimator = named or DoublyRobust()
    if not isinstance(estimator, DoublyRobust):
        raise InputError(
            f"{option} needs the estimator for covariates. Leave out the model or other estimator."
        )
    return estimator, estimator.read(log, reading, objective)


def _is_thin(data: Dataset, horizon: int) -> bool:
    """Whether the states' columns would teach more as covariates than the states do as counts.

    Over several steps the counts also hold the dynamics, so they are given up later. One column of
    labels has nothing for its states to share.
    """
    steps, columns = data.trajectories, len(data.reading.state)
    assert steps.subjects is not None
    if np.count_nonzero(np.bincount(steps.subjects)) < _LEAST_SUBJECTS:
        return False
    if len(steps.space.actions) > MOST_ACTIONS:
        return False
    if columns > 1 and data.account.unused.get("no state", 0) > _MOST_MISSING * data.account.rows:
        return True
    is_number = all(isinstance(label, int | float) for label in steps.space.states)
    if columns < 2 and not (horizon == 1 and is_number and not data.reading.categorical):
        return False
    rows = np.bincount(steps.states)
    enough = _ROWS_FOR_ONE_STEP if horizon == 1 else _ROWS_FOR_MANY_STEPS
    is_thin = np.median(rows[steps.states]) < enough * len(steps.space.actions)
    return bool(is_thin and np.count_nonzero(rows) > _FEW_STATES)


def _negated(data: Dataset) -> Dataset:
    """The log with its costs as rewards."""

    def negative(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments: np.negative(function(*arguments), dtype=float)

    rule, reading = data.reward_rule, data.reading
    if callable(reading.reward):
        reading = dataclasses.replace(reading, reward=negative(reading.reward))
    tables: dict[str, Any] = {
        name: dataclasses.replace(rows, rewards=-rows.rewards)
        for name, rows in vars(data).items()
        if isinstance(rows, Trajectories)
    }
    rule = rule and rule._replace(reward=negative(rule.reward))
    return dataclasses.replace(data, **tables, reading=reading, reward_rule=rule, costs=True)


def _reading_options(arguments: dict[str, Any]) -> dict[str, Any]:
    """Those of a call's arguments that say how to read the log."""
    names = (option.name for option in dataclasses.fields(Reading))
    return {name: arguments[name] for name in names if name in arguments}


def _checked_draws(draws: int, prior: Any) -> int:
    count = whole_number("draws", draws, least=0)
    if count < LEAST_DRAWS and (count or prior is not None):
        raise InputError(
            f"A 95% interval needs at least {LEAST_DRAWS} posterior draws, not {count}. "
            "Ask for more, or leave draws out."
        )
    return count


def _named_estimator(own: Any, prior: Any, lags: int, inputs: Columns) -> Estimator | None:
    if isinstance(own, str):
        from posterity.offline.covariates.estimator import DoublyRobust

        own = one_of("estimator", own, {"tabular": Tabular, "covariates": DoublyRobust})()
    if own is not None and not isinstance(own, Estimator):
        raise InputError(f"estimator must be an instance of a subclass of Estimator, not {own!r}.")
    if prior is not None:
        from posterity.posteriors.priors import checked_prior, names_function_prior

        if own is not None:
            raise InputError("Give either a prior or an estimator. A prior has its own estimator.")
        if names_function_prior(prior):
            from posterity.offline.continuous_model import ContinuousModel

            return ContinuousModel(prior, lags, inputs)
    if lags or inputs:
        raise InputError("lags and inputs are for a linear or Gaussian-process model. Name one.")
    if prior is not None:
        from posterity.offline.finite_model import FiniteModel

        return FiniteModel(checked_prior(prior))
    return copy.deepcopy(own)


def _reward_under_model(prior: Any, reward: Any, reward_table: Any) -> Any:
    """A model that returns the rewards needs none from the log, unless it is to learn from them."""
    if reward_table is not None or callable(reward):
        raise InputError(
            "The model's function already returns the rewards. Leave out the function or table of "
            "rewards."
        )
    if reward is None and prior.reward_noise in (None, "ignore"):
        return lambda state, action: 0.0  # the model's take their place
    return reward


def fit_game(
    log: TableLike,
    objective: Objective | None = None,
    *,
    subject: Columns | None = None,
    time: str | None = None,
    state: Columns = "state",
    action: Sequence[str] | Mapping[Any, str] | None = None,
    reward: Sequence[str] | Mapping[Any, str] | None = None,
    next_state: Columns | None = None,
    terminated: str | None = None,
    truncated: str | None = None,
    probability: str | None = None,
    terminal_states: Label | Sequence[Label] = (),
    bins: Bins | None = None,
    states: LabelSet | None = None,
    actions: Sequence[LabelSet | None] | Mapping[Any, LabelSet | None] | None = None,
    allowed: Sequence[Allowed | None] | Mapping[Any, Allowed | None] | None = None,
    reward_on_arrival: bool = False,
    max_gap: float | None = None,
    date_order: Literal["dmy", "mdy", "ymd"] | None = None,
    missing: Label | Sequence[Label] | Mapping[str, Any] = (),
    not_missing: str | Sequence[str] | Mapping[str, Any] = (),
    categorical: Columns = (),
    sheet: str | int | None = None,
    rewards: "ArrayLike | Beta | NormalGamma | None" = None,
    reward_range: ArrayLike | None = None,
    kind: Literal["cooperative", "zero-sum", "general-sum"] | None = None,
    prior: "TabularPrior | None" = None,
    policies: Sequence[PolicyLike] | Mapping[Any, PolicyLike] | PathLike | None = None,
    draws: int = 1000,
    seed: int = 0,
    progress: bool | None = None,
) -> "Inference":
    """Find the posterior of a game's equilibrium from a log of joint actions.

    Args:
        log: a file, or a pandas or Polars frame.
        objective: a discount or a horizon. Values are from where the log's episodes began.
        action, reward: the players' columns, as a list or a dict by player. By default they are
            those named action_NAME and reward_NAME.
        actions, allowed: as for `fit`, for each player. Arrays follow the order of `states` and
            `actions`, which by default are sorted.
        subject, time, state, next_state, terminated, probability, terminal_states: as for `fit`.
        bins, states, reward_on_arrival, max_gap, date_order, missing: as for `fit`.
        truncated, not_missing, categorical, sheet: as for `fit`.
        rewards, reward_range, kind, prior: as for `Posterior`. By default, the logged rewards
            show the range and the kind. With known `rewards`, the log needs none.
        policies, draws, seed, progress: as for `infer_game`.

    Returns:
        The `Inference` that `infer_game` gives, with an account of the log's `rows`.

    Example:
        >>> import posterity as po
        >>> game = po.random_game(2, 2, kind="zero-sum", seed=1)
        >>> log = po.play(game, "ds-psrl:exploration=1", steps=500).to_frame()
        >>> po.fit_game(log, game.objective, draws=20).rows["used"]
        500

    References:
        Shapley (1953) on stochastic games.
    """
    options = _reading_options(locals())

    from posterity.inference.games import infer_game
    from posterity.mdp.game import game_objective, kind_of
    from posterity.mdp.task import Task, checked_ranges
    from posterity.posteriors.priors import posterior_of
    from posterity.posteriors.rewards import Beta, NormalGamma

    objective = game_objective(objective)
    are_learned = rewards is None or isinstance(rewards, str | Beta | NormalGamma)
    data = read_log(log, GameReading.of(log, are_learned, **options), horizon_of(objective))
    if states is None and not bins and data.trajectories.terminated.any():
        data = dataclasses.replace(data, trajectories=_with_endings_terminal(data.trajectories))
    steps, space = data.trajectories, data.trajectories.space
    if (barred := ~space.allowed.ravel()[steps.pairs]).any():
        pair = space.name_pair(steps.pairs[barred][0])
        raise InputError(f"The log holds {pair}, which is not allowed. Allow it, or drop its rows.")
    game_kind = kind or (kind_of(steps.rewards.T, can_end=True) if are_learned else None)
    if are_learned and reward_range is None:
        reward_range = list(map(_range, steps.rewards.T))
    ranges, start = checked_ranges(reward_range, space), start_distribution(steps)
    task = Task(space, None, ranges, start=start, game_kind=game_kind)
    posterior = posterior_of(task, prior, rewards)
    posterior.add(data.allowed_steps())
    found = infer_game(
        posterior, objective, policies=policies, draws=draws, seed=seed, progress=progress
    )
    return dataclasses.replace(found, rows=data.account.to_dict())


def _with_endings_terminal(steps: Trajectories) -> Trajectories:
    """A state of a game that is met only as an episode ends needs no policy."""
    from posterity.mdp.spaces import GameSpace

    index = np.arange(len(steps.space.states))
    ends = ~np.isin(index, np.append(steps.states, steps.next_states[~steps.terminated]))
    space = GameSpace.of(**steps.space.arguments() | {"terminal": steps.space.terminal | ends})
    return dataclasses.replace(steps, space=space)


def _range(rewards: np.ndarray) -> tuple[float, float]:
    low, high = float(rewards.min()), float(rewards.max())
    return (low, high) if low < high else (low - (abs(low) or 1) / 2, high + (abs(low) or 1) / 2)
