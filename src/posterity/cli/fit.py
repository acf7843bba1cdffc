"""`posterity fit` and `posterity recommend`."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from posterity._core.errors import InputError, one_of
from posterity.cli import flags, reading
from posterity.cli.flags import assignments, option, parts
from posterity.cli.output import note, print_json, print_text
from posterity.report.terminal import printable


def fit(
    context: typer.Context,
    log: Annotated[
        str,
        typer.Argument(
            metavar="LOG",
            help="A table, such as a CSV or Excel file; or 'example', a simulated clinic.",
        ),
    ],
    subject: reading.Subject = None,
    time: reading.Time = None,
    state: reading.State = "state",
    adjust: Annotated[
        str | None, option("C[,C]", "Columns to adjust for, which the policy may not look at.")
    ] = None,
    action: Annotated[str, option("C", "The column of the action.")] = "action",
    reward: Annotated[str | None, option("C", "The column of the reward that followed.")] = None,
    event: Annotated[
        str | None,
        option("C", "For survival times: true if the event was seen, false if censored."),
    ] = None,
    restricted_to: Annotated[
        float | None, option("T", "With --event: the time up to which survival counts.")
    ] = None,
    stage: Annotated[
        list[str] | None,
        option(
            "'ROLE=C[,C] ...'",
            "For a wide table, once for each stage: 'state=age,sex action=A1 reward=y'.",
            "--stage",
            "--stages",
        ),
    ] = None,
    next_state: reading.NextState = None,
    terminated: reading.Terminated = None,
    truncated: reading.Truncated = None,
    terminal_states: reading.TerminalStates = None,
    probability: Annotated[
        str | None, option("C", "The column of the action's probability.")
    ] = None,
    probability_of: Annotated[
        str | None, option("ACTION", "The action whose probability that column always holds.")
    ] = None,
    horizon: flags.HorizonFlag = None,
    discount: flags.DiscountFlag = None,
    until_terminal: flags.UntilTerminalFlag = False,
    average: flags.AverageFlag = False,
    bins: reading.Bins = None,
    reward_table: Annotated[
        str | None, option("FILE", "Rewards by state, action or next_state, in place of --reward.")
    ] = None,
    reward_on_arrival: reading.RewardOnArrival = False,
    allowed: Annotated[str | None, option("FILE", "The allowed pairs of state and action.")] = None,
    max_gap: reading.MaxGap = None,
    date_order: reading.DateOrder = None,
    missing: reading.Missing = None,
    not_missing: flags.NotMissingFlag = None,
    categorical: flags.CategoricalFlag = None,
    sheet: flags.SheetFlag = None,
    cluster: Annotated[
        str | None, option("C[,C]", "Groups of subjects that may be alike, such as clinics.")
    ] = None,
    available: Annotated[
        str | None, option("C", "A column that is false where there was no choice.")
    ] = None,
    costs: Annotated[bool, option("", "The rewards are costs: less is better.", "--costs")] = False,
    baseline: Annotated[
        str | None, option("ACTION|FILE", "What to compare with; by default, current practice.")
    ] = None,
    policy: Annotated[
        str | None, option("FILE", "Evaluate your own policy too: state, action[, probability].")
    ] = None,
    increments: Annotated[
        bool,
        option("", "Model: the state moves by increments shared across states.", "--increments"),
    ] = False,
    reset: Annotated[
        list[str] | None, option("ACTION=STATE", "With --increments: this action resets the state.")
    ] = None,
    states: reading.States = None,
    model: Annotated[
        str | None, option("linear|gp", "Model: the state's columns are real numbers.")
    ] = None,
    features: Annotated[
        str | None, option("X,Y", "With --model linear: its terms, as in dose,dose^2,glucose[-1].")
    ] = None,
    lags: Annotated[int, option("N", "With --model: earlier steps that belong to the state.")] = 0,
    inputs: Annotated[
        str | None,
        option("C[,C]", "With --model: columns that come from outside, such as weather."),
    ] = None,
    estimator: Annotated[
        str | None, option("tabular|covariates", "By default, the one that suits the log.")
    ] = None,
    draws: Annotated[int | None, option("N", "Posterior draws, at least 100.")] = None,
    seed: flags.SeedFlag = 0,
    jobs: flags.JobsFlag = None,
    out: Annotated[
        Path | None, option("DIR", "Write policy.csv, result.json and report.html here.")
    ] = None,
    force: flags.ForceFlag = False,
    as_json: flags.JsonFlag = False,
) -> None:
    """Learn a policy from a log; judge it against current practice.

    A column called subject, time, state, action, reward, next_state, terminated or truncated need
    not be named. Give one objective. To try it: posterity fit example --discount 0.9
    """
    chosen = flags.chosen_objective(horizon, discount, average, until_terminal)
    stages = [_stage(text) for text in stage or ()]
    if chosen is None and (stages or event):
        chosen = flags.chosen_objective(len(stages) or 1, None, False, False)
    objective = flags.required_objective(chosen)
    if reset and not increments:
        raise InputError("--reset is part of a model, so it needs --increments.")
    options: dict[str, Any] = reading.reading_options(locals())
    options |= {
        "action": action,
        "reward": reward,
        "probability": probability,
        "probability_of": probability_of,
        "reward_table": reward_table,
        "allowed": allowed,
        "policy": policy,
        "draws": draws,
        "seed": seed,
    }
    # These are stored only if given, so that an earlier version's folder can be written again.
    given = {
        "adjust": parts(adjust),
        "event": event,
        "stages": stages,
        "estimator": estimator,
        "cluster": parts(cluster),
        "available": available,
        "costs": costs,
        "baseline": baseline,
    }
    options |= {name: value for name, value in given.items() if value}
    options |= {} if restricted_to is None else {"restricted_to": restricted_to}
    resets = assignments("--reset", reset)
    settings: dict[str, Any] = {
        "log": log,
        "objective": str(objective),
        "resets": resets if increments else None,
    }

    if model or features or lags or inputs:
        _check_model(model, features, increments or bool(policy))
        settings |= {"model": model, "features": features}
        options |= {"lags": lags, "inputs": parts(inputs)}

    import posterity as po

    if out is not None:
        from posterity.io.results import INPUT, claim_folder, input_checksums

        settings[INPUT] = input_checksums(log, reward_table, allowed, policy, baseline)
        claim_folder(out, settings | options, tables=["policy"], pages=["report"], force=force)
    source: Any = log
    if log == "example" and not Path(log).is_file():
        source = po.example_log()
        note("The example log is simulated: no real patient is in it.")
    prior: Any = po.Linear(parts(features)) if features else model
    prior = po.Increments(resets) if increments else prior
    result = po.fit(source, objective, prior=prior, jobs=jobs, **options)
    if out is not None:
        result.origin = reading.origin_of(context)
        result.save(out, settings | options, force=force)
    if as_json:
        print_json(result.to_dict())
    else:
        print_text(str(result))
    if out is not None:
        note(f"Wrote policy.csv, result.json and {out / 'report.html'}")


def recommend(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="What fit --out wrote.")],
    rows: Annotated[
        str, typer.Argument(metavar="ROWS", help="A table with the log's columns for the state.")
    ],
    stage: Annotated[
        int | None, option("N", "For a wide table, the stage to decide; by default, the latest.")
    ] = None,
    sheet: flags.SheetFlag = None,
    out: Annotated[Path | None, option("FILE", "Write the CSV here, and do not print it.")] = None,
    force: flags.ForceFlag = False,
    as_json: flags.JsonFlag = False,
) -> None:
    """Apply a saved policy to new rows.

    It prints CSV with a line for each row. The action is empty where there is no choice, or where
    the policy leaves it to current practice. Over several steps, give each subject's earlier rows.
    """
    from posterity.io.writing import csv_text, write_csv
    from posterity.offline.recommend import Recommender

    recommender = Recommender.load(folder)
    table = recommender.labelled(rows, recommender.recommend(rows, stage, sheet), sheet)
    if out is not None:
        write_csv(table, out, "table of recommendations", force=force)
        note(f"Wrote {out}")
    if as_json:
        print_json(table.to_dict("records"))
    elif out is None:
        print_text("\n".join(map(printable, csv_text(table).splitlines())))
    if recommender.saved["verdict"] != "better":
        note("The log did not show this policy to be better than its baseline.")


def _check_model(model: str | None, features: str | None, needs_finite_states: bool) -> None:
    if model is None:
        raise InputError("--features, --lags and --inputs need --model linear or --model gp.")
    if not one_of("model", model, {"linear": True, "gp": False}) and features:
        raise InputError("--features is for --model linear.")
    if needs_finite_states:
        raise InputError("--increments and --policy are for finite states, not for --model.")


def _stage(text: str) -> dict[str, Any]:
    """From such as 'state=age,sex action=A1'. A column's name may hold spaces."""
    start, *named = re.split(r"(?:^|[\s;,]+)(state|action|reward|probability|available)=", text)
    if start.strip():
        raise InputError(
            f"Write a stage like 'state=age,sex action=A1 reward=y'. This one is {text!r}."
        )
    return {
        role: parts(columns) if role == "state" else columns.strip()
        for role, columns in zip(named[::2], named[1::2], strict=True)
    }
