"""`recommend`, saved policies, rules and wide tables."""

import json

import numpy as np
import pandas as pd
import pytest
from log_policies import fitted, stepwise
from log_suite import Glucose, Prompts, Smart, Trait

import posterity as po
from posterity.cli.app import run

STAGES = [{"state": ["age"], "action": "A1"}, {"state": ["mid"], "action": "A2", "reward": "y"}]


def two_stages(n=1200):
    """Responders, whose `mid` is "well", get no second action.

    Drug helps those over 50 by 1 and harms the rest by 1, and "add" helps by 1. The best policy
    gains 0.5 at the first stage and 0.25 at the second.
    """
    rng = np.random.default_rng(0)
    wide = pd.DataFrame({"age": rng.uniform(20, 80, n), "A1": rng.choice(["drug", "talk"], n)})
    wide["mid"] = rng.choice(["well", "ill"], n)
    wide["A2"] = np.where(wide.mid == "ill", rng.choice(["add", "switch"], n), None)
    mean = (wide.A1 == "drug") * np.sign(wide.age - 50) + (wide.A2 == "add") + (wide.mid == "well")
    return wide.assign(y=rng.normal(mean))


@pytest.fixture(scope="module")
def staged():
    return po.fit(two_stages(), stages=STAGES)


def test_a_trial_whose_responders_have_no_second_action(staged):
    wide = two_stages()
    assert staged.gain.low < 0.75 < staged.gain.high < 1
    first = staged.recommend(wide[["age"]])
    assert ((first == "drug") == (wide.age > 50)).mean() > 0.9
    assert first.equals(staged.recommend(wide, stage=1))
    second = staged.recommend(wide.drop(columns=["A2", "y"]))
    assert (second.isna() == (wide.mid == "well")).all()
    assert (second.dropna() == "add").mean() > 0.95
    assert "missing" not in staged.rule.text


@pytest.mark.slow
def test_dropout_between_stages_is_counted():
    wide = two_stages(400)
    wide.loc[:39, ["mid", "A2", "y"]] = None
    losses = po.fit(wide, stages=STAGES).to_dict()["losses"]
    assert losses["drug"]["dropout"] + losses["talk"]["dropout"] == 40


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stages": []}, "a list with a dict"),
        ({"stages": [{"action": "A1", "outcome": "y"}]}, "Stage 1 needs"),
        ({"stages": [{"action": "A1"}]}, "No stage has a reward"),
        ({"stages": [{"state": "y", "action": "A1", "reward": "y"}]}, "not known until"),
        ({"stages": STAGES, "reward": "y"}, "leave reward out"),
        ({"stages": STAGES, "objective": po.Horizon(3)}, "horizon of 2"),
    ],
)
def test_bad_stages_are_refused(options, message):
    with pytest.raises(po.InputError, match=message):
        po.fit(two_stages(30), **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "subjects"), [(Smart(), 200), (Trait(), 150), (Glucose(), 15), (Prompts(), 12)]
)
def test_a_saved_policy_recommends_from_earlier_rows_alone(family, subjects, tmp_path):
    log = family.log(subjects, seed=1000)
    fit = fitted(family, log)
    fit.save(tmp_path)
    shuffled = log.sample(frac=1, random_state=0)
    whole = po.recommend(tmp_path, shuffled)
    assert whole.index.equals(shuffled.index)
    whole = whole.sort_index()
    assert whole.equals(fit.recommend(log))

    # The benchmark's policy is given one step at a time, and cannot see ahead.
    rule, codes = stepwise(family, fit), log.copy()
    codes[list(family.levels)] = log[list(family.levels)].apply(lambda column: column.cat.codes)
    codes["last_action"] = log.groupby("subject").action.shift(fill_value=-1)
    codes["last_reward"] = log.reward.shift()
    for _, rows in codes.groupby("time"):
        given = rule({name: column.to_numpy() for name, column in rows.items()})
        assert ((given == whole[rows.index]) | whole[rows.index].isna()).all()

    so_far = log[log.time <= 1].astype({"action": float})
    so_far.loc[so_far.time == 1, ["action", "reward"]] = np.nan
    assert fit.recommend(so_far).fillna(-1).tolist() == whole[so_far.index].fillna(-1).tolist()
    with pytest.raises(po.InputError, match="earlier rewards"):
        fit.recommend(log.drop(columns="reward"))


