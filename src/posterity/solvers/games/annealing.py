"""An equilibrium of a large general-sum game, by lowering the temperature without turning back.

The logit path turns wherever some state's equilibrium vanishes, and with hundreds of states the
turns nest until it is too long to follow. Here such a state moves to another equilibrium instead,
by Newton steps that are damped in proportion to the residuals: pseudo-transient continuation
(Kelley and Keyes 1998). States that still will not settle are solved as small games of their own.
Nothing ensures that this converges, so the caller must certify the result.
"""

import math
from typing import Any

import numpy as np
from scipy import sparse

from posterity._core.randomness import stream
from posterity.mdp.tabular import state_graph
from posterity.solvers.games.blocks import rough_step
from posterity.solvers.games.logit import LogitPath, Report
from posterity.solvers.games.logit_equations import (
    P_BY_Z,
    P,
    equations_of,
    first_point,
    guessed_point,
    is_settled,
    last_policy,
    linearise,
    normalise,
)

_TEMPERATURES = [*np.exp(-np.arange(0.5, 10.5, 0.5)).tolist(), 0.0]
_STEPS_AT_A_TEMPERATURE, _NEAR_ENOUGH = 8, 0.03  # the second is a residual, over the temperature
_ROUNDS, _STEPS_IN_A_ROUND = 200, 20  # at temperature 0
_FIRST_ROUNDS, _FAR, _MANY = 3, 0.01, 0.1  # the second is a residual, and the last a share
_OWN_DAMPING, _COMMON_DAMPING = 3.0, 10.0  # times a state's residual, and their root mean square
_LONGEST_MOVE = 0.5  # of a probability
_WILD_MOVE = 2.5  # after a longer one, the other states' moves are not to be trusted either
_MEMORY, _UNSETTLED = 0.8, 0.3  # of a state's residuals, and their share of the largest
_LARGEST_SUBGAME, _SUBGAME_PATHS = 12, 4


