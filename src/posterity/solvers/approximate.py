"""`plan`: an approximately optimal policy from a simulator and a finite set of actions."""

from typing import Any, Protocol, runtime_checkable

import numpy as np

from posterity._core.errors import InputError, one_of
from posterity._core.randomness import generator
from posterity._core.types import Seed
from posterity.mdp.continuous import Policy, Simulator
from posterity.mdp.objectives import Objective, checked_objective
from posterity.solvers.fitted_q import FittedQ
from posterity.solvers.fitted_values import FittedValues


@runtime_checkable
class SimulationPlanner(Protocol):
    """What an agent asks of a planner for continuous states."""

    def plan(
        self, model: Simulator, objective: Objective, rng: np.random.Generator, earlier: Any = None
    ) -> Policy:
        """`earlier` is this planner's policy for some other model, which it may start from."""

    def replan(
        self, model: Simulator, objective: Objective, rng: np.random.Generator, earlier: Any
    ) -> Policy:
        """Plan for a model so like that of `earlier` that its work may be reused."""


_PLANNERS: dict[str, type[SimulationPlanner]] = {"default": FittedValues, "fqi": FittedQ}


def checked_planner(planner: str | SimulationPlanner | None) -> SimulationPlanner:
    """The planner that a user named or gave."""
    if planner is None or isinstance(planner, str):
        return one_of("planner", planner or "default", _PLANNERS)()
    if isinstance(planner, type) or not isinstance(planner, SimulationPlanner):
        raise InputError(f"planner must be 'default', 'fqi' or FittedQ(...), not {planner!r}.")
    return planner


def plan(
    model: Simulator,
    objective: Objective | None = None,
    *,
    planner: str | SimulationPlanner | None = None,
    rng: Seed = 0,
) -> Policy:
    """A good policy for a `ContinuousMDP` or a drawn model. Unlike `solve`'s, it is approximate.

    Args:
        model: the simulator to plan in.
        objective: by default, the model's own.
        planner: by default fitted value iteration; or "fqi", or `FittedQ(...)`.
        rng: the seed of the simulations.

    Returns:
        A policy. Call it with a state, or with an array of them, and for a horizon the step.

    Example:
        >>> import posterity as po
        >>> policy = po.plan(po.glucose(), po.Horizon(10))
        >>> policy([300, 0, 0, 300, 0, 0, 0])  # glucose is high, so give insulin
        1

    References:
        Munos and Szepesvári (2008), Finite-time bounds for fitted value iteration.
    """
    if not isinstance(model, Simulator):
        raise InputError(f"plan needs a ContinuousMDP, not {model!r}. For a finite MDP, use solve.")
    objective = checked_objective(objective or getattr(model, "objective", None))
    return checked_planner(planner).plan(model, objective, generator(rng))
