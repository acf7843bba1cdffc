"""`posterity study simulate`, `report` and `effects`: before, during and after a study."""

from pathlib import Path
from typing import Annotated, Any

import typer

import posterity as po
from posterity._core.options import converted
from posterity.cli import flags
from posterity.cli.flags import option, parts
from posterity.cli.output import note, print_json, say
from posterity.cli.study import StudyArgument


def simulate(
    design: Annotated[
        Path,
        typer.Argument(
            metavar="FILE.toml", help="The study's settings, as for `study create --config`."
        ),
    ],
    subjects: Annotated[
        str, option("N,N", "The numbers of subjects to try.  [default: 40,80]")
    ] = "40,80",
    effect: Annotated[
        str | None,
        option(
            "X|TERM=X",
            "The true effect of treatment, in the reward's units. Or give it by term, as "
            "nudge=0.1,nudge*steps=0.05.  [default: a tenth of the reward's sd]",
        ),
    ] = None,
    runs: Annotated[
        int,
        option("N", "Simulated trials for each number of subjects and each floor.  [default: 200]"),
    ] = 200,
    floors: Annotated[
        str | None,
        option(
            "P,P",
            "Lowest probabilities of an action to try, in place of the design's floor.",
            "--floors",
            "--floor",
        ),
    ] = None,
    decisions: Annotated[
        int | None, option("N", "Decisions for each subject, in place of the design's number.")
    ] = None,
    heterogeneity: Annotated[
        float | None,
        option(
            "SD", "The standard deviation of the effect between subjects.  [default: the effect]"
        ),
    ] = None,
    burden: Annotated[
        float,
        option("X", "A delayed cost: how much one treatment lowers all later rewards together."),
    ] = 0.0,
    pilot: Annotated[
        Path | None, option("LOG", "A log whose subjects to resample, in place of invented people.")
    ] = None,
    sd: Annotated[
        float | None,
        option(
            "SD",
            "The standard deviation of the reward.  [default: 1; with states, a quarter of the "
            "reward range]",
        ),
    ] = None,
    rate: Annotated[
        float | None,
        option("P", "Make rewards 0 or 1, with this probability of 1 without treatment."),
    ] = None,
    availability: Annotated[
        float | None,
        option("P", "The share of decisions at which a subject can be treated.  [default: 0.8]"),
    ] = None,
    missing: Annotated[
        float | None, option("P", "The share of rewards that are missing.  [default: 0.1]")
    ] = None,
    per_day: Annotated[int, option("N", "Decisions a day for each subject.  [default: 2]")] = 2,
    per_week: Annotated[
        int | None, option("N", "Subjects recruited each week.  [default: all at once]")
    ] = None,
    seed: flags.SeedFlag = 0,
    jobs: Annotated[
        int | None, option("N", "Processes to use.  [default: one for each core]")
    ] = None,
    scheduler: flags.SchedulerFlag = None,
    out: flags.OutFlag = None,
    force: flags.ForceFlag = False,
    as_json: flags.JsonFlag = False,
) -> None:
    """Try a design on simulated people: reward, power, false alarms and the subjects needed."""
    from posterity.io.results import writable_folder

    if out is not None:
        writable_folder(out)
    sizes: Any = flags.numbers("--subjects", subjects)
    found = po.simulate_study(
        design,
        subjects=sizes,
        effect=_effect(effect),
        runs=runs,
        floors=None if floors is None else flags.numbers("--floors", floors),
        decisions=decisions,
        heterogeneity=heterogeneity,
        burden=burden,
        pilot=pilot,
        sd=sd,
        rate=rate,
        availability=availability,
        missing=missing,
        per_day=per_day,
        per_week=per_week,
        seed=seed,
        jobs=jobs,
        client=scheduler,
    )
    _show(found, as_json)
    if out is not None:
        found.save(out, force=force)
        note(f"Wrote the table and the plot to {out}")


def report(
    path: StudyArgument,
    out: Annotated[
        Path | None, option("FILE.html", "The file to write.  [default: STUDY-report.html]")
    ] = None,
    unblind: Annotated[
        bool, option("", "Also show probabilities, counts by action and effects.", "--unblind")
    ] = False,
    force: flags.ForceFlag = False,
) -> None:
    """Write a page on recruitment, missing outcomes and fallbacks, with alerts. It is blind."""
    from posterity.io.files import output_path, user_path

    out = user_path(out or path.with_name(f"{path.stem}{'-unblinded' * unblind}-report.html"))
    opened = po.Study(path)
    flags.check_output(out, user_path(path), "study", ".html")
    page = opened.report(unblind=unblind)
    with output_path(out, "study report", force=force, like=path) as draft:
        draft.write_bytes(page.encode())
    note(f"Wrote {out}")


def effects(
    path: StudyArgument,
    by: Annotated[str | None, option("X,Y", "Columns that the effect may depend on.")] = None,
    adjust: Annotated[
        str | None,
        option(
            "X,Y", "Columns that predict the reward, and so reduce noise.  [default: the context]"
        ),
    ] = None,
    baseline: Annotated[
        str | None, option("ACTION", "The action to compare the others with.  [default: the first]")
    ] = None,
    cluster: Annotated[
        str | None, option("X", "A field, such as a clinic, that groups subjects.")
    ] = None,
    as_json: flags.JsonFlag = False,
) -> None:
    """Estimate each action's effect on the next reward. This unblinds the study."""
    found = po.Study(path).effects(
        by=parts(by),
        adjust=None if adjust is None else parts(adjust),
        baseline=baseline,
        cluster=parts(cluster) or None,
    )
    _show(found, as_json)


def _effect(text: str | None) -> Any:
    """A term may hold an = of its own, as in nudge*place=work=0.1."""
    if text is None or "=" not in text:
        return text and converted(text.strip())
    pairs = (part.rpartition("=")[::2] for part in parts(text))
    return {term.strip(): converted(number.strip()) for term, number in pairs}


def _show(found: Any, as_json: bool) -> None:
    if as_json:
        print_json(found.to_dict())
    else:
        for line in str(found).splitlines():
            say(line)
