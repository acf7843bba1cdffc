"""A posterior's draws in blocks, each with its own stream.

Every pass over the blocks meets the same models, on any number of threads. So a policy's value and
the optimum pair up draw by draw, though no model is kept. A large parametric model is costly to
make, so there a block holds the draws of a few neighbouring atoms.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np

from posterity._core.jit import kernel
from posterity._core.loops import copy_into, fill, largest_size
from posterity._core.randomness import stream
from posterity._core.work import tracked_job
from posterity.inference.draws import Draws
from posterity.mdp.objectives import (
    AverageReward,
    Discounted,
    Horizon,
    Objective,
    discount_of,
    horizon_of,
)
from posterity.mdp.tabular import Tabular
from posterity.posteriors.parametric.large import LargeFamily
from posterity.posteriors.parametric.prior import Parametric
from posterity.posteriors.parametric.running import LargeAtomPosterior, draw_atom, draw_parameters
from posterity.posteriors.rewards import Beta, NormalGamma
from posterity.posteriors.tabular import (
    RunningPosterior,
    TabularPosterior,
    draw_models,
    empty_draws,
)
from posterity.solvers.exact import planner_near
from posterity.solvers.planners import Planner, evaluator_for, planner_for

_PAIRS_IN_A_BLOCK = 25_000  # over its draws: a few milliseconds
_LARGEST_BLOCK = 250
_ATOMS_IN_A_BLOCK = 8
_VALUE_ERROR = 1e-7  # relative, from the part of each row that a draw may misplace
_QUICK = 2_000_000  # pairs over all draws, below which there is no progress to show


@dataclass(frozen=True, eq=False)
class Blocks:
    posterior: TabularPosterior
    objective: Objective
    start: np.ndarray
    draws: int
    seed: int
    jobs: int
    progress: bool | None

    def optimum(self, by_state: bool, by_pair: bool) -> "SolvedDraws":
        return self._solve(None, by_state, by_pair, True, self.draws)

    def following(
        self, policy: np.ndarray, by_state: bool, by_pair: bool = False, first: int | None = None
    ) -> "SolvedDraws":
        """`policy` holds probabilities `[stage, s, a]`. It may meet only the `first` draws."""
        padded = np.pad(policy, ((0, 0), (0, 1), (0, 0)))
        return self._solve(padded, by_state, by_pair, by_pair, min(first or self.draws, self.draws))

    def parameters(self) -> dict[str, Draws]:
        """The user's parameters or, with no parametric prior, the models' own arrays."""
        prior = self.posterior.prior
        if isinstance(prior, Parametric):
            if self._large is not None:
                thetas = self._large.parameters[self._atoms]
            else:
                thetas = np.empty((self.draws, len(prior.parameters.names)))
                self._each(
                    lambda running, rng, block: draw_parameters(running, rng, thetas[block]),
                    self.draws,
                )
            return dict(zip(prior.parameters.names, map(Draws, thetas.T), strict=True))
        transitions, rewards = empty_draws(self.posterior.space, self.draws)
        self._each(
            lambda running, rng, block: draw_models(
                running, rng, transitions[block], rewards[block]
            ),
            self.draws,
        )
        return {"transitions": Draws(transitions), "rewards": Draws(rewards)}

    def _solve(
        self, policy: np.ndarray | None, by_state: bool, by_pair: bool, wins: bool, draws: int
    ) -> "SolvedDraws":
        states, actions = self.posterior.task.space.shape
        value = np.empty(draws)
        values = np.empty((draws * by_state, states))
        q = np.full((draws * by_pair, states, actions), np.nan)
        where, stages = self._value_rows(), (horizon_of(self.objective) or 1) * (policy is None)
        # Whole numbers, since a sum of floats would depend on the order in which blocks finish.
        tally, lock = np.zeros((states * wins, actions), np.int64), threading.Lock()
        votes = np.zeros((stages, states, actions), np.int32)

        def room(block: slice) -> SolvedDraws:
            tallies = np.zeros(tally.shape), np.zeros(votes.shape, np.int32)
            return SolvedDraws(value[block], values[block], q[block], *tallies)

        def count(found: SolvedDraws, times: int = 1) -> None:
            with lock:
                tally[:] += np.rint(np.ldexp(times * found.wins, 32)).astype(np.int64)
                votes[:] += times * found.votes

        def solve_block(running: RunningPosterior, rng: np.random.Generator, block: slice) -> None:
            if policy is None:
                planner = planner_for(self.objective, states + 1, actions)
            else:
                planner = evaluator_for(self.objective, running.model, policy)
            solve_draws(running, planner, where, rng, found := room(block), np.empty(actions))
            count(found)

        def solve_alike(model: Tabular, alike: np.ndarray, near: Planner | None) -> Planner:
            planner, found = planner_near(self.objective, model, near, policy), room(slice(None))
            solution = planner.solve(model), planner.policy, planner.values
            _record(model, *solution, where, found, alike[0], np.empty(actions))
            for kept in filter(len, (value, values, q)):
                kept[alike] = kept[alike[0]]
            count(found, len(alike))
            return planner

        if self._large is None:
            self._each(solve_block, draws)
        else:
            self._each_model(self._large, solve_alike, draws)
        return SolvedDraws(value, values, q, np.ldexp(tally, -32), votes)

    def _value_rows(self) -> "ValueRows":
        is_average = isinstance(self.objective, AverageReward)
        later = int(isinstance(self.objective, Horizon))
        return ValueRows(
            self.start.copy(), discount_of(self.objective), int(is_average), later, is_average
        )

    def _each(self, work: Callable[[Any, np.random.Generator, slice], None], draws: int) -> None:
        pairs = self.posterior.task.space.allowed.size
        size = min(max(_PAIRS_IN_A_BLOCK // pairs, 4), _LARGEST_BLOCK)
        # The first is made here, so that any refining of the posterior happens once.
        idle = [self.posterior.running(self._tolerance)]
        progress = False if self.progress is None and pairs * draws < _QUICK else self.progress

        with tracked_job("Drawing", draws, progress) as job:

            def run(index: int) -> None:
                try:
                    running = idle.pop()
                except IndexError:
                    running = self.posterior.running(self._tolerance)
                block = slice(index * size, min((index + 1) * size, draws))
                work(running, stream(self.seed, index), block)
                idle.append(running)
                job.report(block.stop - block.start)

            job.run(run, -(-draws // size), self.jobs)

    def _each_model(
        self,
        running: LargeAtomPosterior,
        solve: Callable[[Tabular, np.ndarray, Planner | None], Planner],
        draws: int,
    ) -> None:
        """Call `solve` on each distinct model, its draws, and the solution that it last gave."""
        _, ranks = np.unique(running.parameters[self._atoms[:draws]], axis=0, return_inverse=True)
        by_theta = np.split(ranks.argsort(kind="stable"), np.bincount(ranks).cumsum()[:-1])
        draws_rewards = isinstance(self.posterior.rewards, Beta | NormalGamma)

        with tracked_job("Drawing", draws, self.progress) as job:

            def run(index: int) -> None:
                near = None
                for own in by_theta[index * _ATOMS_IN_A_BLOCK :][:_ATOMS_IN_A_BLOCK]:
                    model = running.model_of(self._atoms[own[0]])
                    for alike in own[:, None] if draws_rewards else [own]:
                        if job.stopped:
                            return
                        rng = stream(self.seed, int(alike[0]))  # whichever other draws are made
                        running.rewards.draw_means(running.counts.pairs, model, rng)
                        near = solve(model, alike, near)
                        job.report(len(alike))

            job.run(run, -(-len(by_theta) // _ATOMS_IN_A_BLOCK), self.jobs)

    @cached_property
    def _large(self) -> LargeAtomPosterior | None:
        """The running posterior, if it is that of a large parametric model."""
        prior, task = self.posterior.prior, self.posterior.task
        if isinstance(prior, Parametric) and isinstance(prior.family(task), LargeFamily):
            return cast(LargeAtomPosterior, self.posterior.running(self._tolerance))
        return None

    @cached_property
    def _atoms(self) -> np.ndarray:
        """The atom of each draw of a large parametric model."""
        assert self._large is not None
        uniforms = stream(self.seed).random(self.draws)
        return np.array([draw_atom(self._large.weights, uniform) for uniform in uniforms])

    @property
    def _tolerance(self) -> float:
        """A misplaced share of each row moves a value by that share of the steps that count."""
        match self.objective:
            case Horizon(steps):
                return _VALUE_ERROR / steps
            case Discounted(discount):
                return _VALUE_ERROR * (1 - discount)
        return 1e-14


_TIE = 1e-10  # relative to the values


class ValueRows(NamedTuple):
    """Where an objective's numbers are in its planner's `values`."""

    start: np.ndarray
    discount: float
    scored: int  # the row that a policy is scored by: values, or gains
    later: int  # the row of values one step on
    is_average: bool


class SolvedDraws(NamedTuple):
    """A block of draws. NaN marks a draw that could not be certified."""

    value: np.ndarray  # [draw], from the start
    values: np.ndarray  # [draw, s]; like q, it has no draws if it is not wanted
    q: np.ndarray  # [draw, s, a]
    wins: np.ndarray  # [s, a]: the draws in which each action was best, ties shared
    votes: np.ndarray  # [stage, s, a]: the draws whose optimal policy takes it, if one is sought


@kernel(open_to_users=True)
def solve_draws(
    running: RunningPosterior,
    planner: Planner,
    where: ValueRows,
    rng: np.random.Generator,
    found: SolvedDraws,
    q: np.ndarray,
) -> None:
    """Draw a model, solve it, keep a few numbers, and draw the next into the same memory.

    `planner` may be one that follows a fixed policy. `q` is room for one state's Q-values.
    """
    fill(planner.policy[0], -1)  # within a block, each solve starts from the last policy
    for draw in range(len(found.value)):
        model = running.sample(rng)
        solved = planner.solve(model)
        _record(model, solved, planner.policy, planner.values, where, found, draw, q)


@kernel(inline=True)
def _record(
    model: Tabular,
    solved: bool,
    policy: np.ndarray,
    values: np.ndarray,
    where: ValueRows,
    found: SolvedDraws,
    draw: int,
    q: np.ndarray,
) -> None:
    scored, total = values[where.scored], 0.0
    for state in range(len(where.start)):
        if where.start[state] > 0:
            total += where.start[state] * scored[state]
    found.value[draw] = total if solved else np.nan
    if len(found.values):
        copy_into(found.values[draw], scored[: found.values.shape[1]])
    if solved and len(found.wins):
        _compare_actions(model, values, where, found, draw, q)
        for stage in range(len(found.votes)):
            for state in range(len(found.wins)):
                if policy[stage, state] >= 0:
                    found.votes[stage, state, policy[stage, state]] += 1


@kernel
def _compare_actions(
    model: Tabular,
    values: np.ndarray,
    where: ValueRows,
    found: SolvedDraws,
    draw: int,
    q: np.ndarray,
) -> None:
    states, actions = found.wins.shape
    later = values[where.later]
    size = largest_size(later)
    for state in range(states):
        best = -np.inf
        for action in range(actions):
            q[action] = -np.inf
            if model.allowed[state, action]:
                row = state * actions + action
                expected = (
                    model.rows.expect(row, later) if size < np.inf else _expect(model, row, later)
                )
                q[action] = model.rewards[state, action] + where.discount * expected
                if where.is_average:
                    gain = values[1, state]
                    keeps_gain = model.rows.expect(row, values[1]) >= gain - _TIE * abs(gain)
                    q[action] = q[action] - gain if keeps_gain else -np.inf
                best = max(best, q[action])
        least, ties = best - _TIE * (size if size < np.inf else 0.0), 0
        for action in range(actions):
            ties += model.allowed[state, action] and q[action] >= least
        for action in range(actions):
            if model.allowed[state, action] and q[action] >= least:
                found.wins[state, action] += 1 / ties
            if len(found.q):
                found.q[draw, state, action] = q[action] if ties else 0.0


@kernel
def _expect(model: Tabular, row: int, values: np.ndarray) -> float:
    """For values that may be infinite, where 0 × ∞ is 0."""
    total = 0.0
    start, stop = model.rows.extent(row)
    for position in range(start, stop):
        successor, probability = model.rows.entry(row, position)
        if probability > 0:
            total += probability * values[successor]
    return total
