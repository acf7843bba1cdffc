"""WCLS and EMEE, against the papers' formulas written out, reference values and known truths."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from effects_coverage import covers, trial
from scipy import optimize, stats

import posterity as po
from posterity.cli.app import run
from posterity.offline.wcls import wcls

DATA = Path(__file__).parents[3] / "shared" / "data"
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="the reference data are not here")


def centred(log):
    """The papers' weights, and their design with the action centred."""
    a, p = log.action.to_numpy(), log.probability.to_numpy()
    harmonic = np.array([stats.hmean(p[a == 0]), stats.hmean(p[a == 1])])
    numerator = harmonic / harmonic.sum()
    f = np.column_stack([np.ones(len(log)), log.day])
    g = np.column_stack([f, log.x])
    return numerator[a] / p, g, f, np.hstack([g, (a - numerator[1])[:, None] * f])


def mancl_derouen(subjects, left, right, residuals):
    bread, meat = np.linalg.inv(left.T @ right), 0
    for own in (subjects == one for one in np.unique(subjects)):
        leverage = right[own] @ bread @ left[own].T
        score = left[own].T @ np.linalg.solve(np.eye(own.sum()) - leverage, residuals[own])
        meat = meat + np.outer(score, score)
    return np.sqrt(np.diag(bread @ meat @ bread.T))


@pytest.mark.parametrize("steps", [3, 20])
def test_wcls_is_the_published_estimator(steps):
    log = pd.DataFrame(trial(1, steps=steps, effect=0.3)).sample(frac=0.9, random_state=0)
    weights, _, _, design = centred(log)
    left, y = design * weights[:, None], log.reward.to_numpy()
    solution = np.linalg.solve(left.T @ design, left.T @ y)
    se = mancl_derouen(log.subject.to_numpy(), left, design, y - design @ solution)
    found = po.effects(log, adjust="x", by="day").summary()
    assert list(found.columns) == ["estimate", "se", "low", "high"]
    assert list(found.index) == ["1 vs 0", "1 vs 0 × day"]
    np.testing.assert_allclose(found.estimate, solution[-2:], rtol=1e-7)
    np.testing.assert_allclose(found.se, se[-2:], rtol=1e-7)
    if steps == 20:
        np.testing.assert_allclose(found.high - found.estimate, stats.t.ppf(0.975, 25) * se[-2:])


def test_risk_ratios_solve_the_published_equation():
    log = pd.DataFrame(trial(2, steps=60, effect=0.4, slope=-0.3, binary=True))
    weights, g, f, design = centred(log)
    left, y, a = design * weights[:, None], log.reward.to_numpy(), log.action.to_numpy()

    def residuals(theta):
        return np.exp(-a * (f @ theta[3:])) * (y - np.exp(g @ theta[:3] + a * (f @ theta[3:])))

    solution = optimize.root(lambda theta: left.T @ residuals(theta), np.zeros(5), tol=1e-12).x
    slopes = -optimize.approx_fprime(solution, residuals)
    se = mancl_derouen(log.subject.to_numpy(), left, slopes, residuals(solution))
    found = po.effects(log, adjust="x", by="day").summary("ratio")
    np.testing.assert_allclose(np.log(found.estimate), solution[3:], rtol=1e-6)
    np.testing.assert_allclose(found.se, se[3:], rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("subjects", "steps", "effect", "binary"),
    [(8, 10, 0, False), (30, 20, 0.3, False), (40, 2, 0, False), (15, 30, 0.3, True)],
)
def test_intervals_cover(subjects, steps, effect, binary):
    covered = [covers(seed, subjects, steps, effect, binary) for seed in range(1000)]
    assert (np.mean(covered, axis=0) > 0.925).all()
    assert subjects < 30 or (np.mean(covered, axis=0) < 0.98).all()


def test_a_category_of_four_subjects_is_covered():
    covered = []
    for seed in range(400):
        log = trial(seed, subjects=60, steps=10)
        arrays = (log[name] for name in ("reward", "action", "probability", "subject"))
        terms = wcls(*arrays, None, (log["subject"] < 4)[:, None])
        covered += [] if terms.reason[0, 1] else [terms.low[0, 1] < 0 < terms.high[0, 1]]
    assert len(covered) > 300
    assert np.mean(covered) > 0.93


