"""A prior on the dynamics through a user's own parameters.

The posterior is held on weighted atoms, each a θ. A step reweights them, and a draw picks one.
When too few carry the weight, Python renews them.
"""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from posterity._core.errors import InputError, one_of, positive_number
from posterity._core.randomness import stream
from posterity._core.types import Label, LabelSet, Matrix, Start
from posterity.mdp.finite import MDP
from posterity.mdp.objectives import Objective
from posterity.mdp.task import Task
from posterity.posteriors.counts import Arrays, Counts
from posterity.posteriors.parametric.atoms import (
    COARSE,
    DENSE,
    MAX_GRID_DIMENSIONS,
    Atoms,
    GridTooLargeError,
    LogLikelihood,
    Resolution,
    follow,
    prior_grid,
    prior_particles,
    renew_grid,
    renew_particles,
    weights_of,
)
from posterity.posteriors.parametric.family import BERNOULLI, NO_NOISE, Data, Family, SmallFamily
from posterity.posteriors.parametric.large import LargeFamily
from posterity.posteriors.parametric.likelihood import Likelihood
from posterity.posteriors.parametric.parameters import Distribution, Parameters
from posterity.posteriors.parametric.returned import as_arrays
from posterity.posteriors.parametric.running import (
    AtomPosterior,
    AtomTable,
    LargeAtomPosterior,
    empty_model,
)
from posterity.posteriors.rewards import RewardPosterior, Unchanged
from posterity.posteriors.tabular import ACTING_TOLERANCE, TabularPrior

Running = AtomPosterior | LargeAtomPosterior

SMALL_CELLS, SMALL_ENTRIES = 250_000, 10_000  # states² × actions, and possible transitions
_METHODS = {"auto": MAX_GRID_DIMENSIONS, "particles": 0}  # the most parameters for a grid


