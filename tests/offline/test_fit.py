import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from calibration import trial, trials
from log_families import FAMILIES, random_case
from scipy import sparse, stats

import posterity as po
from posterity.environments.published import icu_sepsis_assets
from posterity.io.writing import to_json
from posterity.offline.empirical import Chain
from posterity.offline.simulated import example_clinic

DISCOUNTED = po.Discounted(0.9)


def holds(interval, truth):
    return interval["low"] <= truth <= interval["high"]


@pytest.fixture(scope="module")
def clinic():
    return po.fit(po.example_log(), DISCOUNTED)


def test_the_example_against_the_model_behind_it(clinic):
    mdp, habits = example_clinic()
    best, current = po.solve(mdp, DISCOUNTED), po.evaluate(mdp, habits, DISCOUNTED).value
    learned = po.evaluate(mdp, clinic.policy, DISCOUNTED).value
    document = clinic.to_dict()
    truths = {"current": current, "learned": learned, "gain": learned - current}
    for name, truth in (truths | {"optimal": best.value, "regret": best.value - learned}).items():
        estimate, low, high = document[name].values()
        assert abs(estimate - truth) < high - low  # one log; coverage is tested over many
    assert document["policy"] == {s: {a: 1} for s, a in best.to_dict()["policy"].items()}
    assert (clinic.verdict, clinic.withheld) == ("better", {})
    assert document["best_action"]["mild"]["coach"] > 0.9
    assert json.loads(to_json(document)) == document


def test_the_order_of_rows_and_the_number_of_jobs_change_nothing(clinic):
    shuffled = po.example_log().sample(frac=1, random_state=0)
    assert po.fit(shuffled, DISCOUNTED, jobs=1).to_dict() == clinic.to_dict()


def test_rescaling_rewards_rescales_the_answer(clinic):
    log = po.example_log().assign(reward=lambda log: 1e6 * log["reward"] - 3e6)
    fit = po.fit(log, DISCOUNTED, draws=0)
    assert fit.policy == clinic.policy
    assert fit.gain == pytest.approx([1e6 * end for end in clinic.gain], rel=1e-5)


@pytest.mark.parametrize("objective", [DISCOUNTED, po.Horizon(4), po.UntilTerminal()])
def test_current_practice_is_the_value_of_the_counted_chain(objective):
    log, *_, options = random_case(np.random.default_rng(0), ending=0.2)
    moves = pd.crosstab(log["state"], log["next_state"], normalize="index").to_numpy()
    counted = po.MDP(
        np.vstack([moves, np.eye(8)[7]])[:, None],
        np.append(log.groupby("state")["reward"].mean(), 0)[:, None],
        np.bincount(log.loc[log["time"] == 0, "state"], minlength=8) / 200,
        terminal=[7],
    )
    fit = po.fit(log, objective, draws=0, **options)
    assert fit.current.estimate == pytest.approx(po.solve(counted, objective).value)


def test_one_step_episodes_give_about_the_t_interval():
    log = random_case(np.random.default_rng(0), subjects=5000, steps=1).log
    current = po.fit(log[["state", "action", "reward"]], po.Horizon(1), draws=0).current
    low, high = stats.ttest_1samp(log["reward"], 0).confidence_interval()
    assert current.high - current.low == pytest.approx(high - low, rel=0.06)


@pytest.mark.parametrize("discount", [0.5, 0.9999])
def test_large_chains_are_solved_by_either_route(discount):
    ring = sparse.csr_array(np.roll(np.eye(500), 1, axis=1))
    rewards = np.random.default_rng(0).random(500)
    expected = np.linalg.solve(np.eye(500) - discount * ring.toarray(), rewards)
    assert Chain(ring, discount).values(rewards) == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "families",
    [
        ("8 × 3, weak effects", "8 × 3, a loss in 100 steps, 1,000 rows"),
        ("8 × 3, horizon 5, no action matters", "30 × 4, lopsided, no action matters"),
    ],
)
def test_intervals_cover(families):
    """The bounds are those that true 95% intervals would pass 99 times in 100."""
    results = pd.concat([trials(family, 100, seed=1, draws=0) for family in families])
    covered = results[["current", "learned", "gain"]].sum()  # one that is withheld is a miss
    assert (covered >= stats.binom.ppf(0.01, 200, 0.95)).all()
    if "no action matters" in families[0]:
        assert results["better"].sum() <= stats.binom.ppf(0.99, 200, 0.025)
    else:  # an interval could also cover by being too wide to say anything
        assert results["better"][:100].mean() > 0.25