def test_several_actions_with_probabilities_that_vary():
    rng = np.random.default_rng(3)
    is_ill = rng.random(30_000) < 0.5
    chances = np.where(is_ill[:, None], [0.1, 0.2, 0.7], [0.6, 0.3, 0.1])
    action = (rng.random((30_000, 1)) > chances.cumsum(axis=1)).sum(axis=1)
    log = pd.DataFrame(
        {
            "subject": np.arange(30_000) // 100,
            "action": np.array(["wait", "call", "text"])[action],
            "probability": chances[np.arange(30_000), action],
            "reward": np.array([0, 1, 0.5])[action] - 2 * is_ill + rng.normal(size=30_000),
        }
    )
    found = po.effects(log).summary()
    assert list(found.index) == ["call vs wait", "text vs wait"]
    np.testing.assert_allclose(found.estimate, [1, 0.5], atol=0.08)
    against_text = po.effects(log, baseline="Text").summary()
    assert against_text.estimate["wait vs text"] == pytest.approx(-found.estimate["text vs wait"])

    only_if_ill = log[is_ill | (action < 2)].copy()
    only_if_ill.loc[~is_ill[only_if_ill.index], "probability"] /= 0.9
    only_if_ill = pd.concat(
        [only_if_ill, only_if_ill[~is_ill[only_if_ill.index]].sample(frac=1 / 9)]
    )
    assert "not possible in every row" in po.effects(only_if_ill).withheld["text vs wait"]


def test_categories_gaps_availability_and_missing_outcomes():
    log = pd.DataFrame(trial(4, subjects=60, steps=50))
    rng = np.random.default_rng(0)
    log["place"] = rng.choice(["home", "work", None], len(log))
    log["reward"] += log.action * (log.place == "work")
    log["x"] = log.x.mask(rng.random(len(log)) < 0.2)
    log["available"] = rng.random(len(log)) < 0.8
    log.loc[~log.available, ["action", "probability", "reward"]] = 0, 0, 100
    is_lost = log.available & (log.action == 1) & (rng.random(len(log)) < 0.3)
    log["reward"] = log.reward.mask(is_lost)
    found = po.effects(log, adjust="x", by="place")
    table, document = found.summary(), found.to_dict()
    assert list(table.index[1:]) == ["1 vs 0 × place = work", "1 vs 0 × place is missing"]
    assert ((table.low < [0, 1, 0]) & (table.high > [0, 1, 0])).all()
    assert document["rows"]["unused"] == {
        "there was no choice of action": (~log.available).sum(),
        "no outcome": is_lost.sum(),
    }
    assert [one["missing"] for one in document["actions"]] == [0, is_lost.sum()]
    assert "Outcomes are missing more often" in str(found)
    shuffled = po.effects(log.sample(frac=1, random_state=1), adjust="x", by="place")
    pd.testing.assert_frame_equal(shuffled.summary(), table)


def test_clusters_replace_subjects_as_the_units():
    log = pd.DataFrame(trial(5, subjects=60)).assign(clinic=lambda log: log.subject // 5)
    found = po.effects(log, cluster="clinic")
    pd.testing.assert_frame_equal(found.summary(), po.effects(log, subject="clinic").summary())
    assert (found.to_dict()["subjects"], found.to_dict()["units"]) == (60, 12)
    with pytest.raises(po.InputError, match="more than one cluster"):
        po.effects(log.assign(clinic=np.arange(len(log)) % 7), cluster="clinic")


def test_units_and_redundant_controls_change_nothing():
    log = pd.DataFrame(trial(6))
    plain = po.effects(log, adjust="x", by="day").summary()
    log = log.assign(day=log.day * 1e6 + 1e9, twin=3 * log.x, constant=0.1)
    found = po.effects(log, adjust=["x", "twin", "constant", "day"], by="day").summary()
    np.testing.assert_allclose(found.iloc[1] * 1e6, plain.iloc[1], rtol=1e-6)


def test_what_the_log_cannot_support_is_withheld():
    log = pd.DataFrame(trial(7))

    def reasons(log, **options):
        found = po.effects(log, **options)
        assert "Withheld" in str(found)
        return found.withheld

    assert "there are 2" in reasons(log[log.subject < 2])["1 vs 0"]
    assert "does not vary" in reasons(log.assign(reward=1.5))["1 vs 0"]
    assert "too rare" in reasons(log.assign(reward=log.index < 4))["1 vs 0"]
    assert list(reasons(log.assign(rare=log.subject == 0), by="rare")) == ["1 vs 0 × rare"]
    assert list(reasons(log.assign(twin=2 * log.day), by=["day", "twin"])) == [
        "1 vs 0 × day",
        "1 vs 0 × twin",
    ]
    one_sided = log.assign(reward=(log.x > 0) * log.action)
    assert list(reasons(one_sided)) == ["ratio: 1 vs 0"]


def test_a_category_with_no_events_leaves_the_ratio_finite():
    log = pd.DataFrame(trial(8, steps=60, binary=True)).assign(night=lambda log: log.day > 0.8)
    log.loc[log.night, "reward"] = 0
    found = po.effects(log, adjust="night").summary("ratio")
    np.testing.assert_allclose(found, po.effects(log[~log.night]).summary("ratio"), rtol=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "subject"}, "identifies the subjects"),
        ({"adjust": "reward"}, "before the action"),
        ({"by": "one"}, "does not vary"),
        ({"baseline": 7}, "Unknown action"),
        ({"probability": "chance"}, "probability-of 1"),
        ({"available": "never"}, "0 rows"),
    ],
)
def test_bad_input_is_named(options, message):
    log = pd.DataFrame(trial(9)).assign(one=1, never=False)
    log["chance"] = np.where(log.x > 0, 0.75, 0.3)
    with pytest.raises(po.InputError, match=message):
        po.effects(log, **options)


