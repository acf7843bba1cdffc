"""All that is fixed when a study is created. Reading it needs no compiled code."""

import json
import sqlite3
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from posterity._core.errors import StorageError
from posterity.mdp import objectives
from posterity.study.assignment import assignment_probabilities
from posterity.study.states import FiniteStates, States
from posterity.study.store import Arrays, insert, packed, unpacked


@dataclass(frozen=True, eq=False)
class Design:
    document: dict[str, Any]
    arrays: Arrays  # those of the agent's options, and the pilot's experience

    @classmethod
    def read(cls, database: sqlite3.Connection) -> "Design":
        try:
            document, arrays = database.execute("SELECT document, arrays FROM design").fetchone()
            return cls(json.loads(document), unpacked(arrays))
        except (TypeError, ValueError):
            raise StorageError("The study's design is damaged. Go back to a copy.") from None

    def write(self, database: sqlite3.Connection) -> None:
        insert(database, "design", document=json.dumps(self.document), arrays=packed(self.arrays))

    @cached_property
    def states(self) -> States:
        if "variables" not in self.document:
            return FiniteStates(self.document, self.arrays)
        from posterity.study.continuous.states import ContinuousStates

        return ContinuousStates(self.document)

    @cached_property
    def objective(self) -> objectives.Objective:
        [(name, fields)] = self.document["objective"].items()
        return objectives.checked_objective(getattr(objectives, name)(**fields))

    @property
    def horizon(self) -> int:
        return objectives.horizon_of(self.objective)

    @property
    def seed(self) -> int:
        return int(self.document["seed"])

    def probabilities(self, chance_best: Any, exploration: float, state: Any) -> list[float]:
        floor, ceiling = np.array([self.document["floor"], self.document["ceiling"]])
        allowed = self.states.allowed(state)
        return assignment_probabilities(np.array(chance_best), exploration, allowed, floor, ceiling)
