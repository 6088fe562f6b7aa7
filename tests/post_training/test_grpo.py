"""What GRPO samples, what it leaves out, and what it says."""

import json
import math

import pytest
import torch
from support.models import load, save_adapter
from support.post_training import (
    REWARD,
    SAMPLES,
    command_reward,
    grpo,
    play_agent,
    prompts,
    turn,
    with_held_out,
)
from support.programs import write_json_lines
from support.reference import assert_close_tensors, assert_same_bits

ONE_STEP = "trainer.max_steps=1"


def log_probabilities(model, prompt, answer):
    logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(answer)), answer]


@pytest.mark.parametrize("method", ["null", "lora", "qlora_4bit"])
def test_the_sampler_is_the_model_in_training(braise, method):
    """At another temperature too, and after updates that move it far."""
    overrides = ["model.optim.lr=3e-2", f"model.peft.peft_type={method}", "trainer.max_steps=5"]
    run = grpo(braise, "run", *overrides, temperature=0.7, beta=0.01).train()
    assert max(run.series("kl")) > 0.1
    assert max(run.series("sampler_gap")) < 1e-4


@pytest.mark.parametrize("precision", ["32", "bf16"])
def test_from_an_adapter_the_first_kl_is_zero(braise, tmp_path, precision):
    save_adapter(tmp_path / "adapter", tmp_path / "base", use_dora=True, modules_to_save=["norm"])
    adapter = [
        "model.peft.peft_type=lora",
        "model.peft.initial_adapter=adapter",
        f"trainer.precision={precision}",
    ]
    first, second = grpo(braise, "run", *adapter, "trainer.max_steps=2", beta=0.1).train().series("kl")
    assert first == 0 < second


