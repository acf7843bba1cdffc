import numpy as np
import pandas as pd
import pytest
from scipy import stats
from study import simulated_study, without_syncs

import posterity as po
from posterity.io.writing import write_csv
from posterity.mdp.spaces import FiniteSpace
from posterity.mdp.trajectories import Trajectories
from posterity.study import learning
from posterity.study.store import Store, single, unpacked


def test_outcomes_in_any_order_with_corrections_equal_a_recount(create):
    study, rng = create(states=3, actions=2, update_every="manual"), np.random.default_rng(0)
    for key in range(60):
        study.decide(key, key % 7, int(rng.integers(3)))
    study.record(0, 1e15, 0, confirm=True)  # a slip, which must leave no trace
    study.update()
    study.record(0, 0.5, 0)
    for count, key in enumerate(rng.integers(50, size=150).tolist()):
        study.record(key, rng.random(), int(rng.integers(3)), terminated=rng.random() < 0.2)
        if count % 13 == 0:
            study.update()
    study.update()

    with Store(study.path).reading() as database:
        memory = unpacked(single(database, "SELECT arrays FROM memory"))
    table = study.export().dropna().eval("pair = 2 * state + action")
    table["outcome"] = table["next_state"].mask(table["terminated"], 3)
    counts = table.groupby(["pair", "outcome"]).size()
    assert {(pair, outcome): n for pair, outcome, n in memory["counts"]} == counts.to_dict()
    rewards = table.groupby("pair")["reward"]
    assert memory["reward_means"] == pytest.approx(rewards.mean().to_numpy())
    assert memory["reward_squares"] == pytest.approx(
        (rewards.var(ddof=0) * rewards.size()).to_numpy()
    )
    assert study.status()["missing"] == 60 - len(table)


def test_marking_every_last_step_as_terminated_is_no_risk_at_earlier_steps(create):
    study = create(states=3, actions=1, objective=po.Horizon(2))

    def counts_after(state, step, next_state, terminated):
        key = study.decide(study.status()["decisions"], "p1", state, step=step).key
        study.record(key, 1.0, next_state, terminated)
        study.update()
        with Store(study.path).reading() as database:
            counts = unpacked(single(database, "SELECT arrays FROM memory"))["counts"]
        return {(pair, outcome) for pair, outcome, _ in counts.tolist()}

    assert counts_after(0, 1, 1, True) == {(0, 1)}
    assert counts_after(1, 1, None, True) == {(0, 1), (1, 3)}  # so far, 1 is a last stage
    assert counts_after(1, 0, 0, False) == {(0, 1), (1, 0)}
    assert counts_after(2, 1, 2, False) == {(0, 3), (1, 3), (1, 0), (2, 2)}  # endings are real
    assert counts_after(2, 1, 0, True) == {(0, 3), (1, 3), (1, 0), (2, 2), (2, 3)}


def test_corrections_are_kept_and_a_late_retry_does_not_undo_one(create):
    study = create()
    study.decide("k", "p1", "low")
    statuses = [study.record("k", reward, "high").status for reward in (1, 1, 0)]
    assert statuses == ["new", "repeated", "corrected"]
    with pytest.raises(po.InputError, match="late retry"):
        study.record("k", 1, "high")
    assert study.export()["reward"].tolist() == [0]
    study.record("k", 1, "high", restore=True)
    history = study.history()
    assert history[["reward", "replaced"]].to_numpy().tolist() == [[1, True], [0, True], [1, False]]


def test_dropout_is_censoring_and_erases_nothing(create):
    study = create()
    for key in "abc":
        study.decide(key, key, "low")
    study.record("a", 1.0, "high")
    study.record("a", dropout=True)
    assert study.record("a", 1.0, "high").status == "repeated"
    study.record("b", dropout=True)
    table, status = study.export(), study.status()
    assert table["reward"].isna().tolist() == table["next_state"].isna().tolist() == [0, 1, 1]
    assert table["dropout"].tolist() == [True, True, False]
    assert not table["terminated"].any()
    assert (status["dropouts"], status["outcomes"], status["missing"]) == (2, 1, 2)
    assert sum(row["transitions"] for row in status["policy"]) == 1


@pytest.mark.parametrize(
    "outcome",
    [("other", 1, "low"), ("k", np.nan, "low"), ("k", 2, "low"), ("k", 1), ("k", 1, "low", "no")],
)
def test_a_bad_outcome_is_refused_before_it_can_spoil_an_update(create, outcome):
    study = create(rewards="beta")
    study.decide("k", "p1", "low")
    with pytest.raises(po.InputError):
        study.record(*outcome)
    assert study.history().empty


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rule", "last_version"), [(1, 29), (10, 2), ("manual", 0), ("auto", 11 + 5 + 2)]
)
def test_updates_follow_the_stored_rule(create, rule, last_version):
    """Growth by a tenth: at each of 1 to 11 outcomes, then 13, 15, … 21, then 24 and 27."""
    path = create(update_every=rule).path
    for key in range(30):
        version = po.Study(path).decide(key, "p1", "low").version
        po.Study(path).record(key, 1.0, "low")
    assert version == last_version


