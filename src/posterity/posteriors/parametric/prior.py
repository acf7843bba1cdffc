"""A prior on the dynamics through a user's own parameters.

The posterior is held on weighted atoms, each a θ whose model has been worked out. Compiled code
reweights them at each step and draws one. When too few carry the weight, Python renews them.
"""

import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from posterity._core.errors import InputError, one_of, positive_number
from posterity._core.jit import kernel
from posterity._core.randomness import stream
from posterity._core.types import Label, LabelSet, Matrix, Start
from posterity.mdp.finite import MDP
from posterity.mdp.objectives import Objective
from posterity.mdp.tabular import SparseRows, Tabular
from posterity.mdp.task import Task
from posterity.mdp.trajectories import Transition
from posterity.posteriors.counts import Arrays, Counts, outcome_of
from posterity.posteriors.parametric.atoms import (
    MAX_GRID_DIMENSIONS,
    Atoms,
    GridTooLargeError,
    follow,
    prior_grid,
    prior_particles,
    renew_grid,
    renew_particles,
    weights_of,
)
from posterity.posteriors.parametric.family import (
    BERNOULLI,
    NO_NOISE,
    Data,
    Distribution,
    Family,
    Models,
    Parameters,
    as_arrays,
    check_same_space,
)
from posterity.posteriors.rewards import RewardPosterior, Unchanged
from posterity.posteriors.tabular import ACTING_TOLERANCE, TabularPrior

_METHODS = {"auto": MAX_GRID_DIMENSIONS, "particles": 0}  # the most parameters for a grid


