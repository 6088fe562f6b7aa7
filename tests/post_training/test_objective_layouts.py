"""No layout, micro-batch or restart changes what these objectives train."""

import json
import os
import random
import signal
import subprocess
import time

import pytest
from numpy.testing import assert_allclose
from support.chats import give_tokenizer
from support.experts import save_tiny_mixtral
from support.post_training import (
    chats,
    grpo,
    objective,
    pairs,
    post_training,
    prompts,
    save_chat_model,
    with_held_out,
)
from support.programs import BIN
from support.ranks import Layout
from support.reference import TOLERANCE, assert_close_tensors, assert_same_bits

LORA = "model.peft.peft_type=lora"
QLORA = "model.peft.peft_type=qlora_4bit"
FULL = pytest.mark.full
CLOCKED = ("step_seconds", "sampling_seconds", "tokens_per_second", "tflops", "peak_memory_bytes")


def make_run(braise, name, kind, *overrides, base="base"):
    if not (braise.folder / "other").exists():
        save_chat_model(
            braise.folder / "other", seed=5, num_hidden_layers=3, hidden_size=96, tie_word_embeddings=True
        )
    overrides = ("trainer.max_steps=4", *overrides)
    if kind == "grpo":
        return grpo(
            braise, name, with_held_out(braise, prompts(3)), *overrides, base=base, beta=0.1, updates=2
        )
    records = chats() if kind == "distill" else pairs()
    more = {"distill": {"teacher": "other", "beta": 0.5}, "dpo": {"nll_weight": 0.3}}.get(kind, {})
    return post_training(
        braise,
        name,
        records,
        *objective(kind, **more),
        with_held_out(braise, records[-5:]),
        *overrides,
        base=base,
    )


def assert_agree(run, alone):
    for ours, theirs in zip(run.metrics, alone.metrics, strict=True):
        assert ours.keys() == theirs.keys()
        for field in ours.keys() - CLOCKED:
            assert_allclose(ours[field], theirs[field], rtol=TOLERANCE, atol=1e-5, err_msg=field)
    assert_close_tensors(run.first_gradients(), alone.first_gradients())


def case(kind, *overrides, marks=(), **degrees):
    name = "-".join([kind, *(word.rpartition(".")[2] for word in overrides), str(Layout(**degrees))])
    return pytest.param(kind, overrides, Layout(**degrees), marks=marks, id=name)


@pytest.mark.parametrize(
    ("kind", "overrides", "layout"),
    [
        case("dpo", data=2, context=2),
        case("dpo", LORA, tensor=2, pipeline=2),
        case("dpo", QLORA, "model.objective.reference=other", data=4),
        case("orpo", context=2, pipeline=2),
        case("distill", tensor=2, pipeline=2),
        case("distill", LORA, "model.objective.quantize_teacher=true", data=2, context=2),
        case("grpo", data=2, tensor=2),
        case("grpo", LORA, "model.objective.variant=gspo", context=2, pipeline=2),
        case("grpo", QLORA, "model.objective.reference=other", "model.objective.mini_batches=3", data=2),
        case("grpo", data=2, strategy="zero1"),
        *(
            case(kind, *method, marks=FULL, **degrees)
            for kind in ("ipo", "simpo", "distill", "grpo")
            for method in ([], [LORA], [QLORA])
            for degrees in (
                {"data": 2, "tensor": 2, "pipeline": 2},
                {"data": 3, "strategy": "shard_grad_op"},
                {"tensor": 2, "context": 2, "sequence_parallel": False},
            )
        ),
    ],
)
def test_layouts_agree(braise, kind, overrides, layout):
    alone = make_run(braise, "alone", kind, *overrides).train()
    assert_agree(make_run(braise, "spread", kind, *overrides).train(*layout.overrides), alone)


