"""The newer families compute what transformers and peft compute, in every layout."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from support.models import load, load_as_its_card_says
from support.newer_families import NEWER, WRAPPED, as_loaded, save_newer
from support.parity import PROMPT, assert_parity, assert_trains_as, logits
from support.ranks import Layout
from support.reference import assert_close_tensors, assert_same_bits, relative_error
from support.runs import tokenized_rows, tuning

full = pytest.mark.full
SELECTIVE = "model.activation_checkpointing=selective"
RECOMPUTE = "model.activation_checkpointing=true"
NO_DROPOUT = "model.peft.dropout=0"


def slow_but(*quick, among=NEWER):
    return [pytest.param(name, marks=() if name in quick else full) for name in among]


def greedy(model, ids, count):
    """Each token from a whole forward pass, with no cache."""
    ids = torch.tensor([ids])
    for _ in range(count):
        ids = torch.cat([ids, model(ids, use_cache=False).logits[:, -1:].argmax(2)], 1)
    return ids[0, -count:].tolist()


@pytest.mark.parametrize("variant", [*NEWER, *slow_but("gemma3-vision", "qwen3.5-moe-vision", among=WRAPPED)])
def test_training_generation_and_the_export_match_transformers(braise, tmp_path, variant):
    base = save_newer(tmp_path / "base", variant)
    run = assert_parity(braise, base, rename=as_loaded)
    model = load(run.folder / "model")
    # The first is shorter than a convolution, and the second is a long document under longrope.
    for prompt in (PROMPT[:2], PROMPT[:35]):
        events = run.ask({"ids": prompt, "max_new_tokens": 12, "temperature": 0})
        assert [event["id"] for event in events[:-1]] == greedy(model, prompt, 12)
    if variant in WRAPPED:
        before, after = (load_file(folder / "model.safetensors") for folder in (base, run.folder / "model"))
        towers = [name for name in before if "language_model" not in name and "lm_head" not in name]
        assert_same_bits(*({name: tensors[name] for name in towers} for tensors in (after, before)))


@pytest.mark.parametrize(
    "variant", slow_but("qwen3.5", among=["gemma2", "gemma4", "gpt-oss", "deepseek", "qwen3.5"])
)
def test_the_plain_twins_match_transformers(braise, tmp_path, variant):
    assert_parity(
        braise,
        save_newer(tmp_path / "base", variant),
        "model.fused_kernels=false",
        SELECTIVE,
        rename=as_loaded,
    )


@pytest.mark.parametrize("variant", slow_but("gemma4", "qwen3-next"))
def test_bf16_stays_near_fp32_and_recomputing_keeps_every_bit(braise, tmp_path, variant):
    common = [save_newer(tmp_path / "base", variant), tokenized_rows(6), "trainer.max_steps=2"]
    plain, *others = (
        tuning(braise, f"run{index}", *common, "trainer.precision=bf16", *mode).train()
        for index, mode in enumerate([[], [SELECTIVE], [RECOMPUTE, "model.offload_activations=true"]])
    )
    for run in others:
        assert_same_bits(run.state("weight"), plain.state("weight"))
    exact = tuning(braise, "exact", *common).train()
    assert plain.series("loss") == pytest.approx(exact.series("loss"), rel=0.01)
    assert plain.series("grad_norm") == pytest.approx(exact.series("grad_norm"), rel=0.1)


def save_full_adapter(folder, base):
    """On what Braise adapts by default: every linear layer of the text model, and the stacks of experts."""
    model = load(base)
    own = {
        name for name, weight in model.named_parameters() if weight.requires_grad and "lm_head" not in name
    }
    modules = [
        name
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear)
        and f"{name}.weight" in own
        and not name.endswith("shared_expert_gate")
    ]
    stacks = sorted(name for name in own if name.endswith(("experts.gate_up_proj", "experts.down_proj")))
    torch.manual_seed(1)
    config = LoraConfig(
        r=5, lora_alpha=3, target_modules=modules, target_parameters=stacks or None, init_lora_weights=False
    )
    adapted = get_peft_model(model, config)
    # peft shortens a long list to names such as gate_proj, which it would then take for the experts'.
    config.target_modules = modules
    adapted.save_pretrained(folder)
    return folder


def adapting(adapter, method="lora"):
    return [f"model.peft.peft_type={method}", f"model.peft.initial_adapter={adapter}"]


@pytest.mark.parametrize(
    "variant", slow_but("gpt-oss", "deepseek", "gemma4-vision", "qwen3-next", among=NEWER | WRAPPED)
)
def test_lora_matches_peft(braise, tmp_path, variant):
    base = save_newer(tmp_path / "base", variant)
    adapter = save_full_adapter(tmp_path / "adapter", base)
    rows = tokenized_rows(12)
    run = tuning(braise, "run", base, rows, *adapting(adapter), NO_DROPOUT, "trainer.max_steps=4").train()
    assert_trains_as(run, PeftModel.from_pretrained(load(base), adapter, is_trainable=True), rows, as_loaded)
    ours = run.logits(PROMPT)
    assert relative_error(ours, logits(load_as_its_card_says(run.folder / "adapter"))) < 1e-5
    assert relative_error(ours, logits(load(run.folder / "model"))) < 1e-5


@pytest.mark.parametrize(
    ("variant", "targets"),
    [
        ("qwen3-moe", "null"),
        ("glm4-moe", "[q_proj,gate_proj,up_proj]"),
        pytest.param("qwen3.5-moe-vision", "[down_proj]", marks=full),
        pytest.param("deepseek", "[q_b_proj,o_proj]", marks=full),
        pytest.param("phi3", "[gate_proj,up_proj]", marks=full),
        pytest.param("gemma3-vision", "[q_proj,embed_tokens]", marks=full),
    ],
)
def test_peft_reads_a_new_adapter_whole(braise, tmp_path, variant, targets):
    base = save_newer(tmp_path / "base", variant)
    words = [
        "model.peft.peft_type=lora",
        "model.peft.rank=3",
        f"model.peft.target_modules={targets}",
        "model.optim.lr=0.01",
    ]
    run = tuning(braise, "run", base, tokenized_rows(6), *words, "trainer.max_steps=2").train()
    adapted = PeftModel.from_pretrained(load(base), run.folder / "adapter")
    ours = run.logits(PROMPT)
    assert relative_error(ours, logits(adapted)) < 1e-5 < 1e-2 < relative_error(ours, logits(load(base)))
    trained = sum(values.numel() for values in run.state("weight").values())
    assert sum(values.numel() for name, values in adapted.named_parameters() if "lora_" in name) == trained


@pytest.mark.parametrize("variant", slow_but("gpt-oss", "qwen3.5-moe"))
def test_qlora_trains_as_lora_does_on_the_base_that_it_sees(braise, tmp_path, variant):
    base = save_newer(tmp_path / "base", variant)
    words = [
        "model.peft.peft_type=qlora_4bit",
        "model.peft.rank=3",
        "trainer.max_steps=1",
        "model.optim.lr=1e-30",
        "model.optim.sched.min_lr=0",
    ]
    seen = tuning(braise, "still", base, tokenized_rows(3), *words).train().merged_as_trained()
    assert 1e-2 < relative_error(logits(load(seen)), logits(load(base))) < 0.9
    adapter = save_full_adapter(tmp_path / "adapter", base)
    rows = tokenized_rows(6)
    run = tuning(
        braise, "run", base, rows, *adapting(adapter, "qlora_4bit"), NO_DROPOUT, "trainer.max_steps=2"
    ).train()
    assert_trains_as(run, PeftModel.from_pretrained(load(seen), adapter, is_trainable=True), rows, as_loaded)


def layout_case(variant, method="", marks=full, **degrees):
    layout = Layout(**degrees)
    return pytest.param(variant, method, layout, marks=marks, id=f"{variant}-{method}-{layout}")


@pytest.mark.parametrize(
    ("variant", "method", "layout"),
    [
        layout_case("gemma4", tensor=2, pipeline=2, marks=()),
        layout_case("deepseek", tensor=2, context=2, expert=2, marks=()),
        layout_case("qwen3.5-moe", "qlora_4bit", data=2, tensor=2, marks=()),
        layout_case("gpt-oss", tensor=2, data=2, expert=2, marks=()),
        layout_case("phi3", context=2, tensor=2),
        layout_case("phi3", "lora", data=2, pipeline=2),
        layout_case("smollm3", context=2, pipeline=2),
        layout_case("olmo2", tensor=6),
        layout_case("olmo2", "lora", tensor=2, data=2, sequence_parallel=False),
        layout_case("olmo3", context=2, pipeline=2),
        layout_case("granite", tensor=2, pipeline=2),
        layout_case("ministral", context=2, data=2),
        layout_case("ministral3", context=2, tensor=2),
        layout_case("gemma2", context=2, tensor=2),
        layout_case("gemma3", tensor=6, sequence_parallel=False),
        layout_case("gemma3-vision", data=2, pipeline=2),
        layout_case("gemma4", context=2, data=2),
        layout_case("gemma4", tensor=6, sequence_parallel=False),
        layout_case("gemma4", "lora", pipeline=5),
        layout_case("gemma4-31b", tensor=2, context=2),
        layout_case("qwen3-moe", data=3, expert=3, pipeline=2),
        layout_case("qwen3-moe", "lora", context=2, tensor=2, expert=2),
        layout_case("gpt-oss", "qlora_4bit", context=2, tensor=2),
        layout_case("deepseek", "lora", tensor=3, pipeline=2, sequence_parallel=False),
        layout_case("deepseek-lite", data=2, pipeline=2, expert=2),
        layout_case("glm4-moe", tensor=2, data=2),
        layout_case("qwen3.5", tensor=2, pipeline=2),
        layout_case("qwen3-next", tensor=2, data=2, expert=2),
        layout_case("qwen3-next", "lora", tensor=2, pipeline=2, sequence_parallel=False),
    ],
)
def test_a_layout_trains_as_one_process_does(braise, tmp_path, variant, method, layout):
    braise.env["BRAISE_POISON"] = "1"
    base = save_newer(tmp_path / "base", variant)
    common = [
        base,
        tokenized_rows(18),
        "trainer.max_steps=3",
        "model.global_batch_size=6",
        "model.attention_dropout=0.2",
    ]
    if method:
        common += adapting(save_full_adapter(tmp_path / "adapter", base), method)
    alone = tuning(braise, "alone", *common).train()
    spread = tuning(braise, "spread", *common, "model.train_batch_size=2", *layout.overrides).train()
    for field in ("loss", "grad_norm"):
        assert spread.series(field) == pytest.approx(alone.series(field), rel=1e-4)
    config = load(base).config
    assert_close_tensors(*(as_loaded(run.first_gradients(), config) for run in (spread, alone)))
    assert relative_error(*(logits(load(run.folder / "model")) for run in (spread, alone))) < 1e-4