def test_sampled_ids_are_trained_as_they_are_and_a_failed_reward_is_no_zero(braise, tmp_path, tokenizer):
    def reward(ids):
        return None if ids[0] % 4 == 0 else 5 + ids[-1] % 7

    run = grpo(braise, "run", ONE_STEP)
    [(asked, answers)] = play_agent(run, reward)
    # Most are no valid text, so a second tokenizing would change them.
    assert any(tokenizer(tokenizer.decode(ids))["input_ids"] != ids for ids in answers)
    model = load(tmp_path / "base")
    scored = [index for index, ids in enumerate(answers) if reward(ids) is not None]
    assert run.series("failed_rewards") == [len(answers) - len(scored)] != [0]
    for index in scored:
        group = torch.tensor(
            [float(reward(answers[other])) for other in scored if other // SAMPLES == index // SAMPLES]
        )
        advantage = ((reward(answers[index]) - group.mean()) / (group.std() + 1e-4)).nan_to_num()
        total = sum(len(answers[other]) for other in scored)
        (-advantage * log_probabilities(model, asked[index], answers[index]).sum() / total).backward()
    assert_close_tensors(
        run.first_gradients(), {name: weight.grad for name, weight in model.named_parameters()}
    )
    surprise = torch.cat(
        [-log_probabilities(model, *both) for both in zip(asked, answers, strict=True)]
    ).mean()
    assert run.series("entropy") == pytest.approx([surprise.item()], rel=1e-4)


def test_any_end_id_completes_an_answer(braise, tmp_path, tokenizer):
    ends = [tokenizer.eos_token_id, *range(100, 160)]
    (tmp_path / "base" / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    run = grpo(braise, "run", ONE_STEP)
    [(_, answers)] = play_agent(run, len)
    assert any(ids[-1] in ends[1:] for ids in answers)
    assert not any(set(ids[:-1]) & set(ends) for ids in answers)
    assert run.series("truncated") == pytest.approx(
        [sum(ids[-1] not in ends for ids in answers) / len(answers)]
    )


def test_a_batch_that_is_all_masked_changes_nothing(braise, tmp_path):
    model = load(tmp_path / "base")
    torch.nn.init.zeros_(model.lm_head.weight)
    model.save_pretrained(tmp_path / "base")
    run = grpo(braise, "run", ONE_STEP, max_new_tokens=1, mask_truncated="true").train()
    assert [run.metrics[0][field] for field in ("truncated", "loss", "grad_norm")] == [1, 0, 0]
    assert "were all cut off" in run.result.stderr


@pytest.mark.parametrize("overrides", [[], ["trainer.devices=2", "model.pipeline_model_parallel_degree=2"]])
def test_equal_rewards_cost_no_backward_pass_and_earn_a_warning(braise, tmp_path, overrides):
    program = REWARD.replace('sum(asked["completion"].encode()) % 3', "0.1")
    run = grpo(
        braise, "run", "trainer.max_steps=2", *overrides, reward=command_reward(tmp_path, program), samples=3
    ).train()
    assert run.series("tokens") == run.series("grad_norm") == [0, 0]
    assert (
        "nothing has been learned so far: each prompt's answers all got the same reward" in run.result.stderr
    )
    assert "Most answers were cut off" not in run.result.stderr
    assert_same_bits(run.state("weight"), load(tmp_path / "base").state_dict())
    short = run.train("run.name=short", "model.objective.max_new_tokens=1")
    assert "Most answers were cut off" in short.result.stderr


def test_a_command_gets_each_answer_with_its_own_record(braise, tmp_path):
    program = """
import json, os, sys
for line in sys.stdin:
    with open(f"asked-{os.getpid()}.jsonl", "a") as file:
        file.write(line)
    asked = json.loads(line)
    print(json.dumps({"id": asked["id"], "reward": asked["record"]["number"]}))
"""
    reward = command_reward(tmp_path, program).replace("}", ", weight: 2}")
    records = [record | {"answer": "never"} for record in prompts()]
    run = grpo(
        braise, "run", "trainer.max_steps=2", records=records, reward=f"[{reward}, exact]", reward_workers=2
    ).train()
    assert run.series("reward") == [2, 8]
    files = list(tmp_path.glob("asked-*"))
    asked = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    assert len(files) == 2
    assert sorted(one["record"]["number"] for one in asked) == sorted([*range(6)] * SAMPLES)
    assert all(
        one["prompt"] == one["record"]["prompt"] and "<|shut|>" not in one["completion"] for one in asked
    )
    assert '"sampled"' not in "".join(log.read_text() for log in (run.folder / "logs").iterdir())


def test_a_command_that_dies_loses_no_step(braise, tmp_path):
    program = """
import json, sys
for count, line in enumerate(sys.stdin):
    if count == 30:
        sys.exit("out of luck")
    asked = json.loads(line)
    print(json.dumps({"id": asked["id"], "reward": sum(asked["completion"].encode()) % 3}))
"""
    rarely = ["trainer.max_steps=5", "exp_manager.checkpoint_callback_params.every_n_train_steps=100"]
    whole = grpo(braise, "whole", *rarely).train()
    broken = grpo(braise, "broken", *rarely, reward=command_reward(tmp_path, program)).train()
    assert "out of luck" in broken.result.stderr
    assert list(broken.checkpoints) == [2, 4, 5]
    assert_same_bits(broken.state("weight"), whole.state("weight"))


def test_a_prompt_that_a_preset_cannot_score_is_refused_by_its_line(braise):
    records = [
        {"prompt": turn("user", "a"), "reward_model": {"style": "rule", "ground_truth": "7"}},
        {"prompt": "b"},
    ]
    message = grpo(braise, "run", records=records, reward="gsm8k").train(status=2).result.stderr
    assert "run.jsonl, line 2: the reward `gsm8k` cannot score this record" in message


def test_a_chosen_answer_is_never_taken_for_the_prompt(braise):
    records = [{"prompt": prompt, "chosen": "yes", "rejected": "no"} for prompt in ("a", None)]
    message = grpo(braise, "run", records=records).train(status=2).result.stderr
    assert "line 2: it has a chosen answer, but no prompt" in message


def test_prompts_and_answers_stay_within_a_row(braise):
    records = [{"prompt": "a" * 58}, {"prompt": "b" * 70}, {"prompt": "c"}]
    run = grpo(braise, "run", ONE_STEP, records=records)
    [(asked, answers)] = play_agent(run, len)
    assert max(len(prompt + answer) for prompt, answer in zip(asked, answers, strict=True)) == 64
    assert len({tuple(prompt) for prompt in asked}) == 2
    assert (
        "line 2: its prompt has 75 tokens"
        in run.train("run.name=b", "model.data.truncate=false", status=2).result.stderr
    )


def test_a_run_learns_and_ships_its_best_step(braise, tmp_path):
    program = """
import json, sys
for asked in map(json.loads, sys.stdin):
    print(json.dumps({"id": asked["id"], "reward": sum(map(str.isupper, asked["completion"])) / 12}))
"""
    settings = [
        "trainer.max_steps=30",
        "trainer.val_check_interval=10",
        "model.optim.lr=1e-2",
        "model.optim.sched.min_lr=1e-2",
    ]
    run = grpo(
        braise,
        "run",
        with_held_out(braise, prompts(8)),
        *settings,
        reward=command_reward(tmp_path, program),
        samples=8,
    ).train()
    outcome = json.loads((run.folder / "outcome.json").read_text())
    assert outcome["chosen_by"] == "val_reward"
    assert outcome["figures"]["val_reward"] > outcome["baseline"]["val_reward"] + 0.4
    assert all(math.isfinite(line["loss"]) for line in run.metrics)
    braise("report", run.folder, "--output", "report.html")
    page = (tmp_path / "report.html").read_text()
    assert all(
        f"<h2>{title}" in page for title in ("Reward", "Entropy", "Tokens in an answer", "Sample answers")
    )
    assert "changed" in run.train("trainer.max_steps=31", "model.objective.samples=2", status=2).result.stderr


def test_held_out_prompts_are_never_trained_on(braise, tmp_path):
    program = """
import json, sys
for asked in map(json.loads, sys.stdin):
    print(json.dumps(asked["record"]["number"]), file=open("asked.txt", "a"))
    print(json.dumps({"id": asked["id"], "reward": 1}))
"""
    write_json_lines(tmp_path / "data.jsonl", prompts(20))
    words = [
        "model.hf_model_name_or_path=base",
        "model.data.train_dir=data.jsonl",
        "model.data.held_out_share=0.3",
        "model.global_batch_size=1",
    ]
    words += [
        f"model.objective.reward={command_reward(tmp_path, program)}",
        "model.objective.max_new_tokens=2",
    ]
    braise("run", "fine-tuning/grpo", *words, "trainer.max_epochs=1", "trainer.val_check_interval=1.0")
    asked = (tmp_path / "asked.txt").read_text().split()
    # Twice for validation, or once for each of the samples.
    assert {asked.count(str(number)) for number in range(20)} == {2, 8}
    assert "add --reward" in braise.refuses("eval", "results/grpo")
