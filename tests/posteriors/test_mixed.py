"""The mixed-effects model, against dense algebra and simulations from known models."""

from dataclasses import asdict, replace

import numpy as np
import pytest
import trials
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import linalg, stats

import posterity as po
from posterity.mdp.task import Task
from posterity.posteriors.mixed import regression
from posterity.posteriors.mixed.allocation import NO_DOSE, Allocation, next_dose
from posterity.posteriors.mixed.terms import past_doses

CONTEXT = {"steps": "number", "place": ["home", "work", "other"]}
UNSEEN = dict.fromkeys(CONTEXT)
ACTIONS = np.array(["wait", "nudge"])


def log(seed=0, subjects=40, steps=100, effect=lambda x, who: 0.3, burden=0.0, reward=None):
    """A uniform trial, as the arguments of `update`. The dose is the share of the last five."""
    rng, who = np.random.default_rng(seed), np.repeat(range(subjects), steps)
    x, treated = rng.normal(size=len(who)), rng.integers(2, size=(subjects, steps))
    dose = [np.convolve(row, [0] + [0.2] * 5)[:steps] for row in treated]
    means = 0.5 * x + rng.normal(0, 0.5, subjects)[who] + treated.ravel() * effect(x, who)
    means -= burden * np.ravel(dose)
    return {
        "state": {"steps": x, "place": rng.choice([*CONTEXT["place"], None], len(who))},
        "action": ACTIONS[treated.ravel()],
        "reward": reward(means, rng) if reward else rng.normal(means),
        "subject": who,
    }


def fitted(steps, prior=None):
    posterior = po.Posterior(CONTEXT, ACTIONS, prior=prior)
    posterior.update(**steps)
    return posterior


def chance(posterior, subject=10**6, steps=0.0, step=50):
    context = np.array([steps, np.nan])
    return posterior.allocation().of_decision(subject, step, context, NO_DOSE + 0.5, 0.1)[1]


def test_elimination_and_averaging_match_the_dense_model():
    rng, sizes = np.random.default_rng(0), [7, 1, 12]
    x, y = rng.normal(size=(20, 4)), rng.normal(size=20)
    priors = regression.Priors(
        means=np.array([0.1, 0, -0.2, 0.3]),
        sds=np.array([1, 0.5, 0.3, 2]),
        subject_sds=np.array([0.5, 0.2]),
        groups=np.arange(4),
        is_learned=np.zeros(4, bool),
        alternatives=np.array([[1, 1, 1, 0.01], [1, 1, 1, 1]]),
        weights=np.array([0.3, 0.7]),
    )
    bounds = np.cumsum([0, *sizes])
    found = regression.fit(np.vstack([x.T, y]), bounds, priors)

    whole = np.hstack([x, linalg.block_diag(*np.split(x[:, :2], bounds[1:-1]))])
    own = np.hstack([np.tile(np.eye(2, 4), (3, 1)), np.eye(6)])  # β + b of each subject
    weights, means, squares = [], [], []
    for weight, factors in zip(priors.weights, priors.alternatives, strict=True):
        start = np.r_[priors.means * factors, np.zeros(6)]
        prior = np.diag(np.r_[priors.sds * factors, np.tile(found.subject_sds, 3)] ** 2)
        marginal = whole @ prior @ whole.T + np.eye(20)
        gain = prior @ whole.T @ np.linalg.inv(marginal)
        weights.append(weight * stats.multivariate_normal(whole @ start, marginal).pdf(y))
        means.append(own @ (start + gain @ (y - whole @ start)))
        squares.append(np.diag(own @ (prior - gain @ whole @ prior) @ own.T) + means[-1] ** 2)
    weights = np.array(weights) / sum(weights)
    assert found.weights == pytest.approx(weights)
    assert found.subject_means[:3, :2].ravel() == pytest.approx(weights @ means)
    variances = weights @ squares - (weights @ means) ** 2
    assert found.subject_variances[:3, :2].ravel() == pytest.approx(variances)


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 1), st.booleans()), min_size=1))
@settings(derandomize=True, max_examples=30, deadline=None)
def test_doses_of_a_table_are_those_of_one_step_at_a_time(rows):
    who, actions, is_kept = np.array(sorted(rows, key=lambda row: row[0])).T
    posterior, expected, doses = po.Posterior(po.Variables(1), 2, prior="mixed"), [], {}
    for subject, action in zip(who, actions * is_kept, strict=True):
        expected.append(doses.get(subject, NO_DOSE))
        doses[subject] = next_dose(expected[-1], action)
        posterior.update([0], action, 0, subject=subject)
    seen = posterior.seen.rows(is_kept > 0)
    found = past_doses(seen, seen.actions[None] > 0)[0].T
    assert found == pytest.approx(np.array(expected)[is_kept > 0])


