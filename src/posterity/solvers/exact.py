"""`solve` and `evaluate`: exact answers for a known model, or an error."""

from collections.abc import Sequence
from typing import overload

import numpy as np

from posterity._core.arrays import thawed
from posterity._core.errors import ConvergenceError, InputError
from posterity._core.jit import kernel
from posterity._core.loops import copy_rows
from posterity._core.types import PolicyLike
from posterity._core.work import Job
from posterity.mdp.finite import MDP, checked_model
from posterity.mdp.game import Game
from posterity.mdp.objectives import Horizon, Objective, horizon_of
from posterity.mdp.policies import policy_probabilities
from posterity.mdp.tabular import DenseRows, Tabular
from posterity.solvers.games.equilibria import evaluate_game, solve_game
from posterity.solvers.games.profile import Equilibrium, Profile
from posterity.solvers.planners import Planner, evaluator_for, planner_for, solve_afresh
from posterity.solvers.solution import Evaluation, Solution

_LONG_SOLVE = 10_000  # state-action pairs


@overload
def solve(mdp: MDP, objective: Objective | None = None) -> Solution: ...
@overload
def solve(
    mdp: Game, objective: Objective | None = None, *, near: Profile | None = None
) -> Equilibrium: ...
def solve(
    mdp: MDP | Game, objective: Objective | None = None, *, near: Profile | None = None
) -> Solution | Equilibrium:
    """Find an optimal policy and its values or, for a game, a Nash equilibrium.

    The answer is exact up to rounding. There is no method to choose.

    Args:
        mdp: a model, a batch of models, or a game.
        objective: by default, the model's own.
        near: for a game, an equilibrium of a similar game, from which to search.

    Returns:
        A `Solution`, or for a game an `Equilibrium`.

    Raises:
        ConvergenceError: if rounding, or the size of the model, leaves the answer uncertified.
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
    if isinstance(mdp, Game):
        return solve_game(mdp, objective, near, progress=None)
    if near is not None:
        raise InputError("near chooses among a game's equilibria. An MDP has no use for it.")
    objective = checked_model(mdp).objective_or_own(objective)
    policy, values = _run(planner_for(objective, *mdp.space.shape), mdp)
    _refuse(mdp, values == np.inf, "a policy can earn reward for ever without ending")
    _refuse(mdp, (values == -np.inf) & (mdp.start > 0), "every policy may lose reward for ever")
    policy = np.maximum(policy, 0, dtype=np.intp)
    staged = isinstance(objective, Horizon)
    return Solution(mdp, objective, values, policy if staged else policy[..., 0, :])


@overload
def evaluate(mdp: MDP, policy: PolicyLike, objective: Objective | None = None) -> Evaluation: ...
@overload
def evaluate(
    mdp: Game, policy: PolicyLike | Sequence[PolicyLike], objective: Objective | None = None
) -> Profile: ...
def evaluate(
    mdp: MDP | Game, policy: PolicyLike | Sequence[PolicyLike], objective: Objective | None = None
) -> Evaluation | Profile:
    """Find the values of one policy, exactly up to rounding.

    Args:
        mdp: a model, a batch of models, or a game.
        policy: action indices `[s]`, probabilities `[s, a]`, either of those for each step of a
            horizon, or a dict from each state to an action or to `{action: probability}`. For a
            game, one for each player, in a list or a dict.
        objective: by default, the model's own.

    Returns:
        An `Evaluation`, or for a game a `Profile`. Until a terminal state, a policy that gains or
        loses for ever is worth ±∞.

    Example:
        >>> import posterity as po
        >>> always_left = dict.fromkeys(range(6), "left")
        >>> round(float(po.evaluate(po.riverswim(), always_left, po.Horizon(20)).value), 3)
        0.1
    """
    if isinstance(mdp, Game):
        return evaluate_game(mdp, policy, objective)
    objective = checked_model(mdp).objective_or_own(objective)
    probabilities = policy_probabilities(policy, mdp.space, horizon_of(objective))
    first = mdp if mdp.batch_size is None else mdp[0]
    _, values = _run(evaluator_for(objective, first.tabular(), probabilities), mdp)
    return Evaluation(mdp, objective, values)


def _run(planner: Planner, mdp: MDP) -> tuple[np.ndarray, np.ndarray]:
    models = mdp.batch_size or 1
    policies = np.empty((models, *planner.policy.shape), np.int32)
    values = np.empty((models, *planner.values.shape))

    def run(_: int) -> None:
        if mdp.is_sparse:
            solved = int(_solve_one(planner, mdp.tabular(), policies[0], values[0]))
        else:
            matrices = thawed(mdp.matrix).reshape(models, mdp.allowed.size, -1)
            rewards = thawed(mdp.mean_rewards).reshape(models, *mdp.space.shape)
            solved = _solve_each(planner, matrices, rewards, mdp.allowed, policies, values)
        if solved < models:
            which = "this model" if mdp.batch_size is None else f"model {solved}"
            raise ConvergenceError(
                f"Could not certify an answer for {which}: some of its states take too long to "
                "reach one another. Use a horizon, or a discount further from 1."
            )

    if models * mdp.allowed.size < _LONG_SOLVE:
        run(0)
    else:
        Job().run(run, 1, 1)  # on a thread, to hear Ctrl-C
    if mdp.batch_size is None:
        policies, values = policies[0], values[0]
    _refuse(mdp, np.isnan(values), "gains and losses go on for ever and their total never settles")
    return policies, values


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
