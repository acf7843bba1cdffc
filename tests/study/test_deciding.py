import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from scipy import optimize, stats

import posterity as po
from posterity.io.logs.reader import read_log
from posterity.io.logs.reading import Reading
from posterity.study.assignment import drawn_action, limited

SHARE = st.sampled_from([0.0, 0.05, 0.25, 0.5, 1.0]) | st.floats(0.001, 1)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.tuples(SHARE, SHARE, SHARE), min_size=2, max_size=5))
def test_limits_hold_exactly_and_probabilities_sum_to_one(rows):
    weights, floor, ceiling = np.array(rows).T
    floor = np.minimum(floor / len(rows), ceiling)
    assume(weights.sum() > 0 and ceiling.sum() >= 1)
    result = limited(weights / weights.sum(), floor, ceiling)
    assert ((floor <= result) & (result <= ceiling)).all()
    assert result.sum() == pytest.approx(1, abs=1e-14)


def test_limited_probabilities_are_the_nearest_within_the_limits():
    shares = np.array([0.7, 0.2, 0.09, 0.01])
    nearest = optimize.minimize(
        lambda p: stats.entropy(p, shares),
        np.full(4, 0.25),
        bounds=[(0.05, 0.6)] * 4,
        constraints={"type": "eq", "fun": lambda p: p.sum() - 1},
        tol=1e-12,
    )
    assert limited(shares, np.full(4, 0.05), np.full(4, 0.6)) == pytest.approx(nearest.x, abs=1e-5)


def test_an_action_with_no_probability_is_never_drawn():
    assert drawn_action([0, 0.1, 0.7, 0.2, 0], 0.0) == 1
    assert drawn_action([0, 0.1, 0.7, 0.2, 0], 1 - 2**-53) == 3


@pytest.mark.slow
def test_logged_probabilities_match_frequencies_and_keep_to_the_limits(create):
    study, rng = create(actions=3, floor=0.1, ceiling={0: 0.7}), np.random.default_rng(0)
    made = []
    for key in range(1500):
        made.append(decision := study.decide(key, key % 30, ["low", "high"][key % 2]))
        if key < 150:
            study.record(key, float(rng.random() < (0.9, 0.3, 0.1)[decision.action]), "low")
    chances = np.array([list(decision.probabilities.values()) for decision in made])
    taken = np.eye(3)[[decision.action for decision in made]]
    assert (chances.min(), chances[:, 0].max()) == (0.1, 0.7)
    assert (study.export()["probability"] == (chances * taken).sum(axis=1)).all()
    errors = (taken - chances).sum(axis=0) / np.sqrt((chances * (1 - chances)).sum(axis=0))
    assert np.abs(errors).max() < 3.5
    assert study.audit()


@pytest.mark.slow
def test_probabilities_are_thompsons_mixed_with_exploration(create):
    study = create(states=1, objective=po.Horizon(1), rewards="beta", exploration=0.2, draws=5000)
    counts = {"wait": [1, 1], "nudge": [1, 1]}
    for key in range(12):
        action = study.decide(key, key, 0).action
        study.record(key, won := key % 3 == 0)
        counts[action][not won] += 1
    study.update()
    wait, nudge = (stats.beta(*counts[action]) for action in counts)
    expected = 0.8 * nudge.expect(wait.cdf) + 0.1
    assert study.decide("new", 0, 0).probabilities["nudge"] == pytest.approx(expected, abs=0.02)


def test_a_key_keeps_its_answer_and_its_contents(create):
    study = create()
    first = study.decide("k", "p1", "low")
    study.record("k", 1.0, "high")
    study.update()
    assert po.Study(study.path).decide("k", "p1", "low") == first
    for other in (("p2", "low"), ("p1", "high")):
        with pytest.raises(po.InputError, match="already used"):
            study.decide("k", *other)
    assert len(study.export()) == 1


def test_assignments_follow_the_seed_and_not_the_keys_alone(create):
    def actions(name, seed):
        study = create(name, seed=seed)
        return [study.decide(key, key, "low").action for key in range(50)]

    assert actions("a", 3) == actions("b", 3)
    assert actions("c", None) != actions("d", None)


def test_steps_follow_each_subject_through_the_horizon(create):
    study = create(objective=po.Horizon(3), states=["low", "high", "well"], terminal=["well"])
    assert [study.decide(key, "p1", "low").step for key in range(5)] == [0, 1, 2, 0, 1]
    assert study.decide("other", "p2", "low").step == 0
    assert study.record(4, 1.0, "well").terminated
    assert study.decide(5, "p1", "low").step == 0
    assert study.decide(6, "p1", "low", step=2).step == 2
    with pytest.raises(po.InputError, match="already used"):
        study.decide(6, "p1", "low", step=1)
    with pytest.raises(po.InputError, match="terminal"):
        study.decide(7, "p1", "well")


def test_the_policy_depends_on_the_step(create):
    """A nudge costs now and pays later, so it is wrong at the last step."""
    moves = np.zeros((2, 2, 2))
    moves[:, 0, 0] = moves[:, 1, 1] = 1
    known = {"prior": po.Dirichlet(possible=moves), "rewards": [[0.1, 0], [1, 0]]}
    study = create(objective=po.Horizon(2), exploration=0, **known)
    assert [study.decide(key, "p1", "low").action for key in range(2)] == ["nudge", "wait"]
    with pytest.raises(po.InputError, match="rules out"):
        study.record(0, 0.0, "low")


def test_only_allowed_actions_are_assigned(create):
    study = create(allowed={"high": "wait"}, floor=0.2, ceiling=0.8)
    assert study.decide("k", "p1", "high").probabilities == {"wait": 1.0, "nudge": 0.0}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"floor": 0.6}, "add up to more"),
        ({"ceiling": 0.4}, "add up to less"),
        ({"floor": {"call": 0.1}}, "Unknown action"),
        ({"allowed": {"hihg": ["wait"]}}, "Unknown state"),
        ({"states": ["low", "Low"]}, "read as one"),
        ({"states": ["low", None]}, "text or a number"),
        ({"draws": 100}, "at least 500"),
        ({"agent": "ucrl2"}, "no posterior"),
        ({"exploration": lambda t: 0.1}, "no code"),
        ({"update_every": "daily"}, "auto, manual"),
        ({"reward_range": None}, "reward_range"),
    ],
)
def test_bad_settings_leave_no_file(create, tmp_path, changes, message):
    with pytest.raises(po.InputError, match=message):
        create(**changes)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "request_",
    [("", "p", "low"), ("k", None, "low"), ("k", "P1", "low"), ("k", "p", "mid"), ("k", "p", None)],
)
def test_a_bad_request_stores_nothing(create, request_):
    study = create(states=["low", "None"])
    study.decide("first", "p1", "low")
    with pytest.raises(po.InputError):
        study.decide(*request_)
    assert (study.status()["decisions"], study.status()["subjects"]) == (1, 1)


@pytest.mark.parametrize(("first", "second"), [("1", "1.0"), ("-2,00", -2), ("3.0", "3.00")])
def test_subjects_that_fit_takes_for_one_cannot_both_enrol(create, first, second):
    study = create()
    for key, subject in enumerate([first, first, "1.5", "01", "p1", "p1.0"]):
        study.decide(key, subject, "low")
        study.record(key, 1.0, "low")
    with pytest.raises(po.InputError, match="take them for one"):
        study.decide("other", second, "low")
    subjects = read_log(study.export(), Reading()).trajectories.subjects
    assert len(set(subjects)) == study.status()["subjects"] == 5