def test_it_recovers_effects_and_their_spread_in_the_users_units():
    own = np.random.default_rng(1).normal(0, 0.4, 150)
    steps = log(subjects=150, effect=lambda x, who: 0.3 + 0.2 * x + own[who] - own.mean())
    steps["state"]["steps"] = 5000 + 1000 * steps["state"]["steps"]
    found = fitted(steps | {"reward": 7 + 50 * steps["reward"]}).parameters().loc["rewards"]
    assert found.estimate["nudge"] == pytest.approx(15, abs=2)
    assert found.estimate["nudge*steps"] == pytest.approx(0.01, abs=0.002)
    assert found.subject_sd["nudge"] == pytest.approx(50 * own.std(), rel=0.25)
    assert abs(found.estimate["nudge*place=work"]) < 2


def test_each_subject_gets_what_suits_them():
    posterior = fitted(log(effect=lambda x, who: np.where(who % 2, 0.8, -0.8)))
    assert [chance(posterior, who) > 0.5 for who in range(40)] == [False, True] * 20


def test_a_delayed_cost_counts_until_the_last_decisions():
    posterior = po.MixedEffects().posterior(
        Task(po.Posterior(CONTEXT, ACTIONS).space, po.Horizon(100))
    )
    posterior.update(**log(subjects=100, burden=0.8))
    assert chance(posterior) < 0.15
    assert chance(posterior, step=99) > 0.85
    assert chance(fitted(log(subjects=100))) > 0.85


@pytest.mark.parametrize(
    "reward",
    [
        lambda means, rng: rng.random(len(means)) < 0.03 * np.exp(means),
        lambda means, rng: rng.poisson(np.exp(means)),
        lambda means, rng: (rng.random(len(means)) < 0.1) * rng.gamma(4, np.exp(means)),
        lambda means, rng: means + rng.standard_cauchy(len(means)),
        lambda means, rng: np.where(rng.random(len(means)) < 0.02, 1e12, rng.normal(means)),
    ],
    ids=["rare", "counts", "mostly zero", "cauchy", "wild"],
)
def test_any_kind_of_reward(reward):
    steps = log(subjects=80, effect=lambda x, who: 0.6 * np.tanh(2 * x), reward=reward)
    posterior = fitted(steps)
    assert chance(posterior, steps=-1.5) < 0.3
    assert chance(posterior, steps=1.5) > 0.7


@pytest.mark.slow
@pytest.mark.parametrize(("subjects", "steps"), [(3, 10), (20, 50)])
def test_intervals_hold_where_nothing_matters(subjects, steps):
    logs = (log(seed, subjects, steps, effect=lambda x, who: 0) for seed in range(60))
    found = [fitted(each).parameters().loc["rewards", "nudge"] for each in logs]
    assert np.mean([row.low < 0 < row.high for row in found]) > 0.9


@pytest.mark.parametrize("rise", [0.0, 1.0, -1.0])
def test_an_effect_through_the_next_context_counts_once_it_is_clear(rise):
    rng, shape = np.random.default_rng(0), (60, 60)
    steps, nudged = rng.normal(size=shape), np.zeros(shape, int)
    for t in range(shape[1]):
        if t:
            steps[:, t] += 0.5 * steps[:, t - 1] + rise * nudged[:, t - 1]
        # With no effect, probabilities that follow the context and are not given must not fake one.
        nudged[:, t] = rng.random(shape[0]) < 0.5 + (0 if rise else 0.3 * np.sign(steps[:, t]))
    rewards = 0.5 * steps - 0.3 * rise * nudged + rng.normal(size=shape)
    posterior = po.Posterior(po.Variables("steps"), 2, prior=po.MixedEffects())
    who = np.indices(shape)[0].ravel()
    posterior.update(steps.reshape(-1, 1), nudged.ravel(), rewards.ravel(), subject=who)
    fitted = posterior.fitted
    # A nudge adds rise × (1 + 1/2 + 1/4 + …) steps in all, each of which is worth 0.5.
    assert fitted.mediated.sum() * fitted.rewards[1] == pytest.approx(rise, rel=0.2)
    if rise:
        chances = posterior.allocation().of_decision(99, 0, [0.0], NO_DOSE.tolist(), 0.0)
        assert (chances[1] > 0.9) if rise > 0 else (chances[1] < 0.1)
    withheld = po.infer(posterior, po.Horizon(5), draws=2).withheld
    assert ("change later contexts" in withheld.get("optimal_value", "")) == bool(rise)


