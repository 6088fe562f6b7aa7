"""An endless run of a tiny model on four ranks, to be watched and disturbed."""

import contextlib
import os
import subprocess
import threading
import time
from collections.abc import Callable
from pathlib import Path

from programs import BRAISE

RANKS = 4
PATIENCE_SECONDS = 600
RECIPE = f"""
run: {{max_restarts: 100}}
trainer: {{accelerator: cpu, precision: 32, devices: {RANKS}, max_steps: 1000000, log_every_n_steps: 1}}
exp_manager:
  create_tensorboard_logger: false
  checkpoint_callback_params: {{every_n_train_steps: 2, save_top_k: 3}}
model:
  num_hidden_layers: 1
  hidden_size: 16
  num_attention_heads: 2
  intermediate_size: 32
  max_context_width: 16
  train_batch_size: 1
  lr_decay_iters: 2000
  optim: {{lr: 1e-2, sched: {{warmup_steps: 10}}}}
  data: {{train_dir: text.txt, tokenizer_name: bytes}}
"""


def write_inputs(folder: Path) -> None:
    """About fifty rows, so that a run crosses many epochs."""
    (folder / "recipe.yaml").write_text(RECIPE)
    (folder / "text.txt").write_text(" ".join(str(number**3) for number in range(120)))


def wait_until(condition: Callable[[], object], what: str, pause: float = 0.02) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited in vain for {what}")
        time.sleep(pause)


def process_state(process: int) -> str:
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(") ")[2][0]
    except (FileNotFoundError, ProcessLookupError):
        return "Z"


def send(process: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(process, number)


class Agent:
    """One `braise run`, and what it has said."""

    def __init__(self, folder: Path, *overrides: str) -> None:
        self.process = subprocess.Popen(
            [str(BRAISE), "run", "recipe.yaml", *overrides],
            cwd=folder,
            env={**os.environ, "OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.lines: list[str] = []
        self.reader = threading.Thread(target=self.read, daemon=True)
        self.reader.start()

    def read(self) -> None:
        for line in self.process.stdout or []:
            self.lines.append(line)

    def expect(self, text: str, since: int | None = None) -> int:
        """Waits for a line with `text`, by default a new one. Returns the number of the line after it."""
        position = len(self.lines) if since is None else since

        def arrived() -> bool:
            nonlocal position
            ended = not self.reader.is_alive()
            for line in self.lines[position:]:
                position += 1
                if text in line:
                    return True
            if ended:
                raise RuntimeError(f"the run ended before saying {text!r}:\n{''.join(self.lines[-30:])}")
            return False

        wait_until(arrived, repr(text), 0.005)
        return position

    def ranks(self) -> list[int]:
        """Waits until all are there."""
        found: list[int] = []

        def complete() -> bool:
            words = Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children").read_text().split()
            found[:] = [int(word) for word in words if process_state(int(word)) != "Z"]
            return len(found) == RANKS

        wait_until(complete, "the ranks")
        return found

    def end(self) -> int:
        status = self.process.wait(PATIENCE_SECONDS)
        self.reader.join()
        return status
