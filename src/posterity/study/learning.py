"""Making the next version of the posterior, without holding up those who write meanwhile.

The study's agent does the learning. This module hands it the outcomes as `Trajectories`, and turns
its draws into plans: arrays from which `Policy` answers without any compiled code.
"""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from importlib import metadata
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from posterity._core.errors import ConvergenceError
from posterity._core.randomness import stream
from posterity.agents.cohort import planned_draws
from posterity.agents.exploration import Exploration
from posterity.agents.registry import from_format_1, recipe
from posterity.io.specification import decode_options
from posterity.mdp.trajectories import Trajectories
from posterity.posteriors.counts import STEPS, STORED_PARTS, Counts, counts_to_arrays, no_counts
from posterity.posteriors.mixed.prior import MixedEffects
from posterity.posteriors.tabular import EXACT, drawn_matrix
from posterity.solvers.fitted_values import plan_index
from posterity.study.assignment import Progress, Version
from posterity.study.design import Design
from posterity.study.outcomes import is_whole
from posterity.study.store import Arrays, Database, Store, insert, now, packed, single, unpacked
from posterity.study.tables import probability_rows

_CHUNK = 4000  # outcomes read in one transaction, which writers must wait for
_STEPS_CHUNK = 1000  # the same where every update reads every step, so that they often do wait
_IMPUTATIONS = 50
_RELEASE = metadata.version("posterity")


class Draft(NamedTuple):
    """A version with its plans, and the `memory` that the next update goes on from."""

    version: Version
    plans: Arrays
    memory: Arrays


def update(store: Store, design: Design, wanted: int) -> Version:
    """A version that knows the outcomes up to `wanted`, whichever process made it."""
    while True:
        version, plans, memory = next_draft(store, design)
        blobs = packed(plans, compress=design.is_finite), packed(memory, compress=False)
        with store.writing() as database:
            latest = Progress.read(database).version
            if version.id == latest.id + 1 and version.last_outcome > latest.last_outcome:
                write_version(database, design, latest := version, *blobs)
        if latest is version:
            trim_plans(store, design, [version.id - 1])
        if latest.last_outcome >= wanted:
            return latest


def write_version(
    database: Database, design: Design, version: Version, plans: bytes, memory: bytes
) -> None:
    """Put a version in force."""
    if not design.keeps_plans:
        database.execute("DELETE FROM plans")
    insert(database, "versions", *version)
    insert(database, "plans", version.id, plans)
    database.execute("DELETE FROM memory")
    insert(database, "memory", memory)
    database.execute("UPDATE progress SET failed_outcome = NULL, failure = NULL")


def trim_plans(store: Store, design: Design, versions: Iterable[int]) -> None:
    """Of past versions' estimates for each subject, keep only those that a decision used.

    An audit needs no others. So the file grows only with the decisions, and an erased subject's
    estimates go.
    """
    if not design.has_context:
        return
    for version in versions:
        with store.reading() as database:
            stored = single(database, "SELECT arrays FROM plans WHERE version = ?", version)
            query = "SELECT subject FROM decisions WHERE version = ? AND dose IS NOT NULL"
            used = [subject for (subject,) in database.execute(query, [version])]
        plans = unpacked(stored)
        rows = len(plans["means"]) - 1  # the last is for a new subject
        unused = np.setdiff1d(np.arange(rows), used)
        if plans["variances"][unused].any():
            plans["means"][unused] = plans["variances"][unused] = 0
            trimmed = packed(plans)
            with store.writing() as database:
                query = "UPDATE plans SET arrays = ? WHERE version = ? AND arrays = ?"
                database.execute(query, [trimmed, version, stored])


def next_draft(store: Store, design: Design) -> Draft:
    """The next version, from every outcome so far. Nothing is written."""
    with store.reading() as database:
        progress, memory = Progress.read(database), single(database, "SELECT arrays FROM memory")
        since = progress.version.last_outcome
        if single(database, "SELECT 1 FROM withdrawals WHERE erasure > ?", since):
            since = 0  # what is remembered includes someone who has been erased
    news = News(store, design, unpacked(memory) if since else {}, since, progress.last_outcome)
    return draft(news, progress.version.id + 1)


