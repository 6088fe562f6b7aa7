"""Runs fine-tuning/dpo and fine-tuning/grpo on GSM8K, in turns with TRL. See docs/performance.md.

The exit status is 1 unless each meets its targets against the fastest of TRL's settings.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from itertools import pairwise
from pathlib import Path
from typing import Any

from programs import BRAISE, VARIED_REWARD, cpu_has_bf16, peer_command, read_lines
from turns import Trainer, run_in_turns

THREADS = len(os.sched_getaffinity(0))
PAIRS = 8
PROMPTS = 4
SAMPLES = 8
IN_A_STEP = {"dpo": PAIRS, "grpo": PROMPTS * SAMPLES}
TRL_SIZES = {"dpo": [1, 2], "grpo": [4, 8]}
SPEED_TARGETS = {"dpo": 2.5, "grpo": 3}
DPO_MEMORY_TARGET = 0.5


def records(objective: str, problems: list[dict[str, str]], steps: int) -> list[dict[str, Any]]:
    """The rejected answer is the next problem's solution."""
    rows = [
        {
            "prompt": [{"role": "user", "content": problem["question"]}],
            "chosen": [{"role": "assistant", "content": problem["answer"]}],
            "rejected": [{"role": "assistant", "content": other["answer"]}],
        }
        for problem, other in pairwise(problems)
    ]
    return (
        rows[: steps * PAIRS]
        if objective == "dpo"
        else [{"prompt": row["prompt"]} for row in rows[: steps * PROMPTS]]
    )


def ours(objective: str, folder: Path, options: argparse.Namespace) -> Trainer:
    (folder / "reward.py").write_text(VARIED_REWARD)
    words = [
        f"model.hf_model_name_or_path={options.model}",
        f"model.data.train_dir={folder / 'train.jsonl'}",
        f"base_results_dir={folder}",
        f"model.global_batch_size={PAIRS if objective == 'dpo' else PROMPTS}",
        f"model.peft.peft_type={'lora' if options.lora else 'null'}",
        "model.data.shuffle=false",
        "model.data.held_out_share=0",
        "trainer.max_epochs=1",
        "trainer.accelerator=cpu",
    ]
    if objective == "grpo":
        words += [
            f"model.objective.reward={{command: ['{sys.executable}', '{folder / 'reward.py'}']}}",
            f"model.objective.max_new_tokens={options.new_tokens}",
        ]
    else:
        words.append("model.objective.nll_weight=0")  # TRL's default.
    command = [str(BRAISE), "run", f"fine-tuning/{objective}", *words]
    return Trainer([command], THREADS, folder / objective / "metrics.jsonl", folder / "log")


def peer(objective: str, folder: Path, size: int, options: argparse.Namespace) -> Trainer:
    """Without bf16 instructions PyTorch emulates them, many times slower."""
    settings = {
        "use_cpu": True,
        "bf16": cpu_has_bf16(),
        "max_steps": options.steps,
        "per_device_train_batch_size": size,
        "gradient_accumulation_steps": IN_A_STEP[objective] // size,
    }
    if objective == "grpo":
        settings |= {"num_generations": SAMPLES, "max_completion_length": options.new_tokens}
    job = {
        "objective": objective,
        "model": options.model,
        "data": str(folder / "train.jsonl"),
        "folder": str(folder),
        "lora": options.lora,
        "settings": settings,
    }
    command = [*peer_command("../scripts/gpu_check/trl_peer.py"), json.dumps(job)]
    return Trainer([command], THREADS, folder / "metrics.jsonl", folder / "trl.log")


def reference_seconds(braise: Trainer) -> float:
    """The timed steps' share, by tokens, of the reference's pass. That comes before the turns begin."""
    lines = next(braise.metrics.parent.glob("logs/*.log")).read_text().splitlines()
    seconds: float = next(json.loads(line)["seconds"] for line in lines if '"event":"reference"' in line)
    first, *_, total = (line["tokens"] for line in read_lines(braise.metrics))
    return float(seconds * (1 - first / total))


def compare(objective: str, size: int, options: argparse.Namespace) -> tuple[float, float]:
    """Braise's speed and memory over TRL's, which takes `size` at a time."""
    with tempfile.TemporaryDirectory(prefix="braise-post-training-") as name:
        folder = Path(name)
        rows = records(objective, read_lines(options.data / "train.jsonl"), options.steps)
        (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        trainers = {
            "Braise": ours(objective, folder, options),
            f"TRL, {size} at a time": peer(objective, folder, size, options),
        }
        run_in_turns(*trainers.values())
        rates = []
        for label, trainer in trainers.items():
            seconds = statistics.mean(trainer.step_seconds())
            if objective == "dpo" and label == "Braise":
                seconds += reference_seconds(trainer) / (options.steps - 1)
            rates.append(IN_A_STEP[objective] / seconds)
            length = statistics.mean(line.get("answer_length", 0) for line in read_lines(trainer.metrics)[1:])
            lengths = f", answers of {length:.1f} tokens" if length else ""
            peak = trainer.peak_bytes() / 1e9
            print(f"{objective}, {label}: {rates[-1]:.3f} a second, {peak:.2f} GB{lengths}", flush=True)
    own_memory, other_memory = (trainer.peak_bytes() for trainer in trainers.values())
    return rates[0] / rates[1], own_memory / other_memory


def meets_targets(objective: str, options: argparse.Namespace) -> bool:
    speed, memory = min(compare(objective, size, options) for size in options.sizes or TRL_SIZES[objective])
    target = SPEED_TARGETS[objective]
    print(f"{objective}: {speed:.2f} times TRL's best speed (target {target}), in {memory:.2f} of its memory")
    return speed >= target and (objective != "dpo" or memory <= DPO_MEMORY_TARGET)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with GSM8K's train.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", nargs="+", choices=["dpo", "grpo"], default=["dpo", "grpo"])
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--steps", type=int, default=3, help="the first is not timed")
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--sizes", type=int, nargs="+", help="of TRL's micro-batches")
    options = parser.parse_args()
    met = [meets_targets(objective, options) for objective in options.only]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