@pytest.mark.parametrize(("memory", "decisions"), [(0.0, 30), (0.5, 30), (0.8, 100)])
def test_an_effect_through_later_contexts_is_not_understated(memory, decisions):
    rng, shape, found = np.random.default_rng(0), (60, decisions), []
    for _ in range(8):
        steps, nudged = rng.normal(0, np.sqrt(1 - memory**2), shape), rng.integers(2, size=shape)
        for t in range(1, decisions):  # a nudge adds 2 steps in all, each of which is worth 0.5
            steps[:, t] += memory * steps[:, t - 1] + (1 - memory) * (2 * nudged[:, t - 1] - 1)
        posterior = po.Posterior(po.Variables("steps"), 2, prior=po.MixedEffects())
        rows = steps.reshape(-1, 1), nudged.ravel(), rng.normal(0.5 * steps).ravel()
        posterior.update(*rows, subject=np.indices(shape)[0].ravel())
        found.append(posterior.fitted.mediated.sum() * posterior.fitted.rewards[1])
    assert np.mean(found) == pytest.approx(1, abs=0.1)


def drifting(lasting=0.0, drift=lambda day: 0, objective=None):
    """Half of the subjects are nudged more. A nudge adds 0.15 now. The day is in the context."""
    rng, (who, day) = np.random.default_rng(0), np.indices((200, 100))
    nudged = 1 * (rng.random(day.shape) < 0.4 + 0.2 * (who % 2))
    means = 0.15 * nudged + lasting * (nudged.cumsum(axis=1) - nudged) + drift(day)
    space = po.Posterior(po.Variables("day"), 2, prior="mixed").space
    posterior = po.MixedEffects().posterior(Task(space, objective))
    rows = day.reshape(-1, 1), nudged.ravel(), rng.normal(means).ravel()
    posterior.update(*rows, subject=who.ravel())
    return posterior


def chance_on(posterior, day):
    return posterior.allocation().of_decision(10**6, day, [day], NO_DOSE + 0.5, 0.1)[1]


@pytest.mark.parametrize("lasting", [-0.006, 0.006])
def test_an_effect_that_never_fades_counts_over_the_decisions_that_remain(lasting):
    posterior = drifting(lasting, objective=po.Horizon(100))
    assert posterior.fitted.lasting * posterior.fitted.rewards[1] == pytest.approx(lasting, rel=0.4)
    assert chance_on(posterior, 10) == pytest.approx(0.5 + 0.4 * np.sign(lasting), abs=0.02)
    assert chance_on(posterior, 97) > 0.85
    assert "never fades" in po.infer(posterior, po.Horizon(100), draws=2).withheld["optimal_value"]


@pytest.mark.parametrize(
    ("objective", "treats"),
    [(None, False), (po.Discounted(0.99), False), (po.Discounted(0.5), True)],
)
def test_a_cost_that_never_fades_counts_as_far_as_the_objective_looks(objective, treats):
    assert (chance_on(drifting(-0.006, objective=objective), 50) > 0.5) == treats


@pytest.mark.parametrize(
    "drift", [lambda day: 0, lambda day: 0.5 * np.exp(-day / 10), lambda day: -0.4 * (day > 70)]
)
def test_a_drift_that_does_not_follow_the_treatments_is_not_put_down_to_them(drift):
    assert drifting(drift=drift, objective=po.Horizon(100)).fitted.lasting == 0


