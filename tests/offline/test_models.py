from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import posterity as po
from posterity.inference.draws import Draws
from posterity.io.logs.reader import read_log
from posterity.io.logs.reading import Reading
from posterity.offline.model_checks import check_independence, check_trend
from posterity.offline.posterior import SelectionBias

BUSES = Path(__file__).parents[3] / "shared" / "data" / "rust_bus.csv"
DISCOUNTED = po.Discounted(0.9)
PRACTICE = np.column_stack([np.linspace(0.95, 0.4, 6), np.linspace(0.05, 0.6, 6)])


def wear(chances, low=0, states=6):
    """Action 0 goes on, and action 1 starts again from state 0."""
    transitions = np.zeros((states, 2, states))
    for state in range(states):
        for step, chance in enumerate(chances, low):
            transitions[state, 0, np.clip(state + step, 0, states - 1)] += chance
    transitions[:, 1] = transitions[0, 0]
    return transitions


def cost(state, action):
    return -4.0 if action else -0.5 * state


COSTS = np.array([[cost(state, action) for action in (0, 1)] for state in range(6)])
MACHINE = po.MDP(wear([0.6, 0.4]), COSTS)


@pytest.fixture(scope="module")
def log():
    return po.simulate_log(MACHINE, PRACTICE, 100, 20).drop(columns="reward")


def test_increments_away_from_the_ends_are_dirichlet():
    prior = po.Increments(steps=(-2, 1))
    posterior = po.Posterior(9, 1, rewards=np.zeros((9, 1)), prior=prior)
    posterior.update([4, 5, 3, 4, 4], [0] * 5, [0] * 5, [2, 6, 4, 5, 4])
    truth = stats.dirichlet(np.array([1, 0, 1, 3]) + 1 / 4)
    draws = posterior.sample(20_000, rng=0).transitions[:, 3, 0, 1:5]
    assert posterior.mean().transitions[3, 0, 1:5] == pytest.approx(truth.mean())
    assert np.cov(draws.T) == pytest.approx(truth.cov(), abs=1e-3)


def test_moves_cut_short_at_the_ends_do_not_bias_the_increments():
    mdp = po.MDP(wear([0.1, 0.15, 0.2, 0.25, 0.3], low=-2), COSTS)
    log = po.simulate_log(mdp, PRACTICE, 2000, 30)
    fit = po.fit(log, DISCOUNTED, prior=po.Increments({1: 0}), draws=100)
    assert fit.posterior.mean().transitions == pytest.approx(mdp.transitions, abs=0.01)


@pytest.mark.parametrize(
    "prior",
    [po.Increments({"1": "0"}), po.Parametric(lambda p: wear([1 - p, p]), {"p": stats.beta(1, 1)})],
)
def test_a_right_model_passes_its_checks_and_holds_the_truth(log, prior):
    fit = po.fit(log, DISCOUNTED, prior=prior, reward=cost)
    best, current = po.solve(MACHINE, DISCOUNTED), po.evaluate(MACHINE, PRACTICE, DISCOUNTED).value
    assert fit.policy == {state: {action: 1} for state, action in enumerate(best.policy)}
    assert fit.optimal.low < best.value < fit.optimal.high
    assert fit.gain.estimate == pytest.approx(best.value - current, rel=0.15)
    assert fit.verdict == "better"
    assert all(check["passed"] for check in fit.to_dict()["method"]["checks"])
    assert fit.to_dict()["method"]["selection_bias"] == 0
    assert fit.evaluate(best.policy)["value"] == fit.learned._asdict()


def test_parameters_match_the_conjugate_posterior(log):
    prior = po.Parametric(lambda p: (wear([1 - p, p]), COSTS), {"p": stats.beta(1, 1)})
    found = po.fit(log, DISCOUNTED, prior=prior).to_dict()["method"]["parameters"]["p"]
    origin = log["state"] * (1 - log["action"])
    moved = (log["next_state"] > origin)[origin < 5]
    limits = stats.beta(1 + moved.sum(), 1 + (~moved).sum()).interval(0.95)
    assert (found["low"], found["high"]) == pytest.approx(limits, abs=0.003)


