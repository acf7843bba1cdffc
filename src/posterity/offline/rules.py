"""A policy made readable: a small decision tree, with its own estimated value."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from posterity.io.logs.labels import text_of
from posterity.offline.estimator import Interval

DEPTH = 3
_LEAST_LEAF = 0.01  # of all that is at stake
_LEAST_GAIN = 0.01  # that a split must add, as a share of all that is at stake
_MOST_LEVELS = 40  # the commonest categories of a column may be asked about
_FEW_VALUES = 100  # then a threshold is one of them


class Column(NamedTuple):
    """A column that a policy looks at. Its values are numbers, or indices of `levels`, or NaN."""

    name: str
    levels: Sequence[Any] | None = None


STEP = Column("step")  # of an episode, counted from 0


class Question(NamedTuple):
    column: int
    kind: Literal["is", "at least", "missing"]
    value: float = 0.0
    if_missing: bool = False  # the answer

    def ask(self, columns: Sequence[np.ndarray]) -> np.ndarray:
        values = columns[self.column]
        if self.kind == "missing":
            return np.isnan(values)
        answers = values == self.value if self.kind == "is" else values >= self.value
        return answers | (self.if_missing & np.isnan(values))

    def text(self, columns: Sequence[Column], answer: bool = True) -> str:
        name, levels = columns[self.column]
        if self.kind == "at least":
            missing = " or is missing" * (self.if_missing and answer)
            return f"{name} {'>=' if answer else '<'} {self.value:.15g}{missing}"
        label = text_of(levels[int(self.value)]) if levels and self.kind == "is" else "missing"
        return f"{name} {'is' if answer else 'is not'} {label}"


@dataclass(frozen=True)
class Tree:
    """A leaf, whose action is −1 for current practice; or a question, with its two branches."""

    action: int = -1
    question: Question | None = None
    branches: tuple["Tree", ...] = ()  # yes, then no
    share: float = 1.0  # of the decisions

    def choose(self, columns: Sequence[np.ndarray]) -> np.ndarray:
        if self.question is None:
            return np.full(len(columns[0]), self.action)
        return np.where(self.question.ask(columns), *(one.choose(columns) for one in self.branches))

    def leaves(self) -> Iterator[tuple[list[tuple[Question, bool]], int]]:
        """The questions and answers that lead to each leaf, and its action."""
        if self.question is None:
            yield [], self.action
            return
        for answer, branch in zip((True, False), self.branches, strict=True):
            for path, action in branch.leaves():
                yield [(self.question, answer), *path], action

    def described(self, columns: Sequence[Column], actions: Sequence[Any]) -> dict[str, Any]:
        """In the log's words."""
        if self.question is None:
            action = None if self.action < 0 else text_of(actions[self.action])
            return {"action": action, "share": self.share}
        yes, no = (branch.described(columns, actions) for branch in self.branches)
        return {"question": self.question.text(columns), "yes": yes, "no": no}

    def to_data(self) -> dict[str, Any]:
        if self.question is None:
            return {"action": self.action}
        branches = [branch.to_data() for branch in self.branches]
        return {"question": self.question._asdict(), "branches": branches}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "Tree":
        if "action" in data:
            return cls(int(data["action"]))
        yes, no = map(cls.from_data, data["branches"])
        return cls(question=Question(**data["question"]), branches=(yes, no))


class FoundRule(NamedTuple):
    """An estimator's tree, what its columns are, and how much each matters to the policy."""

    tree: Tree
    columns: list[Column]
    importance: dict[str, float]


def grow_tree(
    columns: Sequence[np.ndarray],
    kinds: Sequence[Column],
    gains: np.ndarray,
    counts: np.ndarray | None = None,
) -> Tree:
    """A tree that collects most of the `gains`, which are `[row, action]`.

    The last action stands for current practice, and `counts` are the decisions that each row
    stands for. Choosing actions is classification in which each row is weighted by what is at stake
    (Zhang, Tsiatis, Davidian, Zhang and Laber 2012). Splits that add little are then pruned. The
    tree is grown here because importing scikit-learn takes longer than most fits do.
    """
    weights = np.ones(len(gains)) if counts is None else counts
    gains = (gains - gains.mean(axis=1, keepdims=True)) * weights[:, None]
    ordered = np.sort(gains, axis=1)
    stakes, least = ordered[:, -1] - ordered[:, 0], _LEAST_GAIN * ordered[:, -1].sum()

    def leaf(rows: np.ndarray) -> tuple[Tree, float]:
        totals = gains[rows].sum(axis=0)
        action = int(totals.argmax()) if totals.max() > totals[-1] else -1
        return Tree(action, share=float(weights @ rows / (weights.sum() or 1))), totals.max()

    candidates = list(_candidates(columns, kinds)) if stakes.any() else []
    if not candidates:
        return leaf(np.ones(len(gains), bool))[0]
    ranks = [np.unique(values, return_inverse=True) for _, values in candidates]
    labels = np.unique(gains.argmax(axis=1), return_inverse=True)[1]

    def grown(rows: np.ndarray, depth: int) -> tuple[Tree, float]:
        whole, own = leaf(rows), np.flatnonzero(rows & (stakes > 0))
        if depth == DEPTH or len(np.unique(labels[own])) < 2:
            return whole
        weighted = labels[own], stakes[own], _LEAST_LEAF * stakes.sum()
        purities, cuts = zip(*(_best_cut(rank[own], *weighted) for _, rank in ranks), strict=True)
        if not purities[best := int(np.argmax(purities))]:
            return whole
        (question, values), distinct = candidates[best], ranks[best][0]
        if question.kind == "at least":
            value = _rounded(distinct[cuts[best]], distinct, values)
            lacking = values[np.isnan(columns[question.column])]
            question = question._replace(value=value, if_missing=bool((lacking >= value).any()))
        answers = question.ask(columns)
        yes, gain_yes = grown(rows & answers, depth + 1)
        no, gain_no = grown(rows & ~answers, depth + 1)
        if gain_yes + gain_no <= whole[1] + least:
            return whole
        return Tree(question=question, branches=(yes, no)), gain_yes + gain_no

    return grown(np.ones(len(gains), bool), 0)[0]


