"""Availability, burn-in, delivery, deadlines, wild rewards, withdrawal and fallbacks."""

from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd
import pytest

import posterity as po
from posterity.study import decisions, learning, outcomes


def transitions(study):
    """By action, in the first state."""
    study.update()
    return [row["transitions"] for row in study.status()["policy"][:2]]


def test_an_unavailable_subject_gets_the_first_action_and_is_not_learned_from(create):
    study = create(floor=0.3, allowed={"high": "nudge"})
    decision = study.decide("k", "p1", "low", available=False)
    assert (decision.action, decision.probability, decision.available) == ("wait", 1, False)
    assert study.decide("other", "p1", "high", available=False).action == "nudge"
    with pytest.raises(po.InputError, match="another availability"):
        study.decide("k", "p1", "low")
    study.record("k", 1.0, "low")
    assert transitions(study) == [0, 0]
    assert study.export()["available"].tolist() == [False, False]
    assert study.audit()


def test_each_subject_has_a_burn_in_of_their_own(create):
    study = create(actions=3, burn_in=2, burn_in_probabilities={0: 0.5})
    made = [study.decide(key, "early" if key < 3 else "late", "low") for key in range(4)]
    assert [each.source for each in made] == ["burn-in", "burn-in", "posterior", "burn-in"]
    assert made[0].probabilities == made[3].probabilities == {0: 0.5, 1: 0.25, 2: 0.25}
    assert study.audit()


def test_the_action_delivered_is_learned_from_whenever_it_is_heard(create):
    study = create(burn_in=9, burn_in_probabilities={"nudge": 1})
    for key in "abc":
        study.decide(key, "p1", "low")
    study.record("a", delivered="wait")
    assert study.record("a", 1.0, "low").status == "new"
    study.record("b", 1.0, "low")
    study.record("c", 1.0, "low")
    assert transitions(study) == [1, 2]
    assert study.record("b", delivered="wait").status == "corrected"
    assert study.record("b", 1.0, "low").status == "repeated"
    assert transitions(study) == [2, 1]
    assert study.export()["action"].tolist() == ["nudge"] * 3
    assert study.export()["delivered"].tolist() == ["wait", "wait", "nudge"]


def test_a_reward_after_the_deadline_is_kept_but_not_learned_from(create, monkeypatch):
    study = create(actions=1, deadline="36h")
    then = (datetime.now(UTC) - timedelta(hours=37)).isoformat(timespec="milliseconds")
    with monkeypatch.context() as past:
        past.setattr(decisions, "now", lambda: then)
        past.setattr(outcomes, "now", lambda: then)
        for key in ("punctual", "late", "never"):
            study.decide(key, key, "low")
        study.record("punctual", 0.0, "low")
    study.decide("pending", "p1", "low")
    assert not study.record("punctual", 1.0, "low").late
    assert study.record("late", 1.0, "low").late
    assert study.record("late", 0.5, "low").late
    assert transitions(study)[0] == 1
    assert [study.status()[name] for name in ("outcomes", "late", "overdue")] == [1, 1, 1]
    assert study.export().set_index("key").loc["late", ["reward", "late"]].tolist() == [0.5, True]


def test_a_code_for_missing_is_refused_but_noise_is_not(create):
    study, rng = create(actions=1, update_every="manual"), np.random.default_rng(0)
    for key, reward in enumerate(rng.normal(0.5, 3, 200)):
        study.decide(key, key, "low")
        if key % 50 == 0:
            with pytest.raises(po.InputError, match="far outside"):
                study.record(key, -999, "low")
        study.record(key, reward, "low")
    assert len(study.history()) == 200
    study.record(0, 500, "low", confirm=True)
    assert study.record(0, 500, "low").status == "repeated"


def test_a_pilot_with_a_code_for_missing_is_refused_until_the_code_is_named(create):
    pilot = pd.DataFrame({"state": "low", "action": "wait", "reward": [0, 1] * 10 + [-999]})
    settings = {"pilot": pilot, "objective": po.Horizon(1)}
    with pytest.raises(po.InputError, match="missing=-999"):
        create(**settings)
    assert create(**settings, pilot_columns={"missing": -999}).design["pilot"]["used"] == 20


def test_extra_fields_of_a_state_are_stored(create):
    finite, linear = create(), create("linear.db", states=po.Variables("x"))
    finite.decide("k", "p1", {"state": "low", "rain": np.float64(2.5), "tags": ["a"]})
    assert finite.export()[["state", "rain", "tags"]].iloc[0].tolist() == ["low", 2.5, '["a"]']
    linear.decide("k", "p1", {"x": 1, "site": "north"})
    linear.record("k", 0.0, {"x": 2, "site": "south"})
    assert linear.export()[["site", "next_site"]].iloc[0].tolist() == ["north", "south"]
    assert finite.audit()
    assert linear.audit()


