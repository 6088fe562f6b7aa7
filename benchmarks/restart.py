"""Times the way from a killed rank to the next finished step. See docs/failures.md.

The exit status is 1 if the slowest of the restarts takes 5 s or more.
"""

import argparse
import json
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

from watched_run import RANKS, Agent, send, write_inputs

GOAL_SECONDS = 5
SMALL_MODEL = [
    "model.num_hidden_layers=4",
    "model.hidden_size=128",
    "model.num_attention_heads=4",
    "model.intermediate_size=384",
    "model.max_context_width=128",
]


def time_restart(agent: Agent, victim: int) -> float:
    agent.expect("Saved step")
    ranks = agent.ranks()
    since, began = len(agent.lines), time.monotonic()
    send(ranks[victim], signal.SIGKILL)
    agent.expect("  loss ", agent.expect("Resuming after step", since))
    return time.monotonic() - began


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=12)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_inputs(Path(folder))
        agent = Agent(Path(folder), *SMALL_MODEL)
        try:
            seconds = [time_restart(agent, number % RANKS) for number in range(options.kills)]
        finally:
            agent.process.terminate()
            agent.end()
    report = {"ranks": RANKS, "median_seconds": statistics.median(seconds), "longest_seconds": max(seconds)}
    print(json.dumps(report, indent=2))
    return 0 if max(seconds) < GOAL_SECONDS else 1


if __name__ == "__main__":
    sys.exit(main())
