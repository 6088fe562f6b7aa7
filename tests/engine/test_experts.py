"""Mixtral computes what transformers computes, and balances its experts as the manual says."""

import json
import shutil

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from peft import PeftModel
from safetensors.torch import load_file, save_file
from support.experts import (
    ALPHA,
    MODES,
    RANK,
    TARGETS,
    Balanced,
    adapter_name,
    as_released,
    balancing,
    rows_with_a_thin_step,
    save_expert_adapter,
    save_tiny_mixtral,
)
from support.models import load
from support.parity import PROMPT, logits
from support.programs import write_json_lines
from support.reference import (
    assert_close_tensors,
    assert_matches,
    in_steps,
    mean_loss,
    relative_error,
    train_reference,
)
from support.runs import TINY, Run, tokenized_rows, tuning

PLAIN = ["model.moe_load_balancing=none", "model.moe_z_loss_coeff=0"]
FROM_SCRATCH = [*TINY, "model.model_type=mixtral", "model.data.use_synthetic_data=true"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny_mixtral(tmp_path_factory.mktemp("mixtral"))


def assert_each_expert_trains_as(run, model, rows):
    reference = train_reference(model, in_steps(rows))
    reference.first_gradients = as_released(reference.first_gradients)
    assert_matches(run, reference)
    ours = run.logits(PROMPT)
    assert relative_error(ours, logits(model)) < 1e-4
    assert relative_error(ours, logits(load(run.folder / "model"))) < 1e-5


@pytest.mark.parametrize(
    ("shape", "recompute"),
    [
        ({"sliding_window": 11}, "false"),
        ({"num_local_experts": 5, "num_experts_per_tok": 3, "tie_word_embeddings": True}, "selective"),
    ],
)
def test_ten_steps_the_export_and_generation_match_transformers(braise, tmp_path, shape, recompute):
    base = save_tiny_mixtral(tmp_path / "base", **shape)
    rows = tokenized_rows(30)
    run = tuning(braise, "run", base, rows, *PLAIN, "trainer.max_steps=10")
    assert_each_expert_trains_as(run.train(f"model.activation_checkpointing={recompute}"), load(base), rows)

    exported = load(run.folder / "model")
    wanted = exported.generate(torch.tensor([PROMPT]), do_sample=False, max_new_tokens=12, eos_token_id=None)
    events = run.ask({"ids": PROMPT, "temperature": 0, "max_new_tokens": 12})
    assert [event["id"] for event in events[:-1]] == wanted[0, len(PROMPT) :].tolist()


@pytest.mark.parametrize("mode", MODES)
def test_balancing_moves_the_gradients_but_not_the_loss_or_the_export(braise, base, tmp_path, mode):
    rows = rows_with_a_thin_step(10, 3)
    held_out = tokenized_rows(4, seed=1)
    validation = f"model.data.val_dir={write_json_lines(tmp_path / 'val.jsonl', held_out)}"
    run = tuning(braise, "run", base, rows, *balancing(mode), validation, "trainer.max_steps=10")
    run.train("model.activation_checkpointing=true", "model.train_batch_size=2", "model.global_batch_size=3")
    model = load(base)
    reference = Balanced(model, mode)
    assert_each_expert_trains_as(run, model, rows)
    plain_loss = mean_loss(load(run.folder / "model"), held_out).item()
    assert run.metrics[-1]["val_loss"] == pytest.approx(plain_loss, rel=1e-5)

    for step, line in enumerate(run.metrics):
        wanted = reference.metrics(3 * step, 3)
        assert {field for field in line if field.startswith(("expert", "moe"))} == wanted.keys()
        for field, value in wanted.items():
            assert line[field] == pytest.approx(value, rel=1e-4, abs=1e-4), (step, field)
    least = run.series("expert_load_min")
    assert least[2] == 0
    assert least[0] > 0.5 if mode == "sinkhorn" else least[0] == 0


def test_sinkhorn_copes_with_a_router_that_has_collapsed(braise, base, tmp_path):
    collapsed = shutil.copytree(base, tmp_path / "collapsed")
    weights = load_file(base / "model.safetensors")
    weights["model.layers.0.block_sparse_moe.gate.weight"][0, 0] = 1000
    save_file(weights, collapsed / "model.safetensors")
    overrides = ["model.moe_load_balancing=sinkhorn", "model.moe_z_loss_coeff=0", "trainer.max_steps=1"]
    run = tuning(braise, "run", collapsed, tokenized_rows(3), *overrides)
    assert 0 < run.train().metrics[0]["grad_norm"] < float("inf")


def merge(weights, adapter, sign=1):
    return {
        name: weight
        + sign * ALPHA / RANK * adapter[adapter_name(name, "B")] @ adapter[adapter_name(name, "A")]
        if adapter_name(name, "A") in adapter
        else weight
        for name, weight in weights.items()
    }


@pytest.mark.parametrize("method", ["lora", "qlora_4bit"])
def test_each_expert_has_its_own_adapter(braise, tmp_path, method):
    base = save_tiny_mixtral(tmp_path / "base", hidden_size=96, intermediate_size=64, num_hidden_layers=2)
    start = save_expert_adapter(tmp_path / "adapter", base)
    rows = tokenized_rows(9)
    adapting = [
        f"model.peft.peft_type={method}",
        f"model.peft.initial_adapter={start}",
        "model.peft.dropout=0",
    ]
    run = tuning(braise, "run", base, rows, *balancing("aux_loss"), *adapting, "trainer.max_steps=3").train()

    # Taking the adapters out of the merged export leaves the base that training saw.
    trained = load_file(run.folder / "adapter/adapter_model.safetensors")
    export = run.folder / "model" if method == "lora" else run.merged_as_trained()
    seen = merge(load_file(export / "model.safetensors"), trained, sign=-1)
    for name, weight in load_file(base / "model.safetensors").items():
        if method == "qlora_4bit" and name.split(".")[-2] in TARGETS:
            codes = quantize_4bit(weight, blocksize=64, compress_statistics=True, quant_type="nf4")
            assert relative_error(seen[name], dequantize_4bit(*codes)) < 2e-3, name
        else:
            assert relative_error(seen[name], weight) < 1e-6, name

    # The adapters' gradients follow by the chain rule from those of the merged weights.
    adapter = load_file(start / "adapter_model.safetensors")
    merged = shutil.copytree(base, tmp_path / "merged")
    save_file(merge(seen, adapter), merged / "model.safetensors", {"format": "pt"})
    model = load(merged)
    Balanced(model, "aux_loss")
    whole = train_reference(model, [rows[:3]])
    wanted = {}
    for name, gradient in as_released(whole.first_gradients).items():
        a, b = (adapter_name(name, matrix) for matrix in "AB")
        if a in adapter:
            wanted |= {a: ALPHA / RANK * adapter[b].T @ gradient, b: ALPHA / RANK * gradient @ adapter[a].T}
    assert run.metrics[0]["loss"] == pytest.approx(whole.losses[0], rel=1e-5)
    assert_close_tensors(run.first_gradients(), wanted)

    ours = run.logits(PROMPT)
    assert relative_error(ours, logits(load(export))) < 1e-5
    if method == "lora":
        assert (
            relative_error(ours, logits(PeftModel.from_pretrained(load(base), run.folder / "adapter"))) < 1e-5
        )
        assert relative_error(ours, logits(load(base))) > 0.1


def test_fp8_reaches_the_experts_but_not_the_router(braise, tmp_path):
    base = save_tiny_mixtral(tmp_path / "base", hidden_size=96, intermediate_size=48, num_hidden_layers=1)
    # With no movement, a step that repeats the first shows what FP8 alone changes.
    still = [
        "model.optim.lr=1e-30",
        "model.optim.sched.min_lr=0",
        "model.optim.betas=[0,0.9]",
        "model.grad_clip=0",
    ]
    run = tuning(braise, "run", base, tokenized_rows(3) * 2, *PLAIN, *still, "trainer.max_steps=2")
    run.train("trainer.precision=bf16", "model.fp8=true")
    assert sorted(name.split(".")[-2] for name in run.state("amax_history")) == [
        "o_proj",
        "q_proj",
        "w1",
        "w2",
    ]
    plain, quantized = (run.state("exp_avg", step) for step in (1, 2))
    for module in ("w1", "w2", "w3"):
        names = [name for name in plain if f".{module}." in name]
        found, wanted = (torch.stack([each[name] for name in names]) for each in (quantized, plain))
        assert 0.02 < relative_error(found, wanted) < 0.35


def test_a_new_mixtral_is_counted_and_exported_as_transformers_would(braise):
    run = Run(braise, "run", *FROM_SCRATCH, "model.num_local_experts=4", "model.moe_load_balancing=balanced")
    run.train("trainer.max_steps=2")
    assert run.job["router"]["balancing"] == "sinkhorn"
    model = load(run.folder / "model")
    assert (model.config.num_local_experts, model.config.num_experts_per_tok) == (4, 2)
    log = next(run.folder.glob("logs/*.log")).read_text().splitlines()
    start = next(json.loads(line) for line in log if '"event":"start"' in line.replace(" ", ""))
    assert start["parameters"] == model.num_parameters()

    # A token meets two experts of the four, so the arithmetic is that of a dense layer twice as wide.
    dense = Run(braise, "dense", *TINY, "model.data.use_synthetic_data=true", "model.intermediate_size=96")
    lines = [run.metrics[0], dense.train("trainer.max_steps=1").metrics[0]]
    ours, theirs = (line["tflops"] * 1e12 / line["tokens_per_second"] for line in lines)
    routers = 2 * 4 * 32
    assert ours == pytest.approx(theirs + 6 * routers)

    changed = braise.refuses(*run.words, "trainer.max_steps=3", "model.moe_load_balancing=aux_loss")
    assert 'model.moe_load_balancing: "sinkhorn" -> "aux_loss"' in changed


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            "model.num_experts_per_tok=9",
            "num_experts_per_tok (9) must be between 1 and num_local_experts (8)",
        ),
        ("model.num_local_experts=5000", "between 1 and 1024"),
        ("trainer.devices=3 model.expert_model_parallel_degree=3", "does not divide the 8 experts"),
        ("trainer.devices=6 model.expert_model_parallel_degree=4", "model.expert_model_parallel_degree=2"),
        (
            "model.model_type=llama trainer.devices=2 model.expert_model_parallel_degree=2",
            "this model has none",
        ),
        ("model.model_type=llama model.moe=true", "model.model_type=mixtral"),
        ("model.model_type=llama model.num_local_experts=4", "a llama model cannot have num_local_experts"),
    ],
)
def test_an_impossible_mixture_is_refused(braise, overrides, message):
    assert message in braise.refuses(*Run(braise, "run", *FROM_SCRATCH).words, *overrides.split())


def test_what_the_weights_or_their_config_rule_out_is_refused(braise, base, tmp_path):
    words = tuning(braise, "run", base, tokenized_rows(3)).words
    assert "model.num_local_experts=null" in braise.refuses(*words, "model.num_local_experts=4")
    assert "gate" in braise.refuses(*words, "model.peft.peft_type=lora", "model.peft.target_modules=[gate]")

    noisy = shutil.copytree(base, tmp_path / "noisy")
    config = json.loads((base / "config.json").read_text())
    (noisy / "config.json").write_text(json.dumps(config | {"router_jitter_noise": 0.1}))
    assert "router_jitter_noise" in braise.refuses(*words, f"model.hf_model_name_or_path={noisy}")
