"""`play`: learners in a game, step by step."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from posterity._core.errors import InputError, one_of, whole_number
from posterity._core.randomness import stream
from posterity._core.types import Label, PolicyLike
from posterity._core.work import Job, tracked_job
from posterity.agents.lineup import Lineup, LineupLearner, LineupLike
from posterity.agents.loop import Pace, Run
from posterity.agents.sampling import PosteriorSampling
from posterity.environments.adapters import ParallelEnvironment
from posterity.environments.games import BUILT_IN_GAMES, built_in_game
from posterity.environments.stepping import Environment, GameEnvironment
from posterity.io.files import PathLike
from posterity.io.results import write_results
from posterity.mdp.finite import MDP
from posterity.mdp.game import Game, game_objective
from posterity.mdp.objectives import Objective, horizon_of
from posterity.mdp.spaces import GameSpace
from posterity.mdp.task import Task, checked_ranges
from posterity.mdp.trajectories import Trajectories, Transition
from posterity.posteriors.posterior import Posterior
from posterity.report.notebook import Shown
from posterity.report.origin import Origin
from posterity.solvers.games.profile import Profile, labelled, policies_frame

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure
    from pettingzoo import ParallelEnv

MAX_STEPS = 10_000_000
_CHECKPOINTS = 20
_NO_MODEL = "The game's model is unknown, so there is no exploitability to measure."


@dataclass(frozen=True, eq=False)
class Play(Shown):
    """One run of a game.

    Attributes:
        task: what the players were told.
        agents: the name of each player's agent.
        policies: those in use at its end. An agent that draws games has its plan, exploration
            aside. For an independent learner, it is how often each action was taken in each state,
            in the later half of the run.
        trajectories: its steps.
        checkpoints: the steps after which exploitability was measured.
        exploitability: `[checkpoint, k]`, the most that each player could gain alone, from any
            state, with the policies then in use. Only for a `Game`.
        exploitability_from_start: the same, from the game's start.
        origin: the command that made it, for its report.
    """

    task: Task[GameSpace] = field(repr=False)
    agents: list[str]
    policies: list[np.ndarray] = field(repr=False)
    trajectories: Trajectories[GameSpace] = field(repr=False)
    checkpoints: np.ndarray = field(repr=False)
    exploitability: np.ndarray | None = field(repr=False)
    exploitability_from_start: np.ndarray | None = field(repr=False)
    _believed: Posterior | None = field(repr=False)
    origin: Origin | None = field(default=None, repr=False)

    @cached_property
    def posterior(self) -> Posterior:
        """That of the first agent that draws games or, with none, from the default prior."""
        if self._believed is not None:
            return self._believed
        posterior = PosteriorSampling().posterior(self.task)
        posterior.add(self.trajectories)
        return posterior

    @property
    def total_rewards(self) -> np.ndarray:
        """`[checkpoint, k]`: what each player has earned so far."""
        return self.rewards.cumsum(axis=0)[self.checkpoints - 1]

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

    def _shown(self) -> list[Any]:
        import pandas as pd

        columns = {"agent": self.agents, "reward": self.rewards.sum(axis=0)}
        if self.exploitability is not None:
            columns["exploitability"] = self.exploitability[-1]
        return [pd.DataFrame(columns, pd.Index(list(self.task.space.players), name="player"))]

    def to_dict(self) -> dict[str, Any]:
        """By player, as `posterity play --json` prints it. Rewards are means over the steps."""
        space, rewards = self.task.space, self.rewards
        found = {
            "reward": rewards.mean(axis=0),
            "later_reward": rewards[len(rewards) // 2 :].mean(axis=0),
        }
        document: dict[str, Any] = {
            "game": f"a game of {space}",
            "objective": str(self.task.objective),
            "steps": len(rewards),
            "agents": dict(zip(space.players, self.agents, strict=True)),
            "withheld": {},
        }
        for name in ("exploitability", "exploitability_from_start"):
            if (curve := getattr(self, name)) is None:
                document[name], document["withheld"][name] = None, _NO_MODEL
            else:
                found[name] = curve[-1]
        for name, values in found.items():
            document[name] = dict(zip(space.players, values.tolist(), strict=True))
        return document | {"policy": labelled(space, self._staged)}

    def plot(self) -> "Figure":
        """Each player's mean reward so far, and their exploitability."""
        from posterity.report.games import play_figure

        curves = {"Mean reward so far": self.total_rewards / self.checkpoints[:, None]}
        if self.exploitability_from_start is not None:
            curves["Exploitability at the start"] = self.exploitability_from_start
        names = [
            f"{k}: {name}" for k, name in zip(self.task.space.players, self.agents, strict=True)
        ]
        return play_figure(self.checkpoints, curves, names)

    def save(
        self, folder: PathLike, settings: dict[str, Any] | None = None, *, force: bool = False
    ) -> None:
        """Write the log and the policies as CSV, the plot, `result.json` and `report.html`.

        A folder that holds other results is refused, unless they came from the same `settings` or
        `force` is true.
        """
        from posterity.report.games import game_page

        document, figure = self.to_dict(), self.plot()
        horizon = horizon_of(game_objective(self.task.objective))
        policies = policies_frame(self.task.space, self._staged, horizon)
        tables = {"log": self.to_frame(), "policies": policies}
        pages = {"report": game_page(document, figure, self.origin)}
        write_results(folder, settings, document, tables, {"play": figure}, pages, force=force)

    @property
    def _staged(self) -> list[np.ndarray]:
        return [policy.reshape(-1, *policy.shape[-2:]) for policy in self.policies]


