import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import posterity as po
from posterity.inference.estimates import fitted_rate


@pytest.fixture(scope="module")
def result():
    return po.compare("riverswim", steps=400, runs=6)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_the_summary_and_the_paired_difference(result):
    psrl, ucrl2 = result.regret.values()
    summary = result.summary().loc["psrl", ["regret", "regret_se", "regret_median"]]
    assert summary.tolist() == pytest.approx([psrl.mean(), stats.sem(psrl), np.median(psrl)])
    difference = result.differences().iloc[0]
    assert (difference.agent, difference.minus) == ("psrl", "ucrl2")
    interval = stats.ttest_rel(psrl, ucrl2).confidence_interval()
    assert (difference.low, difference.high) == pytest.approx(tuple(interval))


def test_the_plot_shows_the_mean_curves(result):
    (axes,) = result.plot().axes
    assert [text.get_text() for text in axes.get_legend().texts] == ["psrl", "ucrl2"]
    for line, curves in zip(axes.lines, result.regret_curves.values(), strict=True):
        assert line.get_ydata()[1:] == pytest.approx(curves.mean(axis=0))
    assert result.plot(log=True).axes[0].get_yscale() == "log"


def test_the_files_hold_the_result(result, tmp_path):
    result.save(tmp_path / "new" / "folder")
    folder = tmp_path / "new" / "folder"
    runs, curves = pd.read_csv(folder / "runs.csv"), pd.read_csv(folder / "curves.csv")
    assert runs[runs.agent == "ucrl2"].regret.tolist() == pytest.approx(result.regret["ucrl2"])
    last = curves[curves.step == 400].set_index("agent")
    assert last.regret_se.tolist() == pytest.approx(result.summary().regret_se.tolist())
    assert json.loads((folder / "result.json").read_text())["format"] == 1
    assert (folder / "regret.png").read_bytes().startswith(b"\x89PNG")
    assert b"/Type3" not in (folder / "regret.pdf").read_bytes()


def test_one_run_has_no_standard_error_and_names_stay_text(tmp_path):
    result = po.compare("riverswim", {"=1+1": "psrl", r"_$\oops$": "psrl"}, steps=20, runs=1)
    result.save(tmp_path)
    assert (
        json.loads((tmp_path / "result.json").read_text())["agents"]["=1+1"]["regret"]["se"] is None
    )
    assert pd.read_csv(tmp_path / "summary.csv").agent[0] == "'=1+1"


def test_only_the_same_result_is_written_over(result, tmp_path):
    result.save(tmp_path)
    result.save(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(po.InputError, match="another folder"):
        po.compare("riverswim", steps=400, runs=6, seed=1).save(tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["runs.csv", "regret.pdf", "result.json"])
def test_a_users_file_is_never_written_over(result, tmp_path, name):
    (tmp_path / name).write_text("[1]")
    with pytest.raises(po.InputError, match=name):
        result.save(tmp_path)
    with pytest.raises(po.InputError, match="Name a folder"):
        result.save(tmp_path / name)
    assert contents(tmp_path) == {name: b"[1]"}


def test_a_fitted_rate_has_an_honest_standard_error():
    times, rng = np.geomspace(10, 1000, 9), np.random.default_rng(0)
    noise = 1 + 0.1 * rng.standard_normal((400, 30, 9)).cumsum(axis=2)
    slopes, errors = np.transpose([fitted_rate(times, np.sqrt(times) * runs) for runs in noise])
    assert slopes.mean() == pytest.approx(0.5, abs=0.003)
    assert slopes.std() == pytest.approx(errors.mean(), rel=0.15)
