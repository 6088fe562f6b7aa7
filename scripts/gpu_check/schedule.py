"""Runs checks in the order that answers the most in little time, and writes the report as it goes."""

import os
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from host import Check, Failure, Host, OutOfTime

Checks = dict[str, Check]


@dataclass(frozen=True)
class Stage:
    parts: tuple[str, ...]
    at_once: int
    # The share of the time by which its last check must start. What is left then waits for the later stages,
    # so that hangs in one stage cannot cost the answers of the next.
    until: float = 1


# Results come first, since the speed of wrong results is worth nothing. Timings need the GPU to themselves,
# and ranks nearly so: their kernels wait for each other, and every other process makes that wait longer.
STAGES = [
    Stage(("prepare", "kernels", "paths", "parity", "exact", "runtime"), at_once=14, until=0.3),
    Stage(("ranks",), at_once=3, until=0.45),
    Stage(("speed", "races", "profile", "memory", "sanitizer"), at_once=1),
]


class Report:
    """Goes to stdout and to the file as it grows, so that a run that is cut short still leaves one."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.passed: list[str] = []
        self.failed: list[str] = []
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("")

    def write(self, text: str) -> None:
        print(text, flush=True)
        with self.path.open("a") as file:
            print(text, file=file)

    def run(self, host: Host, name: str, check: Check) -> None:
        start = time.monotonic()
        try:
            verdict, text = "ok", check(host, name)
            self.passed.append(name)
        except OutOfTime as error:
            verdict, text = "CUT SHORT", str(error)
        except Exception as error:
            verdict, text = "FAILED", str(error) if isinstance(error, Failure) else traceback.format_exc()
            self.failed.append(name)
        text = text.strip().replace("\n", "\n    ")
        self.write(f"{verdict} {name} ({time.monotonic() - start:.0f} s): {text}")


def run_stage(host: Host, report: Report, waiting: Checks, stage: Stage, last_start: float) -> None:
    """Takes each check that it starts out of `waiting`."""

    def run(name: str) -> None:
        with host.turn:
            if time.monotonic() < last_start:
                report.run(host, name, waiting.pop(name))

    names = [name for part in stage.parts for name in waiting if name.startswith(f"{part}/")]
    with ThreadPoolExecutor(min(stage.at_once, len(os.sched_getaffinity(0)))) as pool:
        list(pool.map(run, names))


def run_all(host: Host, report: Report, checks: Checks, start: float) -> None:
    waiting = dict(checks)
    for stage in STAGES:
        run_stage(host, report, waiting, stage, start + stage.until * (host.deadline - start))
    for stage in STAGES:
        run_stage(host, report, waiting, stage, host.deadline)
