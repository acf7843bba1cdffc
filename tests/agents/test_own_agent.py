"""A user's own agent: the protocol, what is said of a faulty one, and `check_agent`."""

import inspect
import sys
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest

import posterity as po
from posterity.cli.app import run

RIVER = po.riverswim()
TASK = {"states": 6, "actions": 2, "objective": po.Horizon(5), "rng": 0}
SHORT = {"steps": 200, "runs": 2, "jobs": 1}


def bonus(visits, scale=1.0):
    return scale / np.sqrt(visits + 1)


class Sarsa(NamedTuple):
    """It makes arrays, and calls a function and a method whose name our own code uses too."""

    q: np.ndarray
    scale: float

    def choose(self, counts, stage, state, rng):
        noise = bonus(counts.visits[state], scale=self.scale) * rng.random(len(self.q[state]))
        return np.argmax(np.where(counts.allowed[state], self.q[state] + noise, -np.inf))

    def learn(self, counts, stage, transition):
        self.update(transition.state, transition.action, transition.reward)

    def update(self, state, action, reward):
        self.q[state, action] += 0.1 * (reward - self.q[state, action])


@dataclass(frozen=True, kw_only=True)
class Own(po.TabularSpec):
    scale: float = 1.0

    def rule(self, task):
        return Sarsa(np.zeros((task.states, task.actions)), float(self.scale))


class Holder(NamedTuple):
    held: object


def spec_of(choose, held=np.zeros(2), **methods):  # noqa: B008
    """An agent whose rule holds `held`, and has these methods."""
    rule = type("Rule", (Holder,), {"choose": choose, "__module__": __name__} | methods)
    return type("Mine", (po.TabularSpec,), {"rule": lambda *_: rule(held), "__module__": __name__})


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(number for number, line in enumerate(lines) if text in line)


class Left:
    def __init__(self, action=0):
        self.action = action

    def act(self, state):
        return self.action

    def observe(self, state, action, reward, next_state, terminated, truncated):
        pass


@pytest.mark.slow
def test_it_is_compiled_and_acts_as_it_does_interpreted():
    check = po.check_agent(Own, objective=po.Horizon(20))
    assert (check.is_compiled, len(check.passed), check.warnings) == (True, 2, [])


@pytest.mark.parametrize("seed", range(3))
def test_the_counts_are_those_of_the_steps_so_far(seed):
    """Enough states follow a pair for its lists to grow, and episodes end in both ways."""
    rng, seen, stages = np.random.default_rng(seed), [], []

    def learn(self, counts, stage, transition):
        seen[:] = [counts]
        stages.append(stage)

    spec = spec_of(lambda self, counts, stage, state, rng: 0, learn=learn)
    agent = po.agent(spec, states=30, actions=2, terminal=[29], objective=po.Horizon(4))
    rewards, followed = [[[], []], [[], []]], np.zeros((30, 2, 31))
    expected_stages, stage = [], 0
    for _ in range(400):
        (state, action), after = rng.integers(2, size=2), rng.integers(30)
        reward, ends = rng.normal(), after == 29 or rng.random() < 0.1
        agent.observe(state, action, reward, after, terminated=ends)
        rewards[state][action].append(reward)
        followed[state, action, 30 if ends else after] += 1
        expected_stages.append(stage)
        stage = 0 if ends else (stage + 1) % 4
    [counts] = seen
    assert stages == expected_stages
    assert (counts.transitions == followed[..., :30]).all()
    assert (counts.visits == followed.sum(axis=2)).all()
    for at in np.ndindex(2, 2):
        own, support = np.array(rewards[at[0]][at[1]]), counts.support[at]
        assert counts.rewards[at] == pytest.approx(own.mean())
        assert counts.squares[at] == pytest.approx(own.var() * len(own))
        listed = np.bincount(counts.successors[at][:support], counts.tallies[at][:support], 31)
        assert (listed == followed[at]).all()


def test_a_saved_agent_resumes_when_it_is_given_its_class(tmp_path):
    agent, path = po.agent(Own, scale=3, exploration=0.2, **TASK), tmp_path / "agent.npz"

    def actions_of(agent):
        actions = []
        for step in range(60):
            actions.append(agent.act(step % 6))
            agent.observe(step % 6, actions[-1], step % 5 / 5, 0)
        return actions

    actions_of(agent)
    agent.save(path)
    with pytest.raises(po.InputError, match="agent=Own"):
        po.load_agent(path)
    assert actions_of(po.load_agent(path, Own)) == actions_of(agent)


def test_a_recipe_takes_either_kind_of_class():
    assert po.recipe(Own, scale=2.0).scale == 2
    agents = {"left": Left, "right": po.recipe(Left, action=1)}
    regret = po.compare(RIVER, agents | {"mixed": po.recipe(Left, exploration=1)}, **SHORT).regret
    assert regret["right"].max() < regret["left"].min()
    assert (regret["mixed"] != regret["left"]).all()
    for cls in (Own, Left):
        with pytest.raises(po.InputError, match="speed"):
            po.recipe(cls, speed=1)


