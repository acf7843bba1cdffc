"""Who plays each part in a game, and the one learner that steps them all.

A player keeps to a fixed strategy, or learns in one of two ways. An agent that draws models learns
the whole game, as in `players`. Any other is an independent learner (Tan 1993): it sees only the
state, its own action and its own reward, as if the other players were part of an MDP.
"""

import array
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self, TypeAlias

import numpy as np

from posterity._core.errors import InputError, one_of
from posterity._core.randomness import stream
from posterity._core.types import PolicyLike
from posterity.agents.players import GameLearner, SolveGameDraw, drawn_action
from posterity.agents.registry import as_spec, spec_for
from posterity.agents.sampling import PosteriorSampling
from posterity.agents.spec import AgentSpec
from posterity.io.policies import read_policies
from posterity.mdp.game import game_objective
from posterity.mdp.objectives import horizon_of
from posterity.mdp.policies import player_policy
from posterity.mdp.spaces import GameSpace, by_player
from posterity.mdp.task import Task
from posterity.mdp.trajectories import Transition
from posterity.posteriors.games import RunningGamePosterior
from posterity.posteriors.posterior import Posterior
from posterity.posteriors.tabular import ACTING_TOLERANCE

AgentLike: TypeAlias = str | AgentSpec | Callable[..., Any]
LineupLike: TypeAlias = (
    AgentLike | Sequence[AgentLike | PolicyLike] | Mapping[Any, AgentLike | PolicyLike]
)

FIXED = "fixed strategy"
_INDEPENDENT = 4  # the key of these learners' random streams, after those of `agents.problem`


@dataclass(frozen=True, eq=False)
class Lineup:
    """The agents of a game, checked.

    Attributes:
        agents: for each player, a specification. Players with the very same one learn together.
        fixed: by player's index, probabilities `[stage, s, a]` that take the place of an agent.
        names: what each player's agent is called.
        shared, exploit: as for `play`.
    """

    agents: list[AgentSpec | None]
    fixed: dict[int, np.ndarray]
    names: list[str]
    shared: bool
    exploit: bool

    @classmethod
    def of(
        cls,
        agent: LineupLike,
        task: Task[GameSpace],
        *,
        draws: str = "shared",
        opponents: Mapping[Any, PolicyLike] | str | os.PathLike[str] | None = None,
        exploit: bool = True,
    ) -> Self:
        """From the arguments of `play`."""
        space, horizon = task.space, horizon_of(game_objective(task.objective))
        shared = one_of("way to draw", draws, {"shared": True, "separate": False})
        if isinstance(opponents, str | os.PathLike):
            opponents = read_policies(opponents, space, horizon)
        if not (opponents is None or isinstance(opponents, Mapping)):
            raise InputError("opponents must be a dict from players to policies, or a file.")
        if not _is_agent(agent):
            entries = by_player("an agent or a policy", agent, space.players)
        else:
            entries = [agent] * len(space.players)

        agents: list[AgentSpec | None] = []
        fixed, specs = {}, dict[Any, AgentSpec]()
        for player, entry in enumerate(entries):
            if _is_agent(entry):
                key = entry if isinstance(entry, str) else id(entry)
                agents.append(specs.setdefault(key, spec_for(as_spec(entry), space)))
            else:
                agents.append(None)
                fixed[player] = player_policy(entry, space, player, horizon)
        for label, policy in (opponents or {}).items():
            player = space.players.locate(label)
            stages = horizon if getattr(policy, "ndim", 0) == 3 else 0  # or else it is stationary
            fixed[player] = player_policy(policy, space, player, stages)
        names = [FIXED if player in fixed else _name(entry) for player, entry in enumerate(entries)]
        return cls(agents, fixed, names, shared, exploit)


def _name(agent: Any) -> str:
    spec = as_spec(agent)
    simple = [f"{k}={v}" for k, v in spec.options.items() if isinstance(v, str | int | float)]
    return agent if isinstance(agent, str) else f"{spec.name}:{','.join(simple)}".rstrip(":")


def _is_agent(given: object) -> bool:
    """Or a running agent, which `as_spec` refuses with the reason."""
    return isinstance(given, str | AgentSpec) or callable(given) or hasattr(given, "act")


class _Member(Protocol):
    """It plays for one player or for several."""

    def act(self, player: int, stage: int, state: int, rng: np.random.Generator) -> int: ...

    def observe(self, stage: int, transition: Transition) -> None: ...

    def policy(self, player: int, rng: np.random.Generator) -> np.ndarray:
        """`[stage, s, a]`."""


