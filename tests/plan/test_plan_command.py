"""`plan`, and `run`'s refusal of what cannot fit."""

import json
import random
import re

import pytest
from support.catalog import CATALOG, OFFLINE
from support.post_training import chats, pairs, save_chat_model
from support.programs import ROOT, write_json_lines
from support.ranks import Layout
from support.runs import NO_OUTPUT, TINY, Run

SEVENTY = "fine-tuning/llama/hf_llama3_70b_seq8k_gpu_fine_tuning"
ON_ONE_NODE = ["trainer.num_nodes=1", "model.shard_degree=4"]
EIGHT = "training/llama/hf_llama3_8b_seq8k_gpu_p5x16_pretrain"


def test_every_catalog_recipe_fits_its_instance_or_the_manual_says_why_not(braise):
    manual = (ROOT / "docs/planning.md").read_text()
    assert len(CATALOG) == 47
    for name in CATALOG:
        plan = braise.json("plan", name, env=OFFLINE)
        assert "this machine" not in plan["hardware"]
        assert plan["fits"] != (f"`{name}`" in manual), name
    assert not list(braise.folder.iterdir())


@pytest.fixture
def on_slurm(braise):
    """Words for a dry run whose inputs only the nodes can see. No sinfo may look for a controller."""
    braise.env["PATH"] = str(braise.folder)
    return [
        "cluster=slurm",
        "model.hf_model_name_or_path=/fsx/llama",
        "model.data.train_dir=/fsx/data",
        "--dry-run",
    ]


def test_a_job_that_cannot_fit_is_refused_with_the_fewest_nodes_that_would(braise, on_slurm):
    launch = ["run", SEVENTY, *on_slurm]
    message = braise.refuses(*launch, *ON_ONE_NODE)
    assert all(
        part in message for part in ("weights", "gradients", "optimizer", "activations", "--ignore-memory")
    )
    assert not list(braise.folder.iterdir())

    nodes, overrides = re.search(r"fits on (\d+) nodes at the fewest, with: (.*)", message).groups()
    # 70.6 billion parameters at 18 bytes each are 1,270 GB, and a node has 687.
    assert int(nodes) in (2, 3)
    assert braise.json("plan", SEVENTY, *ON_ONE_NODE, *overrides.split())["fits"]
    fewer = [f"trainer.num_nodes={int(nodes) - 1}", "model.shard_degree=null"]
    layouts = braise.json("plan", SEVENTY, *fewer, "--auto")["layouts"]
    assert all(any("model.optim." in word for word in found["overrides"]) for found in layouts)
    braise(*launch, *ON_ONE_NODE, *overrides.split())
    braise(*launch, *ON_ONE_NODE, "--ignore-memory")


def test_llama_8b_trains_whole_on_one_h100_with_a_smaller_optimizer(braise):
    words = ["plan", EIGHT, "trainer.num_nodes=1", "trainer.devices=1", "model.shard_degree=null"]
    words += [
        "model.tensor_model_parallel_degree=1",
        "instance_type=p5.4xlarge",
        "model.global_batch_size=16",
        "model.fp8=false",
    ]
    plan = braise.json(*words, "--auto")
    assert not plan["fits"] and plan["trainable_parameters"] == 8_030_261_248
    changes = [[word for word in found["overrides"] if "optim" in word] for found in plan["layouts"]]
    assert changes == [
        ["model.optim.offload=true"],
        ["model.optim.name=adamw_8bit", "model.optim.master_weights=bf16"],
    ]
    offloaded, narrow = (braise.json(*words, *found["overrides"]) for found in plan["layouts"])
    assert offloaded["fits"] and narrow["fits"]
    assert offloaded["host_memory_bytes"] == 12 * plan["parameters"]
    assert narrow["checkpoint_bytes"] / plan["parameters"] == pytest.approx(4 + 1 / 64, abs=1e-3)
    said = braise(*words).stdout
    assert (
        said.index("and trains the same, with:")
        < said.index("with other rounding")
        < said.index("at the fewest")
    )
    with_fp8 = braise.json(*words[:-1], "--auto")["layouts"]
    assert {"model.optim.master_weights=bf16", "model.fp8=false"} <= set(with_fp8[-1]["overrides"])


def test_a_model_too_large_for_this_machine_is_refused_before_it_is_made(braise):
    huge = ["model.num_hidden_layers=2000", "model.hidden_size=16384", "model.intermediate_size=65536"]
    run = Run(braise, "run", *TINY, *huge, "model.data.use_synthetic_data=true").train(status=2)
    assert "does not fit this machine" in run.result.stderr
    assert not run.folder.exists()


def test_the_arithmetic_is_that_of_the_run(braise):
    layout = [*Layout(data=2).overrides, "model.global_batch_size=7", "model.train_batch_size=2"]
    run = Run(braise, "run", *TINY, *layout, "model.data.use_synthetic_data=true", "trainer.max_steps=1")
    plan = braise.json("plan", *run.words[1:])
    run.train()
    assert plan["parameters"] == sum(tensor.numel() for tensor in run.state("weight").values())
    assert plan["checkpoint_bytes"] == 12 * plan["trainable_parameters"]
    assert (plan["world_size"], plan["data_parallel"], plan["global_batch_size"]) == (2, 2, 7)
    assert (plan["micro_batches"], plan["tokens_per_step"]) == (2, run.metrics[0]["tokens"])
    assert plan["memory_bytes"]["total"] == pytest.approx(run.metrics[0]["peak_memory_bytes"], rel=0.25)


