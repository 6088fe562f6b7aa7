"""Holds a run of any family to transformers."""

import torch
from numpy.testing import assert_allclose

from support.models import load
from support.reference import TOLERANCE, assert_close_tensors, in_steps, relative_error, train_reference
from support.runs import tokenized_rows, tuning

STEPS = 10
PROMPT = tokenized_rows(1, seed=3, lengths=(50, 50))[0]["input_ids"]


def logits(model):
    return model.eval()(torch.tensor([PROMPT])).logits[0]


def as_transformers_has(tensors, config):
    """Checkpoints keep a fused QKV as three parts, and every matrix as [outputs, inputs]."""
    joined = {}
    for name, tensor in tensors.items():
        whole, _, part = name.partition(":")
        if part in ("k", "v"):
            continue
        if part:
            q, k, v = (tensors[f"{whole}:{letter}"] for letter in "qkv")
            head_size = config.hidden_size // config.num_attention_heads
            groups = 1 if config.model_type == "gpt2" else len(k) // head_size
            tensor = torch.cat([each.unflatten(0, (groups, -1)) for each in (q, k, v)], 1).flatten(0, 1)
        is_conv1d = ".c_" in whole and "lora_" not in whole and tensor.dim() == 2
        joined[whole.replace("embed_out.", "lm_head.")] = tensor.T if is_conv1d else tensor
    return joined


def assert_trains_as(run, reference, rows, rename=as_transformers_has):
    """Each step's loss and norm, each tensor's first gradient, and the logits at the end.

    `reference` is trained here. `rename(tensors, config)` turns a checkpoint's tensors into its parameters.
    """
    expected = train_reference(reference, in_steps(rows))
    assert_allclose(run.series("loss"), expected.losses, rtol=TOLERANCE)
    assert_allclose(run.series("grad_norm"), expected.norms, rtol=TOLERANCE)
    found = rename(run.first_gradients(), reference.config)
    assert_close_tensors(found, expected.first_gradients)
    assert relative_error(run.logits(PROMPT), logits(reference)) < TOLERANCE


def assert_parity(braise, base, *overrides, rename=as_transformers_has):
    """Trains the model in `base` for ten steps, here and in transformers, and reloads the export there."""
    rows = tokenized_rows(3 * STEPS)
    run = tuning(braise, "parity", base, rows, f"trainer.max_steps={STEPS}", *overrides).train()
    assert_trains_as(run, load(base), rows, rename)
    assert relative_error(run.logits(PROMPT), logits(load(run.folder / "model"))) < 1e-5
    return run
