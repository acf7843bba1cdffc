"""One peer's solve of one large model on one thread: its CPU seconds, and the first state's value.

`planning.py` runs this with a Python that has `stormpy` 2.0 and `mdpsolver` 0.10. The time leaves
out the building of the peer's model. For average reward, mdpsolver's value is not the gain.
"""

import json
import sys
import time

import numpy as np
from planning_models import Model, made
from scipy import sparse


def storm(model: Model, objective: float | str) -> tuple[float, float]:
    """Storm minimises costs that are not negative, and takes a discount as a way to stop."""
    import stormpy
    from stormpy import datastructures, models

    (states, actions), top = model.rewards.shape, model.rewards.max()
    rows, costs = model.transitions, (top - model.rewards).ravel()
    groups, goal = list(range(0, states * actions, actions)), model.terminal
    if isinstance(objective, float):
        stop = np.full((states * actions, 1), 1 - objective)
        rows = sparse.bmat([[objective * rows, stop], [None, np.ones((1, 1))]], "csr")
        costs, groups, goal = np.append(costs, 0), [*groups, states * actions], (states,)
    entries = rows.tocoo()
    builder = datastructures.SparseMatrixBuilder(
        has_custom_row_grouping=True, force_dimensions=False
    )
    builder.add_next_values(
        entries.row.tolist(), entries.col.tolist(), entries.data.tolist(), groups
    )
    labels = models.StateLabeling(len(groups))
    for label, members in (("init", (0,)), ("goal", goal)):
        labels.add_label(label)
        for state in members:
            labels.add_label_to_state(label, state)
    rewards = {"": models.SparseRewardModel(optional_state_action_reward_vector=costs.tolist())}
    mdp = models.SparseMdp(models.SparseModelComponents(builder.build(), labels, rewards))
    query = "Rmin=? [LRA]" if objective == "average" else 'Rmin=? [F "goal"]'
    formula = stormpy.parse_properties(query)[0]
    began = time.process_time()
    cost = stormpy.model_checking(mdp, formula).get_value(0)
    scale = 1 / (1 - objective) if isinstance(objective, float) else 1
    return time.process_time() - began, top * scale - float(cost)


def mdpsolver(model: Model, objective: float | str) -> tuple[float, float]:
    import mdpsolver

    rows, (states, actions) = model.transitions, model.rewards.shape

    def nested(flat: np.ndarray) -> list:
        parts = [part.tolist() for part in np.split(flat, rows.indptr[1:-1])]
        return [parts[state * actions : (state + 1) * actions] for state in range(states)]

    solver = mdpsolver.model()
    solver.mdp(
        objective if objective != "average" else 0.99,
        model.rewards.tolist(),
        tranMatProbs=nested(rows.data),
        tranMatColumns=nested(rows.indices),
    )
    began = time.process_time()
    solver.solve(
        update="standard",
        criterion="average" if objective == "average" else "discounted",
        parallel=False,
    )
    return time.process_time() - began, solver.getValue(0)


if __name__ == "__main__":
    peer, case, order = sys.argv[1:]
    print(
        json.dumps({"storm": storm, "mdpsolver": mdpsolver}[peer](*made(case, order == "shuffled")))
    )
