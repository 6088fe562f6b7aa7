"""Drives `data prepare` and `data preview` on a tiny model."""

import json
import subprocess

from support.programs import BIN
from support.shards import NO_TARGET, read_shards

START, END = 256, 257

RECIPE = """
model:
  num_hidden_layers: 1
  hidden_size: 16
  num_attention_heads: 2
  intermediate_size: 16
  max_context_width: 256
  data: {tokenizer_name: bytes, shuffle: false, packing: false}
trainer: {precision: 32, limit_val_batches: 1.0}
"""

MODEL_KEYS = {"max_context_width", "vocab_size", "seed"}


class Data:
    """Keyword arguments are keys under `model.data`, or MODEL_KEYS under `model`."""

    def __init__(self, braise):
        self.braise = braise
        self.cache = braise.folder / "results" / ".cache"
        (braise.folder / "recipe.yaml").write_text(RECIPE)

    def words(self, source, **settings):
        def spell(value):
            if isinstance(value, list):
                return "[" + ",".join(map(spell, value)) + "]"
            if isinstance(value, dict):
                return "{" + ",".join(f"{key}:{spell(each)}" for key, each in value.items()) + "}"
            return json.dumps(value, default=str, ensure_ascii=False)

        return ["recipe.yaml"] + [
            f"model.{'' if key in MODEL_KEYS else 'data.'}{key}={spell(value)}"
            for key, value in {"train_dir": source, **settings}.items()
        ]

    def start(self, command, source, wrapper=(), **settings):
        return subprocess.Popen(
            [*wrapper, BIN / "braise", "data", command, *self.words(source, **settings), "--json"],
            cwd=self.braise.folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        )

    def prepare(self, source, env=None, **settings):
        return self.braise.json("data", "prepare", *self.words(source, **settings), env=env)

    def rows(self, source, **settings):
        return read_shards(self.prepare(source, **settings)["train_shards"])

    def texts(self, source, **settings):
        """Each row's text, under the `bytes` tokenizer."""
        return [text_of(row["ids"]) for row in self.rows(source, **settings)]

    def preview(self, source, limit=100, **settings):
        records = self.braise.json("data", "preview", *self.words(source, **settings), "--limit", limit)
        return [(record["input_ids"], record["labels"]) for record in records]

    def refusal(self, source, **settings):
        before = sorted(self.braise.folder.rglob("*"))
        message = self.braise.refuses("data", "prepare", *self.words(source, **settings))
        assert sorted(self.braise.folder.rglob("*")) == before, "a refusal must leave nothing behind"
        return message


def text_of(ids):
    return bytes(each for each in ids if each < 256).decode(errors="replace")


def labelled(*runs):
    """Ids and labels from runs of ids that are in turn not learned and learned."""
    ids = [each for run in runs for each in run]
    labels = [each if index % 2 else NO_TARGET for index, run in enumerate(runs) for each in run]
    return ids, labels


def byte_pair(prompt, completion):
    return labelled([START, *prompt.encode(), *b"\n\n"], [*completion.encode(), END])


def documents(rows):
    """(ids, targets) of each document in each row."""
    for row in rows:
        start = 0
        for length in row["document_lengths"]:
            yield row["ids"][start : start + length], row["targets"][start : start + length]
            start += length
