"""Osband, Russo and Van Roy (2013): PSRL against UCRL2, and the poster's two claims."""

from typing import Any

import numpy as np

from posterity.agents.registry import recipe
from posterity.environments.builtins import random_mdp, riverswim
from posterity.experiments.compare import compare
from posterity.experiments.comparison import Comparison
from posterity.experiments.reproduce import Reproduction, Row, RunOptions
from posterity.inference.estimates import fitted_rate
from posterity.mdp.finite import MDP
from posterity.mdp.objectives import AverageReward, Horizon
from posterity.posteriors.dirichlet import Dirichlet
from posterity.posteriors.posterior import Posterior
from posterity.solvers.exact import solve

_PUBLISHED = {
    "riverswim-episodic": {"psrl": 68.8, "ucrl2": 1.26e3},
    "riverswim-continuing": {"psrl": 106.0, "ucrl2": 3.64e3},
    "random-episodic": {"psrl": 1.04e4, "ucrl2": 5.92e4},
    "random-continuing": {"psrl": 7.30e3, "ucrl2": 1.13e5},
}
_AGENTS = {"psrl": "psrl", "ucrl2": "ucrl2:radius=osband"}
_EPISODES = Horizon(20)
_GROWTH_STEPS = np.geomspace(1_000, 100_000, 21)
_WRONG_COUNTS = 2

_NOTES = [
    "Regret after 10,000 steps, with the authors' prior and their UCRL2 radius.",
    "Their episodic agents follow the first step's policy all episode; ours follow each step's, "
    "and so lose less.",
    "Ours is expected regret, the sum of the actions' gaps. Theirs is a mean over 20 runs of "
    "realised regret, the optimal gain less the rewards earned, which is far noisier. "
    "realised-regret is ours of that kind, in continuing RiverSwim.",
    "The prior makes the random MDPs' mean rewards Cauchy. Their means never settle: read the "
    "medians.",
    "bayesian-regret is the log-log slope from step 1,000 to 100,000, on MDPs drawn from the "
    "agent's own prior with Bernoulli rewards. The theorem allows 0.5.",
    f"misspecified-prior is episodic RiverSwim, with {_WRONG_COUNTS} prior counts at each pair "
    "that swap left and right: the regret, and its part from the second half of the run.",
]


def reproduce(settings: RunOptions) -> Reproduction:
    options: dict[str, Any] = settings._asdict() | {"reward_range": (0, 1)}
    cases = {
        f"{name}-{setting}": compare(env, _AGENTS, objective, **options)
        for name, env in (("riverswim", riverswim()), ("random", _from_their_prior))
        for setting, objective in (("episodic", _EPISODES), ("continuing", AverageReward()))
    }
    rows = [
        Row.of_runs(case, method, published, _regret_curves(cases[case])[method][:, -1])
        for case, methods in _PUBLISHED.items()
        for method, published in methods.items()
    ]
    river = cases["riverswim-continuing"]
    realised = river.steps * solve(riverswim(), AverageReward()).value - river.reward["psrl"]
    rows.append(Row.of_runs("realised-regret", "psrl", None, realised))

    steps = int(_GROWTH_STEPS[-1])
    agent = {"psrl": "psrl:rewards=beta"}
    growth = compare(random_mdp, agent, steps=steps, checkpoints=_GROWTH_STEPS, **options)
    rate = fitted_rate(growth.checkpoints, _regret_curves(growth)["psrl"])
    rows.append(Row("bayesian-regret", "psrl-slope", None, *rate))

    swapped = _WRONG_COUNTS * riverswim().transitions[:, ::-1]
    priors: dict[str, Any] = {
        "diffuse prior": "psrl",
        "wrong prior": recipe("psrl", prior=Dirichlet(counts=swapped)),
    }
    misled = compare(riverswim(), priors, **options)
    curves = _regret_curves(misled)["wrong prior"]
    late = curves[:, -1] - curves[:, misled.checkpoints.searchsorted(misled.steps // 2)]
    rows.append(Row.of_runs("misspecified-prior", "psrl", None, curves[:, -1]))
    rows.append(Row.of_runs("misspecified-prior", "psrl-second-half", None, late))

    figures = {
        "regret": lambda: _regret_figure(cases),
        "claims": lambda: _claims_figure(growth, rate.slope, misled),
    }
    return Reproduction(
        "PSRL against UCRL2 (Osband et al. 2013)", settings.runs, rows, _NOTES, figures
    )


def _from_their_prior(rng: np.random.Generator) -> MDP:
    return Posterior(10, 5, rewards="normal-gamma", reward_range=(0, 1)).sample(rng=rng)


def _regret_curves(comparison: Comparison) -> dict[str, np.ndarray]:
    assert comparison.regret_curves is not None
    return comparison.regret_curves


def _regret_figure(cases: dict[str, Comparison]) -> Any:
    from posterity.report import curves, style

    figure, panels = style.panels(2, 2)
    for axes, (case, comparison) in zip(panels, cases.items(), strict=True):
        bands, shown = comparison.bands(), "mean, 95% band"
        if case.startswith("random"):
            shown = "median, quartiles"
            bands = {
                name: curves.Band(*np.quantile(runs, [0.5, 0.25, 0.75], axis=0))
                for name, runs in _regret_curves(comparison).items()
            }
        lines = curves.draw_totals(axes, comparison.checkpoints, bands, log=False)
        for method, published in _PUBLISHED[case].items():
            colour = lines[method].get_color()
            curves.mark_point(axes, comparison.steps, published, "published mean", colour)
        axes.set_ylim(top=1.12 * axes.dataLim.ymax)
        style.label(axes, "Step", "Cumulative regret", f"{case} ({shown})")
    style.share_legend(figure, lines)
    return figure


def _claims_figure(growth: Comparison, slope: float, misled: Comparison) -> Any:
    from posterity.report import curves, style

    figure, (left, right) = style.panels(1, 2)
    band, times = growth.bands()["psrl"], growth.checkpoints
    lines = curves.draw_totals(left, times, {f"psrl, slope {slope:.2f}": band}, log=True)
    lines["√T"] = curves.draw_slope(left, times, band.centre[0], 0.5)
    style.legend(left, lines)
    style.label(left, "Step", "Bayesian regret", "MDPs drawn from the prior")
    misled.plot(right)
    style.label(right, "Step", "Cumulative regret", "RiverSwim, misspecified priors")
    return figure