def test_a_wrong_model_loses_its_numbers():
    transitions = wear([0.6, 0.4])
    transitions[:, 1] = np.eye(6)[3]  # a repair that the model takes to be as good as new
    log = po.simulate_log(po.MDP(transitions, COSTS), PRACTICE, 100, 20)
    fit = po.fit(log, DISCOUNTED, prior=po.Increments({1: 0}))
    assert (fit.verdict, fit.gain, fit.optimal) == ("inconclusive", None, None)
    assert "does not fit the log" in fit.withheld["learned"]


def test_an_agent_keeps_the_model_and_can_be_saved(log, tmp_path):
    agent = po.fit(log, DISCOUNTED, prior=po.Increments({1: 0}), reward=cost).agent(rng=0)
    agent.observe(0, 0, 0.0, 1)
    agent.save(tmp_path / "agent.npz")
    resumed = po.load_agent(tmp_path / "agent.npz")
    assert (resumed.act(0), resumed.act(5), resumed.posterior.transitions) == (0, 1, 2001)
    with pytest.raises(po.InputError, match="rules out"):
        agent.observe(0, 0, 0.0, 4)


def test_what_a_model_cannot_know_is_refused(log):
    with pytest.raises(po.InputError, match="says nothing of its reward"):
        po.fit(log.assign(reward=1), DISCOUNTED, prior=po.Increments({1: 0}), states=8)
    with pytest.raises(po.InputError, match="need the order of the states"):
        po.fit(po.example_log(), DISCOUNTED, prior=po.Increments())


@pytest.mark.skipif(not BUSES.exists(), reason="needs Rust's (1987) bus data")
def test_bus_engines():
    options = {"subject": "bus_id", "time": "month", "state": "mileage_bin"}
    options["reward"] = lambda miles, action: -10.075 if action == "replace" else -0.002293 * miles
    log, objective = pd.read_csv(BUSES).query("group == 4"), po.Discounted(0.9999)
    plain = po.fit(log, objective, **options).to_dict()
    assert (plain["transitions"], plain["verdict"]) == (4292, "inconclusive")
    assert {"current", "learned", "gain", "optimal", "regret"} <= set(plain["withheld"])

    fit = po.fit(log, objective, prior=po.Increments({"replace": 0}), states=90, **options)
    method = fit.to_dict()["method"]
    assert method["thresholds"][0]["estimate"] == "74"
    low, high = 1e-4 * np.array(fit.inference.value.interval())
    assert (method["per_step"]["estimate"], low, high) == pytest.approx(
        [-0.1665, -0.1687, -0.1644], abs=3e-4
    )
    # The model fails its checks, and the log's own value is -0.1673 with an error of 0.0014.
    ends = 1e-4 * np.array(fit.estimator.estimate("learned")[1:3])
    assert ends == pytest.approx((-0.1702, high), abs=5e-4)
    # Mileage in bins is not quite Markov, which widens the interval again.
    assert fit.diagnostics["markov"]["passed"] is False
    assert method["per_step"]["low"] < ends[0] < ends[1] < method["per_step"]["high"]


def test_an_action_that_does_nothing_is_seldom_called_better():
    def verdict(seed):
        rng = np.random.default_rng(seed)
        state = rng.integers(12, size=750)
        rows = {
            "state": state,
            "action": rng.integers(2, size=750),
            "reward": rng.normal(-0.1 * state),
            "next_state": np.clip(state + rng.integers(-1, 2, 750), 0, 11),
        }
        return po.fit(pd.DataFrame(rows), po.Horizon(3), prior=po.Increments(), draws=200).verdict

    assert [verdict(seed) for seed in range(8)].count("better") <= 1


@pytest.mark.parametrize("choices", [1, 4, 30])
def test_selection_bias_undoes_the_choice_of_signs_that_are_only_noise(choices):
    """Each choice is worth ± its effect, which is 0 and is measured with standard normal error."""
    rng, gains, alarms = np.random.default_rng(0), [], []
    for _ in range(1000):
        worth = abs(rng.normal(size=choices)) + rng.normal(size=(400, choices))
        gain = Draws(worth.sum(axis=1))
        bias = SelectionBias.of(Draws(abs(worth).sum(axis=1) - gain.draws))
        gains.append(gain.median - bias.estimate)
        alarms.append(gain.interval()[0] > bias.low)
    assert np.mean(gains) == pytest.approx(0, abs=4 * stats.sem(gains))
    assert np.mean(alarms) <= 0.05