def test_the_prediction_tracks_a_run_whose_tensors_outweigh_the_libraries(braise):
    size = ["model.hidden_size=512", "model.intermediate_size=1408", "model.vocab_size=20000"]
    run = Run(
        braise, "run", *TINY, *size, *NO_OUTPUT, "model.data.use_synthetic_data=true", "trainer.max_steps=2"
    )
    predicted = braise.json("plan", *run.words[1:])["memory_bytes"]
    assert predicted["total"] > 3 * predicted["other"]
    assert predicted["total"] == pytest.approx(run.train().metrics[-1]["peak_memory_bytes"], rel=0.1)


def test_duration_and_cost_follow_from_the_steps_and_the_price(braise):
    estimate = braise.json("plan", EIGHT, "trainer.max_steps=3600", "--price", "50")["estimate"]
    for end, other in [("low", "high"), ("high", "low")]:
        assert estimate["cost"][end] == pytest.approx(estimate["step_seconds"][end] * 50 * 16)
        assert estimate["tokens_per_second"][other] == pytest.approx(
            128 * 8192 / estimate["step_seconds"][end]
        )
    assert estimate["cost"]["low"] < estimate["cost"]["high"]
    assert braise.json("plan", EIGHT)["estimate"]["cost"] is None
    assert "Estimate, not a measurement" in braise("plan", EIGHT).stdout


def test_each_searched_layout_is_what_its_overrides_give(braise):
    names = [*random.Random(0).sample(CATALOG, 5), "training/llama/megatron_llama3_1_8b_nemo"]
    for name in [*names, "training/llama/hf_llama3_70b_seq8k_trn1x16_pretrain"]:
        plan = braise.json("plan", name, "--auto", "--limit", "3")
        assert plan["layouts"], name
        for layout in plan["layouts"]:
            again = braise.json("plan", name, *layout["overrides"])
            assert again["fits"]
            assert again["global_batch_size"] == plan["global_batch_size"]
            assert (again["memory_bytes"], again["estimate"]) == (layout["memory_bytes"], layout["estimate"])


def test_searched_layouts_are_accepted_by_a_recipe_that_accumulates(braise):
    recipe = ["plan", EIGHT, "trainer.accumulate_grad_batches=2"]
    plan = braise.json(*recipe, "--auto", "--limit", "8")
    for layout in plan["layouts"]:
        assert braise.json(*recipe, *layout["overrides"])["memory_bytes"] == layout["memory_bytes"]


def test_a_plan_keeps_to_what_its_instance_has(braise):
    assert braise.json("plan", EIGHT, "trainer.devices=auto")["world_size"] == 128
    assert "has 1 GPUs" in braise.refuses("plan", EIGHT, "instance_type=g5.xlarge")
    assert "has no FP8" in braise.refuses("plan", EIGHT, "instance_type=p4d.24xlarge", "model.fp8=true")


def test_each_way_of_saving_memory_saves_some(braise):
    def total(*overrides):
        words = [
            "model.activation_checkpointing=false",
            "model.overlap_collectives=false",
            "model.reduce_gradients_once=false",
        ]
        return braise.json("plan", EIGHT, *words, *overrides)["memory_bytes"]["total"]

    recompute = [total(f"model.activation_checkpointing={mode}") for mode in ("true", "selective", "false")]
    assert recompute == sorted(set(recompute))
    for saving in ("offload_activations=true", "train_batch_size=1", "context_parallel_degree=2"):
        assert total(f"model.{saving}") < total() < total("model.shard_degree=2")


def test_automatic_recompute_grows_with_the_rows_and_fits_wherever_full_recompute_does(braise):
    def plan(rows, mode):
        batch = [f"model.train_batch_size={rows}", f"model.global_batch_size={64 * rows}"]
        return braise.json("plan", EIGHT, *batch, f"model.activation_checkpointing={mode}")

    def speed(found):
        return found["estimate"]["tokens_per_second"]["high"]

    recomputed = []
    for rows in (2, 8, 16, 42, 64):
        auto, full, none = (plan(rows, mode) for mode in ("auto", "true", "false"))
        assert auto["fits"] == full["fits"]
        recomputed.append(auto["recompute"]["full"] + auto["recompute"]["selective"])
        if recomputed[-1] > 0 and auto["recompute"]["full"] < 32:
            assert 0.8 < auto["memory_bytes"]["total"] / auto["device_memory_bytes"] <= 0.9
            assert speed(full) < speed(auto) < speed(none)
    assert 0 == recomputed[0] < recomputed[1] < recomputed[2] < recomputed[-1] == 32
    assert not auto["fits"]
    assert braise.json("plan", EIGHT, "model.offload_activations=true")["recompute"]["full"] == 32


