"""Fine-tunes on three unlike tasks, with a recipe's defaults and with their neighbours.

The exit status is 1 if some neighbour is clearly better on one task, and not clearly worse on any.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from programs import braise
from tasks import Task, load_tasks

# Smaller differences are within what another seed does.
CLEAR_REWARD = 0.1
CLEAR_LOSS = 0.02


def score(task: Task, recipe: str, model: str, overrides: list[str]) -> tuple[float, float]:
    """The reward on the test records, or else their loss; and the run's peak rate."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for name, records in (("train", task.train), ("test", task.test)):
            (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        source = [f"model.hf_model_name_or_path={model}", "model.data.train_dir=train.jsonl"]
        run = braise(folder, "run", f"fine-tuning/{recipe}", *source, *overrides, XDG_STATE_HOME=scratch)
        scoring = ["--reward", task.reward, "--max-new-tokens", "48"] if task.reward else []
        result = braise(folder, "eval", run["model"], "--data", "test.jsonl", *scoring)
        rate = json.loads((Path(run["run_dir"]) / "job.json").read_text())["schedule"]["peak"]
        return result["reward" if task.reward else "loss"], rate


def neighbours(rate: float) -> list[str]:
    return [
        f"model.optim.lr={rate / 3:.3g}",
        f"model.optim.lr={rate * 3:.3g}",
        "trainer.max_epochs=2",
        "trainer.max_epochs=5",
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="the folder of GSM8K's train.jsonl and test.jsonl")
    parser.add_argument("--recipe", default="lora", choices=["lora", "qlora", "sft"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", nargs="+", metavar="TASK")
    parser.add_argument("--settings", nargs="+", metavar="OVERRIDES", help="in place of the neighbours")
    options = parser.parse_args()
    tasks = {
        name: task for name, task in load_tasks(options.gsm8k).items() if name in (options.only or [name])
    }

    def measure(setting: str) -> tuple[list[float], float]:
        results = [score(task, options.recipe, options.model, setting.split()) for task in tasks.values()]
        figures = "  ".join(f"{name} {figure:.3f}" for name, (figure, _) in zip(tasks, results, strict=True))
        print(f"{figures}  {options.recipe} {setting or 'defaults'}", flush=True)
        return [figure for figure, _ in results], results[0][1]

    defaults, rate = measure("")
    beaten = False
    for setting in options.settings or neighbours(rate):
        gains = [
            (figure - default) / (CLEAR_REWARD if task.reward else -CLEAR_LOSS)
            for task, figure, default in zip(tasks.values(), measure(setting)[0], defaults, strict=True)
        ]
        beaten |= max(gains) >= 1 and min(gains) > -1
    return int(beaten)


if __name__ == "__main__":
    sys.exit(main())
