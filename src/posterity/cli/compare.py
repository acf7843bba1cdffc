"""The commands that compare agents: `compare`, `suite`, `leaderboard`, `run` and `report`."""

import math
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from posterity._core.errors import InputError
from posterity._core.options import split_names
from posterity.cli import flags
from posterity.cli.output import note, number, print_json, print_table, print_text, say

if TYPE_CHECKING:
    import pandas as pd

    from posterity.experiments.comparison import Comparison, Comparisons
    from posterity.experiments.suite import SuiteResult


def compare(
    env: flags.EnvArgument,
    agents: Annotated[
        str | None,
        typer.Option(
            metavar="A,B",
            help="Any of default (hierarchical-ucb), pooled-ucb, psrl, weak-prior-psrl, ucrl2, "
            "epsilon-ts, tsmdp, tsde, ds-psrl, ucbvi, bayes-ucbvi, opsrl, rlsvi, optimistic-q, "
            "q-learning, ucrl3, kl-ucrl, imed-rl, random and oracle, with options as "
            "name:key=value; or module.Class for your own. In a game, 'A vs B' gives each player "
            "its own.  [default: psrl,ucrl2]",
        ),
    ] = None,
    steps: flags.StepsFlag = None,
    runs: Annotated[
        int | None,
        typer.Option(metavar="N", help="Runs of each agent.  [default: 100]"),
    ] = None,
    horizon: flags.HorizonFlag = None,
    discount: flags.DiscountFlag = None,
    average: flags.AverageFlag = False,
    until_terminal: flags.UntilTerminalFlag = False,
    reward_range: flags.RewardRangeFlag = None,
    actions: Annotated[
        str | None,
        typer.Option(
            metavar="X,Y,Z", help="The values to choose among, if the action is continuous."
        ),
    ] = None,
    start: flags.StartFlag = None,
    sheet: flags.SheetFlag = None,
    categorical: flags.CategoricalFlag = None,
    not_missing: flags.NotMissingFlag = None,
    seed: flags.SeedFlag = 0,
    jobs: flags.JobsFlag = None,
    scheduler: flags.SchedulerFlag = None,
    out: flags.StoreFlag = None,
    force: flags.ForceFlag = False,
    as_json: flags.JsonFlag = False,
) -> None:
    """Compare learning agents on an environment, over many seeds.

    A built-in brings its own objective; give one for any other environment. With continuous
    states or a game the defaults are psrl,ds-psrl and 10 runs, of a cohort's horizon or else 1,000
    steps. For more tables, use --out and then `report`.
    """
    objective = flags.chosen_objective(horizon, discount, average, until_terminal)
    bounds = flags.number_pair("--reward-range", reward_range)

    from posterity.experiments.compare import run_comparisons
    from posterity.experiments.runs import comparison_spec

    environment = flags.chosen_environment(
        flags.with_table_options(env, sheet, categorical, not_missing), start, objective
    )
    specs = None if agents is None else _chosen_agents(agents)
    options: dict[str, Any] = {"steps": steps, "runs": runs, "seed": seed, "reward_range": bounds}
    if actions is not None:
        options["actions"] = flags.numbers("--actions", actions)
    spec = comparison_spec(
        environment, specs, objective, name=env, is_kept=out is not None, **options
    )
    [result] = run_comparisons(
        "comparison", [spec], out=out, force=force, jobs=jobs, client=scheduler
    )
    _print_results(result, result.to_dict(), as_json)
    if out is not None:
        note(f"Wrote the tables and {out / result.measure.partition('_')[0]}.png")


def _chosen_agents(agents: str) -> dict[str, Any]:
    from posterity.experiments.experiment import named_agent

    names = split_names(agents)
    if len(set(names)) < len(names):
        raise InputError(f"--agents names an agent twice: {agents}.")
    return {name: named_agent(name) for name in names}


def _print_results(
    results: "Comparison | Comparisons", document: dict[str, Any], as_json: bool
) -> None:
    if as_json:
        print_json(document)
        return
    parts = list(results.values()) if isinstance(results, Mapping) else [results]
    rows = defaultdict(list)
    for kind in ("iqm", "tests"):
        for row in document[kind]:
            rows[kind, row.get("environment", parts[0].environment)].append(row)
    for index, result in enumerate(parts):
        name = result.environment
        if index:
            say()
        own = document["environments"][name] if "environments" in document else document
        _print_totals(result, own["agents"], rows["iqm", name])
        if rows["tests", name] and result.runs > 1:
            say()
            _print_differences(result, rows["tests", name])
        if result.regret_withheld and result.exploitability is None:
            say()
            say(f"No regret is given. {result.regret_withheld}")
    count, runs = len(document["tests"]), max(part.runs for part in parts)
    if count and runs > 1:
        say()
        say(
            f"p is corrected for {count:,} tests (Holm)." if count > 1 else "p is of a paired test."
        )
        if runs < (needed := math.ceil(math.log(2 * count / 0.05, 4))):
            say(f"With fewer than {needed} runs, it cannot fall below 0.05.")


