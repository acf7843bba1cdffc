"""`posterity effects`."""

from typing import Annotated, Any

import typer

from posterity.cli import flags, reading
from posterity.cli.flags import option, parts
from posterity.cli.output import print_json, print_text


def effects(
    log: Annotated[str, typer.Argument(metavar="LOG", help="A table, with a row for a decision.")],
    subject: Annotated[str | None, option("C[,C]", "The column that says whose row it is.")] = None,
    time: Annotated[str | None, option("C", "The column of times, to find repeated rows.")] = None,
    action: Annotated[str, option("C", "The column of the action.")] = "action",
    reward: Annotated[str, option("C", "The column of the outcome that followed.")] = "reward",
    probability: Annotated[
        str | None, option("C", "The column of the action's probability.")
    ] = None,
    probability_of: Annotated[
        str | None, option("ACTION", "The action whose probability that column always holds.")
    ] = None,
    available: Annotated[
        str | None, option("C", "A column that is false where there was no choice.")
    ] = None,
    adjust: Annotated[
        str | None, option("C[,C]", "Columns from before the action that predict the outcome.")
    ] = None,
    by: Annotated[
        str | None, option("C[,C]", "Moderators, on which the effect may depend.")
    ] = None,
    baseline: Annotated[
        str | None, option("ACTION", "The action with which the others are compared.")
    ] = None,
    cluster: Annotated[
        str | None, option("C[,C]", "The column of a group of subjects, such as a clinic.")
    ] = None,
    categorical: flags.CategoricalFlag = None,
    missing: reading.Missing = None,
    not_missing: flags.NotMissingFlag = None,
    date_order: Annotated[
        str | None, option("dmy|mdy|ymd", "For dates such as 01/02/2024.")
    ] = None,
    sheet: flags.SheetFlag = None,
    as_json: flags.JsonFlag = False,
) -> None:
    """Estimate each action's effect in a micro-randomised trial.

    It uses weighted and centred least squares (WCLS), and adds risk ratios for a 0 or 1 outcome.
    A column called subject, time, action, reward, probability or available need not be named.
    """
    import posterity as po

    options: dict[str, Any] = {
        "subject": parts(subject),
        "time": time,
        "action": action,
        "reward": reward,
        "probability": probability,
        "probability_of": probability_of,
        "available": available,
        "adjust": parts(adjust),
        "by": parts(by),
        "baseline": baseline,
        "cluster": parts(cluster),
        "categorical": parts(categorical),
        "missing": parts(missing),
        "not_missing": parts(not_missing),
        "date_order": date_order,
        "sheet": sheet,
    }
    result = po.effects(log, **options)
    if as_json:
        print_json(result.to_dict())
    else:
        print_text(str(result))
