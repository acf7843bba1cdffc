"""A solution as a table."""

from typing import TYPE_CHECKING

import numpy as np

from posterity.mdp.objectives import horizon_of
from posterity.solvers.games.profile import Equilibrium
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
