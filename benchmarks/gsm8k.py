"""Runs the README's fine-tuning command on GSM8K, in turns with TRL at its best. See docs/performance.md.

The exit status is 1 unless the held-out loss falls, `braise eval` agrees with transformers, and the speed
meets its target.
"""

import argparse
import functools
import json
import os
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from gsm8k_peer import load_tokenizer, turn
from programs import BRAISE, braise, cpu_has_bf16, peer_command, read_lines
from turns import Trainer, run_in_turns

PEER = peer_command("gsm8k_peer.py")
THREADS = len(os.sched_getaffinity(0))
TARGET = 2.5 if cpu_has_bf16() else 1.9
# They include loading and compiling, and are left out on both sides.
WARM_UP_STEPS = 2
PROBE_STEPS = WARM_UP_STEPS + 5
TOKENS_IN_AN_EXAMPLE = 256

Settings = dict[str, Any]
Problems = list[dict[str, str]]


def batches(rows: int, passes: int, **more: Any) -> Settings:
    return {"per_device_train_batch_size": rows, "gradient_accumulation_steps": passes, **more}


def search_rounds(examples: int) -> list[dict[str, Settings]]:
    """TRL's best is found a round at a time: the best so far meets each of a round's changes to it, in turns.

    The first round takes one example at a time. Every way of batching takes about as many `examples` in a
    step as the recipe does.
    """
    by_length = {"packing": False, "train_sampling_strategy": "group_by_length"}
    precisions: dict[str, Settings] = {"fp32": {}}
    # Without bf16 instructions PyTorch emulates them, many times slower.
    if cpu_has_bf16():
        precisions |= {"bf16 autocast": {"bf16": True}, "bf16 weights": {"weights": "bfloat16"}}
    return [
        {name: batches(1, examples, packing=False) | change for name, change in precisions.items()},
        {
            "packed": batches(1, 1, packing=True, max_length=examples * TOKENS_IN_AN_EXAMPLE),
            "padded in twos, by length": batches(2, max(1, examples // 2), **by_length),
            "padded, by length": batches(examples, 1, **by_length),
            "padding-free": batches(examples, 1, packing=False, padding_free=True, max_length=None),
        },
        {"torch.compile": {"compiled": True}},
    ]


def tokens_per_second(trainer: Trainer) -> float:
    tokens: list[int] = [line["tokens"] for line in read_lines(trainer.metrics)]
    warm = WARM_UP_STEPS - 1
    seconds: float = trainer.step_ends[-1] - trainer.step_ends[warm]
    return (tokens[-1] - tokens[warm]) / seconds


def median_tokens_per_second(trainer: Trainer) -> float:
    """For short probes, where one step that compiles again for a new shape would decide the mean."""
    tokens: list[int] = [line["tokens"] for line in read_lines(trainer.metrics)]
    ends: list[float] = trainer.step_ends
    return statistics.median(
        (tokens[step] - tokens[step - 1]) / (ends[step] - ends[step - 1])
        for step in range(WARM_UP_STEPS, len(ends))
    )


def transformers_loss(name: str, tokenizer: Any, problems: Problems) -> float:
    """The mean over the answers' tokens and their terminators."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    total, count = 0.0, 0
    for problem in problems:
        question = turn("user", problem["question"])
        prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
        ids = tokenizer.apply_chat_template(question + turn("assistant", problem["answer"]))["input_ids"]
        ids = ids[: ids.index(tokenizer.eos_token_id, len(prompt)) + 1]
        labels = torch.tensor([[-100] * len(prompt) + ids[len(prompt) :]])
        with torch.no_grad():
            total += model(torch.tensor([ids]), labels=labels, num_items_in_batch=1).loss.item()
        count += len(ids) - len(prompt)
    return total / count


@dataclass
class Benchmark:
    folder: Path
    model: str
    test: Problems
    peers: int = 0

    def command(self, method: str) -> list[str]:
        """The README's, with results in our folder."""
        return [
            "run",
            f"fine-tuning/{method}",
            f"model.hf_model_name_or_path={self.model}",
            f"model.data.train_dir={self.folder / 'train.jsonl'}",
            f"base_results_dir={self.folder / 'results'}",
            "trainer.accelerator=cpu",
        ]

    def ours(self, method: str) -> Trainer:
        metrics = self.folder / "results" / method / "metrics.jsonl"
        return Trainer(
            [[str(BRAISE), *self.command(method)]], THREADS, metrics, self.folder / f"{method}.log"
        )

    @functools.cached_property
    def our_job(self) -> Any:
        files = braise(self.folder, *self.command("lora"), "run.name=described", "--dry-run")["files"]
        return json.loads(next(self.folder / file for file in files if file.endswith("job.json")).read_text())

    def peer(self, settings: Settings, probe: bool) -> Trainer:
        """With the adapter, optimizer, schedule and validation that the recipe gives Braise."""
        ours = self.our_job
        self.peers += 1
        folder = self.folder / f"trl-{self.peers}"
        folder.mkdir()
        lora = ours["lora"]
        job = {
            "model": self.model,
            "data": str(self.folder / "train.jsonl"),
            "folder": str(folder),
            "held_out_share": 0 if probe else ours["data"]["held_out_share"],
            "lora": {"r": lora["rank"], "lora_alpha": lora["alpha"], "lora_dropout": lora["dropout"]},
            "training": {
                "learning_rate": ours["schedule"]["peak"],
                "warmup_steps": ours["schedule"]["warmup_steps"],
                "num_train_epochs": ours["max_epochs"],
                "max_length": ours["data"]["row_length"],
                "max_steps": PROBE_STEPS if probe else -1,
            },
            "settings": settings,
        }
        return Trainer([[*PEER, json.dumps(job)]], THREADS, folder / "metrics.jsonl", folder / "log")

    def find_best_peer(self) -> Settings:
        if self.our_job["data"]["packing"]:
            sys.exit("the recipe packs this many examples, and TRL's steps would not match; take fewer")
        label = ""
        best: Settings = {}
        for changes in search_rounds(self.our_job["batch"]["global_rows"]):
            entrants = {label: best} if best else {}
            entrants |= {f"{label}, {name}".lstrip(", "): best | change for name, change in changes.items()}
            trainers = {name: self.peer(settings, probe=True) for name, settings in entrants.items()}
            run_in_turns(*trainers.values())
            rates = {name: median_tokens_per_second(trainer) for name, trainer in trainers.items()}
            print(
                "TRL, tokens/s:", "; ".join(f"{name} {rate:.0f}" for name, rate in rates.items()), flush=True
            )
            label = max(rates, key=lambda name: rates[name])
            best = entrants[label]
        print(f"TRL's best is {label}: {json.dumps(best)}", flush=True)
        return best

    def report(self, label: str, trainer: Trainer) -> float:
        """Returns the held-out loss of the model that the trainer wrote."""
        loss = transformers_loss(
            str(trainer.metrics.with_name("model")), load_tokenizer(self.model), self.test
        )
        print(
            f"{label}: {tokens_per_second(trainer):.1f} tokens/s, {len(trainer.step_ends)} steps, "
            f"{read_lines(trainer.metrics)[-1]['tokens']} tokens, {trainer.seconds:.0f} s in all, "
            f"{trainer.peak_bytes() / 1e9:.2f} GB, held-out loss {loss:.5f}",
            flush=True,
        )
        return loss

    def eval_agrees(self, model: str, judged: float) -> bool:
        words = ["--data", "test.jsonl", "--accelerator", "cpu", "--precision", "fp32"]
        return abs(float(braise(self.folder, "eval", model, *words)["loss"]) - judged) <= 1e-4 * judged


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with GSM8K's train.jsonl and test.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--train-examples", type=int, default=128)
    parser.add_argument("--test-examples", type=int, default=24)
    parser.add_argument("--only", nargs="+", choices=["sft", "lora", "qlora", "trl"], default=["lora", "trl"])
    parser.add_argument("--trl", type=json.loads, help="TRL's settings, as an earlier search printed them")
    options = parser.parse_args()
    train = read_lines(options.data / "train.jsonl")[: options.train_examples]
    test = read_lines(options.data / "test.jsonl")[: options.test_examples]
    faults = []

    with tempfile.TemporaryDirectory(prefix="braise-gsm8k-") as name:
        benchmark = Benchmark(Path(name), options.model, test)
        for file, problems in {"train.jsonl": train, "test.jsonl": test}.items():
            (benchmark.folder / file).write_text("".join(json.dumps(problem) + "\n" for problem in problems))
        trainers = {method: benchmark.ours(method) for method in options.only if method != "trl"}
        if "trl" in options.only:
            trainers["trl"] = benchmark.peer(options.trl or benchmark.find_best_peer(), probe=False)
        run_in_turns(*trainers.values())

        before = transformers_loss(options.model, load_tokenizer(options.model), test)
        print(f"untuned: held-out loss {before:.5f}")
        for method, trainer in trainers.items():
            loss = benchmark.report(method, trainer)
            if not loss < before:
                faults.append(f"{method}: the held-out loss did not fall")
            if method != "trl" and not benchmark.eval_agrees(str(trainer.metrics.with_name("model")), loss):
                faults.append(f"{method}: eval disagrees with transformers")
        if "lora" in trainers and "trl" in trainers:
            ratio = tokens_per_second(trainers["lora"]) / tokens_per_second(trainers["trl"])
            print(f"LoRA is {ratio:.2f} times as fast as TRL's; the target on this CPU is {TARGET}")
            if not ratio >= TARGET:
                faults.append("the speed misses its target")
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
