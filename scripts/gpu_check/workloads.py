"""The benchmarks' models, recipes and rows, which Braise and its peers both read."""

import random
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np

Json = dict[str, Any]

NO_TARGET = -100
LORA_TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
WARM_UP_STEPS = 3  # They compile graphs, grow the allocator, and let recompute and FP8's scales settle.

# What each recipe puts in job.json that bears on speed, given plenty of data. A bundle has no recipes, so
# tests/gpu holds these to the real ones.
RECIPES: dict[str, Json] = {
    "training/pretrain": {
        "data": {"row_length": 2048, "packing": True},
        "batch": {"micro_rows": 2, "global_rows": 32},
        "compute": {"recompute": "auto", "deterministic": False, "offload_activations": False},
        "lora": None,
    },
    "fine-tuning/lora": {
        "data": {"row_length": 2048, "packing": True},
        "batch": {"micro_rows": 1, "global_rows": 8},
        "compute": {"recompute": "auto", "deterministic": False, "offload_activations": False},
        "lora": {"rank": 32, "alpha": 16, "dropout": 0, "targets": LORA_TARGETS, "quantize_base": False},
    },
}

QUANTILES = (0, 0.1, 0.25, 0.5, 0.75, 0.9, 0.99, 0.999, 1)


@dataclass(frozen=True)
class Corpus:
    """A data set's document lengths at each of QUANTILES, in SmolLM2's tokens."""

    name: str
    lengths: tuple[int, ...]
    prompt_share: float = 0  # The start of each document, which is not learned.

    def draw_length(self, generator: random.Random) -> int:
        return round(float(np.interp(generator.random(), QUANTILES, self.lengths)))

    def scaled(self, factor: float) -> "Corpus":
        lengths = tuple(max(2, round(length * factor)) for length in self.lengths)
        return replace(self, name=f"{self.name} x {factor:g}", lengths=lengths)


# GSM8K's training problems in the chat template, and Tiny Shakespeare cut at its blank lines.
GSM8K = Corpus("GSM8K", (97, 141, 165, 204, 255, 312, 425, 508, 570), prompt_share=0.42)
SHAKESPEARE = Corpus("Shakespeare's speeches", (3, 13, 17, 28, 53, 102, 305, 556, 853))


@dataclass(frozen=True)
class Workload:
    name: str
    recipe: Json
    corpus: Corpus
    layers: int
    hidden: int
    ffn: int
    heads: int = 32
    kv_heads: int = 8
    vocab: int = 128256
    tied: bool = False
    timed_steps: int = 3

    @property
    def head_dim(self) -> int:
        return self.hidden // self.heads

    @property
    def row_length(self) -> int:
        return int(self.recipe["data"]["row_length"])

    @property
    def step_rows(self) -> int:
        return int(self.recipe["batch"]["global_rows"])

    @property
    def step_tokens(self) -> int:
        return self.step_rows * self.row_length

    def with_recipe(self, section: str, **changes: Any) -> "Workload":
        return replace(self, recipe=self.recipe | {section: self.recipe[section] | changes})

    def shrunk(self) -> "Workload":
        """The same code paths in a second on a CPU."""
        small = replace(self, layers=2, hidden=64, ffn=96, heads=4, kv_heads=2, vocab=272, timed_steps=2)
        small = replace(small, corpus=self.corpus.scaled(16 / self.corpus.lengths[3]))
        return small.with_recipe("data", row_length=64).with_recipe(
            "batch", global_rows=min(self.step_rows, 8)
        )

    def steps(self) -> list[list[Json]]:
        """Each step's rows, the warm-up first. They are full: a row's last document is cut to fit."""
        generator, ids = random.Random(0), np.random.default_rng(0)

        def make_row() -> Json:
            lengths: list[int] = []
            while room := self.row_length - sum(lengths):
                lengths.append(min(room, self.corpus.draw_length(generator)))
            tokens = ids.integers(self.vocab, size=self.row_length)
            targets = np.roll(tokens, -1)
            for end, length in zip(accumulate(lengths), lengths, strict=True):
                targets[end - length : end - length + int(length * self.corpus.prompt_share)] = NO_TARGET
                targets[end - 1] = NO_TARGET
            return {"ids": tokens, "targets": targets, "document_lengths": lengths}

        return [[make_row() for _ in range(self.step_rows)] for _ in range(WARM_UP_STEPS + self.timed_steps)]

    def flops(self, rows: list[Json]) -> int:
        """Model FLOPs as docs/gpu.md defines them, worked out apart from the engine's own count."""
        kv = self.kv_heads * self.head_dim
        square, wide = (self.hidden, self.hidden), (self.hidden, self.ffn)
        shapes = [square, square, (self.hidden, kv), (self.hidden, kv), wide, wide, wide]
        lora = self.recipe["lora"]
        per_weight = 4 if lora else 6
        per_token = per_weight * sum(a * b for a, b in shapes)
        if lora:
            per_token += 6 * lora["rank"] * sum(a + b for a, b in shapes)
        labelled = sum(int((row["targets"] != NO_TARGET).sum()) for row in rows)
        squares = sum(length**2 for row in rows for length in row["document_lengths"])
        layer = per_token * len(rows) * self.row_length + 6 * self.hidden * squares
        return int(self.layers * layer + per_weight * self.hidden * self.vocab * labelled)


PRETRAIN, LORA = RECIPES["training/pretrain"], RECIPES["fine-tuning/lora"]
WORKLOADS = {
    "1b": Workload("Llama 3.2 1B", PRETRAIN, SHAKESPEARE, layers=16, hidden=2048, ffn=8192, tied=True),
    "8b-layers": Workload("8 layers of Llama 3.1 8B", PRETRAIN, GSM8K, layers=8, hidden=4096, ffn=14336),
    "8b-lora": Workload("Llama 3.1 8B, LoRA", LORA, GSM8K, layers=32, hidden=4096, ffn=14336),
}
