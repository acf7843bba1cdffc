"""`posterity solve`, for a model or a game."""

from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from posterity.cli import flags
from posterity.cli.output import note, print_json, print_table, say
from posterity.mdp.objectives import AverageReward, Horizon, horizon_of, objective_text

if TYPE_CHECKING:
    from posterity.solvers.games.profile import Equilibrium
    from posterity.solvers.solution import Solution

_STATES_SHOWN = 40
_GAME_STATES_SHOWN = 20  # each has a row for every player
_TINY_STATES, _TINY_WORK, _USUAL_BACKUPS = 64, 200_000, 20  # which Python solves in under a second


def solve(
    model: flags.ModelArgument,
    horizon: flags.HorizonFlag = None,
    discount: flags.DiscountFlag = None,
    average: flags.AverageFlag = False,
    until_terminal: flags.UntilTerminalFlag = False,
    start: flags.StartFlag = None,
    sheet: flags.SheetFlag = None,
    categorical: flags.CategoricalFlag = None,
    not_missing: flags.NotMissingFlag = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE.csv", help="Write each state's best action and value."),
    ] = None,
    force: flags.ForceFlag = False,
    as_json: flags.JsonFlag = False,
) -> None:
    """Find a model's optimal policy, or a game's equilibrium.

    A table has the columns state, action, next_state, probability and reward, and optionally
    terminated. A built-in brings its own objective; give one for any other model.

    A game's table has action_NAME and reward_NAME for each player. The built-in games are soccer,
    coordination and random-game.
    """
    chosen = flags.chosen_objective(horizon, discount, average, until_terminal)

    from posterity._core.jit import interpreted
    from posterity.io.files import user_path
    from posterity.solvers import exact
    from posterity.solvers.solution import Solution

    if out is not None:
        flags.check_output(user_path(out), user_path(model), "model")
    model = flags.with_table_options(model, sheet, categorical, not_missing)
    found: Solution | Equilibrium
    if game := flags.chosen_game(model, start):
        found = exact.solve(game, chosen)
    else:
        mdp = flags.chosen_model(model, start)
        objective = flags.required_objective(chosen, mdp.objective)
        stages, size = horizon_of(objective) or _USUAL_BACKUPS, mdp.transitions.size
        is_tiny = len(mdp.states) <= _TINY_STATES and stages * size <= _TINY_WORK
        with interpreted() if is_tiny else nullcontext():
            found = exact.solve(mdp, objective)
    if out is not None:
        from posterity.io.policies import policy_frame
        from posterity.io.writing import write_csv

        frame = policy_frame(found) if isinstance(found, Solution) else found.to_frame()
        write_csv(frame, out, "policy", force=force)
        note(f"Wrote {out}")
    if as_json:
        print_json(found.to_dict())
    elif isinstance(found, Solution):
        _print_solution(found)
    else:
        _print_equilibrium(found)


def _print_solution(solution: "Solution") -> None:
    mdp, objective = solution.mdp, solution.objective
    starts = mdp.start.nonzero()[0]
    origin = f"state {mdp.states[starts[0]]}" if len(starts) == 1 else "the start distribution"
    measure = "cost" if mdp.costs else "value"
    if isinstance(objective, AverageReward):
        measure = "cost per step" if mdp.costs else "reward per step"
    goal = objective_text(objective, mdp.costs)
    say(f"Optimal {measure} from {origin}: {solution.value:.6g} ({goal})")
    say()
    columns = solution.columns(steps=1)
    states, actions, *numbers = (list(column[:_STATES_SHOWN]) for column in columns.values())
    actions = ["(terminal)" if action is None else action for action in actions]
    rows = zip(states, actions, *([f"{x:.6g}" for x in column] for column in numbers), strict=True)
    print_table(list(columns), rows, numeric=list(columns)[2:])
    if hidden := len(columns["state"]) - len(states):
        say(f"... and {hidden:,} more states. --out and --json give them all.")
    if isinstance(objective, Horizon) and objective.steps > 1:
        say()
        say("These are for the first step. --out and --json give the policy at every step.")


def _print_equilibrium(equilibrium: "Equilibrium") -> None:
    from posterity.report.games import mixture

    game, policies = equilibrium.game, equilibrium.labelled()
    say(f"An equilibrium of this {game.kind} game ({equilibrium.objective})")
    say(f"Selected by: {equilibrium.selection}")
    say(f"Exploitability: {equilibrium.exploitability:.2g}")
    worth = zip(game.players, equilibrium.value.round(12) + 0.0, strict=True)
    say("Values from the start: " + ", ".join(f"{value:.6g} for player {p}" for p, value in worth))
    say()
    live = (~game.space.terminal).nonzero()[0]
    rows = [
        (game.states[at], player, mixture(policy[game.states[at]]), f"{values[at]:.6g}")
        for at in live[:_GAME_STATES_SHOWN]
        for (player, policy), values in zip(policies.items(), equilibrium.values, strict=True)
    ]
    print_table(["state", "player", "action", "value"], rows, numeric=["value"])
    if len(live) > _GAME_STATES_SHOWN:
        hidden = len(live) - _GAME_STATES_SHOWN
        say(f"... and {hidden:,} more states. --out and --json give them all.")
    if horizon_of(equilibrium.objective) > 1:
        say()
        say("These are for the first step. --out and --json give the policies at every step.")