@pytest.mark.parametrize(
    ("prior", "draws"), [(None, 2), (po.Increments(), 99), (po.Increments(), 0), ("linear", 0)]
)
def test_too_few_draws_for_an_interval_are_refused(log, prior, draws):
    with pytest.raises(po.InputError, match=f"at least 100 posterior draws, not {draws}"):
        po.fit(log, DISCOUNTED, prior=prior, reward=cost, draws=draws)


def test_a_model_with_costs_is_fitted_in_costs():
    def machine(breaks):
        moves = [[[1 - breaks, breaks], [1, 0]], [[0, 1], [1, 0]]]
        return po.MDP(moves, [[0, 2], [5, 2]], costs=True)

    objective, truth = po.Horizon(5), machine(0.2)
    log = po.simulate_log(truth, np.full((2, 2), 0.5), subjects=400, steps=5).drop(columns="cost")
    fit = po.fit(log, objective, prior=po.Parametric(machine, stats.uniform()), draws=200)
    assert fit.learned.estimate == pytest.approx(po.solve(truth, objective).value, rel=0.15)
    assert fit.inference.value.median == pytest.approx(fit.learned.estimate, rel=0.05)


@pytest.mark.slow
def test_a_models_rule_is_valued_in_the_model():
    state = np.arange(6)[:, None]
    moves = 0.5 * (np.eye(6)[np.maximum(state - 1, 0)] + np.eye(6)[np.minimum(state + 1, 5)])
    mdp = po.MDP(
        moves.repeat(2, axis=1), (state - 2.5) * [0, 1], np.full(6, 1 / 6), reward_noise=0.3
    )
    log = po.simulate_log(mdp, np.full((6, 2), 0.5), 60, 15, 0)
    rule = po.fit(log, po.Discounted(0.8), prior=po.Increments(), draws=200).rule
    assert (rule.text, rule.verdict) == ("if state >= 3:\n    1\nelse:\n    0", "better")
    starts = log.groupby("subject")["state"].first()
    assert (
        rule.value.low < po.solve(mdp, po.Discounted(0.8)).values[starts].mean() < rule.value.high
    )


def test_a_model_gives_no_policy_for_a_trial_that_assigns_each_subject_once(tmp_path):
    arms = [po.simulate_log(MACHINE, np.eye(2)[[arm] * 6], 40, 10, arm) for arm in (0, 1)]
    arms[1]["subject"] += 40
    log = pd.concat(arms).drop(columns="reward")
    prior = po.Increments({1: 0})
    fit = po.fit(log, DISCOUNTED, prior=prior, reward=cost, states=6, draws=100)
    assert (fit.policy, fit.rule, fit.learned, fit.regret) == (None,) * 4
    assert fit.policy_table().empty
    assert fit.arms[1].estimate == pytest.approx(-40)
    assert "from state" not in str(fit)
    fit.save(tmp_path)
    assert "<h2>The learned policy" not in (tmp_path / "report.html").read_text()
    with pytest.raises(po.InputError, match="never follows"):
        fit.recommend(log)


def test_checks_of_a_model_speak_of_costs(log):
    def checks(**options):
        fit = po.fit(log, DISCOUNTED, prior=po.Increments({1: 0}), draws=100, **options)
        return fit.to_dict()["method"]["checks"][-1]["detail"]

    as_costs = checks(reward=lambda state, action: -cost(state, action), costs=True)
    assert "at -" in checks(reward=cost)
    assert "-" not in as_costs


def test_a_gain_allows_for_current_practice_being_estimated():
    """The model is right, and nearly all of the gain's error is in how often the log replaced."""
    best, current = po.solve(MACHINE, DISCOUNTED), po.evaluate(MACHINE, PRACTICE, DISCOUNTED)
    logs = (po.simulate_log(MACHINE, PRACTICE, 100, 20, seed) for seed in range(10))
    prior = po.Increments({1: 0})
    gains = [po.fit(log, DISCOUNTED, prior=prior, reward=cost, draws=200).gain for log in logs]
    assert sum(gain.low < best.value - current.value < gain.high for gain in gains) >= 8


