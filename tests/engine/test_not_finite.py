"""Steps whose loss or gradient is not finite."""

import os
import re
import shutil
import subprocess

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.models import save_tiny_llama
from support.programs import BIN, json_lines
from support.ranks import Layout
from support.reference import assert_same_bits
from support.runs import FP8, POLICY, tokenized_rows, tuning


@pytest.fixture
def poisoned(braise, tmp_path):
    """Makes LoRA runs, two rows a step at a constant rate, on a base whose token 7 gives NaN."""
    base = save_tiny_llama(tmp_path / "base", tie_word_embeddings=False, hidden_size=48, intermediate_size=64)
    tensors = {name: tensor.clone() for name, tensor in load_file(base / "model.safetensors").items()}
    tensors["model.embed_tokens.weight"][7] = torch.nan
    save_file(tensors, base / "model.safetensors")
    settings = [
        "model.peft.peft_type=lora",
        "model.peft.dropout=0",
        "model.train_batch_size=1",
        "model.global_batch_size=2",
        "model.optim.sched.min_lr=1e-3",
    ]

    def make(name, steps, *overrides):
        """`steps` has a digit, which picks its rows, for each sound step, and "x" for each other."""
        rows = []
        for letter in steps:
            sound = {"input_ids": [10 + ord(letter) % 10, 20, 30, 40]}
            rows += [sound, {"input_ids": [9, 7 if letter == "x" else 8, 50]}]
        return tuning(braise, name, base, rows, *settings, f"trainer.max_steps={len(steps)}", *overrides)

    return make


@pytest.mark.parametrize("more", [[], FP8, Layout(data=2).overrides], ids=["alone", "fp8", "ranks"])
def test_a_step_that_is_not_finite_leaves_no_trace_in_the_weights(poisoned, more):
    clean = poisoned("clean", "1234", *more).train()
    run = poisoned("run", "1xx23x4", *more)
    run.train("trainer.max_steps=4")
    assert "the loss is not finite at step 2" in run.result.stderr
    run.train()
    skipped = [line for line in run.metrics if line.get("skipped")]
    assert [(line["step"], line["loss"]) for line in skipped] == [(2, None), (3, None), (6, None)]
    assert list(run.checkpoints) == [1, 4, 5, 7]
    for kind in ["weight", "exp_avg", "exp_avg_sq"] + ["amax_history"] * ("model.fp8=true" in more):
        assert_same_bits(run.state(kind), clean.state(kind))


def test_repeated_steps_that_are_not_finite_end_the_run_across_a_resume(poisoned):
    run = poisoned("run", "1x2xx3x45", f"{POLICY}.save_top_k=1").train("trainer.max_steps=3")
    message = run.train(status=1).result.stderr
    assert "not finite at step 7" in message
    assert re.search(r"last good checkpoint is \S+step_3", message)
    assert list(run.checkpoints) == [3]  # No finite step has tried out the weights of step 6.


def test_a_last_step_that_is_not_finite_is_saved_but_not_exported(poisoned):
    run = poisoned("run", "12x", f"{POLICY}.save_top_k=1").train(status=1)
    assert "the last step, 3, is not finite" in run.result.stderr
    assert list(run.checkpoints) == [1]
    run.braise("export", run.folder / "checkpoints/peft_sharded/unproven_1_step_3", "--output", "anyway")
    assert (run.braise.folder / "anyway/model.safetensors").exists()
    assert "the last step, 3, is not finite" in run.train(status=1).result.stderr
    assert not (run.folder / "model").exists()


def test_an_export_that_was_due_comes_after_a_skip_or_a_kill(poisoned):
    run = poisoned("run", "1x234", "exp_manager.export_full_model.every_n_train_steps=2")
    exports = run.train("trainer.max_steps=4").folder / "checkpoints/peft_full"
    assert sorted(path.name for path in exports.iterdir()) == ["steps_3", "steps_4"]
    adapter = exports / "steps_4/adapter_model.safetensors"
    before = adapter.read_bytes()
    shutil.rmtree(adapter.parent)
    run.train()
    assert adapter.read_bytes() == before


def test_max_time_waits_for_a_sound_step(poisoned):
    job = poisoned("run", "x12", "trainer.max_time=01:00:00").prepare()
    long_ago = os.environ | {"BRAISE_LAUNCHED_AT": "1000"}
    output = subprocess.check_output([BIN / "braise-engine", "train", job], env=long_ago, text=True)
    assert json_lines(output)[-1] == {"event": "end", "status": "max_time", "step": 2}


def test_a_loss_that_is_not_finite_stops_the_run_and_is_never_saved(braise, tmp_path):
    base = save_tiny_llama(tmp_path / "base")
    run = tuning(braise, "diverging", base, tokenized_rows(60), "model.optim.lr=1e30")
    assert "not finite at step" in run.train(status=1).result.stderr
    assert all(line.get("skipped") or line["loss"] > 0 for line in run.metrics)
    assert not (run.folder / "model").exists()
    assert run.checkpoints
    for step in run.checkpoints:
        assert all(tensor.isfinite().all() for tensor in run.state("weight", step).values())

    tensors = {name: tensor.clone() for name, tensor in load_file(base / "model.safetensors").items()}
    tensors["model.layers.1.mlp.up_proj.weight"][3, 5] = torch.nan
    save_file(tensors, base / "model.safetensors")
    poisoned = tuning(braise, "poisoned", base, tokenized_rows(60)).train(status=1)
    assert "the loss is not finite at step 1" in poisoned.result.stderr
    assert poisoned.series("loss") == [None] * 3
    assert not poisoned.checkpoints
