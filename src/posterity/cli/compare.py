"""The commands that compare agents: `compare`, `suite`, `run` and `report`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from posterity._core.errors import InputError
from posterity._core.options import split_names
from posterity.cli import flags
from posterity.cli.output import note, number, print_json, print_table, say

if TYPE_CHECKING:
    from posterity.experiments.comparison import Comparison
    from posterity.experiments.suite import SuiteResult


def compare(
    env: flags.EnvArgument,
    agents: Annotated[
        str | None,
        typer.Option(
            metavar="A,B",
            help="Any of default (pooled-ucb), psrl, weak-prior-psrl, ucrl2, epsilon-ts, tsmdp, "
            "tsde, ds-psrl, ucbvi, bayes-ucbvi, opsrl, rlsvi, optimistic-q, q-learning, ucrl3, "
            "kl-ucrl, imed-rl, random and oracle, with options as name:key=value; or "
            "module.Class for your own.  "
            "[default: psrl,ucrl2]",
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
        str | None, typer.Option(metavar="X,Y,Z", help="A grid, for an action that is continuous.")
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
    states the defaults are psrl,ds-psrl and 10 runs, of a cohort's horizon or else 1,000 steps.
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
    spec = comparison_spec(environment, specs, objective, name=env, **options)
    [result] = run_comparisons(
        "comparison", [spec], out=out, force=force, jobs=jobs, client=scheduler
    )
    if as_json:
        print_json(result.to_dict())
    else:
        _print_comparison(result)
    if out is not None:
        note(f"Wrote the tables and {out / result.measure}.png")


def _chosen_agents(agents: str) -> dict[str, Any]:
    from posterity.experiments.experiment import named_agent

    names = split_names(agents)
    if len(set(names)) < len(names):
        raise InputError(f"--agents names an agent twice: {agents}.")
    return {name: named_agent(name) for name in names}


def _print_comparison(result: "Comparison") -> None:
    document, measure = result.to_dict(), result.measure
    runs = f"{result.runs:,} runs" if result.runs > 1 else "1 run"
    say(f"{result.title}: {runs} of {result.steps:,} steps")
    say()
    columns = {
        "regret": ("regret", "mean"),
        "± se": ("regret", "se"),
        "median": ("regret", "median"),
    }
    columns = {} if result.regret_withheld else columns
    total = "cost" if result.costs else "reward"
    columns |= {total: (total, "mean"), " ± se": (total, "se")}
    rows = [
        [name, *(number(totals[of][statistic]) for of, statistic in columns.values())]
        for name, totals in document["agents"].items()
    ]
    print_table(["agent", *columns], rows, numeric=columns)
    if document["differences"] and result.runs > 1:
        say()
        headers = [f"paired difference in {measure}", "mean", "± se", "95% interval"]
        rows = [
            [
                f"{row['agent']} − {row['minus']}",
                number(row["mean"]),
                number(row["se"]),
                f"{number(row['low'])} to {number(row['high'])}",
            ]
            for row in document["differences"]
        ]
        print_table(headers, rows, numeric=headers[1:])
    if result.regret_withheld:
        say()
        say(f"No regret is given. {result.regret_withheld}")


def suite(
    group: Annotated[
        str, typer.Argument(metavar="GROUP", help="main, traps, applied or held-out.")
    ] = "main",
    agents: Annotated[str, typer.Option(metavar="A,B", help="As for compare.")] = "default,psrl",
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

    _print_results(
        run_experiment(file, out=out, force=force, jobs=jobs, client=scheduler), as_json, out
    )


def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The --out of compare or run.")],
    out: flags.OutFlag = None,
    force: flags.ForceFlag = False,
    as_json: flags.JsonFlag = False,
) -> None:
    """Report stored runs again, without running anything."""
    from posterity.experiments.compare import load_results

    result = load_results(folder)
    if out is not None:
        result.save(out, force=force)
    _print_results(result, as_json, out)


def _print_results(result: Any, as_json: bool, out: Path | None) -> None:
    from posterity.experiments.comparison import Comparison

    if as_json:
        print_json(result.to_dict())
    else:
        for index, one in enumerate(
            [result] if isinstance(result, Comparison) else result.values()
        ):
            if index:
                say()
            _print_comparison(one)
    if out is not None:
        note(f"Wrote the tables and figures to {out}")
