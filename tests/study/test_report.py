"""A study's report and its analysis, on studies in which we know what happened."""

import json
import os
import re
import shutil
import subprocess
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from study import Service
from typer.testing import CliRunner

import posterity as po
from posterity.cli.app import app
from posterity.study import decisions
from posterity.study.monitoring import progress_document

NUDGE = "<script>nudge</script> $x^$"
BROWSER = next(
    filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
)


def run(effect=0.0, lost=(0.05, 0.05), undelivered=0.0, subjects=20, days=20, ago=0, **given):
    """One decision a day, ending `ago` days before now. `skip` says which were never asked for."""
    rng, skip = np.random.default_rng(seed := given.pop("seed", 0)), given.pop("skip", None)
    context = {"steps": "number", "place": ["home", "work"]}
    settings = {"context": context, "actions": ["wait", NUDGE], "update_every": 100, "seed": seed}
    study = po.Study.create(None, **settings | given)
    with pytest.MonkeyPatch.context() as patch:
        for day in range(days):
            date = datetime.now(UTC) - timedelta(days=ago + days - 1 - day)
            patch.setattr(decisions, "now", lambda date=date: date.isoformat())
            for who in range(subjects):
                if skip and skip(who, day):
                    continue
                key, place = f"key-{who}-{day}", rng.choice(["home", "work"])
                state = {"steps": rng.normal(), "place": place, "clinic": who % 10}
                decision = study.decide(key, f"person-{who}", state, available=rng.random() < 0.9)
                treated = decision.action == NUDGE
                if rng.random() < undelivered and treated:
                    study.record(key, delivered="wait")
                if rng.random() > lost[treated]:
                    study.record(
                        key, rng.normal(state["steps"] + effect * treated * (place == "home"))
                    )
    return study


def document(study, unblind=False):
    with study._store.snapshot() as database:
        return progress_document(database, study._design, unblind)


@pytest.fixture(scope="module")
def study():
    return run(effect=2.0, subjects=30)


def test_the_figures_are_those_of_the_export(study):
    found, table = document(study, unblind=True), study.export()
    chosen = table[table["available"]]
    assert found["enrolled"][-1] == 30
    assert found["active"].tolist() == [30] * 20
    assert found["treatments_each"].tolist() == sorted(
        (table["action"] == NUDGE).groupby(table["subject"]).sum()
    )
    means = chosen.groupby("time")[f"probability_{NUDGE}"].mean()
    assert found["probabilities"][NUDGE][0] == pytest.approx(means.to_numpy())
    earlier = chosen[(chosen["time"] < 19) & (chosen["action"] == NUDGE)]
    assert found["by_action"][1]["lost"] == earlier["reward"].isna().sum()


def test_a_blind_report_is_the_same_whichever_action_is_better():
    first, second = (document(run(effect, lost=(0, 0))) for effect in (3, -3))
    for found in (first, second):
        del found["made_at"], found["updated_at"]
    np.testing.assert_equal(first, second)


@pytest.mark.parametrize("seed", range(5))
def test_a_healthy_study_has_no_alerts(seed):
    assert document(run(effect=seed / 2, decisions=30, seed=seed))["alerts"] == []


@pytest.mark.parametrize(
    ("fault", "alert"),
    [
        ({"lost": (0.5, 0.5)}, "rewards that are due are missing"),
        ({"lost": (0, 0.3)}, "more often after some actions"),
        ({"undelivered": 0.5, "effect": 2}, "not delivered"),
        ({"ago": 10, "decisions": 30}, "No decision has been asked for in 10 days"),
        ({"skip": lambda who, day: who < 5 and day > 8, "decisions": 30}, "5 of the 20 subjects"),
        ({"context": {"steps": "number", "mood": "number"}}, "lacks mood in 100%"),
    ],
)
def test_each_fault_has_its_alert(fault, alert):
    assert alert in " ".join(document(run(**fault))["alerts"])


