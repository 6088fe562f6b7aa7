"""A base model becomes a chat model that stops, in Braise and in transformers with peft."""

import json
import random

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file, save_file
from support.models import load, load_as_its_card_says, save_tiny_llama
from support.parity import logits
from support.programs import write_json_lines
from support.ranks import Layout
from support.reference import assert_same_bits, relative_error
from support.runs import Run
from support.templates import CHATML, TRL_TEMPLATES, save_tokenizer
from transformers import AutoTokenizer

LORA = ["model.peft.peft_type=lora", "model.peft.rank=4", "model.peft.dropout=0"]
CHATS = [
    {"messages": [{"role": "user", "content": f"Say {at}"}, {"role": "assistant", "content": f"<NUM>{at}"}]}
    for at in range(12)
]
TABLES = ["model.embed_tokens.weight", "lm_head.weight"]
OWN_TOKENS = 260


def save_base(folder, template=None, **settings):
    size = len(save_tokenizer(folder, template))
    return save_tiny_llama(
        folder, **{"vocab_size": size, "bos_token_id": 256, "eos_token_id": 257, **settings}
    )


def chat_run(braise, name, base, *words):
    data = write_json_lines(braise.folder / "chats.jsonl", CHATS)
    source = [f"model.hf_model_name_or_path={base}", f"model.data.train_dir={data}", "model.lr_decay_iters=4"]
    return Run(braise, name, *source, "model.global_batch_size=2", "trainer.max_steps=4", *words)


@pytest.mark.parametrize(
    "rows", [OWN_TOKENS, OWN_TOKENS + 1, OWN_TOKENS + 9], ids=["grows", "both", "has-room"]
)
def test_new_rows_start_at_the_mean(braise, tmp_path, rows):
    base = save_base(tmp_path / "base", vocab_size=rows)
    words = [
        "model.data.chat_template=chatml",
        "model.data.added_tokens=['<NUM>']",
        *Layout(tensor=2).overrides,
    ]
    run = chat_run(braise, "run", base, *words, "model.optim.lr=1e-30", "model.optim.sched.min_lr=0").train()
    before, after = (load_file(folder / "model.safetensors") for folder in (base, run.folder / "model"))
    for name in TABLES:
        mean = before[name][:OWN_TOKENS].mean(0).expand(3, -1)
        torch.testing.assert_close(
            after[name], torch.cat([before[name][:OWN_TOKENS], mean, before[name][OWN_TOKENS + 3 :]])
        )
    tokenizer = AutoTokenizer.from_pretrained(run.folder / "model")
    preview = braise.json("data", "preview", *run.words[1:])[0]["input_ids"]
    assert preview == tokenizer.apply_chat_template(CHATS[0]["messages"], return_dict=False)
    assert tokenizer.convert_tokens_to_ids("<NUM>") in preview
    assert tokenizer.eos_token == "<|im_end|>"
    assert load(run.folder / "model").generation_config.eos_token_id == [257, tokenizer.eos_token_id]
    on_export = braise.json("eval", run.folder / "model", "--data", "chats.jsonl")
    assert on_export["loss"] == pytest.approx(
        braise.json("eval", run.folder, "--data", "chats.jsonl")["loss"]
    )


