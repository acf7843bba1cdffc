"""A run of a game, or its posterior, as text and as one HTML page. Both come from `to_dict`."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from posterity._core.formatting import digits_for, interval_text
from posterity.report.origin import Origin
from posterity.report.terminal import printable, table_lines

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Document = dict[str, Any]
_STATES_PRINTED, _STATES_ON_A_PAGE = 10, 100
_QUANTITIES = {
    "equilibrium_value": "Value of the game's equilibrium",
    "value": "Value of {} policies",
    "exploitability": "Exploitability of {} policies",
    "unilateral_regret": "Regret if one acts on a draw",
    "joint_regret": "Regret if each acts on a draw",
    "shared_regret": "Regret if all act on one draw",
}
_EXPLOITABILITY = (
    "Exploitability is the most that a player could gain by changing policy alone. It is 0 at an "
    "equilibrium."
)


class Section(NamedTuple):
    title: str
    headers: Sequence[str]
    rows: list[list[str]]
    numeric: Sequence[str] = ()
    notes: Sequence[str] = ()


class _Wording(NamedTuple):
    heading: str
    lead: list[str]
    results: Section
    policies: Section
    is_cautious: bool = False


def text_of(document: Document) -> str:
    wording = _wording(document, _STATES_PRINTED)

    def wrapped(sentences: Sequence[str]) -> list[str]:
        return [line for text in sentences for line in textwrap.wrap(printable(text), 100)]

    lines = wrapped([wording.heading, *wording.lead])
    for section in (wording.results, wording.policies):
        table = table_lines(section.headers, section.rows, section.numeric) if section.rows else []
        lines += ["", f"{section.title}:", *table, *wrapped(section.notes)]
    return "\n".join(lines)


def game_page(document: Document, figure: "Figure | None", origin: Origin | None) -> str:
    from posterity.report import style
    from posterity.report.page import template

    wording, image = _wording(document, _STATES_ON_A_PAGE), figure and style.data_uri(figure)
    return template("games.html").render(wording._asdict(), image=image, origin=origin)


def play_figure(
    checkpoints: np.ndarray, curves: Mapping[str, np.ndarray], names: Sequence[str]
) -> "Figure":
    """A panel for each of the curves `[checkpoint, k]`, with a line for each player."""
    from posterity.report import style
    from posterity.report.curves import Band, draw_bands

    figure, panels = style.panel_grid(len(curves))
    for axes, (title, values) in zip(panels, curves.items(), strict=True):
        bands = {name: Band(own, own, own) for name, own in zip(names, values.T, strict=True)}
        lines = draw_bands(axes, checkpoints, bands)
        axes.set_xscale("log")
        style.label(axes, "Step", "", title)
    style.share_legend(figure, lines)
    return figure


def _wording(document: Document, states: int) -> _Wording:
    return _of_play(document, states) if "agents" in document else _of_posterior(document, states)


def _of_play(document: Document, states: int) -> _Wording:
    columns = {"reward": "Reward a step", "later_reward": "Later half"}
    measured = f"{_EXPLOITABILITY} It is for the last policies, from the start and from any state."
    notes = [document["withheld"].get("exploitability", measured)]
    if document["exploitability"]:
        columns["exploitability_from_start"] = "Exploitability"
        columns["exploitability"] = "Worst state"
    rows = [
        [str(player), agent, *(_number(document[key][player]) for key in columns)]
        for player, agent in document["agents"].items()
    ]
    headers = list(columns.values())
    source = (
        "An agent that draws games shows its last plan. Any other shows how often it took each "
        "action in the later half of the run."
    )
    return _Wording(
        f"{document['steps']:,} steps of {document['game']}, {document['objective']}",
        ["This is one run. To judge an agent, use compare, which makes many."],
        Section("Rewards and exploitability", ["Player", "Agent", *headers], rows, headers, notes),
        _policies("Policies at the end", document, states, source),
    )


def _of_posterior(document: Document, states: int) -> _Wording:
    whose, withheld = "your" if document["own_policies"] else "the proposed", document["withheld"]
    titles = {name: title.format(whose) for name, title in _QUANTITIES.items()}
    rows = []
    for name, title in titles.items():
        found = document[name] or {}
        for player, own in (
            {"any": found} if found and name == "exploitability" else found
        ).items():
            low, high = (_rounded(own[end]) for end in ("low", "high"))
            estimate = f"{_rounded(own['estimate']):.{digits_for(low, high)}g}"
            rows.append([title, str(player), estimate, interval_text(low, high)])
    lead = []
    if used := document["rows"]:
        lead.append(f"Used {used['used']:,} of {used['read']:,} rows.")
        lead += [f"{count:,} not used: {reason}." for reason, count in used["unused"].items()]
    for reason in dict.fromkeys(withheld.values()):
        names = [titles[name].lower() for name, why in withheld.items() if why == reason]
        lead.append(f"Withheld: {'; '.join(names)}. {reason}")
    notes = [
        _EXPLOITABILITY + " Judge policies by it.",
        "A regret is how far a player's value moves from the equilibrium's, when policies come "
        f"from a draw of the posterior. There were {document['draws']:,} draws.",
    ]
    source = (
        f"They are an equilibrium of the posterior-mean game. In {document['switched']:.1%} of "
        "draws the equilibrium uses other actions in some state."
    )
    if "equilibrium_value" in withheld:
        source = f"The data are too thin to vouch for these. {source}"
    selection = f"How equilibria were selected. {document['selection']}"
    headers = ["Quantity", "Player", "Median", "95% interval"]
    return _Wording(
        f"The posterior of a {document['kind']} game, {document['objective']}",
        lead,
        Section("Values and regrets", headers, rows, headers[2:], notes if rows else ["None."]),
        _policies("Proposed policies", document, states, source, selection),
        bool(withheld),
    )


def _policies(title: str, document: Document, shown: int, *sources: str) -> Section:
    policies, notes = document["policy"], list(sources)
    states = list(next(iter(policies.values())))
    rows = [
        [str(state), *(mixture(policy[state]) for policy in policies.values())]
        for state in states[:shown]
    ]
    if len(states) > shown:
        notes.append(
            f"The other {len(states) - shown:,} states are in policies.csv, which --out writes."
        )
    if "horizon" in document["objective"]:
        notes.append("These are for an episode's first step.")
    return Section(title, ["State", *(f"Player {name}" for name in policies)], rows, (), notes)


def mixture(chances: Mapping[Any, float]) -> str:
    if len(chances) == 1:
        return str(*chances)
    return ", ".join(f"{action} ({chance:.3g})" for action, chance in chances.items())


def _rounded(value: float) -> float:
    """Without the rounding error of an exact 0."""
    return round(value, 11) + 0.0


def _number(value: float) -> str:
    return f"{_rounded(value):.4g}"
