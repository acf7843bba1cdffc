"""`fit` under a model of continuous states, against known models."""

import json

import numpy as np
import pandas as pd
import pytest
from continuous_oracles import glucose_log, usual_practice

import posterity as po
from posterity.cli.app import run

GLUCOSE = po.glucose()
COLUMNS = {"state": ["glucose", "diet", "exercise"], "lags": 1, "inputs": ["diet", "exercise"]}


@pytest.fixture(scope="module")
def log():
    return glucose_log(GLUCOSE, 60, 25, seed=0)


def true_value(policy, steps):
    """From where a log with one lag starts: a step of usual practice into the study."""
    rng, total = np.random.default_rng(0), 0
    states = GLUCOSE.first_states(20_000, rng)
    states = GLUCOSE.step(states, usual_practice(states, rng), rng).next_states
    for stage in range(steps):
        step = GLUCOSE.step(states, policy(states, stage, rng), rng)
        states, total = step.next_states, total + step.rewards.mean()
    return total


@pytest.mark.slow
def test_fit_finds_the_true_values(log):
    options = COLUMNS | {"prior": po.Linear(), "reward": GLUCOSE.rewards, "draws": 100}
    fit = po.fit(log, po.Horizon(12), **options)
    current = true_value(lambda states, _, rng: usual_practice(states, rng), 12)
    learned = true_value(lambda states, stage, _: fit.policy(states, stage), 12)
    assert fit.verdict == "better"
    assert fit.current.low < current < fit.current.high
    assert fit.learned.low < learned < fit.learned.high
    assert fit.gain.low < learned - current < fit.gain.high
    assert fit.to_dict()["transitions"] == 60 * 23 == fit.agent().posterior.transitions
    assert po.fit(log.sample(frac=1, random_state=0), po.Horizon(12), **options).gain == fit.gain
    assert fit.evaluate(0)["gain"]["high"] < 0


def ragged_log(rng, subjects):
    """Missed visits and endings. A state spells out its subject and time."""
    rows = pd.DataFrame(np.argwhere(rng.random((subjects, 14)) < 0.9), columns=["subject", "time"])
    return rows.assign(
        x=100 * rows.subject + rows.time,
        action=rng.integers(2, size=len(rows)),
        reward=rng.normal(size=len(rows)),
        terminated=rng.random(len(rows)) < 0.1,
    )


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_lags_never_reach_across_subjects_gaps_or_endings(seed):
    log = ragged_log(np.random.default_rng(seed), 300)
    seen = po.fit(log, po.Horizon(2), prior=po.Linear([]), state="x", lags=2).posterior.seen
    rows, went_on, endings, lagged = {row.x: row for row in log.itertuples()}, {}, {}, []
    for x, row in rows.items():
        before = [rows.get(x - lag) for lag in (1, 2)]
        if all(earlier and not earlier.terminated for earlier in before):
            state = (x, x - 1, x - 2, before[0].action, before[1].action)
            lagged.append(row.terminated)
            if row.terminated:
                endings[state] = row.reward
            elif x + 1 in rows:
                went_on[state] = row.reward, (x + 1, x, x - 1, row.action, before[0].action)

    found = list(
        zip(map(tuple, seen.states), seen.rewards, seen.next_states, seen.terminated, strict=True)
    )
    assert {s: (r, tuple(after)) for s, r, after, ends in found if not ends} == went_on
    assert {s: r for s, r, _, ends in found if ends}.items() <= endings.items()
    # Endings need no next row, so keeping them all would overstate their share by a quarter.
    assert seen.terminated.mean() == pytest.approx(np.mean(lagged), rel=0.12)


def test_a_model_that_lacks_a_lag_or_a_curve_gives_no_numbers(log):
    options = COLUMNS | {"prior": "linear", "reward": GLUCOSE.rewards}
    fit = po.fit(log, po.Horizon(5), **options | {"lags": 0})
    assert fit.gain is None
    assert "Add a lag" in fit.withheld["gain"]
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, 300)
    curved = {"x": x, "y": x**2 + rng.normal(size=300), "action": rng.integers(2, size=300)}
    fit = po.fit(
        pd.DataFrame(curved | {"reward": x}),
        po.Horizon(2),
        prior="linear",
        state="x",
        next_state="y",
    )
    assert "squares and products" in fit.withheld["gain"]


@pytest.mark.slow
def test_fit_on_the_command_line(log, tmp_path, capsys):
    log.to_csv(tmp_path / "log.csv", index=False)
    flags = "--state glucose,diet,exercise --inputs diet,exercise --lags 1 --model linear"
    command = f"fit {tmp_path}/log.csv {flags} --horizon 8 --draws 100 --out {tmp_path}/out --json"
    assert run(command.split()) == 0
    document = json.loads(capsys.readouterr().out)
    assert document["verdict"] == "better"
    assert any("Gaussian process" in note for note in document["notes"])
    table = pd.read_csv(tmp_path / "out" / "policy.csv")
    assert table.action[table.glucose > 200].all()
    assert "glucose, action[-1]=1" in (tmp_path / "out" / "report.html").read_text()


def one_step_fit(seed, effect):
    """Six variables, each with an interaction through which a plan can fit the noise."""
    rng, names = np.random.default_rng(seed), [*"abcdefuvwxyz"]
    rows = pd.DataFrame(rng.normal(size=(300, 12)), columns=names)
    rows["action"] = rng.integers(2, size=300)
    rows["reward"] = rows.a + effect * rows.action * rows.b + rng.normal(size=300)
    columns = {"state": names[:6], "next_state": names[6:]}
    return po.fit(rows, po.Horizon(1), prior="linear", draws=100, **columns)


@pytest.mark.slow
def test_a_plan_that_only_fits_noise_is_not_called_better():
    assert sum(one_step_fit(seed, 0).verdict == "better" for seed in range(8)) <= 1
    real = one_step_fit(0, 1)
    assert 0 < real.gain.low < 1 / np.sqrt(2 * np.pi) < real.gain.high


def test_the_report_claims_no_more_than_was_worked_out(tmp_path):
    one_step_fit(0, 1).save(tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "best policy that the planner found" in page
    assert "more data would help" not in page


@pytest.mark.slow
def test_random_dropout_is_not_taken_for_a_model_that_does_not_fit():
    rng, subjects = np.random.default_rng(0), 3000
    ends, leaves = rng.geometric(0.3, subjects), rng.geometric(0.3, subjects)
    lengths = np.minimum(ends, leaves)
    time = np.concatenate([np.arange(length) for length in lengths])
    x, y = rng.normal(size=(2, len(time)))
    y[:-1] = np.where(time[1:] > 0, x[1:], y[:-1])
    rows = {"subject": np.arange(subjects).repeat(lengths), "time": time, "x": x, "y": y}
    rows |= {"action": rng.integers(2, size=len(time)), "reward": rng.normal(1, 0.1, len(time))}
    rows["terminated"] = time + 1 == ends.repeat(lengths)
    fit = po.fit(pd.DataFrame(rows), po.Horizon(6), prior="linear", state="x", next_state="y")
    assert fit.current.estimate == pytest.approx((1 - 0.7**6) / 0.3, abs=0.15)
