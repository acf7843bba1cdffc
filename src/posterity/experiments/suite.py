"""A fixed set of environments on which to judge a learning agent."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from posterity._core.errors import one_of, whole_number
from posterity.agents.registry import agent_specs
from posterity.environments.builtins import environment
from posterity.experiments.compare import Agents, compare
from posterity.inference.estimates import mean_over_runs
from posterity.mdp.objectives import AverageReward, Horizon, Objective

if TYPE_CHECKING:
    import pandas as pd

PEER_STEPS = 10_000
_STUCK = 0.01  # regret a step over the last fifth of a run, in widths of the range of rewards
_AVERAGE = AverageReward()


class Case(NamedTuple):
    environment: str
    objective: Objective | None = None
    best_peer: float | None = None  # its mean regret after PEER_STEPS; see docs/choosing.md


GROUPS = {
    "main": [
        Case("riverswim", None, 48.1),
        Case("riverswim:states=12", Horizon(50), 214),
        Case("deepsea", None, 163),
        Case("random", None, 188),
        Case("random:concentration=1", None, 198),
        Case("lake", None, 77.4),
        Case("riverswim", _AVERAGE, 40.5),
        Case("riverswim:states=25", _AVERAGE, 364),
        Case("rooms", None, 70.4),
        Case("random", _AVERAGE, 194),
        Case("random:concentration=1", _AVERAGE, 181),
    ],
    "traps": [
        Case("door"),
        Case("door", _AVERAGE),
        Case("one-goal"),
        Case("riverswim:unreachable=4", _AVERAGE),
    ],
    "applied": [
        Case(name) for name in ("chain", "lock", "marsh", "inventory", "queue", "repair", "clinic")
    ],
    # No choice in any agent was made with these in view. Keep it so.
    "held-out": [
        Case(name) for name in ("booking", "fishery", "battery", "habit", "gambler", "maze")
    ],
}


class Score(NamedTuple):
    """One agent's regret on one environment."""

    environment: str
    objective: str
    agent: str
    mean: float
    se: float
    stuck: int  # runs that still lose over 1% of the range of rewards a step in their last fifth
    best_peer: float | None


@dataclass(frozen=True)
class SuiteResult:
    """What `suite` measured: a score for each environment and agent."""

    steps: int
    runs: int
    seed: int
    scores: list[Score]

    def by_agent(self) -> dict[str, list[Score]]:
        """Each agent's scores, in the order of the environments."""
        agents = dict.fromkeys(score.agent for score in self.scores)
        return {name: [score for score in self.scores if score.agent == name] for name in agents}

    def totals(self) -> dict[str, dict[str, Any]]:
        """Stuck runs, and geometric means of regret over the best peer's and the last agent's."""
        agents = self.by_agent()
        *_, last = agents.values()
        return {
            name: {
                "stuck": sum(score.stuck for score in scores),
                "to_best_peer": _geometric_ratio(scores, [score.best_peer for score in scores]),
                "to_last_agent": _geometric_ratio(scores, [score.mean for score in last]),
            }
            for name, scores in agents.items()
        }

    def to_dict(self) -> dict[str, Any]:
        """The document that `posterity suite --json` prints."""
        settings = {"steps": self.steps, "runs": self.runs, "seed": self.seed}
        return settings | {"rows": [row._asdict() for row in self.scores], "agents": self.totals()}

    def to_frame(self) -> "pd.DataFrame":
        """A row for each environment and agent."""
        import pandas as pd

        return pd.DataFrame(self.scores)


def _geometric_ratio(scores: list[Score], references: list[Any]) -> float | None:
    if not all(references):
        return None
    ratios = np.array([score.mean for score in scores]) / references
    return float(ratios.prod() ** (1 / len(ratios)))


def suite(
    agents: Agents = ("default", "psrl"),
    group: str = "main",
    *,
    steps: int = PEER_STEPS,
    runs: int = 100,
    seed: int = 0,
    jobs: int | None = None,
    progress: bool | None = None,
) -> SuiteResult:
    """Measure each agent's regret on a fixed group of environments.

    Args:
        agents: as for `compare`.
        group: "main", "traps", "applied" or "held-out".
        steps, runs, seed, jobs, progress: as for `compare`.

    Returns:
        The mean regret, its standard error and the number of stuck runs, for each environment and
        agent. The main group at 10,000 steps also has the regret of the best peer.

    Example:
        >>> import posterity as po
        >>> scores = po.suite("psrl", "traps", steps=100, runs=2).to_frame()
        >>> list(scores["environment"])[:3]
        ['door', 'door', 'one-goal']
    """
    specs, steps = agent_specs(agents), whole_number("steps", steps, least=5)
    options: dict[str, Any] = {"runs": runs, "seed": seed, "jobs": jobs, "progress": progress}
    late, scores = steps // 5, []
    for name, objective, best_peer in one_of("group", group, GROUPS):
        result = compare(name, specs, objective, steps=steps, checkpoints=[steps - late], **options)
        assert result.regret_curves is not None
        limit = _STUCK * late * np.ptp(environment(name).reward_range)
        peer = best_peer if steps == PEER_STEPS else None
        for agent, curves in result.regret_curves.items():
            mean, se, _, _ = map(float, mean_over_runs(curves[:, 1]))
            stuck = int((np.diff(curves) > limit).sum())
            scores.append(Score(name, str(result.objective), agent, mean, se, stuck, peer))
    return SuiteResult(steps, result.runs, result.seed, scores)
