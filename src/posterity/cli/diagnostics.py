"""The commands that test the theory: `contraction`, `check` and `reproduce`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from posterity.cli import flags
from posterity.cli.output import note, number, print_json, print_table, say, say_wrapped

if TYPE_CHECKING:
    from posterity.experiments.contraction import Contraction

PriorFlag = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="A parametric prior: toy, river, river-stay, or module.name for your own.  "
        "[default: Dirichlet]",
    ),
]


def contraction(
    model: flags.ModelArgument,
    agent: Annotated[
        str,
        typer.Option(
            metavar="NAME", help="A posterior sampling agent, with any options as name:key=value."
        ),
    ] = "epsilon-ts",
    prior: PriorFlag = None,
    steps: flags.StepsFlag = None,
    runs: Annotated[
        int | None, typer.Option(metavar="N", help="Independent runs.  [default: 50]")
    ] = None,
    against: Annotated[
        str,
        typer.Option(
            metavar="steps|episodes", help="Whether to measure the rates against steps or episodes."
        ),
    ] = "steps",
    horizon: flags.HorizonFlag = None,
    discount: flags.DiscountFlag = None,
    average: flags.AverageFlag = False,
    until_terminal: flags.UntilTerminalFlag = False,
    start: flags.StartFlag = None,
    sheet: flags.SheetFlag = None,
    categorical: flags.CategoricalFlag = None,
    not_missing: flags.NotMissingFlag = None,
    seed: flags.SeedFlag = 0,
    jobs: flags.JobsFlag = None,
    out: flags.OutFlag = None,
    force: flags.ForceFlag = False,
    as_json: flags.JsonFlag = False,
) -> None:
    """Measure how fast a posterior closes in on a known model.

    With continuous states or a game the defaults are 10 runs, of a cohort's horizon or else 1,000
    steps.
    """
    chosen = flags.chosen_objective(horizon, discount, average, until_terminal)

    from dataclasses import replace

    from posterity.agents.registry import recipe
    from posterity.experiments.contraction import contraction
    from posterity.experiments.provenance import fingerprint
    from posterity.io.results import INPUT, claim_folder
    from posterity.io.sources import resolve_any_model

    model = flags.with_table_options(model, sheet, categorical, not_missing)
    truth = flags.chosen_game(model, start) or (
        resolve_any_model(model) if start is None else flags.chosen_model(model, start)
    )
    objective = flags.required_objective(chosen, truth.objective)
    spec = recipe(agent, **({} if prior is None else {"prior": _prior(prior)}))
    options: dict[str, Any] = {"steps": steps, "runs": runs, "against": against, "seed": seed}
    description = f"{agent} on {model}, {objective}"
    settings = {"contraction": description, "prior": prior, "start": start} | options
    if out is not None:
        settings[INPUT] = fingerprint((truth, spec))
        claim_folder(out, settings, force=force)
    study = contraction(truth, spec, objective, jobs=jobs, **options)
    study = replace(study, description=description)
    if out is not None:
        study.save(out, settings, force=force)
    if as_json:
        print_json(study.to_dict())
    else:
        _print_study(study)
    if out is not None:
        note(f"Wrote the tables and {out / 'contraction.png'}")


def _print_study(study: "Contraction") -> None:
    document = study.to_dict()
    first, last = map(number, document["fitted"])
    say(f"{study.description}: rates over {study.against} {first} to {last}")
    say()
    headers = ["error", "at the end", "± se", "slope", " ± se"]
    rows = [[name, *map(number, found.values())] for name, found in document["errors"].items()]
    print_table(headers, rows, numeric=headers[1:])
    say()
    for name, reason in document["withheld"].items():
        say(f"{name}: {reason}")
    if counted := document["suboptimal_actions"]:
        say(
            f"Suboptimal actions: {number(counted['mean'])} ± {number(counted['se'])}, "
            f"against Σ δ_t = {number(document['total_exploration'])}."
        )


def check(
    model: flags.ModelArgument,
    prior: PriorFlag = None,
    exploration: Annotated[
        float, typer.Option(metavar="P", help="The chance of a uniformly random action.")
    ] = 0.05,
    horizon: flags.HorizonFlag = None,
    discount: flags.DiscountFlag = None,
    average: flags.AverageFlag = False,
    until_terminal: flags.UntilTerminalFlag = False,
    start: flags.StartFlag = None,
    sheet: flags.SheetFlag = None,
    categorical: flags.CategoricalFlag = None,
    not_missing: flags.NotMissingFlag = None,
    as_json: flags.JsonFlag = False,
) -> None:
    """Check a model or a game against Li and Laber's assumptions."""
    chosen = flags.chosen_objective(horizon, discount, average, until_terminal)

    from posterity.inference.assumptions import check_assumptions

    model = flags.with_table_options(model, sheet, categorical, not_missing)
    truth = flags.chosen_game(model, start) or flags.chosen_model(model, start)
    objective = flags.required_objective(chosen, truth.objective)
    chosen_prior = None if prior is None else _prior(prior)
    found = check_assumptions(truth, objective, prior=chosen_prior, exploration=exploration)
    if as_json:
        print_json(found.to_dict())
    else:
        for line in repr(found).splitlines():
            say_wrapped(line)


def _prior(name: str) -> Any:
    from posterity.agents.sampling import named_prior
    from posterity.io.sources import imported

    return imported("prior", name) if "." in name else named_prior(name)


def reproduce(
    name: Annotated[
        str, typer.Argument(metavar="NAME", help="psrl, toy, riverswim, glucose or games.")
    ],
    runs: Annotated[
        int | None, typer.Option(metavar="N", help="Runs for each entry of the paper's table.")
    ] = None,
    seed: flags.SeedFlag = 0,
    jobs: flags.JobsFlag = None,
    out: flags.OutFlag = None,
    force: flags.ForceFlag = False,
    as_json: flags.JsonFlag = False,
) -> None:
    """Rerun a paper's experiment, and show its numbers beside ours."""
    from posterity.experiments.reproduce import reproduce
    from posterity.io.results import claim_folder

    settings = {"reproduce": name, "runs": runs, "seed": seed}
    if out is not None:
        claim_folder(out, settings, force=force)
    result = reproduce(name, runs, seed=seed, jobs=jobs)
    if out is not None:
        result.save(out, settings, force=force)
    if as_json:
        print_json(result.to_dict())
    else:
        say(f"{result.title}, {result.runs:,} runs")
        say()
        headers = ["case", "method", "published", "ours", "± se", "median"]
        rows = [[row.case, row.method, *map(number, row[2:])] for row in result.rows]
        print_table(headers, rows, numeric=headers[2:])
        say()
        for remark in result.notes:
            say_wrapped(f"- {remark}")
    if out is None:
        note("Add --out DIR for the figures.")
    else:
        note(f"Wrote the table and figures to {out}")
