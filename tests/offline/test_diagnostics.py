"""The diagnostics of a fit, against hand calculations and logs whose faults are known."""

import json

import numpy as np
import pandas as pd
import pytest
from log_checks import FAULTS, chain, confounded, forgetful, measured, misfit
from scipy import special

import posterity as po
from posterity.offline.diagnostics import robustness_value
from posterity.offline.markov import markov_test


def alarms(simulate, runs, **options):
    results = [markov_test(simulate(seed, **options)) for seed in range(runs)]
    assert simulate is misfit or np.mean([x["passed"] is None for x in results]) <= 0.05
    return np.mean([result["passed"] is False for result in results])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("simulate", "options"),
    [
        (chain, {}),
        (chain, {"subjects": 30}),
        (chain, {"subjects": 1, "length": 500, "size": 3}),
        (chain, {"subjects": 100, "length": 50, "size": 100, "stay": 0.8}),
        (chain, {"rare": True}),
        (measured, {"subjects": 20}),
        (measured, {"subjects": 100, "width": 15}),
        (measured, {"bend": 1.0}),
    ],
)
def test_markov_logs_seldom_raise_an_alarm(simulate, options):
    assert alarms(simulate, 150, **options) <= 0.08  # 5%, and the error of 150 runs


@pytest.mark.parametrize(
    ("simulate", "options", "outcome", "past"),
    [
        (chain, {"trait": 0.5}, "the reward", "the subject's earlier rewards"),
        (chain, {"lag": 0.4}, "the reward", "the last action"),
        (chain, {"back": 0.15}, "the next state", "the last state"),
        (measured, {"trait": 0.7}, "the reward", "the subject's earlier rewards"),
        (measured, {"lag": -0.2, "width": 1}, "the next x0", "the last x0"),
    ],
)
def test_a_past_that_matters_is_found_and_named(simulate, options, outcome, past):
    assert alarms(simulate, 20, **options) >= 0.9
    found = markov_test(simulate(0, **options))
    assert (found["outcome"], found["past"]) == (outcome, past)


@pytest.mark.slow
def test_a_regression_that_misses_much_is_not_taken_for_memory():
    assert alarms(misfit, 20) == alarms(misfit, 20, keep=0.9) == 0
    assert (
        "the reward from the state, and that prediction is too rough"
        in markov_test(misfit(0, keep=0.9))["withheld"]
    )
    assert alarms(misfit, 8, trait=2) == 1


def test_a_short_log_is_not_tested():
    assert markov_test(chain(0, subjects=5))["passed"] is None


def uneven_log():
    """The drug is better in both states, and is given to 2% of the mild and half of the severe."""
    counts = {("mild", "drug"): 40, ("mild", "wait"): 1960}
    counts |= {("severe", "drug"): 500, ("severe", "wait"): 500}
    log = pd.DataFrame([pair for pair, n in counts.items() for _ in range(n)])
    log.columns = ["state", "action"]
    noise = np.random.default_rng(0).normal(size=len(log))
    return log.assign(reward=3 * (log.action == "drug") + noise)


def test_overlap_weights_and_balance_by_hand():
    fit = po.fit(uneven_log(), po.Horizon(1), draws=0)
    found = fit.diagnostics
    assert found["overlap"]["actions"] == pytest.approx({"drug": 2 / 3, "wait": 0})
    assert found["overlap"]["learned"] == pytest.approx(2 / 3)
    assert found["overlap"]["passed"] is False
    effective = 3000**2 / (40 * 50**2 + 500 * 2**2)
    assert found["effective_sample_size"]["learned"] == pytest.approx(effective)
    assert found["effective_sample_size"]["actions"]["drug"]["effective"] == pytest.approx(
        effective
    )
    [column] = found["balance"]["columns"]
    assert column["before"] == pytest.approx((1960 / 2460 - 40 / 540) / np.sqrt(2 / 9))
    assert column["after"] == pytest.approx(0, abs=1e-9)
    assert found["markov"]["passed"] is None
    assert json.loads(json.dumps(fit.to_dict()["diagnostics"], allow_nan=False)) == found
    assert "Overlap (CAUTION): In 67% of decisions" in str(found)


