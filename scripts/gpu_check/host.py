"""The machine under test, and runs of the engine on it."""

import importlib.util
import json
import os
import subprocess
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from support.programs import BIN, ROOT, json_lines
from support.runs import Run

COMMAND_SECONDS = 240


class Failure(Exception):
    """A check's verdict, as opposed to a fault in the check."""


def require(condition: bool, message: str) -> str:
    """Returns the message, which states what was measured, so that a pass can report it too."""
    if not condition:
        raise Failure(message)
    return message


def use_bundled_libraries() -> None:
    """A bundle's programs link to the libraries beside them, and to those of this interpreter's PyTorch."""
    bundled = ROOT / "build" / "lib"
    torch = importlib.util.find_spec("torch")
    if (ROOT / "commit").exists() and torch and torch.origin:
        package = Path(torch.origin).parent
        folders = [bundled, package / "lib", *package.parent.glob("nvidia/*/lib")]
        inherited = os.environ.get("LD_LIBRARY_PATH", "").split(":")
        os.environ["LD_LIBRARY_PATH"] = ":".join(filter(None, [*map(str, folders), *inherited]))


@dataclass
class Host:
    on_gpu: bool
    scratch: Path
    # Checks run side by side, but transformers and torch's seed are not safe in threads. So a check holds
    # this lock except while it waits for a program.
    turn: threading.Lock = field(default_factory=threading.Lock)

    @property
    def device(self) -> str:
        return "cuda" if self.on_gpu else "cpu"

    def execute(
        self, *words: object, status: int = 0, env: Mapping[str, str] | None = None
    ) -> subprocess.CompletedProcess[str]:
        command = [str(word) for word in words]
        environment = {**os.environ, "OMP_NUM_THREADS": "2" if self.on_gpu else "1", **(env or {})}
        self.turn.release()
        try:
            result = subprocess.run(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=COMMAND_SECONDS,
            )
        finally:
            self.turn.acquire()
        output = (result.stdout[-3000:] + result.stderr[-3000:]).strip()
        require(result.returncode == status, f"{command[0]} ended with status {result.returncode}:\n{output}")
        return result


def merged(*layers: Mapping[str, Any]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            both_nested = isinstance(value, dict) and isinstance(result.get(key), dict)
            result[key] = merged(result[key], value) if both_nested else value
    return result


class EngineRun(Run):  # type: ignore[misc]
    """The tests' view of a run's folder, filled by the engine alone from layers of job.json."""

    def __init__(self, host: Host, name: str, *layers: Mapping[str, Any]) -> None:
        self.host = host
        self.folder = host.scratch / name
        self.folder.mkdir(parents=True)
        self.braise = SimpleNamespace(folder=self.folder)
        place = {
            "name": name,
            "compute": {"accelerator": "gpu" if host.on_gpu else "cpu", "recompute": "none"},
            "checkpoint": {"dir": str(self.folder / "checkpoints"), "export_last": False},
            "output": {"run_dir": str(self.folder)},
        }
        self.settings = merged(place, *layers)
        self.events: Sequence[dict[str, Any]] = []

    def train(self, status: int = 0, **changes: Any) -> "EngineRun":
        self.job_path.write_text(json.dumps(merged(self.settings, changes)))
        result = self.host.execute(BIN / "braise-engine", "train", self.job_path, status=status)
        self.events = json_lines(result.stdout)
        return self

    def trace(self) -> list[dict[str, Any]]:
        events = json.loads((self.folder / "trace.json").read_text())["traceEvents"]
        return [event for event in events if event.get("ph") == "X"]
