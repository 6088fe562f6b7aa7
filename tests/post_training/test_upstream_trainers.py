"""A file of each of HyperPod's newer dialects trains as its native form does, and by its trainer's rules.

verl's are those of its release 0.7.0. llmft's source is not public, so its rules are transformers' and TRL's.
"""

import copy
import json
import math

import pytest
import torch
from numpy.testing import assert_allclose
from support.chats import prompt_ids
from support.models import load
from support.post_training import chats, pairs, play_agent, prompts
from support.programs import write_json_lines
from support.reference import assert_same_bits
from support.runs import Run
from support.upstream_v2 import recipe_file

HERE = ["trainer.devices=1", "trainer.precision=32", "model.hf_model_name_or_path=base"]
# Adam's usual epsilon would turn rounding into whole steps.
STEADY = ["model.optim.eps=1e-4", "model.data.shuffle=false", "model.data.held_out_share=0"]
ARGUMENTS = "training_config.training_args"
ACTOR = "training_config.actor_rollout_ref.actor"
ROLLOUT = "training_config.actor_rollout_ref.rollout"
LLMFT = [
    f"{ARGUMENTS}.{word}"
    for word in ("train_batch_size=3", "learning_rate=1e-3", "max_len=100", "lr_warmup_ratio=0.25")
]
VERL = [
    f"training_config.{word}" for word in ("data.train_batch_size=3", "optim.lr=1e-3", "data.max_length=100")
]
GRPO = [
    *(f"training_config.data.{word}" for word in ("train_batch_size=4", "max_prompt_length=24")),
    "training_config.trainer.total_epochs=2",
    *(
        f"{ACTOR}.{word}"
        for word in ("ppo_mini_batch_size=2", "optim.lr=3e-3", "kl_loss_coef=0.3", "clip_ratio_c=1.3")
    ),
    *(
        f"{ACTOR}.optim.{word}"
        for word in ("warmup_style=cosine", "lr_warmup_steps_ratio=0.3", "min_lr_ratio=0.2")
    ),
    *(f"{ROLLOUT}.n=4", f"{ROLLOUT}.response_length=10"),
]
REWARD = """
print("this must not reach the replies")
def grade({}, modulus):
    assert data_source == "mine" and extra_info == {{"n": int(ground_truth)}}
    return {{"score": sum(solution_str.encode()) % modulus}}
"""
ONE_ANSWER = REWARD.format("data_source, solution_str, ground_truth, extra_info")
IN_LISTS = f"""{ONE_ANSWER}
def by_position(a, b, c, d, modulus=3):
    return grade(a, b, c, d, modulus)["score"]
def grade_all(data_sources, solution_strs, ground_truths, extra_infos, **more):
    return [grade(*each, **more) for each in zip(data_sources, solution_strs, ground_truths, extra_infos)]
"""


def upstream_run(braise, test_data, name, records, *overrides):
    run = Run(
        braise,
        "upstream",
        *HERE,
        f"model.data.train_dir={write_json_lines(braise.folder / 'data.jsonl', records)}",
        *overrides,
    )
    run.words[1] = recipe_file(test_data, name)
    return run


def verl_prompts(count):
    return [
        {
            "prompt": each["prompt"],
            "data_source": "mine",
            "reward_model": {"ground_truth": str(n)},
            "extra_info": {"n": n},
        }
        for n, each in enumerate(prompts(count))
    ]


def python_reward(braise, function):
    (braise.folder / "my reward.py").write_text(IN_LISTS)
    words = ["path='my reward.py'", f"name={function}", "reward_kwargs={modulus:3}"]
    return [f"training_config.custom_reward_function.{word}" for word in words]


