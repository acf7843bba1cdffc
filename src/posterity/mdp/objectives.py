"""What a policy is judged by. One objective drives planning, regret and inference alike."""

from dataclasses import asdict, dataclass
from typing import Any

from posterity._core.errors import InputError, finite_number, whole_number

MAX_HORIZON = 1_000_000
MAX_DISCOUNT = 1 - 1e-8  # beyond it, rounding in the values hides differences between actions


@dataclass(frozen=True)
class Horizon:
    """The total reward of an episode of at most `steps` steps."""

    steps: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "steps", whole_number("The horizon", self.steps, 1, MAX_HORIZON))

    def __str__(self) -> str:
        return f"horizon {self.steps}"


@dataclass(frozen=True)
class Discounted:
    """The sum of rewards, that of step t weighted by `discount` to the power t."""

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
    """The reward per step in the long run."""

    def __str__(self) -> str:
        return "average reward"


@dataclass(frozen=True)
class UntilTerminal:
    """The total reward until a terminal state."""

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


def checked_objective(objective: Any) -> Objective:
    if not isinstance(objective, Objective):
        problem = "There is no objective" if objective is None else f"{objective!r} is no objective"
        raise InputError(
            f"{problem}, and the answer depends on it. Give one of Horizon(steps), "
            "Discounted(discount), AverageReward() or UntilTerminal()."
        )
    return objective


def discount_of(objective: Objective) -> float:
    return objective.discount if isinstance(objective, Discounted) else 1.0


def horizon_of(objective: Objective) -> int:
    """The length of an episode, or 0 where the objective sets none."""
    return objective.steps if isinstance(objective, Horizon) else 0


def objective_to_json(objective: Objective) -> dict[str, Any]:
    """As every file stores it, such as `{"kind": "horizon", "steps": 20}`."""
    [kind] = (key for key, cls in _KINDS.items() if isinstance(objective, cls))
    return {"kind": kind} | asdict(objective)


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
