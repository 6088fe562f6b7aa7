"""Times several trainers against each other on a machine whose speed drifts.

They run in turns of half a second, each stopped during the others', and begin each step together. So all meet
the same noise, and each has the whole machine while its clock runs.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from watched_run import send

TURN_SECONDS = 0.5
POLL_SECONDS = 0.01


def family(process: int) -> list[int]:
    """A process and its descendants."""
    found = [process]
    with contextlib.suppress(OSError):
        for children in Path(f"/proc/{process}/task").glob("*/children"):
            for child in children.read_text().split():
                found += family(int(child))
    return found


@dataclass
class Trainer:
    """Commands that train together, and add a line to `metrics` after each step."""

    commands: list[list[str]]
    threads: int
    metrics: Path
    log: Path
    # The trainer's own clock, and its reading at the end of each step.
    seconds: float = 0
    step_ends: list[float] = field(default_factory=list)
    running: list[subprocess.Popen[bytes]] = field(default_factory=list)
    peaks: dict[int, int] = field(default_factory=dict)
    largest_peak: int = 0

    def step_seconds(self) -> list[float]:
        """Of all steps but the first, which includes starting."""
        return [end - start for start, end in pairwise(self.step_ends)]

    def peak_bytes(self) -> int:
        """Summed over processes. What an exit reports misses no late peak, but covers only the largest."""
        *others, largest = sorted(self.peaks.values()) or [0]
        return max(largest, self.largest_peak) + sum(others)

    def start(self) -> None:
        threads = {"OMP_NUM_THREADS": str(self.threads), "MKL_NUM_THREADS": str(self.threads)}
        with self.log.open("w") as log:
            for command in self.commands:
                self.running.append(
                    subprocess.Popen(command, env=os.environ | threads, stdout=log, stderr=log)
                )

    def members(self) -> list[int]:
        return [member for process in self.running for member in family(process.pid)]

    def signal(self, number: int) -> None:
        for member in self.members():
            send(member, number)

    def take_turn(self, limit: float) -> None:
        """Runs for `limit` seconds, or to the end of a step."""
        steps, before = len(self.step_ends), self.seconds
        began = time.perf_counter()
        self.signal(signal.SIGCONT)
        while self.running and len(self.step_ends) == steps and self.seconds < before + limit:
            time.sleep(POLL_SECONDS)
            self.reap()
            self.seconds = before + time.perf_counter() - began
            lines = self.metrics.read_bytes().count(b"\n") if self.metrics.exists() else 0
            self.step_ends += [self.seconds] * (lines - steps)
        self.signal(signal.SIGSTOP)
        self.note_peaks()

    def note_peaks(self) -> None:
        for member in self.members():
            with contextlib.suppress(OSError):
                for line in Path(f"/proc/{member}/status").read_text().splitlines():
                    if line.startswith("VmHWM:"):
                        self.peaks[member] = int(line.split()[1]) * 1024

    def reap(self) -> None:
        for process in list(self.running):
            ended, status, usage = os.wait4(process.pid, os.WNOHANG)
            if not ended:
                continue
            self.running.remove(process)
            self.largest_peak = max(self.largest_peak, usage.ru_maxrss * 1024)
            process.returncode = os.waitstatus_to_exitcode(status)
            if process.returncode != 0:
                sys.exit(f"{process.args!r} ended with status {process.returncode}:\n{self.log.read_text()}")


def run_in_turns(*trainers: Trainer) -> None:
    try:
        for trainer in trainers:
            trainer.start()
            trainer.take_turn(limit=float("inf"))
        while unfinished := [trainer for trainer in trainers if trainer.running]:
            step = min(len(trainer.step_ends) for trainer in unfinished)
            for trainer in unfinished:
                if len(trainer.step_ends) == step:
                    trainer.take_turn(TURN_SECONDS)
    finally:
        for trainer in trainers:
            trainer.signal(signal.SIGKILL)