def test_an_allocation_stored_without_a_lasting_effect_is_read_as_having_none():
    arrays = drifting(-0.006).allocation().to_arrays()
    earlier = arrays | {name: arrays[name][..., :-1] for name in ("means", "variances", "offsets")}
    without = arrays | {"means": np.pad(earlier["means"], [(0, 0), (0, 0), (0, 1)])}
    found = [
        Allocation.from_arrays(each).of_decision(0, 5, [5], NO_DOSE, 0.1)
        for each in (earlier, without, arrays)
    ]
    assert found[0] == found[1] != found[2]


def test_where_nothing_matters_the_regret_of_never_treating_may_be_0():
    rng, lows = np.random.default_rng(0), []
    for _ in range(8):
        posterior = po.Posterior(po.Variables(["x", "y", "z"]), 2, prior=po.MixedEffects())
        rows = rng.normal(size=(800, 3)), rng.integers(2, size=800), rng.normal(size=800)
        posterior.update(*rows, subject=np.arange(800) % 20)
        regret = po.infer(posterior, po.Horizon(3), policy=0, draws=40).regret
        lows.append([regret.interval()[0], regret.quantile(0.025)])
    misses, central_misses = np.count_nonzero(lows, axis=0)
    assert misses == 0 < central_misses


def test_it_depends_only_on_the_rows():
    whole = fitted(log())
    seen, parts = whole.seen, po.Posterior(CONTEXT, ACTIONS)
    for rows in np.array_split(np.random.default_rng(0).permutation(seen.size), 3):
        parts.add(seen.rows(rows))
        parts.allocation()
    np.testing.assert_equal(parts.allocation().to_arrays(), whole.allocation().to_arrays())
    gapped = po.Posterior(CONTEXT, ACTIONS)
    gapped.add(replace(seen, subjects=3 * seen.subjects))
    assert chance(gapped, 6) == chance(whole, 2)
    assert chance(gapped, 7) == chance(whole)


def test_stored_arrays_give_the_same_probabilities_singly_or_together():
    posterior = fitted(log(effect=lambda x, who: 0.02))
    seen, allocation = posterior.seen.rows(slice(None, None, 40)), posterior.allocation()
    columns = seen.subjects, seen.steps, seen.states, np.random.default_rng(0).random((100, 4))
    together = allocation.probabilities(*columns, 0.1)
    stored = Allocation.from_arrays(allocation.to_arrays())
    singly = [stored.probabilities(*(c[[at]] for c in columns), 0.1)[0] for at in range(100)]
    assert np.array_equal(singly, together)
    assert together.min() >= 0.1
    assert np.ptp(together[:, 1]) > 0.1
    assert together.sum(axis=1) == pytest.approx(1)


@given(
    st.lists(
        st.tuples(
            st.sampled_from([None, 0, 1, 1e-300, -1e15]),
            st.sampled_from(ACTIONS),
            st.sampled_from([np.nan, 0, 1, 1e-200, 1e100, -3]),
            st.integers(0, 30),
        ),
        min_size=9,
        max_size=25,
    )
)
@settings(derandomize=True, max_examples=40, deadline=None)
def test_thin_and_extreme_data_give_probabilities(rows):
    posterior = po.Posterior(CONTEXT, ACTIONS)
    for steps, action, reward, subject in rows:
        posterior.update({"steps": steps, "place": "home"}, action, reward, subject=subject)
    assert 0.1 <= chance(posterior, 0, steps=1e15) <= 0.9


def test_before_data_it_is_uniform_or_leans_to_the_prior_mean():
    assert chance(po.Posterior(CONTEXT, ACTIONS)) == 0.5
    for mean in (1e-4, -300):
        prior = po.MixedEffects(mean={"nudge": mean})
        assert np.sign(mean) * (chance(po.Posterior(CONTEXT, ACTIONS, prior=prior)) - 0.5) > 0.2
    wrong = po.MixedEffects(mean={"nudge": -0.3})
    assert fitted(log(), wrong).parameters().estimate["rewards", "nudge"] > 0.2


def test_a_pilot_carries_over():
    def effect(x, who):
        return 0.3 - 0.4 * x

    prior = po.MixedEffects(**asdict(po.MixedEffects.from_pilot(fitted(log(effect=effect)))))
    assert chance(po.Posterior(CONTEXT, ACTIONS, prior=prior)) > 0.8
    found = fitted(log(1, 3, 6, effect), prior).parameters().loc["rewards", "nudge*steps"]
    assert found.low < -0.4 < found.high < -0.2