def _print_totals(result: "Comparison", agents: dict[str, Any], iqms: list[dict[str, Any]]) -> None:
    runs = f"{result.runs:,} runs" if result.runs > 1 else "1 run"
    say(f"{result.title}: {runs} of {result.steps:,} steps")
    say()
    rows = []
    for (agent, measures), iqm in zip(agents.items(), iqms, strict=True):
        row = [("agent", agent)]
        for measure, own in measures.items():
            if own is not None:
                row += [(measure, number(own["mean"])), ("± se", number(own["se"]))]
            if measure == result.measure:
                row += [("median", number(own["median"])), ("IQM", number(iqm["iqm"]))]
                row += [("its 95% interval", _interval(iqm["low"], iqm["high"]))]
        rows.append(row)
    headers = [header for header, _ in rows[0]]
    print_table(headers, [[cell for _, cell in row] for row in rows], numeric=headers[1:])


def _print_differences(result: "Comparison", tests: list[dict[str, Any]]) -> None:
    from posterity.inference.estimates import mean_over_runs

    headers = [f"paired difference in {result.measure}", "mean", "± se", "95% interval", "p"]
    rows = []
    for test in tests:
        agent, other = test["agent"], test["minus"]
        mean, se, low, high = map(
            float, mean_over_runs(result.totals[agent] - result.totals[other])
        )
        cells = number(mean), number(se), _interval(low, high), f"{test['p_adjusted']:.2g}"
        rows.append([f"{agent} − {other}", *cells])
    print_table(headers, rows, numeric=headers[1:])


def _interval(low: float | None, high: float | None) -> str:
    return "–" if low is None or math.isnan(low) else f"{number(low)} to {number(high)}"


def suite(
    group: Annotated[
        str,
        typer.Argument(
            metavar="GROUP", help="main, traps, applied, held-out, published, noisy or sepsis."
        ),
    ] = "main",
    agents: Annotated[
        str, typer.Option(metavar="A,B", help="The agents, named as for compare.")
    ] = "default,psrl",
    steps: Annotated[int, typer.Option(metavar="N", help="Steps in each run.")] = 10_000,
    runs: Annotated[int, typer.Option(metavar="N", help="Runs of each agent.")] = 100,
    seed: flags.SeedFlag = 0,
    jobs: flags.JobsFlag = None,
    as_json: flags.JsonFlag = False,
) -> None:
    """Measure agents' regret on a fixed set of environments."""
    from posterity.experiments.suite import suite

    result = suite(_chosen_agents(agents), group, steps=steps, runs=runs, seed=seed, jobs=jobs)
    if as_json:
        print_json(result.to_dict())
    else:
        _print_suite(result)


def _print_suite(result: "SuiteResult") -> None:
    agents = result.by_agent()
    say(f"Mean regret ± se after {result.steps:,} steps. Runs: {result.runs:,}")
    say()
    peer = ["best peer"] if result.scores[0].best_peer else []
    rows = [
        [
            scores[0].environment,
            scores[0].objective,
            *(f"{number(score.mean)} ± {number(round(score.se, 1))}" for score in scores),
            *(number(scores[0].best_peer) for _ in peer),
        ]
        for scores in zip(*agents.values(), strict=True)
    ]
    print_table(["environment", "objective", *agents, *peer], rows, numeric=[*agents, *peer])
    say()
    columns = {"stuck runs": "stuck", f"ratio to {list(agents)[-1]}": "to_last_agent"}
    columns |= {"ratio to best peer": "to_best_peer"} if peer else {}
    rows = [
        [name, *(number(totals[key]) for key in columns.values())]
        for name, totals in result.totals().items()
    ]
    print_table(["agent", *columns], rows, numeric=columns)
    say()
    say("Ratios are geometric means. A stuck run loses over 1% of the range of rewards a step,")
    say("on average, in its last fifth.")


