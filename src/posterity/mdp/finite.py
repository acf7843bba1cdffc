"""A finite Markov decision process, or a batch of them."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from posterity._core.arrays import frozen, numeric, thawed
from posterity._core.errors import InputError, whole_number
from posterity._core.types import Label, LabelSet, Matrix, Range, Start
from posterity.mdp import validation
from posterity.mdp.labels import Labels, as_list
from posterity.mdp.objectives import Objective, checked_objective
from posterity.mdp.spaces import FiniteSpace
from posterity.mdp.tabular import Tabular, as_rows
from posterity.mdp.task import Task, checked_range
from posterity.mdp.trajectories import MAX_REWARD


class MDP:
    """A finite Markov decision process. Its arrays are checked, copied and read-only.

    Args:
        transitions: probabilities `[s, a, s']`, with a leading axis for a batch of models; a SciPy
            sparse matrix whose row `s * A + a` is that of state s and action a; or a list of
            sparse matrices `[s, s']`, one for each action.
        rewards: mean rewards `[s, a]`, or by outcome and laid out like the transitions. A reward
            of −∞ marks an action as not allowed.
        start: a state, or a distribution as a vector or a dict. By default, the first state that
            is not terminal.
        terminal: the states in which an episode ends. They are worth 0, and their rows are ignored.
        allowed: a mask `[s, a]`. The rows of other actions are ignored.
        states, actions: labels. By default, 0, 1, 2, …
        reward_noise: None for constant rewards, "bernoulli", or the standard deviation of Gaussian
            noise, as a number or shaped like the mean rewards.
        reward_range: bounds on a mean reward, which agents are told. By default, the model's own
            lowest and highest. Bernoulli rewards fall at its two ends, by default 0 and 1.
        objective: the objective to use where none is given.
        time_limit: the step at which a simulated episode is cut short. A model is never
            simulated under a longer horizon.
        costs: whether `rewards` are costs, to be minimised. Values, tables and plots then speak of
            costs, a `reward_range` given here or to `compare` bounds the costs, and +∞ marks an
            action as not allowed. The model's own `rewards`, and what an agent observes, are minus
            the costs.
        components: names for the parts of states that are tuples, for tables and plots.
        layout: "action-first" for transitions `[a, s, s']`, as MDPtoolbox has them. Rewards are
            then `[s]`, `[s, a]` or `[a, s, s']`. The default is "state-first", except for a list
            of sparse matrices. The model's own arrays are always state-first.

    Example:
        >>> import posterity as po
        >>> wait = [[0.1, 0.9, 0], [0.1, 0, 0.9], [0.1, 0, 0.9]]
        >>> cut = [[1, 0, 0]] * 3
        >>> forest = po.MDP([wait, cut], [[0, 0], [0, 1], [4, 2]], layout="action-first")
        >>> po.solve(forest, po.Discounted(0.9)).values.round(3).tolist()
        [26.244, 29.484, 33.484]

    References:
        Puterman (1994), Markov Decision Processes, chapter 2.
    """

    def __init__(
        self,
        transitions: Matrix | Sequence[Matrix],
        rewards: Matrix | Sequence[Matrix],
        start: Start | None = None,
        *,
        terminal: Label | Iterable[Label] = (),
        allowed: ArrayLike | None = None,
        states: LabelSet | None = None,
        actions: LabelSet | None = None,
        reward_noise: Literal["bernoulli"] | ArrayLike | None = None,
        reward_range: Range | None = None,
        objective: Objective | None = None,
        time_limit: int | None = None,
        costs: bool = False,
        components: Sequence[str] | None = None,
        layout: Literal["state-first", "action-first"] | None = None,
    ) -> None:
        transitions, rewards = validation.state_first(transitions, rewards, layout)
        self.transitions = validation.transition_array(transitions)
        size = self.transitions.shape[-1]
        choices = self.transitions.shape[-2] // (size if self.is_sparse else 1)
        self.space = FiniteSpace.of(
            _labels("state", states, size), _labels("action", actions, choices), terminal, allowed
        )
        rewards = validation.reward_array(rewards, self.transitions, self.space)
        self.costs, self.components = bool(costs), _checked_components(components, self.states)
        rewards = -rewards if costs else rewards
        self.space = validation.without_forbidden(self.space, rewards, self.transitions)
        self.transitions = validation.normalised(self.transitions, self.space)
        self.rewards = validation.possible_rewards(rewards, self.transitions, self.space)
        self.mean_rewards = frozen(self._mean_rewards())
        subject = "The cost of {}" if costs else "The reward of {}"
        finite = f"{subject} must be a finite number, within ±{MAX_REWARD:g}."
        self._check_rewards(-MAX_REWARD, MAX_REWARD, finite)
        bounds = (0, 1) if costs and isinstance(reward_noise, str) else None
        self.stated_range = self._range_in_rewards(bounds if reward_range is None else reward_range)
        if self.stated_range:
            self._check_rewards(*self.stated_range, f"{subject} is outside reward_range.")
        self.reward_noise = self._checked_noise(reward_noise)
        self.start = validation.start_distribution(start, self.space)
        self.objective = None if objective is None else checked_objective(objective)
        self.time_limit = None if time_limit is None else whole_number("time_limit", time_limit)
        self.unmerged: np.ndarray | None = None  # see `keep_unmerged`

    @staticmethod
    def from_function(
        start: Label | Mapping[Any, float],
        actions: Iterable[Label] | Callable[[Any], Iterable[Label]],
        outcomes: Callable[[Any, Any], Iterable[Sequence[Any]]],
        *,
        costs: bool = False,
        objective: Objective | None = None,
        components: Sequence[str] | None = None,
        max_states: int = 2_000_000,
    ) -> "MDP":
        """Build a sparse model of all the states that can be reached from the start.

        Args:
            start: a state, or a dict of states and their probabilities. A state is anything that
                can be a key of a dict, such as a tuple of numbers.
            actions: a list, or a function from a state to the actions that it allows. A state with
                none is terminal.
            outcomes: a function of a state and an action that gives tuples `(probability, next
                state, reward)`. A fourth entry, if true, ends the episode. Repeated next states add
                up. An action with no outcomes is not allowed.
            costs: whether the third entries are costs, to be minimised.
            objective: the objective to use where none is given.
            components: names for the parts of a state. A named tuple brings its own.
            max_states: the number of states at which a model without end is refused.

        Returns:
            A model whose states are listed in the order in which they were first reached.

        Example:
            >>> import posterity as po
            >>> def outcomes(stock, order):
            ...     for demand in (0, 1):
            ...         left = max(stock + order - demand, 0)
            ...         yield 0.5, left, left + 4 * (demand > stock + order)
            >>> shop = po.MDP.from_function(0, lambda stock: range(3 - stock), outcomes, costs=True)
            >>> solution = po.solve(shop, po.AverageReward())
            >>> solution.action(0), round(float(solution.gain), 3)
            (1, 0.5)
        """
        from posterity.mdp.reachable import reachable_model

        options: dict[str, Any] = {"costs": costs, "objective": objective, "components": components}
        return reachable_model(start, actions, outcomes, max_states, **options)

    @property
    def sign(self) -> int:
        """What turns rewards into the model's own terms: −1 if it has costs, and otherwise 1."""
        return -1 if self.costs else 1

    def in_rewards(self) -> "MDP":
        """The same model, with results that speak of rewards even if it was given costs."""
        if not self.costs:
            return self
        model = copy.copy(self)
        model.costs = False
        return model

    @property
    def states(self) -> Labels:
        """The labels of the states."""
        return self.space.states

    @property
    def actions(self) -> Labels:
        """The labels of the actions."""
        return self.space.actions

    @property
    def terminal(self) -> np.ndarray:
        """A mask `[s]` of the states in which an episode ends."""
        return self.space.terminal

    @property
    def allowed(self) -> np.ndarray:
        """A mask `[s, a]`, False throughout a terminal state."""
        return self.space.allowed

    @property
    def is_sparse(self) -> bool:
        """Whether the transitions are a SciPy sparse matrix."""
        return sparse.issparse(self.transitions)

    @property
    def is_bernoulli(self) -> bool:
        """Whether each reward is drawn as one end of `reward_range`."""
        return isinstance(self.reward_noise, str)

    @property
    def batch_size(self) -> int | None:
        """The number of models, or None for a single one."""
        return len(self.transitions) if self.transitions.ndim == 4 else None

    @property
    def matrix(self) -> Any:
        """The transitions with a row for each pair: (S·A, S), after any batch axis."""
        if self.is_sparse:
            return self.transitions
        return self.transitions.reshape(*self.transitions.shape[:-3], -1, len(self.states))

    @cached_property
    def reward_range(self) -> tuple[float, float]:
        """Bounds on a step's mean reward, never of zero width."""
        if self.stated_range or self.is_bernoulli:
            return self.stated_range or (0.0, 1.0)
        if self.unmerged is not None:
            possible = self.unmerged[:, -1]
        elif self._rewards_by_outcome:
            possible = self.rewards.data if self.is_sparse else self.rewards[self.transitions > 0]
        else:
            possible = self.rewards[..., self.allowed]
        low, high = float(possible.min()), float(possible.max())
        if low == high:
            return (min(low, 0.0), max(high, 0.0)) if low else (0.0, 1.0)
        return low, high

    def objective_or_own(self, objective: Objective | None) -> Objective:
        """`objective` or, if that is None, the model's own."""
        return checked_objective(self.objective if objective is None else objective)

    def task(self, objective: Objective, reward_range: Range | None = None) -> Task:
        """What an agent is told. It reads the rewards only if it is said to know them."""
        bounds = self._range_in_rewards(reward_range) or self.reward_range
        return Task(self.space, objective, bounds, self.mean_rewards)

    def tabular(self) -> Tabular:
        """A single model, for kernels."""
        return Tabular(as_rows(self.matrix), thawed(self.mean_rewards), self.allowed)

    def outcomes(self) -> tuple[Any, np.ndarray]:
        """A single model's transitions as a CSR matrix, and the mean reward of each entry.

        A next state has several entries in a row if it can be reached with different rewards.
        """
        if self.unmerged is not None:
            pairs, successors, probabilities, rewards = self.unmerged.T
            offsets = pairs.searchsorted(np.arange(self.allowed.size + 1))
            entries = probabilities.copy(), successors.astype(np.int64), offsets
            return sparse.csr_array(entries, self.matrix.shape), rewards.copy()
        matrix = sparse.csr_array(self.matrix)
        if self.is_sparse and self._rewards_by_outcome:
            return matrix, self.rewards.data
        rows = validation.entry_rows(matrix)
        if self._rewards_by_outcome:
            return matrix, self.rewards.reshape(matrix.shape)[rows, matrix.indices]
        return matrix, self.rewards.ravel()[rows]

    def keep_unmerged(self, outcomes: np.ndarray) -> None:
        """Simulate these outcomes, where one next state can be reached with different rewards.

        Solvers need only the mean of those rewards, but an agent must see the ones that occur.

        Args:
            outcomes: rows of (s·A + a, next state, probability, reward), which add up to the model.
        """
        outcomes = outcomes[outcomes[:, 0].argsort(kind="stable")]
        (pairs, successors), probabilities = outcomes[:, :2].T.astype(np.int64), outcomes[:, 2]
        merged = sparse.csr_array((probabilities, (pairs, successors)), self.matrix.shape)
        if not (np.isfinite(outcomes).all() and abs(merged - self.matrix).max() < 1e-9):
            raise InputError("The listed outcomes do not add up to the model's transitions.")
        self.unmerged = frozen(outcomes)

    def __getitem__(self, index: int) -> "MDP":
        """One model of a batch."""
        if self.batch_size is None:
            raise TypeError("This MDP is a single model, not a batch.")
        model = copy.copy(self)
        model.reward_range = self.reward_range
        for name in ("transitions", "rewards", "mean_rewards"):
            setattr(model, name, getattr(self, name)[int(index)])
        if np.ndim(self.reward_noise) == 3:
            model.reward_noise = self.reward_noise[int(index)]
        return model

    def __repr__(self) -> str:
        batch = "" if self.batch_size is None else f"{self.batch_size} models, "
        return f"MDP({batch}{len(self.states)} states, {len(self.actions)} actions)"

    @property
    def _rewards_by_outcome(self) -> bool:
        if self.is_sparse:
            return sparse.issparse(self.rewards)
        return self.rewards.ndim == self.transitions.ndim

    def _mean_rewards(self) -> np.ndarray:
        if not self._rewards_by_outcome:
            return self.rewards
        with np.errstate(invalid="ignore", over="ignore"):
            means = (self.transitions * self.rewards).sum(axis=-1)
        return means.reshape(*self.transitions.shape[:-3], *self.space.shape)

    def _range_in_rewards(self, given: Range | None) -> tuple[float, float] | None:
        """From a user's range, which is of costs if the model has them."""
        bounds = checked_range(given)
        return (-bounds[1], -bounds[0]) if bounds and self.costs else bounds

    def _check_rewards(self, low: float, high: float, message: str) -> None:
        values = self.rewards.data if sparse.issparse(self.rewards) else self.rewards
        fine = (values >= low) & (values <= high)
        if sparse.issparse(self.rewards):
            faulty = validation.entry_rows(self.rewards)[~fine]
            fine = np.bincount(faulty, minlength=self.allowed.size) == 0
        elif self._rewards_by_outcome:
            fine = fine.all(axis=-1)
        validation.check_pairs(fine, self.space, message)

    def _checked_noise(self, noise: Any) -> Any:
        if noise is None:
            return None
        if isinstance(noise, str) and noise.lower() == "bernoulli":
            if not self.stated_range:
                self._check_rewards(0, 1, "The Bernoulli reward of {} must be from 0 to 1.")
            return "bernoulli"
        shapes = (), self.space.shape, self.mean_rewards.shape
        if isinstance(noise, str) or np.shape(noise) not in shapes:
            raise InputError(
                'reward_noise must be None, "bernoulli", or the standard deviation of Gaussian '
                f"noise: a number or an array of shape {self.space.shape}."
            )
        spread = np.where(self.allowed, numeric("reward_noise", noise), 0.0)
        validation.check_pairs(
            (spread >= 0) & (spread <= MAX_REWARD),
            self.space,
            "The reward noise of {} must be a finite standard deviation of at least 0.",
        )
        return frozen(spread)


