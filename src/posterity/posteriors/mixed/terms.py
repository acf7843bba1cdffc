"""The terms of the mixed-effects model: their names, their priors, and their values in some steps.

    reward = baseline + effect of the action + effect of past doses + noise

The baseline and the effect are linear in the context, with coefficients that vary by subject. Terms
in the logged probabilities take up what a wrong baseline would otherwise pass off as an effect:
they are a soft form of action centring (Greenewald, Tewari, Murphy and Klasnja 2017).
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dtbtrs

from posterity._core.errors import InputError
from posterity.mdp.columns import ColumnSpace
from posterity.mdp.trajectories import Trajectories
from posterity.posteriors.mixed.allocation import DECAYS, MEMORIES, Scaling
from posterity.posteriors.mixed.robust import spread, winsorised

KNOTS = 6  # of the piecewise linear trend in a subject's baseline
NOVELTY = 20.0  # about how many decisions it takes to get used to a study
NEGLIGIBLE = 1e-12  # the prior sd of a term that is to play no part

# For each group of terms, the typical size of a coefficient, in standard deviations of the reward:
# in the population, and of a subject's departure from it. The data revise both.
SIZES: dict[str, tuple[float, float]] = {
    "intercept": (1.0, 0.4),
    "context": (0.2, 0.025),
    "trend": (0.1, 0.04),
    "effect": (0.12, 0.08),
    "moderator": (0.05, 0.012),
    "fading": (0.03, 0),
    "habituation": (0.15, 0),
    "dose": (0.33, 0),
    "flag": (0.1, 0),
    "curvature": (0.05, 0),
    "probability": (0.005, 0),
    "expected dose": (0.007, 0),
    "drift": (NEGLIGIBLE, 0),  # only `lasting_effect` gives these a size
}
EFFECTS = ("effect", "moderator", "fading", "habituation", "dose")  # the rest are the baseline


class Centres(NamedTuple):
    """What the terms were centred and scaled by, which depends on the steps."""

    scaling: Scaling
    shares: np.ndarray  # [action]: of the steps in which each was delivered
    doses: np.ndarray  # [memory]: the mean
    last_step: float

    @property
    def step_scale(self) -> float:
        return max(self.last_step, 30.0) / np.sqrt(12)

    def times(self, steps: np.ndarray) -> np.ndarray:
        """Standardised steps. A trend is not carried beyond the data."""
        return (np.minimum(steps, self.last_step) - self.last_step / 2) / self.step_scale


@dataclass(frozen=True, eq=False)
class Terms:
    """The terms for a space. Those that vary by subject come first."""

    space: ColumnSpace

    def __post_init__(self) -> None:
        if len(self.space.actions) < 2:
            raise InputError("MixedEffects compares actions, so it needs at least two.")

    @cached_property
    def features(self) -> dict[str, tuple[int, int]]:
        """The column and the category of each feature of the context. Two categories need one."""
        found = {}
        for at, name in enumerate(self.space.variables.columns):
            if (labels := self.space.categories.get(name)) is None:
                found[name] = at, -1
            else:
                levels = range(len(labels) <= 2, len(labels))
                found |= {f"{name}={labels[level]}": (at, level) for level in levels}
        return found

    @cached_property
    def groups(self) -> dict[str, list[str]]:
        """The names of the terms, by their group in `SIZES`."""
        actions, features = [str(action) for action in self.space.actions][1:], self.features
        doses = [f"dose[{memory:g}]" for memory in MEMORIES]
        moderators = [f"{action}*{feature}" for action in actions for feature in features]
        flags = [*self.space.variables.columns, "choice"]
        return {
            "intercept": ["intercept"],
            "context": list(features),
            "trend": [f"trend[{knot}]" for knot in range(KNOTS)],
            "effect": actions,
            "moderator": moderators,
            "fading": [f"{action}*step" for action in actions],
            "habituation": [f"treated*{dose}" for dose in doses],
            "dose": doses,
            "flag": [f"no {name}" for name in flags],
            "curvature": [f"|{name}|" for name, (_, level) in features.items() if level < 0],
            "probability": [f"probability of {name}" for name in actions + moderators],
            "expected dose": [f"expected {dose}" for dose in doses],
            "drift": ["step", "novelty", "earlier treatments"],
        }

    @cached_property
    def names(self) -> list[str]:
        return [name for names in self.groups.values() for name in names]

    @cached_property
    def at(self) -> dict[str, slice]:
        """Where each group lies among the terms."""
        ends = np.cumsum([len(names) for names in self.groups.values()]).tolist()
        return dict(zip(self.groups, map(slice, [0, *ends], ends), strict=False))

    def among(self, *groups: str) -> list[int]:
        """The indices of the terms in some groups."""
        return [at for group in groups for at in range(self.at[group].start, self.at[group].stop)]

    @cached_property
    def group_of(self) -> np.ndarray:
        """`[term]`: the index of its group."""
        return np.repeat(range(len(self.groups)), [len(names) for names in self.groups.values()])

    @cached_property
    def sizes(self) -> np.ndarray:
        """`[population or subject, term]`."""
        return np.array([SIZES[group] for group in self.groups])[self.group_of].T

    @property
    def varying(self) -> int:
        """How many terms vary by subject."""
        return self.at["moderator"].stop

    @cached_property
    def of_advantage(self) -> np.ndarray:
        """`[action but the first, term of an Allocation]`: the model's term for each."""
        actions, index = len(self.space.actions) - 1, np.arange(len(self.names))
        own = [index[self.at[g]].reshape(actions, -1) for g in ("effect", "moderator", "fading")]
        shared = [np.tile(index[self.at[g]], (actions, 1)) for g in ("habituation", "dose")]
        return np.hstack(own + shared)

    def scaling(self, contexts: np.ndarray) -> Scaling:
        """A feature that has not yet varied has an infinite scale, and so is always 0."""
        columns, levels = np.array(list(self.features.values()), int).reshape(-1, 2).T
        scaling = Scaling(columns, levels, np.zeros(len(levels)), np.full(len(levels), np.inf))
        for at, values in enumerate(scaling.raw(contexts).T):
            values = values[~np.isnan(values)]
            values = winsorised(values) if levels[at] < 0 and len(values) else values
            if sd := spread(values):
                scaling.centres[at] = values.mean()
                scaling.scales[at] = sd if levels[at] < 0 else 0.5
        return scaling

    def units(self, centres: Centres) -> np.ndarray:
        """`[term]`: how much of the user's own quantity makes one unit of each."""
        units, scales = np.ones(len(self.names)), centres.scaling.scales
        units[self.at["context"]] = scales
        units[self.at["moderator"]] = np.tile(scales, len(self.space.actions) - 1)
        units[self.at["fading"]] = centres.step_scale
        return units

    def values(self, seen: Trajectories, rows: np.ndarray) -> tuple[np.ndarray, Centres]:
        """`[term, row]` for the chosen rows of `seen`, with room below for the response."""
        assert seen.subjects is not None
        assert seen.steps is not None
        assert seen.action_probabilities is not None
        actions, at, count = len(self.space.actions), self.at, max(len(rows), 1)
        treated = np.array([seen.actions > 0, 1 - seen.action_probabilities[:, 0]])
        doses, expected_doses = past_doses(seen, treated).take(rows, axis=-1)
        contexts, steps = np.asfortranarray(seen.states.take(rows, axis=0)), seen.steps[rows]
        taken = seen.actions[rows] == np.arange(actions)[:, None]
        centres = Centres(
            self.scaling(contexts),
            taken.sum(axis=1) / count,
            doses.sum(axis=1) / count,
            float(steps.max(initial=0)),
        )
        features = np.ascontiguousarray(centres.scaling.features(contexts).T)
        taken = taken - centres.shares[:, None]
        probabilities = seen.action_probabilities.take(rows, axis=0).T
        expected = probabilities[1:] - centres.shares[1:, None]
        knots = steps * ((KNOTS - 1) / max(centres.last_step, 30.0))

        values = np.empty((len(self.names) + 1, len(rows)))
        values[at["intercept"]] = 1
        values[at["context"]] = features
        values[at["trend"]] = np.maximum(1 - np.abs(knots - np.arange(KNOTS)[:, None]), 0)
        values[at["effect"]] = taken[1:]
        values[at["moderator"]] = _products(taken[1:], features)
        values[at["fading"]] = taken[1:] * centres.times(steps)
        values[at["dose"]] = doses - centres.doses[:, None]
        values[at["habituation"]] = -taken[0] * values[at["dose"]]
        values[at["flag"]] = np.vstack([np.isnan(contexts.T), probabilities[0] == 1])
        values[at["curvature"]] = np.abs(features[centres.scaling.levels < 0])
        values[at["probability"]] = np.vstack([expected, _products(expected, features)])
        values[at["expected dose"]] = expected_doses - centres.doses[:, None]
        before = treated[0].cumsum() - treated[0]
        totals = before[rows] - before[seen.subjects.searchsorted(seen.subjects[rows])]
        drifts = np.array([steps, np.exp(-steps / NOVELTY), totals])
        values[at["drift"]] = drifts - drifts.sum(axis=1, keepdims=True) / count
        return values, centres


def past_doses(seen: Trajectories, treated: np.ndarray) -> np.ndarray:
    """`[kind, memory, row]`: the doses before each step, from `treated[kind, row]`.

    This is `next_dose` over a whole table, as a bidiagonal system. Steps left out count as
    untreated.
    """
    assert seen.subjects is not None
    assert seen.steps is not None
    doses = np.zeros((len(treated), len(MEMORIES), seen.size))
    if seen.size < 2:
        return doses
    follows, skipped = np.diff(seen.subjects) == 0, np.diff(seen.steps) - 1
    bands, gaps = np.ones((2, seen.size - 1), order="F"), np.flatnonzero(follows & (skipped > 0))
    for at, decay in enumerate(DECAYS):
        kept = follows.astype(float)
        kept[gaps] = decay ** skipped[gaps]
        bands[1, :-1] = -decay * kept[1:]
        added = (1 - decay) * kept * treated[:, :-1]
        doses[:, at, 1:] = dtbtrs(bands, added.T, uplo="L", diag="U")[0].T
    return doses


def _products(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (first[:, None] * second).reshape(len(first) * len(second), first.shape[1])
