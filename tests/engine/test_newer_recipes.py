"""What a recipe can ask of the newer families: a longer context, balancing, a random start, a resume."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from support.families import save_variant
from support.models import load, load_as_its_card_says
from support.newer_families import NEWER, as_loaded, save_newer
from support.parity import PROMPT, assert_trains_as, logits
from support.ranks import Layout
from support.reference import assert_close_tensors, assert_same_bits, mean_loss, relative_error
from support.runs import FP8, Run, tokenized_rows, tuning

full = pytest.mark.full
THREE_STEPS = "trainer.max_steps=3"


@pytest.mark.parametrize("kind", ["yarn", "linear"])
def test_a_context_is_extended_as_transformers_extends_it(braise, tmp_path, kind):
    base = save_variant(tmp_path / "base", "qwen3", max_position_embeddings=16)
    rows = tokenized_rows(9)
    run = tuning(braise, "run", base, rows, THREE_STEPS, f"model.rope_scaling.rope_type={kind}").train()
    exported = load(run.folder / "model")
    rope = exported.config.rope_parameters
    assert (rope["rope_type"], rope["factor"], exported.config.max_position_embeddings) == (kind, 4, 64)
    assert rope.get("original_max_position_embeddings", 16) == 16
    assert relative_error(run.logits(PROMPT), logits(exported)) < 1e-5
    exported.load_state_dict(load(base).state_dict())
    assert relative_error(logits(exported), logits(load(base))) > 1e-2
    assert_trains_as(run, exported, rows)


def test_a_stretched_context_is_stretched_further_and_its_adapter_says_so(braise, tmp_path):
    base = save_newer(tmp_path / "base", "qwen2-yarn", max_position_embeddings=68)
    words = ["model.rope_scaling.rope_type=yarn", "model.max_context_width=136", "model.peft.peft_type=lora"]
    run = tuning(braise, "run", base, tokenized_rows(9), THREE_STEPS, *words).train()
    assert "warning" not in run.result.stderr
    merged, adapter = load(run.folder / "model"), run.folder / "adapter"
    assert (merged.config.rope_parameters["factor"], merged.config.max_position_embeddings) == (8, 136)
    assert relative_error(logits(load_as_its_card_says(adapter)), logits(merged)) < 1e-5
    braise("export", adapter.resolve(), "--output", "again", "--dtype", "fp32")
    assert relative_error(logits(load(tmp_path / "again")), logits(merged)) < 1e-5


def test_a_scaling_that_the_model_was_trained_with_is_not_replaced(braise, tmp_path):
    run = tuning(braise, "run", save_newer(tmp_path / "base", "gemma4"), tokenized_rows(3))
    assert (
        "would replace the proportional"
        in run.train("model.rope_scaling.rope_type=yarn", status=2).result.stderr
    )


def test_targets_by_pattern_are_those_of_peft(braise, tmp_path):
    base = save_newer(tmp_path / "base", "gemma3-vision")
    rules = {
        "target_modules": r".*language_model.*\.[01]\.(self_attn\.[qk]|mlp\.up)_proj",
        "exclude_modules": ".*1.mlp.*|.*k_proj",
    }
    words = [f"model.peft.{key}='{value}'" for key, value in rules.items()]
    run = tuning(
        braise, "run", base, tokenized_rows(9), THREE_STEPS, "model.peft.peft_type=lora", *words
    ).train()
    ours = PeftModel.from_pretrained(load(base), run.folder / "adapter")
    theirs = get_peft_model(load(base), LoraConfig(**rules))
    assert ours.targeted_module_names == theirs.targeted_module_names and len(ours.targeted_module_names) == 3
    assert relative_error(run.logits(PROMPT), logits(ours)) < 1e-5


def routers_of(model):
    return [module for module in model.modules() if hasattr(module, "e_score_correction_bias")]


@pytest.mark.parametrize("layout", [Layout(), pytest.param(Layout(data=2, pipeline=2, expert=2), marks=full)])
def test_the_bias_moves_against_each_experts_load(braise, tmp_path, layout):
    base = save_newer(tmp_path / "base", "glm4-moe")
    rows = tokenized_rows(4)
    words = [
        "trainer.max_steps=1",
        "model.global_batch_size=4",
        "model.train_batch_size=1",
        *layout.overrides,
    ]
    run = tuning(braise, "run", base, rows, "model.moe_load_balancing=bias", *words).train()
    model = load(base)
    counts = {router: torch.zeros(12) for router in routers_of(model)}

    def count(router, _, outputs):
        counts[router] += outputs[2].flatten().bincount(minlength=12)

    for router in counts:
        router.register_forward_hook(count)
    mean_loss(model, rows)
    for before, after in zip(counts, routers_of(load(run.folder / "model")), strict=True):
        steps = (after.e_score_correction_bias - before.e_score_correction_bias) / 1e-3
        assert torch.equal(steps.round(), (counts[before].mean() - counts[before]).sign())


def test_the_balance_loss_of_a_sigmoid_router_is_deepseeks(braise, tmp_path):
    base = save_newer(tmp_path / "base", "glm4-moe")
    [row] = rows = tokenized_rows(1, lengths=(50, 50))
    words = ["model.moe_load_balancing=aux_loss", "model.moe_aux_loss_coeff=0.3", "trainer.max_steps=1"]
    run = tuning(braise, "run", base, rows, *words).train()
    model, losses = load(base), []

    def add_loss(_, __, outputs):
        scores = outputs[0].sigmoid()
        loads = outputs[2].flatten().bincount(minlength=12) * 12 / outputs[2].numel()
        losses.append(((scores / scores.sum(1, keepdim=True)).mean(0) * loads).sum())

    for router in routers_of(model):
        router.register_forward_hook(add_loss)
    (mean_loss(model, [row]) + 0.3 * sum(losses)).backward()
    expected = {name: weight.grad for name, weight in model.named_parameters()}
    assert_close_tensors(as_loaded(run.first_gradients(), model.config), expected)


@pytest.mark.parametrize(
    ("variant", "overrides"),
    [
        ("deepseek", ["model.moe_load_balancing=bias"]),
        pytest.param("gemma4-vision", [], marks=full),
        pytest.param("qwen3.5-moe", ["model.optim.name=muon"], marks=full),
        pytest.param("gpt-oss", ["model.optim.name=adamw_8bit"], marks=full),
        pytest.param("glm4-moe", ["model.peft.peft_type=lora"], marks=full),
    ],
)
def test_a_resume_keeps_every_bit(braise, tmp_path, variant, overrides):
    common = [save_newer(tmp_path / "base", variant), tokenized_rows(9), "model.lr_decay_iters=3", *overrides]
    straight = tuning(braise, "straight", *common).train(THREE_STEPS)
    resumed = tuning(braise, "resumed", *common).train("trainer.max_steps=1").train(THREE_STEPS)
    assert_same_bits(*(load(run.folder / "model").state_dict() for run in (resumed, straight)))


LINEAR_HEADS = {"linear_num_value_heads": 8, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
LATENT_HEADS = {"q_lora_rank": 32, "kv_lora_rank": 16, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16}


@full
@pytest.mark.parametrize(
    ("variant", "sizes"),
    [
        ("gemma4", {"head_dim": 16, "global_head_dim": 32, "hidden_size_per_layer_input": 16}),
        ("deepseek", LATENT_HEADS | {"v_head_dim": 16, "moe_intermediate_size": 16}),
        ("qwen3.5", LINEAR_HEADS | {"head_dim": 40}),
        ("gpt-oss", {"head_dim": 16}),
    ],
)
def test_fp8_stays_near_bf16(braise, tmp_path, variant, sizes):
    base = save_newer(tmp_path / "base", variant, hidden_size=96, intermediate_size=48, **sizes)
    common = [base, tokenized_rows(9), THREE_STEPS]
    narrow = tuning(braise, "fp8", *common, *FP8).train().series("loss")
    wide = tuning(braise, "bf16", *common, FP8[0]).train().series("loss")
    assert narrow != wide and narrow == pytest.approx(wide, rel=0.03)


@full
@pytest.mark.parametrize("family", sorted({family for family, _ in NEWER.values()} - {"llama", "qwen2"}))
def test_a_recipe_alone_makes_a_model_that_transformers_loads(braise, family):
    sizes = "num_hidden_layers=4 hidden_size=64 num_attention_heads=8 intermediate_size=48 vocab_size=272"
    words = [f"model.{word}" for word in f"model_type={family} {sizes} data.use_synthetic_data=true".split()]
    if "moe" in family or family in ("deepseek_v3", "qwen3_next"):
        words += ["model.moe_intermediate_size=8", "model.num_local_experts=16"]
    run = Run(braise, "run", *words, "trainer.max_steps=2").train()
    assert relative_error(run.logits(PROMPT), logits(load(run.folder / "model"))) < 1e-4