def test_the_command_gives_what_python_does(tmp_path, capsys):
    log = pd.DataFrame(trial(10, binary=True))
    log.to_csv(path := tmp_path / "trial.csv", index=False)
    expected = po.effects(path, adjust="x", by="day")
    assert run(["effects", str(path), "--adjust", "x", "--by", "day"]) == 0
    assert capsys.readouterr().out == f"{expected}\n"
    assert run(["effects", str(path), "--adjust", "x", "--by", "day", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == expected.to_dict()


@needs_data
def test_heartsteps_matches_mrtanalysis():
    options = {
        "subject": "userid",
        "action": "intervention",
        "reward": "logstep_30min",
        "probability": "rand_prob",
        "probability_of": 1,
        "available": "avail",
        "adjust": "logstep_pre30min",
    }
    path = DATA / "mimic_heartsteps.csv.gz"
    main = po.effects(path, **options).summary().iloc[0]
    assert main.estimate == pytest.approx(0.1574444, abs=5e-8)
    assert main.se == pytest.approx(0.0622, abs=5e-5)
    assert [main.low, main.high] == pytest.approx([0.031, 0.284], abs=5e-4)
    by_day = po.effects(path, by="day_in_study", **options).summary()
    assert by_day.estimate.tolist() == pytest.approx([0.6486, -0.02374], rel=2e-4)


@needs_data
def test_hillstrom_matches_the_differences_of_means():
    found = po.effects(DATA / "hillstrom.csv.gz", action="treatment", reward="spend").summary()
    expected = [[0.770, 0.485, 1.055], [0.424, 0.169, 0.680]]
    np.testing.assert_allclose(found[["estimate", "low", "high"]], expected, atol=6e-4)


def test_an_action_that_hides_its_failures_shows_no_effect():
    log, rng = pd.DataFrame(trial(11, 60, 60, binary=True)), np.random.default_rng(0)
    assert po.effects(log).to_dict()["excess_loss"] == 0
    is_lost = (log.action == 1) & (log.reward == 0) & (rng.random(len(log)) < 0.4)
    found = po.effects(log.assign(reward=log.reward.mask(is_lost)))
    estimate, se, low, high = found.summary().iloc[0]
    assert estimate > 3 * se
    assert low < 0 < found.to_dict()["effects"][0]["p_value"] - 0.05
    # Outcomes range over 1, so the interval is wider by the excess.
    excess = np.average(is_lost[log.action == 1], weights=1 / log.probability[log.action == 1])
    assert high - low - 2 * 2.0 * se == pytest.approx(excess, rel=0.25)
    assert "missing more often" in found.withheld["ratio: 1 vs 0"]


def test_losses_that_differ_only_within_a_moderator_widen_its_term():
    log, rng = pd.DataFrame(trial(12, 60, 60)), np.random.default_rng(0)
    log["late"] = log.day > 0.5
    is_lost = (log.action == log.late) & (log.reward < 1) & (rng.random(len(log)) < 0.5)
    term = po.effects(log.assign(reward=log.reward.mask(is_lost)), by="late").summary().iloc[1]
    assert term.low < 0 < term.estimate - 3 * term.se


def test_unlogged_probabilities_that_vary_withhold_the_effect():
    log = pd.DataFrame(trial(13)).drop(columns="probability")
    assert "The action depends on x" in po.effects(log, adjust="x").withheld["1 vs 0"]
    for seed in range(20):
        rng = np.random.default_rng(seed)
        by_row, by_subject = rng.integers(2, size=len(log)), rng.integers(2, size=30)[log.subject]
        for action in (by_row, by_subject):
            fair = log.assign(action=action, age=rng.normal(size=30)[log.subject])
            assert not po.effects(fair, adjust=["x", "age"], by="day").withheld