class Annealing:
    """For the same arguments as `LogitPath`."""

    def __init__(
        self, matrix: Any, payoffs: np.ndarray, discount: float, allowed: list[np.ndarray]
    ) -> None:
        self._matrix, self._allowed, self._rng = matrix, allowed, stream(0)
        self._rounds_done = 0
        self._equations = equations = equations_of(matrix, payoffs, discount, allowed)
        self._point = first_point(equations, np.ones(equations.allowed.shape))
        self._z = self._point[: equations.allowed.size].reshape(equations.allowed.shape)
        self._values = self._point[equations.allowed.size : -1].reshape(len(self._z), -1)

    def from_uniform(self, report: Report) -> np.ndarray:
        """The policy `[s, slot]` at which it stopped."""
        for done, temperature in enumerate(_TEMPERATURES):
            self._cool_to(temperature)
            for _ in range(_STEPS_AT_A_TEMPERATURE):
                if linearise(self._equations, self._point) <= _NEAR_ENOUGH * temperature:
                    break
                self._step()
            report(done / len(_TEMPERATURES) / 2)
        return self.go_on(report, is_patient=False)

    def from_guess(
        self, policy: np.ndarray, values: np.ndarray, report: Report, rounds: int | None = None
    ) -> np.ndarray:
        """The same, from a policy and its values `[k, s]`."""
        self._point[:] = guessed_point(policy, values, 0.0)
        normalise(self._equations, self._point)
        linearise(self._equations, self._point)
        jacobian = self._equations.jacobian
        advantages = jacobian.entries[: jacobian.own, jacobian.offsets[1:] - 1].T
        self._z[policy == 0] = np.minimum(advantages, 0)[policy == 0]
        return self.go_on(report, rounds, is_patient=False)

    def go_on(self, report: Report, rounds: int | None = None, *, is_patient: bool) -> np.ndarray:
        """At temperature 0. Unless it is patient, it stops while many states are far from rest."""
        for done in range(self._rounds_done, rounds or _ROUNDS):
            self._rounds_done += 1
            lately = np.zeros(len(self._z))
            for _ in range(_STEPS_IN_A_ROUND):
                error = linearise(self._equations, self._point)
                if is_settled(self._equations, self._point, error):
                    return last_policy(self._equations)
                lately = _MEMORY * lately + (errors := self._step())
            if error > 1e-9:
                self._solve_subgames(lately)
            report(1 - 5 / (10 + done))
            if not is_patient and done >= _FIRST_ROUNDS and np.mean(errors > _FAR) > _MANY:
                break
        normalise(self._equations, self._point)
        return last_policy(self._equations)

    def _cool_to(self, temperature: float) -> None:
        """Likely actions keep their probabilities, and the others their shortfalls."""
        normalise(self._equations, self._point)
        z, probabilities, before = self._z, self._equations.parts[P], math.exp(-self._point[-1])
        cooled = probabilities + (z - probabilities) * temperature / before
        z[:] = np.where(probabilities > before, cooled, z)
        self._point[-1] = -math.log(temperature) if temperature else math.inf
        normalise(self._equations, self._point)

    def _step(self) -> np.ndarray:
        """From the equations as they were last linearised. Return each state's largest residual."""
        z, jacobian, temperature = self._z, self._equations.jacobian, math.exp(-self._point[-1])
        slots, slopes = np.arange(jacobian.own), self._equations.parts[P_BY_Z]
        errors = np.abs(jacobian.entries[:-1, jacobian.offsets[1:] - 1]).max(axis=0)
        damping = _OWN_DAMPING * errors + _COMMON_DAMPING * math.sqrt(np.mean(errors**2))
        jacobian.entries[slots, jacobian.offsets[:-1, None] + slots] -= damping[:, None] * slopes
        if (step := rough_step(jacobian)) is None:
            return errors
        falls = step[: z.size].reshape(z.shape)
        moves = np.abs(falls * slopes).max(axis=1, keepdims=True)
        if moves.max() > _WILD_MOVE:
            step *= _LONGEST_MOVE / moves.max()
        else:
            falls *= _LONGEST_MOVE / np.maximum(moves, _LONGEST_MOVE)

        # z changes its meaning near 0, so an action that enters or leaves goes only a little past.
        was_played, margin = z > temperature, 3 * temperature
        self._point[:-1] -= step
        lowest, highest = -margin - 1e-3 * errors, np.maximum(margin, np.minimum(errors, 1))
        z[:] = np.where(was_played, np.maximum(z, lowest[:, None]), np.minimum(z, highest[:, None]))
        normalise(self._equations, self._point)
        return errors

    def _solve_subgames(self, errors: np.ndarray) -> None:
        """One for each group of unsettled states that lead to one another."""
        from scipy.sparse import csgraph

        states = np.flatnonzero(errors > _UNSETTLED * errors.max())
        states = states[np.argsort(-errors[states], kind="stable")]
        every_pair = np.ones((len(states), self._equations.payoffs.shape[2]), bool)
        graph = state_graph(self._rows(states)[:, states], every_pair)
        count, groups = csgraph.connected_components(graph, connection="strong")
        for group in range(count):
            self._solve_subgame(states[groups == group][:_LARGEST_SUBGAME])

    def _solve_subgame(self, states: np.ndarray) -> None:
        """The other states' values are held. Take the equilibrium that disturbs them least."""
        equations, rows, outside = self._equations, self._rows(states), self._values.copy()
        outside[states] = 0
        payoffs = equations.payoffs[:, states]
        payoffs = payoffs + equations.discount * (rows @ outside).T.reshape(payoffs.shape)
        within = rows[:, states].toarray() if sparse.issparse(rows) else rows[:, states]
        allowed = [own[states] for own in self._allowed]
        path = LogitPath(within, payoffs, equations.discount, allowed)
        z, values = self._z[states], self._values[states]
        found = [
            path.point.copy()
            for weights in self._rng.uniform(0.1, 1, (_SUBGAME_PATHS, *z.shape))
            if path.follow(weights, 1, lambda _: None) is not None
        ]
        if found:
            best = min(found, key=lambda point: np.abs(point[z.size : -1] - values.ravel()).sum())
            self._z[states] = best[: z.size].reshape(z.shape)

    def _rows(self, states: np.ndarray) -> Any:
        joint_actions = self._equations.payoffs.shape[2]
        return self._matrix[(states[:, None] * joint_actions + np.arange(joint_actions)).ravel()]
