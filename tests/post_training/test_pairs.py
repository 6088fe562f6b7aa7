"""How pairs are read, and what a run on them reports."""

import csv
import json
import math
from itertools import batched

import pytest
import torch
from support.chats import give_tokenizer
from support.families import save_variant
from support.models import load, save_adapter
from support.post_training import objective, pairs, post_training, turn, with_held_out
from support.programs import write_json_lines

ASKED, GOOD, BAD = turn("user", "abc"), turn("assistant", "yes"), turn("assistant", "no")
SYSTEM = turn("system", "be")
PLAIN = {"prompt": "abc", "chosen": "yes", "rejected": "no"}
RECIPE = ["fine-tuning/dpo", "model.hf_model_name_or_path=base", "model.data.train_dir=data.jsonl"]


def preview(braise, records, *overrides):
    write_json_lines(braise.folder / "data.jsonl", records)
    return braise.json("data", "preview", *RECIPE, *overrides)


def learned(tokenizer, side):
    return tokenizer.decode([label for label in side["labels"] if label != -100])


@pytest.mark.parametrize(
    ("record", "before", "overrides"),
    [
        ({"prompt": ASKED, "chosen": GOOD, "rejected": BAD}, ASKED, []),
        (PLAIN, ASKED, []),
        ({"system": "be", "question": "abc", "chosen": "yes", "rejected": "no"}, SYSTEM + ASKED, []),
        (
            {"chosen": ASKED + BAD + ASKED + GOOD, "rejected": ASKED + BAD + ASKED + BAD},
            ASKED + BAD + ASKED,
            [],
        ),
        (
            {
                "prompt": "abc",
                "chosen": ASKED + GOOD,
                "rejected": ASKED + BAD,
                "messages": ASKED + GOOD,
                "score_chosen": 8,
            },
            ASKED,
            [],
        ),
        (
            {
                "conversations": [{"from": "human", "value": "abc"}],
                "chosen": {"from": "gpt", "value": "yes"},
                "rejected": {"from": "gpt", "value": "no"},
            },
            ASKED,
            [],
        ),
        (
            {"chosen": "\n\nHuman: abc\n\nAssistant: yes", "rejected": "\n\nHuman: abc\n\nAssistant: no"},
            ASKED,
            [],
        ),
        (
            {
                "input": {"messages": ASKED, "tools": []},
                "preferred_output": GOOD,
                "non_preferred_output": BAD,
            },
            ASKED,
            [],
        ),
        (
            {"q": "abc", "w": "yes", "l": "no"},
            ASKED,
            ["model.data.columns={prompt: q, chosen: w, rejected: l}"],
        ),
        ({"q": "abc", "chosen": "yes", "rejected": "no"}, ASKED, ["model.data.columns.prompt=q"]),
        ({"prompt": "abc", "pst_completion": "yes", "neg_completion": "no"}, ASKED, []),
    ],
    ids=[
        "trl",
        "strings",
        "orca",
        "whole-chats",
        "ultrafeedback",
        "sharegpt",
        "anthropic",
        "openai",
        "named",
        "named-prompt",
        "llmft",
    ],
)
def test_each_shape_gives_the_templates_own_ids(braise, tokenizer, record, before, overrides):
    """So there is no second end token, and no start token before an answer."""
    sides = preview(braise, [record], *overrides)
    for side, name, answer in zip(sides, ("chosen", "rejected"), (GOOD, BAD), strict=True):
        assert side["source"].endswith(f"line 1, {name}")
        assert side["input_ids"] == tokenizer.apply_chat_template(before + answer)["input_ids"]
        assert learned(tokenizer, side) == answer[0]["content"] + "<|shut|>"


def test_a_table_reads_the_same(braise):
    with (braise.folder / "data.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([PLAIN.keys(), PLAIN.values()])
    ids = [side["input_ids"] for side in preview(braise, [PLAIN])]
    assert [side["input_ids"] for side in preview(braise, [], "model.data.train_dir=data.csv")] == ids


def test_texts_are_learned_from_where_they_part(braise, tokenizer):
    sides = preview(braise, [{"chosen": "The sky is blue", "rejected": "The sky is green"}])
    assert [learned(tokenizer, side) for side in sides] == ["blue<|shut|>", "green<|shut|>"]


def test_a_start_token_comes_once(braise, tokenizer):
    (braise.folder / "started.jinja").write_text("{{ bos_token }}" + tokenizer.chat_template)
    for side in preview(braise, [PLAIN], "model.data.chat_template=started.jinja"):
        assert [at for at, token in enumerate(side["input_ids"]) if token == tokenizer.bos_token_id] == [0]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "abc", "completion": "yes"}, "needs a `chosen` and a `rejected` answer"),
        (PLAIN | {"rejected": None}, "field `rejected` must be text"),
        (PLAIN | {"chosen": " "}, "its answer is empty"),
        ({"chosen": ASKED + GOOD, "rejected": turn("user", "xyz") + BAD}, "they part at message 1"),
        ({"topic": "abc", "chosen": "yes", "rejected": "no"}, "share no start"),
        (PLAIN | {"chosen": "long" * 40}, "a row holds 128"),
    ],
)
def test_a_bad_pair_is_refused_by_its_line(braise, record, message):
    write_json_lines(braise.folder / "data.jsonl", [PLAIN, record])
    refusal = braise.refuses("run", *RECIPE)
    assert "data.jsonl, line 2" in refusal
    assert message in refusal