def play(
    env: "Game | str | ParallelEnv[Any, Any, Any]",
    agent: LineupLike = "epsilon-ts",
    objective: Objective | None = None,
    *,
    steps: int = 1000,
    draws: str = "shared",
    opponents: Mapping[Any, PolicyLike] | PathLike | None = None,
    exploit: bool = True,
    kind: str | None = None,
    reward_range: ArrayLike | None = None,
    observer: Label = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Play:
    """Let the players learn a game, each with the same agent or with their own.

    Args:
        env: a `Game`, a built-in's name, or a PettingZoo parallel environment with discrete spaces.
        agent: a name, a `recipe` or a class of your own. Or one for each player, as a list or a
            dict, in which a policy is a fixed strategy. An agent that draws models learns the whole
            game, unless it has the option `independent`. Any other sees only the state, and its own
            actions and rewards.
        draws: "shared" for one draw among players with the same agent, or "separate" for one each.
        opponents: policies by player, which take the place of their agents; or a table of them,
            with the columns state, player, action and probability.
        exploit: whether agents that draw games learn the fixed strategies and respond to them.
            Otherwise they keep to the equilibrium of the whole game.
        kind, reward_range: as for `Posterior`. A `Game` brings its own.
        observer: in PettingZoo, a player who sees the whole state. By default the state is the
            tuple of all the players' observations.
        objective: a discount or a horizon; by default, the game's own.
        steps, seed, progress: as for `compare`.

    Returns:
        A `Play`, with the steps taken, the rewards, the last policies and their exploitability.

    Example:
        >>> import posterity as po
        >>> game = po.random_game(states=2, actions=2, kind="zero-sum")
        >>> run = po.play(game, ["ds-psrl", "ucrl2"], steps=50)
        >>> run.rewards.shape
        (50, 2)

    References:
        Li and Laber (2019), section 4 and Algorithm 1.
    """
    steps, seed = whole_number("steps", steps, most=MAX_STEPS), whole_number("seed", seed, least=0)
    problem = game_problem(env, objective, reward_range, kind, observer)
    lineup = Lineup.of(agent, problem.task, draws=draws, opponents=opponents, exploit=exploit)
    checkpoints = np.unique(np.geomspace(1, steps, _CHECKPOINTS).round().astype(int))
    with tracked_job("Playing", steps, progress) as job:
        return problem.play(lineup, checkpoints, [seed], job)


@dataclass(frozen=True, eq=False)
class GameProblem:
    """What every run of one game shares. `game` is None where the model is unknown."""

    task: Task[GameSpace]
    new_environment: Callable[[], Environment]
    game: Game | None

    def play(
        self,
        lineup: Lineup,
        checkpoints: np.ndarray,
        key: Sequence[int],
        job: Job,
        watch: Callable[[LineupLearner], None] = lambda _: None,
    ) -> Play:
        """One run, to the last checkpoint. `key` is a seed, and then any number of the run.

        `watch` is shown the learner at each checkpoint.
        """
        task, game, goal = self.task, self.game, game_objective(self.task.objective)
        # An environment may end anywhere, so its draws have a state for that.
        learner = LineupLearner(lineup, task, task.space if game else task.space.with_end, key)
        recording, rng = _Recording(task.space, int(checkpoints[-1])), stream(*key, 0)
        environment = self.new_environment()
        run = Run(learner, lambda same: same, environment, recording, rng, stream(*key, 1))
        anywhere, from_start, pace = [], [], Pace()
        for checkpoint in checkpoints.tolist():
            run.advance_to(checkpoint, job, pace)
            if game and not job.stopped:
                watch(learner)
                temptations = Profile(game, goal, learner.policies(rng)).temptations
                anywhere.append(temptations.max(axis=1))
                from_start.append(temptations @ game.start)
        return Play(
            task,
            lineup.names,
            [policy if len(policy) > 1 else policy[0] for policy in learner.policies(rng)],
            recording.trajectories(),
            checkpoints,
            np.array(anywhere) if game else None,
            np.array(from_start) if game else None,
            learner.posterior(),
        )


def game_problem(
    env: Any,
    objective: Objective | None,
    reward_range: ArrayLike | None = None,
    kind: str | None = None,
    observer: Label = None,
) -> GameProblem:
    """From the arguments of `play`. Runs of a PettingZoo environment all step the one given."""
    if isinstance(env, str):
        one_of("built-in game", env.partition(":")[0].strip().lower(), BUILT_IN_GAMES)
        env = built_in_game(env)
    if isinstance(env, Game):
        goal = env.objective_or_own(objective)
        task = env.task(goal, reward_range, kind)
        return GameProblem(task, partial(GameEnvironment, env, goal), env)
    if isinstance(env, MDP):
        raise InputError("An MDP has one player. Use compare, or step an agent yourself.")
    goal = game_objective(objective)
    environment = ParallelEnvironment(env, horizon_of(goal), observer)
    ranges = checked_ranges(reward_range, environment.space)
    task = Task(environment.space, goal, ranges, game_kind=kind)
    return GameProblem(task, lambda: environment, None)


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
        states, actions, after, ends, cuts = self._path[: self._taken].T
        episodes = np.append(0, (ends | cuts).cumsum()[:-1])
        columns = states, actions, self._rewards[: self._taken], after, ends > 0, cuts > 0
        return Trajectories(self._space, *columns, episodes=episodes)