def test_next_states_that_do_not_fit_widen_the_intervals():
    transitions = np.array([wear([1 - p, p])[at] for at, p in enumerate(np.linspace(0.3, 0.5, 6))])
    transitions[:, 1] = transitions[0, 0]
    machine = po.MDP(transitions, COSTS)
    log = po.simulate_log(machine, PRACTICE, 300, 20)
    fit = po.fit(log, DISCOUNTED, prior=po.Increments({1: 0}), reward=cost, draws=200)
    truth = po.evaluate(machine, fit.estimator.policy[0], DISCOUNTED).value
    assert not fit.to_dict()["method"]["checks"][0]["passed"]
    assert fit.learned.low < truth < fit.learned.high
    assert np.ptp(fit.learned) > 1.3 * np.ptp(fit.inference.value.interval())
    assert "fails a check" in fit.withheld["optimal"]


WEAR = po.Parametric(lambda p: (wear([1 - p, p]), COSTS), {"p": stats.uniform()})


def failed_checks(fit):
    return {check["name"] for check in fit.to_dict()["method"]["checks"] if not check["passed"]}


def log_of_machines(chances, steps=20):
    """A subject for each chance of wear, with the chances in the column `site`."""
    rng, logs = np.random.default_rng(0), []
    for at, (p, count) in enumerate(zip(*np.unique(chances, return_counts=True), strict=True)):
        log = po.simulate_log(po.MDP(wear([1 - p, p]), COSTS), PRACTICE, count, steps, rng)
        logs.append(log.assign(subject=log["subject"] + 1000 * at, site=at))
    return pd.concat(logs)


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("cluster", [None, "site"])
def test_a_parameter_of_subjects_who_differ_has_the_sandwich_interval(cluster, is_large):
    log = log_of_machines(np.linspace(0.1, 0.7, 20).repeat(5))

    def likelihood(state, action, after, p):
        origin = state * (1 - action)
        return p * (after == np.minimum(origin + 1, 5)) + (1 - p) * (after == origin)

    prior = replace(WEAR, likelihood=likelihood, vectorised=True) if is_large else WEAR
    fit = po.fit(log, DISCOUNTED, prior=prior, cluster=cluster, draws=200)
    origin = log["state"] * (1 - log["action"])
    moved = (log["next_state"] > origin)[origin < 5]
    by_unit = (moved - moved.mean()).groupby(log[cluster or "subject"][origin < 5].to_numpy()).sum()
    reach = stats.t(len(by_unit) - 1).ppf(0.975) * by_unit.sem() * len(by_unit) / len(moved)
    found = fit.to_dict()["method"]["parameters"]["p"]
    assert "independence" in failed_checks(fit)
    assert (found["high"] - found["low"]) / 2 == pytest.approx(reach, rel=0.25)
    assert reach > 1.6 * np.ptp(fit.inference.parameters["p"].interval()) / 2
    assert "fits such logs best" in str(fit)
    assert "p" not in fit.inference.to_dict()
    assert "fails a check" in fit.inference.withheld["parameters"]


def test_rewards_that_tell_of_a_parameter_count_in_its_sandwich():
    rng = np.random.default_rng(0)
    rewards = rng.normal(rng.normal(size=(50, 1)), 1, (50, 10))
    subject, time = np.indices(rewards.shape).reshape(2, -1)
    rows = {"subject": subject, "time": time, "state": 0, "action": 0, "next_state": 0}
    prior = po.Parametric(lambda mean: ([[[1]]], [[mean]]), {"mean": stats.norm()}, reward_noise=1)
    fit = po.fit(
        pd.DataFrame(rows | {"reward": rewards.ravel()}), DISCOUNTED, prior=prior, draws=100
    )
    found = fit.to_dict()["method"]["parameters"]["mean"]
    assert found["high"] - found["low"] == pytest.approx(4 * stats.sem(rewards.mean(1)), rel=0.25)


