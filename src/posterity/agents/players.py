"""Li and Laber's Algorithm 1 for each player of a game: draw a game, and play its equilibrium.

Everyone sees the joint action and the rewards, so the players hold the same posterior. They differ
in their draws from it, unless they share one, and in when they explore.
"""

import bisect
import copy
import itertools
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from posterity._core.errors import ConvergenceError
from posterity._core.randomness import stream
from posterity.agents.exploration import NO_EXPLORATION, Exploration
from posterity.agents.learner import IS_STALE, STAGE, ModelLearner
from posterity.mdp.game import GENERAL_SUM, Game, game_objective
from posterity.mdp.objectives import Objective
from posterity.mdp.spaces import GameSpace, StateSpace
from posterity.mdp.trajectories import Transition
from posterity.posteriors.games import RunningGamePosterior
from posterity.solvers.games.equilibria import solve_game
from posterity.solvers.games.profile import Equilibrium, facing

_REDRAWS = 3


def drawn_action(probabilities: np.ndarray, rng: np.random.Generator) -> int:
    """In plain Python, which for a few actions is quicker than NumPy."""
    totals = list(itertools.accumulate(probabilities.tolist()))
    return bisect.bisect_right(totals, rng.random() * totals[-1], hi=len(totals) - 1)


class Players(NamedTuple):
    """It chooses joint actions, by asking each member in turn."""

    learner: "GameLearner"
    members: list[Any]

    def act(self, state: int, rng: np.random.Generator) -> int:
        joint = 0
        for member, count in zip(self.members, self.learner.rule.space.action_counts, strict=True):
            joint = joint * count + member.act(state, rng)
        return joint

    def observe(self, transition: Transition) -> bool:
        self.learner.observe(transition)
        needs_service = [member.observe(transition) for member in self.members]
        return any(needs_service)

    def probabilities(self, state: int, draws: int | None) -> np.ndarray:
        """Of each joint action. Players act independently once their plans are made."""
        learner, rng = self.learner, stream(self.learner.steps)
        is_planned = not learner.progress[IS_STALE] and learner.rule.is_complete
        found = []
        for _ in range(1 if is_planned else draws or 200):
            # Drawing changes nothing that a later draw depends on, so the posterior is shared.
            trial = copy.deepcopy(
                self, {id(each): each for each in (learner.posterior, learner.rule.space)}
            )
            for player in range(len(self.members)):
                trial.learner.policy(player, rng)
            own = [member.probabilities(state, None) for member in trial.members]
            found.append(reduce(np.multiply.outer, own).ravel())
        return np.mean(found, axis=0)


class _Player(NamedTuple):
    shared: "GameLearner"
    player: int

    def act(self, state: int, rng: np.random.Generator) -> int:
        self.shared.policy(self.player, rng)
        return drawn_action(self.probabilities(state, None), rng)

    def observe(self, transition: Transition) -> bool:
        return False

    def probabilities(self, state: int, draws: int | None) -> np.ndarray:
        policy = self.shared.rule.policies[self.player]
        return policy[min(self.shared.progress[STAGE], len(policy) - 1), state]


class GameLearner(ModelLearner):
    """What the players share: a posterior, a schedule, and the rule that makes their plans."""

    def exploring(self, exploration: Exploration | None, space: StateSpace) -> Players:
        """Each player explores independently of the others."""
        exploration = exploration or NO_EXPLORATION
        members = [
            exploration.wrap(_Player(self, player), own, self.steps, compiled=False)
            for player, own in enumerate(self.rule.space.own)
        ]
        return Players(self, members)

    def policy(self, player: int, rng: np.random.Generator) -> np.ndarray:
        """`[stage, s, a]`: what the player does now, when not exploring."""
        if self.progress[IS_STALE]:
            self.rule.policies = {}
            self.schedule.restart()
            self.progress[IS_STALE] = 0
        if player not in self.rule.policies:
            self.rule.plan(self.posterior, player, self.steps, rng)
        return self.rule.policies[player]

    def observe(self, transition: Transition) -> bool:
        self.rule.count_opponents(transition)
        return super().observe(transition)


class SolveGameDraw:
    """It learns the policies of any `opponents` too, and solves the game that they leave."""

    def __init__(
        self,
        space: GameSpace,
        objective: Objective,
        opponents: Sequence[int] = (),
        *,
        shared: bool = True,
    ) -> None:
        self.space, self.policies = space, dict[int, np.ndarray]()
        self._objective, self._shared = game_objective(objective), shared
        self._learners = [k for k in range(len(space.own)) if k not in opponents]
        # Dirichlet counts of the opponents' actions, from a prior that is worth one step.
        allowed = {k: space.own[k].allowed for k in opponents}
        self._opponents = {k: mask / mask.shape[1] for k, mask in allowed.items()}
        self._reference: Equilibrium | None = None
        self._reference_expires = 0

    @property
    def is_complete(self) -> bool:
        """Whether every player has a plan."""
        return len(self.policies) == len(self.space.own)

    def count_opponents(self, transition: Transition) -> None:
        for player, counts in self._opponents.items():
            counts[transition.state, self.space.choices[player, transition.action]] += 1

    def plan(
        self, posterior: RunningGamePosterior, player: int, steps: int, rng: np.random.Generator
    ) -> None:
        drawn = self._solve_draw(posterior, steps, rng).staged
        found = dict(zip(self._learners, drawn, strict=True))
        self.policies |= found if self._shared else {player: found[player]}

    def _solve_draw(
        self,
        posterior: RunningGamePosterior,
        steps: int,
        rng: np.random.Generator,
        redraws: int = _REDRAWS,
    ) -> Equilibrium:
        opponents = {k: rng.gamma(counts) for k, counts in self._opponents.items()}
        draw = self._faced(posterior.sample(rng), opponents)
        try:
            if draw.kind != GENERAL_SUM:  # then the reference only saves time
                self._reference = solve_game(draw, self._objective, self._reference)
                return self._reference
            # All follow one equilibrium of the posterior mean, so that they select alike.
            if steps >= self._reference_expires:
                mean = self._faced(posterior.mean(), self._opponents)
                self._reference = solve_game(mean, self._objective)
                self._reference_expires = 2 * steps + 1
            return solve_game(draw, self._objective, self._reference)
        except ConvergenceError:
            if not redraws:
                raise
            return self._solve_draw(posterior, steps, rng, redraws - 1)

    def _faced(self, game: Game, opponents: dict[int, np.ndarray]) -> Game:
        if not opponents:
            return game
        policies = [np.empty(0)] * len(self.space.own)
        for player, weights in opponents.items():
            weights = weights + 1e-300 * self.space.own[player].allowed  # a gamma can round to 0
            policies[player] = (weights / np.maximum(weights.sum(1, keepdims=True), 1e-300))[None]
        return facing(game, policies, self._learners)