@dataclass(frozen=True, eq=False)
class Parametric(TabularPrior[Running]):
    """Dynamics, and perhaps rewards, that are a function of a few unknown parameters.

    Args:
        function: returns transitions, the pair (transitions, rewards), or an MDP. Transitions are
            `[s, a, s']` or sparse, as for `MDP`.
        prior: independent SciPy distributions. For a dict, the function takes its parameters by
            name; for a list, one vector; for a single distribution, one number.
        reward_noise: needed only if the rewards depend on the parameters: "bernoulli", a Gaussian's
            standard deviation, or "ignore" to learn from transitions alone.
        method: "auto" takes a grid for up to 3 continuous parameters, and otherwise "particles".
        likelihood: the probability of one transition, from the labels `state, action, next_state`
            and then the parameters as `function` takes them. With it, `function` is called only
            for the θ that are drawn, and nothing about θ is learned from rewards.
        vectorised: whether `likelihood` takes arrays of equal length for all its arguments.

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
    likelihood: Callable[..., Any] | None = None
    vectorised: bool = False

    def __post_init__(self) -> None:
        self.parameters.check_function(self.function)
        one_of("method", self.method, _METHODS)
        noise = _noise(self.reward_noise)
        if self.likelihood is not None:
            steps = "state", "action", "next_state"
            self.parameters.check_function(self.likelihood, "likelihood", *steps)
            if noise != NO_NOISE:
                raise InputError(
                    "With likelihood=, θ is learned from transitions alone, so reward_noise= has "
                    "no effect. Leave it out. To learn from rewards too, leave out likelihood= "
                    "instead."
                )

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
        if isinstance(returned, MDP) and (returned.is_sparse or returned.costs):
            own = {name: getattr(returned, name) for name in ("start", "costs", "components")}
            options = returned.space.arguments() | own | options
            own_rewards = returned.sign * own_rewards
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

    def start(self, task: Task) -> np.ndarray | None:
        """That of the function's model, if it returns an MDP."""
        return self.family(task).start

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
    ) -> Running:
        family, fine = self.family(task), tolerance < ACTING_TOLERANCE
        noise = self._reward_noise(task) if isinstance(rewards, Unchanged) else NO_NOISE
        data = Data.of(counts, noise)
        log_likelihood = family.log_likelihood(data)
        atoms = self._follow(task, log_likelihood, data, _stored_atoms(stored, self), fine)
        counts = counts.with_room()
        if isinstance(family, LargeFamily):
            thetas = self.parameters.values(atoms.scores)
            held = [] if fine else family.held_models(thetas)
            weights = weights_of(atoms.offsets + log_likelihood(atoms.scores))
            return LargeAtomPosterior(counts, rewards, family, noise, atoms, thetas, weights, held)
        models = family.models(atoms.scores)
        weights = weights_of(atoms.offsets + models.log_likelihood(data))
        by_atom = models.probabilities.T.copy(), models.means.T.copy()
        table = AtomTable(*by_atom, noise, weights, float(atoms.least_size))
        model = empty_model(models, task)
        return AtomPosterior(counts, table, rewards, model, atoms, models.parameters.copy())

    def service(self, running: Running, task: Task) -> Running:
        """Renew the atoms if they have become too few."""
        stored = self.stored(running)
        return self.running(task, running.rewards, running.counts, ACTING_TOLERANCE, stored)

    def stored(self, running: Running) -> Arrays:
        return running.atoms._asdict()

    def support(self, task: Task) -> Any:
        return self.family(task).support(self.first_atoms(task).scores)

    def mean_model(self, running: Running, task: Task) -> tuple[Any, np.ndarray]:
        matrix, means = running.mean()
        return matrix, means.reshape(task.space.shape)

    def family(self, task: Task) -> SmallFamily | LargeFamily:
        """The function's models on the task's states, which all runs share."""
        space = task.space
        labels = space.states.names, space.actions.names
        key = *labels, space.terminal.tobytes(), space.allowed.tobytes()
        if key not in self._families:
            self._families.setdefault(key, self._new_family(task))
        return self._families[key]

    def first_atoms(self, task: Task) -> Atoms:
        """Those that stand for the prior."""
        return self._first_atoms(_resolution(self.family(task)))

    def __getstate__(self) -> dict[str, Any]:
        """For copies, and for other processes: the specification, without what was worked out."""
        unused = ("likelihood", "vectorised") if self.likelihood is None else ()
        names = (name for name in self.__dataclass_fields__ if name not in unused)
        return {name: getattr(self, name) for name in names}

    @cached_property
    def _families(self) -> dict[Any, SmallFamily | LargeFamily]:
        return {}

    @cached_property
    def _reward_ranges(self) -> dict[Family, tuple[float, float]]:
        return {}

    def _new_family(self, task: Task) -> SmallFamily | LargeFamily:
        space, transitions = task.space, as_arrays(self.at_median)[0]
        parts = self.function, self.parameters, space, self.at_median
        if self.likelihood is not None:
            likelihood = Likelihood(self.likelihood, self.vectorised, self.parameters, space)
            return LargeFamily(*parts, likelihood)
        entries = transitions.nnz if sparse.issparse(transitions) else np.count_nonzero(transitions)
        if space.allowed.size * len(space.states) <= SMALL_CELLS and entries <= SMALL_ENTRIES:
            return SmallFamily(*parts)
        family = LargeFamily(*parts, None)
        thetas = np.unique(self.parameters.values(self._first_atoms(COARSE).scores), axis=0)
        family.check_size(len(thetas), len(family.median.codes), "possible transitions")
        return family

    def _first_atoms(self, resolution: Resolution) -> Atoms:
        dimensions = len(self.parameters.names)
        uses_grid = dimensions <= one_of("method", self.method, _METHODS)
        # A discrete parameter makes steps in the posterior, which no spacing would resolve.
        if uses_grid and not any(self.parameters.discrete):
            return prior_grid(dimensions, resolution)
        return self._first_particles

    @cached_property
    def _first_particles(self) -> Atoms:
        return prior_particles(len(self.parameters.names), stream(0))

    def _follow(
        self, task: Task, log_likelihood: LogLikelihood, data: Data, atoms: Atoms | None, fine: bool
    ) -> Atoms:
        resolution = _resolution(self.family(task))
        first = self._first_atoms(resolution)
        if len((atoms or first).levels):
            try:
                refine = partial(renew_grid, resolution=resolution)
                return follow(atoms, first, refine, log_likelihood, fine)
            except GridTooLargeError:
                atoms = None
        # Seeded by the data, so that a posterior is the same wherever it is worked out.
        rng = stream(zlib.crc32(data.cells.tobytes() + data.counts.tobytes()))
        renew = partial(renew_particles, rng=rng)
        return follow(atoms, self._first_particles, renew, log_likelihood, fine)

    def _reward_noise(self, task: Task) -> float:
        """What the rewards say about θ, given that the function supplies them."""
        if self.likelihood is not None:
            return NO_NOISE
        family, noise = self.family(task), _noise(self.reward_noise)
        if family not in self._reward_ranges:  # which also shows the family whether they vary
            self._reward_ranges[family] = family.reward_range(self.first_atoms(task).scores)
        if not family.rewards_vary:
            return NO_NOISE
        if self.reward_noise is None:
            raise InputError(
                "The rewards depend on the parameters, so their noise must be stated. Set "
                'reward_noise to "bernoulli" or to a standard deviation. To learn from '
                'transitions alone, set it to "ignore".'
            )
        if noise != NO_NOISE and family.rewards_by_outcome:
            raise InputError("To learn from rewards, return them by state and action alone.")
        lowest, highest = self._reward_ranges[family]
        if noise == BERNOULLI and not 0 <= lowest <= highest <= 1:
            raise InputError("Bernoulli rewards need means from 0 to 1, for every θ.")
        return noise


def _resolution(family: Family) -> Resolution:
    return COARSE if isinstance(family, LargeFamily) else DENSE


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