def leaderboard(
    agent: Annotated[
        str, typer.Option(metavar="NAME", help="The agent to compare with the best of the others.")
    ] = "default",
    steps: Annotated[int, typer.Option(metavar="N", help="Steps in each run.")] = 10_000,
    runs: Annotated[int, typer.Option(metavar="N", help="Runs of each agent.")] = 10,
    seed: flags.SeedFlag = 0,
    jobs: flags.JobsFlag = None,
    scheduler: flags.SchedulerFlag = None,
    out: flags.StoreFlag = None,
    page: Annotated[
        Path | None,
        flags.option("FILE", "Put the tables here, between <!-- leaderboard --> and <!-- end -->."),
    ] = None,
    force: flags.ForceFlag = False,
    as_json: flags.JsonFlag = False,
) -> None:
    """Run every agent on the suites, and print the tables in Markdown."""
    from posterity.experiments.experiment import named_agent
    from posterity.experiments.leaderboard import leaderboard, marked_page

    if page is not None:
        marked_page(page)  # so that a refusal does not come at the end
    sizes: dict[str, Any] = {"steps": steps, "runs": runs, "seed": seed}
    own = named_agent(agent) if "." in agent.partition(":")[0] else agent
    result = leaderboard(own, jobs=jobs, out=out, force=force, client=scheduler, **sizes)
    if page is not None:
        result.update_page(page)
        note(f"Wrote the tables to {page}")
    if as_json:
        print_json(result.to_dict())
    elif page is None:
        print_text(result.to_markdown().rstrip())


def run_file(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="An experiment, in TOML.")],
    jobs: flags.JobsFlag = None,
    scheduler: flags.SchedulerFlag = None,
    out: flags.StoreFlag = None,
    force: flags.ForceFlag = False,
    as_json: flags.JsonFlag = False,
) -> None:
    """Run a grid of environments, agents and their options."""
    from posterity.experiments.experiment import run_experiment

    results = run_experiment(file, out=out, force=force, jobs=jobs, client=scheduler)
    _print_results(results, results.to_dict(), as_json)
    if out is not None:
        note(f"Wrote the tables and figures to {out}")


def report(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="The folder that compare or run wrote with --out.")
    ],
    measure: Annotated[
        str | None,
        flags.option(
            "NAME", "The measure to compare agents by, such as reward, or reward_PLAYER in a game."
        ),
    ] = None,
    baseline: Annotated[
        str | None,
        flags.option(
            "AGENT",
            "Test each agent against this one only, and give regret relative to it across "
            "environments.",
        ),
    ] = None,
    threshold: Annotated[
        float | None,
        flags.option(
            "X",
            "Also report the time to learn: how long until regret per episode, or per step, is "
            "at most X.",
        ),
    ] = None,
    latex: Annotated[bool, typer.Option("--latex", help="Print only a table in LaTeX.")] = False,
    out: flags.OutFlag = None,
    force: flags.ForceFlag = False,
    as_json: flags.JsonFlag = False,
) -> None:
    """Report stored runs again, without running anything."""
    from posterity.experiments.compare import load_results
    from posterity.experiments.comparison import Comparisons

    if latex and as_json:
        raise InputError("Give only one of --latex and --json.")
    results, tables = load_results(folder), {}
    results = results if measure is None else results.by(measure)
    if threshold is not None:
        tables["time_to_learn"] = results.time_to_learn(threshold).reset_index()
    if baseline is not None:
        tables["tests"] = results.paired_tests(baseline)
        if isinstance(results, Comparisons):
            try:
                tables["aggregate"] = results.aggregate(baseline).reset_index()
            except InputError as reason:
                note(f"Regret is not pooled over the environments. {reason}")
    if out is not None:
        results.save(out, threshold=threshold, force=force)
    if latex:
        print_text(results.to_latex().rstrip())
    else:
        records = {name: table.to_dict("records") for name, table in tables.items()}
        _print_results(results, results.to_dict() | records, as_json)
        for name, caption in _CAPTIONS.items():
            if name in tables and not as_json:
                _print_frame(caption.format(baseline=baseline), tables[name])
    if out is not None:
        note(f"Wrote the tables and figures to {out}")


_CAPTIONS = {
    "time_to_learn": "Steps to learn: the median, with its 95% interval. inf is past the end.",
    "aggregate": "Regret as a ratio to {baseline}'s, pooled: the IQM, with its 95% interval.",
}


def _print_frame(caption: str, table: "pd.DataFrame") -> None:
    say()
    say(caption)
    say()
    cells = table.map(lambda cell: number(cell) if isinstance(cell, float | None) else cell)
    print_table(
        list(table.columns),
        cells.to_numpy().tolist(),
        numeric=list(table.select_dtypes("number").columns),
    )
