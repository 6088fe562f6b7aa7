"""What a run says that it gained, which step it ships, and when it stops early."""

import json
import sys

import pytest
import torch
from huggingface_hub import ModelCard
from support.chats import greedy_ids, prompt_ids
from support.models import load
from support.programs import write_json_lines
from support.ranks import Layout
from support.runs import POLICY, Run

EARLY = "exp_manager.early_stopping_callback_params"
# The held-out answers are like the others in form only, so their loss falls and then rises.
TRAIN = [{"prompt": f"q{at}", "completion": f"it is {letter}"} for at, letter in enumerate("abcdef")]
HELD_OUT = [
    {"prompt": f"q{at}", "completion": f"it {word}"} for at, word in enumerate(["is a", "was", "XYZ"])
]


@pytest.fixture
def new_run(braise, llama):
    write_json_lines(braise.folder / "train.jsonl", TRAIN)
    write_json_lines(braise.folder / "val.jsonl", HELD_OUT)
    settings = [
        "model.hf_model_name_or_path=base",
        "model.data.train_dir=train.jsonl",
        "model.data.val_dir=val.jsonl",
        "model.data.packing=false",
        "model.global_batch_size=6",
        "model.optim.lr=5e-3",
        "trainer.max_steps=40",
        "trainer.val_check_interval=2",
        "model.objective.max_new_tokens=10",
    ]
    return lambda name, *overrides: Run(braise, name, *settings, *overrides)


def asking(record):
    return {"messages": [{"role": "user", "content": record["prompt"]}]}


def held_out_loss(folder, tokenizer):
    model, losses = load(folder), []
    for record in HELD_OUT:
        prompt = prompt_ids(tokenizer, asking(record))
        ids = torch.tensor([*prompt, *tokenizer(record["completion"]).input_ids, tokenizer.eos_token_id])
        scores = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
        losses += (-scores[len(prompt) - 1 :, 0]).tolist()
    return sum(losses) / len(losses)


def held_out_answers(folder, tokenizer):
    model, stops = load(folder), [tokenizer.eos_token_id, 2]
    answers = [greedy_ids(model, prompt_ids(tokenizer, asking(record)), stops, 10) for record in HELD_OUT]
    return tokenizer.batch_decode(answers, skip_special_tokens=True)


def validations(run, field="val_loss"):
    return {line["step"]: line[field] for line in run.metrics if field in line}


def outcome_of(run, *overrides):
    return json.loads(run.train(*overrides, "--json").result.stdout)["outcome"]


def test_the_best_step_is_shipped(braise, llama, new_run):
    run = new_run("best", f"{POLICY}.monitor=val_loss")
    text = run.train().result.stdout
    losses = validations(run)
    best = min(losses, key=losses.get)
    assert 2 < best < 40 and losses[40] > losses[best] + 0.1

    untuned = held_out_loss(braise.folder / "base", llama)
    assert held_out_loss(run.folder / "model", llama) == pytest.approx(losses[best], rel=1e-5)
    assert f"{untuned:.4f} untuned, {losses[best]:.4f} at step {best}" in text
    assert braise.json("eval", "best")["loss"] == pytest.approx(losses[best], rel=1e-5)
    braise("export", "best", "--output", "again")
    assert held_out_loss(braise.folder / "again", llama) == pytest.approx(losses[best], rel=1e-5)

    again = outcome_of(run)
    assert (again["step"], again["last_step"], again["chosen_by"]) == (best, 40, "val_loss")
    assert again["baseline"]["val_loss"] == pytest.approx(untuned, rel=1e-5)
    assert [sample["prompt"] for sample in again["figures"]["samples"]] == ["q0", "q1", "q2"]

    for folder in (run.folder / "model", braise.folder / "again"):
        card = ModelCard.load(folder / "README.md")
        assert card.data.library_name == "transformers"
        for part in (
            "`base`",
            "`train.jsonl` (6 rows)",
            "(3 rows)",
            "0.005",
            f"{untuned:.4f} | {losses[best]:.4f}",
            "best of 40",
        ):
            assert part in card.text
        assert str(braise.folder) not in card.content

    report = braise.json("report", "best")
    assert report["runs"][0]["outcome"] == again
    page = (braise.folder / "report.html").read_text()
    for part in (f"{untuned:.4f}", f"{losses[best]:.4f}", "<circle", "checkbox", "it XYZ"):
        assert part in page


