"""`Study`: an adaptive trial, for a back end that restarts, retries and hears of outcomes late."""

import contextlib
import copy
import sys
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from numpy.typing import ArrayLike

from posterity._core.errors import InputError, PosterityError, StorageError
from posterity._core.types import Columns, Label, LabelSet, PolicyLike, Range, State, TableLike
from posterity.io.files import PathLike
from posterity.mdp.columns import Variables
from posterity.mdp.objectives import Objective
from posterity.study import analysis, outcomes, tables
from posterity.study.assignment import Policy, Progress, Version
from posterity.study.audit import Audit, audit
from posterity.study.decisions import (
    Decision,
    Identifier,
    Request,
    checked_step,
    earlier_decision,
    flag,
    identifier,
    log,
    make_decision,
)
from posterity.study.design import Design
from posterity.study.outcomes import Outcome, Report
from posterity.study.store import Database, Store, packed, require_vacant

if TYPE_CHECKING:
    import pandas as pd

    from posterity.agents.spec import AgentSpec
    from posterity.offline.effects import Effects
    from posterity.offline.estimator import Estimator
    from posterity.offline.fit import Allowed, Bins
    from posterity.offline.result import Fit, Side
    from posterity.posteriors.posterior import Prior

_UPDATE = "import sys, posterity; posterity.Study(sys.argv[1]).update()"
_LONGEST_UPDATE = 3600  # seconds


