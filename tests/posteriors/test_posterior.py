"""What every posterior does, whatever the kind of problem."""

import copy
import pickle

import numpy as np
import pytest

import posterity as po

RANGE = {"reward_range": (0, 1)}


def finite(rng):
    posterior = po.Posterior(2, 2, rewards=po.NormalGamma(), **RANGE)
    return posterior, (*rng.integers(2, size=(2, 80)), rng.random(80), rng.integers(2, size=80))


def game(rng):
    posterior = po.Posterior(2, [2, 2], players=2, **RANGE)
    states, after = rng.integers(2, size=(2, 200))
    return posterior, (states, rng.integers(2, size=(200, 2)), rng.random((200, 2)), after)


def continuous(rng):
    posterior = po.Posterior(po.Variables(1), 2, prior=po.Linear())
    states, after = rng.normal(size=(2, 80, 1))
    return posterior, (states, rng.integers(2, size=80), rng.random(80), after)


@pytest.fixture(params=[finite, game, continuous])
def empty_and_steps(request):
    return request.param(np.random.default_rng(0))


def summary(posterior):
    return po.infer(posterior, po.Horizon(2), draws=4).summary()


def test_it_counts_and_draws(empty_and_steps):
    posterior, steps = empty_and_steps
    posterior.update(*steps)
    posterior.update(*(column[0] for column in steps))
    assert isinstance(posterior, po.Posterior)
    assert posterior.transitions == posterior.visits.sum() == len(steps[0]) + 1
    assert type(posterior.sample(3, rng=0)[2]) is type(posterior.sample()) is type(posterior.mean())


def test_a_copy_is_left_alone_by_updates(empty_and_steps):
    posterior, steps = empty_and_steps
    posterior.update(*steps)
    twin, before = posterior.copy(), summary(posterior)
    posterior.update(*steps)
    assert summary(twin).equals(before)
    assert not summary(posterior).equals(before)


def test_it_is_restored_from_its_arrays(empty_and_steps):
    posterior, steps = empty_and_steps
    restored = posterior.copy()
    posterior.update(*steps)
    restored.restore(posterior.to_arrays())
    assert summary(restored).equals(summary(posterior))
    assert summary(copy.deepcopy(posterior)).equals(summary(posterior))


def test_a_finite_inference_can_be_sent_to_another_process():
    posterior, steps = finite(np.random.default_rng(0))
    posterior.update(*steps)
    found = po.infer(posterior, po.Horizon(2), draws=4)
    assert pickle.loads(pickle.dumps(found)).summary().equals(found.summary())


def test_nothing_is_learned_from_faulty_steps(empty_and_steps):
    posterior, (states, actions, rewards, after) = empty_and_steps
    for faulty in (
        (states, actions, rewards * np.nan, after),
        (states, actions[1:], rewards, after),
    ):
        with pytest.raises(po.InputError):
            posterior.update(*faulty)
    assert posterior.transitions == 0


@pytest.mark.parametrize(
    ("make", "policy"), [(finite, [0, 1]), (game, [[0, 1], [1, 0]]), (continuous, 1)]
)
def test_another_policy_is_valued_in_the_same_draws(make, policy):
    posterior, steps = make(np.random.default_rng(0))
    posterior.update(*steps)
    later = po.infer(posterior, po.Horizon(2), draws=4).value_of(policy)
    at_once = po.infer(posterior, po.Horizon(2), draws=4, policy=policy).value
    np.testing.assert_allclose(later.draws, at_once.draws)
