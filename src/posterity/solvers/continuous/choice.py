"""Plan in a simulator, with a planner given by name or as an object."""

from typing import Any

from posterity._core.errors import InputError, one_of
from posterity._core.randomness import generator
from posterity.mdp.continuous import Policy, Simulator
from posterity.mdp.objectives import Objective, checked_objective
from posterity.solvers.continuous.fitted_q import FittedQ
from posterity.solvers.continuous.fitted_values import FittedValues
from posterity.solvers.continuous.protocols import SimulationPlanner

_PLANNERS: dict[str, Any] = {"default": FittedValues, "fqi": FittedQ}


def checked_planner(planner: Any) -> SimulationPlanner:
    if planner is None or isinstance(planner, str):
        return one_of("planner", planner or "default", _PLANNERS)()
    if isinstance(planner, type) or not isinstance(planner, SimulationPlanner):
        raise InputError(f"planner must be 'default', 'fqi' or FittedQ(...), not {planner!r}.")
    return planner


def plan(
    model: Simulator, objective: Objective | None = None, *, planner: Any = None, rng: Any = 0
) -> Policy:
    """A good policy for a `ContinuousMDP` or a drawn model. Unlike `solve`'s, it is approximate.

    Args:
        objective: by default, the model's own.
        planner: by default fitted value iteration; or "fqi", or `FittedQ(...)`.
    """
    if not isinstance(model, Simulator):
        raise InputError(f"plan needs a ContinuousMDP, not {model!r}. For a finite MDP, use solve.")
    objective = checked_objective(objective or getattr(model, "objective", None))
    return checked_planner(planner).plan(model, objective, generator(rng))