@pytest.mark.parametrize(
    ("name", "records", "overrides"),
    [
        ("llmft_qwen2_5_72b_seq4k_gpu_sft_lora", chats(14), LLMFT),
        ("llmft_qwen2_5_7b_seq4k_gpu_dpo", pairs(14), LLMFT),
        ("verl-sft-qwen-3-8b-lora", chats(14), VERL),
        ("verl-dpo-qwen-3-dot-5-4b-lora", pairs(14), VERL),
        ("verl-grpo-rlvr-qwen-2-dot-5-7b-instruct-lora", verl_prompts(14), GRPO),
        (
            "hf_llama3_8b_seq8k_gpu_dpo",
            pairs(14),
            [
                "trainer.max_steps=3",
                "trainer.accelerator=cpu",
                "model.shard_degree=1",
                "model.max_context_width=100",
            ],
        ),
    ],
)
def test_a_file_equals_its_native_form_bit_for_bit(braise, test_data, name, records, overrides):
    if "grpo" in name:
        overrides = overrides + python_reward(braise, "grade")
    if name.startswith("hf_"):
        sizes = "num_hidden_layers hidden_size num_attention_heads num_key_value_heads"
        sizes += " intermediate_size vocab_size"
        overrides = overrides + [f"model.{size}=null" for size in sizes.split()]
    run = upstream_run(braise, test_data, name, records, *overrides).train()
    (braise.folder / "native.yaml").write_text(braise("config", "--native", *run.words[1:]).stdout)
    native = Run(braise, "native")
    native.words[1] = "native.yaml"
    assert native.train().series("loss") == run.series("loss") and len(set(run.series("loss"))) > 2
    assert_same_bits(*(load(each.folder / "model").state_dict() for each in (native, run)))


def cosine(step, steps, warmup, floor=0):
    if step < warmup:
        return step / warmup
    return floor + (1 - floor) * (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2


def whole_batches(records, size, epochs):
    return [records[at : at + size] for at in range(0, len(records) - size + 1, size)] * epochs


def token_scores(model, prompt, answer):
    logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(1)[range(len(answer)), answer]


def split(tokenizer, pair, side):
    prompt = prompt_ids(tokenizer, {"messages": pair["prompt"]})
    return prompt, tokenizer.apply_chat_template(pair["prompt"] + pair[side])["input_ids"][len(prompt) :]


def assert_follows(run, model, steps, betas, decay):
    """`steps` gives each step's rate and loss in turn."""
    optimizer = torch.optim.AdamW(model.parameters(), betas=betas, eps=1e-4, weight_decay=decay)
    rates, losses, norms = [], [], []
    for rate, loss in steps:
        optimizer.param_groups[0]["lr"] = rate
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item())
        optimizer.step()
        optimizer.zero_grad()
        rates.append(rate)
        losses.append(loss.item())
    assert_allclose(run.series("lr"), rates, rtol=1e-9)
    assert_allclose(run.series("loss"), losses, rtol=1e-4, atol=2e-5)
    assert_allclose(run.series("grad_norm"), norms, rtol=2e-4, atol=2e-5)


@pytest.mark.parametrize(
    ("name", "overrides", "epochs", "warmup", "decay"),
    [
        ("llmft_qwen3_0_dot_6b_seq4k_gpu_sft_fft", LLMFT, 5, 3, 0),
        (
            "verl-sft-qwen-3-8b-fft",
            [
                *VERL,
                "training_config.trainer.total_epochs=3",
                "training_config.optim.lr_warmup_steps_ratio=0.3",
            ],
            3,
            2,
            0.1,
        ),
    ],
)
def test_sft(braise, tmp_path, test_data, tokenizer, name, overrides, epochs, warmup, decay):
    run = upstream_run(braise, test_data, name, chats(11), *overrides, *STEADY).train()
    model, batches = load(tmp_path / "base"), whole_batches(pairs(11), 3, epochs)
    steps = (
        (
            1e-3 * cosine(step, len(batches), warmup),
            -torch.cat([token_scores(model, *split(tokenizer, pair, "chosen")) for pair in batch]).mean(),
        )
        for step, batch in enumerate(batches)
    )
    assert_follows(run, model, steps, (0.9, 0.95), decay)
    assert list(run.checkpoints)[-2:] == [len(batches) - 3, len(batches)]