class Study:
    """A live adaptive study: it assigns actions, stores what follows, and learns as it goes.

    Threads and processes may share it, and it needs no closing. `Study.create` makes a new one.

    Args:
        path: its file. One in an earlier release's format is migrated.

    Example:
        >>> import posterity as po
        >>> study = po.Study.create(
        ...     None,
        ...     context={"steps": "number", "place": ["home", "work"]},
        ...     actions=["wait", "nudge"],
        ... )
        >>> study.decide("p1-day1", "p1", {"steps": None, "place": "home"}).probabilities
        {'wait': 0.5, 'nudge': 0.5}
        >>> study.record("p1-day1", reward=0.4).status
        'new'
        >>> bool(study.audit())
        True

    References:
        Li and Laber (2019), Algorithm 1.
    """

    def __init__(self, path: PathLike) -> None:
        if path is None:
            raise InputError("Name the study's file. Study.create(None, ...) makes one in memory.")
        self._open(Store(path))

    def _open(self, store: Store) -> None:
        with store.reading() as database:
            self._store, self._design = store, Design.read(database)
        self._loaded: Policy | None = None

    @classmethod
    def create(
        cls,
        path: PathLike | None,
        *,
        actions: LabelSet,
        context: Mapping[str, Literal["number"] | Sequence[Label]] | None = None,
        decisions: int | None = None,
        states: LabelSet | Variables | None = None,
        objective: Objective | None = None,
        reward_range: Range | None = None,
        terminal: Label | Sequence[Label] = (),
        allowed: Mapping[Any, Any] | ArrayLike | None = None,
        exploration: float | str | None = None,
        floor: float | Mapping[Any, float] | None = None,
        ceiling: float | Mapping[Any, float] = 1.0,
        burn_in: int = 0,
        burn_in_probabilities: Mapping[Any, float] | None = None,
        fallback: Mapping[Any, float] | None = None,
        deadline: timedelta | str | None = None,
        blind: bool = False,
        update_every: int | Literal["auto", "manual"] = "auto",
        draws: int = 500,
        pilot: TableLike | None = None,
        pilot_columns: Mapping[str, Any] | None = None,
        seed: int | None = None,
        agent: "str | AgentSpec | None" = None,
        **options: Any,
    ) -> "Study":
        """Make a new study. An existing file is never overwritten.

        Args:
            path: its file, or None to keep it in memory.
            actions: a count or a list of labels. The first is that of a subject who is unavailable.
            context: what is known at each decision: for each field, "number" or a list of its
                categories. The model is then `MixedEffects`, which `prior=` may specify, and the
                first action is to do nothing.
            decisions: with a context, how many each subject has, if that is known.
            states: in place of a context, a count or a list of labels. `Variables` give a linear
                model, which `prior=Linear(...)` may specify.
            objective: with states, what to maximise for each subject.
            reward_range: the lowest and highest mean reward of a step.
            terminal: the states in which an episode ends.
            allowed: a dict from states to their actions, or a mask. Other states allow any.
            exploration: the chance of a uniformly random action, or a decay such as "t^-0.25",
                where t is 1 more than the transitions learned from. By default 0.05, or 0 where a
                study with a context has a floor.
            floor, ceiling: limits on each allowed action's probability: a number, or a dict by
                action. The floor is by default 0 or, with a context, 0.2 over the actions' number.
            burn_in: how many of each subject's first decisions have fixed probabilities.
            burn_in_probabilities: those, by action. Actions that are not named share what is left.
            fallback: probabilities by action, for use while updates fail. By default the last good
                version of the posterior is used.
            deadline: how long after a decision its reward may come, such as "36h". A later one is
                stored and marked, but not learned from.
            blind: keep the policy out of `status` unless it is asked for. With a context, it is.
            update_every: a number of outcomes; "manual"; or "auto", for whenever they have grown
                by a tenth or by 1,000, or one that was learned from is corrected.
            draws: from each version of the posterior.
            pilot, pilot_columns: a log to learn from first, and `fit`'s options for reading it.
            seed: by default random. Whoever knows it can foresee assignments.
            agent, options: a posterior-sampling agent, and its options such as `prior`.

        Returns:
            The study, open.
        """
        settings = dict(locals())
        if path is not None:
            require_vacant(path)

        from posterity.study import learning
        from posterity.study.creation import new_design

        design, store = new_design(settings), Store(None)
        version, plans, memory = learning.draft(learning.News(store, design, {}), 0)
        with store.writing() as database:
            design.write(database)
            learning.write_version(database, design, version, packed(plans), packed(memory))
        if path is not None:
            store.save_as(path)
            return cls(path)
        study = cls.__new__(cls)
        study._open(store)
        return study

    @property
    def path(self) -> Path | None:
        """Its file, or None if it is in memory."""
        return self._store.path

    @property
    def design(self) -> dict[str, Any]:
        """The stored settings, but for the seed."""
        document = self._design.document
        return {name: copy.deepcopy(document[name]) for name in document if name != "seed"}

    def decide(
        self,
        key: Identifier,
        subject: Identifier,
        state: State,
        *,
        available: bool = True,
        step: int | None = None,
        wait: bool = True,
    ) -> Decision:
        """Draw an action, store it, and return it. The same key gives the same answer again.

        Args:
            key: your name for this decision, such as "p1-day3".
            subject: whom it is for.
            state: the subject's state or context, in which None is missing. Fields of a dict that
                the model does not use are stored too.
            available: False if the subject cannot be treated now, which gives the first action.
            step: the place within the horizon, from 0. By default it follows the subject's last,
                and starts again at the horizon or a recorded termination.
            wait: whether an update that is due comes first. If it fails, the decision is still
                made, and marked as a fallback.

        Returns:
            The decision, which is on the disk by then.
        """
        design = self._design
        request = Request.checked(design, key, subject, state, step, available)
        while True:
            with self._store.writing() as database:
                if earlier := earlier_decision(database, design, request):
                    return earlier
                progress = Progress.read(database)
                if not (wait and progress.is_update_due(database, design)):
                    policy = self._policy(database, progress.version)
                    return make_decision(database, request, progress, policy)
            with contextlib.suppress(Exception):  # `update` has noted and logged it
                self.update()
            wait = False

    def record(
        self,
        key: Identifier,
        reward: float | None = None,
        next_state: State | None = None,
        terminated: bool = False,
        *,
        delivered: Label | None = None,
        dropout: bool | None = None,
        restore: bool = False,
        confirm: bool = False,
    ) -> Outcome:
        """Store what followed a decision. A repeat changes nothing; a change is a correction.

        Args:
            key: that of the decision.
            reward, next_state: what followed it.
            terminated: no reward can follow. The next state may then be left out.
            delivered: the action that the subject really had, which is the one learned from. It
                may be given alone, before or after the rest.
            dropout: the subject left, which says nothing of what would have followed. It too may
                be given alone. With a reward and no next state, it says that the episode went on.
            restore: go back to an outcome that was corrected. Without it, that is refused as a
                late retry.
            confirm: accept a reward that is far outside `reward_range`.

        Returns:
            The outcome as it now stands.
        """
        design, key = self._design, str(identifier("key", key))
        report = Report.checked(design, reward, next_state, terminated, dropout, delivered)
        with self._store.writing() as database:
            return outcomes.record_outcome(database, design, key, report, restore, confirm)

    def withdraw(self, subject: Identifier, *, erase: bool = False) -> None:
        """Give a subject no more decisions. A repeat changes nothing.

        Args:
            subject: as `decide` was given it.
            erase: also remove their name, decisions and outcomes from the file, for good, and
                update the posterior without them. `audit` still passes.
        """
        name, erase = identifier("subject", subject), flag("erase", erase)
        with self._store.writing() as database:
            outcomes.withdraw(database, self._design, name, erase)
        if erase:
            try:
                from posterity.study.learning import trim_plans

                trim_plans(self._store, self._design, range(self.update()))
            finally:
                self._store.compact()

    @property
    def update_due(self) -> bool:
        """Whether the study's `update_every` calls for an update now."""
        with self._store.reading() as database:
            return Progress.read(database).is_update_due(database, self._design)

    def update(self, *, isolated: bool = False) -> int:
        """Learn from every outcome so far. If that fails, decisions are fallbacks until it works.

        Args:
            isolated: work in a process of its own, which cannot hold up or crash this one.

        Returns:
            The version of the posterior.
        """
        with self._store.reading() as database:
            progress = Progress.read(database)
        if progress.version.last_outcome >= progress.last_outcome:
            return progress.version.id
        if isolated and self.path is not None:
            return self._update_in_a_process(progress)
        try:
            from posterity.study import learning

            return learning.update(self._store, self._design, progress.last_outcome).id
        except Exception as error:
            # Another library's message could quote a subject's data.
            is_own = isinstance(error, PosterityError)
            self._note_failure(progress, str(error) if is_own else type(error).__name__)
            raise

    def _update_in_a_process(self, before: Progress) -> int:
        import subprocess

        command = [sys.executable, "-P", "-c", _UPDATE, str(self.path)]
        with contextlib.suppress(subprocess.TimeoutExpired, OSError):
            subprocess.run(command, capture_output=True, timeout=_LONGEST_UPDATE, check=False)
        with self._store.reading() as database:
            after = Progress.read(database)
        if after.version.last_outcome >= before.last_outcome:
            return after.version.id
        is_explained = (after.failed_outcome or 0) >= before.last_outcome
        reason = after.failure if is_explained else "its process was killed, or took over an hour"
        self._note_failure(before, str(reason))
        raise PosterityError(f"The update failed: {reason}")

    def _note_failure(self, before: Progress, reason: str) -> None:
        log.warning("The study's update failed: %s", reason)
        with contextlib.suppress(StorageError), self._store.writing() as database:
            if Progress.read(database).version == before.version:
                query = "UPDATE progress SET failed_outcome = ?, failure = ?"
                database.execute(query, [before.last_outcome, reason])

    def status(self, step: int = 0, *, policy: bool | None = None) -> dict[str, Any]:
        """Enrolment, missing outcomes, and the policy of the next decision. Nothing is written.

        Args:
            step: within the horizon, the step whose policy to show.
            policy: whether to show it. By default a study that has a context, or was created
                `blind`, does not, since the policy reveals which action is doing better.

        Returns:
            Counts; the `version` and how many outcomes are `waiting`; any `update_failure`; and
            under `policy` a row for each state and allowed action.
        """
        design, step = self._design, checked_step(self._design, step)
        policy = not design.is_blind if policy is None else policy
        with self._store.reading() as database:
            progress, states = Progress.read(database), tables.states_to_show(database, design)
            shown = self._policy(database, progress.version)
            is_due = progress.is_update_due(database, design)
            tallies = tables.tallies(database, design)
        source = progress.source(design)
        if is_due and policy and not design.has_context:
            from posterity.study.learning import next_draft

            with contextlib.suppress(Exception):  # the next decision would do without it too
                shown, source = Policy(design, *next_draft(self._store, design)[:2]), "posterior"
        return tallies | {
            "version": progress.version.id,
            "updated_at": progress.version.made_at,
            "waiting": progress.last_outcome - progress.version.last_outcome,
            "update_due": is_due,
            "update_failure": progress.failure,
            "pilot": design.document.get("pilot"),
            "objective": design.objective and str(design.objective),
            "exploration": shown.version.exploration,
            "step": step if design.horizon or design.has_context else None,
            "policy": list(tables.policy_rows(shown, source, step, states)) if policy else [],
        }

    def export(self) -> "pd.DataFrame":
        """A row for each decision, in order, as `fit` reads it. A missing outcome is left empty."""
        with self._store.snapshot() as database:
            return tables.decision_table(database, self._design)

    def history(self) -> "pd.DataFrame":
        """Every outcome ever recorded, in order, and whether a correction has replaced it."""
        with self._store.snapshot() as database:
            return tables.history_table(database, self._design)

    def report(self, *, unblind: bool = False) -> str:
        """A page of HTML on recruitment, missing outcomes and fallbacks, with alerts.

        It names no subject.

        Args:
            unblind: also show probabilities over time, treatments, counts by action and effects.
        """
        from posterity.report.study import study_page
        from posterity.study.monitoring import progress_document

        with self._store.snapshot() as database:
            document = progress_document(database, self._design, flag("unblind", unblind))
        if unblind:
            try:
                document["effects"] = self.effects().to_dict()["effects"]
            except InputError as error:
                document["effects"] = str(error)
        return study_page(document)

    def effects(
        self,
        *,
        by: Columns = (),
        adjust: Columns | None = None,
        baseline: Label | None = None,
        cluster: Columns | None = None,
        reward: str = "reward",
    ) -> "Effects":
        """The effect on the next reward of being assigned each action, by `effects` on the export.

        Decisions with no choice are left out, and a reward after the deadline counts as missing.

        Args:
            by: fields of the context, or other columns of the export, that may moderate an effect.
            adjust: columns that predict the reward, to narrow the intervals. By default the state
                or the context, if there are no clusters, and twice as many subjects as it has
                terms.
            baseline: the action that the others are compared with; by default the first.
            cluster: an extra field of the context, such as a clinic, whose subjects may be alike.
            reward: the column of the outcome.

        Returns:
            `Effects`, whose `summary()` has estimates and 95% intervals.
        """
        from posterity.offline.effects import effects

        design, table = self._design, analysis.table_to_analyse(self.export())
        units = table["subject"].nunique() if cluster is None else 0
        return effects(
            table,
            reward=reward,
            by=by,
            adjust=analysis.adjusted_for(design, units) if adjust is None else adjust,
            baseline=design.space.actions[0] if baseline is None else baseline,
            cluster=cluster,
            **analysis.effects_options(design),
        )

    def fit(
        self,
        objective: Objective | None = None,
        *,
        state: Columns | None = None,
        adjust: Columns | None = None,
        reward: str | Callable[..., ArrayLike] | None = None,
        reward_table: TableLike | None = None,
        time: str | None = None,
        max_gap: float | None = None,
        next_state: Columns | None = None,
        terminal_states: Label | Sequence[Label] | None = None,
        bins: "Bins | None" = None,
        states: LabelSet | None = None,
        actions: LabelSet | None = None,
        allowed: "Allowed | None" = None,
        cluster: Columns | None = None,
        baseline: "Side | None" = None,
        policy: PolicyLike | TableLike | None = None,
        prior: "Prior | Literal['linear', 'gp'] | None" = None,
        lags: int | None = None,
        inputs: Columns | None = None,
        estimator: "Estimator | Literal['tabular', 'covariates'] | None" = None,
        draws: int | None = None,
        seed: int = 0,
        jobs: int | None = None,
    ) -> "Fit":
        """Learn a policy from the study, and say whether it beats what the study did.

        This is `fit` on the export, with the study's actions, probabilities, availability and any
        linear model. A reward after the deadline counts as missing. The arguments are `fit`'s.

        Args:
            objective: by default the study's. With a context it is the total reward of a subject's
                `decisions`, or of as many as a quarter of the subjects have had.
            state: what the policy may look at; by default the state, or the whole context.

        Returns:
            A `Fit`.
        """
        given = {name: value for name, value in locals().items() if value is not None}
        from posterity.offline.fit import fit

        del given["self"]
        table = analysis.table_to_analyse(self.export())
        result = fit(table, **analysis.fit_options(self._design, table, given))
        result._study_file = self.path
        return result

    def audit(self) -> Audit:
        """Verify that each action follows from the seed and the design, and no record has changed.

        Returns:
            The faults found. It is true if there are none.
        """
        with self._store.snapshot() as database:
            return audit(database, self._design)

    def backup(self, path: PathLike, *, force: bool = False) -> None:
        """Copy the study to a file, safely even while others write to it.

        It replaces only an earlier, unused backup of this study, unless `force` is true.
        """
        self._store.back_up(path, force)

    def _policy(self, database: Database, version: Version) -> Policy:
        if self._loaded is None or self._loaded.version != version:
            self._loaded = Policy.read(database, self._design, version)
        return self._loaded

    def __reduce__(self) -> tuple[Any, ...]:
        if self.path is None:
            raise InputError("A study in memory belongs to one process. Save it with backup.")
        return type(self), (self.path,)

    def __repr__(self) -> str:
        return f"Study({self.path and str(self.path)!r}, {self._design.space})"
