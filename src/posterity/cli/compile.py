"""`posterity compile`: a small job of each kind, so that later processes find its code on disk."""

import itertools
from collections.abc import Callable
from typing import Annotated, Any

import typer

import posterity as po
from posterity._core.errors import one_of
from posterity._core.options import split_names
from posterity.cli.output import note, say


def _objectives() -> list[Any]:
    return [po.Horizon(3), po.Discounted(0.9), po.AverageReward(), po.UntilTerminal()]


def _chain(states: int, objective: Any, is_dense: bool) -> "po.MDP":
    """RiverSwim, which ends at its last state if the objective needs an end."""
    river = po.riverswim(states)
    rows = river.matrix.toarray() if is_dense and river.is_sparse else river.matrix
    terminal = [states - 1] if isinstance(objective, po.UntilTerminal) else []
    transitions = rows.reshape(states, 2, states) if is_dense else rows
    return po.MDP(transitions, river.rewards - 1, terminal=terminal, objective=objective)


def _models() -> list["po.MDP"]:
    """Each kernel depends on the objective and the layout, and some on the size."""
    layouts = (6, True), (60, True), (40, False), (60, False)
    pairs = itertools.product(_objectives(), layouts)
    return [_chain(states, objective, is_dense) for objective, (states, is_dense) in pairs]


def _solve(_: list[str]) -> None:
    for model in _models():
        po.evaluate(model, po.solve(model).policy)


def _solve_large(_: list[str]) -> None:
    for objective in _objectives():
        po.solve(_grid(objective), progress=False)


def _grid(objective: Any) -> "po.MDP":
    """Two queues that mix slowly, and so need the solvers of last resort too."""

    def outcomes(state: tuple[int, int], served: int) -> list[tuple[float, Any, float, bool]]:
        first, second = state
        after = (max(first - 1, 0), second) if served == 0 else (first, max(second - 1, 0))
        arrivals = (min(first + 1, 100), second), (first, min(second + 1, 100))
        ends = isinstance(objective, po.UntilTerminal) and after == (0, 0)
        return [
            (0.52, after, sum(state), ends),
            *((0.24, to, sum(state), False) for to in arrivals),
        ]

    return po.MDP.from_function((1, 1), [0, 1], outcomes, costs=True, objective=objective)


def _compare(agents: list[str]) -> None:
    for model, agent in itertools.product(_models(), agents):
        po.compare(model, agent, steps=10, runs=1, jobs=1, progress=False)


def _fit(_: list[str]) -> None:
    for objective in (po.Horizon(3), po.Discounted(0.9)):
        po.fit(po.example_log(), objective).to_dict()


def _games(_: list[str]) -> None:
    for kind in ("zero-sum", "cooperative", "general-sum"):
        game = po.random_game(2, 2, kind=kind)
        po.solve(game, po.Horizon(2))
        po.play(game, "psrl", steps=10)


_PARTS: dict[str, Callable[[list[str]], None]] = {
    "solve": _solve,
    "large": _solve_large,
    "compare": _compare,
    "fit": _fit,
    "games": _games,
}


def compile_ahead(
    parts: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[PART]...",
            help=f"What to compile: any of {', '.join(_PARTS)}.  [default: all]",
        ),
    ] = None,
    agents: Annotated[
        str, typer.Option(metavar="A,B", help="The agents to compile for compare.")
    ] = "default,psrl,ucrl2",
) -> None:
    """Compile now, so that later commands and programs start at once.

    Run it when you build a container, or once before a cluster's jobs. The code goes to your cache
    folder, or to POSTERITY_CACHE if that is set. It is used only on the same kind of processor.
    """
    from posterity._core.cache import cache_folder
    from posterity.agents.registry import agent_specs
    from posterity.io.results import writable_folder

    jobs = {part: one_of("part", part, _PARTS) for part in parts or _PARTS}
    agent_specs(agents)  # a misspelt name is refused before any wait
    folder = writable_folder(cache_folder())
    for part, job in jobs.items():
        note(f"Compiling {part}")
        job(split_names(agents))
    say(f"The compiled code is in {folder}")