@dataclass(frozen=True, eq=False)
class Parametric(TabularPrior["AtomPosterior"]):
    """Dynamics, and perhaps rewards, that are a function of a few unknown parameters.

    Args:
        function: returns transitions `[s, a, s']`, the pair (transitions, rewards), or an MDP.
        prior: independent SciPy distributions. For a dict, the function takes its parameters by
            name; for a list, one vector; for a single distribution, one number.
        reward_noise: needed only if the rewards depend on the parameters: "bernoulli", a Gaussian's
            standard deviation, or "ignore" to learn from transitions alone.
        method: "auto" takes a grid for up to 3 continuous parameters, and otherwise "particles".

    Example:
        >>> import posterity as po
        >>> from scipy import stats
        >>> def coin(heads):
        ...     return [[[1 - heads, heads]]] * 2, [[0], [1]]
        >>> posterior = po.Posterior(2, 1, prior=po.Parametric(coin, {"heads": stats.uniform()}))
        >>> posterior.update([0] * 8, [0] * 8, [0] * 8, [1] * 7 + [0])
        >>> round(float(posterior.mean().transitions[0, 0, 1]), 2)
        0.8

    References:
        Li and Laber (2019), section 2.
    """

    function: Callable[..., Any]
    prior: Distribution | Sequence[Distribution] | Mapping[str, Distribution]
    reward_noise: str | float | None = None
    method: str = "auto"

    def __post_init__(self) -> None:
        self.parameters.check_function(self.function)
        one_of("method", self.method, _METHODS)
        _noise(self.reward_noise)

    @cached_property
    def parameters(self) -> Parameters:
        """The unknowns, with their names and prior quantiles."""
        return Parameters(self.prior)

    def at(
        self,
        theta: ArrayLike | Mapping[str, float],
        rewards: Matrix | None = None,
        *,
        start: Start | None = None,
        terminal: Label | ArrayLike | None = None,
        allowed: ArrayLike | None = None,
        states: LabelSet | None = None,
        actions: LabelSet | None = None,
        reward_noise: str | ArrayLike | None = None,
        objective: Objective | None = None,
        time_limit: int | None = None,
    ) -> MDP:
        """The model at one θ, to solve or to simulate. The other arguments are those of `MDP`."""
        given: dict[str, Any] = {"start": start, "terminal": terminal, "allowed": allowed}
        given |= {"states": states, "actions": actions, "reward_noise": reward_noise}
        given |= {"objective": objective, "time_limit": time_limit}
        options = {name: value for name, value in given.items() if value is not None}
        returned = self.parameters.call(self.function, self.parameters.vector(theta))
        if isinstance(returned, MDP) and rewards is None and not options:
            return returned
        transitions, own_rewards = as_arrays(returned)
        if rewards is None and own_rewards is None:
            raise InputError("The function returns no rewards, so give them: at(theta, rewards).")
        if _noise(self.reward_noise) != NO_NOISE:
            options = {"reward_noise": self.reward_noise} | options
        return MDP(transitions, own_rewards if rewards is None else rewards, **options)

    @cached_property
    def at_median(self) -> Any:
        """What the function returns at the prior's median."""
        median = self.parameters.values(np.zeros((1, len(self.parameters.names))))[0]
        return self.parameters.call(self.function, median)

    @property
    def start(self) -> np.ndarray | None:
        """That of the function's model, if it returns an MDP."""
        return self.at_median.start if isinstance(self.at_median, MDP) else None

    @property
    def costs(self) -> bool:
        return isinstance(self.at_median, MDP) and self.at_median.costs

    @cached_property
    def supplies_rewards(self) -> bool:
        """Whether the function returns rewards too."""
        return as_arrays(self.at_median)[1] is not None

    @property
    def supplied_noise(self) -> str | float | None:
        noise = _noise(self.reward_noise)
        return {BERNOULLI: "bernoulli", NO_NOISE: None}.get(noise, noise)

    def running(
        self, task: Task, rewards: RewardPosterior, counts: Counts, tolerance: float, stored: Arrays
    ) -> "AtomPosterior":
        family = self.family(task)
        data = Data.of(
            counts, self._reward_noise(task) if isinstance(rewards, Unchanged) else NO_NOISE
        )
        atoms = self._follow(
            family, data, _stored_atoms(stored, self), tolerance < ACTING_TOLERANCE
        )
        models = family.models(atoms.scores)
        table = AtomTable(
            models.probabilities.T.copy(),
            models.means.T.copy(),
            data.noise,
            weights_of(atoms.offsets + models.log_likelihood(data)),
            float(atoms.least_size),
        )
        model = _empty_model(models, task)
        return AtomPosterior(
            counts.with_room(), table, rewards, model, atoms, models.parameters.copy()
        )

    def service(self, running: "AtomPosterior", task: Task) -> "AtomPosterior":
        """Renew the atoms if they have become too few."""
        stored = self.stored(running)
        return self.running(task, running.rewards, running.counts, ACTING_TOLERANCE, stored)

    def stored(self, running: "AtomPosterior") -> Arrays:
        return running.atoms._asdict()

    def support(self, task: Task) -> Any:
        rows, columns = np.divmod(self.prior_models(task).cells, len(task.space.states) + 1)
        shape = task.space.allowed.size, len(task.space.states) + 1
        return sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape)

    def mean_model(self, running: "AtomPosterior", task: Task) -> tuple[Any, np.ndarray]:
        table, rows = running.table, running.model.rows
        offsets = rows.offsets[: task.space.allowed.size + 1]
        shape = len(offsets) - 1, len(task.space.states) + 1
        matrix = sparse.csr_array(
            (table.probabilities @ table.weights, rows.successors, offsets), shape
        )
        return matrix, (table.means @ table.weights).reshape(task.space.shape)

    def family(self, task: Task) -> Family:
        """The function's models on the task's states, which all runs share."""
        space = task.space
        if isinstance(self.at_median, MDP):
            check_same_space(self.at_median.space, space)
        key = space.shape, space.terminal.tobytes(), space.allowed.tobytes()
        if key not in self._families:
            self._families.setdefault(key, Family(self.function, self.parameters, space))
        return self._families[key]

    def prior_models(self, task: Task) -> Models:
        """The models at atoms that cover the prior."""
        family = self.family(task)
        if family not in self._prior_models:
            self._prior_models[family] = family.models(self.first_atoms.scores)
        return self._prior_models[family]

    def __getstate__(self) -> dict[str, Any]:
        """For copies, and for other processes: the specification, without what was worked out."""
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @cached_property
    def _families(self) -> dict[Any, Family]:
        return {}

    @cached_property
    def _prior_models(self) -> dict[Family, Models]:
        return {}

    @cached_property
    def first_atoms(self) -> Atoms:
        """Those that stand for the prior."""
        dimensions = len(self.parameters.names)
        uses_grid = dimensions <= one_of("method", self.method, _METHODS)
        # A discrete parameter makes steps in the posterior, which no spacing would resolve.
        if uses_grid and not any(self.parameters.discrete):
            return prior_grid(dimensions)
        return self._first_particles

    @cached_property
    def _first_particles(self) -> Atoms:
        return prior_particles(len(self.parameters.names), stream(0))

    def _follow(self, family: Family, data: Data, atoms: Atoms | None, fine: bool) -> Atoms:
        log_likelihood = partial(family.log_likelihood, data=data)
        if len((atoms or self.first_atoms).levels):
            try:
                return follow(atoms, self.first_atoms, renew_grid, log_likelihood, fine)
            except GridTooLargeError:
                atoms = None
        # Seeded by the data, so that a posterior is the same wherever it is worked out.
        rng = stream(zlib.crc32(data.cells.tobytes() + data.counts.tobytes()))
        renew = partial(renew_particles, rng=rng)
        return follow(atoms, self._first_particles, renew, log_likelihood, fine)

    def _reward_noise(self, task: Task) -> float:
        """What the rewards say about θ, given that the function supplies them."""
        means, family, noise = (
            self.prior_models(task).means,
            self.family(task),
            _noise(self.reward_noise),
        )
        if not family.rewards_vary:
            return NO_NOISE
        if self.reward_noise is None:
            raise InputError(
                "The function's rewards depend on its parameters, so say what an observed reward "
                'tells of them: reward_noise="bernoulli", a standard deviation, or "ignore".'
            )
        if noise != NO_NOISE and family.rewards_by_outcome:
            raise InputError("To learn from rewards, return them by state and action alone.")
        if noise == BERNOULLI and not 0 <= means.min() <= means.max() <= 1:
            raise InputError("Bernoulli rewards need means from 0 to 1, for every θ.")
        return noise


