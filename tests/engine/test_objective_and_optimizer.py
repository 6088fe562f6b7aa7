"""The recipe's names of objectives and optimizers reach the engine's job."""

import json
import re

import pytest
from support.post_training import pairs, post_training, save_chat_model
from support.programs import ROOT


@pytest.mark.parametrize(("key", "field"), [("objective", "objective"), ("optim", "optimizer")])
def test_each_name_that_a_recipe_may_give_is_that_of_the_job(braise, key, field):
    """A word that the key table has and the enum lacks would read as the default, in silence."""
    save_chat_model(braise.folder / "base")
    run = post_training(braise, "named", pairs())
    needs = {"distill": ["model.objective.teacher=base"], "grpo": ["model.objective.reward=contains"]}
    # The native dialect's row comes first.
    row = re.search(
        rf"^\| `model\.{key}\.name` \| (?:one of )?(.*?) \|", (ROOT / "docs/keys.md").read_text(), re.M
    )
    assert row
    for name in row[1].split(", "):
        job = json.loads(run.prepare(f"model.{key}.name={name}", *needs.get(name, [])).read_text())
        assert job[field]["name"] == name
    assert f"model.{key}.name" in braise.refuses(*run.words, f"model.{key}.name=other", "--dry-run")
