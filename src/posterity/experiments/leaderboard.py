"""Every agent on the suites, and one of them against the best baseline and the best of all."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from posterity._core.errors import InputError, whole_number
from posterity.agents.lineup import AgentLike
from posterity.agents.registry import AGENTS, DEFAULT, agent_specs
from posterity.environments.published import icu_sepsis_assets
from posterity.experiments.compare import ClientLike, run_comparisons
from posterity.experiments.comparison import Comparison
from posterity.experiments.provenance import versions
from posterity.experiments.statistics import Summary, bootstrap
from posterity.experiments.suite import GROUPS, PEER_STEPS, Case
from posterity.inference.estimates import mean_over_runs
from posterity.io.files import PathLike, atomic_path, readable_file, user_path
from posterity.report.latex import mean_and_error
from posterity.report.notebook import Shown
from posterity.report.terminal import printable

if TYPE_CHECKING:
    import pandas as pd

_OURS = "default", DEFAULT, "pooled-ucb"  # today's default and the last, which are no baselines
_SEPSIS_SHARE = 10  # its runs are this many times shorter, since a plan there takes milliseconds
_MARKERS = re.compile(rb"(?<=<!-- leaderboard -->).*?(?=<!-- end -->)", re.DOTALL)


@dataclass(frozen=True, eq=False)
class Leaderboard(Shown):
    """What `leaderboard` measured.

    Attributes:
        groups: the comparisons of each group of environments. Their first agent is the one that is
            set against the others.
        cases: the environments, in the same order.
    """

    groups: dict[str, list[Comparison]]
    cases: list[Case]

    def to_frame(self) -> "pd.DataFrame":
        """A row for each environment: the first agent beside the best baseline and other agent."""
        import pandas as pd

        return pd.DataFrame(self._ratios)

    def to_dict(self) -> dict[str, Any]:
        """The document that `posterity leaderboard --json` prints."""
        first = self._results[0]
        settings = {"steps": first.steps, "runs": first.runs, "seed": first.seed}
        overall = {
            rival: dict(zip(("ratio", "low", "high"), ratio, strict=True))
            for rival, ratio in self._overall.items()
        }
        return {"agent": first.agents[0], **settings, "geometric_mean": overall} | {
            "environments": self._ratios,
            "agents": self._ranking,
        }

    def to_markdown(self) -> str:
        """The ratios, the ranking, and then every mean with its standard error."""
        first, ratios = self._results[0], self._ratios
        agent = _code(first.agents[0])
        shorter = "".join(
            f" ({result.steps:,} on {_code(result.environment)})"
            for result in self._results
            if result.steps != first.steps
        )
        header = ["Environment", "Best baseline", "Its regret", agent, "Ratio (95% interval)"]
        parts = [
            f"Mean regret after {first.steps:,} steps{shorter}, over {first.runs:,} runs with seed "
            f"{first.seed}. In geometric mean over {len(ratios)} environments, {agent} has:",
            f"- {self._headline('baseline', 'the best baseline')}\n"
            f"- {self._headline('other', 'the best of all the other agents')}",
            f"## {agent} against the best of the rest",
            "A ratio in bold is a loss. The last column is filled where one of our own agents "
            "beats every baseline.",
            _table([*header, "Ratio to the best other agent"], map(_ratio_cells, ratios), texts=2),
            "## Ranking",
            "A ratio is to the lowest regret of any agent, in geometric mean.",
            _table(
                ["Agent", "Ratio", "Lowest on", "Stuck runs"],
                (
                    [_code(r["agent"]), f"{r['ratio']:.2f}", str(r["lowest"]), f"{r['stuck']:,}"]
                    for r in self._ranking
                ),
            ),
            "## Every result",
            "Each is a mean ± its standard error. The lowest is in bold.",
        ]
        order = [row["agent"] for row in self._ranking]
        for group, results in self.groups.items():
            header = [f"`{group}`", *(_code(result.environment) for result in results)]
            columns = [map(_code, order), *(_mean_cells(result, order) for result in results)]
            parts.append(_table(header, zip(*columns, strict=True)))
        return "\n\n".join(parts) + "\n"

    def update_page(self, page: PathLike) -> None:
        """Put `to_markdown` in a file, between `<!-- leaderboard -->` and `<!-- end -->`."""
        tables = f"\n{self.to_markdown()}\n".encode()
        text = _MARKERS.sub(lambda _: tables, marked_page(page), count=1)
        with atomic_path(page) as draft:
            draft.write_bytes(text)

    @cached_property
    def _results(self) -> list[Comparison]:
        return [result for results in self.groups.values() for result in results]

    @cached_property
    def _regret(self) -> np.ndarray:
        """`[run, environment, agent]`."""
        return np.transpose(
            [[own.totals[a] for a in own.agents] for own in self._results], (2, 0, 1)
        )

    @cached_property
    def _rivals(self) -> dict[str, list[int]]:
        """The positions of the baselines, and of all the other agents."""
        agents = self._results[0].agents
        others = list(range(1, len(agents)))
        return {"baseline": [at for at in others if agents[at] not in _OURS], "other": others}

    @cached_property
    def _overall(self) -> dict[str, Summary]:
        return {rival: _ratio(self._regret, among) for rival, among in self._rivals.items()}

    def _headline(self, rival: str, named: str) -> str:
        ratios = {row["environment"]: row[f"{rival}_ratio"] for row in self._ratios}
        worst, losses = max(ratios, key=ratios.__getitem__), sum(r > 1 for r in ratios.values())
        return (
            f"{_ratio_text(*self._overall[rival])} of the regret of {named} on each. It loses on "
            f"{losses}, and its highest ratio is {ratios[worst]:.2f}, on {_code(worst)}."
        )

    @cached_property
    def _ratios(self) -> list[dict[str, Any]]:
        rows, groups = [], [name for name, own in self.groups.items() for _ in own]
        for at, (group, result) in enumerate(zip(groups, self._results, strict=True)):
            means, errors, _, _ = mean_over_runs(self._regret[:, at])
            row = {"group": group, "environment": result.environment, "steps": result.steps}
            row |= {"regret": means[0], "se": errors[0]}
            for rival, among in self._rivals.items():
                best = among[means[among].argmin()]
                ratio, low, high = _ratio(self._regret[:, [at]], among)
                found = {"regret": means[best], "se": errors[best]}
                found |= {"ratio": ratio, "low": low, "high": high}
                row[rival] = result.agents[best]
                row |= {f"{rival}_{key}": value for key, value in found.items()}
            rows.append(row)
        return rows

    @cached_property
    def _ranking(self) -> list[dict[str, Any]]:
        means = self._regret.mean(axis=0)
        lowest = means.min(axis=1, keepdims=True)
        with np.errstate(divide="ignore", invalid="ignore"):
            ratios = np.exp(np.log(np.where(means == lowest, 1, means / lowest)).mean(axis=0))
        stuck = [case.stuck(result) for case, result in zip(self.cases, self._results, strict=True)]
        rows = [
            {"agent": agent, "ratio": ratios[at], "lowest": int((means == lowest)[:, at].sum())}
            | {"stuck": sum(counts[agent] for counts in stuck)}
            for at, agent in enumerate(self._results[0].agents)
        ]
        return sorted(rows, key=lambda row: row["ratio"])

    def _shown(self) -> list[Any]:
        return [self.to_frame()]


def leaderboard(
    agent: AgentLike = "default",
    *,
    steps: int = PEER_STEPS,
    runs: int = 10,
    seed: int = 0,
    jobs: int | None = None,
    out: PathLike | None = None,
    force: bool = False,
    client: ClientLike | None = None,
    progress: bool | None = None,
) -> Leaderboard:
    """Run every named agent but the oracle on the suites, with its default options.

    ICU-Sepsis is among them if its package is installed, for a tenth of the steps.

    Args:
        agent: the one to set against the best of the others. It may be your own.
        out: a folder for the runs, so that the same call resumes. Each version of posterity has a
            folder of its own in it, so the runs of an agent that has since changed are never used.
        steps, runs, seed, jobs, force, client, progress: as for `compare`.

    Returns:
        The comparisons, with their ratios and ranking.
    """
    specs = agent_specs([agent])
    others = ["default" if name == DEFAULT else name for name in AGENTS if name != "oracle"]
    specs |= agent_specs([name for name in others if name not in specs])
    steps = whole_number("steps", steps, 5)
    groups = {name: own for name, own in GROUPS.items() if name != "sepsis" or icu_sepsis_assets()}
    sepsis_steps = max(steps // _SEPSIS_SHARE, 5)
    wanted = [
        case.spec(specs, sepsis_steps if name == "sepsis" else steps, runs, seed, out is not None)
        for name, own in groups.items()
        for case in own
    ]
    results = iter(
        run_comparisons(
            "experiment",
            wanted,
            out=out and user_path(out) / versions()["posterity"],
            force=force,
            jobs=jobs,
            client=client,
            progress=progress,
        )
    )
    by_group = {name: [next(results) for _ in own] for name, own in groups.items()}
    return Leaderboard(by_group, [case for own in groups.values() for case in own])


def marked_page(page: PathLike) -> bytes:
    text = readable_file(page).read_bytes()
    if not _MARKERS.search(text):
        raise InputError(
            f"{page} has no place for the tables. Add the lines <!-- leaderboard --> and "
            "<!-- end -->, and only what is between them will be replaced."
        )
    return text


def _ratio(regret: np.ndarray, among: list[int]) -> Summary:
    """The first agent's to the best `among` some, who is chosen again in each resample."""

    def of_runs(chosen: np.ndarray) -> np.ndarray:
        means = regret[chosen].mean(axis=1)
        with np.errstate(divide="ignore", invalid="ignore"):  # a regret may be 0
            return np.exp(np.log(means[..., 0] / means[..., among].min(axis=-1)).mean(axis=1))

    return bootstrap(of_runs, len(regret), regret.size)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]], texts: int = 1) -> str:
    """The columns after the first `texts` are numbers."""
    rule = "|" + "---|" * texts + "--:|" * (len(header) - texts)
    first, *lines = (f"| {' | '.join(cells)} |" for cells in [header, *rows])
    return "\n".join([first, rule, *lines])


