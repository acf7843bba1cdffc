"""Every agent on the suites, and one of them against the best of the others."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from posterity._core.errors import InputError, whole_number
from posterity.agents.lineup import AgentLike
from posterity.agents.registry import AGENTS, DEFAULT, agent_specs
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

_GROUPS = [group for group in GROUPS if group != "sepsis"]  # which takes hours
# On Blackjack each of these takes as long as all the agents together on any other environment.
_TOO_SLOW = {"blackjack": ("epsilon-ts", "tsmdp", "ucrl2", "bayes-ucbvi")}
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
        """A row for each environment: the first agent's regret, the best other's, and the ratio."""
        import pandas as pd

        return pd.DataFrame(self._ratios)

    def to_dict(self) -> dict[str, Any]:
        """The document that `posterity leaderboard --json` prints."""
        first = self._results[0]
        settings = {"steps": first.steps, "runs": first.runs, "seed": first.seed}
        overall = dict(zip(("ratio", "low", "high"), self._overall, strict=True))
        return {"agent": first.agents[0], **settings, "geometric_mean": overall} | {
            "environments": self._ratios,
            "agents": self._ranking,
        }

    def to_markdown(self) -> str:
        """The ratios, the ranking, and then every mean with its standard error."""
        first, ratios = self._results[0], self._ratios
        agent, worst = _code(first.agents[0]), max(ratios, key=lambda row: row["ratio"])
        losses = sum(row["ratio"] > 1 for row in ratios)
        parts = [
            f"Mean regret after {first.steps:,} steps, over {first.runs:,} runs with seed "
            f"{first.seed}. In geometric mean over {len(ratios)} environments, {agent} has "
            f"{_ratio_text(*self._overall)} of the regret of the best other agent on each. It "
            f"loses on {losses}, and its highest ratio is {worst['ratio']:.2f}, on "
            f"{_code(worst['environment'])}.",
            f"## {agent} against the best other agent",
            "A ratio in bold is a loss.",
            _table(
                ["Environment", "Best other", "Its regret", agent, "Ratio (95% interval)"],
                map(_ratio_cells, ratios),
                texts=2,
            ),
            "## Ranking",
            "A ratio is to the lowest regret of any agent, in geometric mean over the environments "
            "on which all were run.",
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
        """`[run, environment, agent]`, which is infinite where an agent was not run."""
        first = self._results[0]
        not_run = np.full(first.runs, np.inf)
        totals = [
            [own.totals.get(agent, not_run) for agent in first.agents] for own in self._results
        ]
        return np.transpose(totals, (2, 0, 1))

    def _ratio(self, regret: np.ndarray) -> Summary:
        """The best other agent is chosen again in each resample, since it too is uncertain."""

        def of_runs(chosen: np.ndarray) -> np.ndarray:
            means = regret[chosen].mean(axis=1)
            with np.errstate(divide="ignore", invalid="ignore"):  # a regret may be 0
                return np.exp(np.log(means[..., 0] / means[..., 1:].min(axis=-1)).mean(axis=1))

        return bootstrap(of_runs, len(regret), regret.size)

    @cached_property
    def _overall(self) -> Summary:
        return self._ratio(self._regret)

    @cached_property
    def _ratios(self) -> list[dict[str, Any]]:
        rows, groups = [], [name for name, own in self.groups.items() for _ in own]
        for at, (group, result) in enumerate(zip(groups, self._results, strict=True)):
            means, errors, _, _ = mean_over_runs(self._regret[:, at])
            best = 1 + int(means[1:].argmin())
            ratio, low, high = self._ratio(self._regret[:, [at]])
            rows.append(
                {"group": group, "environment": result.environment}
                | {"regret": means[0], "se": errors[0], "best_other": self._results[0].agents[best]}
                | {"best_other_regret": means[best], "best_other_se": errors[best]}
                | {"ratio": ratio, "low": low, "high": high}
            )
        return rows

    @cached_property
    def _ranking(self) -> list[dict[str, Any]]:
        means = self._regret.mean(axis=0)
        lowest, is_common = means.min(axis=1, keepdims=True), np.isfinite(means).all(axis=1)
        with np.errstate(divide="ignore", invalid="ignore"):
            logs = np.log(np.where(means == lowest, 1, means / lowest))
        ratios = np.exp(logs[is_common].mean(axis=0))
        stuck = [case.stuck(result) for case, result in zip(self.cases, self._results, strict=True)]
        rows = [
            {"agent": agent, "ratio": ratios[at], "lowest": int((means == lowest)[:, at].sum())}
            | {"stuck": sum(counts.get(agent, 0) for counts in stuck)}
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
    cases, steps = [case for g in _GROUPS for case in GROUPS[g]], whole_number("steps", steps, 5)
    wanted = []
    for case in cases:
        left_out = set(_TOO_SLOW.get(case.environment, ())) - {next(iter(specs))}
        run_here = {name: spec for name, spec in specs.items() if name not in left_out}
        wanted.append(case.spec(run_here, steps, runs, seed))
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
    return Leaderboard({g: [next(results) for _ in GROUPS[g]] for g in _GROUPS}, cases)


def marked_page(page: PathLike) -> bytes:
    text = readable_file(page).read_bytes()
    if not _MARKERS.search(text):
        raise InputError(
            f"{page} has no place for the tables. Add the lines <!-- leaderboard --> and "
            "<!-- end -->, and only what is between them will be replaced."
        )
    return text


def _table(header: Sequence[str], rows: Iterable[Sequence[str]], texts: int = 1) -> str:
    """The columns after the first `texts` are numbers."""
    rule = "|" + "---|" * texts + "--:|" * (len(header) - texts)
    first, *lines = (f"| {' | '.join(cells)} |" for cells in [header, *rows])
    return "\n".join([first, rule, *lines])


def _code(name: str) -> str:
    return "`" + printable(name).replace("`", "'").replace("|", r"\|") + "`"


def _ratio_cells(row: dict[str, Any]) -> list[str]:
    ratio = _ratio_text(row["ratio"], row["low"], row["high"])
    return [
        _code(row["environment"]),
        _code(row["best_other"]),
        _mean_text(row["best_other_regret"], row["best_other_se"]),
        _mean_text(row["regret"], row["se"]),
        f"**{ratio}**" if row["ratio"] > 1 else ratio,
    ]


def _mean_cells(result: Comparison, agents: list[str]) -> list[str]:
    means = {agent: mean_over_runs(totals) for agent, totals in result.totals.items()}
    lowest = min(float(found.mean) for found in means.values())
    cells = {agent: _mean_text(float(m.mean), float(m.se)) for agent, m in means.items()}
    cells |= {agent: f"**{cells[agent]}**" for agent in means if means[agent].mean == lowest}
    return [cells.get(agent, "not run") for agent in agents]


def _mean_text(mean: float, se: float) -> str:
    return " ± ".join(filter(None, mean_and_error(mean, se)))


def _ratio_text(ratio: float, low: float, high: float) -> str:
    return f"{ratio:.2f}" + ("" if np.isnan(low) else f" ({low:.2f} to {high:.2f})")
