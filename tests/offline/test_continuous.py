"""`fit` under a model of continuous states, against known models."""

import json

import numpy as np
import pandas as pd
import pytest
from continuous_oracles import glucose_log, usual_practice
from scipy import stats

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
    assert "approximate planner" in fit.withheld["regret"]
    assert fit.optimal.low <= fit.learned.low < fit.learned.high <= fit.optimal.high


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


def prompted_log(subjects, steps, seed=0):
    """A prompt is worth x. It can be sent in 80% of rows with x below 1, and in no others."""
    rng, rows = np.random.default_rng(seed), subjects * steps
    log = pd.DataFrame(np.ndindex(subjects, steps), columns=["subject", "time"])
    x = rng.normal(size=rows)
    free = (x < 1) & (rng.random(rows) < 0.8)
    sent = free & (rng.random(rows) < 0.5)
    action = np.where(free, np.where(sent, "send", "rest"), None)
    return log.assign(x=x, free=free, action=action, reward=rng.normal(sent * x, 0.3))


@pytest.mark.slow
@pytest.mark.parametrize(("prior", "steps"), [(po.Linear(), 3), (po.GaussianProcess(), 1)])
def test_no_policy_acts_in_a_model_where_there_is_no_choice(prior, steps):
    log = prompted_log(500, 4)
    fit = po.fit(log, po.Horizon(steps), prior=prior, state="x", available="free", draws=100)
    density = stats.norm.pdf
    best, always = 0.8 * steps * (density(0) - density(1)), -0.8 * steps * density(1)
    for found, truth in [
        (fit.learned, best),
        (fit.rule.value, best),
        (fit.arms["send"], always),
        (fit.current, always / 2),
    ]:
        assert found.low < truth < found.high < found.low + 0.12 * steps
    assert fit.verdict == fit.rule.verdict == "better"
    assert fit.rule.tree["question"].startswith("x >= ")
    assert (fit.recommend(log).isna() == ~log.free).all()
    assert fit.policy_table()["action"].isna().any()


@pytest.mark.slow
def test_a_plan_is_saved_as_data_and_read_back(log, tmp_path):
    log = log.assign(action=np.where(log.action, "insulin", "none"))
    log["reward"] = -np.abs(log.groupby("subject").glucose.shift(-1) - 100)
    fit = po.fit(log, po.Horizon(4), prior=po.Linear(), draws=100, **COLUMNS)
    fit.save(tmp_path)
    found = po.recommend(tmp_path, log)
    assert found.equals(fit.recommend(log))
    assert set(found) == {"insulin", "none", None}
    assert "glucose" in fit.rule.text
    assert next(iter(fit.importance)).startswith("glucose")

    document = json.loads((tmp_path / "result.json").read_text())
    arrays = document["saved_policy"]["policy"]["arrays"]
    for damage in ({"type": "object"}, {"values": [[1.0]]}):
        sound, arrays["bumps"] = arrays["bumps"], arrays["bumps"] | damage
        (tmp_path / "result.json").write_text(json.dumps(document))
        with pytest.raises(po.InputError, match="damaged"):
            po.recommend(tmp_path, log)
        arrays["bumps"] = sound


@pytest.mark.slow
@pytest.mark.parametrize("design", ["once", "once, and the state shows the arm", "never back"])
def test_no_plan_is_given_where_the_design_rules_out_a_switch(design, tmp_path):
    log, rng = prompted_log(300, 4), np.random.default_rng(1)
    log["action"] = log.subject % 2
    if design == "never back":
        log["action"] = 1 * (log.time >= log.subject % 5)
    log["reward"] = rng.normal(log.action * log.x, 0.3)
    log["level"] = rng.normal(20 * log.action * ("shows" in design))
    options = {"state": ["x", "level"], "lags": int(design == "never back"), "draws": 100}
    fit = po.fit(log, po.Horizon(2), prior=po.Linear(), **options)
    assert (fit.policy, fit.rule, fit.gain, fit.optimal) == (None,) * 4
    assert "never follows" in fit.withheld["policy"]
    assert str(fit).startswith("No policy is recommended.")
    fit.save(tmp_path)
    with pytest.raises(po.InputError, match="never follows"):
        po.recommend(tmp_path, log)
    if design == "once":
        assert fit.arms[0].low < 0 < fit.arms[0].high
        own = fit.evaluate(lambda states: 1 * (states[:, 0] > 0))
        assert (own["gain"]["low"] > 0, own["verdict"]) == (True, "inconclusive")
        assert "nobody did" in own["doubts"][0]


