"""The page and the text of a fit: what they say, that they agree, and what they keep out."""

import html
import json
import re
import shlex
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import posterity as po
from posterity.cli.app import run
from posterity.report.origin import of_call

FLAGS = "--subject patient --action arm --reward pain --state site --horizon 1 --costs --draws 0"
OPTIONS = {"subject": "patient", "action": "arm", "reward": "pain", "state": "site"}


@pytest.fixture(autouse=True)
def log(tmp_path, monkeypatch):
    """A trial in which the drug lowers pain by 1. Ten outcomes are missing."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    log = pd.DataFrame({"patient": [f"MRN-{at:05}" for at in range(600)]})
    log["arm"], log["site"] = rng.choice(["drug", "placebo"], 600), rng.choice(["N", "S"], 600)
    log["pain"] = (5 - (log.arm == "drug") + rng.normal(size=600)).mask(log.index < 10)
    log.to_csv("pain trial.csv", index=False)
    return log


def page(folder="out"):
    return Path(folder, "report.html").read_text(encoding="utf-8")


def words(text):
    return " ".join(text.split())


def visible(folder="out"):
    return words(html.unescape(re.sub(r"<[^>]*>", " ", page(folder).partition("<body>")[2])))


def code(folder="out"):
    return html.unescape(re.search(r"<code>(.*?)</code>", page(folder), re.DOTALL)[1])


def test_the_page_names_the_data_and_counts_what_was_left_out(tmp_path):
    assert run(["fit", str(tmp_path / "pain trial.csv"), *FLAGS.split(), "--out", "out"]) == 0
    for expected in (
        "Analysis of pain trial.csv",
        "pain; less is better",
        "it lowers the mean of pain",
        "The best arm is drug",
        "from 590 of 600 subjects",
        "10 not used",
        "Always placebo",
        "Effective sample size",
    ):
        assert expected in visible()
    assert "MRN" not in page()
    assert str(tmp_path) not in page()
    methods, _, references = visible().partition("Methods")[2].partition("Austin PC")
    cited = re.findall(r"\((\w+)[^()]* (\d{4})\)", methods)
    assert len(cited) == len(re.findall(r"\(\d{4}\)", references)) >= 5
    assert all(f"({year})" in references for _, year in cited)


def test_python_the_command_and_the_page_say_the_same(capsys):
    assert run(["fit", "pain trial.csv", *FLAGS.split(), "--out", "out"]) == 0
    fit = po.fit("pain trial.csv", po.Horizon(1), costs=True, draws=0, **OPTIONS)
    assert capsys.readouterr().out == f"{fit}\n"
    document = fit.to_dict()
    for sentence in (document["headline"], *document["reasons"], *document["assumptions"]):
        assert sentence in words(str(fit))
        assert sentence in visible()


def test_the_forest_plot_is_to_scale(log):
    fit = po.fit(log, po.Horizon(1), costs=True, draws=0, **OPTIONS)
    fit.save("out")
    plot = page().split('<table class="plot">')[1]
    ticks = np.array(re.findall(r'<text x="([\d.]+)%" y="15">([\d.]+)<', plot), float)
    to_value = np.polynomial.Polynomial.fit(*ticks.T, deg=1)
    for arm, interval in fit.arms.items():
        row = plot.partition(f"Always {arm}")[2]
        ends = re.search(
            r'"interval" x1="([\d.]+)%" x2="([\d.]+)%".*?cx="([\d.]+)%', row, re.DOTALL
        )
        drawn = to_value(np.array(ends.groups(), float))
        assert drawn == pytest.approx([interval.low, interval.high, interval.estimate], abs=1e-3)


def test_the_command_on_the_page_makes_the_same_page():
    flags = [*FLAGS.split(), "--seed", "3", "--baseline", "placebo", "--missing", "-99,n k"]
    assert run(["fit", "pain trial.csv", *flags, "--jobs", "1", "--out", "out"]) == 0
    program, *arguments = shlex.split(code().replace("\\\n", ""))
    assert program == "posterity"
    assert run([*arguments, "--out", "again"]) == 0
    assert page("again") == page()


def test_the_call_on_the_page_makes_the_same_fit(log):
    own = {"N": {"drug": 0.5, "placebo": 0.5}}
    fit = po.fit(log, po.Horizon(1), policy=own, seed=np.int64(2), draws=0, **OPTIONS)
    fit.save("out")
    assert "own objects for: log" in visible()
    exec(code(), names := {"log": log})
    assert names["fit"].to_dict() == fit.to_dict()
    assert json.loads(Path("out/result.json").read_bytes())["diagnostics"] == fit.diagnostics


@pytest.mark.parametrize(
    "prior",
    [po.Linear(["x", "x^2"]), po.Increments({"replace": 0}), po.GaussianProcess(), po.Dirichlet(2)],
)
def test_a_prior_is_written_as_python_that_makes_it(prior):
    def fit(log, *, prior=None): ...

    written = of_call(fit, {"log": "/home/me/log.csv", "prior": prior}).code
    assert "/home" not in written
    exec(written.replace("po.fit(", "dict(log="), names := {})
    assert repr(names["fit"]["prior"]) == repr(prior)


def test_users_text_stays_text(log):
    odd = "<img src=x onerror=alert(1)>{{7*7}}\x1b[2J"
    log = log.replace({"drug": odd, "N": odd}).rename(
        columns={"pain": odd + "y", "site": odd + "s"}
    )
    fit = po.fit(log, po.Horizon(1), action="arm", reward=odd + "y", state=odd + "s", draws=0)
    fit.save("out")
    tags = set()

    class Tags(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.update([tag, *(name for name, _ in attributes)])

    Tags().feed(page())
    assert "svg" in tags
    assert not tags & {"img", "script", "link", "src", "href", "onerror"}
    assert "{{7*7}}" in visible()
    assert "\x1b" not in str(fit)


def test_a_fit_with_covariates_shows_its_rule_and_no_row(log):
    rng = np.random.default_rng(1)
    log["age"], log["weight"] = rng.uniform(20, 80, 600), rng.normal(70, 10, 600)
    log["pain"] += 4 * (log.arm == "drug") * (log.age > 50)
    options = OPTIONS | {"state": ["age", "site"], "adjust": "weight"}
    fit = po.fit(log, po.Horizon(1), costs=True, **options)
    fit.save("out")
    question = fit.rule.tree["question"]
    assert question.startswith("age >= ")
    assert f"{question}? yes placebo" in visible()
    assert f"if {question}:" in str(fit)
    assert "adjusted for weight" in visible()
    assert "Nie X, Wager S" in visible()
    assert "MRN" not in page()
    balance = fit.diagnostics["balance"]["columns"]
    assert [column["column"] for column in balance] == ["age", "site", "weight"]


def test_a_log_that_supports_no_number_still_has_a_page(log):
    fit = po.fit(log[10:16], po.Horizon(1), draws=0, **OPTIONS)
    fit.save("out")
    assert fit.withheld["gain"] in visible()
    assert "<circle cx" not in page().partition("The learned policy</h2>")[0]