@pytest.mark.skipif(not icu_sepsis_assets(), reason="needs the icu-sepsis package")
def test_icu_sepsis_where_untried_actions_do_harm():
    result = trial(FAMILIES["ICU-Sepsis, untried actions harmful"](np.random.default_rng(0)))
    assert result["true gain"] > 0.08
    assert result["half-width"] < 0.025
    assert result["better"]


def test_the_policy_takes_only_tried_and_allowed_actions():
    log = po.example_log().query("not (state == 'moderate' and action == 'medicate')")
    fit = po.fit(log, DISCOUNTED, allowed={"mild": ["wait", "medicate"]})
    assert "medicate" not in fit.policy["moderate"]
    assert "coach" not in fit.policy["mild"]
    assert fit.optimal is None
    assert "state 'moderate', action 'medicate' has 0" in fit.withheld["optimal"]
    assert "does not show what follows" in str(fit.evaluate({"moderate": "medicate"}))


def test_a_horizon_policy_changes_with_the_steps_left():
    mdp = po.MDP([[[1, 0], [0, 1]], [[1, 0], [1, 0]]], [[1, 0], [4, 4]], reward_noise=0.1)
    fit = po.fit(po.simulate_log(mdp, np.full((2, 2), 0.5), 200, 6), po.Horizon(2), draws=0)
    assert [step["0"] for step in fit.to_dict()["policy_by_step"]] == [{"1": 1}, {"0": 1}]
    assert holds(fit.learned._asdict(), 4)
    assert fit.policy_table()["step"].tolist() == [0, 1, 1]  # every episode starts in state 0


@pytest.mark.parametrize("dropped", [[], ["next_state"]])
def test_an_ending_at_the_horizon_is_no_risk_at_earlier_steps(dropped):
    log = random_case(np.random.default_rng(0), steps=4).log.drop(columns=dropped)
    marked = log.assign(terminated=log["time"] == 3)
    plain, ended = (po.fit(each, po.Horizon(4), draws=0) for each in (log, marked))
    assert ended.gain == pytest.approx(plain.gain)


def test_logged_probabilities_undo_confounding():
    rng = np.random.default_rng(0)
    frail = rng.random(4000) < 0.5
    chance = np.where(frail, 0.9, 0.1)
    treated = rng.random(4000) < chance
    reward = rng.normal(0.5 * treated - 2 * frail)
    log = pd.DataFrame({"state": 0, "action": treated, "reward": reward})
    log["p"] = np.where(treated, chance, 1 - chance)
    assert po.fit(log, po.Horizon(1), draws=0).policy == {0: {False: 1}}
    fit = po.fit(log, po.Horizon(1), probability="p")
    assert fit.policy == {0: {True: 1}}
    assert holds(fit.gain._asdict(), 0.25)
    assert fit.regret is None  # the posterior would count the rows as they came


def test_the_end_of_follow_up_is_not_termination():
    def constant(rows):
        log = pd.DataFrame({"time": range(rows), "state": 0, "action": 0, "reward": 1})
        return po.fit(log, DISCOUNTED, draws=0)

    assert constant(3).current is None
    assert constant(100).current == pytest.approx([10, 10, 10])
    assert constant(100).verdict == "inconclusive"


