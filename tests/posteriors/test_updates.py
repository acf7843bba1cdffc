from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import posterity as po
from posterity.mdp.trajectories import Transition
from posterity.posteriors.counts import MEAN, SQUARES

STATES = 12
ROWS = st.lists(
    st.tuples(
        st.integers(0, 1),
        st.integers(0, 1),
        st.floats(-5, 5),
        st.integers(0, STATES - 1),
        st.booleans(),
    ),
    min_size=1,
    max_size=40,
)


def fresh(states=STATES, actions=2, **options):
    return po.Posterior(states, actions, rewards="normal-gamma", reward_range=(0, 1), **options)


def counted(counts):
    return {(pair, outcome): count for pair, outcome, count in counts.listed().tolist()}


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(ROWS)
def test_a_batch_equals_its_rows_one_by_one(rows):
    batch, single, stepped = fresh(), fresh(), fresh().counts
    batch.update(*zip(*rows, strict=True))
    for row in rows:
        single.update(*row)
        stepped.update(Transition(*row, False))
    expected_counts = Counter(
        (2 * s + a, STATES if ends else after) for s, a, _, after, ends in rows
    )
    for counts in (batch.counts, single.counts, stepped):
        assert counted(counts) == expected_counts
        for pair, _ in expected_counts:
            rewards = [reward for s, a, reward, *_ in rows if 2 * s + a == pair]
            expected = [np.mean(rewards), len(rewards) * np.var(rewards)]
            assert counts.pairs[pair, [MEAN, SQUARES]] == pytest.approx(expected, abs=1e-9)
    assert batch.transitions == single.transitions == batch.visits.sum() == len(rows)


def test_counts_grow_with_the_transitions_seen():
    counts, rng = fresh(100, 1).counts, np.random.default_rng(0)
    room, moves = len(counts.entries), rng.integers(100, size=(6000, 2)).tolist()
    for state, after in moves:
        if counts.update(Transition(state, 0, 0.0, after, False, False)):
            counts = counts.with_room()
    assert counted(counts) == Counter(map(tuple, moves))
    assert room < len(counted(counts)) < len(counts.entries) <= 2 * len(moves)


@pytest.mark.parametrize(("last_ends", "value"), [(False, 10), (True, 2.5)])
def test_the_end_of_follow_up_is_not_termination(last_ends, value):
    posterior = po.Posterior(1, 1, rewards=[[1]], prior=po.Dirichlet(1e-9))
    posterior.update([0] * 3, [0] * 3, [1] * 3, [0] * 3, [False, False, last_ends])
    stay = posterior.sample(20_000, rng=0).transitions[:, 0, 0, 0].mean()
    assert 1 / (1 - 0.9 * stay) == pytest.approx(value, rel=0.02)


def test_draws_keep_the_labels_and_follow_the_seed():
    posterior = fresh(["low", "high"], ["wait", "nudge"])
    posterior.update("high", "wait", 1.0, "low")
    first, again, other = (posterior.sample(rng=seed) for seed in (1, 1, 2))
    assert posterior.visits.tolist() == [[0, 0], [1, 0]]
    assert (first.states, first.actions) == (["low", "high"], ["wait", "nudge"])
    assert (first.transitions == again.transitions).all()
    assert (first.transitions != other.transitions).any()


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (([0, 9], [0, 0], [0, 0], [0, 0]), "Unknown state 9"),
        (([0, 0], [0, 0], [0, 0], [0, -1]), "Unknown state -1"),
        (([0, 0], [0, 0], [0, np.nan], [0, 0]), "finite"),
        (([0, 0], [0], [0, 0], [0, 0]), "same length"),
        (([0, 1], [0, 1], [0, 0], [0, 0]), "Not allowed: state 1, action 1"),
        (([0, 0], [0, 0], [0, 0], [0, 1]), "rules out going from state 0, action 0 to 1"),
    ],
)
def test_nothing_is_learned_from_a_bad_batch(columns, message):
    prior = po.Dirichlet(possible=np.tile([1, 0], (2, 2, 1)))
    posterior = fresh(2, 2, allowed=[[1, 1], [1, 0]], prior=prior)
    with pytest.raises(po.InputError, match=message):
        posterior.update(*columns)
    assert posterior.transitions == 0
