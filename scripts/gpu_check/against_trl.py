"""DPO and GRPO against TRL, on a model of SmolLM2-135M's shape with random weights, in bf16."""

import importlib.util
import json
import random
import statistics
import sys
from functools import partial
from pathlib import Path
from typing import Any

from host import Check, EngineRun, Failure, Host, Json, require
from support.chats import give_tokenizer
from support.models import save_tiny_llama
from support.programs import read_metrics, write_json_lines
from support.shards import NO_TARGET, write_shards

STEPS = 4  # The first is not timed.
SAMPLES = 8
SMOL = {"layers": 30, "hidden": 576, "heads": 9, "kv_heads": 3, "head_dim": 64, "ffn": 1536, "vocab": 49152}
SMALL = SMOL | {"layers": 2, "hidden": 72, "head_dim": 8, "ffn": 96, "vocab": 272}
SPEED_TARGETS = {"dpo": 2.5, "grpo": 3}


def make_records(count: int, scale: float) -> list[Json]:
    """A letter is a token, and at a scale of 1 the lengths are about those of GSM8K's chats."""
    draw = random.Random(0)

    def turn(role: str, least: int, most: int) -> list[Json]:
        length = round(scale * draw.randint(least, most))
        return [{"role": role, "content": "".join(draw.choices("abcdefgh", k=length))}]

    return [
        {
            "prompt": turn("user", 60, 120),
            "chosen": turn("assistant", 40, 200),
            "rejected": turn("assistant", 40, 200),
        }
        for _ in range(count)
    ]


def make_row(tokenizer: Any, record: Json) -> Json:
    prompt = tokenizer.apply_chat_template(record["prompt"], add_generation_prompt=True)["input_ids"]
    if "chosen" not in record:
        return {
            "ids": prompt,
            "targets": [NO_TARGET] * len(prompt),
            "document_lengths": [len(prompt)],
            "record": "{}",
        }
    row: Json = {"ids": [], "targets": [], "document_lengths": []}
    for side in ("chosen", "rejected"):
        ids = tokenizer.apply_chat_template(record["prompt"] + record[side])["input_ids"]
        row["ids"] += ids[:-1]
        row["targets"] += [NO_TARGET] * (len(prompt) - 1) + ids[len(prompt) :]
        row["document_lengths"].append(len(ids) - 1)
    return row


def step_seconds(metrics: list[Json]) -> float:
    return float(statistics.mean(line["step_seconds"] for line in metrics[1:]))


def run_trl(host: Host, folder: Path, objective: str, settings: Json) -> list[Json]:
    """Its metrics, or none if its micro-batch does not fit."""
    own = folder / f"trl-{settings['per_device_train_batch_size']}"
    own.mkdir()
    job = {
        "objective": objective,
        "model": str(folder / "base"),
        "data": str(folder / "train.jsonl"),
        "folder": str(own),
        "settings": settings,
    }
    try:
        host.execute(sys.executable, Path(__file__).with_name("trl_peer.py"), json.dumps(job))
    except Failure as failure:
        if "out of memory" not in str(failure):
            raise
        return []
    return list(read_metrics(own))


def against_trl(host: Host, name: str, objective: str) -> str:
    require(importlib.util.find_spec("trl") is not None, f"{sys.executable} has no TRL; install trl there")
    sizes = SMOL if host.on_gpu else SMALL
    batch, new_tokens = (32, 128) if host.on_gpu else (2, 4)
    run = EngineRun(host, name)
    base = save_tiny_llama(
        run.folder / "base",
        num_hidden_layers=sizes["layers"],
        hidden_size=sizes["hidden"],
        num_attention_heads=sizes["heads"],
        num_key_value_heads=sizes["kv_heads"],
        intermediate_size=sizes["ffn"],
        vocab_size=sizes["vocab"],
        tie_word_embeddings=True,
        max_position_embeddings=2048,
        initializer_range=0.02,
    )
    tokenizer = give_tokenizer(base)
    tokenizer.pad_token = "<s>"
    tokenizer.save_pretrained(base)
    records = make_records(batch * STEPS, 1 if host.on_gpu else 0.1)
    spec: Json = {"name": objective, "beta": 0.1}
    theirs: Json = {"use_cpu": not host.on_gpu, "bf16": host.on_gpu, "max_steps": STEPS}
    in_a_step = batch
    if objective == "grpo":
        records = [{"prompt": record["prompt"]} for record in records]
        grpo = {
            "reward": {"parts": [{"preset": "exact"}]},
            "samples": SAMPLES,
            "max_new_tokens": new_tokens,
            "stop_ids": [tokenizer.eos_token_id],
        }
        spec = {"name": objective, "grpo": grpo}
        theirs |= {"num_generations": SAMPLES, "max_completion_length": new_tokens}
        in_a_step *= SAMPLES
        run.input = write_json_lines(run.folder / "rewards", [{"rewards": list(range(in_a_step))}] * STEPS)
    write_json_lines(run.folder / "train.jsonl", records)
    shards = write_shards(run.folder / "shards", [make_row(tokenizer, record) for record in records])
    run.settings["compute"] |= {"precision": "bf16", "fast_paths": {}}
    run.train(
        max_steps=STEPS,
        objective=spec,
        model={
            "architecture": sizes | {"tied_embeddings": True, "norm_epsilon": 1e-6, "rope_theta": 10000},
            "weights_dir": str(base),
        },
        data={"train_shards": str(shards), "shuffle": False},
        batch={"micro_rows": min(8, batch), "global_rows": batch},
        schedule={"peak": 1e-6, "minimum": 1e-6, "warmup_steps": 0},
        checkpoint={"save_last": False},
    )
    ours = (
        step_seconds(run.metrics)
        + sum(event["seconds"] for event in run.events if event["event"] == "reference") / STEPS
    )
    tried = [
        run_trl(
            host,
            run.folder,
            objective,
            theirs
            | {"per_device_train_batch_size": in_a_step // passes, "gradient_accumulation_steps": passes},
        )
        for passes in ((1, 4) if host.on_gpu else (1,))
    ]
    best = min(filter(None, tried), key=step_seconds)
    speed = step_seconds(best) / ours
    lines = [
        f"{in_a_step / ours:,.1f} a second; speed over TRL: {speed:.2f}, target {SPEED_TARGETS[objective]}"
    ]
    meets = speed >= SPEED_TARGETS[objective]
    if host.on_gpu and objective == "dpo":
        memory = run.metrics[-1]["peak_memory_bytes"] / best[-1]["peak_memory_bytes"]
        lines.append(f"memory over TRL's: {memory:.2f}, target at most 0.5")
        meets &= memory <= 0.5
    if objective == "grpo":
        gap = max(run.series("sampler_gap"))
        lines.append(
            require(
                gap < 0.05, f"the sampler's log-probabilities are {gap:.1e} from training's (limit 5e-02)"
            )
        )
    return require(meets or not host.on_gpu, "\n".join(lines))


CHECKS: dict[str, Check] = {
    objective: partial(against_trl, objective=objective) for objective in SPEED_TARGETS
}
