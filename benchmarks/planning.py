"""Large known models, beside Storm and mdpsolver, in CPU seconds on one thread.

    make peers
    python benchmarks/planning.py --peer-python .peers/planning/bin/python [--shuffle] [--only NAME]

Our time includes building the `MDP`, and is the best of three. A peer's is one run with its default
method and tolerance, and leaves out building its model.
"""

import os

os.environ.update(OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1", OMP_NUM_THREADS="1")

import argparse
import json
import math
import re
import statistics
import subprocess
import time
from pathlib import Path

from planning_models import CASES, made

import posterity as po

OBJECTIVES = {"average": po.AverageReward(), "until-terminal": po.UntilTerminal()}


def ours(case: str, shuffle: bool) -> tuple[float, float]:
    """The time, and the first state's value."""
    model, name = made(case, shuffle)
    objective, times = OBJECTIVES.get(name) or po.Discounted(name), []
    for _ in range(3):
        began = time.process_time()
        mdp = po.MDP(model.transitions, model.rewards, terminal=model.terminal)
        value = po.solve(mdp, objective, jobs=1, progress=False).value
        times.append(time.process_time() - began)
    return min(times), value


def theirs(peer: str, case: str, options: argparse.Namespace) -> tuple[float, float]:
    """Likewise. The time is ∞ if the peer has no such objective, or does not finish."""
    if peer == "mdpsolver" and "until terminal" in case:
        return math.inf, math.nan
    script = Path(__file__).with_name("planning_peers.py")
    command = [options.peer_python, script, peer, case, "shuffled" if options.shuffle else "given"]
    try:
        run = subprocess.run(command, capture_output=True, check=True, timeout=options.timeout)
    except subprocess.TimeoutExpired:
        return math.inf, math.nan
    return json.loads(run.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", help="without it, no peer runs")
    parser.add_argument("--peers", nargs="+", default=["storm", "mdpsolver"])
    parser.add_argument("--timeout", type=float, default=120, help="seconds, for a peer")
    parser.add_argument("--shuffle", action="store_true", help="number the states at random")
    parser.add_argument("--only", default="", help="a pattern for the names of cases")
    options = parser.parse_args()
    peers, ratios = options.peers if options.peer_python else [], []
    print("| Case | posterity |", *(f"{peer} |" for peer in peers), "Ratio | Storm's error |")
    for case in filter(re.compile(options.only).search, CASES):
        seconds, value = ours(case, options.shuffle)
        results = {peer: theirs(peer, case, options) for peer in peers}
        ratio = min((each for each, _ in results.values()), default=math.inf) / seconds
        ratios += [ratio] * math.isfinite(ratio)
        error = abs(results.get("storm", (0, math.nan))[1] / value - 1)
        times = " | ".join(f"{each:.2f}" for each in (seconds, *(t for t, _ in results.values())))
        print(f"| {case} | {times} | {ratio:.1f}× | {error:.0e} |", flush=True)
    if ratios:
        print(f"Geometric mean of the ratios: {statistics.geometric_mean(ratios):.1f}×")


if __name__ == "__main__":
    main()
