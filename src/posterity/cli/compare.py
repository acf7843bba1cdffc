"""`posterity compare`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from posterity._core.errors import InputError
from posterity._core.options import split_names
from posterity.cli import flags
from posterity.cli.output import note, number, print_json, print_table, say

if TYPE_CHECKING:
    from posterity.experiments.comparison import Comparison


def compare(
    env: flags.EnvArgument,
    agents: Annotated[
        str | None,
        typer.Option(
            metavar="A,B",
            help="Any of default (pooled-ucb), psrl, weak-prior-psrl, ucrl2, epsilon-ts, tsmdp, "
            "tsde and ds-psrl, with options as name:key=value; or module.Class for your own.  "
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
    reward_range: Annotated[
        str | None,
        typer.Option(metavar="LOW,HIGH", help="Bounds on mean rewards, if there is no model."),
    ] = None,
    actions: Annotated[
        str | None, typer.Option(metavar="X,Y,Z", help="A grid, for an action that is continuous.")
    ] = None,
    start: flags.StartFlag = None,
    seed: flags.SeedFlag = 0,
    jobs: flags.JobsFlag = None,
    scheduler: flags.SchedulerFlag = None,
    out: flags.StoreFlag = None,
    as_json: flags.JsonFlag = False,
) -> None:
    """Compare learning agents on an environment, over many seeds.

    A built-in brings its own objective; give one for any other environment. With continuous
    states the defaults are psrl,ds-psrl and 10 runs, of a cohort's horizon or else 1,000 steps.
    """
    objective = flags.chosen_objective(horizon, discount, average, until_terminal)
    bounds = flags.number_pair("--reward-range", reward_range)

    from posterity.experiments.compare import designed
    from posterity.experiments.running.conduct import ONE, conduct

    environment = flags.chosen_environment(env, start, objective)
    specs = None if agents is None else chosen_agents(agents)
    options: dict[str, Any] = {"steps": steps, "runs": runs, "seed": seed, "reward_range": bounds}
    if actions is not None:
        options["actions"] = flags.numbers("--actions", actions)
    design = designed(environment, specs, objective, name=env, **options)
    result = conduct(ONE, [design], out, jobs, scheduler, None)
    if as_json:
        print_json(result.to_dict())
    else:
        print_comparison(result)
    if out is not None:
        note(f"Wrote the tables and {out / result.measure}.png")


def chosen_agents(agents: str) -> dict[str, Any]:
    from posterity.experiments.naming import named_agent

    names = split_names(agents)
    if len(set(names)) < len(names):
        raise InputError(f"--agents names an agent twice: {agents}.")
    return {name: named_agent(name) for name in names}


def print_comparison(result: "Comparison") -> None:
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
    columns |= {"reward": ("reward", "mean"), " ± se": ("reward", "se")}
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
