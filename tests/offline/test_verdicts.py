"""Logs on which a careless analysis says "better" when it is not, and the questions of a trial."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import posterity as po
from posterity.offline.missing import excess_loss

ONE_STEP = po.Horizon(1)


def holds(interval, truth):
    return interval.low <= truth <= interval.high


def z_score(interval, truth=0.0):
    return (interval.estimate - truth) / (interval.high - interval.low) * 2 * 1.96


def trial(seed, rows=1000, effect=0.0, states=1):
    rng = np.random.default_rng(seed)
    treated = rng.random(rows) < 0.5
    columns = {"state": rng.integers(states, size=rows), "action": np.where(treated, "B", "A")}
    return pd.DataFrame(columns | {"reward": rng.normal(effect * treated)})


def panel(subjects, steps, **columns):
    subject, time = np.indices((subjects, steps))
    columns |= {"subject": subject, "time": time}
    return pd.DataFrame(
        {name: np.broadcast_to(x, time.shape).ravel() for name, x in columns.items()}
    )


@pytest.mark.parametrize("outcome", ["normal", "rare"])
def test_thin_states_of_pure_noise_show_no_gain(outcome):
    def gain(seed):
        log = trial(seed, 20_000, states=2000)
        if outcome == "rare":
            log["reward"] = log["reward"] > 1.65
        return po.fit(log, ONE_STEP, draws=0, states=2000).gain

    assert abs(np.mean([z_score(gain(seed)) for seed in range(4)])) < 1.3  # its sd is about 0.5


@pytest.mark.slow
def test_steering_towards_states_that_were_lucky_is_no_gain():
    def gain(seed):
        rng = np.random.default_rng(seed)
        moves = np.eye(200)[rng.integers(200, size=(200, 2))] * 0.8 + 0.2 / 200
        mdp = po.MDP(moves, np.zeros((200, 2)), np.full(200, 1 / 200), reward_noise=1.0)
        log = po.simulate_log(mdp, np.full((200, 2), 0.5), 600, 10, rng)
        return po.fit(log, po.Discounted(0.8), draws=0).gain

    assert abs(np.mean([z_score(gain(seed)) for seed in range(10)])) < 0.8


@pytest.mark.parametrize(("z", "verdict"), [(2.15, "inconclusive"), (3.5, "better")])
def test_choosing_the_luckier_of_two_arms_is_paid_for(z, verdict):
    """Noise puts one arm or the other 2.15 standard errors ahead in over 2.5% of trials."""
    log = trial(0)
    arms = log.groupby("action")["reward"]
    error = np.sqrt((arms.var() / arms.size()).sum())
    log["reward"] += z * error * (log["action"] == "B") - arms.transform("mean")
    fit = po.fit(log, ONE_STEP, draws=0)
    assert fit.verdict == verdict
    assert fit.evaluate("B")["verdict"] == "better"


def test_thin_states_borrow_an_effect_that_they_share():
    fit = po.fit(trial(0, 8000, effect=0.3, states=400), ONE_STEP, draws=0, states=400)
    assert np.mean([shares == {"B": 1} for shares in fit.policy.values()]) > 0.88  # alone, 0.75


def test_a_fixed_contrast_is_about_the_two_sample_interval():
    log = trial(0, effect=-0.3)
    fit = po.fit(log, ONE_STEP, draws=0, baseline="A")
    groups = (log["reward"][log["action"] == arm] for arm in "BA")
    low, high = stats.ttest_ind(*groups, equal_var=False).confidence_interval()
    assert fit.contrast("B", "A")[1:] == pytest.approx((low, high), abs=0.04 * (high - low))
    assert fit.arms["B"].estimate == pytest.approx(
        log["reward"][log["action"] == "B"].mean(), abs=0.005
    )
    assert fit.evaluate("B")["verdict"] == "worse"
    assert fit.verdict == "inconclusive"  # the learned policy is the baseline itself
    assert "The best arm is A" in fit.to_dict()["headline"]
    assert "e-0" not in str(fit)  # no rounding error is shown as that gain
    with pytest.raises(po.InputError, match="Unknown action 'C'"):
        fit.contrast("C", "A")


def test_costs_are_rewards_with_their_sign_changed():
    log = trial(0, effect=0.5, states=2).assign(subject=range(1000))
    rewards = po.fit(log, ONE_STEP, draws=0)
    costs = po.fit(log.assign(reward=-log["reward"]), ONE_STEP, draws=0, costs=True)
    assert (costs.policy, costs.verdict, costs.gain) == (rewards.policy, "better", rewards.gain)
    assert costs.arms["B"] == tuple(-rewards.arms["B"][at] for at in (0, 2, 1))
    assert costs.contrast("B", "A").high < 0
    assert costs.to_dict()["best_arm"] == "B"
    assert "lowers the expected cost" in str(costs)


def test_a_cluster_randomised_trial_has_the_interval_of_its_clusters():
    rng = np.random.default_rng(0)
    clinic = np.arange(2000) // 50
    log = pd.DataFrame({"state": 0, "clinic": clinic, "action": clinic % 2})
    log["reward"] = rng.normal(rng.normal(size=40)[clinic])
    means = log.groupby("clinic")["reward"].mean()
    low, high = stats.ttest_ind(means[1::2], means[::2]).confidence_interval()
    found = po.fit(log, ONE_STEP, cluster="clinic", draws=0).contrast(1, 0)
    assert found.high - found.low == pytest.approx(high - low, rel=0.2)
    assert "5 clusters" in po.fit(log[:200], ONE_STEP, cluster="clinic").withheld["gain"]
    with pytest.raises(po.InputError, match="more than one cluster"):
        po.fit(
            log.assign(subject=np.arange(2000) % 7, time=range(2000)), ONE_STEP, cluster="clinic"
        )


def test_rows_with_no_choice_are_the_same_under_every_policy():
    log = trial(0, 6000, effect=0.5).assign(free=np.arange(6000) % 2 == 0)
    log.loc[~log["free"], ["action", "reward"]] = "A", 3.0  # which would make A look best
    fit = po.fit(log, ONE_STEP, available="free")
    assert (fit.policy, fit.verdict) == ({0: {"B": 1}}, "better")
    assert holds(fit.contrast("B", "A"), 0.25)
    assert holds(fit.arms["B"], 1.75)


@pytest.mark.parametrize(
    ("failures_lost", "success", "verdict"), [(0.6, 0.4, "inconclusive"), (0.1, 0.8, "better")]
)
def test_a_gain_must_survive_the_outcomes_that_one_action_lost(failures_lost, success, verdict):
    log, rng = trial(0, 4000), np.random.default_rng(1)
    is_b = log["action"] == "B"
    log["reward"] = 1.0 * (rng.random(4000) < np.where(is_b, success, 0.5))
    log.loc[is_b & (log["reward"] == 0) & (rng.random(4000) < failures_lost), "reward"] = np.nan
    fit = po.fit(log, ONE_STEP, draws=0)
    assert fit.gain.estimate > 0
    assert holds(fit.gain, (success - 0.5) / 2)
    assert holds(fit.learned, success)
    assert holds(fit.current, (success + 0.5) / 2)
    assert holds(fit.contrast("A", "B"), 0.5 - success)
    assert np.ptp(fit.arms["A"]) < 0.05  # it lost nothing
    assert fit.verdict == verdict
    assert ("The best arm is B" in str(fit)) == (verdict == "better") == (not fit.doubts)
    lost = {"decisions": is_b.sum(), "missing": log["reward"].isna().sum(), "dropout": 0}
    assert fit.to_dict()["losses"]["B"] == lost
    assert "0.0% after A" in str(fit)
    assert fit.current.estimate == pytest.approx(
        log.groupby("action")["reward"].transform("mean").mean()
    )


@pytest.mark.slow
def test_a_stated_model_allows_for_hidden_failures_too():
    log = trial(0, 2000).assign(state=np.random.default_rng(1).normal(size=2000))
    log.loc[(log["action"] == "B") & (log["reward"] < -0.5), "reward"] = np.nan
    fit = po.fit(log, ONE_STEP, prior=po.Linear(), draws=100)
    assert fit.gain.estimate > 0.15
    assert holds(fit.gain, 0)
    assert holds(fit.arms["B"], 0)
    assert fit.optimal is None


def test_losses_that_do_not_differ_seldom_widen_an_interval_however_thin_the_states():
    rng, alarms = np.random.default_rng(0), 0
    for _ in range(400):
        decisions = rng.poisson(rng.exponential(size=(200, 4)) * [20, 5, 1, 0.01])
        lost = rng.binomial(decisions, rng.uniform(0, 0.1, (200, 1)))
        alarms += excess_loss(decisions - lost, lost).any()
    assert alarms / 400 <= 0.06


def test_responders_who_have_no_second_action_keep_their_outcome():
    rng, n = np.random.default_rng(0), 3000
    first, second = rng.choice(["A", "B"], n), rng.choice(["C", "D"], n)
    responds = rng.random(n) < np.where(first == "A", 0.6, 0.3)
    log = panel(
        n,
        2,
        state=np.column_stack([["start"] * n, np.where(responds, "responder", "not")]),
        action=np.column_stack([first, np.where(responds, None, second)]),
        reward=np.column_stack(
            [np.zeros(n), rng.normal(1 + responds + 0.5 * (second == "D") * ~responds)]
        ),
    )
    fit = po.fit(log, po.Horizon(2))
    assert fit.to_dict()["policy_by_step"] == [{"start": {"A": 1}}, {"not": {"D": 1}}]
    assert fit.policy_table()["state"].tolist() == ["start", "not"]
    assert holds(fit.learned, 0.6 * 2 + 0.4 * 1.5)


def test_a_trial_that_assigns_each_subject_once_cannot_endorse_switching():
    rng = np.random.default_rng(0)
    arm, state = rng.integers(2, size=(600, 1)), rng.integers(2, size=(600, 5))
    log = panel(600, 5, state=state, action=arm, reward=rng.normal(1.0 * (arm == state)))
    fit = po.fit(log, po.Horizon(4))
    for step in fit.to_dict()["policy_by_step"][1:]:
        assert all(state.endswith(f"after {action}") for state in step for action in step[state])
    assert holds(fit.gain, 0.5)  # from the first step alone; switching would gain 2
    assert holds(fit.arms[1], 2)
    assert "never tried" in fit.evaluate({0: 0, 1: 1})["withheld"]["gain"]
    assert fit.agent(rng=0).act(0) == 0


def stratified(seed, rows=2000):
    """The frail are treated less, and do worse. Treatment does nothing."""
    rng = np.random.default_rng(seed)
    frail = rng.random(rows) < 0.5
    chance = np.where(frail, 0.2, 0.8)
    treated = rng.random(rows) < chance
    columns = {
        "x": rng.normal(size=rows),
        "state": rng.integers(3, size=rows),
        "action": 1 * treated,
    }
    columns |= {"reward": rng.normal(-1.0 * frail), "p": np.where(treated, chance, 1 - chance)}
    return pd.DataFrame(columns)


@pytest.mark.slow
def test_a_model_that_ignores_the_logged_probabilities_is_not_believed():
    fit = po.fit(stratified(0), ONE_STEP, state="x", probability="p", prior="linear", draws=100)
    assert fit.gain.low > 0
    assert fit.verdict == "inconclusive"
    assert "does not confirm" in fit.to_dict()["headline"]
    assert {name.split(",")[0] for name in fit.to_dict()["method"]["parameters"]} == {"rewards"}


def test_logged_probabilities_count_in_thin_states_too():
    log = stratified(0, 20_000).assign(state=np.arange(20_000) % 2000)
    assert abs(z_score(po.fit(log, ONE_STEP, probability="p", states=2000, draws=0).gain)) < 3


@pytest.mark.slow
def test_subjects_who_differ_are_not_taken_for_an_effect():
    def fit(seed):
        rng = np.random.default_rng(seed)
        level, habit = rng.normal(size=(30, 1)), rng.uniform(0.1, 0.9, (30, 1))
        columns = {"action": 1 * (rng.random((30, 100)) < habit), "x": rng.normal(size=(30, 100))}
        log = panel(30, 100, reward=rng.normal(2 * level, size=(30, 100)), **columns)
        return po.fit(log, ONE_STEP, state="x", prior="linear", draws=100)

    fits = [fit(seed) for seed in range(10)]
    assert sum(fit.gain.low > 0 for fit in fits) >= 3  # the model alone is misled
    assert sum(fit.verdict == "better" for fit in fits) <= 1  # each has a chance of 1 in 40


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.integers(0, 10**6),
    st.sampled_from([1, 3, 12, 60]),
    st.sampled_from([ONE_STEP, po.Horizon(3), po.Discounted(0.8), po.UntilTerminal()]),
    st.sets(st.sampled_from(["available", "probability", "costs", "missing", "once"])),
)
def test_any_small_log_gives_ordered_intervals_or_reasons(seed, subjects, objective, features):
    rng, shape = np.random.default_rng(seed), (subjects, 6)
    log = panel(
        *shape,
        state=rng.integers(3, size=shape),
        action=rng.integers(2, size=(subjects, 1) if "once" in features else shape),
        reward=np.where(
            rng.random(shape) < 0.2 * ("missing" in features), np.nan, rng.random(shape)
        ),
        terminated=(rng.random(shape) < 0.1) | (np.arange(6) == 5),
        available=rng.random(shape) < 0.7,
        probability=0.5,
    )
    options = {name: name for name in features & {"available", "probability"}}
    fit = po.fit(log, objective, draws=0, costs="costs" in features, **options)
    document = fit.to_dict()
    for name in ("current", "learned", "gain"):
        found = getattr(fit, name)
        assert name in fit.withheld if found is None else found.low <= found.estimate <= found.high
    assert {*document["arms_withheld"]} == {str(arm) for arm, x in fit.arms.items() if x is None}
    if fit.gain:
        assert fit.contrast("learned", "learned") == pytest.approx([0, 0, 0], abs=1e-6)
        assert fit.evaluate({})["gain"]["estimate"] == pytest.approx(0, abs=1e-9)
    assert len(fit.policy_table().columns) >= 8


@pytest.mark.parametrize("costs", [False, True])
def test_the_best_possible_is_never_below_an_arm(costs):
    sign = -1 if costs else 1
    for seed in range(8):
        log = trial(seed, 1000, effect=0.1).assign(state=np.arange(1000) % 4)
        fit = po.fit(log, ONE_STEP, costs=costs, draws=100)
        others = [*fit.arms.values(), fit.current, fit.learned, fit.rule.value]
        assert sign * fit.optimal.estimate >= max(sign * one.estimate for one in others)
        assert fit.optimal.low <= fit.optimal.estimate <= fit.optimal.high


def test_the_subject_may_be_named_as_the_cluster():
    log, goal = po.example_log(), po.Discounted(0.9)
    named = po.fit(log, goal, cluster="subject", draws=0)
    assert named.gain == po.fit(log, goal, draws=0).gain
