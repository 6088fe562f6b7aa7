"""Tiny models, made by transformers."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedConfig,
)

ALL_TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
WRAPPERS = {"gemma3", "gemma4", "mistral3", "qwen3_5", "qwen3_5_moe"}
TEMPLATE = (
    "{% for message in messages %}{{ '<turn>' + message['role'] + '\\n' + message['content'] + '</s>' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<turn>assistant\\n' }}{% endif %}"
)


def save_tiny_llama(folder, seed=0, max_shard_size="1GB", **changes):
    """Sizes are awkward and norm weights random, so that a swapped axis or a forgotten factor shows."""
    settings = {
        "vocab_size": 263,
        "hidden_size": 72,
        "intermediate_size": 100,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": 128,
        "initializer_range": 0.1,
    }
    torch.manual_seed(seed)
    model = LlamaForCausalLM(LlamaConfig(**{**settings, **changes}))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "norm" in name:
                parameter.uniform_(0.5, 1.5)
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    return folder


def randomize(model):
    """transformers starts norms and biases at values that would hide a forgotten one."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.uniform_(-0.3, 0.3)
            elif parameter.dim() == 1:
                parameter.uniform_(0.5, 1.5)
    return model


def save_random(folder, config, seed=0, auto_class=AutoModelForCausalLM):
    torch.manual_seed(seed)
    randomize(auto_class.from_config(config)).save_pretrained(folder)
    return folder


def auto_class_for(model_type):
    return AutoModelForImageTextToText if model_type in WRAPPERS else AutoModelForCausalLM


def load(folder, **options):
    """Loads in fp32, with no missing, unused or misshapen tensor. A wrapper's towers are frozen."""
    model_type = PreTrainedConfig.get_config_dict(folder)[0]["model_type"]
    if model_type == "gemma2":
        options["attn_implementation"] = "eager"  # The others leave out the cap on scores.
    if model_type != "mixtral":
        options["experts_implementation"] = "eager"  # The other needs round widths.
    model, report = auto_class_for(model_type).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **options
    )
    assert not any(report.values()), report
    for name, parameter in model.named_parameters() if model_type in WRAPPERS else []:
        parameter.requires_grad_(name.startswith(("model.language_model.", "lm_head.")))
    return model


def load_as_its_card_says(adapter):
    scope = {}
    exec((adapter / "README.md").read_text().split("```python\n")[1].split("```")[0], scope)
    model = scope["load"](str(adapter)).eval()
    model.set_experts_implementation("eager")  # As in load().
    return model


def save_adapter(folder, base, targets=ALL_TARGETS, **settings):
    """B starts random too, so that A has a gradient in the first step."""
    torch.manual_seed(1)
    config = LoraConfig(r=5, lora_alpha=12, target_modules=targets, init_lora_weights=False, **settings)
    get_peft_model(load(base), config).save_pretrained(folder)
    return folder


def save_pieces(folder, count):
    """A SentencePiece model of `count` pieces, written as protobuf since training so many would be slow."""
    unknown, control, normal = 2, 3, 1
    pieces = [("<unk>", unknown), ("<s>", control), ("</s>", control)]
    pieces += [(f"p{at}", normal) for at in range(count - len(pieces))]
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.model").write_bytes(
        b"".join(bytes([10, len(text) + 4, 10, len(text), *text.encode(), 24, kind]) for text, kind in pieces)
    )
