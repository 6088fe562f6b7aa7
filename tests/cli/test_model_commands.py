"""`eval`, `generate` and `export`, judged by transformers and peft."""

import json
import math
import random
import shutil

import pytest
import torch
from peft import PeftModel
from support.clusters.stand_ins import on_terminal, write_script
from support.models import TEMPLATE, save_tiny_llama
from support.programs import BIN, Braise, write_json_lines
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

WORDS = "the slow pot keeps its heat while onions soften and a stew turns rich café system user assistant"
GREEDY = ("--temperature", "0", "--max-new-tokens", "12")


def sentences(count, seed):
    draw = random.Random(seed)
    return [" ".join(draw.choices(WORDS.split(), k=draw.randint(3, 12))) for _ in range(count)]


def save_tokenizer(folder):
    """In SentencePiece's style, which drops the space that begins a text."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
    trainer = trainers.BpeTrainer(vocab_size=64, special_tokens=["<unk>", "<s>", "</s>", "<turn>"])
    tokenizer.train_from_iterator([*sentences(50, 0), "\n"], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    ).save_pretrained(folder)


@pytest.fixture(scope="module")
def braise(tmp_path_factory):
    """With the model `base`, and two runs on it: `full` on text and `lora` on pairs."""
    folder = tmp_path_factory.mktemp("models")
    save_tokenizer(save_tiny_llama(folder / "base", vocab_size=64, initializer_range=0.3))
    write_json_lines(folder / "text.jsonl", [{"text": text} for text in sentences(20, 1)])
    write_json_lines(folder / "val.jsonl", [{"text": text} for text in sentences(5, 2)])
    pairs = zip(sentences(40, 3), sentences(40, 4), strict=True)
    write_json_lines(folder / "pairs.jsonl", [{"prompt": a, "completion": b} for a, b in pairs])
    (folder / "tune.yaml").write_text(
        "trainer: {max_steps: 3, accelerator: cpu, precision: 32}\n"
        "model: {hf_model_name_or_path: base, max_context_width: 128, data: {packing: false},\n"
        "        optim: {lr: 1e-2, sched: {warmup_steps: 0}}}\n"
    )
    braise = Braise(folder)
    braise(
        "run", "tune.yaml", "run.name=full", "model.data.train_dir=text.jsonl", "model.data.val_dir=val.jsonl"
    )
    lora = ("model.peft.peft_type=lora", "model.peft.rank=4", "model.data.held_out_share=0.25")
    braise("run", "tune.yaml", "run.name=lora", "model.data.train_dir=pairs.jsonl", *lora)
    return braise


@pytest.fixture(scope="module")
def tokenizer(braise):
    return AutoTokenizer.from_pretrained(braise.folder / "base")


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


def with_adapter(braise, adapter):
    return PeftModel.from_pretrained(load(braise.folder / "base"), adapter).eval()


def greedy(model, ids):
    output = model.generate(input_ids=torch.tensor([ids]), do_sample=False, max_new_tokens=12)
    return [token for token in output[0, len(ids) :].tolist() if token != 2]


def validation_loss(model, tokenizer):
    total = count = 0
    for text in sentences(5, 2):
        ids = torch.tensor([[*tokenizer(text).input_ids, tokenizer.eos_token_id]])
        total += model(input_ids=ids, labels=ids).loss.item() * (ids.shape[1] - 1)
        count += ids.shape[1] - 1
    return total / count, count


@pytest.mark.parametrize(
    "name",
    ["base", "full", "results/full/checkpoints/sharded/step_3", "results/lora", "results/lora/adapter"],
)
def test_eval_equals_transformers(braise, tokenizer, name):
    if "lora" in name:
        model = with_adapter(braise, braise.folder / "results/lora/adapter")
    else:
        model = load(braise.folder / ("base" if name == "base" else "results/full/model"))
    loss, count = validation_loss(model, tokenizer)
    result = braise.json("eval", name, *([] if "full" in name else ["--data", "val.jsonl", "--no-packing"]))
    assert result["loss"] == pytest.approx(loss, rel=1e-5)
    assert result["perplexity"] == pytest.approx(math.exp(loss), rel=1e-4)
    assert (result["labelled_tokens"], result["rows"]) == (count, 5)


def test_eval_options(braise, tokenizer, tmp_path):
    data = write_json_lines(tmp_path / "odd.jsonl", [{"body": text, "text": "x"} for text in sentences(5, 2)])
    words = ("eval", "base", "--data", data, "--no-packing", "--columns", "text=body")
    loss, _ = validation_loss(load(braise.folder / "base"), tokenizer)
    assert f"loss {loss:.4f}" in braise(*words, "--batch-size", 2).stdout
    assert braise.json(*words, "--row-length", 4, "--max-batches", 2)["labelled_tokens"] <= 8
    assert "--columns must be" in braise.refuses("eval", "base", "--data", data, "--columns", "prompt=a")
    assert "--data PATH" in braise.refuses("eval", "base")
    assert "did you mean full" in braise.refuses("eval", "ful")


def test_eval_reads_all_of_other_data_whatever_the_run_read(braise, tmp_path):
    few = ("model.data.train_dir=text.jsonl", "model.data.max_records=2", "trainer.max_steps=1")
    braise("run", "tune.yaml", f"exp_manager.exp_dir={tmp_path / 'run'}", *few)
    assert braise.json("eval", tmp_path / "run", "--data", "val.jsonl")["rows"] == 5


def test_an_export_is_named_after_a_folder_that_ends_in_a_slash(braise, tmp_path):
    written = Braise(tmp_path).json("export", f"{braise.folder / 'base'}/")
    assert written["path"] == str(tmp_path / "base-export")


def test_a_run_outlives_its_place_its_cache_and_its_base(braise, tmp_path):
    for name in ("base", "pairs.jsonl", "tune.yaml"):
        (shutil.copytree if name == "base" else shutil.copy)(braise.folder / name, tmp_path / name)
    own = Braise(tmp_path)
    lora = ("model.peft.peft_type=lora", "model.data.train_dir=pairs.jsonl", "model.data.held_out_share=0.25")
    summary = own.json("run", "tune.yaml", *lora)
    (tmp_path / "results" / "tune").rename(tmp_path / "moved run")
    (tmp_path / "base").rename(tmp_path / "moved base")
    shutil.rmtree(tmp_path / "results")

    assert "--base-model" in own.refuses("eval", "moved run", env={"HF_HUB_OFFLINE": "1"})
    words = ("moved run", "--base-model", "moved base")
    assert own.json("eval", *words)["loss"] == pytest.approx(summary["val_loss"], rel=1e-6)
    assert "tokenizer.json" in own.json("export", *words)["files"]
    write_json_lines(
        tmp_path / "pairs.jsonl", [{"prompt": text, "completion": "a"} for text in sentences(40, 5)]
    )
    assert "have changed" in own.refuses("eval", *words)


@pytest.mark.parametrize(("name", "flags"), [("base", ["--raw"]), ("full", [])])
def test_greedy_continuation_equals_transformers(braise, tokenizer, name, flags):
    model = load(braise.folder / ("base" if name == "base" else "results/full/model"))
    ids = tokenizer("the slow café").input_ids
    expected = greedy(model, ids)
    result = braise.json("generate", name, *flags, *GREEDY, stdin="the slow café\r\n")
    assert (result["chat"], result["prompt_ids"], result["ids"]) == (False, ids, expected)
    assert "the slow café" + result["text"] == tokenizer.decode(ids + expected, skip_special_tokens=True)


@pytest.mark.parametrize("system", [None, "keeps heat"])
def test_greedy_chat_equals_transformers(braise, tokenizer, system):
    messages = [{"role": "system", "content": system}] * bool(system) + [
        {"role": "user", "content": "a stew"}
    ]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    expected = greedy(with_adapter(braise, braise.folder / "results/lora/adapter"), ids)
    flags = ["--system", system] if system else []
    result = braise.json("generate", "lora", "--prompt", "a stew", *flags, *GREEDY)
    assert (result["chat"], result["prompt_ids"], result["ids"]) == (True, ids, expected)
    assert result["text"] == tokenizer.decode(expected, skip_special_tokens=True)


@pytest.fixture
def scripted(braise, tmp_path):
    """The words and environment of a `generate` whose engine answers with the given bytes."""

    def make(answer):
        events = [{"event": "token", "id": byte} for byte in answer] + [
            {"event": "generated", "reason": "stop"}
        ]
        write_json_lines(tmp_path / "events", events)
        engine = write_script(
            tmp_path / "engine", f"head -n 1 > '{tmp_path}/request'; cat '{tmp_path}/events' -"
        )
        return ("generate", save_tiny_llama(tmp_path / "bare"), "--tokenizer", "bytes"), {
            **braise.env,
            "BRAISE_ENGINE": str(engine),
        }

    return make


def test_sampling_options_reach_the_engine(braise, scripted, tmp_path):
    words, env = scripted(b"")
    options = ("--temperature", 0.5, "--top-k", 3, "--top-p", 0.25, "--seed", 9, "--max-new-tokens", 7)
    braise(*words, "--prompt", "--[[11]]", *options, env=env)
    assert json.loads((tmp_path / "request").read_text()) == {
        "ids": [256, *b"--[[11]]"],
        "max_new_tokens": 7,
        "temperature": 0.5,
        "top_k": 3,
        "top_p": 0.25,
        "seed": 9,
        "stop_ids": [257],
        "samples": 1,
        "batch_size": 0,
        "record": 0,
        "images": [],
    }
    assert "no chat template" in braise.refuses(*words, "--chat", env=env)


def test_a_prompt_beyond_the_context_is_refused_before_the_engine_starts(braise, scripted, tmp_path):
    words, env = scripted(b"")
    refusal = braise.refuses(*words, "--prompt", "a" * 128, env=env)
    assert "has 129 tokens" in refusal and "only 128" in refusal
    assert not (tmp_path / "request").exists()
    braise(*words, "--prompt", "a" * 127, env=env)


def test_any_bytes_become_text_as_in_python(braise, scripted):
    draw = random.Random(0)
    pieces = [text.encode() for text in "aé€😀\ud7ff\U0010ffff"] + [
        b"\xed\xa0\x80",
        b"\xe0\x80",
        b"\xf4\x90",
        b"\xff",
    ]
    answer = b"".join(draw.choice(pieces)[draw.choice([0, 0, 1]) : draw.randint(1, 6)] for _ in range(1500))
    answer += "😀".encode()[:3]
    words, env = scripted(answer)
    assert braise(*words, env=env).stdout == answer.decode(errors="replace") + "\n"


def test_a_model_cannot_drive_the_terminal(braise, scripted):
    answer = "é\x1b[2J\x9b\x07\x7f"
    words, env = scripted(answer.encode())
    command = [BIN / "braise", *words]
    assert on_terminal(command, cwd=braise.folder, env=env) == "é\\x1b[2J\\u009b\\x07\\x7f\r\n"
    assert json.loads(on_terminal([*command, "--json"], cwd=braise.folder, env=env))["text"] == answer
    assert braise(*words, env=env).stdout == answer + "\n"


def test_exports_load_and_agree(braise, tokenizer, tmp_path):
    ids = torch.tensor([tokenizer("onions soften").input_ids])
    expected = with_adapter(braise, braise.folder / "results/lora/adapter")(input_ids=ids).logits
    assert not torch.allclose(load(braise.folder / "base")(ids).logits, expected, atol=1e-2)

    assert braise.json("export", "lora", "--adapter", "--output", tmp_path / "adapter")["kind"] == "adapter"
    torch.testing.assert_close(with_adapter(braise, tmp_path / "adapter")(input_ids=ids).logits, expected)
    braise("export", tmp_path / "adapter", "--output", tmp_path / "new" / "merged")
    torch.testing.assert_close(load(tmp_path / "new" / "merged")(ids).logits, expected, atol=1e-4, rtol=1e-4)
    assert AutoTokenizer.from_pretrained(tmp_path / "new" / "merged").chat_template == TEMPLATE


def test_export_replaces_only_its_own_earlier_export(braise, tmp_path):
    output = tmp_path / "out"
    braise("export", "full", "--output", output)
    braise("export", "full", "--output", f"{output}/", "--dtype", "bf16")
    assert load(output).dtype == torch.bfloat16

    assert "something other" in braise.refuses("export", "lora", "--output", output)
    assert "something other" in braise.refuses("export", "base", "--output", "base")
    (output / "README.md").write_text("mine")
    braise("export", "full", "--output", output)
    assert (output / "README.md").read_text() == "mine"
    assert "not a folder" in braise.refuses("export", "full", "--output", output / "README.md")
    assert "no adapter" in braise.refuses("export", "full", "--adapter")
    assert "always writes fp32" in braise.refuses("export", "lora", "--adapter", "--dtype", "bf16")

    dying = write_script(tmp_path / "engine", 'mkdir "$3"; touch "$3/half"; kill -KILL $$')
    braise("export", "full", "--output", tmp_path / "a" / "b", status=1, env={"BRAISE_ENGINE": str(dying)})
    assert sorted(path.name for path in tmp_path.iterdir()) == ["engine", "out"]
