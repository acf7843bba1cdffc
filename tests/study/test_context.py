import contextlib
import pickle
import sqlite3

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import posterity as po
from posterity.posteriors.mixed.allocation import DECAYS, Allocation
from posterity.study.store import packed, unpacked

DESIGN = {
    "context": {"steps": "number", "place": ["home", "work"]},
    "actions": ["wait", "nudge"],
    "decisions": 40,
    "update_every": "manual",
    "seed": 0,
}
HOME = {"steps": 1.0, "place": "home"}


def run_days(study, days, people=12):
    """A nudge helps at home and harms at work."""
    rng = np.random.default_rng(0)
    for day in range(days):
        for person in range(people):
            place, steps = rng.choice(["home", "work"]), rng.normal()
            context = {"steps": None if rng.random() < 0.2 else steps, "place": place}
            key, who = f"person{person}-day{day}", f"person{person}"
            decision = study.decide(key, who, context, available=rng.random() < 0.9)
            effect = (decision.action == "nudge") * (1 if place == "home" else -1)
            study.record(key, rng.normal(steps / 2 + effect))
        if day % 5 == 4:
            study.update()
    return study


def rows(study, query):
    with study._store.reading() as database:
        return database.execute(query).fetchall()


def test_it_learns_where_to_treat_and_memory_agrees_with_a_file(tmp_path, create):
    stored = run_days(po.Study.create(tmp_path / "s.db", **DESIGN), 20)
    held = run_days(po.Study.create(None, **DESIGN), 20)
    tables = (study.export().drop(columns="decided_at") for study in (stored, held))
    pd.testing.assert_frame_equal(*tables)
    for place, chance in (("home", 0.9), ("work", 0.1)):
        decision = held.decide(place, "new", {"place": place})
        assert decision.probabilities["nudge"] == pytest.approx(chance, abs=0.01)
        assert decision.state == {"steps": None, "place": place}
    held.backup(tmp_path / "copy.db")
    assert po.Study(tmp_path / "copy.db").audit().decisions == 242
    assert po.Study(tmp_path / "copy.db").audit()
    assert pickle.loads(pickle.dumps(stored)).audit()


def test_the_export_has_the_context_and_every_probability():
    study = po.Study.create(None, **DESIGN)
    study.decide("a", "p1", {"steps": np.nan, "place": "Work", "mood": 3, "key": "mine"})
    study.decide("b", "p1", {"steps": 2, "place": pd.NA}, available=False)
    study.record("b", 0.5, delivered="nudge")
    table = study.export().astype(object).where(pd.notna, None).to_dict("list")
    assert (table["steps"], table["place"]) == ([None, 2], ["work", None])
    assert (table["mood"], table["key"], table["key_"]) == ([3, None], ["a", "b"], ["mine", None])
    assert (table["probability_wait"], table["probability_nudge"]) == ([0.5, 1], [0.5, 0])
    assert (table["action"][1], table["delivered"][1]) == ("wait", "nudge")
    assert (study.status()["outcomes"], study.status()["missing"]) == (1, 1)


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 3), st.integers(0, 20), st.booleans()), max_size=12))
def test_a_dose_counts_what_was_delivered_however_late_that_is_heard(events):
    study, treated, step = po.Study.create(None, **DESIGN), {}, -1
    for gap, revised, was_nudged in events:
        step += gap
        due = sum((1 - DECAYS) * DECAYS ** (step - 1 - at) * was for at, was in treated.items())
        treated[step] = study.decide(step, "p1", HOME, step=step).action == "nudge"
        assert np.frombuffer(rows(study, "SELECT dose FROM decisions")[-1][0]) == pytest.approx(due)
        at = list(treated)[revised % len(treated)]
        study.record(at, delivered=DESIGN["actions"][was_nudged], restore=True)
        treated[at] = was_nudged


@pytest.mark.parametrize(("actions", "decisions"), [(2, 40), (["wait", "call", "nudge"], None)])
def test_a_live_decision_has_the_probabilities_that_the_model_gives_in_bulk(actions, decisions):
    study = run_days(
        po.Study.create(None, **DESIGN | {"actions": actions, "decisions": decisions}), 10
    )
    [*_, (plans,)] = rows(study, "SELECT arrays FROM plans")
    allocation, rng = Allocation.from_arrays(unpacked(plans)), np.random.default_rng(0)
    for _ in range(200):
        context = np.where(rng.random(2) < 0.2, np.nan, [3 * rng.normal(), rng.integers(2)])
        asked = *rng.integers([20, 60]).tolist(), context, rng.random(len(DECAYS)), 0.05
        [due] = allocation.probabilities(*(np.array([part]) for part in asked[:4]), 0.05)
        assert allocation.of_decision(*asked) == pytest.approx(due, abs=1e-12)


