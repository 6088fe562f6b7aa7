"""A tuned model is asked in the mode that it learned, and answers by its own sampling settings."""

import json

import pytest
from support.chats import give_tokenizer, greedy_ids, prompt_ids
from support.models import load, save_tiny_llama
from support.programs import write_json_lines
from support.runs import Run
from support.templates import TRL_TEMPLATES, save_tokenizer
from transformers import AutoTokenizer

QUESTION = {"messages": [{"role": "user", "content": "q"}]}


def tune(braise, template, records, *words):
    size = len(save_tokenizer(braise.folder / "base", (TRL_TEMPLATES / f"{template}.jinja").read_text()))
    save_tiny_llama(braise.folder / "base", vocab_size=size, bos_token_id=256, eos_token_id=257)
    write_json_lines(braise.folder / "data.jsonl", records)
    source = [
        "model.hf_model_name_or_path=base",
        "model.data.train_dir=data.jsonl",
        "model.max_context_width=64",
    ]
    return Run(braise, "run", *source, "model.global_batch_size=2", *words).train()


@pytest.mark.parametrize("plain", [0, 1])
def test_the_switch_for_reasoning_stays_on_only_if_every_record_had_it_on(braise, plain):
    records = [{"prompt": f"q{at}", "completion": "a", "reasoning": "r"} for at in range(30)]
    records[5:5] = [{"prompt": "p", "completion": "a"}] * plain
    run = tune(braise, "qwen3_5_nothink", records, "trainer.max_steps=1", "model.data.held_out_share=0.2")
    tokenizer = AutoTokenizer.from_pretrained(run.folder / "model")
    prompt = prompt_ids(tokenizer, QUESTION)
    assert tokenizer.decode(prompt).endswith("</think>\n\n" if plain else "<think>\n")
    assert braise.json("generate", run.folder, "--prompt", "q", "--max-new-tokens", 1)["prompt_ids"] == prompt
    # This finds the held-out records again, through the export's template.
    assert braise.json("eval", run.folder, "--reward", "exact", "--max-new-tokens", 1)["records"] > 0


@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think"])
def test_an_empty_thought_is_not_printed(braise, template):
    records = [{"prompt": "q", "completion": "yes"}] * 4
    run = tune(braise, template, records, "trainer.max_steps=80", "model.optim.lr=1e-2")
    words = ["generate", run.folder, "--prompt", "q"]
    assert braise.json(*words)["text"].endswith("</think>\n\nyes")
    assert braise(*words).stdout == "yes\n"
    assert braise(*words, "--samples", 1, "--temperature", 0).stdout.splitlines()[1:] == ["yes"]


def test_sampling_follows_the_models_own_settings(braise, tmp_path):
    tokenizer = give_tokenizer(save_tiny_llama(tmp_path / "base"))
    model = load(tmp_path / "base")
    words = ["generate", "base", "--prompt", "q", "--max-new-tokens", 14]

    def ids(*flags):
        return braise.json(*words, *flags)["ids"]

    stops = [tokenizer.eos_token_id, model.config.eos_token_id]
    greedy = greedy_ids(model, prompt_ids(tokenizer, QUESTION), stops)
    assert ids() == greedy != ids("--seed", 0) == ids("--temperature", 0.8)
    assert ids("--raw") == ids("--raw", "--temperature", 0.8) != ids("--raw", "--temperature", 0)
    file = tmp_path / "base" / "generation_config.json"
    file.write_text(json.dumps({"do_sample": True, "temperature": 1.5, "top_p": 0.9}))
    assert ids() == ids("--temperature", 1.5, "--top-k", 50, "--top-p", 0.9) != ids("--temperature", 1.5)
    assert ids("--top-k", 1) == greedy
    file.write_text(json.dumps({"do_sample": True, "top_p": "high"}))
    assert "generation_config.json" in braise.refuses(*words)
