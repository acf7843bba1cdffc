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
        Path, typer.Argument(metavar="FILE.toml", help="The settings, as `create --config` takes.")
    ],
    subjects: Annotated[str, option("N,N", "The sizes to try.  [default: 40,80]")] = "40,80",
    effect: Annotated[
        str | None,
        option(
            "X|TERM=X", "In the reward's units, or as nudge=0.1,nudge*steps=0.05.  [default: sd/10]"
        ),
    ] = None,
    runs: Annotated[int, option("N", "Of each size and floor.  [default: 200]")] = 200,
    floors: Annotated[
        str | None, option("P,P", "To try in place of the design's own.", "--floors", "--floor")
    ] = None,
    decisions: Annotated[
        int | None, option("N", "Each subject's, in place of the design's.")
    ] = None,
    heterogeneity: Annotated[float, option("SD", "Of the effect between subjects.")] = 0.0,
    burden: Annotated[
        float, option("X", "What a treatment takes from later rewards in all.")
    ] = 0.0,
    pilot: Annotated[Path | None, option("LOG", "Resample its subjects.")] = None,
    sd: Annotated[
        float | None, option("SD", "Of an invented reward.  [default: 1, or range/4]")
    ] = None,
    rate: Annotated[float | None, option("P", "Of a binary reward, without treatment.")] = None,
    availability: Annotated[
        float | None, option("P", "The share of decisions with a choice.  [default: 0.8]")
    ] = None,
    missing: Annotated[float | None, option("P", "The share of rewards.  [default: 0.1]")] = None,
    per_day: Annotated[int, option("N", "Each subject's decisions.  [default: 2]")] = 2,
    per_week: Annotated[int | None, option("N", "Subjects recruited.  [default: all]")] = None,
    seed: flags.SeedFlag = 0,
    jobs: Annotated[int | None, option("N", "Processes.  [default: one for each core]")] = None,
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
        Path | None, option("FILE.html", "Where to write.  [default: STUDY-report.html]")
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
    by: Annotated[str | None, option("X,Y", "Columns that may moderate an effect.")] = None,
    adjust: Annotated[
        str | None, option("X,Y", "Columns that predict the reward.  [default: the context]")
    ] = None,
    baseline: Annotated[
        str | None, option("ACTION", "To compare with.  [default: the first]")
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