def cut_each_part(prompt, chosen, rejected):
    return prompt[-9:], chosen[:12], rejected[:12]


def cut_from_the_left(prompt, chosen, rejected):
    return prompt[-(30 - max(len(chosen), len(rejected))) :], chosen, rejected


LIMITS = [
    f"training_config.datasets.preprocessor_cfgs.3.max_{word}"
    for word in ("prompt_length=9", "completion_length=12")
]


@pytest.mark.parametrize(
    ("name", "overrides", "cut", "schedule", "betas", "decay"),
    [
        ("llmft_qwen3_0_dot_6b_seq4k_gpu_dpo_fft", LLMFT + LIMITS, cut_each_part, (3, 0), (0.9, 0.95), 0),
        (
            "verl-dpo-qwen-3-dot-5-9b-fft",
            [*VERL, "training_config.data.max_length=30", "training_config.data.truncation=left"],
            cut_from_the_left,
            (1, 0.1),
            (0.9, 0.999),
            0,
        ),
    ],
)
def test_dpo(braise, tmp_path, test_data, tokenizer, name, overrides, cut, schedule, betas, decay):
    run = upstream_run(braise, test_data, name, pairs(14), *overrides, *STEADY).train()
    model, reference = load(tmp_path / "base"), load(tmp_path / "base").requires_grad_(False)

    def loss(pair):
        prompt, *answers = cut(*split(tokenizer, pair, "chosen"), split(tokenizer, pair, "rejected")[1])
        chosen, rejected = (
            (token_scores(model, prompt, each) - token_scores(reference, prompt, each)).sum()
            for each in answers
        )
        return -torch.nn.functional.logsigmoid(0.01 * (chosen - rejected))

    batches = whole_batches(pairs(14), 3, 3)
    steps = (
        (1e-3 * cosine(step, 12, *schedule), sum(map(loss, batch)) / 3) for step, batch in enumerate(batches)
    )
    assert_follows(run, model, steps, betas, decay)


def test_grpo(braise, tmp_path, test_data, tokenizer):
    records = verl_prompts(13)
    run = upstream_run(
        braise,
        test_data,
        "verl-grpo-rlvr-qwen-3-8b-fft",
        records,
        *GRPO,
        *STEADY,
        "model.objective.reward=exact",
    )
    batches = play_agent(run, lambda ids: sum(ids) % 3)
    short = [
        ids for record in records if len(ids := prompt_ids(tokenizer, {"messages": record["prompt"]})) <= 24
    ]
    assert len(short) < 13 and len(short) % 4
    assert [asked[::4] for asked, _ in batches] == whole_batches(short, 4, 2)
    model = load(tmp_path / "base")
    reference = copy.deepcopy(model).requires_grad_(False)
    beyond_the_dual_clip = []

    def steps():
        for number, (asked, answers) in enumerate(batches):
            samples = list(zip(asked, answers, strict=True))
            rewards = torch.tensor([sum(ids) % 3.0 for ids in answers]).view(4, 4)
            advantages = ((rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-6)).flatten()
            olds = [token_scores(model, *sample).detach() for sample in samples]
            for part in (range(8), range(8, 16)):
                losses = []
                for index in part:
                    scores, advantage = token_scores(model, *samples[index]), advantages[index]
                    ratio = (scores - olds[index]).exp()
                    loss = torch.maximum(-advantage * ratio, -advantage * ratio.clamp(0.8, 1.2))
                    if advantage < 0:
                        beyond_the_dual_clip.append((ratio > 1.3).any())
                        loss = loss.minimum(-advantage * 1.3)
                    drift = token_scores(reference, *samples[index]) - scores
                    losses.append(loss + 0.3 * (drift.exp() - drift - 1).clamp(-10, 10))
                yield (
                    3e-3 * cosine(number, len(batches), int(0.3 * len(batches)), 0.2),
                    torch.cat(losses).mean(),
                )

    run.folder = run.prepare().parent.parent
    assert_follows(run, model, steps(), (0.9, 0.999), 0.01)
    assert any(beyond_the_dual_clip)