def draft(news: "News", number: int) -> Draft:
    """Version `number`. This is the slow part, and the only one that needs compiled code."""
    design = news.design
    learn = _learn_finite if design.is_finite else _learn_linear
    learn = _learn_context if design.has_context else learn
    plans, memory, transitions = learn(news, stream(design.seed, number))
    if any(np.isnan(plan).any() for plan in plans.values()):
        raise ConvergenceError(
            "The update gave values that are not finite, so it was not used. Check for extreme "
            "rewards or states."
        )
    [rate] = Exploration.of(design.document["exploration"]).rates(transitions + 1, 1).tolist()
    return Draft(Version(number, news.until, transitions, rate, _RELEASE, now()), plans, memory)


def stored_agent(design: Design) -> Any:
    """The `AgentSpec` that the study was created with.

    Its draws take no shortcuts, as in the first format: they give probabilities, and not one plan.
    """
    agent = design.document["agent"]
    options = decode_options(agent["options"], design.arrays, {})
    return from_format_1(recipe(agent["name"], **options))


@dataclass(frozen=True)
class News:
    """The outcomes after `since`, up to `until`, and the `memory` of those before.

    A step has the action that was delivered. Without a context, steps at which the subject was
    unavailable are left out, since they could differ from the others in more than their action.
    """

    store: Store
    design: Design
    memory: Arrays
    since: int = 0
    until: int = 0

    def steps(self) -> Trajectories:
        """The whole ones that are new. A next state that an ending hid is −1, or NaN."""
        condition = f"{is_whole(self.design)} AND o.id > :first AND o.id <= :last"
        parts = [
            self._standing(condition, first=first, last=min(first + _CHUNK, self.until))
            for first in range(self.since, self.until + 1, _CHUNK)
        ]
        return Trajectories.joined(parts)

    def censored_steps(self) -> Trajectories:
        """All those that did not end their episode, but whose next state was lost to dropout."""
        return self._standing(
            """o.dropout AND o.id <= :until AND reward IS NOT NULL AND next_state IS NULL
            AND NOT terminated AND NOT late"""
        )

    def earlier_steps(self, state: int, action: int) -> Trajectories:
        """The whole ones of a finite state and action, that came before and still stand."""
        pair = f"{is_whole(self.design)} AND typeof(state) = 'integer' AND state = :s"
        # Two queries, so that each has an index.
        ways = "action = :a AND delivered IS NULL", "delivered = :a AND +state = state"
        parts = (f"{pair} AND {way} AND +o.id <= :since" for way in ways)
        return Trajectories.joined([self._standing(part, s=state, a=action) for part in parts])

    def corrected_pairs(self) -> list[tuple[int, int]]:
        """The finite states and actions of remembered steps that have been corrected."""
        return self._rows(
            """SELECT DISTINCT state, coalesce(old.delivered, action) FROM outcomes o
            JOIN outcomes old ON old.id = o.replaces JOIN decisions d ON d.id = o.decision
            WHERE o.id > :since AND o.id <= :until AND o.replaces <= :since ORDER BY 1, 2"""
        )

    def every_step(self) -> Trajectories:
        """With a context: all the decisions, for each adds to a dose. A missing reward is NaN."""
        query = """SELECT state, coalesce(delivered, action), iif(late, NULL, reward), subject,
                step, probabilities
            FROM decisions d LEFT JOIN outcomes o
                ON o.id = (SELECT max(id) FROM outcomes WHERE decision = d.id AND id <= :until)
            WHERE d.id > :first AND d.id <= :first + :size"""
        [(last,)] = self._rows("SELECT last_decision FROM progress")
        parts = []
        for first in range(0, last + 1, _STEPS_CHUNK):
            rows = self._rows(query, first=first, size=_STEPS_CHUNK)
            states, actions, rewards, subjects, steps, chances = _columns(rows, 6)
            contexts = self.design.encoded(states)
            taken = np.array(actions, np.int64), np.array(rewards, float)
            parts.append(
                Trajectories(
                    self.design.space,
                    contexts,
                    *taken,
                    contexts,
                    np.zeros(len(rows), bool),
                    subjects=np.array(subjects, np.int64),
                    steps=np.array(steps, np.int64),
                    action_probabilities=probability_rows(self.design, chances),
                )
            )
        return Trajectories.joined(parts)

    def _standing(self, condition: str, **values: int) -> Trajectories:
        rows = self._rows(
            f"""SELECT state, coalesce(delivered, action), reward, next_state, terminated, step
            FROM outcomes o JOIN decisions d ON d.id = o.decision
            WHERE {condition} AND source != 'unavailable' AND NOT EXISTS (
                SELECT 1 FROM outcomes WHERE decision = o.decision AND id > o.id AND id <= :until
            )""",
            **values,
        )
        states, actions, rewards, after, ends, steps = _columns(rows, 6)
        return Trajectories(
            self.design.space,
            self.design.encoded(states),
            np.array(actions, np.int64),
            np.array(rewards, float),
            self.design.encoded(after, is_next=True),
            np.array(ends, bool),
            steps=np.array(steps, np.int64),
        )

    def _rows(self, query: str, **values: int) -> list[Any]:
        with self.store.reading() as database:
            values |= {"since": self.since, "until": self.until}
            return database.execute(query, values).fetchall()


