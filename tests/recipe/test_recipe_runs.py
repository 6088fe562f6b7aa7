"""Recipes through `braise run`."""

import copy
import json
import math
import random
import re

import pytest
import yaml
from support.catalog import planned_job
from support.programs import ROOT, series

ONE_DEVICE = [
    "trainer.devices=1",
    "trainer.num_nodes=1",
    "trainer.accelerator=cpu",
    "model.shard_degree=1",
    "model.tensor_model_parallel_degree=1",
    "model.context_parallel_degree=1",
]
TINY = [
    "model.num_hidden_layers=2",
    "model.hidden_size=64",
    "model.num_attention_heads=4",
    "model.num_key_value_heads=2",
    "model.intermediate_size=96",
    "model.vocab_size=272",
    "model.max_context_width=32",
]


def key_paths(block, path=()):
    for key, value in block.items():
        yield (*path, key)
        if isinstance(value, dict):
            yield from key_paths(value, (*path, key))


def misspell(word, rng):
    at = rng.randrange(len(word) - 1)
    doubled = word[: at + 1] + word[at:]
    swapped = word[:at] + word[at + 1] + word[at] + word[at + 2 :]
    return rng.choice([doubled, swapped if swapped != word else doubled])


def check_every_key_misspelt(braise, recipe):
    rng = random.Random(0)
    recipe.pop("defaults", None)
    for *parents, key in key_paths(recipe):
        if "viztracer" in parents:  # The tracer's options are not Braise's to check.
            continue
        changed = block = copy.deepcopy(recipe)
        for parent in parents:
            block = block[parent]
        wrong = misspell(key, rng)
        block[wrong] = block.pop(key)
        text = yaml.safe_dump(changed, sort_keys=False)
        (braise.folder / "my.yaml").write_text(text)
        line = 1 + [line.strip().split(":")[0] for line in text.splitlines()].index(wrong)
        wrong_path, right_path = (".".join([*parents, name]) for name in (wrong, key))
        expected = f"my.yaml:{line}: {wrong_path} is not a key; did you mean {right_path}?"
        assert expected in braise.refuses("run", "my.yaml")
        assert f"did you mean {right_path}?" in braise.refuses(
            "run", "quickstart", f"+recipes.{wrong_path}=1"
        )
    assert [file.name for file in braise.folder.iterdir()] == ["my.yaml"]


@pytest.mark.parametrize("name", ["quickstart", "training/pretrain", "fine-tuning/sft"])
def test_every_key_of_a_catalog_recipe_misspelt(braise, name):
    check_every_key_misspelt(braise, yaml.safe_load((ROOT / "recipes" / f"{name}.yaml").read_text()))


def test_every_key_of_an_upstream_recipe_misspelt(braise, test_data):
    path = test_data / "hyperpod-recipes/recipes/fine-tuning/llama/hf_llama3_8b_seq8k_gpu_lora.yaml"
    check_every_key_misspelt(braise, yaml.safe_load(path.read_text()))


def test_a_shrunk_upstream_recipe_trains(braise, test_data):
    words = ["--config-path", test_data / "hyperpod-recipes", "cluster=local", "cluster_type=local"]
    words += ["recipes=training/llama/hf_llama3_2_1b_seq8k_gpu_p5x1_pretrain", "trainer.max_steps=3"]
    braise("run", *words, *ONE_DEVICE, *TINY)
    run = braise.folder / "results/llama3.2-1b"
    losses = series(run, "loss")
    assert losses == pytest.approx([math.log(272)] * 3, abs=0.3)
    config = json.loads((run / "model/config.json").read_text())
    assert (config["tie_word_embeddings"], config["rope_scaling"]["factor"]) == (True, 32)


def test_the_manual_s_recipe_is_whole(braise):
    page = (ROOT / "docs/recipes.md").read_text()
    alone, extending = re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)
    (braise.folder / "train.txt").write_text("Some text to learn from.\n" * 100)
    (braise.folder / "alone.yaml").write_text(alone)
    (braise.folder / "extending.yaml").write_text(extending)
    assert planned_job(braise, "alone.yaml")["output"]["run_dir"] == str(braise.folder / "results/alone")
    assert braise("config", "extending.yaml").stderr == ""
