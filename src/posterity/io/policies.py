"""Policies as tables."""

from typing import TYPE_CHECKING, Any

import numpy as np

from posterity._core.errors import InputError
from posterity._core.types import TableLike
from posterity.mdp.objectives import horizon_of
from posterity.mdp.spaces import GameSpace
from posterity.solvers.solution import Solution

if TYPE_CHECKING:
    import pandas as pd


def policy_frame(solution: Solution) -> "pd.DataFrame":
    """A row for each state, and for a horizon at each step, counted from 0."""
    import pandas as pd

    horizon = horizon_of(solution.objective)
    frame = pd.DataFrame(solution.columns(horizon or 1))
    if horizon:
        frame.insert(0, "step", np.arange(horizon).repeat(len(frame) // horizon))
    return frame


def read_policies(source: TableLike, space: GameSpace, horizon: int) -> dict[Any, np.ndarray]:
    """From such a table, those of the players that it lists. A probability is 1 by default."""
    from posterity.io.columns import numbers
    from posterity.io.loading import open_table
    from posterity.io.logs.labels import Finder, sorted_labels
    from posterity.io.table import TableOptions

    names = ["player", "state", "action"]
    with open_table(
        source, names, ["probability", "step"], TableOptions(categorical=names)
    ) as table:
        table.require(*names)
        columns = [sorted_labels(table, name) for name in names]
        size, is_staged = len(table), "step" in table
        shares = numbers(table, "probability")[0] if "probability" in table else np.ones(size)
        steps = numbers(table, "step")[0] if is_staged else np.zeros(size)
        if is_staged and set(steps) != set(range(horizon)):
            raise InputError(
                f"The column step of {table.name} must hold every step of the horizon, from 0 to "
                f"{horizon - 1}, and no other."
            )
    players, states = Finder(space.players), Finder(space.states)
    actions = [Finder(own.actions) for own in space.own]
    found: dict[int, np.ndarray] = {}
    labels = ([known[code] for code in codes] for known, (codes,) in columns)
    for player, state, action, step, share in zip(*labels, steps.astype(int), shares, strict=True):
        if (k := players.find(player)) not in found:
            found[k] = np.zeros((horizon if is_staged else 1, *space.own[k].shape))
        found[k][step, states.find(state), actions[k].find(action)] += share
    return {space.players[k]: policy if is_staged else policy[0] for k, policy in found.items()}