def _columns(rows: list[Any], width: int) -> list[Any]:
    return [list(map(itemgetter(at), rows)) for at in range(width)]


def _learn_context(news: News, rng: np.random.Generator) -> tuple[Arrays, Arrays, int]:
    posterior = MixedEffects(**news.design.document["prior"]).posterior(news.design.task)
    posterior.add(news.every_step())
    return posterior.allocation().to_arrays(), {}, posterior.transitions


def _endings_are_real(steps: Trajectories, horizon: int) -> bool:
    """Whether `terminated` is more than a mark on every last step of a horizon."""
    return horizon <= 1 or bool(np.any((steps.steps == horizon - 1) & ~steps.terminated))


def _learn_finite(news: News, rng: np.random.Generator) -> tuple[Arrays, Arrays, int]:
    design, agent = news.design, stored_agent(news.design)
    own, endings = _counted(news)
    pilot: Any = [design.arrays.get(f"pilot.{part}") for part in STORED_PARTS]
    counts = own if pilot[0] is None else own.with_batch(*pilot)

    def frequencies(seen: Counts, draws: int) -> np.ndarray:
        learner = agent.learned_from(design.task, counts_to_arrays(seen))
        return learner.plan_frequencies(draws, rng)[:, : len(design.space.states)]

    draws, censored = design.document["draws"], news.censored_steps()
    if endings:
        censored = censored.rows(censored.steps != design.horizon - 1)
    if censored.size:
        posterior = agent.posterior(design.task)
        posterior.restore(counts_to_arrays(counts))
        running, whole, shares = posterior.running(EXACT), counts, np.zeros(())
        for batch in np.array_split(np.arange(draws), _IMPUTATIONS):
            counts = whole.with_steps(_imputed(censored, drawn_matrix(running.sample(rng)), rng))
            shares = shares + frequencies(counts, len(batch)) * (len(batch) / draws)
    else:
        shares = frequencies(counts, draws)
    plans = {"chance_best": shares, "visits": counts.visits()}
    return plans, counts_to_arrays(own) | endings, int(counts.totals[STEPS])


def _imputed(censored: Trajectories, transitions: Any, rng: np.random.Generator) -> Trajectories:
    """The steps with next states from a drawn model, given that they did not end the episode.

    Leaving them out would overstate the risk of ending, since endings need no next state and are
    all kept. Under a Dirichlet prior, averaging over such imputations gives the exact posterior.
    """
    pairs, row_of = np.unique(censored.pairs, return_inverse=True)
    live = np.flatnonzero(~censored.space.terminal)
    rows = sparse.csr_array(transitions[pairs][:, live])
    rows.eliminate_zeros()
    lengths = np.diff(rows.indptr)
    # Each row is scaled to 1, so that one running total serves for drawing from all of them.
    totals = (rows.data / np.repeat(rows.sum(axis=1), lengths)).cumsum()
    is_possible = lengths[row_of] > 0
    row_of = row_of[is_possible]
    places = totals.searchsorted((lengths > 0).cumsum()[row_of] - rng.random(len(row_of)))
    places = places.clip(rows.indptr[row_of], rows.indptr[row_of + 1] - 1)
    return replace(censored.rows(is_possible), next_states=live[rows.indices[places]])