@pytest.mark.slow
def test_parameters_and_checks_speak_of_costs():
    log, rng = prompted_log(200, 4), np.random.default_rng(1)
    log["action"], log["reward"] = rng.integers(2, size=len(log)), rng.normal(5 + 2 * log.x, 0.3)
    fit = po.fit(log, po.Horizon(2), prior=po.Linear(), state="x", draws=100, costs=True)
    parameters = fit.to_dict()["method"]["parameters"]
    for term, truth in {"intercept": 5, "x": 2, "noise sd": 0.3}.items():
        found = parameters[f"costs, {term}"]
        assert found["low"] < found["estimate"] < found["high"]
        assert found["estimate"] == pytest.approx(truth, abs=0.1)
    spent = log[log.time < 2].groupby("subject").reward.sum().mean()
    assert f"cost {spent:.4g} an episode" in fit.to_dict()["method"]["checks"][-1]["detail"]


def crops(labels):
    """Water helps only on the middle soil, so no rule that orders the soils is right."""

    def dynamics(states, actions, rng):
        height = 0.5 * states[:, 0] + actions * np.where(states[:, 1] == 1, 1, -1)
        return np.column_stack([rng.normal(height, 0.3), rng.integers(3, size=len(states))])

    model = po.ContinuousMDP(
        po.Variables(["height", "soil"], categories={"soil": labels}),
        2,
        dynamics,
        lambda states, actions, after: after[:, 0],
        lambda count, rng: np.column_stack([rng.normal(size=count), rng.integers(3, size=count)]),
        objective=po.Horizon(3),
    )
    rng = np.random.default_rng(0)
    return po.simulate_log(model, lambda states: rng.integers(2, size=len(states)), 150, 6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("labels", "options"),
    [
        (["clay", "loam", "sand"], {"prior": "linear", "lags": 1}),
        (
            [10, 20, 30],
            {"prior": "gp", "categorical": "soil", "next_state": ["next_height", "next_soil"]},
        ),
    ],
)
def test_a_column_may_be_a_category(labels, options, tmp_path):
    log = crops(labels)
    fit = po.fit(log, po.Horizon(3), state=["height", "soil"], draws=100, **options)
    assert fit.verdict == "better"
    assert fit.gain.low < (1 + 1.5 + 1.75) / 2 < fit.gain.high  # half a unit a step, which halves
    assert str(labels[1]) in str(fit.rule)
    assert list(fit.policy_table().soil.cat.categories) == labels

    rows = pd.DataFrame({"subject": np.arange(4).repeat(2), "time": [0, 1] * 4, "action": 0})
    rows = rows.assign(height=0.0, soil=np.array([*labels, 99], object).repeat(2).astype(str))
    fit.save(tmp_path / "fit")
    for found in (fit.recommend(rows), po.recommend(tmp_path / "fit", rows)):
        assert found.tolist()[1::2] == [0, 1, 0, None]
    assert f"soil is {labels[1]}" in (tmp_path / "fit/report.html").read_text()


@pytest.mark.slow
def test_one_step_is_withheld_if_its_reward_rests_on_curved_dynamics():
    rng = np.random.default_rng(0)
    x, action = rng.normal(size=300), rng.integers(2, size=300)
    log = pd.DataFrame({"x": x, "action": action, "after": rng.normal(x**2 * action, 0.3)})
    options = {"state": "x", "next_state": "after", "prior": "linear", "draws": 100}
    fit = po.fit(log, po.Horizon(1), reward=lambda s, a, after: after[:, 0], **options)
    assert fit.gain is None
    assert "squares and products" in fit.withheld["gain"]