def test_values_beyond_the_log_are_withheld():
    assert "this far ahead" in po.fit(po.example_log(), po.Discounted(0.99999)).withheld["current"]
    log = random_case(np.random.default_rng(0), ending=0.2).log.drop(columns="terminated")
    fit = po.fit(log, DISCOUNTED)
    assert "state 7. The log has no step from there" in fit.withheld["gain"]
    assert fit.verdict == "inconclusive"
    assert 7 not in fit.policy
    with pytest.raises(po.InputError, match="No episode in the log ends"):
        po.fit(log, po.UntilTerminal())


def test_a_loop_that_the_log_never_leaves_has_no_total():
    mdp = po.MDP([[[0, 0.5, 0.5]], [[0, 1, 0]], [[0, 0, 1]]], np.ones((3, 1)), terminal=[2])
    fit = po.fit(po.simulate_log(mdp, [0, 0, 0], 50, 5), po.UntilTerminal())
    assert "most often in state 1" in fit.withheld["current"]


def test_a_policy_of_ones_own(clinic):
    mdp, habits = example_clinic()
    found = clinic.evaluate(lambda state: "medicate")
    assert holds(found["value"], po.evaluate(mdp, [2] * 4, DISCOUNTED).value)
    table = pd.DataFrame({"state": ["MILD"] * 2, "action": ["wait", "coach"], "probability": 0.5})
    habits[1] = 0.5, 0.5, 0
    assert holds(clinic.evaluate(table)["value"], po.evaluate(mdp, habits, DISCOUNTED).value)
    assert clinic.evaluate({})["gain"]["estimate"] == pytest.approx(0, abs=1e-9)
    with pytest.raises(po.InputError, match="Unknown action 'pray'"):
        clinic.evaluate({"mild": "pray"})


def test_rewards_set_by_the_next_state_follow_the_drawn_transitions():
    log = po.example_log().assign(next_state=lambda log: log["state"].shift(-1))
    log["reward"] = log["next_state"] == "well"
    posterior = po.fit(log, DISCOUNTED, draws=0).posterior
    for model in (posterior.sample(rng=0), posterior.mean()):
        assert model.mean_rewards == pytest.approx(model.transitions[..., 3])


def test_an_agent_goes_on_from_the_log(clinic):
    agent = clinic.agent(rng=0)
    assert agent.posterior.transitions == clinic.posterior.transitions == 4400
    assert agent.act("moderate") == "medicate"
    agent.observe("moderate", "medicate", 1, "well")
    assert agent.posterior.transitions == 4401


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "no objective"),
        ({"objective": po.AverageReward()}, "state a model"),
        ({"objective": DISCOUNTED, "estimator": po.Estimator}, "subclass of Estimator"),
        ({"objective": po.Horizon(10**6)}, "over the limit"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(po.InputError, match=message):
        po.fit(po.example_log(), **options)


def test_a_value_until_terminal_may_exceed_what_the_follow_up_could_earn():
    mdp = po.MDP([[[0.95, 0.05]], [[0, 1]]], [[1], [0]], terminal=[1])
    log = po.simulate_log(mdp, [0, 0], subjects=2000, steps=3)
    for columns in (log, log.drop(columns="next_state")):
        current = po.fit(columns, po.UntilTerminal(), draws=0).current
        assert 16 < current.low < 20 < current.high < 24


def test_why_a_policy_of_ones_own_cannot_be_judged():
    log = pd.DataFrame({"state": ["x", "y"] * 20, "action": ["a", "b"] * 20, "reward": 1})
    fit = po.fit(log, po.Horizon(1), draws=0)
    assert "was never tried" in fit.evaluate({"x": "b"})["withheld"]["value"]
    with pytest.raises(po.InputError, match="several steps"):
        fit.evaluate(pd.DataFrame({"step": [0, 1], "state": "x", "action": "a"}))


@pytest.mark.slow
def test_a_fit_without_draws_does_not_load_the_compiler():
    code = (
        "import sys, pandas as pd, posterity as po\n"
        "log = pd.DataFrame({'state': 0, 'action': [0, 1] * 50, 'reward': range(100)})\n"
        "print(po.fit(log, po.Horizon(1), draws=0))\n"
        "sys.exit('numba' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
