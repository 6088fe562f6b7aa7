"""The machine under test, and runs of the engine on it."""

import importlib.util
import json
import math
import os
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from support.programs import BIN, ROOT
from support.runs import Run

Json = dict[str, Any]

COMMAND_SECONDS = 240
# Checks of results turn the fast paths off unless they name one, so that no race decides what they check.
NO_FAST_PATHS = dict.fromkeys(
    ["ragged_attention", "fused_lora", "fused_experts", "fused_fp8", "onednn"], False
)
# NCCL refuses two ranks on one GPU only if it takes them for one host. Given a host id each, they talk
# through sockets on loopback. They take turns on the GPU, so their kernels are kept small.
SHARED_GPU = {
    "LOCAL_RANK": "0",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NET_PLUGIN": "none",
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_RAS_ENABLE": "0",
    "NCCL_MAX_CTAS": "2",
    "NCCL_DEBUG": "WARN",
    "OMP_NUM_THREADS": "1",
}


class Failure(Exception):
    """A check's verdict, as opposed to a fault in the check."""


class OutOfTime(Exception):
    """The time for all checks ran out during this one, which says nothing about it."""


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


def json_objects(output: str) -> list[Json]:
    """The JSON lines of a program's output, to which libraries may have added lines of their own."""
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]


@dataclass
class Command:
    words: Sequence[object]
    env: Mapping[str, str] = field(default_factory=dict)
    descriptors: Sequence[int] = ()
    input: Path = Path(os.devnull)


@dataclass
class Host:
    on_gpu: bool
    scratch: Path
    deadline: float = math.inf  # By time.monotonic().
    # Checks run side by side, but transformers and torch's seed are not safe in threads. So a check holds
    # this lock except while it waits.
    turn: threading.Lock = field(default_factory=threading.Lock)
    shared: dict[str, Future[Any]] = field(default_factory=dict)

    @property
    def device(self) -> str:
        return "cuda" if self.on_gpu else "cpu"

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self.turn.release()
        try:
            yield
        finally:
            self.turn.acquire()

    def once(self, key: str, make: Callable[[], Any]) -> Any:
        """The result of `make`, which only the first check to ask for this key calls."""
        if key not in self.shared:
            self.shared[key] = Future()
            try:
                self.shared[key].set_result(make())
            except Exception as error:
                self.shared[key].set_exception(error)
        with self.waiting():
            return self.shared[key].result()

    def execute(self, *words: object, status: int = 0, env: Mapping[str, str] | None = None) -> str:
        return self.execute_together([Command(words, env or {})], status)

    def execute_together(
        self, commands: list[Command], status: int = 0, seconds: float = COMMAND_SECONDS
    ) -> str:
        """Returns the first command's stdout. One that fails ends the others, which may be waiting for it."""
        # With a cache of its own, the engine races afresh and leaves no verdict behind.
        common = {"OMP_NUM_THREADS": "2" if self.on_gpu else "1", "BRAISE_CACHE": str(self.scratch / "cache")}
        limit = min(time.monotonic() + seconds, self.deadline)
        with self.waiting(), ExitStack() as stack:
            processes, logs = [], []
            for command in commands:
                out, err = (stack.enter_context(tempfile.TemporaryFile("w+", errors="replace")) for _ in "12")
                process = subprocess.Popen(
                    [str(word) for word in command.words],
                    env={**os.environ, **common, **command.env},
                    pass_fds=command.descriptors,
                    stdin=stack.enter_context(command.input.open()),
                    stdout=out,
                    stderr=err,
                )
                stack.callback(process.wait)
                stack.callback(process.kill)
                processes.append(process)
                logs.append((out, err))
            while True:
                codes = [process.poll() for process in processes]
                failed = any(code not in (None, status) for code in codes)
                if failed or None not in codes or time.monotonic() > limit:
                    break
                time.sleep(0.05)
            outputs = [
                [os.pread(log.fileno(), 1 << 30, 0).decode(errors="replace") for log in pair] for pair in logs
            ]
        if not failed and None not in codes:
            return outputs[0][0]
        if not failed and limit == self.deadline:
            raise OutOfTime
        lines = [] if failed else [f"stopped after {seconds:.0f} s"]
        for index, (command, code, texts) in enumerate(zip(commands, codes, outputs, strict=True)):
            who = f"rank {index}" if len(commands) > 1 else command.words[0]
            lines.append(f"{who} {'was still running' if code is None else f'ended with status {code}'}:")
            lines += [text[-3000 // len(commands) :].strip() for text in texts if text.strip()]
        raise Failure("\n".join(lines))


def merged(*layers: Mapping[str, Any]) -> Json:
    """Later layers win. An empty mapping replaces an earlier one instead of adding nothing to it."""
    result: Json = {}
    for layer in layers:
        for key, value in layer.items():
            both_nested = value and isinstance(value, dict) and isinstance(result.get(key), dict)
            result[key] = merged(result[key], value) if both_nested else value
    return result


class EngineRun(Run):  # type: ignore[misc]
    """The tests' view of a run's folder, filled by the engine alone from layers of job.json."""

    def __init__(self, host: Host, name: str, *layers: Mapping[str, Any]) -> None:
        self.host = host
        self.folder = host.scratch / name
        self.folder.mkdir(parents=True)
        self.braise = SimpleNamespace(folder=self.folder)
        accelerator = "gpu" if host.on_gpu else "cpu"
        place = {
            "name": name,
            "compute": {"accelerator": accelerator, "recompute": "none", "fast_paths": NO_FAST_PATHS},
            "checkpoint": {"dir": str(self.folder / "checkpoints"), "export_last": False},
            "output": {"run_dir": str(self.folder)},
        }
        self.settings = merged(place, *layers)
        self.events: Sequence[Json] = []
        self.input = Path(os.devnull)  # What an agent would send.

    def train(self, status: int = 0, seconds: float = COMMAND_SECONDS, **changes: Any) -> "EngineRun":
        """Each of the job's nodes is one rank, and all share this machine's device."""
        job = merged(self.settings, changes)
        self.job_path.write_text(json.dumps(job))
        words = [BIN / "braise-engine", "train", self.job_path]
        world = job.get("parallel", {}).get("nodes", 1)
        with ExitStack() as stack:
            commands = [Command(words, {"BRAISE_AGENT_SCORES": "1"}, input=self.input)]
            if world > 1:
                store = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
                commands = [rank_command(words, rank, world, store) for rank in range(world)]
            self.events = json_objects(self.host.execute_together(commands, status, seconds))
        return self

    @property
    def start(self) -> Json:
        return next(event for event in self.events if event["event"] == "start")

    def trace(self) -> list[Json]:
        events = json.loads((self.folder / "trace.json").read_text())["traceEvents"]
        return [event for event in events if event.get("ph") == "X"]


def rank_command(words: Sequence[object], rank: int, world: int, store: socket.socket) -> Command:
    address, port = store.getsockname()
    own = {
        "RANK": rank,
        "WORLD_SIZE": world,
        "MASTER_ADDR": address,
        "MASTER_PORT": port,
        "BRAISE_STORE_FD": store.fileno(),
        "NCCL_HOSTID": f"gpu-check-{port}-{rank}",
    }
    env = SHARED_GPU | {name: str(value) for name, value in own.items()}
    return Command(words, env, [store.fileno()] if rank == 0 else [])


Check = Callable[[Host, str], str]