def test_a_python_reward_takes_one_answer_or_lists(braise, test_data):
    rewards = []
    for function in ("grade", "grade_all", "by_position"):
        words = [*GRPO, *python_reward(braise, function), "training_config.trainer.total_training_steps=1"]
        run = upstream_run(braise, test_data, "verl-grpo-rlvr-qwen-3-8b-fft", verl_prompts(14), *words)
        rewards.append(run.train("--fresh").series("reward"))
    assert rewards == [rewards[0]] * 3 and len(rewards[0]) == 2 and 0 < rewards[0][0] < 2
    scored = braise.json("eval", run.folder, "--reward", "my reward.py:by_position", "--max-new-tokens", 10)
    assert scored["reward"] == run.metrics[-1]["val_reward"]
    for word, said in [
        ("train_batch_size=32", "lower training_config.data.train_batch_size"),
        ("max_prompt_length=2", "a longer prompt than"),
    ]:
        assert said in run.train("--fresh", f"training_config.data.{word}", status=2).result.stderr
    absent = ["training_config.custom_reward_function.name=absent", "run.max_restarts=0"]
    said = run.train("--fresh", *absent, status=2).result.stderr
    assert "my reward.py:absent`" in said and "no function named absent" in said


def test_a_files_eight_devices_give_way_to_this_machines_but_an_override_does_not(braise, test_data):
    run = upstream_run(braise, test_data, "llmft_llama3_2_1b_instruct_seq4k_gpu_sft_lora", chats(), *LLMFT)
    words = [word for word in run.words if word != "trainer.devices=1"]
    for more, devices in ([], 1), (["trainer.devices=3"], 3):
        said = braise(*words, "trainer.accelerator=cpu", *more, "--dry-run")
        job = json.loads((braise.folder / said.stdout.splitlines()[0]).read_text())
        assert job["parallel"]["devices"] == devices
        assert ("uses this machine's 1" in said.stderr) == (not more)


def test_a_prompt_beyond_the_models_context_is_left_out_like_any_long_one(braise, test_data):
    records = [each | {"data_source": "openai/gsm8k"} for each in verl_prompts(14)]
    records[3]["prompt"] = [{"role": "user", "content": "long " * 5000}]
    words = [*GRPO, "training_config.trainer.total_training_steps=1"]
    run = upstream_run(braise, test_data, "verl-grpo-rlvr-qwen-3-8b-fft", records, *words)
    write_json_lines(braise.folder / "held.jsonl", [records[index] for index in (0, 3, 2)])
    run.train("training_config.data.val_files=held.jsonl")
    assert "a longer prompt than training_config.data.max_prompt_length" in run.result.stderr
    assert json.loads((run.folder / "outcome.json").read_text())["figures"]["val_records"] == 2


def test_warnings_and_advice_are_in_the_files_own_keys(braise, test_data):
    records = [each | {"data_source": "openai/gsm8k"} for each in verl_prompts(14)]
    records[3]["prompt"] = [{"role": "user", "content": "long " * 12}]
    folder = "training_config.trainer.default_local_dir"
    run = upstream_run(braise, test_data, "verl-grpo-rlvr-qwen-3-8b-fft", records, *GRPO, f"{folder}=out")
    said = braise(*run.words, "--dry-run").stderr
    assert "a longer prompt than training_config.data.max_prompt_length, and got dropped" in said
    assert "nothing left to learn" not in said
    (braise.folder / "out" / "job.json").write_text("mine")
    assert f"Pick another {folder}" in braise.refuses(*run.words)
    (braise.folder / "out" / "job.json").unlink()
    write_json_lines(braise.folder / "data.jsonl", verl_prompts(14))
    assert "its `data_source` is not" in braise.refuses(*run.words, "--dry-run")