class LineupLearner:
    """It chooses joint actions. Its draws of the game are over `drawn`, which may add a state."""

    def __init__(
        self, lineup: Lineup, task: Task[GameSpace], drawn: GameSpace, key: Sequence[int]
    ) -> None:
        self._task, self._stage = task, 0
        self._teams: dict[AgentSpec, _Sampling] = {
            spec: _Sampling(spec, lineup, task, drawn)
            for spec in dict.fromkeys(lineup.agents)
            if isinstance(spec, PosteriorSampling) and not spec.independent
        }
        self._members: list[_Member] = []
        for player, spec in enumerate(lineup.agents):
            if spec is None or player in lineup.fixed:
                self._members.append(_Fixed(lineup.fixed[player]))
            elif spec in self._teams:
                self._members.append(self._teams[spec])
            else:
                rng = stream(*key, _INDEPENDENT, player)
                self._members.append(_Independent(spec, task, player, rng))
        self._observers = list(dict.fromkeys([*self._teams.values(), *self._members]))

    def act(self, state: int, rng: np.random.Generator) -> int:
        joint = 0
        for player, count in enumerate(self._task.space.action_counts):
            joint = joint * count + self._members[player].act(player, self._stage, state, rng)
        return joint

    def observe(self, transition: Transition) -> bool:
        for member in self._observers:
            member.observe(self._stage, transition)
        self._stage = 0 if transition.terminated or transition.truncated else self._stage + 1
        return False

    def policies(self, rng: np.random.Generator) -> list[np.ndarray]:
        """`[k][stage, s, a]`, as `Play.policies` describes them."""
        states = len(self._task.space.states)
        return [own.policy(player, rng)[:, :states] for player, own in enumerate(self._members)]

    @property
    def running_posterior(self) -> RunningGamePosterior:
        """That of the first agent that learns the whole game, as it draws from it."""
        return next(iter(self._teams.values())).greedy.posterior

    def posterior(self) -> Posterior | None:
        """That of the first agent that learns the whole game, if any does."""
        return next((team.posterior() for team in self._teams.values()), None)


class _Fixed:
    def __init__(self, policy: np.ndarray) -> None:
        self._policy = policy

    def act(self, player: int, stage: int, state: int, rng: np.random.Generator) -> int:
        return drawn_action(self._policy[min(stage, len(self._policy) - 1), state], rng)

    def observe(self, stage: int, transition: Transition) -> None:
        pass

    def policy(self, player: int, rng: np.random.Generator) -> np.ndarray:
        return self._policy


class _Sampling:
    """All the players who have one agent that draws games. They share its posterior."""

    def __init__(
        self, spec: PosteriorSampling, lineup: Lineup, task: Task[GameSpace], drawn: GameSpace
    ) -> None:
        self._spec, self._task, self._prior = spec, task, spec.posterior(task)
        rule = SolveGameDraw(
            drawn,
            game_objective(task.objective),
            list(lineup.fixed) if lineup.exploit else [],
            shared=lineup.shared,
        )
        running = self._prior.running(ACTING_TOLERANCE, drawn)
        self.greedy = GameLearner(running, rule, *spec.timing(task))
        self._players: Any = spec.exploring(self.greedy, task)

    def act(self, player: int, stage: int, state: int, rng: np.random.Generator) -> int:
        return self._players.members[player].act(state, rng)

    def observe(self, stage: int, transition: Transition) -> None:
        self._prior.check_step(transition)
        if self._players.observe(transition):
            self._players = self._spec.service(self._players, self._task)

    def policy(self, player: int, rng: np.random.Generator) -> np.ndarray:
        return self.greedy.policy(player, rng)

    def posterior(self) -> Posterior:
        return self._prior.caught_up(self.greedy.posterior)


class _Independent:
    """An agent for MDPs. Its policy is read from what it does, so any agent has one."""

    def __init__(
        self, spec: AgentSpec, task: Task[GameSpace], player: int, rng: np.random.Generator
    ) -> None:
        space, bounds = task.space.own[player], task.given_range and task.given_range[player]
        self._spec, self._task = spec, Task(space, task.objective, bounds)
        self._player, self._choices, self._rng = player, task.space.choices[player].tolist(), rng
        try:
            self._learner, self._prior = spec.learner(self._task, rng), spec.posterior(self._task)
        except InputError as error:
            raise InputError(f"Player {task.space.players[player]!r}: {error}") from None
        self._shape = horizon_of(game_objective(task.objective)) or 1, *space.shape
        self._played = array.array("q")  # flat indices of [stage, s, a]

    def act(self, player: int, stage: int, state: int, rng: np.random.Generator) -> int:
        return self._learner.act(state, self._rng)

    def observe(self, stage: int, transition: Transition) -> None:
        state, action = transition.state, self._choices[transition.action]
        own = transition._replace(action=action, reward=float(transition.reward[self._player]))
        if self._prior is not None and not self._prior.explains_anything:
            self._prior.check_step(own)
        if self._learner.observe(own):
            self._learner = self._spec.service(self._learner, self._task)
        stages, states, actions = self._shape
        self._played.append((min(stage, stages - 1) * states + state) * actions + action)

    def policy(self, player: int, rng: np.random.Generator) -> np.ndarray:
        """Its frequencies in the later half of the run or, where it has none, the next best."""
        played, size = np.array(self._played), int(np.prod(self._shape))
        ever = np.bincount(played, minlength=size).reshape(self._shape)
        lately = np.bincount(played[len(played) // 2 :], minlength=size).reshape(self._shape)
        counts = self._task.space.allowed
        for better in (ever.sum(axis=0), ever, lately):
            counts = np.where(better.any(axis=-1, keepdims=True), better, counts)
        return counts / np.maximum(counts.sum(axis=2, keepdims=True), 1)