def _noise(reward_noise: Any) -> float:
    if isinstance(reward_noise, str):
        return one_of("reward_noise", reward_noise, {"bernoulli": BERNOULLI, "ignore": NO_NOISE})
    return NO_NOISE if reward_noise is None else positive_number("reward_noise", reward_noise)


def _stored_atoms(stored: Arrays, prior: Parametric) -> Atoms | None:
    if not stored:
        return None
    atoms, dimensions = Atoms(**stored), len(prior.parameters.names)
    if atoms.scores.shape != (len(atoms.offsets), dimensions):
        raise InputError(f"The saved posterior does not have this prior's {dimensions} parameters.")
    return atoms


def _empty_model(models: Models, task: Task) -> Tabular:
    allowed = task.space.with_end.allowed.copy()
    pairs, successors = np.divmod(models.cells, len(allowed))
    offsets = pairs.searchsorted(np.arange(allowed.size + 1))
    rows = SparseRows(offsets, successors.astype(np.uint32), np.zeros(len(pairs)))
    return Tabular(rows, np.zeros(allowed.shape), allowed)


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
        return _reweight(self.table, self.model.rows, pair, outcome, reward) or is_full

    def sample(self, rng: np.random.Generator) -> Tabular:
        load_atom(self.table, draw_atom(self.table, rng.random()), self.model)
        self.rewards.draw_means(self.counts.pairs, self.model, rng)
        return self.model


@kernel(vectorise=True)
def _reweight(table: AtomTable, rows: SparseRows, pair: int, outcome: int, reward: float) -> bool:
    """Return whether the atoms need renewing, as they do if none explains the step."""
    start, stop = rows.extent(pair)
    while start < stop and rows.successors[start] != outcome:
        start += 1
    if start == stop:
        return True
    weights, chances = table.weights, table.probabilities[start]
    if table.noise != NO_NOISE:
        _weigh_reward(weights, table.means[pair], table.noise, reward)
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
    return squares * table.least_size > 1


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
def draw_atom(table: AtomTable, uniform: float) -> int:
    """Whole blocks are skipped by their sums, which is several times quicker than one by one."""
    weights, first = table.weights, 0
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
        atom = draw_atom(running.table, rng.random())
        running.rewards.draw_means(running.counts.pairs, running.model, rng)
        for axis in range(parameters.shape[1]):
            parameters[draw, axis] = running.parameters[atom, axis]