def test_status_shows_the_next_decisions_policy_and_writes_nothing(create):
    study = create(exploration="1/t")
    for key in range(40):
        study.decide(key, key, "low")
    for reward in (1.0, 0.0):  # the second time, one correction is enough for an update
        for key in range(40 if reward else 1):
            study.record(key, reward, "high")
        before, status = study.path.read_bytes(), study.status()
        assert study.path.read_bytes() == before
        assert status["update_due"]
        assert status["exploration"] == pytest.approx(1 / 41)
        shown = {row["action"]: row["probability"] for row in status["policy"][:2]}
        assert study.decide(f"next{reward}", 0, "low").probabilities == shown


def test_a_pilot_is_the_prior_and_stays_out_of_the_export(create):
    arms = ["Wait", "nudge"] * 50
    pilot = pd.DataFrame({"id": range(100), "state": "low", "arm": arms, "next_state": "low"})
    pilot["reward"] = pilot["arm"] == "nudge"
    study = create(
        pilot=pilot, pilot_columns={"subject": "id", "action": "arm"}, objective=po.Horizon(1)
    )
    assert study.decide("k", "p1", "low").probabilities["nudge"] == pytest.approx(0.975)
    study.record("k", 1.0)
    assert sum(row["transitions"] for row in study.status()["policy"]) == 101
    assert len(study.export()) == 1


def test_every_option_of_the_agent_is_stored(create):
    options = create(agent="psrl:concentration=0.25").design["agent"]["options"]
    assert options["prior"]["parts"]["concentration"] == 0.25
    assert options["rewards"]["parts"]["strength"] == po.NormalGamma().strength


@pytest.mark.slow
@pytest.mark.parametrize(
    "states", [["None", "=1+1", "NA", 'a,"b"'], [3, 10], [0.5, 1.5], [("a", 1), ("b", 2)]], ids=str
)
def test_fit_reads_the_export_as_it_is(create, tmp_path, states):
    study, rng = create(states=states, actions=["null", "-x"]), np.random.default_rng(0)
    for key in range(120):
        study.decide(key, f"={key % 12}", states[key % len(states)])
        if key % 10:
            study.record(key, rng.random(), states[rng.integers(len(states))])
    write_csv(table := study.export(), tmp_path / "log.csv")
    assert "\n=" not in (tmp_path / "log.csv").read_text().replace(",", "\n")
    logs, labels = (table, tmp_path / "log.csv"), ["NA", "null"]  # `study.fit` knows them itself
    fits = [po.fit(log, po.Discounted(0.9), draws=0, not_missing=labels) for log in logs]
    for fit in (*fits, study.fit(draws=0)):
        policy = fit.to_dict()["policy"]
        assert set(policy) == set(map(str, table["state"]))
        assert {action for shares in policy.values() for action in shares} <= {"null", "-x"}
        assert sorted(fit.estimator.steps.probabilities) == sorted(table.dropna()["probability"])


def test_a_study_comes_to_favour_the_optimal_policy(tmp_path):
    with without_syncs():
        case = simulated_study(tmp_path / "s.db", np.random.default_rng(0), 1.0, 40, 15)
    rows = po.Study(tmp_path / "s.db").status()["policy"]
    policy = np.reshape([row["probability"] for row in rows], (4, 2))
    best = po.solve(case.mdp, case.objective).value
    learned, random = (
        best - po.evaluate(case.mdp, each, case.objective).value
        for each in (policy, np.full((4, 2), 0.5))
    )
    assert learned < random / 3


def test_survivors_who_drop_out_give_the_exact_posterior_of_each_risk(create):
    """With a reward of 1 a step, the better action is the one whose Beta risk is lower."""
    study = create(
        states=["alive", "dead"],
        terminal=["dead"],
        rewards=[[1, 1], [0, 0]],
        prior=po.Dirichlet(1.0),
        update_every="manual",
        draws=4000,
    )
    endings = {"wait": ["dead"] * 4 + ["alive"] * 10 + [None] * 26}
    endings["nudge"] = ["dead"] * 6 + ["alive"] * 34
    for action, states in endings.items():
        for number, state in enumerate(states):
            key = study.decide(f"{action}{number}", f"{action}{number}", "alive").key
            study.record(key, 1.0, state, delivered=action, dropout=state is None)
    study.update()
    exact = stats.beta(7, 35).expect(stats.beta(5, 37).cdf)  # 0.74; without the dropouts, 0.13
    wait, _ = study.status()["policy"]
    assert wait["chance_best"] == pytest.approx(exact, abs=0.025)
    assert wait["transitions"] == 40


def test_imputed_next_states_follow_the_model_given_that_the_episode_went_on():
    space = FiniteSpace.of(3, 1, terminal=[2])
    states, zeros = np.repeat([0, 1], 20_000), np.zeros(40_000, int)
    censored = Trajectories(space, states, zeros, zeros, zeros - 1, zeros > 0)
    model = np.array([[1e-9, 3e-9, 1 - 4e-9, 0], [0, 0, 1, 0]])
    steps = learning._imputed(censored, model, np.random.default_rng(0))
    assert set(steps.states) == {0}  # nothing can go on from state 1
    assert np.bincount(steps.next_states) / 20_000 == pytest.approx([0.25, 0.75], abs=0.01)
