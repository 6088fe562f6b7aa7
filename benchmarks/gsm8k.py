"""Tunes a chat model on GSM8K by each method, and with TRL's SFTTrainer. See docs/fine-tuning.md.

The exit status is 1 unless each method lowers the held-out loss and `braise eval` agrees with transformers.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
import trl
from programs import braise, read_lines

METHODS = ["sft", "lora", "qlora"]
ROW_LENGTH = 1024
PROBE_EXAMPLES = 10

# Each takes about one row's worth of examples a step, as Braise does. The fastest on a probe is compared.
TRL_SETTINGS: dict[str, dict[str, Any]] = {
    "one example at a time": {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 5},
    "padded, grouped by length": {
        "per_device_train_batch_size": 5,
        "train_sampling_strategy": "group_by_length",
    },
    "packed": {"per_device_train_batch_size": 1, "packing": True},
}

Problems = list[dict[str, str]]


def turn(role: str, content: str) -> list[dict[str, str]]:
    return [{"role": role, "content": content}]


def load_tokenizer(model: str) -> Any:
    # AutoTokenizer rebuilds some tokenizers from their class, and then departs from tokenizer.json.
    return transformers.PreTrainedTokenizerFast.from_pretrained(model)


def transformers_loss(model: Any, tokenizer: Any, problems: Problems) -> float:
    """The mean over the answers' tokens and their terminators."""
    total, count = 0.0, 0
    for problem in problems:
        question = turn("user", problem["question"])
        prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
        ids = tokenizer.apply_chat_template(question + turn("assistant", problem["answer"]))["input_ids"]
        ids = ids[: ids.index(tokenizer.eos_token_id, len(prompt)) + 1]
        labels = [-100] * len(prompt) + ids[len(prompt) :]
        with torch.no_grad():
            total += model(
                torch.tensor([ids]), labels=torch.tensor([labels]), num_items_in_batch=1
            ).loss.item()
        count += len(ids) - len(prompt)
    return total / count


def load_model(model: str) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)


def train_with_trl(
    model: str, problems: Problems, folder: Path, settings: dict[str, Any]
) -> tuple[Any, float]:
    """The LoRA recipe's adapter and optimizer, in fp32 and without recompute. Also returns its seconds."""
    rows = [
        {"prompt": turn("user", row["question"]), "completion": turn("assistant", row["answer"])}
        for row in problems
    ]
    config = trl.SFTConfig(
        output_dir=str(folder / "trl"),
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        learning_rate=4e-4,
        lr_scheduler_type="cosine",
        warmup_steps=3,
        num_train_epochs=1,
        max_length=ROW_LENGTH,
        save_strategy="no",
        report_to="none",
        **settings,
    )
    trainer = trl.SFTTrainer(
        load_model(model),
        args=config,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=load_tokenizer(model),
        peft_config=peft.LoraConfig(r=32, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    trainer.remove_callback(transformers.ProgressCallback)
    seconds = trainer.train().metrics["train_runtime"]
    return trainer.model.eval(), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with GSM8K's train.jsonl and test.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--train-examples", type=int, default=64)
    parser.add_argument("--test-examples", type=int, default=24)
    parser.add_argument("--only", nargs="+", choices=[*METHODS, "trl"], default=[*METHODS, "trl"])
    options = parser.parse_args()
    train = read_lines(options.data / "train.jsonl")[: options.train_examples]
    test = read_lines(options.data / "test.jsonl")[: options.test_examples]
    tokenizer = load_tokenizer(options.model)
    faults = []

    with tempfile.TemporaryDirectory(prefix="braise-gsm8k-") as name:
        folder = Path(name)
        for file, problems in {"train.jsonl": train, "test.jsonl": test}.items():
            (folder / file).write_text("".join(json.dumps(problem) + "\n" for problem in problems))

        def held_out_loss(label: str, ours: str, theirs: str) -> float:
            loss = float(braise(folder, "eval", ours, "--data", "test.jsonl", "--accelerator", "cpu")["loss"])
            judged = transformers_loss(load_model(theirs), tokenizer, test)
            print(f"{label}: held-out loss {loss:.5f}, by transformers {judged:.5f}", flush=True)
            if not abs(loss - judged) <= 1e-4 * judged:
                faults.append(f"{label}: eval disagrees with transformers")
            return loss

        before = held_out_loss("untuned", options.model, options.model)
        for method in (method for method in METHODS if method in options.only):
            overrides = [f"model.hf_model_name_or_path={options.model}", "model.data.train_dir=train.jsonl"]
            overrides += ["trainer.max_epochs=1", "model.train_batch_size=1", "model.data.held_out_share=0"]
            run = braise(folder, "run", f"fine-tuning/{method}", *overrides, "trainer.accelerator=cpu")
            steps = read_lines(Path(run["run_dir"]) / "metrics.jsonl")
            seconds = sum(step["step_seconds"] for step in steps)
            peak = steps[-1]["peak_memory_bytes"] / 1e9
            print(
                f"{method}: {len(steps)} steps, {run['tokens']} tokens, {seconds:.1f} s, {peak:.2f} GB",
                flush=True,
            )
            if not held_out_loss(method, run["run_dir"], run["model"]) < before:
                faults.append(f"{method}: the held-out loss did not fall")

        if "trl" in options.only:
            probes = {
                label: train_with_trl(options.model, train[:PROBE_EXAMPLES], folder, settings)[1]
                for label, settings in TRL_SETTINGS.items()
            }
            best = min(probes, key=lambda label: probes[label])
            print(f"TRL {trl.__version__} on {PROBE_EXAMPLES} examples, in seconds: {probes}", flush=True)
            model, seconds = train_with_trl(options.model, train, folder, TRL_SETTINGS[best])
            loss = transformers_loss(model, tokenizer, test)
            print(f"TRL LoRA, {best}: {seconds:.1f} s, held-out loss {loss:.5f}")
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