@pytest.mark.slow
@pytest.mark.parametrize("columns", [{"adjust": "rain"}, {"state": ["state", "rain"]}])
def test_a_fit_can_use_extra_fields(create, columns):
    study, rng = create(update_every="manual"), np.random.default_rng(0)
    for who in range(400):
        decision = study.decide(who, who, {"state": "low", "rain": rng.choice(["dry", "wet"])})
        study.record(who, float(decision.action == "nudge"), terminated=True)
    assert study.fit(po.Horizon(1), draws=0, **columns).verdict == "better"


def test_a_subject_who_withdraws_gets_no_more_decisions(create):
    study = create()
    decision = study.decide("k", "p1", "low")
    study.withdraw("p1")
    study.withdraw("p1")
    with pytest.raises(po.InputError, match="withdrawn"):
        study.decide("next", "p1", "low")
    with pytest.raises(po.InputError, match="No subject"):
        study.withdraw("p2")
    assert study.decide("k", "p1", "low") == decision
    assert study.record("k", 1.0, "low").status == "new"
    assert study.status()["withdrawn"] == 1


def test_erasure_removes_every_byte_of_a_subject_and_the_audit_still_passes(create):
    study, secret = create(actions=1, update_every=7), 0.123456789
    for key in range(90):
        who = "subject-to-erase" if key % 3 == 2 else f"p{key % 3}"
        study.decide(f"{who}-{key}", who, {"state": "low", "note": f"{who}'s note"})
        study.record(f"{who}-{key}", secret if key % 3 == 2 else 1.0, "low")
    traces = b"subject-to-erase", np.array(secret, ">f8").tobytes()
    assert all(trace in study.path.read_bytes() for trace in traces)
    for _ in range(2):
        study.withdraw("subject-to-erase", erase=True)
    assert not any(trace in study.path.read_bytes() for trace in traces)
    assert study.status()["policy"][0]["transitions"] == 60
    assert [study.status()[name] for name in ("subjects", "erased", "decisions")] == [2, 1, 60]
    with pytest.raises(po.InputError, match="withdrawn"):  # as a late retry would
        study.decide("subject-to-erase-89", "subject-to-erase", "low")
    study.record(study.decide("new", "p1", "low").key, 1.0, "low")
    assert study.audit()


@pytest.mark.parametrize(("fallback", "source"), [(None, "stale"), ({"nudge": 0.25}, "fallback")])
def test_no_decision_fails_because_an_update_did(create, monkeypatch, caplog, fallback, source):
    study, attempts = create(fallback=fallback), []
    first = study.decide("first", "p1", "low")
    study.record("first", 1.0, "low")

    def failing(*arguments):
        attempts.append(arguments)
        raise FloatingPointError("a subject's data")

    with monkeypatch.context() as patch:
        patch.setattr(learning, "draft", failing)
        made = [study.decide(key, "p1", "low") for key in range(3)]
        assert len(attempts) == 1
        with pytest.raises(FloatingPointError):
            study.update()
    due = {"wait": 0.75, "nudge": 0.25} if fallback else first.probabilities
    assert [(d.source, d.fallback, d.probabilities) for d in made] == [(source, True, due)] * 3
    assert study.status()["update_failure"] == "FloatingPointError"
    assert "subject's data" not in caplog.text
    study.record(0, 1.0, "low")
    assert study.decide("after", "p1", "low").source == "posterior"
    assert (study.status()["fallbacks"], study.status()["update_failure"]) == (3, None)
    assert study.audit()


def test_damaged_plans_give_fixed_probabilities(create):
    study = create()
    with study._store.writing() as database:
        database.execute("UPDATE plans SET arrays = 'damaged'")
    decision = study.decide("k", "p1", "low")
    assert (decision.source, decision.probability) == ("fallback", 0.5)


def test_a_decision_need_not_wait_for_an_update(create):
    study = create()
    study.record(study.decide("a", "p1", "low").key, 1.0, "low")
    assert study.decide("b", "p1", "low", wait=False).version == 0
    assert study.update_due
    assert study.decide("c", "p1", "low").version == 1


def test_errors_tell_nothing_of_another_subject(create):
    study = create()
    study.decide("k", "Jo-1971", "high")
    for request in (("k", "p2", "low"), ("new", "jo-1971", "low")):
        with pytest.raises(po.InputError) as refusal:
            study.decide(*request)
        assert "Jo-1971" not in str(refusal.value)
        assert "high" not in str(refusal.value)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"deadline": 36}, "length of time"),
        ({"deadline": "36"}, "length of time"),
        ({"deadline": "-2h"}, "length of time"),
        ({"fallback": {"wait": 0.5, "nudge": 0.6}}, "add up to 1.1"),
        ({"fallback": {"nudge": 0.05}, "floor": 0.1}, "between the floor"),
        ({"burn_in_probabilities": {"nudge": 0.3}}, "needs burn_in"),
    ],
)
def test_bad_safeguards_are_refused(create, changes, message):
    with pytest.raises(po.InputError, match=message):
        create(**changes)