def test_wrong_probabilities_leave_an_imbalance():
    rng = np.random.default_rng(1)
    state = rng.integers(2, size=4000)
    chance = np.where(state, 0.6, 0.4)
    action = rng.random(4000) < chance
    log = pd.DataFrame({"state": state, "action": action, "reward": action + rng.normal(size=4000)})
    right, wrong = (
        po.fit(log.assign(p=p), po.Horizon(1), probability="p", draws=0).diagnostics
        for p in (np.where(action, chance, 1 - chance), 0.5)
    )
    assert (right["balance"]["passed"], wrong["balance"]["passed"]) == (True, False)
    assert right["sensitivity"]["to_change_verdict"] is None


def test_a_trial_that_assigns_each_subject_once_is_balanced():
    """The drug moves the state and the reward, so later rows differ by arm, as they should."""
    rng, row = np.random.default_rng(4), np.arange(3000)
    log = pd.DataFrame({"subject": row // 6, "time": row % 6, "action": row // 6 % 2})
    log["state"] = rng.random(3000) < 0.3 + 0.4 * log.action * (log.time > 0)
    log["reward"] = log.action + rng.normal(size=3000)
    assert po.fit(log, po.Horizon(5), draws=0).diagnostics["balance"]["passed"]


def test_stages_with_different_actions_are_balanced_and_explain_nothing():
    rng = np.random.default_rng(5)
    wide = pd.DataFrame({"x": rng.normal(size=800), "A1": rng.choice(["a", "b"], 800)})
    wide["A2"] = rng.choice(["c", "d"], 800)
    wide["mid"], wide["y"] = 5 + rng.normal(size=800), 30 + rng.normal((wide.A2 == "d") * 1.0)
    stages = [{"state": ["x"], "action": "A1", "reward": "mid"}, {"action": "A2", "reward": "y"}]
    found = po.fit(wide, stages=stages).diagnostics
    assert found["balance"]["passed"]
    assert found["overlap"]["passed"]
    assert found["sensitivity"]["state_explains_action"] < 0.02
    assert found["sensitivity"]["state_explains_reward"] < 0.02


def test_a_log_with_no_choice_has_nothing_to_check():
    fit = po.fit(uneven_log().assign(free=False), po.Horizon(1), available="free", draws=0)
    assert fit.diagnostics["effective_sample_size"]["rows"] == 0
    assert "worth about 0" in str(fit)


def test_the_robustness_value_is_that_of_cinelli_and_hazlett():
    """Their Darfur example: 0.0973, with a standard error of 0.0232 on 783 degrees of freedom."""
    estimate = po.Estimate(0.0973, 0.0973 - 1.96 * 0.0232, 0.0973 + 1.96 * 0.0232)
    assert robustness_value(estimate, 783) == pytest.approx((0.076, 0.139), abs=0.001)


@pytest.mark.parametrize("strength", [0.05, 0.2])
@pytest.mark.parametrize("length", [1, 8])
def test_a_confounder_that_made_the_gain_is_at_least_as_strong_as_reported(strength, length):
    log = confounded(2, 20_000, strength, length)
    fit = po.fit(log, po.Horizon(1) if length == 1 else po.Discounted(0.5), draws=0)
    found = fit.diagnostics["sensitivity"]
    assert fit.verdict == "better"
    assert strength / 3 < found["to_change_verdict"] < strength
    assert found["to_remove_gain"] == pytest.approx(strength, rel=0.35)
    assert found["state_explains_action"] < 0.01
    assert found["state_explains_reward"] == pytest.approx(0.37, abs=0.04)


@pytest.mark.slow
def test_measured_states_are_weighted_by_estimated_propensities():
    rng, rows = np.random.default_rng(3), 3000
    x = rng.normal(size=rows)
    action = (rng.random(rows) < special.expit(x)).astype(int)
    log = pd.DataFrame({"x": x, "action": action, "reward": x + action + rng.normal(size=rows)})
    found = po.fit(log, po.Horizon(1), state="x", prior="linear").diagnostics
    [column] = found["balance"]["columns"]
    assert column["before"] > 0.7
    assert column["after"] < 0.1
    # For a logistic propensity of a normal x, E[1/p] is 1 + √e.
    expected = rows / (1 + np.exp(0.5))
    assert found["effective_sample_size"]["learned"] == pytest.approx(expected, rel=0.25)


def delayed_harm(harm, measured=False):
    """Action 1 pays 0.5 now, and costs `harm` a step later, which no state shows."""
    rng, shape = np.random.default_rng(6), (300, 12)
    (subject, time), action = np.indices(shape), rng.integers(2, size=shape)
    reward = rng.normal(0.5 * action - harm * np.roll(action, 1, axis=1) * (time > 0))
    state = rng.normal(size=shape) if measured else rng.integers(3, size=shape)
    columns = {"subject": subject, "time": time, "state": state, "action": action, "reward": reward}
    return pd.DataFrame({name: column.ravel() for name, column in columns.items()})


def test_a_failed_markov_check_withholds_every_verdict():
    assert po.fit(delayed_harm(0), po.Discounted(0.9), draws=0).verdict == "better"
    fit = po.fit(delayed_harm(1), po.Discounted(0.9), draws=0)
    assert fit.estimator.estimate("learned", "current").low > 0  # though action 1 does harm
    assert fit.gain.low < 0.25 / (1 - 0.9) - 0.5 * 0.9 / (1 - 0.9) < fit.gain.high
    assert (fit.optimal, "Markov" in fit.withheld["optimal"]) == (None, True)
    assert fit.verdict == fit.rule.verdict == fit.evaluate(1)["verdict"] == "inconclusive"
    assert "the reward depends on the last action" in fit.doubts[0]
    assert "Markov assumption (FAILED)" in str(fit)


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_after_a_failed_check_the_intervals_cover(fault):
    covered = 0
    for log, truth in (forgetful(seed, **FAULTS[fault]) for seed in range(100, 105)):
        found = po.fit(log, po.Horizon(10), draws=0).contrast(1, 0)
        covered += found.low < truth < found.high
    assert covered >= 4


def test_an_imbalance_that_the_outcome_model_corrects_widens_by_one_standard_error():
    rng = np.random.default_rng(3)
    log = pd.DataFrame({"state": rng.integers(2, size=4000), "p": 0.5})
    log["action"] = 1 * (rng.random(4000) < 0.3 + 0.4 * log.state)
    log["reward"] = rng.normal(3 * log.state)
    fit = po.fit(log, po.Horizon(1), probability="p", draws=0)
    found, plain = fit.contrast(1, 0), fit.estimator.estimate(*map(fit.estimator.arm, (1, 0)))
    assert found.low < 0 < found.high
    assert found.high - found.low == pytest.approx((plain.high - plain.low) * 2.96 / 1.96)


@pytest.mark.slow
def test_with_covariates_only_what_the_history_lacks_fails_the_markov_check():
    log = delayed_harm(1, measured=True)
    fit = po.fit(log, po.Discounted(0.9))
    assert (fit.verdict, fit.evaluate(1)["verdict"]) == ("better", "worse")
    log["reward"] += log.groupby("subject").state.shift(fill_value=0)
    assert po.fit(log, po.Discounted(0.9)).diagnostics["markov"]["past"] == "the last state"


def test_a_failed_balance_check_withholds_the_verdict_and_poor_overlap_does_not():
    log = uneven_log()
    assert po.fit(log, po.Horizon(1), draws=0).verdict == "better"
    log["p"] = np.where(log.action == "drug", 0.18, 0.82)  # the overall shares
    fit = po.fit(log, po.Horizon(1), probability="p", draws=0)
    assert fit.estimator.estimate("learned", "current").low > 0
    assert (fit.verdict, "balance check failed" in fit.doubts[0]) == ("inconclusive", True)


def test_actions_that_some_states_never_get_are_no_imbalance():
    rng = np.random.default_rng(7)
    state = rng.integers(2, size=3000)
    log = pd.DataFrame({"state": state, "action": state + rng.integers(2, size=3000), "p": 0.5})
    log["reward"] = rng.normal(log.action)
    for probability in (None, "p"):
        fit = po.fit(log, po.Horizon(1), probability=probability, draws=0)
        assert (fit.diagnostics["balance"]["passed"], fit.verdict) == (True, "better")


def test_an_action_whose_steps_are_longer_is_not_called_better():
    """Both actions earn 1 a day."""
    log = delayed_harm(0)
    log["reward"] = np.random.default_rng(8).exponential(1 + log.action)
    log["time"] = log.groupby("subject").reward.cumsum() - log.reward
    fit = po.fit(log, po.Discounted(0.9), draws=0)
    assert (fit.verdict, "time to the next row" in fit.doubts[0]) == ("inconclusive", True)
    assert po.fit(log, po.Discounted(0.9), draws=0, max_gap=np.inf).verdict == "better"
