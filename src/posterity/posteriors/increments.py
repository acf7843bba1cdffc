"""An ordered state that moves by increments shared across states, and actions that reset it.

A move that ends in the first or last state may have been cut short. So the increment's Dirichlet
is held as hazards, outwards from 0: each is the probability of going further, given that the move
got so far. They are independent Betas, and stay so when a move is only known to have got so far.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from posterity._core.errors import InputError, whole_number
from posterity._core.jit import kernel
from posterity.mdp.spaces import FiniteSpace
from posterity.mdp.tabular import Tabular, empty_rows
from posterity.mdp.task import Task
from posterity.mdp.trajectories import Transition
from posterity.posteriors.counts import Arrays, Counts
from posterity.posteriors.rewards import RewardPosterior
from posterity.posteriors.tabular import MAX_DENSE_CELLS, TabularPrior

_GO, _STOP = range(2)


@dataclass(frozen=True, eq=False)
class Increments(TabularPrior["IncrementsPosterior"]):
    """The next state is this one plus an increment, whose distribution is the same in all states.

    Each action has its own distribution. But if only one action does not reset, the others share
    its distribution, as a new engine wears like an old one. Moves stop at the first and last state.

    Args:
        resets: `{action: state}`, for actions that move to that state before the increment.
        steps: the lowest and highest increment, in places along the states. A fit takes them from
            its log.
    """

    resets: Mapping[Any, Any] | Sequence[tuple[Any, Any]] = ()
    steps: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        pairs = self.resets.items() if isinstance(self.resets, Mapping) else self.resets
        try:  # kept as pairs, since a saved dict's keys would all come back as text
            object.__setattr__(self, "resets", tuple((action, state) for action, state in pairs))
        except (TypeError, ValueError):
            raise InputError("Give resets as {action: the state that it resets to}.") from None
        if self.steps is not None:
            if np.shape(self.steps) != (2,):
                raise InputError(f"steps must be (lowest, highest), not {self.steps!r}.")
            low = whole_number("The lowest step", self.steps[0], -MAX_DENSE_CELLS, 0)
            object.__setattr__(self, "steps", (low, whole_number("The highest", self.steps[1], 0)))

    def origins(self, space: FiniteSpace) -> np.ndarray:
        """`[s, a]`: the state that the increment is added to."""
        origins = np.indices(space.shape)[0]
        for action, state in self.resets:
            origins[:, space.actions.find(action)] = space.states.find(state)
        return origins

    def running(
        self, task: Task, rewards: RewardPosterior, counts: Counts, tolerance: float, stored: Arrays
    ) -> "IncrementsPosterior":
        moves, allowed = self._moves(task), task.space.with_end.allowed.copy()
        size = moves.high - moves.low + 1
        # Of a Dirichlet with 1 / size on each increment: what lies beyond, and what does not.
        beyond = np.concatenate([np.arange(moves.high, 0, -1), np.arange(-moves.low, 0, -1)])
        prior = np.column_stack([beyond, np.ones(size - 1)])
        prior[: min(moves.high, 1), _STOP] -= moves.low
        shapes = np.tile(prior / size, (moves.groups.max() + 1, 1, 1))
        _count_all(moves, shapes, counts.listed())
        model = Tabular(
            empty_rows(allowed.size, allowed.size * size), np.zeros(allowed.shape), allowed
        )
        probabilities = np.empty((len(shapes), size))
        return IncrementsPosterior(counts.with_room(), rewards, model, moves, shapes, probabilities)

    def support(self, task: Task) -> Any:
        moves = self._moves(task)
        return _matrix(moves, np.ones((len(moves.groups), moves.high - moves.low + 1)))

    def mean_model(self, running: "IncrementsPosterior", task: Task) -> tuple[Any, None]:
        moves, probabilities = running.moves, np.empty_like(running.probabilities)
        for shapes, own in zip(running.shapes, probabilities, strict=True):
            own[1:] = shapes[:, _GO] / shapes.sum(axis=1)
            _from_hazards(moves, own[1:].copy(), own)
        return _matrix(moves, probabilities), None

    def _moves(self, task: Task) -> "Moves":
        space = task.space
        if self.steps is None:
            raise InputError(
                "Increments needs steps=(lowest, highest): the smallest and the largest change of "
                "state in one step."
            )
        if task.ends_unannounced:
            raise InputError(
                "Under Increments, an episode can end only in a terminal state. List those states "
                "in terminal=."
            )
        low, high = self.steps
        cells = space.allowed.size * (high - low + 1)
        whole_number("States × actions × increments", cells, most=MAX_DENSE_CELLS)
        actions = len(space.actions)
        groups = np.arange(actions) * (actions - len(self.resets) > 1)
        return Moves(self.origins(space), groups, low, high)


class Moves(NamedTuple):
    origins: np.ndarray  # [s, a]
    groups: np.ndarray  # [a]: whose distribution it has
    low: int
    high: int


class IncrementsPosterior(NamedTuple):
    counts: Counts
    rewards: RewardPosterior
    model: Tabular
    moves: Moves
    shapes: np.ndarray  # [group, hazard, go or stop]: `high` hazards upwards, then those downwards
    probabilities: np.ndarray  # [group, increment − low], of the last draw

    def update(self, transition: Transition) -> bool:
        _count(
            self.moves, self.shapes, transition.state, transition.action, transition.next_state, 1
        )
        return self.counts.update(transition)

    def sample(self, rng: np.random.Generator) -> Tabular:
        _draw(self.moves, self.shapes, self.probabilities, self.model, rng)
        self.rewards.draw_means(self.counts.pairs, self.model, rng)
        return self.model


def _matrix(moves: Moves, probabilities: np.ndarray) -> Any:
    states, pairs = len(moves.origins), moves.origins.size
    ends = moves.origins.reshape(-1, 1) + np.arange(moves.low, moves.high + 1)
    at = np.arange(pairs).repeat(ends.shape[1]), ends.clip(0, states - 1).ravel()
    entries = np.tile(probabilities[moves.groups], (states, 1)).ravel()
    return sparse.csr_array((entries, at), (pairs, states + 1))


@kernel
def _count(
    moves: Moves, shapes: np.ndarray, state: int, action: int, outcome: int, count: int
) -> None:
    origin, group, last = moves.origins[state, action], moves.groups[action], len(moves.origins) - 1
    step = outcome - origin
    for hazard in range(min(moves.high, last - origin, max(step, 0) + 1)):
        shapes[group, hazard, _GO if step > hazard else _STOP] += count
    # From the last state, staying cannot be told from rising, so the first hazard learns nothing.
    first = 1 if origin == last and moves.high > 0 else 0
    for hazard in range(first, min(-moves.low, origin, 1 - step)):
        shapes[group, moves.high + hazard, _GO if -step > hazard else _STOP] += count


@kernel
def _count_all(moves: Moves, shapes: np.ndarray, counts: np.ndarray) -> None:
    for row in range(len(counts)):
        state, action = divmod(counts[row, 0], len(moves.groups))
        _count(moves, shapes, state, action, counts[row, 1], counts[row, 2])


@kernel
def _from_hazards(moves: Moves, hazards: np.ndarray, probabilities: np.ndarray) -> None:
    zero, left = -moves.low, 1.0
    for step in range(moves.high):
        probabilities[zero + step], left = left * (1 - hazards[step]), left * hazards[step]
    probabilities[zero + moves.high] = left
    left = probabilities[zero]
    for step in range(zero):
        hazard = hazards[moves.high + step]
        probabilities[zero - step], left = left * (1 - hazard), left * hazard
    probabilities[0] = left


@kernel(allocates=True)
def _draw(
    moves: Moves,
    shapes: np.ndarray,
    probabilities: np.ndarray,
    model: Tabular,
    rng: np.random.Generator,
) -> None:
    hazards = np.empty(shapes.shape[1])
    for group in range(len(shapes)):
        for hazard in range(len(hazards)):
            hazards[hazard] = rng.beta(shapes[group, hazard, _GO], shapes[group, hazard, _STOP])
        _from_hazards(moves, hazards, probabilities[group])
    states, actions = model.rewards.shape
    for state in range(states):
        for action in range(actions):
            row = state * actions + action
            model.rows.begin(row)
            if model.allowed[state, action]:
                for step in range(moves.low, moves.high + 1):
                    end = min(max(moves.origins[state, action] + step, 0), len(moves.origins) - 1)
                    model.rows.add(row, end, probabilities[moves.groups[action], step - moves.low])