@pytest.mark.slow
def test_the_command_line_takes_a_class_with_options(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "mine", sys.modules[__name__])
    assert run(["compare", "riverswim", "--agents", "mine.Own:scale=2", "--runs", "2"]) == 0
    assert "mine.Own:scale=2" in capsys.readouterr().out


def test_an_unfinished_class_is_told_what_it_lacks():
    class NoRule(po.TabularSpec):
        pass

    class NoDataclass(Own):
        rate: float = 0.1

    for agent, message in [
        (Sarsa, "Give the TabularSpec"),
        (NoRule, "needs the method rule"),
        (NoDataclass, "@dataclass"),
        (spec_of(lambda self, state: 0), r"choose\(self, counts, stage, state, rng\)"),
        (spec_of(lambda self, counts, state, stage, rng: 0), "counts, stage, state, rng"),
        (spec_of(overruns, observe=Left.observe), "Nothing calls Rule.observe"),
        (type("Silent", (po.TabularSpec,), {"rule": lambda *_: None}), "must return a new rule"),
    ]:
        with pytest.raises(po.InputError, match=message):
            po.agent(agent, **TASK)


def test_running_interpreted_is_announced_with_its_reason(caplog):
    class Unheard(Left):
        pass

    holding = spec_of(lambda self, counts, stage, state, rng: 0, held={})
    po.compare(RIVER, [holding, Unheard], **SHORT)
    first, second = (message for message in caplog.messages if "interpreter" in message)
    assert first.startswith("Mine runs")
    assert "Rule.held is a dict" in first
    assert second.startswith("Unheard runs")
    assert "plain class" in second


def unsupported(values):
    return np.apply_along_axis(np.argmax, 0, values)


def calls_it(self, counts, stage, state, rng):
    return unsupported(self.held)


def imports(self, counts, stage, state, rng):
    import math

    return math.floor(0.5)


def assigns(self, counts, stage, state, rng):
    self.held += 1
    return 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("choose", "blamed", "text"),
    [(calls_it, unsupported, "apply_"), (imports, imports, "import m"), (assigns, assigns, "+=")],
)
def test_a_failure_to_compile_names_the_line(choose, blamed, text):
    with pytest.raises(po.InputError) as raised:
        po.compare(RIVER, spec_of(choose), **SHORT)
    assert f'test_own_agent.py", line {line_of(blamed, text)}\n' in str(raised.value)
    assert len(str(raised.value)) < 600


def overruns(self, counts, stage, state, rng):
    return int(self.held[state + 2])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("choose", "message"),
    [(overruns, "out of bounds"), (lambda self, counts, stage, state, rng: 2, "does not exist")],
)
def test_compiled_code_cannot_reach_past_an_array(choose, message):
    with pytest.raises(po.InputError, match=message):
        po.compare(RIVER, spec_of(choose), **SHORT)


@pytest.mark.slow
def test_compiled_draws_from_the_global_generator_follow_the_seed():
    agent = spec_of(lambda self, counts, stage, state, rng: np.random.randint(2))  # noqa: NPY002
    first, again = (po.compare(RIVER, agent, **SHORT | {"jobs": n}).regret["Mine"] for n in (1, 2))
    assert first.tolist() == again.tolist()
    assert first[0] != first[1]


def writes(self, counts, stage, state, rng):
    counts.visits[state] += 1
    return 0


UNSEEDED = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        (spec_of(overruns), rf"line {line_of(overruns, 'held')}\n.*\nIndexError"),
        (spec_of(writes), "wrote to counts.visits"),
        (spec_of(lambda self, counts, stage, state, rng: 0.5), r"returned 0.5 in state 0"),
        (spec_of(lambda self, counts, stage, state, rng: UNSEEDED.integers(2)), "one seed differ"),
        (po.recipe(Left, action=2), "returned 2"),
        (type("Old", (Left,), {"observe": lambda self, s, a, r, after, done: 0}), "'terminated'"),
    ],
)
def test_the_checker_finds_each_fault(agent, message):
    with pytest.raises(po.InputError, match=message):
        po.check_agent(agent)


@pytest.mark.slow
def test_the_checker_takes_draws_from_the_global_generator_and_restores_it():
    agent = spec_of(lambda self, counts, stage, state, rng: np.random.randint(2))  # noqa: NPY002
    before = np.random.get_state()[1:3]  # noqa: NPY002
    assert not po.check_agent(agent, "riverswim").warnings
    np.testing.assert_equal(np.random.get_state()[1:3], before)  # noqa: NPY002


def test_the_checker_warns_of_what_only_some_problems_show():
    check = po.check_agent(Left, steps=50)
    assert not check.is_compiled
    assert len(check.passed) == 3
    assert "plain class" in check.warnings[0]
    assert "not allowed" in check.warnings[1]
