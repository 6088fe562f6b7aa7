"""How long training waits for a checkpoint of a 135M model and its optimizer. See docs/performance.md.

The exit status is 1 unless Braise stalls at most half as long as `async_save`, or 1.2x a plain memory copy.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from cpu import CONFIG
from programs import BRAISE, braise
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from transformers import LlamaConfig, LlamaForCausalLM

DIMENSIONS: dict[str, Any] = {**CONFIG, "num_hidden_layers": 30}
# Enough for one save to end before the next.
STEPS_BETWEEN_SAVES = 8


def braise_stalls(folder: Path, saves: int) -> list[float]:
    """Timed from outside: the gap between two steps' events, less the second step's own time."""
    recipe = {
        "trainer": {"accelerator": "cpu", "precision": 32, "max_steps": STEPS_BETWEEN_SAVES * saves + 1},
        "exp_manager": {
            "checkpoint_callback_params": {"every_n_train_steps": STEPS_BETWEEN_SAVES, "save_last": False},
            "export_full_model": {"save_last": False},
        },
        "model": {**DIMENSIONS, "train_batch_size": 1, "max_context_width": 64},
    }
    (folder / "saving.yaml").write_text(json.dumps(recipe))
    files = braise(folder, "run", "saving.yaml", "model.data.use_synthetic_data=true", "--dry-run")["files"]
    job = next(file for file in files if file.endswith("job.json"))
    stalls = []
    previous = 0.0
    with subprocess.Popen([f"{BRAISE}-engine", "train", job], stdout=subprocess.PIPE) as engine:
        for line in engine.stdout or []:
            now, event = time.perf_counter(), json.loads(line)
            if event["event"] != "step":
                continue
            if event["step"] > 1 and event["step"] % STEPS_BETWEEN_SAVES == 1:
                stalls.append(now - previous - event["step_seconds"])
            previous = now
    if engine.returncode != 0:
        sys.exit("the engine failed")
    return stalls


def time_calls(start: Callable[[], Any], count: int) -> list[float]:
    seconds = []
    for _ in range(count):
        began = time.perf_counter()
        rest = start()
        seconds.append(time.perf_counter() - began)
        if hasattr(rest, "result"):
            rest.result()
    return seconds


def peer_stalls(folder: Path, saves: int) -> dict[str, list[float]]:
    model = LlamaForCausalLM(LlamaConfig(**DIMENSIONS))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    # By parameter, so that the tied embedding is saved once, as Braise saves it.
    state = {
        name: {"weight": parameter.detach(), **optimizer.state[parameter]}
        for name, parameter in model.named_parameters()
    }
    # A stager that is kept reuses its buffers, which is the fastest that async_save gets without a GPU.
    kept = DefaultStager(
        StagingOptions(
            use_pinned_memory=False,
            use_shared_memory=False,
            use_async_staging=False,
            use_non_blocking_copy=False,
        )
    )
    source = torch.ones(3 * sum(parameter.numel() for parameter in model.parameters()))
    target = torch.zeros_like(source)
    place = {"checkpoint_id": folder / "peer", "no_dist": True}
    return {
        "async_save": time_calls(lambda: dcp.async_save(state, **place), saves),
        "async_save, kept stager": time_calls(
            lambda: dcp.async_save(state, async_stager=kept, **place), saves
        ),
        "memory copy": time_calls(lambda: target.copy_(source), saves),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--saves", type=int, default=5)
    saves = parser.parse_args().saves
    with tempfile.TemporaryDirectory() as folder:
        stalls = {"braise": braise_stalls(Path(folder), saves), **peer_stalls(Path(folder), saves)}
    medians = {name: statistics.median(seconds) for name, seconds in stalls.items()}
    ours = medians["braise"]
    for name, seconds in stalls.items():
        each = " ".join(f"{value:.3f}" for value in seconds)
        print(f"{name:<26}median {medians[name]:.3f} s, Braise takes {ours / medians[name]:.2f}x  ({each})")
    fastest_peer = min(medians["async_save"], medians["async_save, kept stager"])
    return 0 if ours <= fastest_peer / 2 or ours <= 1.2 * medians["memory copy"] else 1


if __name__ == "__main__":
    sys.exit(main())