def test_a_gpu_s_attention_has_room_for_each_query_head_s_keys(braise):
    """FlashAttention's backward makes dK and dV for all 32 query heads, however few KV heads there are."""
    words = ["model.max_context_width=131072", "model.context_parallel_degree=16", "model.train_batch_size=1"]
    words += ["model.tensor_model_parallel_degree=1", "model.activation_checkpointing=true"]

    def activations(*overrides):
        return braise.json("plan", EIGHT, *words, *overrides)["memory_bytes"]["activations"]

    keys = 1.5 * 131072
    inputs = 32 * 8192 * 4096 * 2
    assert activations("model.num_key_value_heads=1") > inputs + keys * 2 * 4096 * 2
    assert activations("trainer.deterministic=true") > activations()


def test_gpus_that_would_stand_idle_are_pointed_out(braise, on_slurm):
    launch = ["run", "fine-tuning/lora", *on_slurm, "instance_type=p5.48xlarge"]
    assert "uses 1 of the 8 GPUs" in braise(*launch, "trainer.devices=1").stderr
    assert "GPUs of each" not in braise(*launch).stderr
    eight = [*launch, "trainer.devices=8"]
    assert "so 5 of them would do no useful work" in braise(*eight, "model.global_batch_size=3").stderr
    assert "useful work" not in braise(*eight, "model.global_batch_size=8").stderr


def test_an_unseen_model_is_not_held_to_the_family_that_stands_in_for_it(braise, on_slurm):
    sizes = ["model.hidden_size=768", "model.num_attention_heads=12", "model.vocab_size=50257"]
    braise("run", "fine-tuning/lora", *on_slurm, *sizes, "model.peft.target_modules=[c_attn]")


@pytest.mark.parametrize(
    ("name", "nodes"),
    [
        ("fine-tuning/llama/hf_llama3_405b_seq8k_gpu_lora", 64),
        ("fine-tuning/llama/hf_llama3_405b_seq128k_gpu_qlora", 5),
        ("training/llama/megatron_llama3_1_8b_nemo", 3),
    ],
)
def test_a_search_sets_aside_a_layout_that_was_written_for_other_nodes(braise, name, nodes):
    words = ["plan", name, f"trainer.num_nodes={nodes}"]
    for layout in braise.json(*words, "--auto")["layouts"] or pytest.fail("nothing was found"):
        assert braise.json(*words, *layout["overrides"])["memory_bytes"] == layout["memory_bytes"]
    assert "did you mean" in braise.refuses(*words, "model.sead=1", "--auto")


@pytest.mark.parametrize("name", ["lora", "dpo"])
def test_data_that_is_at_hand_gives_the_runs_own_batch_and_steps(braise, name):
    save_chat_model(braise.folder / "base")
    write_json_lines(braise.folder / "data.jsonl", (pairs if name == "dpo" else chats)(70))
    words = [f"fine-tuning/{name}", "model.hf_model_name_or_path=base", "model.data.train_dir=data.jsonl"]
    before = set(braise.folder.rglob("*"))
    plan = braise.json("plan", *words, "--price", 2)
    assert set(braise.folder.rglob("*")) == before
    run = braise.json("run", *words)
    job = json.loads((braise.folder / "results" / name / "job.json").read_text())
    estimate = plan["estimate"]
    assert plan["global_batch_size"] == job["batch"]["global_rows"]
    assert estimate["duration_seconds"]["low"] == pytest.approx(estimate["step_seconds"]["low"] * run["step"])
    tokens = estimate["tokens_per_second"]["high"] * estimate["duration_seconds"]["low"]
    assert tokens == pytest.approx(run["tokens"], rel=0.1) and estimate["cost"]["low"] > 0

    layouts = braise.json("plan", *words[:-1], "--auto", "instance_type=p5.48xlarge")["layouts"]
    assert layouts and "global_batch_size" not in str(layouts)
    on_p5 = ["plan", *words, "instance_type=p5.48xlarge", "trainer.devices=8"]
    for layout in braise.json(*on_p5, "--auto")["layouts"]:
        speed = braise.json(*on_p5, *layout["overrides"])["estimate"]["tokens_per_second"]
        assert layout["estimate"]["tokens_per_second"] == pytest.approx(speed), layout["overrides"]
    assert "no useful work" in braise(*on_p5).stderr
    (braise.folder / "data.jsonl").write_text("{broken")
    assert "The data does not count here: " in braise("plan", *words).stdout


def test_a_pairs_prompt_is_timed_once_where_it_is_computed_once(braise):
    save_chat_model(braise.folder / "base")
    records = [{"prompt": f"{index} " + "so " * 14, "chosen": "y", "rejected": "n"} for index in range(40)]
    write_json_lines(braise.folder / "data.jsonl", records)
    words = ["fine-tuning/dpo", "model.hf_model_name_or_path=base", "model.data.train_dir=data.jsonl"]

    def seconds(*more):
        return braise.json("plan", *words, "trainer.accelerator=cpu", *more)["estimate"]["step_seconds"][
            "low"
        ]

    assert 0.5 < seconds() / seconds("model.attention_dropout=0.1") < 0.7
