"""A prefix that documents share is computed once, and they learn what transformers learns from each alone."""

import json
import random

import pytest
from support.models import load, save_tiny_llama
from support.reference import assert_close_tensors, assert_matches, in_steps, train_reference
from support.runs import tuning

SYSTEM_PROMPTS = [list(range(10, 30)), list(range(10, 21)) + list(range(50, 57)), list(range(100, 109))]


def chats(count):
    """Some share all of a prompt and some a part; some learn a part of it, and some are copies."""
    generator = random.Random(1)
    rows = []
    for _ in range(count):
        system = generator.choice(SYSTEM_PROMPTS)
        ids = system + [generator.randrange(263) for _ in range(generator.randint(2, 30))]
        masked = generator.choice(
            [len(system), len(ids) - 1, len(system) + 1, generator.randrange(len(system))]
        )
        rows.append({"input_ids": ids, "labels": [-100] * masked + ids[masked:]})
        if generator.random() < 0.2:
            rows.append(rows[-1])
    return rows[:count]


@pytest.fixture
def base(tmp_path):
    return save_tiny_llama(tmp_path / "base")


@pytest.mark.parametrize("recompute", ["false", "true"])
def test_training_matches_transformers(braise, base, recompute):
    rows = chats(60)
    overrides = [
        "model.train_batch_size=6",
        "trainer.max_steps=10",
        f"model.activation_checkpointing={recompute}",
    ]
    run = tuning(braise, "run", base, rows, *overrides).train()
    assert_matches(run, train_reference(load(base), in_steps(rows, 6)))


def embedded_tokens(run):
    """Of the first step's only micro-batch: the first thing that it looks up."""
    events = json.loads((run.folder / "trace.json").read_text())["traceEvents"]
    lookups = [event for event in events if event.get("name") == "aten::index_select"]
    return min(lookups, key=lambda event: event["ts"])["args"]["Input Dims"][2][0]


@pytest.mark.parametrize(("dropout", "tokens"), [(0, 3 * 25 - 2 * 19), (0.1, 3 * 25)])
def test_a_prefix_is_computed_once_unless_dropout_tells_its_copies_apart(braise, base, dropout, tokens):
    rows = [
        {"input_ids": [*SYSTEM_PROMPTS[0], *[end] * 5], "labels": [-100] * 20 + [end] * 5} for end in range(3)
    ]
    overrides = ["model.peft.peft_type=lora", f"model.peft.dropout={dropout}", "trainer.max_steps=1"]
    run = tuning(braise, "run", base, rows, *overrides, "run.trace_first_step=1").train()
    assert embedded_tokens(run) == tokens
    assert run.series("tokens") == [3 * 25]


@pytest.mark.parametrize(
    "layout",
    [
        ["model.pipeline_model_parallel_degree=2"],
        ["model.tensor_model_parallel_degree=2", "model.sequence_parallel=false"],
        ["model.context_parallel_degree=2"],
    ],
    ids=["pipeline", "tensor", "context"],
)
def test_any_layout_learns_the_same(braise, base, layout):
    same = ["model.train_batch_size=6", "model.global_batch_size=6", "trainer.max_steps=1"]
    alone = tuning(braise, "alone", base, chats(6), *same).train()
    split = tuning(braise, "split", base, chats(6), *same, "trainer.devices=2", *layout).train()
    assert_close_tensors(split.first_gradients(), alone.first_gradients())