def checked_model(mdp: Any) -> MDP:
    if hasattr(mdp, "first_states"):
        raise InputError(
            "This needs a table of transitions, and a model with continuous states has none. "
            "Use po.plan to find a policy, po.simulate_log to simulate one, or po.compare to run "
            "agents."
        )
    if not isinstance(mdp, MDP):
        raise InputError(
            f"Expected an MDP, not a {type(mdp).__name__}. Make one with MDP, read_model, "
            "from_gymnasium or environment."
        )
    return mdp


def model_over(space: FiniteSpace, transitions: Any, rewards: Any, **options: Any) -> MDP:
    """A model with the labels, terminal states and allowed actions of `space`."""
    known: dict[str, Any] = {"terminal": space.terminal, "allowed": space.allowed}
    return MDP(transitions, rewards, states=space.states, actions=space.actions, **known, **options)


def _checked_components(names: Any, states: Labels) -> tuple[str, ...] | None:
    if names is None:
        return None
    names = tuple(map(str, Labels("component", as_list(names))))
    if len(names) != (len(states[0]) if isinstance(states[0], tuple) else 1):
        raise InputError(f"components must name each part of a state such as {states[0]!r}.")
    return names


def _labels(kind: str, given: Any, count: int) -> Labels:
    labels = Labels(kind, count if given is None else given)
    if len(labels) != count:
        raise InputError(f"The transitions have {count} {kind}s, but {len(labels)} are labelled.")
    return labels