def test_rewards_that_never_vary_are_known_even_from_one_row(log):
    is_rare = (log["state"] == 4) & (log["action"] == 0)
    log = log[~is_rare | (is_rare.cumsum() == 1)]
    log = log.assign(reward=COSTS[log["state"], log["action"]])
    stated, listed, noisy = (
        po.fit(rows, DISCOUNTED, prior=po.Increments({1: 0}), reward=reward, draws=200).inference
        for rows, reward in (
            (log, cost),
            (log, "reward"),
            (log.assign(reward=log["reward"] + (log.index == 0)), "reward"),
        )
    )
    assert listed.optimal_value.interval() == pytest.approx(stated.optimal_value.interval())
    assert noisy.optimal_value.sd > 2 * stated.optimal_value.sd


def test_one_actions_fixed_rewards_do_not_vouch_for_a_rare_gamble():
    """It pays 1 with probability 0.7, and otherwise −4. Its four rows all won, by luck."""
    rows = np.arange(400)
    log = pd.DataFrame({"subject": rows, "state": rows % 2, "action": 1 * (rows < 4)})
    log = log.assign(reward=log["action"], next_state=log["state"])
    fit = po.fit(log, po.Discounted(0.5), prior=po.Increments(), draws=200)
    assert fit.posterior.sample(50, rng=0).mean_rewards[:, 0, 1].std() > 0.01
    assert fit.arms[1].high - fit.arms[1].low > 0.1


def test_clusters_widen_the_intervals_and_too_few_leave_none(log):
    options = {"prior": WEAR, "draws": 100, "cluster": "site"}
    fit = po.fit(log.assign(site=log["subject"] % 5), DISCOUNTED, **options)
    assert not failed_checks(fit)
    assert "clusters" in fit.withheld["optimal"]
    assert fit.to_dict()["method"]["resamples"]
    fit = po.fit(log.assign(site=log["subject"] % 4), DISCOUNTED, **options)
    assert "at least 5 clusters" in fit.withheld["learned"] == fit.withheld["parameters"]


def test_a_failed_markov_check_counts_against_a_model_that_passes_its_own(log):
    noise = np.random.default_rng(0).normal(size=len(log) + 1)
    log = log.assign(reward=COSTS[log["state"], log["action"]] + noise[1:] - 0.5 * noise[:-1])
    fit = po.fit(log, DISCOUNTED, prior=po.Increments({1: 0}), draws=200)
    [turn] = fit.to_dict()["method"]["thresholds"]
    assert not failed_checks(fit)
    assert fit.inference.best_action[int(turn["low"]), 1] < 0.025  # the model alone rules it out
    assert "Markov assumption failed" in fit.inference.withheld["value"]


def test_a_wrong_models_threshold_holds_the_true_one():
    """Wear slows with age, so the model is sure that it pays to replace a state too soon."""
    transitions = np.array([wear([1 - p, p])[at] for at, p in enumerate(np.linspace(0.6, 0.3, 6))])
    transitions[:, 1] = transitions[0, 0]
    machine = po.MDP(transitions, COSTS - [0, 0.45])
    log, policy = po.simulate_log(machine, PRACTICE, 200, 20), po.solve(machine, DISCOUNTED).policy
    fit = po.fit(log, DISCOUNTED, prior=po.Increments({1: 0}), draws=200)
    [turn] = fit.to_dict()["method"]["thresholds"]
    assert fit.inference.best_action[policy.argmax() - 1, 1] >= 0.975
    assert int(turn["low"]) <= policy.argmax() <= int(turn["high"] or 6)


@pytest.mark.parametrize(
    ("prior", "name"), [(WEAR, "parameters"), (po.Increments({1: 0}), "thresholds")]
)
def test_findings_are_withheld_with_the_numbers(prior, name, tmp_path):
    log = po.simulate_log(po.MDP(wear([0.6, 0.4]), COSTS), PRACTICE, 100, 20)
    rises = log["action"].eq(0) & log["state"].between(3, 4)
    log["next_state"] = log["next_state"].mask(rises, log["state"] + 1).mask(log["action"] == 1, 0)
    fit = po.fit(log, DISCOUNTED, prior=prior, draws=100)
    fit.save(tmp_path)
    assert "does not fit" in fit.withheld[name] == fit.withheld["learned"]
    assert name not in fit.to_dict()["method"]
    assert fit.inference.to_dict()["optimal_value"] is None
    for text in (str(fit), (tmp_path / "report.html").read_text()):
        assert f"{name}. The model does not fit" in " ".join(text.split())


