import numpy as np
import pytest

import posterity as po


class SplitSample(po.Estimator):
    """For one-step episodes: learn on the even rows, and weight the odd ones."""

    def learn(self):
        rows, shape = self.steps.rows(slice(0, None, 2)), self.steps.space.shape
        counts, totals = np.zeros(shape), np.zeros(shape)
        np.add.at(counts, (rows.states, rows.actions), 1)
        np.add.at(totals, (rows.states, rows.actions), rows.rewards)
        best = (totals / np.maximum(counts, 1)).argmax(axis=1)
        return np.eye(shape[1])[best][None]  # probabilities [stage, state, action]

    def estimate(self, policy, baseline=None):
        scores = self.scores(policy) - (0 if baseline is None else self.scores(baseline))
        if len(scores) < 30:
            return po.Estimate.withheld("An interval needs 30 held-out rows.")
        mean, margin = scores.mean(), 1.96 * scores.std() / np.sqrt(len(scores))
        return po.Estimate(mean, mean - margin, mean + margin)

    def scores(self, policy):
        rows = self.steps.rows(slice(1, None, 2))
        if isinstance(policy, str):  # "current" or "learned"
            if policy == "current":
                return rows.rewards
            policy = self.policy
        return policy[0, rows.states, rows.actions] / rows.probabilities * rows.rewards


def coin_log(subjects):
    coin = po.MDP(np.ones((1, 2, 1)), [[0.3, 0.7]], reward_noise="bernoulli")
    return po.simulate_log(coin, [[0.5, 0.5]], subjects, steps=1).assign(p=0.5)


def test_an_estimator_of_ones_own_gives_a_whole_fit(tmp_path):
    own = SplitSample()
    fit = po.fit(coin_log(2000), po.Horizon(1), probability="p", estimator=own, policy={0: 0})
    assert (fit.verdict, fit.policy) == ("better", {0: {1: 1}})
    assert fit.gain.estimate == pytest.approx(0.2, abs=0.06)
    assert fit.to_dict()["own_policy"]["gain"]["estimate"] == pytest.approx(-0.2, abs=0.06)
    assert fit.agent(rng=0).posterior.transitions == 2000
    assert not hasattr(own, "data")
    fit.save(tmp_path)
    assert "The learned policy is better" in (tmp_path / "report.html").read_text()


def test_its_reason_for_giving_no_number_is_passed_on():
    fit = po.fit(coin_log(40), po.Horizon(1), probability="p", estimator=SplitSample())
    assert (fit.verdict, fit.gain) == ("inconclusive", None)
    assert "30 held-out rows" in fit.withheld["gain"]
