import json

import numpy as np
import pytest

import posterity as po
from posterity.cli.app import run

# From an independent implementation with exact planning and 1,000 runs, by method and case.
CASES = ["s1-theta0.5", "s1-theta0.9", "s3-theta0.5", "s3-theta0.9"]
TABLE_ONE = {
    "epsilon-ts-0.05": [0.9355, 0.9748, 0.9350, 0.9748],
    "epsilon-ts-1/t": [0.9597, 0.9993, 0.9599, 0.9994],
    "tsmdp": [0.9779, 0.9998, 0.9997, 0.488],
    "tsde": [0.9844, 0.9994, 0.9847, 0.9995],
    "ds-psrl": [0.9801, 0.9946, 0.9809, 0.9955],
}
THEIR_ERRORS = {("tsmdp", 3): 0.016, ("ds-psrl", 1): 0.002, ("ds-psrl", 3): 0.002}


@pytest.mark.slow
def test_table_one_agrees_with_an_independent_implementation():
    result = po.reproduce("riverswim", runs=40)
    assert len(result.rows) == 20
    for row in result.rows:
        column = CASES.index(row.case)
        error = np.hypot(row.se, THEIR_ERRORS.get((row.method, column), 0.0007))
        assert row.mean == pytest.approx(TABLE_ONE[row.method][column], abs=3.5 * error), row
    assert len(result.plot()["figure2"].axes) == 4


@pytest.mark.slow
def test_the_toy_contracts_at_the_parametric_rate():
    result = po.reproduce("toy", runs=30)
    assert len(result.rows) == 4
    for row in result.rows:
        assert row.mean == pytest.approx(-0.49, abs=3 * np.hypot(row.se, 0.02)), row
    assert len(result.plot()["figure1"].axes) == 6


@pytest.mark.parametrize("power", [0.25, 0.5])
@pytest.mark.slow
def test_with_no_shared_parameters_exploration_sets_the_rate(power):
    agent = f"epsilon-ts:exploration=t^-{power},rewards=known"
    study = po.contraction("toy", agent, steps=5000, runs=40, policy=[1, 0])
    for name in ("distance", "policy_value_error"):
        slope, error = study.rates[name]
        assert slope == pytest.approx(-(1 - power) / 2, abs=0.02 + 3 * error)
    # Once the plan is right, half of the exploring steps take the other action.
    assert study.exploration[-1] == pytest.approx((np.arange(1, 5001) ** -power).sum())
    assert study.suboptimal[:, -1].mean() == pytest.approx(study.exploration[-1] / 2, rel=0.06)
    assert np.isnan(study.rates["regret"].slope)


def test_a_study_watches_the_runs_of_compare_on_any_number_of_threads():
    one, two = (
        po.contraction("riverswim", "psrl", steps=2000, runs=4, against="episodes", jobs=jobs)
        for jobs in (1, 2)
    )
    assert one.to_frame().equals(two.to_frame())
    assert one.times[-1] == 100
    compared = po.compare("riverswim", "psrl", steps=2000, runs=4)
    assert np.array_equal(one.suboptimal[:, -1], compared.mistake_curves["psrl"][:, -1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"agent": "ucrl2"}, "keeps no posterior"),
        ({"theta": 0.5}, "parametric prior"),
        ({"agent": "epsilon-ts:prior=toy", "theta": 0.5}, "each of theta1, theta2"),
        ({"agent": "epsilon-ts:prior=toy", "against": "episodes"}, "hardly any episodes"),
        ({"agent": "epsilon-ts:prior=river"}, "shape"),
    ],
)
def test_a_study_that_makes_no_sense_is_refused(options, message):
    with pytest.raises(po.InputError, match=message):
        po.contraction("toy", steps=20, runs=1, **options)


@pytest.mark.slow
def test_the_commands(tmp_path, capsys):
    out = tmp_path / "study"
    assert (
        run(f"contraction river --prior river --steps 500 --runs 3 --json --out {out}".split()) == 0
    )
    assert json.loads(capsys.readouterr().out)["errors"]["distance"]["slope"] < 0
    assert {"contraction.png", "rates.csv", "curves.csv"} <= {path.name for path in out.iterdir()}
    assert run(["check", "toy", "--prior", "toy", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["action-gap"]["gap"] == pytest.approx(5 / 11)
    assert run(["check", "toy", "--prior", "nowhere.prior"]) == 2
    assert "Cannot import the prior" in capsys.readouterr().err
