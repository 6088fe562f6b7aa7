"""The three recipes: their mistakes, plans, rehearsals and submissions, and the teacher's vocabulary."""

import json

import pytest
import torch
from support.clusters.sagemaker import CLUSTER
from support.models import load
from support.post_training import chats, objective, pairs, post_training, prompts, save_chat_model
from support.programs import write_json_lines

SOURCES = ["model.hf_model_name_or_path=base", "model.data.train_dir=data.jsonl"]
NEEDS = {
    "dpo": (pairs(), []),
    "distill": (chats(), ["model.objective.teacher=teacher"]),
    "grpo": ([record | {"answer": "a"} for record in prompts()], ["model.objective.reward=contains"]),
}


def recipe(braise, name):
    save_chat_model(braise.folder / "teacher", seed=5, num_hidden_layers=3, hidden_size=96)
    write_json_lines(braise.folder / "data.jsonl", NEEDS[name][0])
    return [f"fine-tuning/{name}", *SOURCES, *NEEDS[name][1]]


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("dpo", ["model.objective.samples=4"], "model.objective.samples is for grpo"),
        ("dpo", ["model.objective.beta=0"], "must be above 0"),
        ("dpo", ["model.data.use_synthetic_data=true"], "dpo needs records"),
        ("dpo", ["model.data.train_dir=recipe.txt"], "needs records of pairs"),
        ("distill", ["model.objective.teacher=null"], "model.objective.teacher is not set"),
        ("distill", ["model.objective.beta=2"], "from 0, the forward KL, to 1"),
        ("grpo", ["model.objective.reward=null"], "model.objective.reward is not set"),
        ("grpo", ["model.objective.reward=choice"], "not a written answer"),
        ("grpo", ["model.objective.reward={url: 'http://me:hunter2hunter2@127.0.0.1/'}"], "holds a secret"),
        (
            "grpo",
            ["model.objective.reward={url: 'http://127.0.0.1/?api_key=hunter2hunter2'}"],
            "holds a secret",
        ),
        ("grpo", ["model.objective.reward={url: 'http://127.0.0.1/', header: x}"], "has `header`"),
        ("grpo", ["model.objective.reward={url: 'http://127.0.0.1/', bearer_from: GRADER}"], "TOKEN or KEY"),
        ("grpo", ["model.objective.reward={lambda_arn: grader}"], "such as arn:aws:lambda"),
        ("grpo", ["model.objective.reward={judge: gpt}"], "needs a judge's `model`"),
        ("grpo", ["model.objective.reference=teacher"], "only by the KL term"),
        ("grpo", ["model.objective.mini_batches=3"], "must divide"),
        (
            "grpo",
            ["model.peft.peft_type=lora", "model.peft.dropout=0.1"],
            "another model than the one that it samples",
        ),
        ("grpo", ["exp_manager.checkpoint_callback_params.monitor=val_loss"], "set it to val_reward"),
    ],
)
def test_a_mistake_is_refused_at_once(braise, name, overrides, message):
    (braise.folder / "recipe.txt").write_text("Plain text.")
    refusal = braise.refuses("run", *recipe(braise, name), *overrides)
    assert message in refusal
    assert "hunter2" not in refusal
    assert not (braise.folder / "results").exists()


@pytest.mark.parametrize("name", NEEDS)
def test_a_rehearsal_runs_the_objective_in_its_layout(braise, name):
    overrides = ["trainer.devices=2", "model.peft.peft_type=lora"]
    if name == "grpo":
        overrides += [
            "model.objective.reward=[contains, {url: 'http://127.0.0.1:9'}]",
            "model.objective.updates=3",
            "model.objective.beta=0.1",
        ]
    result = braise.json("run", *recipe(braise, name), *overrides, "--rehearse")
    assert (result["status"], result["own_data"], result["ranks"]) == ("rehearsed", True, 2)


@pytest.mark.parametrize("name", NEEDS)
def test_a_recipe_plans_and_rehearses_with_only_a_model(braise, name):
    assert braise.json("plan", f"fine-tuning/{name}", SOURCES[0])["fits"]
    assert braise.json("run", f"fine-tuning/{name}", SOURCES[0], "--rehearse")["status"] == "rehearsed"


@pytest.mark.parametrize(("width", "rate"), [(576, 7.11e-6), (4096, 1e-6), (16384, 5e-7)])
def test_grpos_rate_is_the_usual_one_at_7b_and_outlasts_bf16_in_a_narrow_model(braise, width, rate):
    words = recipe(braise, "grpo")
    save_chat_model(
        braise.folder / "base",
        hidden_size=width,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=8,
        num_hidden_layers=1,
    )
    files = braise("run", *words, "--dry-run").stdout.splitlines()
    job = json.loads((braise.folder / files[0]).read_text())
    assert job["schedule"]["peak"] == pytest.approx(rate, rel=1e-3)


