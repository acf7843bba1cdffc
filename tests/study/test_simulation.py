"""Simulated studies, against a real `Study` and against closed forms."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from typer.testing import CliRunner

import posterity as po
from posterity.cli.app import app
from posterity.posteriors.mixed.terms import Terms
from posterity.study.design import Design
from posterity.study.people import Invented, Response
from posterity.study.simulation import Scenario
from posterity.study.trial import Calendar

DESIGN = {
    "context": {"steps": "number", "place": ["home", "work", "other"]},
    "actions": ["wait", "nudge"],
    "decisions": 12,
    "seed": 0,
}
TOML = """actions = ["wait", "nudge"]
decisions = 12
[context]
steps = "number"
place = ["home", "work", "other"]
"""


def simulated(study=None, **options):
    study = study or po.Study.create(None, **DESIGN)
    return po.simulate_study(study, **{"subjects": 16, "runs": 2, "jobs": 1} | options)


def pilot_table(subjects=30, steps=40, effect=0.0, seed=0):
    rng, size = np.random.default_rng(seed), subjects * steps
    table = pd.DataFrame({"subject": np.arange(size) // steps, "time": np.arange(size) % steps})
    table["steps"] = np.where(rng.random(size) < 0.1, np.nan, rng.normal(5000, 1000, size))
    table["place"] = rng.choice(["home", "work", None], size)
    table["available"] = rng.random(size) < 0.6
    treated = table["available"] & (rng.random(size) < 0.5)
    table["action"] = np.where(treated, "nudge", "wait")
    table["reward"] = rng.normal(100 + effect * treated, 10)
    return table


@pytest.mark.parametrize(
    "settings",
    [
        {"update_every": "manual"},
        {"update_every": "manual", "actions": 3, "exploration": "t^-0.5", "ceiling": {2: 0.4}},
        {"update_every": "manual", "burn_in": 3, "burn_in_probabilities": {"nudge": 0.25}},
    ],
)
def test_a_simulated_run_is_what_the_study_would_do(settings):
    study = po.Study.create(None, **DESIGN | settings)
    design, terms = study._design, Terms(study._design.space)
    response = Response(Response.coefficients_of(terms, 0.3), 0.2, 0.1)
    scenario = Scenario(
        [design], [20], Invented(design, 0, 1, None, 0.8, 0.1), response, Calendar(2, 10), 0
    )
    trial = scenario.trial(design, response, 20, 0)
    trial.run(adapts=True)

    starts, actions, rows = trial.calendar.starts(20), design.space.actions, []
    for clock in range(starts[-1] + 12):
        if clock % 2 == 0:
            study.update()
        for who in np.flatnonzero((starts <= clock) & (clock < starts + 12)):
            at, key = (who, clock - starts[who]), f"{who}-{clock}"
            context = design.shown(trial.people.contexts[at].tobytes())
            decision = study.decide(key, who, context, available=trial.people.available[at])
            assert list(decision.probabilities.values()) == pytest.approx(trial.probabilities[at])
            reward = None if np.isnan(trial.rewards[at]) else trial.rewards[at]
            study.record(key, reward, delivered=actions[trial.actions[at]])
            rows.append(at)
    assert np.ptp(trial.probabilities[trial.people.available][:, 1]) > 0.3

    # The study drew its own actions. With the simulation's, its analysis must be the same too.
    at = tuple(np.transpose(rows))
    table = study.export().assign(probability=trial.probabilities[(*at, trial.actions[at])])
    study.export = lambda: table.assign(action=table["delivered"])
    found, expected = study.effects().summary(), trial.findings()
    assert found["estimate"].to_numpy() == pytest.approx(expected.estimate)
    assert found["high"].to_numpy() == pytest.approx(expected.high)


FINITE = {"states": ["low", "high", "gone"], "actions": ["wait", "nudge"], "reward_range": (0, 1)}
LINEAR = {"states": po.Variables("level", 0, 60, lags=1), "actions": ["wait", "nudge"]}


@pytest.mark.parametrize(
    "settings",
    [
        FINITE | {"objective": po.Discounted(0.8), "burn_in": 2, "floor": 0.2},
        FINITE | {"objective": po.Horizon(3), "terminal": "gone", "rewards": "beta"},
        FINITE | {"objective": po.UntilTerminal(), "allowed": {"gone": "nudge"}},
        pytest.param(LINEAR | {"objective": po.Horizon(2)}, marks=pytest.mark.slow),
    ],
)
def test_a_simulated_run_with_states_is_what_the_study_would_do(settings):
    study = po.Study.create(None, **settings, update_every="manual", seed=0)
    design = Design(study._design.document | {"decisions": 6}, study._design.arrays)
    people = Invented(design, 0.5, 0.25, None, 0.8, 0.1)
    response = Response(Response.coefficients_of(people.terms, 0.1), 0.05, 0.05)
    trial = Scenario([design], [24], people, response, Calendar(3, None), 0).trial(
        design, response, 24, 0
    )
    trial.run(adapts=True)

    def state(who, time):
        stored = trial.states[who, time]
        return design.space.states[stored] if design.is_finite else stored

    for time in range(6):
        if time == 3:
            study.update()
        for who in range(24):
            at, key = (who, time), f"{who}-{time}"
            known = {"available": trial.people.available[at], "step": trial.stages[at]}
            decision = study.decide(key, who, state(*at), **known)
            assert list(decision.probabilities.values()) == pytest.approx(trial.probabilities[at])
            study.record(key, delivered=design.space.actions[trial.actions[at]])
            if trial.people.reported[at]:
                after = settings.get("terminal") if trial.ends[at] else state(who, time + 1)
                study.record(key, trial.rewards[at], after, trial.ends[at])
    assert np.ptp(trial.probabilities[trial.people.available][:, 1]) > 0.1

    taken = np.take_along_axis(trial.probabilities, trial.actions[..., None], -1)
    table = study.export().assign(probability=taken[..., 0].T.ravel())
    study.export = lambda: table.assign(action=table["delivered"])
    found, expected = study.effects().summary(), trial.findings()
    assert found["estimate"].to_numpy() == pytest.approx(expected.estimate)
    assert found["high"].to_numpy() == pytest.approx(expected.high)


def test_a_file_with_states_is_simulated_on_invented_people_or_a_pilots(tmp_path):
    path = tmp_path / "trial.toml"
    settings = 'states = ["home", "work"]\nactions = ["wait", "nudge"]\nreward_range = [0, 200]\n'
    path.write_text(f"{settings}discount = 0.5\nfloor = 0.1")
    with pytest.raises(po.InputError, match="Give decisions"):
        simulated(path)
    found = simulated(path, decisions=10, effect=80, heterogeneity=0, availability=1)
    adaptive, uniform = found.summary()["reward"]
    assert uniform == pytest.approx(40)
    assert 55 < adaptive < 0.9 * 80
    pilot = {"pilot": pilot_table(effect=20), "pilot_columns": {"state": "place"}}
    found = simulated(path, **pilot, decisions=20, subjects=40, effect=5)
    assert found.findings[:, 0, -1, :, 0, 0].mean(axis=0) == pytest.approx([5, 0], abs=2)


def test_a_prior_that_rules_out_moves_is_refused():
    prior = po.Dirichlet(possible=np.array([[[1, 0]] * 2, [[1, 1]] * 2], bool))
    study = po.Study.create(None, **FINITE | {"states": 2}, objective=po.Horizon(4), prior=prior)
    with pytest.raises(po.InputError, match="rules out some moves"):
        simulated(study)


@pytest.mark.slow
def test_uniform_power_and_size_match_the_t_test():
    study = po.Study.create(
        None, context={"x": ["only"]}, actions=2, decisions=10, update_every=999
    )
    people = {"heterogeneity": 0, "availability": 1, "missing": 0}
    found = simulated(study, subjects=40, effect=0.25, runs=200, **people)
    # With no context that varies, a reward has 0.8 of its variance, and the estimate 4 × 0.8 / n.
    se, row = np.sqrt(4 * 0.8 / 400), found.summary().loc["uniform", 40]
    assert row.power == pytest.approx(stats.nct.sf(2.02, 38, 0.25 / se), abs=3 * row.power_se)
    assert row.reward == pytest.approx(0.125)
    assert row.false_alarms == pytest.approx(0.05, abs=0.04)
    assert row.coverage == pytest.approx(0.95, abs=0.04)
    exact = 40 * (stats.norm.ppf([0.975, 0.9]).sum() * se / 0.25) ** 2
    assert found.subjects_needed(0.9)["uniform"] == pytest.approx(exact + 2, rel=0.08)


def test_people_differ_in_their_effect_unless_it_is_said_that_they_do_not():
    usual, alike = simulated(effect=-3), simulated(effect=-3, heterogeneity=0)
    assert usual.settings["heterogeneity"] == 3
    errors = [found.findings[:, 0, -1, 0, 1, 0].mean() for found in (usual, alike)]
    assert errors[0] > 3 * errors[1]
    assert simulated(effect=0).settings["heterogeneity"] == 0
    assert simulated(pilot=pilot_table(), effect=1e-6).settings["heterogeneity"] > 0.01


def test_adapting_gains_reward_and_a_higher_floor_gains_less():
    table = simulated(effect=1.0, floors=[0.05, 0.3], runs=3).summary()
    assert table["reward"].is_monotonic_decreasing
    assert table["reward"].iloc[0] > 1.5 * table["reward"].iloc[-1]


def test_what_cannot_be_told_is_left_out():
    nothing = simulated(effect=0)
    assert nothing.summary()["power"].isna().all()
    assert set(nothing.subjects_needed().values()) == {None}
    assert set(simulated(effect=0.001).subjects_needed().values()) == {None}
    rare = simulated(rate=0.001, effect=0.001)
    assert (rare.summary()["withheld"] == 1).all()
    assert "withheld" in str(rare)


def test_a_pilots_people_keep_their_habits_and_lose_their_effect():
    found = simulated(
        pilot=pilot_table(effect=20), effect=3, heterogeneity=0, subjects=60, runs=3, decisions=40
    )
    assert found.settings["availability"] == pytest.approx(0.6, abs=0.04)
    estimates, errors = found.findings[:, 0, -1, :, :2, 0].mean(axis=0).T
    assert estimates == pytest.approx([3, 0], abs=1)
    assert errors == pytest.approx(2 * 10 / np.sqrt(60 * 40 * 0.6), rel=0.25)
    binary = pilot_table().eval("reward = reward > 105").astype({"reward": int})
    assert simulated(pilot=binary).settings["rate"] == pytest.approx(0.31, abs=0.04)


def test_a_pilot_becomes_the_prior():
    table = pilot_table(effect=-5).rename(columns={"reward": "y"}).sample(frac=1, random_state=0)
    study = po.Study.create(None, **DESIGN, pilot=table, pilot_columns={"reward": "y"})
    assert study.design["prior"]["mean"]["nudge"] == pytest.approx(-5, abs=1.5)
    assert study.design["pilot"]["used"] == len(table)
    assert study.decide("first", "p", {}).probabilities["nudge"] < 0.15
    coded = pilot_table().assign(reward=lambda rows: rows["reward"].mask(rows.index == 5, -99999))
    with pytest.raises(po.InputError, match="far outside reward_range"):
        po.Study.create(None, **DESIGN, pilot=coded, reward_range=(0, 200))
    with pytest.raises(po.InputError, match="Unknown place 'gym'"):
        po.Study.create(None, **DESIGN, pilot=pilot_table().assign(place="gym"))


@pytest.mark.slow
def test_workers_do_not_change_the_result():
    distributed = pytest.importorskip("distributed")
    alone = simulated().findings
    assert np.array_equal(simulated(jobs=2).findings, alone)
    with distributed.Client(processes=False, n_workers=2, dashboard_address=None) as client:
        assert np.array_equal(simulated(jobs=None, client=client).findings, alone)


@pytest.mark.slow
def test_the_command_writes_a_table_and_a_plot(tmp_path):
    (tmp_path / "trial.toml").write_text(TOML)
    flags = "--subjects 16,20 --runs 2 --jobs 1 --effect nudge=0.5,nudge*place=work=-0.2 --json"
    command = ["study", "simulate", str(tmp_path / "trial.toml"), *flags.split()]
    result = CliRunner().invoke(app, [*command, "--out", str(tmp_path / "plan")])
    assert json.loads(result.stdout)["settings"]["effect"] == {
        "nudge": 0.5,
        "nudge*place=work": -0.2,
    }
    assert pd.read_csv(tmp_path / "plan/summary.csv")["subjects"].tolist() == [16, 20, 16, 20]
    assert (tmp_path / "plan/simulation.png").stat().st_size


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"subjects": []}, "at least one"),
        ({"floors": 0.6}, "at most 0.5"),
        ({"effect": {"nugde": 1}}, "Unknown term"),
        ({"rate": 0.9, "effect": 0.2}, "outside 0 to 1"),
        ({"rate": 0.5, "sd": 2}, "or rate for a binary"),
        ({"pilot": pilot_table(), "sd": 2}, "sd is for invented people"),
        ({"pilot": pilot_table(1, 5)}, "needs 10 rewards"),
        ({"availability": 0}, "nothing to learn"),
        ({"subjects": 10**9}, "memory"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(po.InputError, match=message):
        simulated(**options)