def test_the_best_step_outlives_a_break(braise, llama, new_run):
    settings = (f"{POLICY}.monitor=val_loss", "model.lr_decay_iters=40")
    whole, broken = new_run("whole", *settings), new_run("broken", *settings)
    expected = outcome_of(whole)
    broken.train(f"trainer.max_steps={expected['step'] + 2}")
    assert outcome_of(broken) == expected
    weights = [(run.folder / "model/model.safetensors").read_bytes() for run in (whole, broken)]
    assert weights[0] == weights[1]


def test_without_a_monitor_the_last_step_is_shipped(braise, llama, new_run):
    run = new_run("last")
    outcome = outcome_of(run)
    assert (outcome["step"], outcome["chosen_by"]) == (40, "step")
    assert held_out_loss(run.folder / "model", llama) == pytest.approx(
        outcome["figures"]["val_loss"], rel=1e-5
    )
    answers = [sample["answer"] for sample in outcome["figures"]["samples"]]
    assert answers == held_out_answers(run.folder / "model", llama)


def test_a_ranking_that_would_ship_the_worst_step_is_refused(new_run):
    run = new_run("worst", f"{POLICY}.monitor=val_loss", f"{POLICY}.mode=max")
    assert "set it to min" in run.train(status=2).result.stderr


def test_early_stopping(new_run):
    run = new_run("early", "exp_manager.create_early_stopping_callback=true", f"{EARLY}.patience=2")
    outcome = outcome_of(run)
    losses = validations(run)
    assert outcome["stopped_early"] and outcome["step"] == min(losses, key=losses.get)
    assert outcome["last_step"] == outcome["step"] + 4 == run.metrics[-1]["step"] < 40
    assert outcome_of(run) == outcome
    assert outcome_of(run, f"{EARLY}.patience=3")["last_step"] == outcome["step"] + 6


@pytest.mark.parametrize(
    "layout", [Layout(), Layout(data=2), Layout(tensor=2), Layout(pipeline=2), Layout(context=2)], ids=str
)
def test_validation_by_reward(llama, new_run, layout):
    sizes = ("trainer.max_steps=30", "trainer.val_check_interval=10")
    run = new_run("reward", "model.objective.reward=exact", *sizes, *layout.overrides)
    outcome = outcome_of(run)
    rewards = validations(run, "val_reward")
    assert list(rewards) == [10, 20, 30]
    assert (outcome["chosen_by"], outcome["baseline"]["val_reward"]) == ("val_reward", 0)
    assert outcome["figures"]["val_reward"] == rewards[outcome["step"]] == max(rewards.values())
    answers = held_out_answers(run.folder / "model", llama)
    right = sum(text.strip() == record["completion"] for text, record in zip(answers, HELD_OUT, strict=True))
    assert right == 1 and outcome["figures"]["val_reward"] == pytest.approx(right / 3)


def test_a_reward_command_that_fails(braise, new_run):
    """It stops a run that has not begun, and costs one that has only that validation's reward."""
    script = braise.folder / "reward.py"
    reward = f"model.objective.reward={{command:['{sys.executable}',reward.py]}}"
    run = new_run("command", reward, "trainer.max_steps=6")
    script.write_text("raise SystemExit('no judge')")
    assert "no judge" in run.train(status=2).result.stderr
    assert not run.checkpoints

    script.write_text(
        "import json, sys\n"
        "for count, line in enumerate(sys.stdin):\n"
        "    assert count < 6, 'worn out'\n"
        "    print(json.dumps({'id': json.loads(line)['id'], 'reward': 5 + count // 3}))\n"
    )
    assert "worn out" in run.train().result.stderr
    assert validations(run, "val_reward") == {2: 6, 6: 5}
    assert outcome_of(run)["step"] == 2
