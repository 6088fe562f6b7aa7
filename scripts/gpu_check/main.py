"""Checks and times the engine on a GPU, goes on after a failure, and writes one report."""

import argparse
import math
import os
import sys
import tempfile
import time
from pathlib import Path

# The peers get the allocator that the engine uses.
os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")

import checks
import parity
import paths
import peft
import ranks
import speed
import torch
import transformers
from host import Host, use_bundled_libraries
from schedule import Checks, Report, run_all
from support.programs import ROOT

PARTS = checks.PARTS | paths.PARTS | parity.PARTS | ranks.PARTS | speed.PARTS
DEFAULT_PARTS = "kernels,paths,parity,exact,runtime,ranks,speed,races"
GPU_MINUTES = 9  # With Python's start, that is under ten.


def choose(parts: dict[str, Checks], wanted: list[str]) -> Checks:
    return {
        f"{part}/{name}": check
        for part, members in parts.items()
        for name, check in members.items()
        if part in wanted or f"{part}/{name}" in wanted
    }


def describe_host(on_gpu: bool) -> str:
    device = torch.cuda.get_device_name() if on_gpu else "the CPU, with small shapes and no speed targets"
    commit = ROOT / "commit"
    version = commit.read_text().strip() if commit.exists() else "from the working tree"
    libraries = ", ".join(f"{module.__name__} {module.__version__}" for module in (torch, transformers, peft))
    return f"Braise {version} on {device}; {libraries}"


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="rehearse on the CPU, with small shapes")
    parser.add_argument(
        "--only",
        default=DEFAULT_PARTS,
        metavar="PART,...",
        help=f"of {', '.join(PARTS)}, or PART/CHECK (default: {DEFAULT_PARTS})",
    )
    parser.add_argument(
        "--minutes",
        type=float,
        help=f"stop after so long; 0: never (default: {GPU_MINUTES}, or 0 with --cpu)",
    )
    parser.add_argument("--report", type=Path, default=Path("results/gpu-check.txt"), metavar="FILE")
    options = parser.parse_args()
    if unknown := [name for name in options.only.split(",") if not choose(PARTS, [name])]:
        parser.error(
            f"no part or check is named {unknown[0]!r}; there are {', '.join(choose(PARTS, [*PARTS]))}"
        )
    if options.minutes is None:
        options.minutes = 0 if options.cpu else GPU_MINUTES
    if not options.minutes >= 0:
        parser.error(f"--minutes must be 0 or more, not {options.minutes}")
    if not options.cpu and not torch.cuda.is_available():
        parser.error(
            f"the PyTorch of {sys.executable} sees no GPU; set PYTHON to one that does, or pass --cpu"
        )
    return options


def main() -> int:
    start = time.monotonic()
    options = read_options()
    use_bundled_libraries()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1 if options.cpu else 4)
    report = Report(options.report)
    report.write(describe_host(not options.cpu))

    wanted = choose(PARTS, options.only.split(","))
    # Compiling ahead gains only while there are other checks to run beside it.
    timed = [key for key in speed.PREPARATIONS if f"speed/{key}" in wanted]
    ahead = choose(
        {"prepare": speed.PREPARATIONS},
        [f"prepare/{key}" for key in timed if len(wanted) > 1 and not options.cpu],
    )
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as scratch:
        host = Host(not options.cpu, Path(scratch), start + (options.minutes * 60 or math.inf))
        run_all(host, report, ahead | wanted, start)

    left = [name for name in wanted if name not in report.passed + report.failed]
    outcomes = [f"failed: {', '.join(report.failed)}"] if report.failed else []
    if left:
        outcomes.append(f"out of time; the rest is --only {','.join(left)}")
    done = len(wanted) - len(left)
    report.write(f"{done} checks in {time.monotonic() - start:.0f} s; {'; '.join(outcomes) or 'all passed'}")
    return 1 if outcomes else 0


if __name__ == "__main__":
    sys.exit(main())