@pytest.mark.parametrize(
    ("tied", "words"),
    [
        (True, []),
        (False, []),
        (False, ["model.peft.modules_to_save=[lm_head]"]),
        (True, ["model.peft.target_modules=[q_proj,embed_tokens,lm_head]"]),
        (True, ["model.peft.target_modules=[q_proj,embed_tokens]"]),
    ],
)
def test_lora_trains_new_rows_and_peft_loads_them(braise, tmp_path, tied, words):
    base = save_base(tmp_path / "base", tie_word_embeddings=tied)
    words = [*LORA, "model.data.chat_template=chatml", *words]
    run = chat_run(braise, "run", base, *words).train()
    merged = load(run.folder / "model")
    for table in (merged.get_input_embeddings().weight, merged.get_output_embeddings().weight):
        assert not torch.equal(table[-1], table[-2])
    prompt = torch.tensor([[260, 5, 261, 9]])
    expected = merged(prompt).logits[0]
    assert (
        relative_error(
            AutoPeftModelForCausalLM.from_pretrained(run.folder / "adapter")(prompt).logits[0], expected
        )
        < 1e-5
    )
    by_card = load_as_its_card_says(run.folder / "adapter")
    assert relative_error(by_card(prompt).logits[0], expected) < 1e-5
    assert by_card.generation_config.eos_token_id == merged.generation_config.eos_token_id
    assert relative_error(run.logits(prompt[0].tolist()), expected) < 1e-5
    losses = [
        braise.json("eval", run.folder / part, "--data", "chats.jsonl")["loss"]
        for part in ("adapter", "model")
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    resumed = chat_run(braise, "resumed", base, *words).train("trainer.max_steps=2").train()
    assert_same_bits(resumed.state("weight"), run.state("weight"))
    onward = [*LORA, f"model.peft.initial_adapter={run.folder / 'adapter'}", "model.data.val_dir=chats.jsonl"]
    still = chat_run(
        braise, "onward", base, *onward, "model.optim.lr=1e-30", "model.optim.sched.min_lr=0"
    ).train()
    assert still.metrics[-1]["val_loss"] == pytest.approx(losses[0], rel=1e-5)


@pytest.mark.parametrize("fault", ["none", "shrunk", "twin"])
def test_only_untrained_tokens_get_rows(braise, tmp_path, fault):
    base = save_base(tmp_path / "base", CHATML, vocab_size=270)
    shut = AutoTokenizer.from_pretrained(base).convert_tokens_to_ids("<|shut|>")
    weights = {name: tensor.clone() for name, tensor in load_file(base / "model.safetensors").items()}
    if fault == "shrunk":
        weights[TABLES[0]][shut] *= 1e-3
    if fault == "twin":
        weights[TABLES[1]][shut] = weights[TABLES[1]][-1] * 1.02
    save_file({name: tensor.half() for name, tensor in weights.items()}, base / "model.safetensors")
    run = chat_run(braise, "run", base, *LORA).train()
    config = json.loads((run.folder / "adapter/adapter_config.json").read_text())
    assert config.get("trainable_token_indices") == (
        None if fault == "none" else {"embed_tokens": [shut], "lm_head": [shut]}
    )
    adapted = AutoPeftModelForCausalLM.from_pretrained(run.folder / "adapter", dtype=torch.float32)
    assert relative_error(logits(adapted), logits(load(run.folder / "model"))) < 1e-5


@pytest.mark.parametrize("source", ["file", "model"])
def test_a_borrowed_template_brings_its_tokens(braise, tmp_path, source):
    template = TRL_TEMPLATES / "llama3.jinja"
    save_tokenizer(tmp_path / "donor", template.read_text())
    words = [
        f"model.data.chat_template={template if source == 'file' else 'donor'}",
        "model.max_context_width=128",
    ]
    run = chat_run(braise, "run", save_base(tmp_path / "base"), *words).train()
    tokenizer = AutoTokenizer.from_pretrained(run.folder / "model")
    added = tokenizer.convert_ids_to_tokens(range(OWN_TOKENS, len(tokenizer)))
    assert sorted(added) == ["<|end_header_id|>", "<|eot_id|>", "<|start_header_id|>"]
    ours = braise.json("generate", run.folder, "--prompt", "Say 0", "--max-new-tokens", 1)["prompt_ids"]
    assert ours == tokenizer.apply_chat_template(
        CHATS[0]["messages"][:1], add_generation_prompt=True, return_dict=False
    )
    raw = braise.json("generate", run.folder, "--raw", "--prompt", "a<|eot_id|>", "--max-new-tokens", 1)
    assert raw["prompt_ids"] == tokenizer("a<|eot_id|>")["input_ids"]


def test_the_advice_is_a_template_and_a_foreign_tokenizer_is_refused(braise, tmp_path):
    run = chat_run(braise, "run", save_base(tmp_path / "base"))
    advice = run.train(status=2).result.stderr
    assert "model.data.chat_template" in advice
    assert "tokenizer_name" not in advice
    assert "does not belong" in run.train("model.data.tokenizer_name=bytes", status=2).result.stderr
    assert "does not belong" in braise.refuses("generate", "base", "--tokenizer", "bytes", "--prompt", "a")
    # The same vocabulary with more special tokens is the instruct model's.
    save_tokenizer(tmp_path / "instruct", CHATML)
    assert (
        run.train("model.data.tokenizer_name=instruct").job["model"]["architecture"]["vocab"]
        == OWN_TOKENS + 2
    )
    bare = chat_run(braise, "bare", save_tiny_llama(tmp_path / "bare", vocab_size=4000))
    assert "does not belong" in bare.train("model.data.tokenizer_name=instruct", status=2).result.stderr


def habit(draw):
    thing = draw.choice(
        ["apples", "boats", "clocks", "drums", "eggs", "flags", "gloves", "hats", "kites", "lamps"]
    )
    name = draw.choice(["Ana", "Ben", "Chen", "Dara", "Eli", "Femi", "Gus", "Hana"])
    count = draw.randint(2, 99)
    question = draw.choice(
        [f"{name} has {count} {thing}. What does {name} have?", f"How many {thing} are {count} {thing}?"]
    )
    return [
        {"role": "user", "content": question},
        {"role": "assistant", "content": f"That is {count} {thing}."},
    ]


@pytest.mark.parametrize(
    "model", ["EleutherAI/pythia-14m", pytest.param("openai-community/gpt2", marks=pytest.mark.full)]
)
def test_a_real_base_model_stops_with_nothing_but_a_template(braise, model):
    draw = random.Random(0)
    write_json_lines(braise.folder / "chats.jsonl", [{"messages": habit(draw)} for _ in range(100)])
    words = [f"model.hf_model_name_or_path={model}", "model.data.train_dir=chats.jsonl"]
    braise("run", "fine-tuning/lora", *words, "model.data.chat_template=chatml")
    adapter = braise.folder / "results/lora/adapter"
    tokenizer = AutoTokenizer.from_pretrained(adapter)
    adapted = AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32)
    ours = theirs = 0
    for seed in range(20):
        asked = habit(draw)[:1]
        options = ["--prompt", asked[0]["content"], "--max-new-tokens", 40, "--seed", seed]
        ours += braise.json("generate", "lora", *options)["reason"] == "stop"
        inputs = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt")
        # peft generates with the base's settings, and so stops only at the base's end token.
        ending = tokenizer.decode(adapted.generate(**inputs, max_new_tokens=40)[0, -2:])
        theirs += ending == "<|im_end|><|endoftext|>"
    assert min(ours, theirs) >= 19