def test_failed_updates_have_an_alert(monkeypatch):
    study = run(days=3)
    monkeypatch.setattr("posterity.study.learning.update", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        study.update()
    study.decide("next", "person-0", {})
    found = document(study)
    assert "update failed" in found["alerts"][0]
    assert found["counts"]["fallbacks"] == 1


@pytest.mark.slow
def test_new_studies_and_those_with_states_have_reports():
    study = po.Study.create(None, context={"x": "number"}, actions=2)
    assert "No decisions yet" in study.report(unblind=True)
    finite = po.Study.create(
        None, states=2, actions=3, objective=po.Horizon(2), reward_range=(0, 1)
    )
    finite.decide("only", "p", 0)
    assert "no rewards yet" in finite.report(unblind=True)


def test_effects_find_the_moderator(study):
    found = study.effects(by="place").summary()
    assert (found["low"] < [2, -2]).all()
    assert (found["high"] > [2, -2]).all()
    assert study.effects().summary()["se"].item() < study.effects(adjust=[]).summary()["se"].item()
    assert study.effects(cluster="clinic").summary()["se"].item() > 0


@pytest.mark.slow
@pytest.mark.parametrize("columns", [{}, {"state": "place"}, {"state": "place", "adjust": "steps"}])
def test_a_fit_finds_where_to_treat_and_what_that_gains(study, columns):
    fit = study.fit(po.Horizon(1), baseline="wait", **columns)
    assert fit.verdict == "better"
    # Half of the decisions are at home, and nine in ten have a choice.
    assert fit.gain.low < 2 * 0.5 * 0.9 < fit.gain.high


@pytest.mark.slow
@pytest.mark.parametrize("decisions", [30, 140, None])
def test_a_fit_counts_a_delayed_cost(decisions):
    """A nudge gives 0.5 now and takes 1.5 later, so it is best never to nudge."""
    settings = {"actions": ["wait", "nudge"], "update_every": "manual", "seed": 0}
    study = po.Study.create(None, context={"steps": "number"}, decisions=decisions, **settings)
    rng = np.random.default_rng(0)
    for who in range(40):
        dose = 0.0
        for day in range(30):
            decision = study.decide(f"{who}-{day}", who, {"steps": rng.normal()})
            treated = decision.action == "nudge"
            study.record(decision.key, rng.normal(0.5 * treated - 1.5 * dose))
            dose += 0.3 * (treated - dose)
    assert study.fit(po.Horizon(1), baseline="wait").verdict == "better"
    fit = study.fit(baseline="wait")
    assert (fit.objective, fit.verdict) == (po.Horizon(30), "inconclusive")
    assert (fit.recommend(study.export()) == "wait").mean() > 0.8


def test_a_late_reward_is_left_out_of_the_analysis():
    study = run(days=3, deadline="1h", ago=1)
    assert study.export()["late"].any()
    with pytest.raises(po.InputError, match="no rewards yet"):
        study.effects()


def test_the_commands(study, tmp_path):
    study.backup(path := tmp_path / "trial.db")
    printed = CliRunner().invoke(app, ["study", "effects", str(path), "--by", "place", "--json"])
    assert json.loads(printed.stdout)["effects"] == study.effects(by="place").to_dict()["effects"]
    refused = CliRunner().invoke(app, ["study", "report", str(path), "--out", str(path)])
    assert "overwrite the study" in str(refused.exception)


@pytest.mark.slow
def test_the_service_shows_it_only_with_the_token(study, tmp_path):
    pytest.importorskip("fastapi_offline")
    study.backup(path := tmp_path / "trial.db")
    server = Service(path)
    try:
        assert server.request("GET", "/report", Authorization="")[0] == 401
        assert "Blind report" in server.request("GET", "/report")[1]
        assert "Effects so far" in server.request("GET", "/report?unblind=true")[1]
        if BROWSER:  # which gives the token as a password
            address = f"http://anyone:{server.token}@127.0.0.1:{server.port}/report"
            assert "Blind report" in browse(address, tmp_path)
    finally:
        server.kill()


def browse(address, folder, *flags):
    """The page's document, once a real browser has loaded it."""
    flags += ("--headless", "--disable-background-networking", "--disable-component-update")
    flags += ("--no-sandbox",) * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [BROWSER, *flags, f"--user-data-dir={folder}/profile", "--dump-dom", address]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout


_PROBE = """<iframe src="{page}" width="{width}" height="3000" onload="
  const page = this.contentDocument;
  document.body.textContent = JSON.stringify({{
    text: page.body.innerText, scripts: page.scripts.length,
    drawn: [...page.images].map(image => image.naturalWidth > 0),
    overflows: [...page.querySelectorAll('html, .scroll')].some(x => x.scrollWidth > x.clientWidth),
  }}).replaceAll('<', '[').replaceAll('>', ']')"></iframe>"""


@pytest.mark.slow
@pytest.mark.skipif(BROWSER is None, reason="needs Chromium")
@pytest.mark.parametrize(("unblind", "width"), [(False, 1100), (True, 360)])
def test_the_page_in_a_browser(study, tmp_path, unblind, width):
    study.backup(path := tmp_path / "trial.db")
    CliRunner().invoke(app, ["study", "report", str(path), *["--unblind"] * unblind])
    [page] = tmp_path.glob("*.html")
    (probe := tmp_path / "probe.htm").write_text(_PROBE.format(page=page.name, width=width))
    shown = browse(probe.as_uri(), tmp_path, "--allow-file-access-from-files")
    found = json.loads(re.search(r"<body>(.*)</body>", shown, re.S)[1])
    assert found["drawn"] == [True] * (6 if unblind else 4)
    assert not found["scripts"]
    assert not found["overflows"]
    assert re.search(r"Subjects\s+30\s", found["text"])
    assert ("[script]nudge[/script] $x^$" in found["text"]) == unblind
    assert not re.search(r"person-\d|key-\d", page.read_text())


@pytest.mark.slow
@pytest.mark.parametrize("push", [0, 1])
def test_a_fit_notices_whether_actions_move_the_context(push):
    study = po.Study.create(
        None, context={"steps": "number"}, actions=2, update_every="manual", seed=0
    )
    rng = np.random.default_rng(0)
    for who in range(20):
        action = 0
        for day in range(15):
            decision = study.decide(f"{who}-{day}", who, {"steps": rng.normal(push * action)})
            study.record(decision.key, rng.normal())
            action = decision.action
    assert study.fit().estimator._panel.has_outside_states == (not push)
