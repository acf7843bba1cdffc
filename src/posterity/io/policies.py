"""A solution as a table."""

from typing import TYPE_CHECKING

import numpy as np

from posterity.mdp.objectives import horizon_of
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
