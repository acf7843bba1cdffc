"""The posterior of a finite MDP, from counts of what followed each state and action.

A `TabularPrior` turns counts into a *running* posterior: a NamedTuple of arrays that compiled code
can update and draw from without allocating. `dirichlet`, `increments` and `parametric` each have
one.
"""

from abc import abstractmethod
from functools import cached_property
from typing import Any, Generic, Protocol, Self

import numpy as np
from scipy import sparse
from typing_extensions import TypeVar

from posterity._core.errors import InputError, whole_number
from posterity._core.jit import compiled_protocol, is_compilable, kernel
from posterity.mdp.finite import MDP, model_over
from posterity.mdp.spaces import FiniteSpace
from posterity.mdp.tabular import DenseRows, Tabular
from posterity.mdp.task import Task
from posterity.mdp.trajectories import Trajectories, Transition
from posterity.mdp.validation import entry_rows, start_distribution
from posterity.posteriors.counts import (
    CAN_END,
    MEAN,
    Arrays,
    Counts,
    counts_from_arrays,
    counts_to_arrays,
    no_counts,
    outcome_of,
    stored_part,
)
from posterity.posteriors.posterior import Posterior, Prior
from posterity.posteriors.rewards import (
    ANY_REWARD,
    ArrivalRewards,
    Beta,
    ModelledRewards,
    NormalGamma,
    RewardPosterior,
    Rewards,
    reward_prior,
)

ACTING_TOLERANCE = 1e-6  # far below a row's posterior spread after any feasible run
MAX_DENSE_CELLS = 100_000_000
_MOST_DENSE_ALONE = 10_000_000  # cells, over which a single model is sparse
EXACT = 1e-16  # a tolerance that is lost in rounding


@compiled_protocol
class RunningPosterior(Protocol):
    @property
    def counts(self) -> Counts: ...

    @property
    def model(self) -> Tabular:
        """Where `sample` writes. It has S + 1 states, the last for unannounced endings."""

    @property
    def rewards(self) -> RewardPosterior: ...

    def update(self, transition: Transition) -> bool:
        """Learn, and return whether the prior's `service` must be called before going on."""

    def sample(self, rng: np.random.Generator) -> Tabular: ...


Running = TypeVar("Running", bound=RunningPosterior, default=Any)


class TabularPrior(Prior, Generic[Running]):
    """A prior on the transitions between finite states."""

    def posterior(self, task: Task, rewards: Rewards = None) -> "TabularPosterior":
        return TabularPosterior.of(task, self, rewards)

    @abstractmethod
    def running(
        self, task: Task, rewards: RewardPosterior, counts: Counts, tolerance: float, stored: Arrays
    ) -> Running:
        """The posterior after `counts`. A draw may misplace `tolerance` of each row."""

    @abstractmethod
    def mean_model(self, running: Running, task: Task) -> tuple[Any, np.ndarray | None]:
        """The posterior mean of the transitions, (S·A, S + 1), and of any rewards it supplies."""

    def service(self, running: Running, task: Task) -> Running:
        """Do in Python what compiled code cannot, such as growing an array."""
        return running._replace(counts=running.counts.with_room())  # type: ignore[attr-defined]

    def stored(self, running: Running) -> Arrays:
        """What a later call of `running` needs, beside the counts, to go on from this one."""
        return {}

    def support(self, task: Task) -> Any:
        """Indexed by `[pairs, outcomes]`, it is positive on the possible ones. None allows all."""
        return None

    @property
    def supplies_rewards(self) -> bool:
        """Whether its models come with their own rewards."""
        return False

    @property
    def supplied_noise(self) -> str | float | None:
        """The `reward_noise` of the rewards that it supplies, as `MDP` takes it."""
        return None

    @property
    def costs(self) -> bool:
        """Whether the rewards that it supplies stand for costs, which results should speak of."""
        return False

    def start(self, task: Task) -> np.ndarray | None:
        """The distribution of the first state, if its models have one."""
        return None