class Outcomes(NamedTuple):
    """Columns of equal length. States and actions are indices."""

    state: np.ndarray
    action: np.ndarray
    next_state: np.ndarray
    probability: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray


def mdp_from_outcomes(
    outcomes: Outcomes, states: Any, actions: Any, start: Any = None, **options: Any
) -> MDP:
    """Build a sparse model. An action is allowed where it has outcomes; repeated ones add up.

    A state is terminal if every way into it terminates and nothing can be earned from it. Any
    other outcome that terminates goes to one added state, since its next state keeps a value.
    """
    space = FiniteSpace.of(states, actions)
    size, choices = space.shape
    pairs = outcomes.state * choices + outcomes.action
    if (negative := outcomes.probability < 0).any():
        raise InputError(f"A probability of {space.name_pair(pairs[negative][0])} is negative.")
    allowed = np.bincount(pairs, minlength=size * choices).reshape(size, choices) > 0

    possible = slice(None) if outcomes.probability.all() else outcomes.probability != 0
    pairs = pairs[possible]
    origins, _, successors, probabilities, rewards, ends = (part[possible] for part in outcomes)
    if start is None:
        start = np.arange(size) == allowed.any(axis=1).argmax()
    start = validation.start_distribution(start, space)
    terminal = np.bincount(outcomes.state, minlength=size) == 0
    terminal[successors[ends]] = True
    terminal[successors[~ends]] = terminal[origins[~ends | (rewards != 0)]] = False
    terminal[start > 0] = False
    if (dead_ends := ~terminal & ~allowed.any(axis=1)).any():
        raise InputError(
            f"State {space.states[dead_ends.argmax()]!r} is reached, but has no outcomes of its "
            "own. Check its spelling. Then list its outcomes, or mark every way into it as "
            "terminated."
        )
    space = FiniteSpace.of(space.states, space.actions, terminal, allowed)
    if (diverted := ends & ~terminal[successors]).any():
        space, start = space.with_end, np.append(start, 0.0)
        successors = np.where(diverted, size, successors)

    transitions, by_outcome, differs = _merged(space, pairs, successors, probabilities, rewards)
    mdp = model_over(space, transitions, by_outcome, start=start, **options)
    used = mdp.allowed.ravel()[pairs]
    if (differs & used).any():
        normalised = probabilities / np.bincount(pairs, probabilities)[pairs]
        listed = np.column_stack([pairs, successors, normalised, mdp.sign * rewards])
        mdp.keep_unmerged(listed[used])
    return mdp


def _merged(
    space: FiniteSpace,
    pairs: np.ndarray,
    successors: np.ndarray,
    probabilities: np.ndarray,
    rewards: np.ndarray,
) -> tuple[sparse.csr_array, sparse.csr_array, np.ndarray]:
    """Each transition's probability and mean reward, and the outcomes whose reward differs."""
    shape = rows, width = space.allowed.size, len(space.states)
    cells, first, cell = np.unique(
        pairs * width + successors, return_index=True, return_inverse=True
    )
    totals, means = np.bincount(cell, probabilities, len(cells)), rewards[first]
    with np.errstate(invalid="ignore"):  # MDP names the pair of a reward that is not finite
        # Averaged as departures from the first, so that a lone reward is kept to the last digit.
        departures = rewards - means[cell]
        means = means + np.bincount(cell, probabilities * departures, len(cells)) / totals
    offsets = np.searchsorted(cells, np.arange(rows + 1) * width)
    cells %= width
    transitions = sparse.csr_array((totals, cells, offsets), shape)
    return transitions, sparse.csr_array((means, cells, offsets), shape), departures != 0
