"""The checker of settings gives one sentence that names the setting at fault."""

import re
from typing import Literal

import pytest

import posterity as po
from posterity._core.settings import Number, Settings, WholeNumber, checked
from posterity.mdp.settings import ObjectiveSettings


class Arm(Settings):
    name: str
    floor: Number = 0.0


class Trial(ObjectiveSettings):
    arms: list[str | Arm] = []  # noqa: RUF012
    update_every: WholeNumber | Literal["auto"] = "auto"


def test_keys_may_be_spelled_as_flags_are():
    trial = checked(Trial, {"Update-Every": 1e3, "horizon": 5})
    assert trial.given() == {"update_every": 1000, "horizon": 5}
    assert trial.objective() == po.Horizon(5)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"horizn": 3}, "There is no setting 'horizn'. Did you mean horizon?"),
        ({"horizon": True}, "horizon must be a number, not True."),
        ({"horizon": 2.5}, "horizon must be a whole number, not 2.5."),
        ({"average": "yes"}, "average must be true or false, without quotes, not 'yes'."),
        ({"update-every": "often"}, "update_every must be a number or 'auto', not 'often'."),
        ({"arms": ["a", {"name": "b", "floor": "x"}]}, "arms[2].floor must be a number, not 'x'."),
        ({"arms": [{"floor": 0.1}]}, "arms[1].name is missing."),
        ({"arms": [{"name": "b", "flor": 1}]}, "arms[1]: There is no setting 'flor'."),
        ({"arms": [3]}, "arms[1] must be text in quotes or a table, not 3."),
        ({"horizon": 1, "Horizon": 2}, "horizon is given twice."),
        ([], "The document must be a table, not []."),
    ],
)
def test_a_fault_is_named(document, message):
    with pytest.raises(po.InputError, match=re.escape(f"In trial.toml: {message}")):
        checked(Trial, document, "trial.toml")


def test_two_objectives_are_refused():
    with pytest.raises(po.InputError, match="only one objective, not horizon 3 and average"):
        ObjectiveSettings(horizon=3, average=True).objective()
