"""The posterior of a continuous MDP, by Bayesian regression on features of the state and action.

The next numbers, the probabilities of the next categories and the rewards are each an unknown
function with a `FunctionPosterior`. A `FunctionPrior`, such as `Linear` or `GaussianProcess`,
chooses the features. What ends an episode is learned in `endings`.
"""

import copy
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np

from posterity._core.blas import one_blas_thread
from posterity._core.errors import InputError, credible_level
from posterity.mdp.columns import ColumnSpace
from posterity.mdp.continuous import check_functions
from posterity.mdp.objectives import horizon_of
from posterity.mdp.task import Task
from posterity.mdp.trajectories import History, Trajectories
from posterity.posteriors.conjugate import Moments, Regression
from posterity.posteriors.counts import Arrays
from posterity.posteriors.drawn import (
    Basis,
    DrawnModel,
    Function,
    angles_in,
    indicators,
    sorted_inputs,
)
from posterity.posteriors.endings import EndingPosterior, Endings, FlatRewards, is_unseen
from posterity.posteriors.posterior import Posterior, Prior
from posterity.posteriors.rewards import Rewards

CHUNK = 10_000  # rows whose features are held at a time
_BLOCK = 512
_MARGIN = 10  # ranges of the data, beyond which a drawn model may not go
_FEWEST_INPUTS = 1024  # equally likely rows, that stand for a bootstrap's weights


class FunctionPrior(Prior):
    """A prior on functions of a continuous state and an action."""

    on_increments: ClassVar[bool] = False  # whether it is the variables' changes that are regressed

    def posterior(self, task: Task[ColumnSpace], rewards: Rewards = None) -> "RegressionPosterior":
        return RegressionPosterior.of(task, self, rewards)

    @abstractmethod
    def choose(self, space: ColumnSpace, first: Trajectories, targets: np.ndarray) -> Basis:
        """The features, which may be tuned to the `first` steps."""

    def rows_to_choose_by(self, seen: Trajectories) -> int:
        """How many of the first steps the features depend on."""
        return 0

    def leaves_out(self, steps: Trajectories[ColumnSpace]) -> np.ndarray | bool:
        """Which steps say nothing of the dynamics that it describes."""
        return False

    def for_other_targets(self) -> "FunctionPrior":
        """The prior for rewards, where this is the one for the dynamics."""
        return self

    def for_categories(self) -> "FunctionPrior":
        """Likewise, for the changes in the indicators of categories."""
        return self.for_other_targets()


class FunctionPosterior:
    """It catches up with the transitions only when asked.

    It sums them in fixed blocks, so even its rounding does not depend on when it was asked.
    """

    _moments: Moments  # of the whole blocks
    _summed: int  # the rows in those
    _read: int

    def __init__(
        self,
        space: ColumnSpace,
        prior: FunctionPrior,
        targets: Callable[[Trajectories], np.ndarray],
    ) -> None:
        """`targets` is NaN for a transition that has nothing to say."""
        self._space, self.prior, self.targets = space, prior, targets
        self._choose_basis(space.no_steps())

    def regression(self, seen: Trajectories) -> Regression | None:
        if seen.size > self._read:
            if (rows := self.prior.rows_to_choose_by(seen)) != self._chosen_by:
                self._choose_basis(seen.rows(slice(rows)))
            while self._summed + _BLOCK <= seen.size:
                self._moments, self._summed = self._with_next_block(seen), self._summed + _BLOCK
            self._regression = self.basis.regression(self._with_next_block(seen))
            self._read = seen.size
        return self._regression

    def _with_next_block(self, seen: Trajectories) -> Moments:
        block = seen.rows(slice(self._summed, self._summed + _BLOCK))
        return self._moments.merged(self._moments_of(block))

    def _choose_basis(self, first: Trajectories) -> None:
        self.basis = self.prior.choose(self._space, *self._usable(first))
        self._chosen_by, self._summed, self._read = first.size, 0, 0
        self._moments = self._moments_of(first.rows(slice(0)))
        self._regression = self.basis.regression(self._moments)

    def _moments_of(self, rows: Trajectories) -> Moments:
        rows, targets = self._usable(rows)
        return Moments.of(np.hstack([self.basis.features(rows.states, rows.actions), targets]))

    def _usable(self, rows: Trajectories) -> tuple[Trajectories, np.ndarray]:
        targets = self.targets(rows).astype(float)
        usable = ~np.isnan(targets[:, 0])
        return (rows, targets) if usable.all() else (rows.rows(usable), targets[usable])


