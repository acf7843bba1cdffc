"""`posterity reproduce`."""

from typing import Annotated

import typer

from posterity.cli import flags
from posterity.cli.output import note, number, print_json, print_table, say, say_wrapped


def reproduce(
    name: Annotated[
        str, typer.Argument(metavar="NAME", help="psrl, toy, riverswim, glucose or games.")
    ],
    runs: Annotated[int | None, typer.Option(metavar="N", help="Runs for each cell.")] = None,
    seed: flags.SeedFlag = 0,
    jobs: flags.JobsFlag = None,
    out: flags.OutFlag = None,
    as_json: flags.JsonFlag = False,
) -> None:
    """Rerun a paper's experiment, and show its numbers beside ours."""
    from posterity.experiments import papers
    from posterity.io.results import claim_folder

    settings = {"reproduce": name, "runs": runs, "seed": seed}
    if out is not None:
        claim_folder(out, settings)
    result = papers.reproduce(name, runs, seed=seed, jobs=jobs)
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
        result.save(out, settings)
        note(f"Wrote the table and figures to {out}")
