"""A parametric posterior between renewals: each step reweights its atoms, and a draw picks one.

`AtomPosterior` reads small models from a table, and is compiled. `LargeAtomPosterior` asks its
family for what it needs, and runs in Python around the same kernels.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from posterity._core.jit import kernel
from posterity.mdp.tabular import SparseRows, Tabular
from posterity.mdp.task import Task
from posterity.mdp.trajectories import Transition
from posterity.posteriors.counts import Counts, outcome_of
from posterity.posteriors.parametric.atoms import Atoms
from posterity.posteriors.parametric.family import BERNOULLI, NO_NOISE, Models
from posterity.posteriors.parametric.large import LargeFamily, PackedModel
from posterity.posteriors.rewards import RewardPosterior

_BLOCK = 16


class AtomTable(NamedTuple):
    """Atoms run along the last axis, so that reweighting reads memory in order."""

    probabilities: np.ndarray  # [entry of the model's rows, atom]
    means: np.ndarray  # [pair, atom]
    noise: float
    weights: np.ndarray  # they sum to 1
    least_size: float


class AtomPosterior(NamedTuple):
    counts: Counts
    table: AtomTable
    rewards: RewardPosterior
    model: Tabular
    atoms: Atoms
    parameters: np.ndarray  # [atom, parameter]

    def update(self, transition: Transition) -> bool:
        state, action, reward, next_state, terminated, _ = transition
        pair = state * self.counts.actions + action
        outcome = outcome_of(self.counts.terminal, next_state, terminated)
        is_full = self.counts.update(transition)
        return _weigh_step(self.table, self.model.rows, pair, outcome, reward) or is_full

    def sample(self, rng: np.random.Generator) -> Tabular:
        load_atom(self.table, draw_atom(self.table.weights, rng.random()), self.model)
        self.rewards.draw_means(self.counts.pairs, self.model, rng)
        return self.model

    @property
    def weights(self) -> np.ndarray:
        return self.table.weights

    def mean(self) -> tuple[sparse.csr_array, np.ndarray]:
        """Of the transitions, (S·A, S + 1), and of the function's rewards `[pair]`."""
        table, rows, pairs = self.table, self.model.rows, len(self.table.means)
        entries = table.probabilities @ table.weights, rows.successors, rows.offsets[: pairs + 1]
        matrix = sparse.csr_array(entries, (pairs, len(self.model.rewards)))
        return matrix, table.means @ table.weights


class LargeAtomPosterior(NamedTuple):
    counts: Counts
    rewards: RewardPosterior
    family: LargeFamily
    noise: float
    atoms: Atoms
    parameters: np.ndarray  # [atom, parameter]
    weights: np.ndarray
    held: list[PackedModel]  # so that the family need not work them out again at each step

    def update(self, transition: Transition) -> bool:
        state, action, reward, next_state, terminated, _ = transition
        pair = state * self.counts.actions + action
        outcome = outcome_of(self.counts.terminal, next_state, terminated)
        chances = self.family.chances(self.parameters, np.array([pair]), np.array([outcome]))
        is_full = self.counts.update(transition)
        if self.noise != NO_NOISE:
            means = np.array([self.family.model(theta).means[pair] for theta in self.parameters])
            _weigh_reward(self.weights, means, self.noise, reward)
        return _reweight(self.weights, chances.ravel(), float(self.atoms.least_size)) or is_full

    def sample(self, rng: np.random.Generator) -> Tabular:
        model = self.model_of(draw_atom(self.weights, rng.random()))
        self.rewards.draw_means(self.counts.pairs, model, rng)
        return model

    def model_of(self, atom: int) -> Tabular:
        """With the function's own rewards, if it has any."""
        return self._unpacked(self.family.model(self.parameters[atom]))

    @property
    def model(self) -> Tabular:
        """One that is shaped like the draws, each of which has arrays of its own."""
        return self._unpacked(self.family.median)

    def mean(self) -> tuple[sparse.csr_array, np.ndarray]:
        matrix: Any = 0
        means: Any = 0
        for atom in np.flatnonzero(self.weights):
            weight, model = self.weights[atom], self.family.model(self.parameters[atom])
            matrix += weight * model.matrix(len(self.counts.terminal))
            means += weight * model.means
        return matrix, means

    def _unpacked(self, model: PackedModel) -> Tabular:
        return model.unpacked(self.family.space.with_end.allowed.copy())


