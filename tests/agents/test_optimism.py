"""UCRL2's plans, against linear programs."""

import numpy as np
import pytest
from scipy import optimize, sparse

import posterity as po
from posterity.mdp.tabular import rows_of
from posterity.solvers.optimistic import OptimisticRows


def best_expectation(estimate, radius, values):
    """Maximise p·values over distributions with |p − estimate| ≤ d and Σd ≤ radius."""
    one, eye = np.ones(len(values)), np.eye(len(values))
    program = optimize.linprog(
        np.r_[-values, 0 * one],
        A_ub=np.block([[eye, -eye], [-eye, -eye], [0 * one, one]]),
        b_ub=np.r_[estimate, -estimate, radius],
        A_eq=[np.r_[one, 0 * one]],
        b_eq=[1],
    )
    return -program.fun


@pytest.mark.parametrize("radius", [0, 0.05, 0.7, 1.9, 2, 5])
def test_the_inner_maximisation(radius):
    rng = np.random.default_rng(0)
    estimates = rng.multinomial(5, np.full(6, 1 / 6), 8) / 5
    listed = rows_of(sparse.csr_array(estimates))
    rows = OptimisticRows(listed, np.full(8, float(radius)), np.array([6]), np.zeros(1))
    for values in (rng.normal(size=6), rng.integers(3, size=6) - 5.0):
        rows.prepare(values)
        for row, estimate in enumerate(estimates):
            expected = best_expectation(estimate, radius, values)
            assert rows.expect(row, values) == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize(("radius", "scale", "count"), [("jaksch", 42, 4), ("osband", 14, 12)])
@pytest.mark.parametrize("objective", [po.Horizon(4), po.Discounted(0.5)], ids=str)
def test_a_plan_is_best_within_the_published_bounds(radius, scale, count, objective):
    mdp, rng = po.random_mdp(3, 2, concentration=1, seed=4), np.random.default_rng(0)
    agent = po.agent(
        "ucrl2", radius=radius, states=3, actions=2, objective=objective, reward_range=(0, 1)
    )
    visits = 400 * np.array([[1, 9], [6, 2], [4, 5]])
    counts = rng.multinomial(visits, mdp.transitions)
    for (state, action, after), times in np.ndenumerate(counts):
        for _ in range(times):
            agent.observe(state, action, mdp.rewards[state, action], after)
    agent.act(0)

    t = visits.sum() + 1
    radii = np.sqrt(scale * np.log(count * t / 0.05) / visits)
    rewards = mdp.rewards + np.sqrt(3.5 * np.log(12 * t / 0.05) / visits)
    staged, values, policies = isinstance(objective, po.Horizon), np.zeros(3), []
    for _ in range(4 if staged else 12):
        later = [
            best_expectation(counts[at] / visits[at], radii[at], values) for at in np.ndindex(3, 2)
        ]
        q = rewards + (1 if staged else 0.5) * np.reshape(later, (3, 2))
        values, policies = q.max(axis=1), [q.argmax(axis=1).tolist(), *policies]
    rule = agent.learner.rule
    assert rule.policy[:, :3].tolist() == policies[: len(rule.policy)]
    if staged:
        assert rule.planner.values[0, :3] == pytest.approx(values)
