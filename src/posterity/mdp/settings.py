"""An objective as settings name it, in a TOML file or by flags."""

from pydantic import StrictBool

from posterity._core.errors import InputError
from posterity._core.settings import Number, Settings, WholeNumber
from posterity.mdp.objectives import AverageReward, Discounted, Horizon, Objective, UntilTerminal


class ObjectiveSettings(Settings):
    """The four settings that choose an objective. A schema that has them extends this one."""

    horizon: WholeNumber | None = None
    discount: Number | None = None
    average: StrictBool = False
    until_terminal: StrictBool = False

    def objective(self) -> Objective | None:
        """The objective that the settings name, if any. A horizon may have a discount."""
        named: list[Objective] = []
        if self.horizon is not None:
            named.append(Horizon(self.horizon, 1.0 if self.discount is None else self.discount))
        elif self.discount is not None:
            named.append(Discounted(self.discount))
        if self.average:
            named.append(AverageReward())
        if self.until_terminal:
            named.append(UntilTerminal())
        if len(named) > 1:
            raise InputError(f"Give only one objective, not {' and '.join(map(str, named))}.")
        return named[0] if named else None
