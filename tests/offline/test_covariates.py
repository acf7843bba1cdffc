"""The estimator for covariates, against closed forms and simulations from known models."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from log_checks import censored
from log_holdout import Titration
from log_policies import fitted, stepwise
from log_suite import Glucose
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression

import posterity as po
from posterity.offline.covariates.panel import accumulate

DATA = Path(__file__).parents[3] / "shared" / "data"
needs_data = pytest.mark.skipif(not DATA.exists(), reason="The reference data are not here.")
ONE, XYZ = po.Horizon(1), ["x", "y", "z"]
BEST = 1 / np.sqrt(2 * np.pi)  # E max(x, 0)


def trial(n=2000, seed=0, effect=1.0, confounding=0.0):
    """Action 1 adds effect × x, so the best rule gains effect × BEST over either arm."""
    rng = np.random.default_rng(seed)
    log = pd.DataFrame(rng.normal(size=(n, 3)), columns=XYZ)
    log["action"] = 1 * (rng.random(n) < 1 / (1 + np.exp(-confounding * log.y)))
    return log.assign(reward=rng.normal(log.y + effect * log.action * log.x), p=0.5)


def chain(episodes, length, ending=0.0):
    """x′ = x / 2 + a + noise, and r = x − a / 2 + noise, from x = 0 with a fair coin for a."""
    rng = np.random.default_rng(0)
    a, x = rng.integers(2, size=(episodes, length)), np.zeros((episodes, length + 1))
    for t in range(length):
        x[:, t + 1] = rng.normal(x[:, t] / 2 + a[:, t])
    ends = rng.random(a.shape) < ending
    subject, time = np.indices(a.shape)
    columns = {"subject": subject, "time": time, "state": x[:, :-1], "after": x[:, 1:]}
    columns |= {"action": a, "reward": rng.normal(x[:, :-1] - a / 2), "terminated": ends}
    kept = ends.cumsum(axis=1) - ends == 0
    return pd.DataFrame({name: column[kept] for name, column in columns.items()}).assign(p=0.5)


def always_one(steps, discount):
    t = np.arange(steps)
    return discount**t @ (2 * (1 - 0.5**t) - 0.5)


def near(interval, truth, width):
    """Within one and a half half-widths, about three standard errors, of a narrow interval."""
    half = (interval.high - interval.low) / 2
    assert half < width, interval
    assert abs(interval.estimate - truth) <= 1.5 * half, interval


def test_a_recurrence_matches_its_loop():
    terms, factors = np.random.default_rng(0).random((2, 37))
    factors[[9, 20]], expected = 0, [terms[0]]
    for term, factor in zip(terms[1:], factors[1:], strict=True):
        expected.append(term + factor * expected[-1])
    np.testing.assert_allclose(accumulate(terms, factors), expected)


@pytest.mark.parametrize("confounding", [0.0, 1.0])
def test_one_step_matches_closed_forms(confounding):
    log = trial(4000, confounding=confounding)
    fit = po.fit(log, ONE, state=XYZ)
    near(fit.contrast(1, 0), 0, 0.14)
    near(fit.contrast("learned", 1), BEST, 0.12)
    near(fit.contrast(fit.rule), BEST, 0.1)
    near(fit.contrast(lambda rows: rows.x < 0, 0), -BEST, 0.12)
    assert fit.evaluate(lambda rows: rows.x < 0)["verdict"] == "worse"
    assert fit.current.estimate == pytest.approx(log.reward.mean())
    assert fit.importance["x"] > 0.9
    assert fit.rule.text.startswith("if x >= ")
    assert (fit.policy({"x": -1, "y": 0, "z": 0}), fit.policy([1, 0, 0])) == (0, 1)
    assert fit.to_dict()["randomised"] == (not confounding)


@pytest.mark.slow
def test_null_logs_are_seldom_better_and_a_fixed_policy_pays_nothing():
    logs = (trial(300, seed, effect=0) for seed in range(30))
    fits = [po.fit(log, ONE, state=XYZ, probability="p", estimator="covariates") for log in logs]
    assert sum(fit.verdict == "better" for fit in fits) <= 2
    halves = [(gain := fit.contrast(1, 0)).high - gain.estimate for fit in fits]
    assert np.mean(halves) == pytest.approx(1.96 * 2 / np.sqrt(300), rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("episodes", "length", "objective", "ending", "truth", "width"),
    [
        (2000, 2, po.Horizon(2), 0.0, always_one(2, 1), 0.2),
        (1000, 9, po.Horizon(6, 0.8), 0.0, always_one(6, 0.8), 0.5),
        (100, 60, po.Horizon(60), 0.0, always_one(60, 1), 18),
        (400, 15, po.Discounted(0.9), 0.0, always_one(300, 0.9), 3.5),
        (1500, 40, po.UntilTerminal(), 0.25, always_one(300, 0.75), 1.1),
    ],
)
def test_each_objective_counts_delayed_effects(episodes, length, objective, ending, truth, width):
    log = chain(episodes, length, ending)
    fit = po.fit(log, objective, probability="p")
    for (estimate, low, _), expected in ((fit.arms[1], truth), (fit.contrast(1), truth / 2)):
        # The upper limit also allows for shrinkage, so the lower one gives the precision.
        near(po.Estimate(estimate, low, 2 * estimate - low), expected, width)
    assert fit.recommend(log[log.time == 0]).mean() > 0.9  # the action costs now and pays later


@pytest.mark.parametrize("length", [2, 3])
def test_follow_up_that_stops_early_does_not_overstate_the_risk_of_ending(length):
    log, rng = chain(3000, length, ending=0.25), np.random.default_rng(1)
    log = log.assign(state=rng.normal(size=len(log)), reward=rng.normal(1, 0.01, len(log)))
    fit = po.fit(log, po.UntilTerminal(), probability="p")
    near(fit.current, 4, 0.6)
    near(fit.gain, 0, 0.6)


def test_steps_that_stand_alone_are_linked_by_their_next_states():
    steps = chain(600, 12).query("time >= 2").drop(columns=["subject", "time"])
    fit = po.fit(steps, po.Discounted(0.5), probability="p", next_state="after")
    near(fit.contrast(1), 1 / 6, 0.25)  # (4/3 · 1/2 − 1/2) · 1/2 at each of 2 discounted steps


@pytest.mark.slow
def test_a_terminal_category_is_read_as_a_marked_ending():
    log = chain(100, 6, ending=0.1).assign(status="alive")
    dead = log[log.terminated].assign(time=log.time + 1, action=None, reward=None, status="dead")
    named = pd.concat([log, dead.astype({"action": float, "reward": float})], ignore_index=True)
    options = {"objective": po.Horizon(6), "state": ["state", "status"]}
    fit = po.fit(named.drop(columns="terminated"), terminal_states="dead", **options)
    assert fit.gain == pytest.approx(po.fit(log, **options).gain)
    assert (fit.recommend(named).isna() == (named.status == "dead")).all()


@pytest.mark.slow
def test_adjust_removes_confounding_and_is_hidden_from_the_policy():
    log = trial(3000, confounding=1.0)
    assert po.fit(log, ONE, state="x").contrast(1, 0).low > 0.5
    fit = po.fit(log, ONE, state="x", adjust=["y", "z"])
    near(fit.contrast(1, 0), 0, 0.17)
    assert fit.recommend(pd.DataFrame({"x": [-1.0, 1.0]})).tolist() == [0, 1]
    stateless = po.fit(log, ONE, adjust="y")
    near(stateless.contrast(1, 0), 0, 0.2)
    assert stateless.recommend(log).nunique() == 1


@pytest.mark.parametrize(
    "learners", [(DummyRegressor(), LogisticRegression()), (LinearRegression(), DummyClassifier())]
)
def test_one_right_learner_of_the_users_is_enough(learners):
    fit = po.fit(trial(confounding=1.0), ONE, state=XYZ, estimator=po.DoublyRobust(*learners))
    near(fit.contrast(1, 0), 0, 0.2)
    assert fit.to_dict()["method"]["learners"]["outcome"] == type(learners[0]).__name__


def test_outcomes_missing_by_a_covariate_are_weighted_for():
    log = trial(6000, effect=0)
    log["reward"] += 2 * log.action * (log.z > 0)
    log.loc[(log.z > 0) & (np.random.default_rng(1).random(6000) < 0.7), "reward"] = np.nan
    fit = po.fit(log, ONE, state=XYZ, probability="p")
    near(fit.contrast(1, 0), 1, 0.12)
    near(fit.current, 0.5, 0.1)


def test_an_arm_that_loses_its_failures_is_not_called_better():
    log, rng = trial(4000), np.random.default_rng(1)
    log["reward"] = 1.0 * (rng.random(4000) < 0.5 - 0.1 * log.action)
    log.loc[(log.action == 1) & (log.reward == 0) & (rng.random(4000) < 0.6), "reward"] = np.nan
    fit = po.fit(log, ONE, state=XYZ, probability="p")
    assert fit.gain.low < -0.05 < 0 < fit.gain.estimate
    assert fit.arms[1].low < 0.4
    assert fit.current.low < 0.45
    assert fit.verdict == fit.rule.verdict == "inconclusive"
    assert "missing more often after some actions" in fit.doubts[0]


def test_a_covariate_behind_both_action_and_loss_is_no_excess():
    log, rng = trial(4000, effect=0), np.random.default_rng(1)
    log["action"] = 1 * (rng.random(4000) < np.where(log.z > 0, 0.8, 0.2))
    log["reward"] = (log.reward + log.action).mask((log.z > 0) & (rng.random(4000) < 0.4))
    fit = po.fit(log, ONE, state=XYZ)
    assert fit.to_dict()["excess_loss"] == 0
    near(fit.contrast(1, 0), 1, 0.2)


def test_dropout_and_missed_visits_are_weighted_for():
    log, rng = chain(3000, 4), np.random.default_rng(1)
    leaves = (log.state > 0.5) & (rng.random(len(log)) < 0.4)
    gone = leaves.groupby(log.subject).cumsum() - leaves > 0
    missed = (log.time == 2) & (rng.random(len(log)) < 0.1)
    fit = po.fit(log[~gone & ~missed], po.Horizon(4), probability="p")
    near(fit.current, always_one(4, 1) / 2, 0.3)
    near(fit.arms[1], always_one(4, 1), 0.6)


def test_copies_within_a_cluster_do_not_narrow_the_interval():
    log = trial(400).rename_axis("clinic").reset_index()
    once = po.fit(log, ONE, state=XYZ, probability="p").contrast(1, 0)
    copies = po.fit(pd.concat([log] * 4), ONE, state=XYZ, probability="p", cluster="clinic")
    assert np.ptp(copies.contrast(1, 0)) == pytest.approx(np.ptp(once), rel=0.2)


def test_no_policy_acts_where_there_was_no_choice():
    log = trial(effect=0).assign(free=lambda log: log.z > 0)
    log["action"] *= log.free
    log["reward"] += log.action
    fit = po.fit(log, ONE, state=["x", "y"], available="free", probability="p", probability_of=1)
    near(fit.contrast(1, 0), 0.5, 0.1)
    assert (fit.recommend(log).isna() == ~log.free).all()


def test_without_overlap_an_arm_is_withheld_and_the_policy_keeps_to_what_was_tried():
    log = trial(3000, effect=0)
    log["action"] *= log.z > 0
    fit = po.fit(log.assign(reward=log.reward + log.action), ONE, state=XYZ)
    assert "almost never" in fit.evaluate(1)["withheld"]["value"]
    assert fit.recommend(pd.DataFrame({"x": 0, "y": 0, "z": [-1.0, 1.0]})).tolist() == [0, 1]
    near(fit.gain, 0.25, 0.1)


def test_a_trial_that_assigns_once_is_never_told_to_switch():
    log, rng = chain(600, 4), np.random.default_rng(2)
    log["action"] = log.groupby("subject").action.transform("first")
    log["state"] = rng.normal(size=len(log))
    log["reward"] = rng.normal(log.action * (0.3 + log.state))
    fit = po.fit(log, po.Horizon(4))
    assert (fit.recommend(log) == log.action)[log.time > 0].all()
    near(fit.contrast(1, 0), 1.2, 0.5)
    assert "rule applies only where its action could follow" in fit.to_dict()["notes"][-1]


@pytest.mark.parametrize(
    ("log", "objective", "reason"),
    [
        (trial(6).rename(columns={"x": "state"}), ONE, "at least 10"),
        (trial(100).rename(columns={"x": "state"}).assign(reward=0), ONE, "equal"),
        (chain(99, 1).assign(reward=lambda x: x.after.mask(x.action == 1)), ONE, "no outcome"),
        (chain(50, 5), po.UntilTerminal(), "seen to end"),
        (chain(50, 2), po.Discounted(0.9), "beyond the range"),
        (chain(50, 5), po.Horizon(9), "at most 5"),
    ],
)
def test_numbers_that_the_log_cannot_support_are_withheld(log, objective, reason):
    fit = po.fit(log, objective, estimator="covariates")
    assert reason in fit.withheld["gain"]
    assert reason in str(fit).replace("\n  ", " ")


@pytest.mark.parametrize("n", [2, 12, 60])
def test_tiny_logs_and_empty_columns_give_answers_or_reasons(n, tmp_path):
    log = trial(n).assign(y=np.nan, z=1, kind=np.resize(["a", None, "b"], n))
    fit = po.fit(log, ONE, state=[*XYZ, "kind"], estimator="covariates")
    assert "gain" in fit.withheld or fit.gain.low <= fit.gain.estimate <= fit.gain.high
    fit.save(tmp_path)
    assert len(po.recommend(tmp_path, log)) == n


@pytest.mark.slow
def test_units_costs_and_the_order_of_rows_do_not_matter():
    log = trial(500)
    plain = po.fit(log, ONE, state=XYZ)
    assert po.fit(log.sample(frac=1, random_state=0), ONE, state=XYZ).gain == plain.gain
    log["subject"] = log.index
    plain = po.fit(log, ONE, state=XYZ)
    costs = po.fit(log.assign(reward=1e10 - 1e6 * log.reward), ONE, state=XYZ, costs=True)
    assert costs.gain.low / 1e6 == pytest.approx(plain.gain.low, abs=0.01)


@pytest.mark.slow
def test_the_default_is_tabular_until_states_are_thin():
    def used(log, **options):
        return po.fit(log, ONE, draws=0, **options).estimator.method()["estimator"]

    log = trial(1000)
    coarse, fine = (log.assign(**(log[XYZ] * scale).round()) for scale in (0.3, 2))
    assert used(coarse, state=["x", "y"]) == used(log, state="x", bins={"x": 4}) == "tabular"
    assert used(fine, state=XYZ) == used(log, state="x") == "covariates"
    assert used(fine, state=XYZ, estimator="tabular") == "tabular"
    assert used(coarse.assign(y=coarse.y.mask(log.z > 1)), state=["x", "y"]) == "covariates"


def test_a_policy_by_state_is_still_understood():
    log = trial(1500).assign(x=lambda log: (3 * log.x).round(), y=lambda log: log.y > 0)
    fit = po.fit(log, ONE, state=["x", "y"], estimator="covariates")
    by_state = {(x, y): int(x > 0) for x in range(-15, 16) for y in (False, True)}
    assert fit.contrast(by_state) == fit.contrast(lambda rows: rows.x > 0)


def test_restricted_mean_survival_matches_the_exponential():
    log, rng = trial(4000), np.random.default_rng(1)
    rate = np.where(log.action == 1, 0.5, 1.0)
    times, ends = rng.exponential(1 / rate), rng.exponential(4 - 2 * log.action)
    log = log.assign(reward=np.minimum(times, ends), died=times <= ends)
    fit = po.fit(log, ONE, state=XYZ, event="died", restricted_to=2)
    near(fit.arms[0], 1 - np.exp(-2), 0.05)
    near(fit.arms[1], 2 * (1 - np.exp(-1)), 0.06)
    assert fit.verdict == "better"
    with pytest.raises(po.InputError, match="Too few subjects"):
        po.fit(log, ONE, state=XYZ, event="died", restricted_to=50)


@pytest.mark.slow
def test_the_agent_goes_on_from_the_log():
    log = trial(600).assign(kind=np.resize(["a", "b"], 600))
    agent = po.fit(log, ONE, state=["x", "kind"]).agent(rng=0)
    assert agent.probabilities({"x": 2, "kind": "a"})[1] > 0.8
    assert agent.probabilities({"x": -2, "kind": "a"})[1] < 0.2
    agent.observe({"x": 2, "kind": "a"}, 1, 2.0, {"x": 2, "kind": "a"}, True)
    assert agent.posterior.transitions == 601
    dynamic = po.fit(chain(60, 6), po.Discounted(0.9)).agent(rng=0)
    assert dynamic.posterior.transitions == 300
    assert dynamic.act([0.0]) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"state": ["x", "reward"]}, "cannot be a covariate"),
        ({"adjust": "y", "bins": {"x": 3}}, "bins is for finite states"),
        ({"adjust": "y", "prior": "linear"}, "adjust needs the estimator for covariates"),
        ({"estimator": "forest"}, "tabular"),
        ({"restricted_to": 3}, "Name the event"),
        ({"event": "z"}, "neither true nor false"),
        ({"state": ["x", "name"]}, "like identifiers"),
    ],
)
def test_bad_input_is_refused(options, message):
    log = trial(100).assign(name=[f"n{at}" for at in range(100)])
    with pytest.raises(po.InputError, match=message):
        po.fit(log, ONE, **{"state": "x"} | options)


def test_a_learner_must_be_an_instance_that_can_predict():
    with pytest.raises(po.InputError, match="predict_proba"):
        po.DoublyRobust(propensity=LinearRegression())


@needs_data
def test_actg175_matches_its_adjusted_reference():
    names = "age wtkg hemo homo drugs karnof race gender str2 symptom cd40 cd80"
    fit = po.fit(DATA / "actg175.txt", ONE, state=names.split(), action="arms", reward="cd420")
    np.testing.assert_allclose(fit.contrast(1, 0), [70.6, 56.5, 84.7], atol=3)


def test_censoring_that_depends_on_a_covariate_is_weighted_for():
    log = censored(2, 12_000)
    fit = po.fit(log, ONE, state="y", adjust="x", event="died", restricted_to=1, probability="p")
    near(fit.contrast(1, 0), 0, 0.02)
    near(fit.arms[1], (0.5 * (1 - np.exp(-2)) + 4 * (1 - np.exp(-0.25))) / 2, 0.015)
    with pytest.raises(po.InputError, match="at some values of the covariates"):
        po.fit(log, ONE, state="x", event="died", restricted_to=3)


def test_a_log_with_rows_to_spare_has_fewer_folds(monkeypatch):
    monkeypatch.setattr("posterity.offline.covariates.panel.MOST_TRAINING_ROWS", 2000)
    fits = [po.fit(trial(n, confounding=1.0), ONE, state=XYZ) for n in (2000, 3000, 4000)]
    assert [fit.estimator.method()["folds"] for fit in fits] == [5, 3, 2]
    near(fits[-1].contrast("learned", 1), BEST, 0.12)


def test_states_that_hardly_repeat_are_not_counted():
    log = trial(20_000).round(1).assign(y=lambda log: np.arange(20_000) % 499)
    with pytest.raises(po.InputError, match="combinations of values"):
        po.fit(log, ONE, state=XYZ, estimator="tabular")
    assert po.fit(log, ONE, state=XYZ).estimator.method()["estimator"] == "covariates"


def test_a_fixed_policy_reaches_further_on_the_side_away_from_current_practice():
    fit = po.fit(chain(100, 40), po.Discounted(0.9), probability="p")
    harmful, helpful = fit.contrast(0), fit.contrast(1)
    assert harmful.estimate - harmful.low > 1.2 * (harmful.high - harmful.estimate)
    assert helpful.high - helpful.estimate > 1.2 * (helpful.estimate - helpful.low)


@pytest.mark.slow
def test_a_policy_that_leads_beyond_the_logs_states_is_withheld():
    """Always giving the top dose costs 49, through lows that the log seldom has."""
    family = Glucose()
    log = family.log(seed=0)
    fit = fitted(family, log)
    assert "insulin would be higher than in 99%" in fit.evaluate(2)["withheld"]["gain"]
    assert fit.contrast(1).low < -4.9 < fit.contrast(1).high
    assert fit.verdict == "better"
    others = [name for name in family.covariates if name != "insulin"]
    fit = po.fit(log, po.Discounted(0.9), state=others, adjust="insulin")
    assert "insulin would be higher" in fit.evaluate(2)["withheld"]["gain"]
    assert po.fit(log, po.Horizon(2), state=family.covariates).contrast(2)


@pytest.mark.slow
def test_a_learned_policy_that_leads_beyond_the_logs_states_is_not_called_better():
    family = Titration()
    fit = fitted(family, family.log(seed=0))
    assert family.rule_value(stepwise(family, fit), 50_000) < family.logging_value(rows=50_000)
    assert (fit.verdict, fit.gain, bool(fit.current)) == ("inconclusive", None, True)
    assert "level would be higher" in fit.withheld["gain"]


@pytest.mark.parametrize("state", [["x"], ["x", "seldom"]])
def test_missing_values_do_not_hide_where_a_policy_leads(state):
    rng, (steps, subjects) = np.random.default_rng(0), (20, 100)
    action, x = rng.integers(2, size=(steps, subjects)), rng.normal(0, 0.3, (steps, subjects))
    for step in range(1, steps):
        x[step] += 0.9 * x[step - 1] + 0.6 * action[step - 1] - 0.3
    time, subject = np.indices(x.shape)
    columns = {"subject": subject, "time": time, "action": action, "reward": rng.normal(x)}
    columns["x"] = np.where(rng.random(x.shape) < 0.2, np.nan, x)
    columns["seldom"] = np.where(rng.random(x.shape) < 0.8, np.nan, rng.normal(size=x.shape))
    log = pd.DataFrame({name: values.ravel() for name, values in columns.items()})
    fit = po.fit(log.assign(p=0.5), po.Discounted(0.9), state=state, probability="p")
    assert "x would be higher" in fit.evaluate(1)["withheld"]["gain"]


def test_a_skewed_column_or_a_bounded_scale_is_no_extrapolation():
    log, rng = chain(100, 30), np.random.default_rng(1)
    log["steps"] = rng.lognormal(log.subject % 3)
    last = log.groupby("subject").action.shift(fill_value=0)
    log["score"] = np.minimum(rng.integers(1, 6, len(log)) + 3 * last, 5)
    fit = po.fit(log, po.Discounted(0.9), state=["steps", "score"], probability="p")
    assert fit.contrast(1, 0)
