"""What a policy is judged by. One objective drives planning, regret and inference alike."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from posterity._core.errors import InputError, finite_number, whole_number

MAX_HORIZON = 1_000_000
MAX_DISCOUNT = 1 - 1e-8  # beyond it, rounding in the values hides differences between actions


@dataclass(frozen=True, repr=False)
class Horizon:
    """The total reward of an episode of at most `steps` steps.

    Attributes:
        steps: the length of an episode.
        discount: from 0 to 1. The reward of step t = 0, 1, … is weighted by `discount` to the
            power t.

    Example:
        >>> import posterity as po
        >>> one_a_step = po.MDP([[[1.0]]], [[1.0]])
        >>> float(po.solve(one_a_step, po.Horizon(3, discount=0.5)).value)
        1.75
    """

    steps: int
    discount: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "steps", whole_number("The horizon", self.steps, 1, MAX_HORIZON))
        object.__setattr__(self, "discount", finite_number("The discount", self.discount))
        if not 0 <= self.discount <= 1:
            raise InputError(f"A horizon's discount must be from 0 to 1, not {self.discount}.")

    def __str__(self) -> str:
        return f"horizon {self.steps}" + (
            f", discount {self.discount}" if self.discount < 1 else ""
        )

    def __repr__(self) -> str:
        discount = f", discount={self.discount}" if self.discount < 1 else ""
        return f"Horizon(steps={self.steps}{discount})"


@dataclass(frozen=True)
class Discounted:
    """The sum of all rewards, with that of step t = 0, 1, … weighted by `discount` to the power t.

    Attributes:
        discount: from 0 to 1 − 10⁻⁸.
    """

    discount: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "discount", finite_number("The discount", self.discount))
        if not 0 <= self.discount <= MAX_DISCOUNT:
            raise InputError(
                f"The discount must be from 0 to {MAX_DISCOUNT}, not {self.discount}. For no "
                "discounting, use a horizon, average reward or the until-terminal objective."
            )

    def __str__(self) -> str:
        return f"discount {self.discount}"


@dataclass(frozen=True)
class AverageReward:
    """The reward per step in the long run, or *gain*, for a task that never ends."""

    def __str__(self) -> str:
        return "average reward"


@dataclass(frozen=True)
class UntilTerminal:
    """The total reward until a terminal state, with no discount: a stochastic shortest path."""

    def __str__(self) -> str:
        return "until terminal"


Objective = Horizon | Discounted | AverageReward | UntilTerminal
# These keys are stored in files, so they must outlast any renaming of the classes.
_KINDS: dict[str, type[Objective]] = {
    "horizon": Horizon,
    "discounted": Discounted,
    "average": AverageReward,
    "until_terminal": UntilTerminal,
}
_VERSION_1_KINDS = {
    "Horizon": "horizon",
    "Discounted": "discounted",
    "AverageReward": "average",
    "UntilTerminal": "until_terminal",
}


def checked_objective(objective: object) -> Objective:
    if not isinstance(objective, Objective):
        problem = "There is no objective" if objective is None else f"{objective!r} is no objective"
        raise InputError(
            f"{problem}, and the answer depends on it. Give one of Horizon(steps), "
            "Discounted(discount), AverageReward() or UntilTerminal()."
        )
    return objective


def objective_text(objective: Objective, costs: bool) -> str:
    return "average cost" if costs and isinstance(objective, AverageReward) else str(objective)


def discount_of(objective: Objective) -> float:
    """The weight of each step beside the one before. A horizon may have one below 1 too."""
    return objective.discount if isinstance(objective, Discounted | Horizon) else 1.0


def horizon_of(objective: Objective) -> int:
    """The length of an episode, or 0 where the objective sets none."""
    return objective.steps if isinstance(objective, Horizon) else 0


def steps_that_matter(objective: Objective, neglected: float, most: int) -> int:
    """The steps until the horizon, or until the discount leaves only the share `neglected`."""
    steps, discount = min(horizon_of(objective) or most, most), discount_of(objective)
    if discount == 1:
        return steps
    return min(math.ceil(math.log(neglected) / math.log(max(discount, neglected))), steps)


def objective_to_json(objective: Objective) -> dict[str, Any]:
    """As every file stores it, such as `{"kind": "horizon", "steps": 20}`."""
    [kind] = (key for key, cls in _KINDS.items() if isinstance(objective, cls))
    stored = {"kind": kind} | asdict(objective)
    if stored.get("discount") == 1:
        del stored["discount"]
    return stored


def objective_from_json(stored: Any) -> Objective:
    fields = dict(_from_version_1(stored) if "kind" not in stored else stored)
    return _KINDS[fields.pop("kind")](**fields)


def _from_version_1(stored: Any) -> dict[str, Any]:
    """Each kind of file had its own form: a list that begins with the name, or one of two dicts."""
    if isinstance(stored, dict):
        stored = (
            (stored["type"], stored["parts"]) if "type" in stored else next(iter(stored.items()))
        )
    kind, values = _VERSION_1_KINDS[stored[0]], stored[1:]
    if values and isinstance(values[0], dict):
        return {"kind": kind, **values[0]}
    return {"kind": kind, **dict(zip(_KINDS[kind].__match_args__, values, strict=False))}
