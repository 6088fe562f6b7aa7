"""The TRL side of gsm8k.py, which runs it in a process of its own: the LoRA recipe with SFTTrainer."""

import json
import sys
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
import trl


def turn(role: str, content: str) -> list[dict[str, str]]:
    return [{"role": role, "content": content}]


def load_tokenizer(model: str) -> Any:
    # AutoTokenizer rebuilds some tokenizers from their class, and then departs from tokenizer.json.
    return transformers.PreTrainedTokenizerFast.from_pretrained(model)


def as_dataset(problems: list[dict[str, str]]) -> Any:
    rows = [
        {"prompt": turn("user", row["question"]), "completion": turn("assistant", row["answer"])}
        for row in problems
    ]
    return datasets.Dataset.from_list(rows)


class StepLog(transformers.TrainerCallback):  # type: ignore[misc]
    """Adds a line after each step, with the tokens so far that were not padding, as Braise does."""

    def __init__(self, path: Path, trainer: Any) -> None:
        self.path, self.trainer = path, trainer

    def on_step_end(self, *_: Any, **__: Any) -> None:
        with self.path.open("a") as metrics:
            print(json.dumps({"tokens": int(self.trainer._total_train_tokens)}), file=metrics)


def train(job: dict[str, Any]) -> None:
    settings = job["settings"]
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        job["model"], dtype=settings.pop("weights", "float32")
    )
    compiled = settings.pop("compiled", False)
    problems = [json.loads(line) for line in Path(job["data"]).read_text().splitlines()]
    held_out = round(job["held_out_share"] * len(problems))
    recipe = {
        "output_dir": job["folder"],
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "optim": "adamw_torch_fused",
        "lr_scheduler_type": "cosine",
        "eval_strategy": "epoch" if held_out else "no",
        "per_device_eval_batch_size": 1,
        "save_strategy": "no",
        "report_to": "none",
    }
    trainer = trl.SFTTrainer(
        model,
        args=trl.SFTConfig(**recipe | job["training"] | settings),
        train_dataset=as_dataset(problems[held_out:]),
        eval_dataset=as_dataset(problems[:held_out]) if held_out else None,
        processing_class=load_tokenizer(job["model"]),
        peft_config=peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM", **job["lora"]),
    )
    if compiled:
        # Layers share one graph, and batches of any length use it.
        for layer in model.model.layers:
            layer.compile(dynamic=True)
    trainer.remove_callback(transformers.ProgressCallback)
    trainer.add_callback(StepLog(Path(job["folder"]) / "metrics.jsonl", trainer))
    trainer.train()
    adapted: Any = trainer.model
    adapted.to(torch.float32).merge_and_unload().save_pretrained(Path(job["folder"]) / "model")


if __name__ == "__main__":
    train(json.loads(sys.argv[1]))