def test_pairs_that_prefer_nothing_are_dropped(braise):
    records = [PLAIN, PLAIN | {"rejected": "yes"}, PLAIN | {"prompt": "a" * 70}, PLAIN | {"chosen": "y" * 70}]
    write_json_lines(braise.folder / "data.jsonl", records)
    counts = braise.json("data", "prepare", *RECIPE, "model.max_context_width=64")["train"]
    assert (counts["rows"], counts["dropped_records"], counts["truncated_records"]) == (2, 2, 2)


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["trainer.precision=bf16"],
        ["trainer.precision=bf16", "model.peft.peft_type=qlora_4bit", "trainer.devices=2"],
        ["trainer.precision=bf16", "model.peft.peft_type=lora", "model.peft.initial_adapter=adapter"],
        ["model.hf_model_name_or_path=dropping", "model.peft.peft_type=lora"],
    ],
    ids=["fp32", "bf16", "qlora", "adapter", "dropout"],
)
def test_the_first_loss_is_ln_2(braise, tmp_path, overrides):
    save_adapter(tmp_path / "adapter", tmp_path / "base")
    give_tokenizer(save_variant(tmp_path / "dropping", "gpt2", resid_pdrop=0.3, attn_pdrop=0.3))
    run = post_training(
        braise, "run", pairs(), *objective("dpo", nll_weight=0), "trainer.max_steps=1", *overrides
    ).train()
    assert (run.metrics[0]["loss"], run.metrics[0]["margin"]) == pytest.approx((math.log(2), 0), abs=1e-9)


def test_a_pair_has_the_same_loss_beside_a_long_one(braise):
    long = {"prompt": "a" * 20, "chosen": "b" * 200, "rejected": "c" * 100}

    def first_loss(name, records):
        overrides = [
            "trainer.max_steps=1",
            f"model.global_batch_size={len(records)}",
            "model.train_batch_size=2",
        ]
        return (
            post_training(braise, name, records, *objective("simpo"), *overrides).train().metrics[0]["loss"]
        )

    assert first_loss("both", [PLAIN, long]) == pytest.approx(
        (first_loss("a", [PLAIN]) + first_loss("b", [long])) / 2, rel=1e-5
    )


def test_a_reference_that_is_named_gives_the_same_order_and_curve(braise):
    settings = [*objective("dpo", nll_weight=0), "model.data.shuffle=true", "trainer.max_steps=14"]
    own = post_training(braise, "own", pairs(), *settings).train()
    named = post_training(braise, "named", pairs(), *settings, "model.objective.reference=base").train()
    plain = post_training(braise, "plain", pairs(), *settings, "model.objective.name=simpo").train()
    assert own.series("loss") == named.series("loss")
    assert own.series("tokens") == plain.series("tokens")


def test_a_mix_is_scored_whenever_its_rows_come_up(braise):
    write_json_lines(braise.folder / "rare.jsonl", pairs(6, seed=1))
    mix = [
        "model.data.train_dir=[run.jsonl,rare.jsonl]",
        "model.data.weights=[9,1]",
        "model.data.shuffle=true",
    ]
    run = post_training(
        braise, "run", pairs(4), *objective("dpo", nll_weight=0), *mix, "trainer.max_steps=20"
    ).train()
    assert run.series("loss")[-1] < 0.6


@pytest.mark.parametrize("method", ["null", "qlora_4bit"])
def test_a_run_reports_what_it_gained(braise, method):
    overrides = [
        *objective("dpo", nll_weight=0),
        with_held_out(braise, pairs(12, seed=1)),
        f"model.peft.peft_type={method}",
    ]
    run = post_training(braise, "run", pairs(), *overrides).train()
    outcome = json.loads((run.folder / "outcome.json").read_text())
    assert (outcome["baseline"]["val_loss"], outcome["baseline"]["val_accuracy"]) == pytest.approx(
        (math.log(2), 0.5)
    )
    assert outcome["figures"]["val_accuracy"] > 0.9
    said = run.result.stdout + run.result.stderr
    assert "val_accuracy  0.5000 untuned" in said and "val_loss      0.6931 untuned" in said
    assert f"(over {outcome['figures']['val_pairs']} pairs)" in said
    assert "| Objective | dpo, beta 0.1 |" in (run.folder / "model" / "README.md").read_text()
    braise("report", run.folder, "--output", "report.html")
    page = (braise.folder / "report.html").read_text()
    assert all(
        title in page for title in ("Margin of the chosen answer", "Validation accuracy", "Sample answers")
    )
    chosen = braise.json("eval", run.folder, "--data", "held-out.jsonl")["loss"]
    assert braise.json("eval", run.folder)["loss"] == pytest.approx(chosen, rel=1e-5)


