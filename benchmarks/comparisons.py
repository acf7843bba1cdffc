"""False alarms of the paired tests, and coverage of the intervals, on real runs of one agent.

The runs of one long comparison are dealt out to five "agents", which therefore do not differ.
"""

import itertools

import numpy as np
from scipy import stats

import posterity as po
from posterity.experiments.statistics import holm, interquartile_mean, paired_p

CASES = [  # regret that is near normal, skewed, and either small or large
    ("riverswim", "psrl", None),
    ("random", "psrl", po.AverageReward()),
    ("door", "psrl", po.AverageReward()),
    ("lottery", "q-learning", None),
]
REPEATS = 1000
PAIRS = list(itertools.combinations(range(5), 2))


def main() -> None:
    rng = np.random.default_rng(0)
    print("environment, runs: false alarms of t tests uncorrected, with Holm, ours; IQM coverage")
    for env, agent, objective in CASES:
        pool = po.compare(env, agent, objective, steps=2000, runs=2000, checkpoints=1).totals[agent]
        truth = stats.trim_mean(pool, 0.25)
        for runs in (3, 5, 10, 20, 100):
            totals = rng.choice(pool, (REPEATS, 5, runs))
            plain = np.transpose(
                [stats.ttest_rel(*totals[:, p].swapaxes(0, 1), axis=1)[1] for p in PAIRS]
            )
            ours = np.array([[paired_p(one[i], one[j]) for i, j in PAIRS] for one in totals])
            tests = plain, np.array(list(map(holm, plain))), np.array(list(map(holm, ours)))
            _, low, high = np.transpose([interquartile_mean(one[0]) for one in totals[:500]])
            shares = [(p <= 0.05).any(axis=1).mean() for p in tests]
            shares += [] if np.isnan(low[0]) else [np.mean((low <= truth) & (truth <= high))]
            print(f"{env}, {runs}:", *(f"{share:.1%}" for share in shares))


if __name__ == "__main__":
    main()
