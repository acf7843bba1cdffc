"""The bridge from a study to its agent, which does all the learning."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from posterity.agents.registry import recipe
from posterity.io.specification import decode_options
from posterity.mdp.task import Task, checked_range
from posterity.posteriors.counts import (
    STEPS,
    STORED_PARTS,
    Counts,
    counts_to_arrays,
    no_counts,
)
from posterity.study.design import Design
from posterity.study.outcomes import News, endings_are_real, without_time_limit
from posterity.study.states import FiniteStates
from posterity.study.store import Arrays


class Learned(NamedTuple):
    plans: Arrays  # from which `States.chance_best` answers
    memory: Arrays
    transitions: int


def stored_recipe(design: Design) -> Any:
    agent = design.document["agent"]
    return recipe(agent["name"], **decode_options(agent["options"], design.arrays, {}))


def finite_task(design: Design) -> Task:
    assert isinstance(design.states, FiniteStates)
    bounds = checked_range(design.document["reward_range"])
    return Task(design.states.space, design.objective, bounds)


def learn_finite(design: Design, news: News, rng: np.random.Generator) -> Learned:
    task = finite_task(design)
    own, endings = _with_news(no_counts(task), design, news)
    pilot = [design.arrays.get(f"pilot.{part}") for part in STORED_PARTS]
    counts = own if pilot[0] is None else own.with_batch(*pilot)  # type: ignore[arg-type]
    learner: Any = stored_recipe(design).learned_from(task, counts_to_arrays(counts))
    shares = learner.plan_frequencies(design.document["draws"], rng)
    plans = {"chance_best": shares[:, : len(task.space.states)], "visits": counts.visits()}
    return Learned(plans, counts_to_arrays(own) | endings, int(counts.totals[STEPS]))


def _with_news(counts: Counts, design: Design, news: News) -> tuple[Counts, Arrays]:
    """Also return, for as long as endings may be only the time limit, the states that recur."""
    rows, known = news.transitions(), news.memory.get("recurs")
    endings: Arrays = {}
    if (known is not None or not news.memory) and not endings_are_real(rows, design.horizon):
        recurs = np.zeros(len(counts.terminal), bool) if known is None else known.copy()
        recurs[[state for state, *_, step in rows if step < design.horizon - 1]] = True
        endings["recurs"] = recurs

    if known is not None and not np.array_equal(known, endings.get("recurs", ())):
        rows = replace(news, since=0).transitions()  # earlier endings now mean something else
    elif news.memory:
        counts, recounted = _remembered(counts, news)
        rows += recounted
    kept = without_time_limit(rows, design, recurs.__getitem__) if endings else rows
    return counts.with_transitions(*_columns(design, kept)), endings


def _remembered(counts: Counts, news: News) -> tuple[Counts, list[Any]]:
    """A pair with a correction comes back as rows: subtracting a wild reward would lose digits."""
    listed, means, squares = (news.memory[part] for part in STORED_PARTS)
    is_kept, rows = np.ones(len(means), bool), []
    for state, action in news.corrected_pairs():
        is_kept[state * counts.actions + action] = False
        rows += news.earlier_transitions(state, action)
    kept = listed[is_kept[listed[:, 0]]], means * is_kept, squares * is_kept
    return counts.with_batch(*kept), rows


def _columns(design: Design, rows: Iterable[Any]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    states = design.states
    assert isinstance(states, FiniteStates)
    pairs, outcomes, rewards = [], [], []
    for state, action, reward, next_state, terminated, _ in rows:
        pairs.append(state * len(states.actions) + action)
        outcomes.append(states.outcome(next_state, terminated))
        rewards.append(reward)
    return np.array(pairs, np.int64), np.array(outcomes, np.int64), np.array(rewards, float)