def test_eval_ranks_the_sides_of_pairs_as_transformers_does(braise, tokenizer):
    records = pairs(12, seed=1)
    run = post_training(
        braise, "run", pairs(), *objective("dpo"), with_held_out(braise, records), "trainer.max_steps=4"
    ).train()

    def likelier(model):
        def loss(side):
            labels = torch.tensor([side["labels"]])
            return model(torch.tensor([side["input_ids"]]), labels=labels).loss.item()

        shown = preview(braise, records, "--limit", 12)
        return sum(loss(chosen) < loss(rejected) for chosen, rejected in batched(shown, 2)) / len(records)

    trained, untuned = likelier(load(run.folder / "model")), likelier(load(braise.folder / "base"))
    assert trained != untuned
    for words, expected in [
        ((run.folder,), trained),
        ((run.folder, "--data", "held-out.jsonl"), trained),
        (("base", "--data", "held-out.jsonl", "--precision", "fp32"), untuned),
    ]:
        found = braise.json("eval", *words)
        assert (found["pairs"], found["chosen_likelier"]) == (12, pytest.approx(expected))
    assert "of 12 pairs" in braise("eval", run.folder).stdout
    said = braise("eval", "base", "--data", "held-out.jsonl").stderr
    assert "`rejected`" in said and "not used" not in said


def test_eval_takes_other_columns_than_the_run_had(braise):
    def renamed(names):
        return [dict(zip(names, (f"q{at}", "yes", "no"), strict=True)) for at in range(4)]

    named = "model.data.columns={prompt: q, chosen: w, rejected: l}"
    run = post_training(
        braise, "run", renamed("qwl"), *objective("dpo"), named, "trainer.max_steps=1"
    ).train()
    write_json_lines(braise.folder / "other.jsonl", renamed("abc"))
    words = ["eval", run.folder, "--data", "other.jsonl"]
    for more in ([], ["--reward", "exact"]):
        said = braise.refuses(*words, *more)
        assert "which the run trained on" in said and "with --columns" in said
    assert braise.json(*words, "--columns", "prompt=a,chosen=b,rejected=c")["pairs"] == 4


def test_dpo_goes_on_from_a_fine_tuning_run(braise):
    write_json_lines(braise.folder / "pairs.jsonl", pairs(8))
    data = ["model.data.train_dir=pairs.jsonl", "trainer.max_steps=1"]
    braise("run", "fine-tuning/lora", "model.hf_model_name_or_path=base", *data)
    dpo = ["run", "fine-tuning/dpo", *data]
    assert "name results/lora/model" in braise.refuses(*dpo, "model.hf_model_name_or_path=lora")
    assert "initial_adapter" in braise.refuses(*dpo, "model.hf_model_name_or_path=results/lora/adapter")
    dpo.append("model.hf_model_name_or_path=results/lora/model")
    # An initial adapter would go on the model in training.
    said = braise.refuses(*dpo, "model.objective.reference=results/lora/adapter")
    assert "merged model" in said and "initial_adapter" not in said
    assert "name results/lora/model" in braise.refuses(*dpo, "model.objective.reference=lora")
    assert "did you mean pairs.jsonl?" in braise.refuses(*dpo, "model.data.train_dir=pair.jsonl")
    assert "not by a dry run" in braise(*dpo, "cluster=slurm", "--dry-run").stderr

    # As if the base had come from the Hub.
    card = braise.folder / "results" / "lora" / "model" / "README.md"
    card.write_text(card.read_text().replace("tags:", 'base_model: "owner/base"\ntags:'))
    braise(*dpo)
    card = (braise.folder / "results" / "dpo" / "model" / "README.md").read_text()
    assert 'base_model: "owner/base"' in card and "from `lora/model`, which comes from `owner/base`" in card
    said = braise("eval", "dpo", "--data", "pairs.jsonl").stderr
    assert "that of the chosen answers" in said and "warning" not in said

    def rate(*overrides):
        braise(*dpo, "run.name=rate", *overrides, "--dry-run")
        (job,) = (braise.folder / "results" / "rate").rglob("job.json")
        return json.loads(job.read_text())["schedule"]["peak"]

    assert rate() == pytest.approx(0.2 * rate("model.objective.name=next_token"))
    assert rate() == pytest.approx(4 * rate("model.objective.nll_weight=0"))