def test_values_match_a_simulation_of_the_true_model():
    posterior = fitted(log(subjects=300, steps=60, effect=lambda x, who: 0.5 * x + 0.4, burden=0.4))
    found = po.infer(posterior, po.Horizon(60), policy="wait", draws=40)
    # Treating costs 0.4 later, so the best policy treats where x > 0, and gains 0.5 E max(x, 0).
    assert found.regret.mean == pytest.approx(60 * 0.5 / np.sqrt(2 * np.pi), rel=0.2)
    always = found.value_of("nudge").draws - found.value.draws
    assert always.mean() == pytest.approx(3 * 0.4, abs=3 * always.std())
    assert found.value.mean == pytest.approx(0, abs=4 * found.value.sd)
    assert found.plan({"steps": [-0.5, 0.5], "place": ["home"] * 2}).tolist() == ["wait", "nudge"]
    thin = po.infer(fitted(log(subjects=2, steps=6)), po.Horizon(5), draws=2)
    assert "uses" in thin.withheld["optimal_value"]


def test_an_agent_learns_and_resumes(tmp_path):
    agent = po.agent(states=CONTEXT, actions=ACTIONS, objective=po.Horizon(30), rng=0)
    rng, own = np.random.default_rng(0), np.resize([1, -1], 10)
    for _ in range(55):
        state = {"steps": rng.normal(size=10), "place": ["home"] * 10}
        actions = agent.act(state)
        agent.observe(state, actions, rng.normal((actions == "nudge") * own, 0.3), state)
    assert agent.posterior.subject_count == 20
    seen = agent.posterior.seen
    assert not seen.terminated.any()
    assert (seen.truncated == (seen.steps == 29)).all()
    assert agent.probabilities(state)["nudge"] == pytest.approx(0.5 + 0.4 * own, abs=0.02)
    agent.save(tmp_path / "agent.npz")
    resumed = po.load_agent(tmp_path / "agent.npz")
    assert resumed.learner.rule.doses == pytest.approx(agent.learner.rule.doses)
    assert resumed.probabilities(state)["nudge"] == pytest.approx(0.5 + 0.4 * own, abs=0.02)
    with pytest.raises(po.InputError, match="10 subjects left"):
        agent.act({"steps": 0, "place": "home"})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: po.MixedEffects(mean=0.1), "by term"),
        (lambda: po.MixedEffects(sd={"nudge": 0}), "above 0"),
        (lambda: fitted(log(), po.MixedEffects({"nugde": 1})), "Unknown term"),
        (lambda: fitted(log(), po.MixedEffects(subject_sd={"dose[5]": 1})), "Unknown term"),
        (lambda: po.Posterior(CONTEXT, 1), "at least two"),
        (lambda: po.Posterior({"site": range(500)}, 2), "over the limit"),
        (lambda: po.Posterior(CONTEXT, 2, prior="gp").update(UNSEEN, 0, 0, UNSEEN), "use MixedEff"),
        (lambda: po.Posterior(CONTEXT, 2).sample(), "needs 10 rewards"),
        (lambda: fitted(log() | {"subject": [1, 2]}), "one subject"),
        (lambda: fitted(log() | {"probabilities": [0.5, 0.6]}), "add up to 1"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(po.InputError, match=message):
        call()


@pytest.mark.slow
def test_it_beats_uniform_randomisation_where_ignoring_the_dose_does_not():
    trial = trials.TUNING[3]
    cohort = trials.Cohort(trial, 0)
    myopic = cohort.mean_reward(lambda c, who, _: trials.best_at_cost(c, np.zeros(len(who))))
    uniform = cohort.mean_reward(trials.uniform)
    assert myopic < uniform < cohort.mean_reward(trials.Default(trial.design))


@pytest.mark.slow
def test_it_beats_uniform_randomisation_under_a_cost_that_never_fades():
    cohorts = [trials.Cohort(trials.LASTING[2], seed) for seed in range(4)]
    gains = [
        each.mean_reward(trials.Default(each.trial.design)) - each.mean_reward(trials.uniform)
        for each in cohorts
    ]
    assert np.mean(gains) > 0