class RegressionPosterior(Posterior):
    """It keeps every step that it has `seen`, since features may be chosen again.

    A step whose next state is NaN went on to a state that was not seen.
    """

    task: Task[ColumnSpace]
    prior: FunctionPrior

    def _begin(self, rewards: Any) -> None:
        """Given rewards, a function or a prior, take the place of those that the task tells."""
        is_prior = isinstance(rewards, FunctionPrior)
        if rewards is not None:
            self.task = replace(self.task, rewards=None if is_prior else rewards)
        if self.task.terminal is not None:
            check_functions(terminal=self.task.terminal)
        space, on_increments = self.task.space, self.prior.on_increments
        if not len(space.outputs):
            raise InputError(
                "There is no numeric variable to predict, since each is an input or a category. "
                "If they are all categories, list the states instead."
            )

        def moves(seen: Trajectories) -> np.ndarray:
            before, after = seen.states[:, space.outputs], seen.next_states[:, space.outputs]
            is_left_out = is_unseen(seen) | self.prior.leaves_out(seen)
            return np.where(is_left_out[:, None], np.nan, after - on_increments * before)

        def switches(seen: Trajectories) -> np.ndarray:
            changes = indicators(space, seen.next_states) - indicators(space, seen.states)
            return np.where(is_unseen(seen)[:, None], np.nan, changes)

        self._history = History(space.no_steps())
        self._extremes = np.empty((0, len(space.variables.names)))
        self._unknowns = {"dynamics": FunctionPosterior(space, self.prior, moves)}
        if space.categorical_outputs:
            prior = self.prior.for_categories()
            self._unknowns["categories"] = FunctionPosterior(space, prior, switches)
        self._endings: EndingPosterior | None = None
        self._may_be_flat = rewards is None and self.task.rewards is None
        self.rewards: Any = self.task.rewards  # a function, or else a prior
        if self.rewards is None:
            self.rewards = rewards or self.prior.for_other_targets()
            self._unknowns["rewards"] = FunctionPosterior(
                space, self.rewards, lambda seen: seen.rewards[:, None]
            )

    @property
    def seen(self) -> Trajectories:
        """Every step so far."""
        return self._history.seen

    @property
    def transitions(self) -> int:
        return self.seen.size

    @property
    def visits(self) -> np.ndarray:
        return np.bincount(self.seen.actions, minlength=len(self.space.actions))

    @property
    def regressed(self) -> list[str]:
        """Which of "dynamics", "categories" and "rewards" its models take from a regression."""
        return [name for name in self._unknowns if name != "rewards" or not self._flat_rewards()]

    @property
    @one_blas_thread
    def is_ready(self) -> bool:
        """Whether it can be drawn from. A prior that scales with the data needs a few rows."""
        seen = self.seen
        return all(self._unknowns[name].regression(seen) is not None for name in self.regressed)

    def add(self, steps: Trajectories) -> None:
        if not steps.size:
            return
        is_hidden = np.isnan(steps.next_states[:, : len(self.space.variables.names)])
        if np.isnan(steps.states).any() or (is_hidden != is_hidden[:, :1]).any():
            raise InputError(
                "A linear or Gaussian-process model needs every value of a state. Where some are "
                "missing, use MixedEffects()."
            )
        objective = self.task.objective
        if objective and horizon_of(objective) == 1:  # nothing follows, so wait for no dynamics
            steps = replace(steps, terminated=np.zeros(steps.size, bool))
        self._history.add(steps)
        self._extremes = self._with_extremes(steps.states, steps.next_states)

    def copy(self) -> Self:
        copied = copy.copy(self)
        copied._history = History(self.seen)
        copied._unknowns = {name: copy.copy(unknown) for name, unknown in self._unknowns.items()}
        return copied

    def adopt_regressions(self, other: "RegressionPosterior") -> None:
        """Take over those of a posterior with the same steps, where the priors are the same."""
        for name, unknown in other._unknowns.items():
            if unknown.prior == self._unknowns[name].prior:
                self._unknowns[name] = copy.copy(unknown)

    def _sample(self, count: int, rng: np.random.Generator, start: Any, alone: bool) -> Any:
        starts = self.starts(start)
        return [self.model(starts, rng) for _ in range(count)]

    def mean(self, start: Any = None) -> "DrawnModel":
        return self.model(self.starts(start), None)

    def to_arrays(self) -> Arrays:
        return self.seen.to_arrays()

    def restore(self, arrays: Arrays) -> None:
        states, actions, *others = Trajectories.from_arrays(self.space, arrays)
        if len(actions):
            self.update(states, self.space.labels[actions], *others)

    def starts(self, given: Any = None) -> np.ndarray:
        """Those given, or else the states seen that no transition led to."""
        if given is not None:
            return np.atleast_2d(self.space.checked_states("start", given))
        states = self.seen.states
        if not len(states):
            raise InputError("No state has been seen yet. Give some transitions, or start=.")
        whole_row = np.dtype((np.void, states[0].nbytes))
        is_new = ~np.isin(states.view(whole_row), self.seen.next_states.view(whole_row)).ravel()
        return states[is_new] if is_new.any() else states[:1]

    @one_blas_thread
    def model(self, starts: np.ndarray, rng: np.random.Generator | None) -> "DrawnModel":
        """A draw, or with no `rng` the mean."""
        functions: dict[str, Any] = {}
        for name in self.regressed:
            regression = self._regression(name)
            fitted = regression.centre() if rng is None else regression.sample(rng)
            functions[name] = Function(self._unknowns[name].basis, fitted)
        return DrawnModel(
            self.task,
            functions["dynamics"],
            self.prior.on_increments,
            functions.get("rewards") or self._flat_rewards(),
            self._drawn_endings(rng),
            self._inputs(starts, rng),
            starts,
            self._limits(starts),
            functions.get("categories"),
            angles_in(self.seen, self._extremes),
        )

    def parameter_rows(self, level: float = 0.95) -> list[dict[str, Any]]:
        rows, tail = [], (1 - credible_level(level)) / 2
        outputs = [self.space.variables.names[column] for column in self.space.outputs]
        for name, unknown in self._unknowns.items():
            names = getattr(unknown.basis.features, "names", None)
            if names is None or name == "categories":
                continue
            regression, terms = self._regression(name), ["intercept", *names, "noise sd"]
            numbers = np.array([np.vstack(regression.quantiles(p)) for p in (0.5, tail, 1 - tail)])
            identified = [*regression.identified().tolist(), True]
            rows += [
                {"target": target, "term": term}
                | dict(zip(("estimate", "low", "high"), numbers[:, at, of].tolist(), strict=True))
                | {"identified": identified[at]}
                for of, target in enumerate(outputs if name == "dynamics" else [name])
                for at, term in enumerate(terms)
            ]
        return rows

    def residuals(self, name: str) -> np.ndarray:
        """Of the "dynamics" or the "rewards", as `[transition, target]`; NaN where unseen."""
        fitted, unknown, seen = self._regression(name).centre(), self._unknowns[name], self.seen
        parts = (seen.rows(slice(at, at + CHUNK)) for at in range(0, seen.size, CHUNK))
        predict = Function(unknown.basis, fitted)
        return np.vstack([unknown.targets(p) - predict(p.states, p.actions) for p in parts])

    def _flat_rewards(self) -> FlatRewards | None:
        """A regression would blur them, and take an ending's reward for noise."""
        return FlatRewards.of(self.seen) if self._may_be_flat else None

    def _drawn_endings(self, rng: np.random.Generator | None) -> Endings | None:
        if self.task.terminal is not None or not self.seen.terminated.any():
            return None
        if self._endings is None or self._endings.size != self.transitions:
            self._endings = EndingPosterior(self.seen)
        return self._endings.draw(rng)

    def _regression(self, name: str) -> Regression:
        regression = self._unknowns[name].regression(self.seen)
        if regression is None:
            raise InputError(
                f"{self.transitions} transitions are too few to learn the {name} and their noise. "
                "Give more, or use fewer features."
            )
        return regression

    def _inputs(self, starts: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        """A Bayesian bootstrap of those seen."""
        known = self.seen.next_states
        if len(self.space.inputs) and (is_hidden := np.isnan(known[:, 0])).any():
            known = known[~is_hidden]
        rows = sorted_inputs(self.space, known if len(known) else starts)
        if rng is None or not rows.size:
            return rows
        totals, count = rng.exponential(size=len(rows)).cumsum(), max(len(rows), _FEWEST_INPUTS)
        # Systematic resampling: a row is taken once for each of `count` even marks that it spans.
        marks = np.floor(totals * (count / totals[-1]) + 0.5).astype(int)
        return rows.repeat(np.diff(marks, prepend=0), axis=0)

    def _with_extremes(self, *states: np.ndarray) -> np.ndarray:
        """`[least or most, variable]`, over these states and all those seen."""
        count = self._extremes.shape[1]
        values = np.vstack([rows[:, :count] for rows in (self._extremes, *states)]).T.copy()
        return np.array([np.fmin.reduce(values, axis=1), np.fmax.reduce(values, axis=1)])

    def _limits(self, starts: np.ndarray) -> np.ndarray:
        low, high = self._with_extremes(starts)
        room = _MARGIN * np.where(high > low, high - low, np.abs(high) + 1)
        return np.clip([low - room, high + room], *self.space.bounds)