def _code(name: str) -> str:
    return "`" + printable(name).replace("`", "'").replace("|", r"\|") + "`"


def _ratio_cells(row: dict[str, Any]) -> list[str]:
    def ratio(rival: str) -> str:
        text = _ratio_text(*(row[f"{rival}_{key}"] for key in ("ratio", "low", "high")))
        return f"**{text}**" if row[f"{rival}_ratio"] > 1 else text

    return [
        _code(row["environment"]),
        _code(row["baseline"]),
        _mean_text(row["baseline_regret"], row["baseline_se"]),
        _mean_text(row["regret"], row["se"]),
        ratio("baseline"),
        "" if row["other"] == row["baseline"] else f"{_code(row['other'])}: {ratio('other')}",
    ]


def _mean_cells(result: Comparison, agents: list[str]) -> list[str]:
    means = {agent: mean_over_runs(totals) for agent, totals in result.totals.items()}
    lowest = min(float(found.mean) for found in means.values())
    cells = {agent: _mean_text(float(m.mean), float(m.se)) for agent, m in means.items()}
    cells |= {agent: f"**{cells[agent]}**" for agent in means if means[agent].mean == lowest}
    return [cells[agent] for agent in agents]


def _mean_text(mean: float, se: float) -> str:
    return " ± ".join(filter(None, mean_and_error(mean, se)))


def _ratio_text(ratio: float, low: float, high: float) -> str:
    return f"{ratio:.2f}" + ("" if np.isnan(low) else f" ({low:.2f} to {high:.2f})")
