import gymnasium
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import posterity as po
from posterity.environments.gym import EnvCopier
from posterity.io.archive import read_archive, write_archive
from posterity.io.models import VERSION
from posterity.io.sources import resolve_environment, resolve_model

COLUMNS = ["state", "action", "next_state", "probability", "reward", "terminated"]
STAY = np.array([[[0.5, 0.5]], [[0, 1]]])


def table(*rows):
    return pd.DataFrame(rows, columns=COLUMNS[: len(rows[0])])


def test_frozen_lake_as_a_table(tmp_path):
    rows = [
        (state, action, successor, chance, reward, ends)
        for state, actions in gymnasium.make("FrozenLake-v1").unwrapped.P.items()
        for action, outcomes in actions.items()
        for chance, successor, reward, ends in outcomes
    ]
    table(*rows[::-1]).to_csv(tmp_path / "lake.csv", sep=";", decimal=",")
    mdp = po.read_model(tmp_path / "lake.csv")
    assert list(mdp.states) == list(range(16))
    assert mdp.transitions.toarray()[0, [0, 4]] == pytest.approx([2 / 3, 1 / 3])
    assert po.solve(mdp, po.Discounted(0.99)).value == pytest.approx(0.542026, abs=1e-6)


def test_text_labels_keep_their_order_and_the_start_can_move():
    frame = table(("z", "None", "a", 1, 1, False), ("a", "go", "z", 1, 2, True))
    mdp = po.read_model(frame)
    assert (list(mdp.states), list(mdp.actions)) == (["z", "a", "terminated"], ["None", "go"])
    assert mdp.start.tolist() == [1, 0, 0]
    for start in ("a", " A", {"a": 1}, [0, 1]):
        assert po.read_model(frame, start=start).start.tolist() == [0, 1, 0]
    with pytest.raises(po.InputError, match="Unknown state 'b'"):
        po.read_model(frame, start="b")


def test_letter_case_counts_only_where_the_model_needs_it():
    stray = table(("low", "go", "Low", 0.5, 0), ("low", "Go", "low", 0.5, 0))
    assert po.read_model(stray).space.shape == (1, 1)
    genotypes = table(("Aa", "go", "aa", 1, 0), ("aa", "go", "Aa", 1, 0))
    assert list(po.read_model(genotypes).states) == ["Aa", "aa"]
    with pytest.raises(po.InputError, match="one state or two"):
        po.read_model(table(("A", "go", "a", 1, 0), ("a", "stop", "A", 1, 0)))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (("a", "go", "typo", 1, 0), "'typo' is reached, but has no outcomes"),
        (("a", "go", "a", 0.9, 0), "state 'a', action 'go' sum to 0.9"),
        (("a", "go", "a", -1, 0), "state 'a', action 'go' is negative"),
        (("a", "go", "a", 1, None), "no reward in row 1"),
    ],
)
def test_an_invalid_table_is_refused(row, message):
    with pytest.raises(po.InputError, match=message):
        po.read_model(table(row))


MODELS = {
    "built-in": po.riverswim,
    "sparse": lambda: po.riverswim(40),
    "bernoulli": po.random_mdp,
    "added end": lambda: po.from_gymnasium("CliffWalking-v1"),
    "time limit": lambda: po.from_gymnasium("FrozenLake-v1"),
    "batch": lambda: po.MDP(
        [STAY, STAY[:, :, ::-1]],
        np.arange(8).reshape(2, 2, 1, 2),
        [0.25, 0.75],
        states=[(0, ("x", 1.5)), None],
        actions=["1"],
        reward_noise=0.5,
        objective=po.Discounted(0.9),
    ),
    "terminal": lambda: po.MDP(STAY, [[1], [0]], terminal=[1], objective=po.UntilTerminal()),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_saved_model_comes_back_whole(tmp_path, name):
    mdp = MODELS[name]()
    po.write_model(mdp, tmp_path / "model.npz")
    again = po.read_model(tmp_path / "model.npz")
    for part in ("transitions", "rewards", "start"):
        ours, theirs = getattr(again, part), getattr(mdp, part)
        assert sparse.issparse(ours) == sparse.issparse(theirs)
        assert abs(ours - theirs).max() < 1e-15
    for part in ("terminal", "allowed", "reward_noise", "objective", "time_limit"):
        assert np.array_equal(getattr(again, part), getattr(mdp, part))
    for ours, theirs in ((again.states, mdp.states), (again.actions, mdp.actions)):
        assert [(type(x), x) for x in ours] == [(type(x), x) for x in theirs]


def test_plain_arrays(tmp_path):
    np.savez(
        tmp_path / "own.npz",
        transitions=STAY,
        rewards=[[1], [0]],
        start="on",
        terminal="off",
        states=["on", "off"],
        actions=[b"go"],
        reward_noise="bernoulli",
    )
    mdp = po.read_model(tmp_path / "own.npz")
    assert (list(mdp.actions), mdp.terminal.tolist()) == (["go"], [False, True])
    assert mdp.is_bernoulli
    np.savez(tmp_path / "own.npz", transitions=STAY, rewards=[[1], [0]], terminals=[1])
    with pytest.raises(po.InputError, match="terminals"):
        po.read_model(tmp_path / "own.npz")


def test_newer_and_damaged_models_are_refused(tmp_path):
    path = tmp_path / "model.npz"
    po.write_model(po.riverswim(40), path)
    version, document, arrays = read_archive(path, "model", VERSION)
    outside = arrays | {"transitions_indices": arrays["transitions_indices"] + 1000}
    for saved, message in [
        ((version + 1, document, arrays), "Upgrade"),
        ((version, {}, arrays), "no valid model"),
        ((version, document, outside), "not a valid sparse matrix"),
    ]:
        write_archive(path, "model", *saved)
        with pytest.raises(po.InputError, match=message):
            po.read_model(path)


def test_what_cannot_be_read_back_is_not_saved(tmp_path):
    with pytest.raises(po.InputError, match="needs that ending"):
        po.write_model(po.riverswim(), tmp_path / "model.csv")
    with pytest.raises(po.InputError, match="Cannot save the label"):
        po.write_model(po.MDP(STAY, [[1], [0]], actions=[frozenset()]), tmp_path / "model.npz")
    assert not list(tmp_path.iterdir())


def test_names_resolve_to_built_ins_files_and_gymnasium(tmp_path):
    assert len(resolve_environment("RiverSwim:states=9").states) == 9
    assert len(resolve_environment("random:states=3")(np.random.default_rng(0)).states) == 3
    assert len(resolve_model("random:states=3").states) == 3
    assert len(resolve_model("FrozenLake-v1:map_name=8x8,success_rate=0.5").states) == 64
    assert isinstance(resolve_environment("Blackjack-v1"), EnvCopier)
    table(("a", "go", "a", 1, 0)).to_csv(tmp_path / "riverswim")
    assert list(resolve_model(str(tmp_path / "riverswim")).states) == ["a"]
    for text, message in [
        ("Blackjack-v1", "model is unknown"),
        ("absent.csv", "Cannot read absent.csv"),
        ("riverswam", "riverswim, deepsea"),
    ]:
        with pytest.raises(po.InputError, match=message):
            resolve_model(text)


def test_arrays_may_state_their_layout(tmp_path):
    transitions = [[[0, 1], [0, 1]], [[1, 0], [1, 0]]]  # each action leads to one state
    path = tmp_path / "own.npz"
    np.savez(path, transitions=transitions, rewards=[[0, 0], [1, 0]], layout="action-first")
    assert po.solve(po.read_model(path), po.Horizon(3)).values.tolist()[:2] == [2, 3]