def test_a_table_of_bins_recommends_what_its_policy_says(tmp_path):
    rng = np.random.default_rng(0)
    log = pd.DataFrame({"x": rng.integers(30, size=3000) / 3, "sex": rng.choice(["f", "m"], 3000)})
    log["action"] = rng.choice(["wait", "treat"], 3000)
    cut = np.quantile(log.x, 0.5, method="higher")
    helps = (log.x >= cut) & (log.sex == "f")
    log["reward"] = rng.normal((log.action == "treat") * (2 * helps - 1))
    fit = po.fit(log, po.Horizon(1), state=["x", "sex"], bins={"x": 4}, draws=0)
    fit.save(tmp_path)
    assert ((po.recommend(tmp_path, log) == "treat") == helps).all()
    unknown = pd.DataFrame({"x": [9, np.nan, 9], "sex": ["F ", "f", "other"]})
    assert fit.recommend(unknown).tolist() == ["treat", None, None]
    assert f"if x >= {cut:.6g}:" in fit.rule.text
    assert fit.rule.gain.low < 0.5 < fit.rule.gain.high
    assert set(fit.importance) == {"x", "sex"}


def test_a_table_follows_the_step_and_the_last_action():
    rng = np.random.default_rng(0)
    subject, time = np.divmod(np.arange(1800), 3)
    log = pd.DataFrame({"subject": subject, "time": time, "state": "ill"})
    log["action"] = rng.choice(["a", "b"], 600)[subject]
    log["reward"] = rng.normal(log.action == "b")
    found = po.fit(log, po.Horizon(3), draws=0).recommend(log)
    assert (found[time == 0] == "b").all()
    assert (found.fillna(log.action) == log.action)[time > 0].all()


@pytest.mark.slow
def test_a_model_recommends_in_python_and_from_a_folder(tmp_path):
    rng = np.random.default_rng(0)
    log = pd.DataFrame({"state": rng.normal(size=300), "action": rng.integers(2, size=300)})
    log["reward"] = rng.normal(log.action + log.state, 0.1)
    fit = po.fit(log, po.Horizon(1), prior="linear", draws=100)
    rows = pd.DataFrame({"state": [0.5, np.nan, -1]})
    fit.save(tmp_path)
    assert fit.recommend(rows).tolist() == po.recommend(tmp_path, rows).tolist() == [1, None, 1]
    assert (fit.rule.text, fit.rule.verdict) == ("1", "better")


def test_a_damaged_or_newer_policy_is_refused(staged, tmp_path):
    with pytest.raises(po.InputError, match="holds no result"):
        po.recommend(tmp_path, two_stages(5))
    staged.save(tmp_path)
    file = tmp_path / "result.json"
    saved = json.loads(file.read_text())["saved_policy"]
    broken = saved["policy"] | {"terms": {"factors": [[0, 999, 0]], "coefficients": [1]}}
    for policy, message in [
        (None, "no saved policy"),
        (saved | {"format": 2}, "Upgrade"),
        (saved | {"policy": {"kind": "covariates"}}, "damaged"),
        (saved | {"policy": broken}, "damaged"),
    ]:
        file.write_text(json.dumps({"saved_policy": policy}))
        with pytest.raises(po.InputError, match=message):
            po.recommend(tmp_path, two_stages(5))


@pytest.mark.slow
def test_the_command_line_fits_stages_and_recommends(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    two_stages(600).to_csv("trial.csv", index=False)
    stages = ["--stage", "state=age action=A1", "--stage", "state=mid action=A2 reward=y"]
    assert run(["fit", "trial.csv", *stages, "--out", "found", "--json"]) == 0
    document = json.loads(capsys.readouterr().out)
    assert (document["verdict"], document["method"]["estimator"]) == ("better", "covariates")
    assert document["rule"]["text"].startswith("if ")
    assert document["arms"].keys() == {"add", "drug", "switch", "talk"}
    pd.DataFrame({"age": [25, 75]}).to_csv("new.csv", index=False)
    assert run(["recommend", "found", "new.csv"]) == 0
    assert capsys.readouterr().out.split() == ["row,action", "1,talk", "2,drug"]
