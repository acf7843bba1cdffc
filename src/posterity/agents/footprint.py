"""The bytes that a problem and a learner take, worked out before they are used."""

from typing import Any, NamedTuple

import numpy as np

from posterity.mdp.finite import MDP
from posterity.mdp.objectives import Objective, horizon_of
from posterity.solvers.elimination import MAX_CELLS

_GAP, _GAP_AT_PEAK = 8, 38  # for each stage and pair
_PLAN = 24  # for each stage and state
_OUTCOME, _OUTCOME_AT_PEAK = 24, 48  # for each possible transition
_SEEN = 3 * 36  # for each transition seen: counted and drawn, in arrays that double


class ProblemSize(NamedTuple):
    model: int
    kept: int  # the gaps and the environment
    peak: int  # while they are worked out


def problem_size(mdp: MDP, objective: Objective) -> ProblemSize:
    stages, outcomes = horizon_of(objective) or 1, _outcomes(mdp)
    gaps, plan = stages * mdp.allowed.size, _PLAN * stages * len(mdp.states)
    return ProblemSize(
        12 * outcomes if mdp.is_sparse else mdp.transitions.nbytes,
        _GAP * gaps + _OUTCOME * outcomes,
        max(_GAP_AT_PEAK * gaps + plan + _OUTCOME * outcomes, _OUTCOME_AT_PEAK * outcomes),
    )


class MemoryUse(NamedTuple):
    """What a comparison needs, beyond the models that the user already holds."""

    shared: int  # by the threads of a process
    per_run: list[int]  # for each agent


def memory_use(
    mdp: MDP | None, objective: Objective, is_per_run: bool, learner_sizes: list[int]
) -> MemoryUse:
    size = ProblemSize(0, 0, 0) if mdp is None else problem_size(mdp, objective)
    if not is_per_run:
        return MemoryUse(size.kept, learner_sizes)
    own = size.model + max(size.model, size.peak)  # a model is there twice while it is checked
    return MemoryUse(size.kept + size.model, [own + learner for learner in learner_sizes])


def learner_size(learner: Any, mdp: MDP | None, objective: Objective, steps: int) -> int:
    """Its arrays, and what they grow by. An agent in plain Python cannot be measured."""
    size = sum(_array_sizes(learner).values())
    if mdp is None or not size:
        return size
    factors = 0 if horizon_of(objective) else 8 * min(len(mdp.states) ** 2, MAX_CELLS)
    return size + _SEEN * min(steps, _outcomes(mdp)) + factors


def _outcomes(mdp: MDP) -> int:
    return int(mdp.transitions.nnz if mdp.is_sparse else np.count_nonzero(mdp.transitions))


def _array_sizes(component: Any) -> dict[int, int]:
    """By identity, since components share arrays."""
    if isinstance(component, np.ndarray):
        return {id(component): component.nbytes}
    parts = component if isinstance(component, tuple) else ()
    return {key: size for part in parts for key, size in _array_sizes(part).items()}
