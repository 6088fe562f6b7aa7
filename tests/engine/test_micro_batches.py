"""Micro-batches sized by tokens: rows of many lengths train the same, in the same memory."""

import random
from itertools import pairwise

import pytest
from support.models import save_tiny_llama
from support.programs import write_json_lines
from support.ranks import Layout
from support.reference import assert_close_tensors, assert_same_bits
from support.runs import NO_OUTPUT, TINY, Run, tokenized_rows, tuning


def test_short_rows_share_micro_batches_and_keep_their_dropout(braise, tmp_path):
    base = save_tiny_llama(tmp_path / "base", attention_dropout=0.2)
    rows = tokenized_rows(24, lengths=(3, 20))
    validation = write_json_lines(tmp_path / "val.jsonl", tokenized_rows(20, seed=1, lengths=(3, 20)))
    common = [
        "trainer.precision=32",
        "trainer.max_steps=2",
        "model.global_batch_size=12",
        "model.data.packing=false",
        f"model.data.val_dir={validation}",
    ]

    def train(name, *overrides):
        return tuning(braise, name, base, rows, *common, *overrides).train()

    # Either limit is 12 rows, though far more would fit into that many micro-batches.
    whole = train(
        "whole", "model.train_batch_size=12", "model.val_batch_size=12", "trainer.limit_val_batches=1"
    )
    apart = ["model.train_batch_size=1", "model.val_batch_size=1", "trainer.limit_val_batches=6"]
    dealt = train("dealt", *apart, *Layout(data=2).overrides)
    assert_close_tensors(dealt.first_gradients(), whole.first_gradients(), 1e-5)
    assert dealt.metrics[-1]["val_loss"] == pytest.approx(whole.metrics[-1]["val_loss"], rel=1e-5)

    # Rows that fit into one micro-batch are one, whatever its count of full rows, and so round alike.
    assert sum(len(row["input_ids"]) for row in rows[:12]) <= 3 * 64
    assert_same_bits(
        train("shared", "model.train_batch_size=3").state("exp_avg", 1), whole.state("exp_avg", 1)
    )


@pytest.mark.parametrize("precision", ["32", "bf16"])
def test_memory_stays_flat_over_rows_of_many_lengths(braise, tmp_path, precision):
    generator = random.Random(0)
    texts = [{"text": "".join(generator.choices("abc de", k=generator.randint(20, 250)))} for _ in range(400)]
    words = [
        *TINY,
        *NO_OUTPUT,
        "model.hidden_size=64",
        "model.intermediate_size=192",
        "model.max_context_width=256",
        "model.train_batch_size=2",
        f"model.data.train_dir={write_json_lines(tmp_path / 'texts.jsonl', texts)}",
        "model.data.tokenizer_name=bytes",
        "model.data.packing=false",
        f"trainer.precision={precision}",
        "trainer.max_steps=200",
    ]
    run = Run(braise, "run", *words).train()
    tokens = run.series("tokens")
    assert len({after - before for before, after in pairwise(tokens)}) > 100
    peaks = run.series("peak_memory_bytes")
    # A cache by shape grows by megabytes with each new length.
    assert peaks[-1] - peaks[30] < 8e6
