import numpy as np
import pytest
from agents.test_saving import assert_resumes

import posterity as po

LARGE = {"states": 250, "actions": 4, "objective": po.Discounted(0.9), "reward_range": (0, 1)}


def steps_that_draw(agent, steps, episode=None):
    """Each step tries a new state, so that a draw is always due."""
    drew = []
    for step in range(steps):
        before = str(agent.rng.bit_generator.state)
        action = agent.act(step)
        if str(agent.rng.bit_generator.state) != before:
            drew.append(step)
        agent.observe(step, action, 0, step + 1, truncated=step + 1 == episode)
    return drew


def test_a_large_model_is_drawn_seldom_but_at_each_episode():
    assert steps_that_draw(po.agent("psrl", **LARGE, rng=0), 30, episode=13) == [0, 10, 13, 23]


@pytest.mark.parametrize(
    ("name", "changes"), [("psrl:exact=true", {}), ("psrl", {"states": 249}), ("tsde", {})]
)
def test_otherwise_every_draw_that_is_due_is_made(name, changes):
    assert steps_that_draw(po.agent(name, **LARGE | changes, rng=0), 12) == list(range(12))


def test_between_draws_a_bad_action_is_dropped_for_an_allowed_one():
    allowed = np.ones((250, 4), bool)
    allowed[0, 1] = False
    agent, tried = po.agent("psrl", **LARGE, allowed=allowed, rng=0), []
    for _ in range(3):
        tried.append(agent.act(0))
        agent.observe(0, tried[-1], -1e9, 0)
    assert sorted(tried) == [0, 2, 3]


@pytest.mark.parametrize("before", [0, 45])
def test_it_resumes_exactly_between_draws(before, tmp_path):
    assert_resumes(po.agent("psrl", **LARGE, rng=0), tmp_path / "agent.npz", before)


@pytest.mark.slow
def test_it_learns_as_fast_as_with_every_draw():
    model = po.environment("garnet:states=25,actions=40")
    result = po.compare(model, ["psrl", "psrl:exact=true"], steps=12_000, runs=3, progress=False)
    quick, exact = (curves[:, -1].mean() for curves in result.regret_curves.values())
    assert quick == pytest.approx(exact, rel=0.1)