class TabularPosterior(Posterior):
    task: Task
    prior: TabularPrior

    def _begin(self, rewards: Any) -> None:
        self.rewards = reward_prior(rewards, self.prior)
        self.counts = no_counts(self.task)
        self._stored: Arrays = {}

    def _check_arguments(self, rewards: Any) -> None:
        if rewards is None and not self.prior.supplies_rewards:
            raise InputError("Give rewards: known means [state, action], Beta() or NormalGamma().")
        self.running(ACTING_TOLERANCE)

    @property
    def space(self) -> Any:
        """The task's, with an added terminal state if an episode can end without one."""
        given = self.task.space
        has_ended = self.counts.totals[CAN_END] and len(given.states) in self.counts.listed()[:, 1]
        return given.with_end if has_ended or self.task.ends_unannounced else given

    @property
    def visits(self) -> np.ndarray:
        return self.counts.visits()

    def add(self, steps: Trajectories) -> None:
        space, pairs = self.task.space, steps.pairs
        if (barred := ~space.allowed.ravel()[pairs]).any():
            raise InputError(f"Not allowed: {space.name_pair(pairs[barred][0])}.")
        self.check_outcomes(pairs, steps.outcomes)
        self.check_rewards(steps.rewards.min(initial=np.inf), steps.rewards.max(initial=-np.inf))
        self.counts = self.counts.with_steps(steps)

    def running(self, tolerance: float) -> RunningPosterior:
        """For kernels. A draw may misplace `tolerance` of a row. Updates change `counts` too."""
        rewards = self.rewards.running(self.task)
        running = self.prior.running(self.task, rewards, self.counts, tolerance, self._stored)
        self._stored = self.prior.stored(running)
        return running

    def caught_up(self, running: RunningPosterior) -> Self:
        """A copy that believes what `running` does now."""
        copied = self.copy()
        copied.counts, copied._stored = running.counts.copied(), self.prior.stored(running)
        return copied

    def _sample(self, count: int, rng: np.random.Generator, start: Any, alone: bool) -> Any:
        space, start = self.space, self.start_in_models(start)
        states, actions = space.shape
        if alone and states**2 * actions > _MOST_DENSE_ALONE:
            model = (running := self.running(EXACT)).sample(rng)
            matrix, rewards = (
                drawn_matrix(model)[: states * actions, :states],
                model.rewards[:states],
            )
            noise = self._noise(running, rewards, rng)
            return [self._model(matrix, rewards, start=start, **noise)]
        transitions, rewards = empty_draws(space, count)
        draw_models(running := self.running(0.0), rng, transitions, rewards)
        noise = self._noise(running, rewards, rng)
        return self._model(transitions, rewards, start=start, **noise)

    def _model(self, transitions: Any, rewards: np.ndarray, **options: Any) -> MDP:
        model = model_over(self.space, transitions, rewards, **options)
        model.costs = self.prior.costs  # only results change sign, since a model holds rewards
        return model

    def _noise(self, running: Any, means: np.ndarray, rng: np.random.Generator) -> dict[str, Any]:
        """Options of `MDP` that make drawn models' rewards as random as the prior says they are."""
        if isinstance(self.rewards, Beta):
            return {"reward_noise": "bernoulli", "reward_range": self.task.reward_range}
        if isinstance(self.rewards, ModelledRewards):
            return {"reward_noise": self.prior.supplied_noise}
        if not isinstance(self.rewards, NormalGamma):
            return {}
        pairs, noise = self.counts.pairs, np.zeros(means.shape)
        by_pair = (
            array.reshape(-1, self.space.allowed.size)[:, : len(pairs)] for array in (means, noise)
        )
        drawn, written = by_pair
        written[:] = running.rewards.draw_noise(pairs, drawn, rng)
        return {"reward_noise": noise}

    def mean(self, start: Any = None) -> MDP:
        space, running = self.space, self.running(EXACT)
        states, actions = space.shape
        matrix, modelled = self.prior.mean_model(running, self.task)
        is_large = sparse.issparse(matrix) and states**2 * actions > _MOST_DENSE_ALONE
        matrix = matrix.toarray() if sparse.issparse(matrix) and not is_large else matrix
        if isinstance(self.rewards, ArrivalRewards):
            modelled = matrix @ self.rewards.by_outcome
        learned = running.rewards.expected_means(self.counts.pairs)
        means: Any = modelled if learned is None else learned
        live, rewards = matrix.shape[0] // actions, np.zeros(space.shape)
        rewards[:live] = np.reshape(means, (live, actions))
        if is_large:
            transitions = sparse.csr_array(matrix[:, :states])
            transitions.resize((states * actions, states))
        else:
            transitions = empty_draws(space, 1)[0][0]
            transitions[:live] = matrix[:, :states].reshape(live, actions, states)
        return self._model(transitions, rewards, start=self.start_in_models(start))

    def start_in_models(self, start: Any) -> np.ndarray:
        """A user's `start`, or else the task's, with room for any added terminal state."""
        given = start_distribution(self.task.start if start is None else start, self.task.space)
        return np.pad(given, (0, len(self.space.states) - len(given)))

    def to_arrays(self) -> Arrays:
        return counts_to_arrays(self.counts, self._stored)

    def restore(self, arrays: Arrays) -> None:
        counts = counts_from_arrays(self.task, arrays)
        self.check_counts(counts)
        self.counts, self._stored = counts, stored_part(arrays)

    @cached_property
    def support(self) -> Any:
        return self.prior.support(self.task)

    @cached_property
    def reward_bounds(self) -> tuple[float, float]:
        return self.rewards.bounds(self.task)

    @property
    def explains_anything(self) -> bool:
        return self.support is None and self.reward_bounds == ANY_REWARD

    @cached_property
    def _explained(self) -> set[tuple[int, int]]:
        return set()

    def check_step(self, step: Transition) -> None:
        if self.support is not None:
            space = self.task.space
            pair = step.state * space.allowed.shape[1] + step.action
            outcome = outcome_of(space.terminal, step.next_state, step.terminated)
            if (pair, outcome) not in self._explained:  # a sparse look-up takes many steps' time
                self.check_outcomes(np.array([pair]), np.array([outcome]))
                self._explained.add((pair, outcome))
        low, high = self.reward_bounds
        if not low <= step.reward <= high:
            self.check_rewards(step.reward, step.reward)

    def check_outcomes(self, pairs: np.ndarray, outcomes: np.ndarray) -> None:
        """Refuse transitions that the prior rules out."""
        if self.support is None or not len(pairs):
            return
        ruled_out = self.support[pairs, outcomes] == 0
        if ruled_out.any():
            space, at = self.task.space, ruled_out.argmax()
            raise InputError(
                f"The prior rules out going from {space.name_pair(pairs[at])} to "
                f"{space.with_end.states[outcomes[at]]!r}, yet that happens. Widen the prior, or "
                "check the states and which of them are terminal."
            )

    def check_rewards(self, lowest: float, highest: float) -> None:
        low, high = self.reward_bounds
        if lowest < low or highest > high:
            raise InputError(
                f"Beta or Bernoulli rewards must be from {low:g} to {high:g}, but one can be "
                f"{lowest if lowest < low else highest:g}. Widen reward_range, or model the "
                "rewards as Gaussian."
            )

    def check_counts(self, counts: Counts) -> None:
        pairs, outcomes, _ = counts.listed().T
        self.check_outcomes(pairs, outcomes)
        means = counts.pairs[pairs, MEAN]
        self.check_rewards(means.min(initial=np.inf), means.max(initial=-np.inf))

    def check_model(self, mdp: MDP) -> None:
        """Refuse a model that could produce data which the prior cannot explain."""
        if self.explains_anything:
            return
        matrix, rewards = mdp.outcomes()
        self.check_outcomes(entry_rows(matrix), matrix.indices)
        if mdp.is_bernoulli:
            self.check_rewards(*mdp.reward_range)
        elif np.any(mdp.reward_noise):
            self.check_rewards(*ANY_REWARD)
        else:
            self.check_rewards(rewards.min(), rewards.max())


