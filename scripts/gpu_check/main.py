"""Checks and times the engine on a GPU, goes on after a failure, and writes one report."""

import argparse
import os
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# The peers get the allocator that the engine uses.
os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")

import checks
import peft
import speed
import torch
import transformers
from host import Failure, Host, use_bundled_libraries
from support.programs import ROOT

DEFAULT_PARTS = "kernels,parity,exact,runtime,speed"


class Report:
    """Goes to stdout and to the file as it grows, so that a run that is cut short still leaves one."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.failed: list[str] = []
        self.count = 0
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("")

    def write(self, text: str) -> None:
        print(text, flush=True)
        with self.path.open("a") as file:
            print(text, file=file)

    def run(self, host: Host, name: str, check: checks.Check) -> None:
        with host.turn:
            start = time.monotonic()
            try:
                verdict, text = "ok", check(host, name)
            except Exception as error:
                verdict, text = "FAILED", str(error) if isinstance(error, Failure) else traceback.format_exc()
                self.failed.append(name)
            self.count += 1
            text = text.strip().replace("\n", "\n    ")
            self.write(f"{verdict} {name} ({time.monotonic() - start:.0f} s): {text}")


def choose(parts: dict[str, dict[str, checks.Check]], wanted: list[str]) -> dict[str, checks.Check]:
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


def main() -> int:
    parts = checks.PARTS | speed.PARTS
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="rehearse on the CPU, with small shapes")
    parser.add_argument(
        "--only",
        default=DEFAULT_PARTS,
        metavar="PART,...",
        help=f"of {', '.join(parts)}, or PART/CHECK (default: {DEFAULT_PARTS})",
    )
    parser.add_argument("--report", type=Path, default=Path("results/gpu-check.txt"), metavar="FILE")
    options = parser.parse_args()
    wanted = options.only.split(",")
    if unknown := [name for name in wanted if not choose(parts, [name])]:
        parser.error(
            f"no part or check is named {unknown[0]!r}; there are {', '.join(choose(parts, [*parts]))}"
        )
    if not options.cpu and not torch.cuda.is_available():
        parser.error(
            f"the PyTorch of {sys.executable} sees no GPU; set PYTHON to one that does, or pass --cpu"
        )

    use_bundled_libraries()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1 if options.cpu else 4)
    report = Report(options.report)
    report.write(describe_host(not options.cpu))
    side_by_side, alone = choose(checks.PARTS, wanted), choose(speed.PARTS, wanted)
    if "speed/1b" in alone:
        side_by_side = choose({"prepare": speed.PREPARATIONS}, ["prepare"]) | side_by_side

    start = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as scratch:
        host = Host(on_gpu=not options.cpu, scratch=Path(scratch))
        with ThreadPoolExecutor(min(12, len(os.sched_getaffinity(0)))) as pool:
            list(pool.map(lambda item: report.run(host, *item), side_by_side.items()))
        for name, check in alone.items():
            report.run(host, name, check)
    outcome = f"failed: {', '.join(report.failed)}" if report.failed else "all passed"
    report.write(f"{report.count} checks in {time.monotonic() - start:.0f} s; {outcome}")
    return 1 if report.failed else 0


if __name__ == "__main__":
    sys.exit(main())
