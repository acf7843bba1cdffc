"""Walks on a map. Cells are numbered row by row, and a move into a wall or an edge stays put."""

from collections.abc import Iterator

from posterity.environments.building import Branches, model_of_rule
from posterity.mdp.finite import MDP
from posterity.mdp.objectives import AverageReward, Horizon, UntilTerminal

_MOVES = {"left": (0, -1), "down": (1, 0), "right": (0, 1), "up": (-1, 0)}


class _Map:
    def __init__(self, *rows: str) -> None:
        self.places = [
            (r, c) for r, row in enumerate(rows) for c in range(len(row)) if row[c] != "#"
        ]
        self.letters = [rows[r][c] for r, c in self.places]
        self.cells = range(len(self.places))

    def moves(self, cell: int, move: str, slip: float) -> Iterator[tuple[float, int]]:
        """With probability `slip` each, the walker goes to the left or the right of `move`."""
        (row, column), (down, right) = self.places[cell], _MOVES[move]
        for probability, place in (
            (1 - 2 * slip, (row + down, column + right)),
            (slip, (row + right, column + down)),
            (slip, (row - right, column - down)),
        ):
            yield probability, self.places.index(place) if place in self.places else cell


def lake() -> MDP:
    """Gymnasium's slippery 4 × 4 FrozenLake, where holes and the goal hold you to step 50."""
    ice = _Map("....", ".H.H", "...H", "H..G")

    def rule(cell: int, move: str) -> Branches:
        if ice.letters[cell] != ".":
            return [(1, cell, 0)]
        return [(p, to, ice.letters[to] == "G") for p, to in ice.moves(cell, move, 1 / 3)]

    return model_of_rule(ice.cells, list(_MOVES), rule, objective=Horizon(50))


def rooms() -> MDP:
    """Four rooms (Sutton, Precup and Singh 1999). The far corner pays 1 and leads to the start."""
    floor = _Map("...#...", ".......", "...#...", "#.###.#", "...#...", ".......", "...#..G")

    def rule(cell: int, move: str) -> Branches:
        if floor.letters[cell] == "G":
            return [(1, 0, 1)]
        return [(p, to, 0) for p, to in floor.moves(cell, move, 0.1)]

    return model_of_rule(floor.cells, list(_MOVES), rule, objective=AverageReward())


def marsh() -> MDP:
    """Reach the goal cheaply. A step costs 1, or 4 into mud, with Gaussian noise of sd 1."""
    ground = _Map("..~~..", "..~#..", ".#~~~.", ".....G")

    def rule(cell: int, move: str) -> Branches:
        if ground.letters[cell] == "G":
            return []
        moves = ground.moves(cell, move, 0.1)
        return [(p, to, -4 if ground.letters[to] == "~" else -1) for p, to in moves]

    return model_of_rule(
        ground.cells, list(_MOVES), rule, reward_noise=1.0, objective=UntilTerminal()
    )


def maze() -> MDP:
    """In 30 steps, collect .1 a step from a coin nearby, or 1 a step from one far away."""
    paths = _Map("..c#.", ".#...", "...#.", "#.#..", "...#C")
    coins = {"c": 0.1, "C": 1}

    def rule(cell: int, move: str) -> Branches:
        reward = coins.get(paths.letters[cell], 0)
        return [(p, to, reward) for p, to in paths.moves(cell, move, 0.05)]

    return model_of_rule(paths.cells, list(_MOVES), rule, objective=Horizon(30))
