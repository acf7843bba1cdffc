"""The built-in games. Each brings its own objective."""

import itertools
import math
from collections.abc import Callable

import numpy as np
from scipy import sparse

from posterity._core.errors import InputError, one_of, positive_number, probability, whole_number
from posterity._core.options import call_with_options, parse_options
from posterity._core.randomness import generator
from posterity._core.types import Seed
from posterity.environments.builtins import MAX_DENSE_CELLS
from posterity.mdp.game import COOPERATIVE, GENERAL_SUM, KINDS, ZERO_SUM, Game
from posterity.mdp.objectives import Discounted

_MOVES = {"north": (-1, 0), "south": (1, 0), "east": (0, 1), "west": (0, -1), "stand": (0, 0)}
_ROWS, _COLUMNS = 4, 5
_KICK_OFF = (1 * _COLUMNS + 3, 2 * _COLUMNS + 1)  # the squares of A and B


def soccer() -> Game:
    """Littman's (1994) soccer: zero-sum, on 4 × 5 squares, with 760 states and a discount of .9.

    The two moves happen in random order. One onto the other player's square fails, and gives that
    player the ball. A scores 1 by carrying the ball off the west end of a middle row, and B off the
    east end. Play then restarts, with the ball given at random. In the state "A13* B21", A is in
    row 1 and column 3, counted from 0, and has the ball.
    """
    squares = _ROWS * _COLUMNS
    states = np.array(
        [(*at, k) for at in itertools.permutations(range(squares), 2) for k in (0, 1)]
    )
    index = np.zeros((squares, squares, 2), np.intp)
    index[tuple(states.T)] = np.arange(len(states))
    shape = (len(states), len(_MOVES), len(_MOVES))
    origins, *actions = np.indices(shape).reshape(3, -1)

    goals, successors = np.zeros(len(origins)), []
    for order in ((0, 1), (1, 0)):
        position, scored = states[origins].T, np.zeros(len(origins))
        for player in order:
            scored = np.where(scored, scored, _move(position, player, actions[player]))
        goals += scored / 2
        successors += [np.where(scored, new, index[tuple(position)]) for new in index[_KICK_OFF]]
    pairs = np.tile(np.arange(len(origins)), 4)
    return Game(
        sparse.coo_array((np.full(len(pairs), 1 / 4), (pairs, np.concatenate(successors)))),
        [goals.reshape(shape), -goals.reshape(shape)],
        np.isin(np.arange(len(states)), index[_KICK_OFF]) / 2,
        states=[_soccer_label(*state) for state in states.tolist()],
        actions={"A": list(_MOVES), "B": list(_MOVES)},
        objective=Discounted(0.9),
    )


def _move(position: np.ndarray, player: int, actions: np.ndarray) -> np.ndarray:
    """Change `position`, which holds A's squares, B's and who has the ball. Return A's reward."""
    steps = np.array(list(_MOVES.values()))[actions].T
    row, column = np.divmod(position[player], _COLUMNS) + steps
    scores = (position[2] == player) & (column == (-1, _COLUMNS)[player]) & np.isin(row, (1, 2))
    target = row.clip(0, _ROWS - 1) * _COLUMNS + column.clip(0, _COLUMNS - 1)
    is_blocked = target == position[1 - player]
    position[2, is_blocked] = 1 - player
    position[player, ~is_blocked] = target[~is_blocked]
    return scores * (1, -1)[player]


def _soccer_label(a: int, b: int, ball: int) -> str:
    return " ".join(
        f"{name}{square // _COLUMNS}{square % _COLUMNS}{'*' * (ball == player)}"
        for player, (name, square) in enumerate((("A", a), ("B", b)))
    )


def coordination(left: float = 0.5, right: float = 0.5) -> Game:
    """Two hunters, who catch something only if they go the same way. The discount is .9.

    `left` and `right` are the probabilities of a catch, which pays each 1 at the next step. By
    default the two ways tie.
    """
    left, right = probability("left", left), probability("right", right)
    catches = np.array([np.diag([left, right]), np.zeros((2, 2))])
    rewards = np.zeros((2, 2, 2, 2))
    rewards[:, 1] = 1
    return Game(
        np.stack([1 - catches, catches], axis=-1),
        rewards,
        states=["hunt", "feast"],
        actions=[["left", "right"]] * 2,
        objective=Discounted(0.9),
    )


def random_game(
    states: int = 5,
    actions: int = 3,
    players: int = 2,
    kind: str = GENERAL_SUM,
    concentration: float = 1.0,
    seed: Seed = 0,
) -> Game:
    """Dirichlet(`concentration`) rows, rewards uniform on (0, 1), and a discount of .95.

    In a zero-sum game the second player pays the first one's reward.
    """
    kind, states = one_of("kind of game", kind, KINDS), whole_number("states", states)
    counts = [whole_number("actions", actions)] * whole_number("players", players, most=20)
    whole_number("states² × joint actions", states**2 * math.prod(counts), most=MAX_DENSE_CELLS)
    if kind == ZERO_SUM and players != 2:
        raise InputError(f"A zero-sum game has 2 players, not {players}.")
    rng = generator(seed)
    concentrations = np.full(states, positive_number("concentration", concentration))
    transitions = rng.dirichlet(concentrations, (states, *counts))
    rewards = rng.random((len(counts), states, *counts))
    if kind != GENERAL_SUM:
        rewards[1:] = rewards[0] if kind == COOPERATIVE else -rewards[0]
    return Game(transitions, rewards, objective=Discounted(0.95))


BUILT_IN_GAMES: dict[str, Callable[..., Game]] = {
    "soccer": soccer,
    "coordination": coordination,
    "random-game": random_game,
}


def built_in_game(text: str) -> Game | None:
    """The game that text such as "random-game:players=3" names, if it names one."""
    if text.partition(":")[0].strip().lower() not in BUILT_IN_GAMES:
        return None
    name, options = parse_options(text)
    return call_with_options(name, BUILT_IN_GAMES[name.lower()], options)