def test_the_plan_counts_a_teacher_but_not_a_reference_of_pairs(braise):
    def weights(*words):
        return braise.json("plan", *words, "trainer.precision=32")["memory_bytes"]["weights"]

    teacher = recipe(braise, "distill")
    alone = weights("fine-tuning/sft", *SOURCES)
    size = (braise.folder / "teacher" / "model.safetensors").stat().st_size
    assert weights(*teacher) == pytest.approx(alone + size, rel=0.01)
    assert weights(*teacher, "model.objective.quantize_teacher=true") < alone + size / 2
    assert weights(*recipe(braise, "dpo"), "model.objective.reference=teacher") == alone
    assert weights(*recipe(braise, "grpo"), "model.objective.beta=0.1") == 2 * alone


def test_a_teacher_may_be_padded_to_another_size(braise, tmp_path):
    save_chat_model(tmp_path / "teacher", seed=5)
    padded = load(tmp_path / "teacher")
    padded.resize_token_embeddings(300)
    save_chat_model(tmp_path / "padded")
    padded.save_pretrained(tmp_path / "padded")
    plain, wide = (
        post_training(
            braise, f"from-{name}", chats(), *objective("distill", teacher=name), "trainer.max_steps=2"
        ).train()
        for name in ("teacher", "padded")
    )
    assert plain.series("loss") == wide.series("loss")


def test_a_model_learns_nothing_from_itself_and_temperature_divides_both(braise, tmp_path, tokenizer):
    one_step = ["trainer.max_steps=1", "model.global_batch_size=1"]
    own = post_training(braise, "own", chats(), *objective("distill", teacher="base"), *one_step).train()
    assert (own.metrics[0]["loss"], own.metrics[0]["grad_norm"]) == pytest.approx((0, 0), abs=1e-5)
    assert "the student's own starting weights" in own.result.stderr
    save_chat_model(tmp_path / "teacher", seed=5)
    run = post_training(
        braise, "run", chats(), *objective("distill", teacher="teacher", temperature=2), *one_step
    ).train()
    assert "starting weights" not in run.result.stderr
    messages = chats()[0]["messages"]
    ids = torch.tensor([tokenizer.apply_chat_template(messages)["input_ids"]])
    answer = slice(-len(messages[1]["content"]) - 2, -1)
    student, teacher = (
        (load(tmp_path / name)(ids).logits[0, answer] / 2).log_softmax(-1) for name in ("base", "teacher")
    )
    expected = torch.nn.functional.kl_div(student, teacher, log_target=True, reduction="batchmean")
    assert run.metrics[0]["loss"] == pytest.approx(expected.item(), rel=1e-4)


def test_a_teacher_with_another_vocabulary_is_refused(braise, tmp_path):
    words = recipe(braise, "distill")
    assert 'lacks the token "<|new|>"' in braise.refuses("run", *words, "model.data.added_tokens=['<|new|>']")
    file = tmp_path / "teacher" / "tokenizer.json"
    stored = json.loads(file.read_text())
    ids = stored["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    file.write_text(json.dumps(stored))
    for more in ([], ["--dry-run"], ["--dry-run", "cluster=slurm"]):
        assert "does not share the vocabulary" in braise.refuses("run", *words, *more)


def test_a_second_stage_under_the_first_ones_name_is_told_only_to_rename(braise):
    words = [*recipe(braise, "dpo"), "trainer.max_steps=1", "run.name=same"]
    braise("run", "fine-tuning/sft", *words[1:])
    words.append("model.hf_model_name_or_path=results/same/model")
    [line] = braise.refuses("run", *words).splitlines()
    assert "its own run.name" in line and "--fresh" not in line
    braise("run", *words, "run.name=second")


def test_a_run_keeps_its_teacher(braise, tmp_path):
    words = recipe(braise, "distill")
    braise("run", *words, "trainer.max_steps=1")
    (tmp_path / "teacher").rename(tmp_path / "moved")
    braise("run", *words, "trainer.max_steps=2", "model.objective.teacher=moved")
    save_chat_model(tmp_path / "teacher", seed=6, num_hidden_layers=3, hidden_size=96)
    assert "the weights of model.objective.teacher" in braise.refuses("run", *words, "trainer.max_steps=3")


@pytest.mark.parametrize(
    "cluster", [["cluster=k8s", "container=braise:1"], CLUSTER], ids=["k8s", "sagemaker"]
)
def test_a_dry_run_leaves_a_teacher_in_a_bucket_to_the_nodes(braise, cluster):
    remote = ["model.data.train_dir=s3://bucket/data.jsonl", "model.objective.teacher=s3://bucket/teacher"]
    result = braise(
        "run",
        "fine-tuning/distill",
        SOURCES[0],
        *remote,
        *cluster,
        "--dry-run",
        env={"AWS_ENDPOINT_URL": "http://127.0.0.1:9"},
    )
    assert "model.objective.teacher: a dry run does not read s3://bucket/teacher" in result.stderr
