"""A tiny Llama 3.2 Vision with its processor, made by transformers, and images for it."""

import io

import numpy as np
import torch
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import (
    MllamaConfig,
    MllamaForConditionalGeneration,
    MllamaProcessor,
    PreTrainedTokenizerFast,
)
from transformers.models.mllama.image_processing_pil_mllama import MllamaImageProcessorPil

START, END, PAD, HEAD, TAIL, IMAGE = range(256, 262)
SPECIALS = ["<|begin_of_text|>", "<|eot_id|>", "<|pad|>", "<|head|>", "<|tail|>", "<|image|>"]

# Like the released template, it takes text or parts, and has a system turn only where there is no image.
TEMPLATE = (
    "{{ bos_token }}{% set found = namespace(image=false) %}"
    "{% for message in messages %}{% for part in message.content %}"
    "{% if part['type'] == 'image' %}{% set found.image = true %}{% endif %}{% endfor %}{% endfor %}"
    "{% if not found.image %}<|head|>system<|tail|>Blind.<|eot_id|>{% endif %}"
    "{% for message in messages %}<|head|>{{ message.role }}<|tail|>"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}<|image|>{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}"
    "<|eot_id|>{% endfor %}{% if add_generation_prompt %}<|head|>assistant<|tail|>{% endif %}"
)


def make_tokenizer(template):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.post_processor = processors.TemplateProcessing(
        f"{SPECIALS[0]} $A", special_tokens=[(SPECIALS[0], START)]
    )
    named = dict(zip(["bos_token", "eos_token", "pad_token"], SPECIALS, strict=False))
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template, **named)


def save_tiny_mllama(folder, template=TEMPLATE, **tower):
    """Sizes are awkward, and every norm, bias and gate is random, so that no path is shut."""
    text = {
        "vocab_size": IMAGE,
        "hidden_size": 40,
        "intermediate_size": 51,
        "num_hidden_layers": 5,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "cross_attention_layers": [1, 3],
        "bos_token_id": START,
        "eos_token_id": END,
        "pad_token_id": PAD,
        "initializer_range": 0.1,
    }
    vision = {
        "hidden_size": 21,
        "attention_heads": 3,
        "intermediate_size": 34,
        "num_hidden_layers": 3,
        "num_global_layers": 2,
        "image_size": 15,
        "patch_size": 5,
        "intermediate_layers_indices": [2, 0],
        "vision_output_dim": 63,
        "norm_eps": 1e-2,
        "initializer_range": 0.1,
    }
    torch.manual_seed(0)
    model = MllamaForConditionalGeneration(
        MllamaConfig(text_config=text, vision_config=vision | tower, image_token_index=IMAGE)
    )
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.uniform_(0.3, 1.2)
            else:
                parameter.normal_(std=0.15)
    model.save_pretrained(folder)
    images = MllamaImageProcessorPil(
        size={"height": 15, "width": 15}, image_mean=[0.4, 0.5, 0.6], image_std=[0.3, 0.2, 0.25]
    )
    MllamaProcessor(images, make_tokenizer(template), chat_template=template).save_pretrained(folder)
    return folder


def load_mllama(folder):
    model, report = MllamaForConditionalGeneration.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def picture(width, height, seed=0):
    """Smooth, with some noise: a shift, a swapped channel or a wrong filter all show."""
    generator = np.random.default_rng([seed, width, height])
    coarse = Image.fromarray(generator.integers(0, 256, (3, 4, 3), np.uint8)).resize((width, height))
    noise = generator.integers(-40, 40, (height, width, 3))
    return Image.fromarray((np.asarray(coarse) + noise).clip(0, 255).astype(np.uint8))


def encoded(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()
