"""`play`: learners in a game, step by step."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from posterity._core.errors import InputError, one_of, whole_number
from posterity._core.randomness import stream
from posterity._core.types import Label
from posterity._core.work import tracked_job
from posterity.agents.loop import Checked, Pace, Run
from posterity.agents.players import GameLearner, SolveGameDraw
from posterity.agents.registry import as_spec
from posterity.agents.sampling import PosteriorSampling
from posterity.agents.spec import AgentSpec
from posterity.environments.adapters import ParallelEnvironment
from posterity.environments.games import BUILT_IN_GAMES, built_in_game
from posterity.environments.stepping import GameEnvironment
from posterity.mdp.game import Game, game_objective
from posterity.mdp.objectives import Objective, horizon_of
from posterity.mdp.policies import player_policy
from posterity.mdp.spaces import GameSpace
from posterity.mdp.task import Task, checked_ranges
from posterity.mdp.trajectories import Trajectories, Transition
from posterity.posteriors.posterior import Posterior
from posterity.posteriors.tabular import ACTING_TOLERANCE
from posterity.solvers.games.profile import Profile

if TYPE_CHECKING:
    import pandas as pd
    from pettingzoo import ParallelEnv

MAX_STEPS = 10_000_000
_CHECKPOINTS = 20


@dataclass(frozen=True, eq=False)
class Play:
    """One run of a game.

    Attributes:
        posterior: what the players believe at its end.
        policies: those in use at its end, exploration aside.
        trajectories: its steps.
        checkpoints: the steps after which exploitability was measured.
        exploitability: `[checkpoint, k]`, the most that each player could gain alone. Only for a
            `Game`.
    """

    posterior: Posterior
    policies: list[np.ndarray] = field(repr=False)
    trajectories: Trajectories[GameSpace] = field(repr=False)
    checkpoints: np.ndarray = field(repr=False)
    exploitability: np.ndarray | None = field(repr=False)

    @property
    def actions(self) -> np.ndarray:
        """`[step, k]`, as indices."""
        return self.trajectories.space.choices.T[self.trajectories.actions]

    @property
    def rewards(self) -> np.ndarray:
        """`[step, k]`."""
        return self.trajectories.rewards

    def to_frame(self) -> "pd.DataFrame":
        """A log with a row for each step, as `fit_game` reads it."""
        import pandas as pd

        steps, space = self.trajectories, self.trajectories.space
        columns = {"episode": steps.episodes, "time": np.arange(steps.size)}
        columns["state"] = space.states.take(steps.states)
        for k, (player, own) in enumerate(zip(space.players, space.own, strict=True)):
            columns[f"action_{player}"] = own.actions.take(self.actions[:, k])
            columns[f"reward_{player}"] = self.rewards[:, k]
        after = {"next_state": space.states.take(steps.next_states), "terminated": steps.terminated}
        return pd.DataFrame(columns | after).infer_objects()


def play(
    env: "Game | str | ParallelEnv[Any, Any, Any]",
    agent: str | AgentSpec = "epsilon-ts",
    objective: Objective | None = None,
    *,
    steps: int = 1000,
    draws: str = "shared",
    opponents: Mapping[Any, Any] | None = None,
    exploit: bool = True,
    kind: str | None = None,
    reward_range: ArrayLike | None = None,
    observer: Label = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Play:
    """Let the players learn a game by posterior sampling.

    Args:
        env: a `Game`, a built-in's name, or a PettingZoo parallel environment with discrete spaces.
        agent: an agent that draws models, as a name or a `recipe`. Every learner follows its prior,
            schedule and exploration.
        draws: "shared" for one draw that all learners solve, or "separate" for one each.
        opponents: stationary policies by player. Those players do not learn.
        exploit: whether to learn the opponents' policies and respond to them. Otherwise the
            learners keep to the equilibrium of the whole game.
        kind, reward_range: as for `Posterior`. A `Game` brings its own.
        observer: in PettingZoo, a player who sees the whole state. By default the state is the
            tuple of all the players' observations.
        objective: a discount or a horizon; by default, the game's own.
        steps, seed, progress: as for `compare`.

    Returns:
        A `Play`, with the steps taken, the posterior and the last policies.

    Example:
        >>> import posterity as po
        >>> run = po.play(po.random_game(states=2, actions=2, kind="zero-sum"), "ds-psrl", steps=50)
        >>> run.rewards.shape
        (50, 2)

    References:
        Li and Laber (2019), section 4 and Algorithm 1.
    """
    spec = as_spec(agent)
    steps, seed = whole_number("steps", steps, most=MAX_STEPS), whole_number("seed", seed, least=0)
    if isinstance(env, str):
        one_of("built-in game", env.partition(":")[0].strip().lower(), BUILT_IN_GAMES)
        env = built_in_game(env)
    game = env if isinstance(env, Game) else None
    goal = game.objective_or_own(objective) if game else game_objective(objective)
    environment: Any
    if game:
        environment, task = GameEnvironment(game, goal), game.task(goal, reward_range, kind)
    else:
        environment = ParallelEnvironment(env, horizon_of(goal), observer)
        ranges = checked_ranges(reward_range, environment.space)
        task = Task(environment.space, goal, ranges, game_kind=kind)
    if not isinstance(spec, PosteriorSampling):
        raise InputError(f"Players learn by drawing games, which {spec.name} does not do.")

    # An environment may end anywhere, so its draws have a state for that.
    prior, space = spec.posterior(task), task.space if game else task.space.with_end
    shared = one_of("way to draw", draws, {"shared": True, "separate": False})
    fixed = _fixed_policies(opponents, task.space, space)
    rule = SolveGameDraw(space, goal, fixed, shared=shared, exploit=exploit)
    learner = GameLearner(prior.running(ACTING_TOLERANCE, space), rule, *spec.timing(task))
    recording, rng = _Recording(task.space, steps), stream(seed, 0)
    players, service = spec.exploring(learner, task), partial(spec.service, task=task)
    recorder = Checked(recording, prior.check_step)
    run = Run(players, service, environment, recorder, rng, stream(seed, 1))

    def policies() -> list[np.ndarray]:
        return [learner.policy(player, rng) for player in range(len(space.players))]

    checkpoints = np.unique(np.geomspace(1, steps, _CHECKPOINTS).round().astype(int))
    exploitability, pace = [], Pace()
    with tracked_job("Playing", steps, progress) as job:
        for checkpoint in checkpoints.tolist():
            run.advance_to(checkpoint, job, pace)
            if game:
                exploitability.append(Profile(game, goal, policies()).temptations.max(axis=1))
    last = [policy[:, : len(task.space.states)] for policy in policies()]
    return Play(
        prior.caught_up(learner.posterior),
        [policy if len(policy) > 1 else policy[0] for policy in last],
        recording.trajectories(),
        checkpoints,
        np.array(exploitability) if game else None,
    )


def _fixed_policies(opponents: Any, given: GameSpace, drawn: GameSpace) -> dict[int, np.ndarray]:
    if opponents is None:
        return {}
    if not isinstance(opponents, Mapping):
        raise InputError("opponents must be a dict from players to their policies.")
    padding = (0, 0), (0, len(drawn.states) - len(given.states)), (0, 0)
    indexed = {given.players.locate(player): policy for player, policy in opponents.items()}
    return {k: np.pad(player_policy(policy, given, k), padding) for k, policy in indexed.items()}


class _Recording:
    def __init__(self, space: GameSpace, steps: int) -> None:
        self._space, self._taken = space, 0
        self._rewards = np.empty((steps, len(space.players)))
        self._path = np.empty((steps, 5), np.intp)

    def record(self, stage: int, transition: Transition) -> None:
        state, action, self._rewards[self._taken], *after = transition
        self._path[self._taken] = state, action, *after
        self._taken += 1

    def trajectories(self) -> Trajectories[GameSpace]:
        states, actions, after, ends, cuts = self._path.T
        episodes = np.append(0, (ends | cuts).cumsum()[:-1])
        columns = states, actions, self._rewards, after, ends > 0, cuts > 0
        return Trajectories(self._space, *columns, episodes=episodes)
