"""`evaluate`, `simulate_log` and `to_gymnasium` on a continuous model, against closed forms."""

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import posterity as po

SKY = {"sky": ["clear", "wet"]}
# A walk that drifts by its action, under a sky that alternates. It ends past 2.5.
WALK = po.ContinuousMDP(
    po.Variables(["x", "sky"], low=[-50, None], categories=SKY),
    [-1, 1],
    lambda s, a, rng: np.column_stack([rng.normal(s[:, 0] + a, 0.01), 1 - s[:, 1]]),
    lambda s, a, after: after[:, 0],
    start={"x": 0, "sky": "clear"},
    terminal=lambda after: after[:, 0] > 2.5,
    objective=po.Horizon(5),
)


def test_evaluate_gives_the_mean_and_its_error():
    left = po.evaluate(WALK, -1)
    assert left.standard_error == pytest.approx(0.01 * np.sqrt(55 / 20_000), rel=0.05)
    assert left.value == pytest.approx(-15, abs=4 * left.standard_error)
    right = po.evaluate(WALK, lambda states: np.ones(len(states)), po.Discounted(0.5))
    assert right.value == pytest.approx(1 + 2 / 2 + 3 / 4, abs=4 * right.standard_error)
    with pytest.raises(po.InputError, match="a horizon or a discount"):
        po.evaluate(WALK, 1, po.AverageReward())


def test_a_log_follows_each_subject_to_the_end():
    rng = np.random.default_rng(0)
    log = po.simulate_log(WALK, lambda states: rng.choice([-1, 1], len(states)), 50, 6)
    np.testing.assert_allclose(log.next_x, log.x + log.action, atol=0.1)
    assert (log.sky == np.where(log.time % 2, "wet", "clear")).all()
    assert (log.terminated == (log.next_x > 2.5)).all()
    is_last = log.subject != log.subject.shift(-1)
    assert (is_last == (log.terminated | (log.time == 5))).all()
    assert (log.next_x == log.x.shift(-1))[~is_last].all()
    assert 0 < log.terminated.sum() < 50 == is_last.sum()


def test_a_variable_may_not_hide_a_column_of_the_log():
    clock = po.ContinuousMDP(
        po.Variables("time"), 1, lambda s, a, rng: s + 1, lambda s, a, after: a, start=[0]
    )
    with pytest.raises(po.InputError, match="its own column 'time'"):
        po.simulate_log(clock, 0, 1, 1)


@pytest.mark.filterwarnings("ignore:.*infinity")
@pytest.mark.parametrize("model", [WALK, po.glucose()])
def test_gymnasium_accepts_it(model):
    check_env(po.to_gymnasium(model), skip_render_check=True)


@pytest.mark.parametrize(("action", "steps", "flags"), [(1, 3, (1, 0)), (0, 5, (0, 1))])
def test_an_episode_ends_or_is_cut(action, steps, flags):
    env = po.to_gymnasium(WALK)
    env.reset(seed=0)
    *before, last = [env.step(action) for _ in range(steps)]
    assert last[2:4] == flags
    assert not any(any(step[2:4]) for step in before)
    assert last[1] == last[0][0] == pytest.approx(steps * (2 * action - 1), abs=0.1)
    with pytest.raises(Exception, match="reset"):
        env.step(0)
