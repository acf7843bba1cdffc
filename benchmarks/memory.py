"""The estimate of a comparison's memory beside its peak resident size, each in a new process."""

import resource
import subprocess
import sys

import posterity as po
from posterity.agents.footprint import problem_size
from posterity.experiments.runs import comparison_spec, curves_size

JOBS = 2
CASES = [
    ("random:states=2000,actions=10", "psrl", {"steps": 1000, "runs": 3}),
    ("random:states=800,actions=10,concentration=1", "psrl", {"steps": 100, "runs": 3}),
    ("riverswim:states=1000", "ucrl2", {"steps": 10, "runs": 2}),
    ("riverswim", "psrl", {"steps": 4000, "runs": 1500, "checkpoints": 4000}),
]


def peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6  # on Linux


def measure(env: str, agent: str, options: dict) -> None:
    po.compare("riverswim:states=40", agent, steps=1, runs=1).to_dict()
    idle = peak()
    po.compare(env, agent, jobs=JOBS, **options).to_dict()
    most = peak()
    spec = comparison_spec(env, agent, None, **options)
    running = curves_size([spec]) + spec.memory.shared + JOBS * spec.memory.per_run[0]
    problem = problem_size(spec.source.problem(0).mdp, spec.metadata.objective)
    estimate = max(running, problem.peak) / 1e6
    print(f"{env}, {agent}: {estimate:.0f} MB estimated, {most - idle:.0f} used, {most:.0f} in all")


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(*CASES[int(sys.argv[1])])
    else:
        for case in range(len(CASES)):
            subprocess.run([sys.executable, __file__, str(case)], check=True)