def _best_cut(
    ranks: np.ndarray, labels: np.ndarray, weights: np.ndarray, least: float
) -> tuple[float, int]:
    """The Gini purity of the best split, or 0 if there is none, and the least rank above it.

    Each side must have the `least` weight.
    """
    occurs, count = np.bincount(ranks) > 0, labels.max() + 1
    present, places = np.flatnonzero(occurs), occurs.cumsum()[ranks] - 1
    table = np.bincount(labels * len(present) + places, weights, count * len(present))
    below = table.reshape(count, -1).cumsum(axis=1)
    sides = np.array([below, below[:, -1:] - below])
    sizes = sides.sum(axis=1)
    purity = ((sides**2).sum(axis=1) / np.maximum(sizes, least)).sum(axis=0)
    purity *= (sizes >= least).all(axis=0)
    best = int(purity.argmax())
    return float(purity[best]), int(present[best : best + 2].mean()) + 1


def _candidates(
    columns: Sequence[np.ndarray], kinds: Sequence[Column]
) -> Iterator[tuple[Question, np.ndarray]]:
    """What may be asked, each with numbers to split on. A missing number goes with the median."""
    steps = [values for values, kind in zip(columns, kinds, strict=True) if kind == STEP]
    for at, (values, kind) in enumerate(zip(columns, kinds, strict=True)):
        seen = values[~np.isnan(values)]
        if len(seen) and kind.levels is None:
            yield Question(at, "at least"), np.nan_to_num(values, nan=float(np.median(seen)))
        elif len(seen):
            codes, sizes = np.unique(seen, return_counts=True)
            for code in codes[np.argsort(-sizes, kind="stable")[:_MOST_LEVELS]].tolist():
                yield Question(at, "is", code), values == code
        is_missing = np.isnan(values)
        # What is missing only because it is not yet known is better asked as the step.
        is_later = any(np.all(x[is_missing].max(initial=-1) < x[~is_missing]) for x in steps)
        if 0 < len(seen) < len(values) and not is_later:
            yield Question(at, "missing"), is_missing


def _rounded(threshold: float, distinct: np.ndarray, values: np.ndarray) -> float:
    """Thresholds are rounded before a rule is valued, so that the value is that of the text."""
    if len(distinct) <= _FEW_VALUES and float(f"{threshold:.6g}") == threshold:
        return float(threshold)
    spread = np.ptp(np.quantile(values, [0.25, 0.75])) or values.std()
    return round(float(threshold), 1 - math.floor(math.log10(spread))) + 0.0


def changes_if_shuffled(
    choose: Callable[[list[np.ndarray]], np.ndarray],
    columns: list[np.ndarray],
    shuffled: list[np.ndarray],
) -> np.ndarray:
    """`[column]`: the share of rows whose action changes if that column alone is shuffled."""
    chosen = choose(columns)
    changed = ([*columns[:at], one, *columns[at + 1 :]] for at, one in enumerate(shuffled))
    return np.array([np.mean(choose(others) != chosen) for others in changed])


def as_shares(columns: Sequence[Column], losses: np.ndarray) -> dict[str, float]:
    """Each column's share of the losses from shuffling it, with the largest first."""
    shares = losses / (losses.sum() or 1)
    order = np.argsort(-shares, kind="stable")
    return {columns[at].name: float(shares[at]) for at in order if shares[at] >= 0.005}


@dataclass(frozen=True, repr=False)
class Rule:
    """A small decision tree that stands in for the learned policy. It prints as text.

    It was chosen from the log, so its numbers come from trees that were grown without the rows
    that judge them. Where its action is not allowed, it leaves the choice to current practice.

    Attributes:
        tree: nested dicts. A node has a `question`, `yes` and `no`. A leaf has its `share` of the
            decisions and an `action`, which is None for current practice.
        value, gain, verdict, withheld: as for the learned policy; see `Fit`.

    Example:
        >>> import posterity as po
        >>> rule = po.fit(po.example_log(), po.Discounted(0.9), draws=0).rule
        >>> rule.verdict, rule.text.startswith("if state is")
        ('better', True)
    """

    tree: dict[str, Any]
    value: Interval | None
    gain: Interval | None
    verdict: str
    withheld: dict[str, str]

    @property
    def text(self) -> str:
        """The tree as nested ifs."""
        return "\n".join(_lines(self.tree))

    def to_dict(self) -> dict[str, Any]:
        """As plain data."""
        numbers = {"value": self.value, "gain": self.gain}
        plain = {name: found and found._asdict() for name, found in numbers.items()}
        return {"text": self.text} | vars(self) | plain

    def __repr__(self) -> str:
        from posterity.report.wording import rule_value

        return f"{self.text}\n{rule_value(self.to_dict())}"


def _lines(node: dict[str, Any]) -> list[str]:
    if "question" not in node:
        return ["current practice" if node["action"] is None else node["action"]]
    yes, no = (["    " + line for line in _lines(node[answer])] for answer in ("yes", "no"))
    return [f"if {node['question']}:", *yes, "else:", *no]