def drawn_matrix(model: Tabular) -> Any:
    """The transitions of a running posterior's draw, as a dense or a CSR matrix."""
    rows, pairs = model.rows, model.rewards.size
    if isinstance(rows, DenseRows):
        return rows.probabilities
    used = rows.offsets[pairs]
    entries = rows.probabilities[:used], rows.successors[:used], rows.offsets[: pairs + 1]
    return sparse.csr_array(entries, (pairs, len(model.rewards)))


def empty_draws(space: FiniteSpace, draws: int) -> tuple[np.ndarray, np.ndarray]:
    """Room for transitions and rewards."""
    states, actions = space.shape
    whole_number("draws × states² × actions", draws * states**2 * actions, most=MAX_DENSE_CELLS)
    return np.zeros((draws, states, actions, states)), np.zeros((draws, states, actions))


def draw_models(
    running: RunningPosterior,
    rng: np.random.Generator,
    transitions: np.ndarray,
    rewards: np.ndarray,
) -> None:
    draw = _compiled_draws if is_compilable(running) else _interpreted_draws
    draw(running, rng, transitions, rewards)


def _interpreted_draws(
    running: RunningPosterior,
    rng: np.random.Generator,
    transitions: np.ndarray,
    rewards: np.ndarray,
) -> None:
    for draw in range(len(rewards)):
        _write_dense(running.sample(rng), transitions[draw], rewards[draw])


_compiled_draws = kernel(open_to_users=True)(_interpreted_draws)


@kernel(inline=True)
def _write_dense(model: Tabular, transitions: np.ndarray, rewards: np.ndarray) -> None:
    states, actions = rewards.shape
    for state in range(states):
        for action in range(actions):
            rewards[state, action] = model.rewards[state, action]
            start, stop = model.rows.extent(state * actions + action)
            for position in range(start, stop):
                successor, probability = model.rows.entry(state * actions + action, position)
                if probability > 0:
                    transitions[state, action, successor] += probability
