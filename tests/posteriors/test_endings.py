"""Learned endings, flat rewards, angles and collisions, against the rules that made the data."""

import numpy as np
import pytest

import posterity as po


def learned(states, after, ends=False, rewards=None, **told):
    told = {"states": po.Variables(states.shape[1]), "actions": 2, "prior": "linear"} | told
    posterior, actions = po.Posterior(**told), np.arange(len(states)) % 2
    posterior.update(states, actions, states[:, 0] if rewards is None else rewards, after, ends)
    return posterior


def chances(model, after):
    return model.endings.probabilities(after, np.zeros(len(after), int), after)


@pytest.mark.parametrize("seed", range(5))
def test_thresholds_are_found_and_every_draw_explains_the_data(seed):
    rng = np.random.default_rng(seed)
    states, after, new = rng.normal(size=(3, 400, 3))
    ends = (after[:, 0] > 2) | (after[:, 2] < -1.5)
    model = learned(states, after, ends).sample(rng=seed)
    assert (chances(model, after) == ends).all()
    assert np.mean(chances(model, new) != ((new[:, 0] > 2) | (new[:, 2] < -1.5))) < 0.02


def test_a_round_goal_is_learned():
    rng = np.random.default_rng(0)
    states, after, new = rng.normal(size=(3, 1000, 2))
    model = learned(states, after, np.hypot(*(after - 0.5).T) < 0.6).sample(rng=0)
    assert np.abs(chances(model, new) - (np.hypot(*(new - 0.5).T) < 0.6)).mean() < 0.04


def test_random_endings_have_a_level_chance_whose_interval_covers():
    covered = []
    for seed in range(20):
        rng = np.random.default_rng(seed)
        states, after = rng.normal(size=(2, 300, 2))
        posterior = learned(states, after, rng.random(300) < 0.1)
        assert np.median(np.abs(chances(posterior.mean(), states) - 0.1)) < 0.06
        drawn = [chances(model, states).mean() for model in posterior.sample(30, rng=seed)]
        covered.append(min(drawn) < 0.1 < max(drawn))
    assert np.mean(covered) >= 0.85


def test_a_prize_for_ending_is_not_taken_for_noise():
    rng = np.random.default_rng(0)
    states = rng.normal(size=(200, 1))
    ends, actions = states[:, 0] > 1, np.arange(200) % 2
    model = learned(states, states + 1, ends, 100 * ends - actions).sample(rng=0)
    step = model.step(np.array([[0.0], [0.0], [2.0]]), np.array([0, 1, 1]), rng)
    assert step.rewards == pytest.approx([0, -1, 99])


def test_an_angle_stays_on_its_circle():
    rng = np.random.default_rng(0)
    angles = rng.uniform(0, 6, 50) + np.outer([0, 1], rng.normal(size=50))
    states, after = np.stack([np.cos(angles), np.sin(angles), angles / 10], axis=2)
    step = learned(states, after).sample(rng=0).step(states, np.zeros(50, int), rng)
    assert np.hypot(*step.next_states[:, :2].T) == pytest.approx(1)


def test_collisions_do_not_spoil_a_gaussian_process():
    states = np.random.default_rng(0).uniform([0, -0.5], [10, 0.5], (400, 2))
    after = np.column_stack([states.sum(axis=1).clip(0, 10), states[:, 1]])
    after[after[:, 0] % 10 == 0, 1] *= -1
    assert (after[:, 1] != states[:, 1]).sum() >= 3
    told = {"prior": po.GaussianProcess(30), "rewards": lambda s, *_: s[:, 0]}
    posterior = po.Posterior(po.Variables(2, [0, None], [10, None]), 1, **told)
    posterior.update(states, [0] * 400, states[:, 0], after)
    assert np.abs(posterior.mean().dynamics.fitted.noise).max() < 1e-3
