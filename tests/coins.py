"""A parametric model with a conjugate posterior: action k tosses coin k, and the state shows it."""

import numpy as np
from scipy import stats

import posterity as po

PRIOR = (2, 3)


def coins(chances):
    transitions = np.zeros((2, len(chances), 2))
    transitions[:, :, 1], transitions[:, :, 0] = chances, 1 - chances
    return transitions, np.repeat([[0.0], [1.0]], len(chances), axis=1)


def coin_prior(count, **options):
    return po.Parametric(coins, [stats.beta(*PRIOR)] * count, **options)


def tossed(prior, chances, tosses, rng):
    """The posterior after tossing coins at random, and the exact one."""
    count = len(chances)
    actions = rng.integers(count, size=tosses)
    heads = (rng.random(tosses) < np.asarray(chances)[actions]).astype(int)
    posterior = po.Posterior(2, count, prior=prior)
    posterior.update(np.zeros(tosses, int), actions, np.zeros(tosses), heads)
    wins, losses = (np.bincount(actions, side, count) for side in (heads, 1 - heads))
    return posterior, stats.beta(PRIOR[0] + wins, PRIOR[1] + losses)


def moments(running):
    weights, thetas = running.table.weights, running.parameters
    mean = weights @ thetas
    return mean, np.sqrt(weights @ (thetas - mean) ** 2)
