"""DPO or GRPO in TRL, as the other side of a benchmark. It runs in a process of its own."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
import trl


class StepLog(transformers.TrainerCallback):  # type: ignore[misc]
    """Adds a line to the metrics after each step."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lengths = [0]
        self.began = 0.0

    def reward(self, completion_ids: list[list[int]], **_: Any) -> list[int]:
        """It differs within every group, so that neither side can skip one."""
        self.lengths = list(map(len, completion_ids))
        return [sum(ids) % 101 for ids in completion_ids]

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.began = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        line = {"answer_length": sum(self.lengths) / len(self.lengths)}
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
            line["peak_memory_bytes"] = torch.cuda.max_memory_allocated()
        with self.path.open("a") as metrics:
            print(json.dumps(line | {"step_seconds": time.perf_counter() - self.began}), file=metrics)


def train(job: dict[str, Any]) -> None:
    settings = {
        "output_dir": job["folder"],
        "bf16": False,
        "gradient_checkpointing": False,
        "optim": "adamw_torch_fused",
        "train_sampling_strategy": "sequential",
        "save_strategy": "no",
        "report_to": "none",
    } | job["settings"]
    model = transformers.AutoModelForCausalLM.from_pretrained(job["model"], dtype="float32")
    given = {
        "train_dataset": datasets.Dataset.from_list(
            list(map(json.loads, Path(job["data"]).read_text().splitlines()))
        ),
        "processing_class": transformers.PreTrainedTokenizerFast.from_pretrained(job["model"]),
        "peft_config": peft.LoraConfig(r=32, target_modules="all-linear", lora_alpha=16)
        if job.get("lora")
        else None,
    }
    log = StepLog(Path(job["folder"]) / "metrics.jsonl")
    trainer: Any
    if job["objective"] == "dpo":
        trainer = trl.DPOTrainer(model, args=trl.DPOConfig(**settings), **given)
    else:
        trainer = trl.GRPOTrainer(
            model, log.reward, trl.GRPOConfig(shuffle_dataset=False, **settings), **given
        )
    trainer.remove_callback(transformers.ProgressCallback)
    trainer.add_callback(log)
    trainer.train()


if __name__ == "__main__":
    train(json.loads(sys.argv[1]))
