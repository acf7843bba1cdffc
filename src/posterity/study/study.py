"""`Study`: Algorithm 1 for a back end that restarts, retries and hears of outcomes late."""

import copy
from typing import TYPE_CHECKING, Any

from posterity.io.files import PathLike
from posterity.mdp.objectives import Objective
from posterity.study import decisions, outcomes, status, versions
from posterity.study.audit import Audit, audit
from posterity.study.decisions import Decision
from posterity.study.design import Design
from posterity.study.outcomes import Outcome
from posterity.study.store import Store, new_study, packed, require_vacant, save_as

if TYPE_CHECKING:
    import pandas as pd

    from posterity.offline.result import Fit


class Study:
    """Open the study at `path`. Threads and processes may share it, and it needs no closing."""

    def __init__(self, path: PathLike) -> None:
        self._store = Store(path)
        self.path = self._store.path
        with self._store.reading() as database:
            self._design = Design.read(database)
        self._versions = versions.Versions(self._store, self._design)

    @classmethod
    def create(
        cls,
        path: PathLike,
        *,
        states: Any,
        actions: Any,
        objective: Objective,
        reward_range: Any = None,
        terminal: Any = (),
        allowed: Any = None,
        exploration: float | str = 0.05,
        floor: Any = 0.0,
        ceiling: Any = 1.0,
        update_every: int | str = "auto",
        draws: int = 500,
        pilot: Any = None,
        pilot_columns: dict[str, Any] | None = None,
        seed: int | None = None,
        agent: Any = None,
        **options: Any,
    ) -> "Study":
        """Make a new study. An existing file is never overwritten.

        Args:
            states, actions: counts or lists of labels. `Variables` as the states give a linear
                model, which `prior=Linear(...)` may specify.
            objective: what to maximise for each subject.
            reward_range: the lowest and highest mean reward of a step.
            terminal: the states in which an episode ends.
            allowed: a dict from states to their actions, or a mask. Other states allow any.
            exploration: the chance of a uniformly random action, or a decay such as "t^-0.25",
                where t is 1 more than the transitions learned from.
            floor, ceiling: limits on each allowed action's probability: a number, or a dict by
                action.
            update_every: a number of outcomes; "manual"; or "auto", for whenever they have grown
                by a tenth or by 1,000, or one that was learned from is corrected.
            draws: from each version of the posterior.
            pilot, pilot_columns: a log to learn from first, and `fit`'s options for reading it.
            seed: by default random. Whoever knows it can foresee assignments.
            agent, options: a posterior-sampling agent, and its options such as `prior`.
        """
        settings = dict(locals())
        require_vacant(path)

        from posterity.study.creation import new_design

        design = new_design(settings)
        version, plans, memory = versions.draft_version(design, 0, outcomes.News(None, {}))
        with new_study(path) as database:
            design.write(database)
            versions.write_version(database, version, packed(plans), packed(memory))
        return cls(path)

    def decide(self, key: Any, subject: Any, state: Any, *, step: int | None = None) -> Decision:
        """Draw an action, store it, and return it. The same key gives the same answer again.

        An update that is due comes first. Under a horizon, `step` counts from 0; by default it
        follows the subject's last, and starts again at the horizon or a recorded termination.
        """
        request = decisions.Request.checked(self._design, key, subject, state, step)
        decision = self._decided(request, even_if_due=False)
        while decision is None:
            self._versions.update()
            decision = self._decided(request, even_if_due=True)
        return decision

    def _decided(self, request: decisions.Request, even_if_due: bool) -> Decision | None:
        design = self._design
        with self._store.writing() as database:
            if earlier := decisions.earlier_decision(database, design, request):
                return earlier
            version = versions.latest_version(database)
            if not even_if_due and versions.is_due(database, design, version):
                return None
            plans = self._versions.plans(database, version)
            decisions.make_decision(database, design, request, version, plans)
            return decisions.earlier_decision(database, design, request)

    def record(
        self,
        key: Any,
        reward: float | None = None,
        next_state: Any = None,
        terminated: bool = False,
        *,
        dropout: bool | None = None,
        restore: bool = False,
    ) -> Outcome:
        """Store what followed a decision. A repeat changes nothing; a change is a correction.

        Args:
            terminated: no reward can follow. The next state may then be left out.
            dropout: the subject left, which says nothing of what would have followed. It may be
                given alone, before or after the rest.
            restore: go back to an outcome that was corrected. Without it, that is refused as a
                late retry.
        """
        design, key = self._design, str(decisions.identifier("key", key))
        transition = outcomes.checked_transition(design, reward, next_state, terminated, dropout)
        with self._store.writing() as database:
            return outcomes.record_outcome(database, design, key, transition, dropout, restore)

    def update(self) -> int:
        """Learn from every outcome so far, and return the version of the posterior."""
        return self._versions.update().id

    def status(self, step: int = 0) -> dict[str, Any]:
        """Enrolment, missing outcomes, and the policy of the next decision. Nothing is written."""
        design, step = self._design, decisions.checked_step(self._design, step)
        with self._store.reading() as database:
            tallies, version = status.tallies(database), versions.latest_version(database)
            waiting = versions.last_outcome(database) - version.last_outcome
            plans = self._versions.plans(database, version)
            is_due = versions.is_due(database, design, version)
            states = status.states_to_show(database, design)
        shown = version
        if is_due:
            shown, plans, _ = self._versions.draft()
        return tallies | {
            "version": version.id,
            "waiting": waiting,
            "update_due": is_due,
            "pilot": design.document.get("pilot"),
            "objective": str(design.objective),
            "exploration": shown.exploration,
            "step": step if design.horizon else None,
            "policy": list(status.policy_rows(design, plans, shown.exploration, step, states)),
        }

    def export(self) -> "pd.DataFrame":
        """A row for each decision, in order, as `fit` reads it. A missing outcome is left empty."""
        from posterity.study.export import decision_table

        with self._store.snapshot() as database:
            return decision_table(database, self._design)

    def history(self) -> "pd.DataFrame":
        """Every outcome ever recorded, in order, and whether a correction has replaced it."""
        from posterity.study.export import history_table

        with self._store.snapshot() as database:
            return history_table(database, self._design)

    def fit(self, **options: Any) -> "Fit":
        """`fit` on the export, with the study's objective, allowed actions and any linear model."""
        from posterity.offline.fit import fit
        from posterity.study.learning import stored_recipe

        design = self._design
        own = {"objective": design.objective, **design.states.reading()}
        if variables := design.document.get("variables"):
            own |= {name: variables[name] for name in ("lags", "inputs")}
            own["prior"] = stored_recipe(design).options["prior"]
        return fit(self.export(), **own | options)

    def audit(self) -> Audit:
        """Verify that each action follows from the seed, the design and its version's plans."""
        with self._store.snapshot() as database:
            return audit(database, self._design)

    def backup(self, path: PathLike) -> None:
        """Copy the study to a new file, safely even while others write to it."""
        with self._store.snapshot() as database:
            save_as(database, path)

    @property
    def design(self) -> dict[str, Any]:
        """The stored settings, but for the seed."""
        document = self._design.document
        return {name: copy.deepcopy(document[name]) for name in document if name != "seed"}

    def __repr__(self) -> str:
        return f"Study({str(self.path)!r}, {self._design.objective})"
