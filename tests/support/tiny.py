"""The smallest run worth starting, for tests of what happens around training."""

import yaml

RUN = ("run", "tiny.yaml")
# Adam moves a weight by about lr * g / (|g| + epsilon). A gradient is rounded by some 1e-8, so with the usual
# epsilon, rounding alone decides the whole step of a weight whose gradient is near zero, and later figures
# follow. This one holds that to a five-hundredth of a step, and is still far below an ordinary gradient.
ADAM_EPSILON = 1e-5
ENDLESS = "trainer.max_steps=100000000"
MODEL = {
    "num_hidden_layers": 1,
    "hidden_size": 16,
    "num_attention_heads": 2,
    "intermediate_size": 32,
    "max_context_width": 16,
    "data": {"train_dir": "text.txt", "tokenizer_name": "bytes"},
}


def recipe_text(trainer, **model):
    compute = {"accelerator": "cpu", "precision": 32}
    model["optim"] = {"eps": ADAM_EPSILON, **model.get("optim", {})}
    return yaml.safe_dump({"trainer": compute | trainer, "model": MODEL | model})


def write_tiny(folder, recipe, text):
    (folder / "tiny.yaml").write_text(recipe)
    (folder / "text.txt").write_text(text)
