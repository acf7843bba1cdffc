"""A fixed set of environments on which to judge a learning agent."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from posterity._core.errors import one_of, whole_number
from posterity.agents.registry import agent_specs
from posterity.environments.builtins import environment
from posterity.experiments.compare import Agents, run_comparisons
from posterity.experiments.comparison import Comparison
from posterity.experiments.runs import ComparisonSpec, comparison_spec
from posterity.inference.estimates import mean_over_runs
from posterity.mdp.finite import MDP
from posterity.mdp.objectives import AverageReward, Horizon, Objective
from posterity.report.notebook import Shown

if TYPE_CHECKING:
    import pandas as pd

PEER_STEPS = 10_000
_STUCK = 0.01  # regret a step over the last fifth of a run, in widths of the range of rewards
_AVERAGE = AverageReward()


class Case(NamedTuple):
    environment: str
    objective: Objective | None = None
    best_peer: float | None = None  # its mean regret after PEER_STEPS; see docs/calibration.md
    make: Callable[[], MDP] | None = None  # where `environment` is not a built-in's name

    def spec(
        self, agents: Any, steps: int, runs: int, seed: int, is_kept: bool = False
    ) -> ComparisonSpec:
        """Its curves have a point where the last fifth of a run begins."""
        name = self.environment + (f" ({self.objective})" if self.objective else "")
        times = [steps - steps // 5, *np.linspace(0, steps, 21)[1:].clip(1)]
        sizes: dict[str, Any] = {"steps": steps, "runs": runs, "seed": seed, "checkpoints": times}
        env = self.make or self.environment
        return comparison_spec(env, agents, self.objective, name=name, is_kept=is_kept, **sizes)

    def stuck(self, result: Comparison) -> dict[str, int]:
        """How many runs of each agent still lose much in their last fifth."""
        assert result.regret_curves is not None
        model = self.make() if self.make else environment(self.environment)
        late = result.steps // 5
        at = np.searchsorted(result.checkpoints, result.steps - late)
        limit = _STUCK * late * np.ptp(model.reward_range)
        return {
            agent: int((curves[:, -1] - curves[:, at] > limit).sum())
            for agent, curves in result.regret_curves.items()
        }


def _noisy_best_arm() -> MDP:
    return environment("bandit", means=[0.5] * 9 + [0.7], sd=[0.01] * 9 + [2])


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
    "published": [
        Case(name)
        for name in ("deepsea:stochastic=true", "sixarms", "garnet", "bandit", "blackjack")
    ],
    # The best policy looks bad at first, by chance.
    "noisy": [
        Case("noisy-best-arm", make=_noisy_best_arm),
        Case("lottery"),
        Case("river:theta=0.5", _AVERAGE),
    ],
    "sepsis": [Case("icu-sepsis")],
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
class SuiteResult(Shown):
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

    def _shown(self) -> list[Any]:
        return [self.to_frame()]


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
        group: "main", "traps", "applied", "held-out", "published", "noisy" or "sepsis".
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
    cases, scores = one_of("group", group, GROUPS), []
    wanted = [case.spec(specs, steps, runs, seed) for case in cases]
    results = run_comparisons(
        "experiment", wanted, out=None, force=False, jobs=jobs, client=None, progress=progress
    )
    for case, result in zip(cases, results, strict=True):
        named = case.environment, str(result.objective)
        peer = case.best_peer if steps == PEER_STEPS else None
        for agent, stuck in case.stuck(result).items():
            mean, se, _, _ = map(float, mean_over_runs(result.totals[agent]))
            scores.append(Score(*named, agent, mean, se, stuck, peer))
    return SuiteResult(steps, result.runs, result.seed, scores)
