"""`posterity solve`, for a game."""

from pathlib import Path
from typing import TYPE_CHECKING

from posterity.cli.output import note, print_json, print_table, say
from posterity.mdp.objectives import Objective, horizon_of

if TYPE_CHECKING:
    from posterity.mdp.game import Game
    from posterity.solvers.games.profile import Equilibrium

_STATES_SHOWN = 20


def solve_game(
    game: "Game", chosen: Objective | None, start: str | None, out: Path | None, as_json: bool
) -> None:
    from posterity.io.games import game_starting_from
    from posterity.solvers.exact import solve

    if start is not None:
        game = game_starting_from(game, start)
    equilibrium = solve(game, chosen or game.objective)
    if out is not None:
        from posterity.io.policies import equilibrium_frame
        from posterity.io.writing import write_csv

        write_csv(equilibrium_frame(equilibrium), out)
        note(f"Wrote {out}")
    if as_json:
        print_json(equilibrium.to_dict())
    else:
        _print_equilibrium(equilibrium)


def _print_equilibrium(equilibrium: "Equilibrium") -> None:
    game, policies = equilibrium.game, equilibrium.labelled()
    say(f"An equilibrium of this {game.kind} game ({equilibrium.objective})")
    say(f"Selected by: {equilibrium.selection}")
    say(f"Exploitability: {equilibrium.exploitability:.2g}")
    worth = zip(game.players, equilibrium.value.round(12) + 0.0, strict=True)
    say("Values from the start: " + ", ".join(f"{value:.6g} for player {p}" for p, value in worth))
    say()
    live = (~game.space.terminal).nonzero()[0]
    rows = [
        (game.states[at], player, _mixture(policy[game.states[at]]), f"{values[at]:.6g}")
        for at in live[:_STATES_SHOWN]
        for (player, policy), values in zip(policies.items(), equilibrium.values, strict=True)
    ]
    print_table(["state", "player", "action", "value"], rows, numeric=["value"])
    if len(live) > _STATES_SHOWN:
        say(f"... and {len(live) - _STATES_SHOWN:,} more states. --out and --json give them all.")
    if horizon_of(equilibrium.objective) > 1:
        say()
        say("These are for the first step. --out and --json give the policies at every step.")


def _mixture(chances: dict[object, float]) -> str:
    if len(chances) == 1:
        return str(*chances)
    return ", ".join(f"{action} ({chance:.3g})" for action, chance in chances.items())
