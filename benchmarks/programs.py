"""Runs the built programs."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

BRAISE = Path(os.environ.get("BRAISE_BIN", Path(__file__).resolve().parents[1] / "build" / "bin")) / "braise"
# A reward command whose score differs within every group, so that no backward pass is skipped.
VARIED_REWARD = """
import json, sys
for asked in map(json.loads, sys.stdin):
    print(json.dumps({"id": asked["id"], "reward": sum(asked["completion"].encode()) % 101}))
"""


def braise(folder: Path, *words: str, **variables: str) -> Any:
    """The JSON result of a command. A failure ends the benchmark with the command's messages."""
    command = [str(BRAISE), *words, "--json"]
    result = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True)
    if result.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{result.stderr}")
    return json.loads(result.stdout)


def peer_command(script: str) -> list[str]:
    """By default glibc hands a large tensor's pages back, and PyTorch then has to fault them in again."""
    heap = "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=40000000000:glibc.malloc.hugetlb=1"
    return ["env", f"GLIBC_TUNABLES={heap}", sys.executable, str(Path(__file__).parent / script)]


def read_lines(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def cpu_has_bf16() -> bool:
    return "avx512_bf16" in Path("/proc/cpuinfo").read_text().split()
