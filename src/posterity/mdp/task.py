"""What an agent or a posterior is told before the first step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic

import numpy as np
from typing_extensions import TypeVar

from posterity._core.arrays import numeric
from posterity._core.errors import InputError, finite_number
from posterity.mdp.columns import ColumnSpace, Variables, is_context, is_continuous
from posterity.mdp.objectives import Objective, UntilTerminal
from posterity.mdp.spaces import FiniteSpace, GameSpace, StateSpace

Space = TypeVar("Space", bound=StateSpace, default=FiniteSpace, covariant=True)


@dataclass(frozen=True, eq=False)
class Task(Generic[Space]):
    """Whatever is None is unknown.

    Attributes:
        objective: None for a posterior that no agent acts on.
        given_range: the lowest and highest mean reward; in a game, perhaps a pair for each player.
        rewards: the true mean rewards, as the model holds them: an array or a function.
        start: the distribution of the first state, with finite states.
        game_kind: in a game, whether it is cooperative, zero-sum or general-sum.
        terminal: with continuous states, whether each of some next states ends its episode.
        features: with continuous states, those in which the dynamics are linear.
        subjects: how many are stepped together.
    """

    space: Space
    objective: Objective | None = None
    given_range: Any = None
    rewards: Any = None
    start: np.ndarray | None = None
    game_kind: str | None = None
    terminal: Callable[[np.ndarray], Any] | None = None
    features: Any = None
    subjects: int = 1

    @property
    def reward_range(self) -> tuple[float, float]:
        if self.given_range is None:
            raise InputError(
                "Give reward_range (--reward-range), the lowest and highest mean reward of a "
                "step. It sets the prior's scale, and with the wrong one an agent stops exploring."
            )
        return self.given_range

    @property
    def ends_unannounced(self: "Task[FiniteSpace]") -> bool:
        """Episodes are sure to end, but no terminal state is named."""
        return isinstance(self.objective, UntilTerminal) and not self.space.terminal.any()


def state_space(
    states: Any,
    actions: Any,
    terminal: Any = (),
    allowed: Any = None,
    players: Any = None,
    **columns: Any,
) -> Any:
    """The space that a user's arguments describe. `columns` are options of a `ColumnSpace`."""
    if is_context(states):
        categories = {name: kind for name, kind in states.items() if not isinstance(kind, str)}
        states, columns = (
            Variables(list(states)),
            {"categories": categories, "allows_missing": True},
        )
    if is_continuous(states):
        if allowed is not None or players is not None:
            raise InputError(
                "With continuous states there is one player, and every action is allowed. Leave "
                "allowed and players out."
            )
        return ColumnSpace.of(states, actions, **columns)
    if players is not None or isinstance(actions, dict):
        return GameSpace.of(states, actions, terminal, allowed, players)
    return FiniteSpace.of(states, actions, terminal, allowed)


def checked_range(reward_range: Any) -> tuple[float, float] | None:
    if reward_range is None:
        return None
    if numeric("reward_range", reward_range).shape != (2,):
        raise InputError(f"reward_range must be (lowest, highest), not {reward_range!r}.")
    low, high = (finite_number("Each end of reward_range", end) for end in reward_range)
    if low >= high:
        raise InputError(f"reward_range must run from low to high, not from {low:g} to {high:g}.")
    return low, high


def checked_ranges(reward_range: Any, space: StateSpace) -> Any:
    """One range or, in a game, one for each player."""
    if not isinstance(space, GameSpace):
        return checked_range(reward_range)
    if reward_range is None:
        return None
    count, is_shared = len(space.players), numeric("reward_range", reward_range).ndim < 2
    ranges = [reward_range] * count if is_shared else list(reward_range)
    if len(ranges) != count:
        raise InputError(f"Give one reward_range, or one for each of the {count} players.")
    return list(map(checked_range, ranges))