def test_an_audit_works_each_probability_out_again_from_its_version(tmp_path, create):
    study = run_days(po.Study.create(tmp_path / "s.db", **DESIGN), 11)
    plans = unpacked(rows(study, "SELECT arrays FROM plans WHERE version = 1")[0][0])
    plans["means"][3] *= -1
    with contextlib.closing(sqlite3.connect(study.path)) as database, database:
        database.execute("UPDATE plans SET arrays = ? WHERE version = 1", [packed(plans)])
    faults = study.audit().faults
    assert faults
    assert set(faults) <= {f"person2-day{day}" for day in range(5, 10)}


def test_erasure_leaves_no_estimate_of_the_subject_in_any_version():
    study = run_days(po.Study.create(None, **DESIGN), 16)
    study.withdraw("person2", erase=True)
    *past, latest = (unpacked(blob)["means"] for (blob,) in rows(study, "SELECT arrays FROM plans"))
    assert [(means[3].any(), means[4].any()) for means in past[1:]] == [(False, True)] * 3
    assert (latest[3] == latest[-1]).all()  # that of someone never seen
    assert study.audit()


def test_a_prior_mean_and_the_limits_shape_the_first_decision():
    prior = po.MixedEffects(mean={"nudge": 0.3}, sd={"nudge": 0.05})
    study = po.Study.create(None, **DESIGN, prior=prior, ceiling={"nudge": 0.7})
    assert study.decide("k", "p1", HOME).probabilities["nudge"] == pytest.approx(0.7)
    assert study.audit()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"states": 2}, "either the context or the states"),
        ({"context": {"steps": "float"}}, "list of categories"),
        ({"context": {"reward": "number"}}, "two columns"),
        ({"context": {}}, "by field"),
        ({"objective": po.Horizon(3)}, "no setting objective"),
        ({"flor": 0.1}, "no setting flor"),
        ({"prior": po.MixedEffects(mean={"call": 1})}, "Unknown term"),
        ({"decisions": 0}, "at least 1"),
    ],
)
def test_bad_settings_are_refused(changes, message):
    with pytest.raises(po.InputError, match=message):
        po.Study.create(None, **DESIGN | changes)


@pytest.mark.parametrize(
    ("context", "message"),
    [
        ({"step": 3, "place": "home"}, "lacks 'steps' but has 'step'"),
        ({"steps": "many"}, "steps must be a number"),
        ({"steps": np.inf}, "a number within"),
        ({"place": "gym"}, "Unknown place"),
        ([1, "home"], "as a dict"),
        (HOME | {"available": False}, "as an argument"),
        (HOME | {"diary": "x" * 20_000}, "at most 10,000"),
    ],
)
def test_a_bad_context_is_refused_and_enrols_nobody(context, message):
    study = po.Study.create(None, **DESIGN)
    with pytest.raises(po.InputError, match=message):
        study.decide("k", "p1", context)
    assert study.status()["subjects"] == 0


def test_text_cut_in_the_middle_of_an_emoji_can_be_exported():
    study = po.Study.create(None, **DESIGN)
    study.decide("key", "person", HOME | {"note": "café 🙂 \ud83d", "\ud83d": 1})
    assert "café 🙂 ?".encode() in study.export().to_csv().encode()
    assert study.audit()


@pytest.mark.parametrize("decisions", [40, None])
def test_a_timestamp_is_not_taken_for_a_step(decisions):
    study = po.Study.create(None, **DESIGN | {"decisions": decisions})
    with pytest.raises(po.InputError, match="step"):
        study.decide("key", "person", HOME, step=1_800_000_000)
    assert study.decide("key", "person", HOME, step=45).step == 45


def test_a_missing_reward_is_not_recorded():
    study = po.Study.create(None, **DESIGN)
    with pytest.raises(po.InputError, match="nothing to record"):
        study.record(study.decide("key", "person", HOME).key, None)


def test_status_is_blind_unless_asked(create):
    study = run_days(po.Study.create(None, **DESIGN), 10)
    assert study.status()["policy"] == []
    [first, second, *_] = study.status(policy=True)["policy"]
    due = study.decide("new", "new", first["state"], wait=False).probabilities
    assert {row["action"]: row["probability"] for row in (first, second)} == due
    assert create("open.db").status()["policy"]
    blind = create("blind.db", blind=True)
    assert not blind.status()["policy"]
    assert blind.status(policy=True)["policy"]