def _counted(news: News) -> tuple[Counts, Arrays]:
    """The study's own counts and, while endings may be only the time limit, the states that recur.

    An ending at the last step is then no risk at earlier steps, as `fit` also takes it. One that
    hides its next state is left out if its state recurs, at steps before the last.
    """
    design, counts, known = news.design, no_counts(news.design.task), news.memory.get("recurs")
    steps, last, endings = news.steps(), design.horizon - 1, {}
    if (known is not None or not news.memory) and not _endings_are_real(steps, design.horizon):
        recurs = np.zeros(len(counts.terminal), bool) if known is None else known.copy()
        recurs[steps.states[steps.steps != last]] = True
        endings["recurs"] = recurs

    if known is not None and not np.array_equal(known, endings.get("recurs", ())):
        steps = replace(news, since=0).steps()  # earlier endings now mean something else
    elif news.memory:
        counts, recounted = _remembered(counts, news)
        steps = Trajectories.joined([steps, *recounted])
    if endings:
        is_last, is_hidden = steps.steps == last, steps.next_states < 0
        ends = np.where(is_last & ~is_hidden, counts.terminal[steps.next_states], steps.terminated)
        steps = replace(steps, terminated=ends).rows(~(is_last & is_hidden & recurs[steps.states]))
    return counts.with_steps(steps), endings


def _remembered(counts: Counts, news: News) -> tuple[Counts, list[Trajectories]]:
    """A pair with a correction comes back as steps: subtracting a wild reward would lose digits."""
    listed, means, squares = (news.memory[part] for part in STORED_PARTS)
    is_kept, recounted = np.ones(len(means), bool), []
    for state, action in news.corrected_pairs():
        is_kept[state * counts.actions + action] = False
        recounted.append(news.earlier_steps(state, action))
    kept = listed[is_kept[listed[:, 0]]], means * is_kept, squares * is_kept
    return counts.with_batch(*kept), recounted


def _learn_linear(news: News, rng: np.random.Generator) -> tuple[Arrays, Arrays, int]:
    """The agent plans where subjects have been, so it is given every step each time."""
    design = news.design
    learner = stored_agent(design).learned_from(design.task, None)
    posterior, rule = learner.posterior, learner.rule
    if "pilot" in design.document:
        posterior.add(Trajectories.from_arrays(design.space, design.arrays, "pilot."))
    posterior.add(_continuous_steps(news))
    if not (posterior.transitions and posterior.is_ready):
        return {}, {}, posterior.transitions

    planned = planned_draws(posterior, rule.objective, rule.planner, posterior.seen.states, rng)
    central: Any = next(planned)[1]
    steps, count = range(max(design.horizon, 1)), len(central.coefficients)
    by_step = [plan_index(design.horizon, step, count) for step in steps]
    drawn: Any = itertools.islice(planned, design.document["draws"])
    coefficients = np.stack([policy.coefficients[by_step] for _, policy in drawn], axis=1)
    plans = {"coefficients": coefficients, **central.approximator.basis._asdict()}
    return plans, {}, posterior.transitions


def _continuous_steps(news: News) -> Trajectories:
    """A censored step keeps NaN as its next state: it tells of rewards and endings, not moves."""
    design, whole = news.design, replace(news, since=0).steps()
    steps = Trajectories.joined([whole, news.censored_steps()])
    if not _endings_are_real(whole, design.horizon):
        is_last, is_hidden = steps.steps == design.horizon - 1, np.isnan(steps.next_states[:, 0])
        steps = replace(steps, terminated=steps.terminated & ~is_last).rows(~(is_last & is_hidden))
    # As in a log, an ending that names no state leaves the variables as they were.
    values, is_unnamed = steps.next_states, np.isnan(steps.next_states) & steps.terminated[:, None]
    values = np.where(is_unnamed, steps.states[:, : values.shape[1]], values)
    return replace(steps, next_states=design.space.advance(steps.states, steps.actions, values))
