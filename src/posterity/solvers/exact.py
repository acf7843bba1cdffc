"""`solve` and `evaluate`: exact answers for a known model, or an error."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, overload

import numpy as np
from scipy import sparse

from posterity._core.arrays import frozen, thawed
from posterity._core.errors import ConvergenceError, InputError, positive_number
from posterity._core.jit import kernel
from posterity._core.loops import copy_rows
from posterity._core.types import PolicyLike
from posterity._core.work import Job, job_count, tracked_job
from posterity.mdp.continuous import Simulator
from posterity.mdp.finite import MDP, checked_model
from posterity.mdp.game import Game
from posterity.mdp.objectives import Discounted, Horizon, Objective, horizon_of
from posterity.mdp.paths import SimulatedValue, simulated_value
from posterity.mdp.policies import policy_probabilities
from posterity.mdp.tabular import DenseRows, Tabular, rows_of
from posterity.solvers.games.equilibria import evaluate_game, solve_game
from posterity.solvers.games.profile import Equilibrium, Profile
from posterity.solvers.planners import Planner, evaluator_for, planner_for, solve_afresh
from posterity.solvers.solution import Evaluation, Solution

if TYPE_CHECKING:
    from posterity.solvers.large.discounted import Answer

_LARGE = 1000  # states, from which a sparse model goes to `solvers.large`
_LARGE_STAGE = 20_000  # state-action pairs, likewise for a horizon
_MOSTLY_ZERO = 0.05  # a large dense model with at most this share of entries is made sparse
_ENTRIES_IN_A_TASK = 2**20  # of a batch, or from which one model's solve shows a bar
_QUICK = 10_000  # state-action pairs, below which Ctrl-C can wait
_NEVER_SETTLES = "gains and losses go on for ever and their total never settles"


@overload
def solve(
    mdp: MDP,
    objective: Objective | None = None,
    *,
    tolerance: float | None = None,
    jobs: int | None = None,
    progress: bool | None = None,
) -> Solution: ...
@overload
def solve(
    mdp: Game,
    objective: Objective | None = None,
    *,
    near: Profile | None = None,
    progress: bool | None = None,
) -> Equilibrium: ...
def solve(
    mdp: MDP | Game,
    objective: Objective | None = None,
    *,
    tolerance: float | None = None,
    near: Profile | None = None,
    jobs: int | None = None,
    progress: bool | None = None,
) -> Solution | Equilibrium:
    """Find an optimal policy and its values or, for a game, a Nash equilibrium.

    The answer is exact up to rounding. There is no method to choose.

    Args:
        mdp: a model, a batch of models, or a game.
        objective: by default, the model's own.
        tolerance: lets the solve of a large model stop early, once its values, and those of its
            policy, are certain to be this near the optimal ones. For average reward it bounds the
            gain. The solution's `error_bound` is what was certified.
        near: for a game, an equilibrium of a similar game, from which to search.
        jobs: the threads for a long solve. By default, one for each core. No result depends on it.
        progress: whether a long solve shows a bar. By default, at a terminal or in a notebook.

    Returns:
        A `Solution`, or for a game an `Equilibrium`.

    Raises:
        ConvergenceError: if rounding leaves the answer uncertified.
        InputError: if the best total until a terminal state is not finite from the start.

    Example:
        >>> import posterity as po
        >>> transitions = [[[0.8, 0.2], [1.0, 0.0]], [[0.0, 1.0], [0.9, 0.1]]]
        >>> machine = po.MDP(transitions, [[10, 7], [0, -5]], actions=["run", "repair"])
        >>> solution = po.solve(machine, po.Discounted(0.9))
        >>> solution.to_dict()["policy"], round(float(solution.value), 2)
        ({0: 'run', 1: 'repair'}, 75.23)

    References:
        Puterman (1994), Markov Decision Processes, chapters 4, 6, 7 and 9.
    """
    tolerance = 0.0 if tolerance is None else positive_number("tolerance", tolerance)
    if isinstance(mdp, Game):
        return solve_game(mdp, objective, near, progress)
    if near is not None:
        raise InputError("near is only for games, where it chooses among equilibria. Leave it out.")
    objective = checked_model(mdp).objective_or_own(objective)
    if (matrix := _large_sparse_matrix(mdp, objective)) is not None:
        model = Tabular(rows_of(matrix), thawed(mdp.mean_rewards), mdp.allowed)
        policy, values, error_bound = _run_large(model, objective, tolerance, jobs, progress)
    else:
        new_planner, error_bound = partial(planner_for, objective, *mdp.space.shape), 0.0
        policy, values = _run(new_planner, mdp, jobs, progress)
    _refuse(mdp, np.isnan(values), _NEVER_SETTLES)
    _refuse(mdp, values == np.inf, "a policy can earn reward for ever without ending")
    _refuse(mdp, (values == -np.inf) & (mdp.start > 0), "every policy may lose reward for ever")
    policy = np.maximum(policy, 0, dtype=np.intp)
    staged = isinstance(objective, Horizon)
    return Solution(mdp, objective, values, policy if staged else policy[..., 0, :], error_bound)


@overload
def evaluate(mdp: MDP, policy: PolicyLike, objective: Objective | None = None) -> Evaluation: ...
@overload
def evaluate(
    mdp: Game, policy: PolicyLike | Sequence[PolicyLike], objective: Objective | None = None
) -> Profile: ...
@overload
def evaluate(
    mdp: Simulator, policy: PolicyLike, objective: Objective | None = None
) -> SimulatedValue: ...
def evaluate(
    mdp: MDP | Game | Simulator,
    policy: PolicyLike | Sequence[PolicyLike],
    objective: Objective | None = None,
) -> Evaluation | Profile | SimulatedValue:
    """Find the values of one policy: exactly up to rounding or, with continuous states, by paths.

    Args:
        mdp: a model, a batch of models, a game, or a continuous model.
        policy: action indices `[s]`, probabilities `[s, a]`, either of those for each step of a
            horizon, or a dict from each state to an action or to `{action: probability}`. For a
            game, one for each player, in a list or a dict. With continuous states, a plan, a
            function of a row for each subject, or one action.
        objective: by default, the model's own.

    Returns:
        An `Evaluation`, for a game a `Profile`, or with continuous states a `SimulatedValue`. Until
        a terminal state, a policy that gains or loses for ever is worth ±∞.

    Example:
        >>> import posterity as po
        >>> always_left = dict.fromkeys(range(6), "left")
        >>> round(float(po.evaluate(po.riverswim(), always_left, po.Horizon(20)).value), 3)
        0.1

    References:
        Puterman (1994), Markov Decision Processes, sections 4.2, 6.1 and 8.2.
    """
    if isinstance(mdp, Game):
        return evaluate_game(mdp, policy, objective)
    if not isinstance(mdp, MDP) and isinstance(mdp, Simulator):
        return simulated_value(mdp, policy, objective)
    objective = checked_model(mdp).objective_or_own(objective)
    probabilities = policy_probabilities(policy, mdp.space, horizon_of(objective))
    matrix = None if isinstance(objective, Horizon) else _large_sparse_matrix(mdp, objective)
    if matrix is not None:
        values = _run_large(
            _chain(matrix, mdp.mean_rewards, mdp.terminal, probabilities[0]), objective
        ).values
    else:
        first = (mdp if mdp.batch_size is None else mdp[0]).tabular()
        _, values = _run(partial(evaluator_for, objective, first, probabilities), mdp)
    _refuse(mdp, np.isnan(values), _NEVER_SETTLES)
    return Evaluation(mdp, objective, values)


def _run(
    new_planner: Callable[[], Planner],
    mdp: MDP,
    jobs: int | None = None,
    progress: bool | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Solve a model, or each of a batch, in compiled code. Return the policies and the values."""
    idle, models, jobs = [new_planner()], mdp.batch_size or 1, job_count(jobs)
    policies = np.empty((models, *idle[0].policy.shape), np.int32)
    values = np.empty((models, *idle[0].values.shape))
    size = max(_ENTRIES_IN_A_TASK // (mdp.allowed.size * len(mdp.states)), 1)

    def run(task: int) -> None:
        try:
            planner = idle.pop()
        except IndexError:
            planner = new_planner()
        part = slice(task * size, min((task + 1) * size, models))
        if mdp.is_sparse:
            solved = int(_solve_one(planner, mdp.tabular(), policies[0], values[0]))
        else:
            matrices = thawed(mdp.matrix).reshape(models, mdp.allowed.size, -1)[part]
            rewards = thawed(mdp.mean_rewards).reshape(models, *mdp.space.shape)[part]
            solved = _solve_each(
                planner, matrices, rewards, mdp.allowed, policies[part], values[part]
            )
        if (failed := part.start + solved) < part.stop:
            raise _uncertified("this model" if mdp.batch_size is None else f"model {failed}")
        idle.append(planner)
        job.report(solved / models)

    tasks = -(-models // size)
    with _job(progress, is_long=tasks > 20) as job:
        if tasks == 1 and models * mdp.allowed.size < _QUICK:
            run(0)
        else:
            job.run(run, tasks, jobs)
    return (policies[0], values[0]) if mdp.batch_size is None else (policies, values)


def _large_sparse_matrix(mdp: MDP, objective: Objective) -> sparse.csr_array | None:
    """The transitions, if they are those of one large model and are mostly 0."""
    if mdp.batch_size is not None or len(mdp.states) < _LARGE:
        return None
    if isinstance(objective, Horizon) and mdp.allowed.size < _LARGE_STAGE:
        return None
    if mdp.is_sparse:
        return mdp.matrix
    sample = mdp.matrix[np.flatnonzero(mdp.allowed)[:: mdp.allowed.sum() // 20 | 1]]
    is_sparse = np.count_nonzero(sample) <= _MOSTLY_ZERO * sample.size
    return sparse.csr_array(mdp.matrix) if is_sparse else None


def _chain(
    matrix: sparse.csr_array, rewards: np.ndarray, terminal: np.ndarray, policy: np.ndarray
) -> Tabular:
    """The model of one action that follows `policy[s, a]`."""
    pairs = np.flatnonzero(policy)
    at = pairs // policy.shape[1], pairs
    mixing = sparse.csr_array((policy.ravel()[pairs], at), (len(policy), policy.size))
    rewards = mixing @ rewards.reshape(-1, 1)
    return Tabular(rows_of(mixing @ matrix), rewards, frozen(~terminal[:, None]))


def _run_large(
    model: Tabular,
    objective: Objective,
    tolerance: float = 0.0,
    jobs: int | None = None,
    progress: bool | None = None,
    start: np.ndarray | None = None,
) -> "Answer":
    from posterity.solvers.large.discounted import Answer
    from posterity.solvers.large.strategy import solve_large
    from posterity.solvers.large.workers import Workers

    def eliminate(model: Tabular) -> Answer:
        planner = planner_for(objective, *model.rewards.shape)
        answer = Answer(planner.policy.copy(), planner.values.copy())
        if not _solve_one(planner, model, answer.policy, answer.values):
            raise ConvergenceError
        return answer

    def run(_: int) -> None:
        answers.append(solve_large(model, objective, tolerance, workers, eliminate, start))
        workers.report(1)

    answers: list[Answer] = []
    work = len(model.rows.successors) * max(horizon_of(objective) // 100, 1)
    with _job(progress, work > _ENTRIES_IN_A_TASK) as job, Workers(job, job_count(jobs)) as workers:
        try:
            job.run(run, 1, 1)  # on a thread, to hear Ctrl-C
        except ConvergenceError:
            raise _uncertified("this model") from None
    return answers[0]


def planner_near(
    objective: Objective, model: Tabular, near: Planner | None, follows: np.ndarray | None = None
) -> Planner:
    """For Python to solve a sparse model of any size, from the solution of one `near` it.

    Given probabilities `follows[stage, s, a]`, it evaluates that policy.
    """
    if follows is None:
        planner = planner_for(objective, *model.rewards.shape)
    else:
        planner = evaluator_for(objective, model, follows)
    if near is not None:
        planner.policy[0], planner.values[0] = near.policy[0], near.values[0]
    if len(model.rewards) < _LARGE or isinstance(objective, Horizon):
        return planner
    is_warm = near is not None and isinstance(objective, Discounted)
    return _LargePlanner(planner.policy, planner.values, objective, follows, is_warm)


class _LargePlanner(NamedTuple):
    policy: np.ndarray
    values: np.ndarray
    objective: Objective
    follows: np.ndarray | None
    is_warm: bool  # whether `values` hold a guess

    def solve(self, model: Tabular) -> bool:
        rows, rewards, allowed = model
        if self.follows is not None:
            entries = rows.probabilities, rows.successors, rows.offsets
            matrix = sparse.csr_array(entries, (rewards.size, len(rewards)))
            model = _chain(matrix, rewards, allowed.sum(axis=1) == 0, self.follows[0])
        else:
            model = Tabular(rows, rewards, frozen(allowed.copy()))  # as `solve` compiled for
        start = self.values[0].copy() if self.is_warm else None
        try:
            answer = _run_large(model, self.objective, jobs=1, progress=False, start=start)
        except ConvergenceError:
            return False
        self.policy[:], self.values[:] = answer.policy, answer.values
        return True


def _job(progress: bool | None, is_long: bool) -> AbstractContextManager[Job]:
    if progress or (progress is None and is_long):
        return tracked_job("Solving", 1, progress)
    return nullcontext(Job())


def _uncertified(which: str) -> ConvergenceError:
    return ConvergenceError(
        f"Could not certify an answer for {which}: some of its states take so long to reach one "
        "another that rounding hides the answer. Use a horizon, or a discount further from 1."
    )


def _refuse(mdp: MDP, faulty: np.ndarray, fault: str) -> None:
    if faulty.any():
        at = np.argwhere(faulty)[0]
        model = "" if mdp.batch_size is None else f" of model {at[0]}"
        raise InputError(
            f"From state {mdp.states[at[-1]]!r}{model}, {fault}. Mark the terminal states, or use "
            "a discount, a horizon or average reward."
        )


@kernel(inline=True)
def _solve_one(planner: Planner, model: Tabular, policy: np.ndarray, values: np.ndarray) -> bool:
    solved = solve_afresh(planner, model, policy)
    copy_rows(values, planner.values)
    return solved


@kernel
def _solve_each(
    planner: Planner,
    matrices: np.ndarray,
    rewards: np.ndarray,
    allowed: np.ndarray,
    policies: np.ndarray,
    values: np.ndarray,
) -> int:
    """Return the number solved before the first failure."""
    for index in range(len(matrices)):
        model = Tabular(DenseRows(matrices[index]), rewards[index], allowed)
        if not _solve_one(planner, model, policies[index], values[index]):
            return index
    return len(matrices)
