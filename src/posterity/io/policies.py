"""A solution as a table."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from posterity.mdp.objectives import horizon_of
from posterity.mdp.spaces import AddedEnd
from posterity.solvers.games.profile import Equilibrium
from posterity.solvers.solution import Solution

if TYPE_CHECKING:
    import pandas as pd


def policy_columns(solution: Solution, steps: int) -> dict[str, np.ndarray]:
    """At each step, each of the user's states, its best action (None if terminal) and its value."""
    mdp = solution.mdp
    own = slice(len(mdp.states) - isinstance(mdp.states[-1], AddedEnd))
    choices = np.where(mdp.terminal, -1, np.atleast_2d(solution.policy)[:steps])
    columns = {
        "state": np.tile(_objects(mdp.states[own]), steps),
        "action": _objects([*mdp.actions, None])[choices[:, own].ravel()],
    }
    values = np.concatenate([solution.values_at(step)[own] for step in range(steps)])
    if solution.gains is None:
        return columns | {"value": values}
    return columns | {"gain": solution.gains[own], "bias": values}


def policy_frame(solution: Solution) -> "pd.DataFrame":
    """A row for each state, and for a horizon at each step, counted from 0."""
    import pandas as pd

    horizon = horizon_of(solution.objective)
    frame = pd.DataFrame(policy_columns(solution, horizon or 1))
    if horizon:
        frame.insert(0, "step", np.arange(horizon).repeat(len(frame) // horizon))
    return frame


def equilibrium_frame(equilibrium: Equilibrium) -> "pd.DataFrame":
    """A row for each action that is played, with the player's value at the first step."""
    import pandas as pd

    game, horizon = equilibrium.game, horizon_of(equilibrium.objective)
    rows = [
        (step, state, player, action, chance, np.nan if step else values[game.states.find(state)])
        for step in range(horizon or 1)
        for (player, policy), values in zip(
            equilibrium.labelled(step).items(), equilibrium.values, strict=True
        )
        for state, chances in policy.items()
        for action, chance in chances.items()
    ]
    frame = pd.DataFrame(
        rows, columns=["step", "state", "player", "action", "probability", "value"]
    )
    return frame if horizon else frame.drop(columns="step")


def _objects(labels: Iterable[Any]) -> np.ndarray:
    return np.fromiter(labels, object)
