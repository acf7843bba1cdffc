"""An independent Dirichlet prior on each row of the transitions.

A draw costs only the transitions seen. Independent gamma draws, normalised, are Dirichlet, and
gamma shapes add. So Dir(counts + m/S) is a Gamma(count) for each successor seen and one Gamma(m)
shared among all states, which stick-breaking deals out to states chosen uniformly. Once less than
`tolerance` of the row is left, the last state chosen takes it all, so every mean stays exact.

Under the default prior, a `ROUGH` draw always chooses eight states, which halves its time. That
overstates the variance of a row never seen by 1 part in 2,200, and of any other row by less.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from posterity._core.arrays import numeric
from posterity._core.errors import InputError, finite_number, whole_number
from posterity._core.jit import kernel
from posterity._core.types import Matrix
from posterity.mdp.tabular import DenseRows, Rows, SparseRows, Tabular, empty_rows, rows_of
from posterity.mdp.task import Task
from posterity.mdp.trajectories import Transition
from posterity.mdp.validation import check_pairs, sparse_copy
from posterity.posteriors.counts import Arrays, Counts, read_row
from posterity.posteriors.gamma import gamma_weights
from posterity.posteriors.inline_random import Draws, InlineGenerator, reseed
from posterity.posteriors.rewards import RewardPosterior
from posterity.posteriors.tabular import ACTING_TOLERANCE, MAX_DENSE_CELLS, TabularPrior

ROUGH = 1e-2  # a tolerance that is met on average
_ROUGH_STICKS, _ROUGH_UP_TO = 8, 2**16  # more states would leave a break too few random bits
_DENSE_UP_TO, _SPREAD_DENSE_UP_TO = 16, 48  # states; a spread prior fills more of each row
_STICKS_PER_GAMMA = 6  # what a gamma draw of small shape costs


@dataclass(frozen=True, eq=False)
class Dirichlet(TabularPrior["DirichletPosterior"]):
    """Each row has concentrations `concentration` on its possible next states, plus `counts`.

    Args:
        concentration: a number; by default 1 over the number of possible next states. With 0,
            only what `counts` holds is possible.
        counts: prior counts `[s, a, s']`, or a sparse (S·A, S) matrix.
        possible: a mask laid out the same way. Its False entries are exactly 0 in every draw.

    Example:
        >>> import posterity as po
        >>> prior = po.Dirichlet(possible=po.riverswim().transitions > 0)
        >>> posterior = po.Posterior(6, 2, prior=prior, rewards=po.Beta(), reward_range=(0, 1))
        >>> posterior.sample(rng=0).transitions[0, 0].tolist()
        [1.0, 0.0, 0.0, 0.0, 0.0, 0.0]
    """

    concentration: float | None = None
    counts: Matrix | None = None
    possible: Matrix | None = None

    def __post_init__(self) -> None:
        if self.concentration is not None:
            if np.ndim(self.concentration):
                raise InputError(
                    "concentration must be a single number. For an array, use counts= instead."
                )
            if finite_number("concentration", self.concentration) < 0:
                raise InputError(f"concentration must be at least 0, not {self.concentration}.")
        for name in ("counts", "possible"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, _matrix(name, getattr(self, name)))

    def running(
        self, task: Task, rewards: RewardPosterior, counts: Counts, tolerance: float, stored: Arrays
    ) -> "DirichletPosterior":
        states, actions = task.space.shape
        listed, each = self._listed(task), self._spread_concentration(task)
        reach = states + task.ends_unannounced
        is_rough = tolerance >= ROUGH and each == 1 / reach and reach <= _ROUGH_UP_TO
        tolerance = min(tolerance, ACTING_TOLERANCE)
        expected_sticks = each * reach * -math.log(tolerance) if tolerance else math.inf
        if each and expected_sticks > _STICKS_PER_GAMMA * reach:
            whole_number(
                "With this concentration every transition is drawn, and their number",
                states * actions * reach,
                most=MAX_DENSE_CELLS,
            )
            everywhere = np.zeros((states * actions, states + 1))
            everywhere[:, :reach] = each
            listed, each = (
                sparse.csr_array(everywhere if listed is None else everywhere + listed),
                0,
            )
        # Their number is Poisson, so this cap is as good as never met.
        most_sticks = int(expected_sticks + 8 * math.sqrt(expected_sticks) + 8) if each else 0
        prior = empty_rows(states * actions, 0) if listed is None else rows_of(listed)
        allowed = task.space.with_end.allowed.copy()
        running = (RoughPosterior if is_rough else DirichletPosterior)(
            counts,
            prior,
            Spread(
                1.0 if each == 1 / reach else float(each * reach),
                reach,
                float(tolerance),
                _ROUGH_STICKS if is_rough else most_sticks,
                is_rough,
            ),
            rewards,
            Tabular(None, np.zeros(allowed.shape), allowed),
            np.empty(2 * states + 3, np.int64),
            np.empty(2 * states + 3),
            InlineGenerator(np.zeros(1, np.uint64)),
        )
        return self.service(running, task)

    def service(self, running: "DirichletPosterior", task: Task) -> "DirichletPosterior":
        """Make room for more outcomes, in the counts and in the draw."""
        counts = running.counts.with_room()
        rows, states = running.model.rewards.size, len(running.model.rewards)
        capacity = len(counts.entries) + len(running.prior.successors)
        capacity += rows * running.spread.most_sticks
        is_small = states <= (_SPREAD_DENSE_UP_TO if running.spread.mass else _DENSE_UP_TO)
        is_dense = is_small or 2 * len(running.prior.successors) > rows * states
        drawn = DenseRows(np.zeros((rows, states))) if is_dense else empty_rows(rows, capacity)
        return running._replace(counts=counts, model=running.model._replace(rows=drawn))

    def mean_model(self, running: "DirichletPosterior", task: Task) -> tuple[np.ndarray, None]:
        states, actions = task.space.shape
        whole_number("States² × actions", states**2 * actions, most=MAX_DENSE_CELLS)
        listed = self._listed(task)
        totals = np.zeros((states * actions, states + 1)) if listed is None else listed.toarray()
        totals[:, : running.spread.reach] += self._spread_concentration(task)
        pairs, outcomes, counts = running.counts.listed().T
        totals[pairs, outcomes] += counts
        return totals / np.maximum(totals.sum(axis=1, keepdims=True), 1e-300), None

    def support(self, task: Task) -> Any:
        listed = self._listed(task)
        return None if self._spread_concentration(task) else listed

    def _spread_concentration(self, task: Task) -> float:
        """The concentration that every next state of every row shares."""
        if self.possible is not None:
            return 0.0
        if self.concentration is None:
            return 1 / (len(task.space.states) + task.ends_unannounced)
        return self.concentration

    def _listed(self, task: Task) -> Any:
        """The other concentrations, as an (S·A, S + 1) matrix, or None if there are none."""
        if self.counts is None and self.possible is None and self.concentration != 0:
            return None
        states, actions = task.space.shape
        listed = sparse.csr_array((states * actions, states))
        given: dict[str, Any] = {"counts": self.counts, "possible": self.possible}
        for name, matrix in given.items():
            if matrix is not None and matrix.shape != listed.shape:
                raise InputError(f"The prior's {name} must have shape {(states, actions, states)}.")
        if self.counts is not None:
            listed = listed + self.counts
        if self.possible is not None:
            possible = (given["possible"] > 0).astype(float)
            contradicts = (listed - listed * possible).sum(axis=1).reshape(states, actions) > 0
            message = "The prior has counts on an impossible transition of {}."
            check_pairs(~contradicts, task.space, message)
            shares = 1 / np.maximum(possible.sum(axis=1), 1)[:, None]
            listed = listed + possible * (
                shares if self.concentration is None else self.concentration
            )
        if not self._spread_concentration(task):
            fine = (listed.sum(axis=1).reshape(states, actions) > 0) | ~task.space.allowed
            check_pairs(fine, task.space, "The prior leaves {} no possible next state.")
        listed = sparse.csr_array(listed)
        listed.eliminate_zeros()
        listed.resize((states * actions, states + 1))
        return listed


def _matrix(name: str, values: Any) -> Any:
    if not sparse.issparse(values):
        values = numeric(name, values)
        if values.ndim < 3 or not values.size:
            raise InputError(f"The prior's {name} must be indexed [state, action, next state].")
        values = values.reshape(-1, values.shape[-1])
    matrix = sparse_copy(name, values)
    if not (np.isfinite(matrix.data) & (matrix.data >= 0)).all():
        raise InputError(f"The prior's {name} must be finite and at least 0.")
    return matrix


class Spread(NamedTuple):
    """The part of the prior that is even over the first `reach` states."""

    mass: float
    reach: int
    tolerance: float
    most_sticks: int
    is_rough: bool


class DirichletPosterior(NamedTuple):
    counts: Counts
    prior: SparseRows  # concentrations
    spread: Spread
    rewards: RewardPosterior
    model: Tabular
    outcomes: np.ndarray  # these two are room for one row
    weights: np.ndarray
    generator: InlineGenerator  # for rough draws

    def update(self, transition: Transition) -> bool:
        return self.counts.update(transition)

    def sample(self, rng: np.random.Generator) -> Tabular:
        _draw_rows(self, rng)
        self.rewards.draw_means(self.counts.pairs, self.model, rng)
        return self.model


class RoughPosterior(DirichletPosterior):
    def sample(self, rng: np.random.Generator) -> Tabular:
        reseed(self.generator, rng)
        _draw_rows(self, self.generator)
        self.rewards.draw_means(self.counts.pairs, self.model, rng)
        return self.model


@kernel(inline=True)
def _draw_rows(posterior: DirichletPosterior, rng: Draws) -> None:
    counts, prior, spread, _, model, outcomes, weights, _ = posterior
    states, actions = model.rewards.shape
    for state in range(states):
        for action in range(actions):
            row = state * actions + action
            model.rows.begin(row)
            if not model.allowed[state, action]:
                continue
            listed = 0
            for position in range(prior.offsets[row], prior.offsets[row + 1]):
                outcomes[listed], weights[listed] = prior.entry(row, position)
                listed += 1
            listed = read_row(counts.entries, row, outcomes, weights, listed)
            weights[listed] = spread.mass
            scale = 1 / gamma_weights(weights, listed + (spread.mass > 0), rng)
            for index in range(listed):
                model.rows.add(row, outcomes[index], weights[index] * scale)
            if spread.is_rough:
                _break_eight_sticks(model.rows, row, weights[listed] * scale, spread.reach, rng)
            elif spread.mass > 0:
                _break_sticks(model.rows, row, weights[listed] * scale, spread, rng)


@kernel(inline=True)
def _break_sticks(rows: Rows, row: int, left: float, spread: Spread, rng: Draws) -> None:
    for sticks in range(1, spread.most_sticks + 1):
        # One uniform serves twice: its whole part picks the state, and its fraction the break.
        uniform = rng.random() * spread.reach
        successor, fraction = int(uniform), uniform - np.floor(uniform)
        if spread.mass != 1:
            fraction = math.exp(math.log(fraction) / spread.mass)
        kept = left * fraction
        if kept <= spread.tolerance or sticks == spread.most_sticks:
            rows.add(row, successor, left)
            return
        rows.add(row, successor, left - kept)
        left = kept


@kernel(inline=True)
def _break_eight_sticks(rows: Rows, row: int, left: float, reach: int, rng: Draws) -> None:
    """With no branch to mispredict, and 26 random bits for each stick."""
    whole, shift = np.uint64(2**26 - 1), np.uint64(26)
    for pair in range(_ROUGH_STICKS // 2):
        bits = np.uint64(int(rng.random() * 2.0**52))
        for half, own in enumerate((bits >> shift, bits & whole)):
            scaled = own * np.uint64(reach) + np.uint64(reach // 2)
            is_last = 2 * pair + half == _ROUGH_STICKS - 1
            kept = 0.0 if is_last else left * (int(scaled & whole) * 2.0**-26)
            rows.add(row, int(scaled >> shift), left - kept)
            left = kept