@pytest.mark.parametrize("kind", ["dpo", "distill", "grpo"])
def test_experts_agree(braise, kind):
    give_tokenizer(save_tiny_mixtral(braise.folder / "experts"))
    # Routers balance each row by itself, and GRPO's rows follow the layout.
    overrides = ["model.moe_load_balancing=none", "model.moe_z_loss_coeff=0"] if kind == "grpo" else []
    alone = make_run(braise, "alone", kind, *overrides, base="experts").train()
    assert_agree(
        make_run(braise, "spread", kind, *overrides, base="experts").train(
            *Layout(data=2, expert=2).overrides
        ),
        alone,
    )


@pytest.mark.parametrize("kind", ["dpo", "orpo", "distill", "grpo"])
def test_micro_batches_and_recompute_change_nothing(braise, kind):
    small = make_run(braise, "small", kind, "model.activation_checkpointing=true").train()
    assert_agree(
        make_run(braise, "large", kind, "model.train_batch_size=3", "model.val_batch_size=4").train(), small
    )


def unclocked(run):
    return [{field: value for field, value in line.items() if field not in CLOCKED} for line in run.metrics]


@pytest.mark.parametrize(
    "method", [[], [LORA, "trainer.precision=bf16", "trainer.devices=2"]], ids=["full", "lora"]
)
def test_grpo_ends_the_same_after_kills(braise, method):
    steps = 24
    settings = [*method, f"trainer.max_steps={steps}", "model.objective.updates=3", "run.max_restarts=100"]
    whole = make_run(braise, "whole", "grpo", *settings).train()
    broken = make_run(braise, "broken", "grpo", *settings)
    draw = random.Random(0)
    log = broken.folder / "metrics.jsonl"
    for lines in sorted(draw.sample(range(2, steps - 3), 6)):
        command = [BIN / "braise", *broken.words]
        with subprocess.Popen(
            command, cwd=braise.folder, env=braise.env, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL
        ) as agent:
            while agent.poll() is None and not (log.exists() and log.read_text().count("\n") >= lines):
                time.sleep(0.001)
            time.sleep(draw.uniform(0, 0.01))
            if agent.poll() is None:
                os.kill(agent.pid, signal.SIGKILL)
    broken.train()
    attempts = json.loads((broken.folder / "attempts.json").read_text())["attempts"]
    assert any(attempt["first_step"] > 0 for attempt in attempts)
    assert unclocked(broken) == unclocked(whole)
    assert_same_bits(broken.state("weight"), whole.state("weight"))


def test_grpo_goes_on_between_the_updates_of_a_batch(braise):
    whole = make_run(braise, "whole", "grpo", LORA, "trainer.max_steps=6").train()
    broken = make_run(braise, "broken", "grpo", LORA, "model.lr_decay_iters=6").train("trainer.max_steps=3")
    progress = {
        step: json.loads((folder / "manifest.json").read_text())["progress"]
        for step, folder in broken.checkpoints.items()
    }
    assert [len(saved["objective"]["batch"]) for saved in progress.values()] == [12, 0, 12]
    assert [saved["rows"] for saved in progress.values()] == [0, 3, 3]
    broken.train("trainer.max_steps=6")
    assert broken.series("reward") == whole.series("reward")
    assert_same_bits(broken.state("weight"), whole.state("weight"))


@pytest.mark.parametrize("cache", ["kept", "removed", "damaged"])
def test_dpo_goes_on_with_or_without_its_cached_scores(braise, cache):
    settings = ["model.data.shuffle=true", "trainer.max_steps=14"]
    whole = make_run(braise, "whole", "dpo", *settings).train()
    broken = make_run(braise, "broken", "dpo", *settings).train("trainer.max_steps=11")
    file = broken.folder / "reference-scores.bin"
    if cache == "removed":
        file.unlink()
    if cache == "damaged":
        file.write_bytes(file.read_bytes()[:-3] + b"bad")
    broken.train()
    assert ("Scoring each pair" in broken.result.stderr) == (cache != "kept")
    assert_same_bits(broken.state("weight"), whole.state("weight"))
