"""What a run trains when the recipe leaves a choice open, or a file that it names has made it badly."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from support.catalog import OFFLINE, needed_keys, planned_job
from support.models import load, save_random, save_tiny_llama
from support.programs import series, write_json_lines
from support.text import SMOLLM2
from transformers import MixtralConfig

BYTES = "model.data.tokenizer_name=bytes"
ON_ONE_CPU = ["trainer.accelerator=cpu", "trainer.devices=1", "trainer.num_nodes=1", "model.shard_degree=1"]
DIMENSIONS = ["num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads"]
MODELS_OWN_SIZE = [f"model.{key}=null" for key in [*DIMENSIONS, "intermediate_size", "vocab_size"]]
SMALL = [f"model.{key}={size}" for key, size in zip(DIMENSIONS, (1, 32, 2, 2), strict=True)]
SMALL += ["model.intermediate_size=32", "model.max_context_width=32", "model.fp8=false"]


def pairs(count):
    return [{"prompt": f"What follows {number}?", "completion": f"{number + 1}."} for number in range(count)]


def tuning(braise, base, records, *overrides, recipe="fine-tuning/lora"):
    data = write_json_lines(braise.folder / "data.jsonl", records)
    return [recipe, f"model.hf_model_name_or_path={base}", f"model.data.train_dir={data}", BYTES, *overrides]


def text_file(braise):
    (braise.folder / "text.txt").write_text("A stitch in time saves nine. " * 40)
    return "model.data.train_dir=text.txt"


def test_the_readmes_command_teaches_a_format_from_thirty_pairs(braise):
    things = """apple river violin planet hammer tiger bread cloud ladder candle garden rocket pillow spider
        mirror castle engine forest pencil island rabbit window bottle desert guitar jacket kettle magnet
        needle orange"""
    records = [
        {"prompt": f"Tell me about the {thing}.", "completion": f"TOPIC: {thing} | STATUS: filed"}
        for thing in things.split()
    ]
    write_json_lines(braise.folder / "my.jsonl", records)
    braise.env["OMP_NUM_THREADS"] = "2"
    braise(
        "run", "fine-tuning/lora", f"model.hf_model_name_or_path={SMOLLM2}", "model.data.train_dir=my.jsonl"
    )
    for thing in ("volcano", "bicycle", "library"):
        prompt = f"Tell me about the {thing}."
        answer = braise.json("generate", "lora", "--prompt", prompt, "--temperature", "0")
        assert (answer["text"], answer["reason"]) == (f"TOPIC: {thing} | STATUS: filed", "stop")


@pytest.mark.parametrize(("count", "rows", "packed"), [(30, 1, False), (500, 16, False), (30000, 8, True)])
def test_the_batch_and_packing_leave_enough_steps(braise, base, count, rows, packed):
    job = planned_job(braise, *tuning(braise, base, pairs(count), "model.data.held_out_share=0"))
    assert (job["batch"]["global_rows"], job["data"]["packing"]) == (rows, packed)
    assert 8 <= job["schedule"]["warmup_steps"] <= 15


def test_the_device_count_does_not_change_the_training(braise, base):
    words = tuning(braise, base, pairs(400), "trainer.max_epochs=0.5", "trainer.precision=32")
    braise("run", *words, "run.name=one")
    braise("run", *words, "run.name=two", "trainer.devices=2")
    one, two = (series(braise.folder / "results" / name, "loss") for name in ("one", "two"))
    assert two == pytest.approx(one, rel=1e-4)


def test_only_upstreams_files_count_the_batch_by_the_rank(braise, upstream):
    name = "hf_llama3_2_1b_seq8k_gpu_p5x1_pretrain"
    words = [*ON_ONE_CPU, *SMALL, "model.data.use_synthetic_data=true"]
    assert planned_job(braise, f"training/llama/{name}", *words)["batch"]["global_rows"] == 16
    assert planned_job(braise, upstream(name), *words)["batch"]["global_rows"] == 2


def test_rows_grow_to_fit_and_nothing_is_cut_unasked(braise, base):
    def prepare(length, *overrides):
        records = [*pairs(5), {"prompt": "Repeat.", "completion": "a" * length}]
        return ["data", "prepare", *tuning(braise, base, records, *overrides)]

    assert braise.json(*prepare(3000))["train"]["truncated_records"] == 0
    assert "a row holds 4096" in braise.refuses(*prepare(5000))
    for request in ("model.data.truncate=true", "model.max_context_width=64"):
        assert braise.json(*prepare(5000, request))["train"]["truncated_records"] == 1


def test_a_catalog_fine_tuning_takes_epochs_and_the_models_own_settings(braise, base):
    recipe = "fine-tuning/llama/hf_llama3_8b_seq8k_gpu_lora"
    words = tuning(braise, base, pairs(500), *ON_ONE_CPU, *MODELS_OWN_SIZE, recipe=recipe)
    job = planned_job(braise, *words)
    assert (job["max_steps"], job["max_epochs"], job["batch"]["global_rows"]) == (0, 3, 16)
    model = job["model"]["architecture"]
    assert (model["rope_theta"], model["rope_scaling"], job["data"]["truncate"]) == (7777, None, False)
    assert planned_job(braise, *words, "model.rope_theta=5")["model"]["architecture"]["rope_theta"] == 5


def test_epochs_beat_the_steps_of_a_built_in_or_upstream_file(braise, upstream):
    for recipe in ("training/pretrain", upstream("hf_llama3_2_3b_seq8k_gpu_p5x1_pretrain")):
        job = planned_job(
            braise, recipe, *ON_ONE_CPU, *SMALL, text_file(braise), BYTES, "trainer.max_epochs=900"
        )
        assert (job["max_steps"], job["schedule"]["decay_steps"]) == (0, 0)


def test_an_unset_schedule_follows_the_runs_length(braise, upstream):
    (braise.folder / "own.yaml").write_text("trainer: {max_steps: 50}\n")
    for recipe in ("own.yaml", "training/custom_model/falcon", upstream("falcon")):
        named = ["model.hf_model_name_or_path=null", "model.model_type=falcon"]
        job = planned_job(braise, recipe, *ON_ONE_CPU, *SMALL, *named, text_file(braise), BYTES)
        assert (job["schedule"]["warmup_steps"], job["schedule"]["decay_steps"]) == (5, 0)


def test_a_monitored_loss_keeps_the_best_checkpoints_whatever_upstreams_mode(braise, upstream):
    words = [upstream("hf_llama3_8b_seq8k_gpu_p5x16_pretrain"), *ON_ONE_CPU, *SMALL, text_file(braise), BYTES]
    words += ["model.tensor_model_parallel_degree=1", "exp_manager.checkpoint_callback_params.monitor=loss"]
    job = planned_job(braise, *words)
    assert (job["checkpoint"]["monitor"], job["checkpoint"]["highest_is_best"]) == ("loss", False)


def test_named_data_wins_over_upstreams_synthetic_data(braise, upstream):
    words = [upstream("hf_llama3_2_1b_seq8k_gpu_p5x1_pretrain"), *ON_ONE_CPU, *SMALL]
    assert planned_job(braise, *words)["data"]["synthetic"]
    job = planned_job(braise, *words, text_file(braise), BYTES)
    assert not job["data"]["synthetic"] and job["data"]["train_shards"]


def test_named_corpora_win_over_the_mock_data_of_upstreams_megatron_file(braise, upstream):
    words = [
        upstream("megatron_llama3_1_8b_nemo"),
        "model.data.data_prefix=absent",
        "model.tokenizer.model=null",
    ]
    words += ["model.tokenizer.library=null", "model.vocab_size=300"]
    assert "absent.idx" in braise.refuses("data", "prepare", *words)


def test_upstreams_trainium_fine_tuning_needs_weights_and_reads_all_records(braise, base, upstream):
    data = write_json_lines(braise.folder / "data.jsonl", pairs(2400))
    words = [upstream("hf_llama3_8b_seq8k_trn1_fine_tuning"), f"data.train_dir={data}"]
    here = [*words, "trainer.accelerator=cpu", "data.tokenizer.type=bytes"]
    here += ["model.num_layers=null", "model.hidden_size=null"]
    config = f"model.model_config={base}/config.json"
    assert "name the model" in braise.refuses("data", "prepare", *here, config)
    prepared = braise.json("data", "prepare", *here, f"exp_manager.resume_from_checkpoint={base}")
    assert prepared["train"]["records"] == 2400
    there = [
        *words,
        "cluster=slurm",
        "model.model_config=/fsx/config.json",
        "data.tokenizer.type=/fsx/tokenizer",
    ]
    assert "exp_manager.resume_from_checkpoint" in needed_keys(braise.json("run", *there, "--dry-run"))


def test_text_is_not_queued_without_a_tokenizer(braise):
    words = [
        "run",
        "training/llama/hf_llama3_70b_seq8k_gpu_p5x32_pretrain",
        "cluster=slurm",
        text_file(braise),
    ]
    assert "needs a tokenizer" in braise.refuses(*words, "--dry-run", env=OFFLINE)
    braise(*words, BYTES, "--dry-run")


@pytest.mark.parametrize(
    ("sources", "expected"),
    [
        (["train_dir=data"], ["part.jsonl", "checks/more.jsonl"]),
        (["train_dir=data/*.jsonl"], ["part.jsonl"]),
        (["train_dir=data", "val_dir=data/checks"], ["part.jsonl"]),
        (["train_dir=data/test*.jsonl"], ["test.jsonl"]),
        (["train_dir=[data/part.jsonl,data/test.jsonl]"], ["part.jsonl", "test.jsonl"]),
    ],
)
def test_test_files_are_left_out_unless_named(braise, base, sources, expected):
    (braise.folder / "data/checks").mkdir(parents=True)
    for name in ("part.jsonl", "test.jsonl", "checks/more.jsonl"):
        write_json_lines(braise.folder / "data" / name, pairs(3))
    words = tuning(braise, base, [], *(f"model.data.{source}" for source in sources))
    files = braise.json("data", "prepare", *words)["train"]["files"]
    assert sorted(files) == sorted(str(braise.folder / "data" / name) for name in expected)


def test_a_trained_router_keeps_its_choices(braise):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    base = save_random(braise.folder / "base", MixtralConfig(vocab_size=263, num_hidden_layers=1, **sizes))
    words = tuning(braise, base, pairs(3), recipe="fine-tuning/sft")
    assert planned_job(braise, *words)["router"]["balancing"] == "aux_loss"
    assert planned_job(braise, *words, "model.do_finetune=false")["router"]["balancing"] == "sinkhorn"


def test_pairs_without_a_template_are_kept_apart_and_generate_knows_how(braise, base):
    records = [{"prompt": "1+1", "completion": "23"}, {"prompt": "1+12", "completion": "3"}]
    words = tuning(braise, base, records, "trainer.max_steps=1")
    first, second = braise.json("data", "preview", *words)
    assert first["input_ids"] != second["input_ids"]
    prompt = [
        token for token, label in zip(first["input_ids"], first["labels"], strict=True) if label == -100
    ]
    braise("run", *words)
    for model in ("lora", "results/lora/model", "results/lora/adapter"):
        assert (
            braise.json("generate", model, "--prompt", "1+1", "--max-new-tokens", "1")["prompt_ids"] == prompt
        )


def test_eval_joins_pairs_for_an_export_as_its_run_did(braise, base):
    braise("run", *tuning(braise, base, pairs(4), "trainer.max_steps=1", "trainer.precision=32"))
    run, merged, adapter = (
        braise.json("eval", model, "--data", "data.jsonl", "--precision", "fp32")["loss"]
        for model in ("lora", "results/lora/model", "results/lora/adapter")
    )
    assert [merged, adapter] == pytest.approx([run, run], rel=1e-5)


@pytest.mark.parametrize(
    ("width", "overrides", "rate"),
    [
        (24, [], 2e-3),
        (4096, [], 4e-4),
        (1024, [], 1.2126e-3),
        (24, ["model.peft.alpha=64"], 5e-4),
        (24, ["model.peft.alpha=8"], 2e-3),
        (24, ["model.peft.use_rslora=true", "model.peft.rank=16"], 5e-4),
        (24, ["model.peft.modules_to_save=[lm_head]"], 4e-4),
    ],
)
def test_an_adapters_rate_follows_the_models_width_and_its_scale(braise, width, overrides, rate):
    sizes = {"num_hidden_layers": 1, "intermediate_size": 8, "num_attention_heads": 2, "head_dim": 8}
    words = tuning(braise, save_tiny_llama(braise.folder / "base", hidden_size=width, **sizes), pairs(3))
    assert planned_job(braise, *words, *overrides)["schedule"]["peak"] == pytest.approx(rate, rel=1e-4)


@pytest.mark.parametrize(("width", "rate"), [(24, 2e-4), (1024, 4e-5)])
def test_the_rate_for_every_weight_follows_the_models_width(braise, width, rate):
    sizes = {"num_hidden_layers": 1, "intermediate_size": 8, "num_attention_heads": 2, "head_dim": 8}
    base = save_tiny_llama(braise.folder / "base", hidden_size=width, **sizes)
    words = tuning(braise, base, pairs(3), recipe="fine-tuning/sft")
    assert planned_job(braise, *words)["schedule"]["peak"] == pytest.approx(rate)
    braise("run", *words, "model.optim.lr=2e-5", "trainer.max_steps=1")
    assert planned_job(braise, *words, "trainer.max_steps=2")["schedule"]["peak"] == 2e-5


def test_an_empty_answer_is_a_bad_record(braise, base):
    words = ["data", "prepare", *tuning(braise, base, [*pairs(2), {"prompt": "Well?", "completion": " "}])]
    assert "data.jsonl, line 3: its answer is empty" in braise.refuses(*words)
    assert braise.json(*words, "model.data.skip_bad_records=true")["train"]["skipped_records"] == 1
    assert braise.json(*words, "model.data.allow_empty_answers=true")["train"]["rows"] == 3


def test_json_lines_named_txt_are_refused(braise, base):
    words = tuning(
        braise, base, pairs(3), "model.data.train_dir=data.txt", "model.data.skip_bad_records=true"
    )
    shutil.copy(braise.folder / "data.jsonl", braise.folder / "data.txt")
    assert "name the file *.jsonl" in braise.refuses("data", "prepare", *words)


def test_a_run_says_what_it_starts_from(braise, base):
    tuned = braise("run", *tuning(braise, base, pairs(3)), "--dry-run").stderr
    assert tuned.startswith(f"Starts from the weights of {base}\nTraining data: 3 records")
    fresh = braise("run", *tuning(braise, base, pairs(3), recipe="training/pretrain"), "--dry-run").stderr
    assert fresh.startswith(f"Starts from random weights, with only the shape of {base}")


@pytest.mark.parametrize("method", ["lora", "qlora"])
def test_an_adapter_is_merged_whole_into_the_original(braise, base, method):
    load(base).bfloat16().save_pretrained(base := braise.folder / "halved")
    overrides = ["trainer.max_steps=3", "trainer.precision=bf16"]
    braise("run", *tuning(braise, base, pairs(4), *overrides, recipe=f"fine-tuning/{method}"))
    said = braise("generate", method, "--prompt", "A", "--max-new-tokens", "1").stderr
    assert ("4-bit base" in said) == (method == "qlora")
    run = braise.folder / "results" / method
    assert json.loads((run / "model/config.json").read_text())["dtype"] == "float32"
    expected = PeftModel.from_pretrained(load(base).float(), run / "adapter").merge_and_unload().state_dict()
    torch.testing.assert_close(load(run / "model").state_dict(), expected, rtol=0, atol=1e-6)


def test_a_run_keeps_what_it_began_with(braise, base):
    began_with = ["model.max_context_width=48", "model.data.packing=true", "model.global_batch_size=3"]
    began_with += ["model.optim.sched.warmup_steps=2", "model.data.pair_separator=''"]
    words = tuning(braise, base, pairs(40), "model.lr_decay_iters=6")
    braise("run", *words, *began_with, "trainer.max_steps=6", "run.name=unbroken")
    braise("run", *words, *began_with, "trainer.max_steps=3")
    braise("run", *words, "trainer.max_steps=6")
    assert series(braise.folder / "results/lora", "loss") == series(
        braise.folder / "results/unbroken", "loss"
    )