def test_findings_allow_for_outcomes_that_one_action_loses():
    log = po.simulate_log(MACHINE, PRACTICE, 100, 20)
    log["reward"] = log["reward"].mask(log["action"].eq(1) & (log["subject"] % 2 == 0))
    fit = po.fit(log, DISCOUNTED, prior=po.Increments({1: 0}), draws=100)
    assert "lose more outcomes" in fit.withheld["thresholds"]
    per_step = fit.to_dict()["method"]["per_step"]
    assert list(per_step.values()) == pytest.approx(0.1 * np.array(fit.learned))


def test_a_discrete_parameter_of_a_wrong_model_is_withheld():
    prior = po.Parametric(lambda n: WEAR.function(n / 10), {"n": stats.randint(1, 10)})
    fit = po.fit(log_of_machines([0.2, 0.6] * 50), DISCOUNTED, prior=prior, draws=100)
    assert fit.to_dict()["method"]["parameters"] == {}
    assert "Withheld: parameter n. The model fails a check" in str(fit)


def test_the_checks_of_trend_and_independence_are_quiet_only_where_they_should_be():
    solution, failures = po.solve(MACHINE, DISCOUNTED), []
    rising = np.array([wear([1 - p, p])[at] for at, p in enumerate(np.linspace(0.3, 0.6, 6))])
    rising[:, 1] = rising[0, 0]
    for seed, mdp in enumerate([MACHINE] * 40 + [po.MDP(rising, COSTS)] * 5):
        steps = read_log(po.simulate_log(mdp, PRACTICE, 100, 20, seed), Reading()).trajectories
        checks = (
            check_trend(steps, MACHINE.matrix),
            check_independence(steps, steps.subjects, solution),
        )
        failures.append([not check.passed for check in checks])
    assert np.sum(failures[:40]) <= 3
    assert np.sum(failures[40:], axis=0).tolist() == [5, 0]


@pytest.mark.slow
@pytest.mark.parametrize("is_thin", [False, True])
def test_a_dirichlet_prior_allows_for_choosing_the_policy(is_thin):
    """One action is far better in one state. Elsewhere, what seems better is noise."""
    rewards, covered = np.zeros((20, 3)), 0
    rewards[0, 0] = 20
    mdp = po.MDP(np.full((20, 3, 20), 1 / 20), rewards, np.full(20, 1 / 20), reward_noise=3.0)
    practice = np.full((20, 3), 1 / 3)
    practice[0] = [0.96, 0.02, 0.02] if is_thin else practice[0]
    for seed in range(6):
        log = po.simulate_log(mdp, practice, 3000, 1, seed)
        fit = po.fit(log, po.Horizon(1), prior=po.Dirichlet(), draws=200)
        truth = po.evaluate(mdp, fit.estimator.policy, po.Horizon(1)).values[log["state"]].mean()
        assert ("regret" in fit.withheld) == is_thin
        covered += fit.learned.low < truth < fit.learned.high
    assert covered >= 5


@pytest.mark.slow
@pytest.mark.parametrize("cluster", [None, "site"])
def test_intervals_for_average_reward_are_of_the_reward_per_step(cluster):
    goal, prior, covered = po.AverageReward(), po.Increments({1: 0}), 0
    truths = po.evaluate(MACHINE, PRACTICE, goal).gain, po.solve(MACHINE, goal).gain
    for seed in range(8):
        log = po.simulate_log(MACHINE, PRACTICE, 100, 20, seed).eval("site = subject // 2")
        fit = po.fit(log, goal, prior=prior, reward=cost, cluster=cluster, draws=200)
        for found, truth in zip((fit.current, fit.learned), truths, strict=True):
            covered += found.low < truth < found.high
            assert np.ptp(found) < 0.3
    assert covered >= 13
