"""Commands with nothing compiled, and again once compiled: `python benchmarks/first_runs.py`."""

import os
import tempfile

from processes import measure_process

COMMANDS = (
    "--help",
    "solve FrozenLake-v1 --until-terminal",
    "fit example --discount 0.9",
    "compare riverswim --agents psrl",
    "compare riverswim --agents default,psrl,ucrl2",
)


def main() -> None:
    print("| Command | The first time | Later |\n|---|--:|--:|")
    for command in COMMANDS:
        with tempfile.TemporaryDirectory() as os.environ["POSTERITY_CACHE"]:
            runs = [measure_process(["-m", "posterity", *command.split()]) for _ in range(2)]
        times = " | ".join(f"{processor:.2g} s" for _, processor, _ in runs)
        print(f"| `posterity {command}` | {times} |", flush=True)


if __name__ == "__main__":
    main()
