"""`export --format gguf`, judged by llama.cpp."""

import json
import math
import random
import re
import shutil
import subprocess

import pytest
import torch
from huggingface_hub import snapshot_download
from support.chats import TEMPLATE, give_tokenizer
from support.experts import save_tiny_mixtral
from support.families import VARIANTS, save_variant
from support.models import load, save_adapter, save_tiny_llama
from support.programs import CACHE, ROOT
from support.runs import POLICY, tuning
from support.text import REAL_TOKENIZERS, SMOLLM2, real_tokenizer
from support.vision import save_tiny_mllama
from tokenizers import Tokenizer

CONTEXT = 64
# q8_0 packs 32 values. Weights this large make the perplexity depend on every one of them.
SIZES = {
    "hidden_size": 96,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
CHANGES = {
    "mistral": {"sliding_window": CONTEXT, "head_dim": 32},
    "qwen3": {"sliding_window": CONTEXT, "head_dim": 32},
    "falcon-40b": {"bias": False},
}
UNKNOWN_TO_LLAMA_CPP = {"falcon-serial": "attention before", "neox-serial": "without biases"}
TEXTS = [
    "Hello, world! It's 12345.678 degrees; they'll've WON'T.",
    " leading  and   trailing \n\n\tspace \r\n",
    "naïve café, Ελληνικά, русский, 日本語のテキスト, 😀👍🏽",
    "def f(x):\n    return x**2  # comment\n",
    (ROOT / "LICENSE").read_text()[:3000],
]


def llama_cpp(program, *words):
    result = subprocess.run(
        [CACHE / "envs/product/bin" / program, *map(str, words)],
        capture_output=True,
        text=True,
        errors="replace",
    )
    assert result.returncode == 0, result.stderr[-3000:]
    return result


def export(braise, model, dtype):
    braise("export", model, "--format", "gguf", "--dtype", dtype, "--output", f"{dtype}.gguf")
    return braise.folder / f"{dtype}.gguf"


def their_ids(file, text):
    (path := file.with_suffix(".txt")).write_bytes(text.encode())
    return json.loads(llama_cpp("llama-tokenize", "-m", file, "-f", path, "--ids", "--no-escape").stdout)


def their_perplexity(file, text):
    """llama-perplexity sometimes exits before its logging thread has printed the result."""
    (path := file.with_suffix(".txt")).write_text(text)
    for _ in range(20):
        result = llama_cpp("llama-perplexity", "-m", file, "-f", path, "-c", CONTEXT, "-t", 1, "--no-escape")
        if found := re.search(r"Final estimate: PPL = ([\d.]+)", result.stdout + result.stderr):
            return float(found[1])
    pytest.fail(result.stderr)


def our_perplexity(braise, model, ids):
    """As llama-perplexity has it: over the second half of each whole window."""
    windows = [ids[at : at + CONTEXT] for at in range(0, len(ids) - CONTEXT + 1, CONTEXT)]
    first = CONTEXT // 2 + 1
    rows = [{"input_ids": row, "labels": [-100] * first + row[first:]} for row in windows]
    (braise.folder / "rows.json").write_text(json.dumps(rows))
    return braise.json("eval", model, "--data", "rows.json", "--precision", "fp32")["perplexity"]


def save_family(folder, name):
    if name == "mixtral":
        return save_tiny_mixtral(folder, **SIZES, intermediate_size=64)
    if name == "llama3":
        return save_tiny_llama(folder, **SIZES, rope_parameters=LLAMA3_ROPE, tie_word_embeddings=True)
    return save_variant(folder, name, **SIZES | CHANGES.get(name, {}))


@pytest.mark.parametrize("name", [*sorted(VARIANTS.keys() - UNKNOWN_TO_LLAMA_CPP), "mixtral", "llama3"])
def test_llama_cpp_computes_each_family(braise, tmp_path, name):
    tokenizer = give_tokenizer(save_family(tmp_path / "base", name))
    text = "".join(random.Random(0).choices("abcdefghijklmnopqrstuvwxyz .,", k=16 * CONTEXT))
    ids = tokenizer(text).input_ids
    ours = our_perplexity(braise, "base", ids)
    assert ours > 3 * len(tokenizer)
    file = export(braise, "base", "f16")
    assert their_perplexity(file, text) == pytest.approx(ours, rel=0.003)
    assert their_ids(file, f"<|open|>{text}<|shut|>") == tokenizer(f"<|open|>{text}<|shut|>").input_ids
    assert TEMPLATE.encode() in file.read_bytes()

    # Random weights magnify rounding, so the coarser types are judged on a model that has learned something.
    text = TEXTS[-1]
    ids = tokenizer(text).input_ids
    rows = [{"input_ids": ids[at : at + CONTEXT]} for at in range(0, len(ids) - CONTEXT, CONTEXT)]
    settings = ("trainer.max_steps=40", "model.optim.lr=1e-2", f"{POLICY}.every_n_train_steps=0")
    run = tuning(braise, "run", tmp_path / "base", rows, *settings).train()
    ours = our_perplexity(braise, run.folder, ids)
    assert ours < len(tokenizer) / 4
    for dtype in ("bf16", "q8_0"):
        assert their_perplexity(export(braise, run.folder, dtype), text) == pytest.approx(ours, rel=0.01)


def test_an_adapter_is_merged(braise, tmp_path, llama):
    save_adapter(tmp_path / "adapter", tmp_path / "base")
    text = TEXTS[-1][:1000]
    ours, untuned = (our_perplexity(braise, name, llama(text).input_ids) for name in ("adapter", "base"))
    assert abs(math.log(ours / untuned)) > 0.01
    written = braise.json("export", "adapter", "--format", "gguf")
    (file,) = (tmp_path / written["path"]).glob("*.gguf")
    assert "\nlibrary_name: gguf\n" in file.with_name("README.md").read_text()
    assert "only writes such files" in braise.refuses("eval", file)
    assert their_perplexity(file, text) == pytest.approx(ours, rel=0.003)


@pytest.mark.parametrize("name", REAL_TOKENIZERS)
def test_real_tokenizers_give_the_same_ids(braise, tmp_path, name):
    source = real_tokenizer(name)
    judge = Tokenizer.from_file(str(source / "tokenizer.json"))
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    base = save_tiny_llama(tmp_path / "base", vocab_size=judge.get_vocab_size() + 5, **sizes)
    for path in source.glob("tokenizer*.json"):
        shutil.copy(path, base)
    file = export(braise, base, "f16")
    text = "\n".join(TEXTS)
    assert their_ids(file, text) == judge.encode(text).ids


@pytest.mark.parametrize(
    "name",
    [
        "EleutherAI/pythia-14m",
        *(pytest.param(name, marks=pytest.mark.full) for name in (SMOLLM2, "openai-community/gpt2")),
    ],
)
def test_released_models(braise, name):
    folder = snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    # AutoTokenizer splits SmolLM2's spaces before a digit otherwise than the model's own file says.
    ids = Tokenizer.from_file(f"{folder}/tokenizer.json").encode(TEXTS[-1]).ids
    file = export(braise, folder, "f16")
    assert their_ids(file, TEXTS[-1]) == ids
    assert their_perplexity(file, TEXTS[-1]) == pytest.approx(our_perplexity(braise, folder, ids), rel=0.01)


def test_what_llama_cpp_cannot_compute_is_refused(braise, tmp_path):
    for name, reason in UNKNOWN_TO_LLAMA_CPP.items():
        give_tokenizer(save_variant(tmp_path / name, name))
        assert reason in braise.refuses("export", name, "--format", "gguf")
    assert "no GGUF for mllama" in braise.refuses(
        "export", save_tiny_mllama(tmp_path / "eyes"), "--format", "gguf"
    )
    assert not list(tmp_path.glob("*gguf*"))


def test_weights_beyond_f16_are_not_written_as_infinite(braise, tmp_path, llama):
    model = load(tmp_path / "base")
    with torch.no_grad():
        model.model.layers[1].mlp.down_proj.weight[0, 0] = 1e5
    model.save_pretrained(tmp_path / "base")
    assert "bf16" in braise.refuses("export", "base", "--format", "gguf")
    assert not list(tmp_path.glob("*gguf*"))