@kernel
def _weigh_step(table: AtomTable, rows: SparseRows, pair: int, outcome: int, reward: float) -> bool:
    start, stop = rows.extent(pair)
    while start < stop and rows.successors[start] != outcome:
        start += 1
    if start == stop:
        return True
    if table.noise != NO_NOISE:
        _weigh_reward(table.weights, table.means[pair], table.noise, reward)
    return _reweight(table.weights, table.probabilities[start], table.least_size)


@kernel(inline=True, vectorise=True)
def _reweight(weights: np.ndarray, chances: np.ndarray, least_size: float) -> bool:
    """Return whether the atoms need renewing, as they do if none explains the step."""
    total = 0.0
    for atom in range(len(weights)):
        total += weights[atom] * chances[atom]
    if total < 1e-200:
        return True
    squares, scale = 0.0, 1 / total
    for atom in range(len(weights)):
        weight = weights[atom] * chances[atom] * scale
        weights[atom] = weight = weight if weight > 1e-100 else 0.0  # tiny floats are slow
        squares += weight * weight
    return squares * least_size > 1


@kernel
def _weigh_reward(weights: np.ndarray, means: np.ndarray, noise: float, reward: float) -> None:
    for atom in range(len(weights)):
        mean = means[atom]
        if noise != BERNOULLI:
            weights[atom] *= math.exp(-(((reward - mean) / noise) ** 2) / 2)
        elif reward == 0 or reward == 1:
            weights[atom] *= mean if reward else 1 - mean
        else:
            weights[atom] *= mean**reward * (1 - mean) ** (1 - reward)


@kernel(inline=True, vectorise=True)
def draw_atom(weights: np.ndarray, uniform: float) -> int:
    """Whole blocks are skipped by their sums, which is several times quicker than one by one."""
    first = 0
    while first + _BLOCK < len(weights):
        block = 0.0
        for offset in range(_BLOCK):
            block += weights[np.uint64(first + offset)]
        if uniform < block:
            break
        uniform, first = uniform - block, first + _BLOCK
    for atom in range(first, len(weights)):
        uniform -= weights[atom]
        if uniform < 0:
            return atom
    last = len(weights) - 1  # reached only through rounding
    while last > 0 and weights[last] == 0:
        last -= 1
    return last


@kernel
def load_atom(table: AtomTable, atom: int, model: Tabular) -> None:
    for entry in range(len(table.probabilities)):
        model.rows.probabilities[entry] = table.probabilities[entry, atom]
    actions = model.rewards.shape[1]
    for state in range(len(table.means) // actions):
        for action in range(actions):
            model.rewards[state, action] = table.means[state * actions + action, atom]


@kernel
def draw_parameters(
    running: "AtomPosterior", rng: np.random.Generator, parameters: np.ndarray
) -> None:
    """Those behind the models that `sample` would draw from the same stream."""
    for draw in range(len(parameters)):
        atom = draw_atom(running.table.weights, rng.random())
        running.rewards.draw_means(running.counts.pairs, running.model, rng)
        for axis in range(parameters.shape[1]):
            parameters[draw, axis] = running.parameters[atom, axis]


def empty_model(models: Models, task: Task) -> Tabular:
    allowed = task.space.with_end.allowed.copy()
    pairs, successors = np.divmod(models.cells, len(allowed))
    offsets = pairs.searchsorted(np.arange(allowed.size + 1))
    rows = SparseRows(offsets, successors.astype(np.uint32), np.zeros(len(pairs)))
    return Tabular(rows, np.zeros(allowed.shape), allowed)
