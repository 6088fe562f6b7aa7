"""Llama 3.2 Vision trains as transformers and peft train it, in any layout."""

import json
import random

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from peft import LoraConfig, PeftModel, get_peft_model
from PIL import Image
from safetensors.torch import load_file
from support.models import ALL_TARGETS, load_as_its_card_says
from support.programs import Braise, write_json_lines
from support.ranks import Layout, case
from support.reference import (
    assert_close_tensors,
    assert_matches,
    assert_same_bits,
    in_steps,
    mean_loss,
    relative_error,
    train_reference,
)
from support.runs import KEEP_EVERY_STEP, TINY, Run
from support.vision import END, IMAGE, TAIL, load_mllama, picture
from transformers import AutoProcessor

full = pytest.mark.full
STEPS = 10
LINEAR = [*ALL_TARGETS, "fc1", "fc2", "multi_modal_projector"]
SIZES = [(9, 11), (30, 14), (13, 44), (31, 29), (70, 12), (15, 61), (40, 15), (12, 27)]
# Each user turn's parts. Text before the first image, images in a row and apart, and none at all.
CHATS = [["it"], ["t"], ["tiit"], ["it", "ti"], ["t", "itit"], ["ti"], ["iii", "t"]]


class Lessons:
    """Records on disk, and the same as transformers' processor encodes them."""

    def __init__(self, folder, mllama):
        self.braise = Braise(folder)
        self.braise.env["BRAISE_POISON"] = "1"
        self.base = mllama
        self.processor = AutoProcessor.from_pretrained(mllama)
        self.random = random.Random(0)
        self.records = [self.record(CHATS[index % len(CHATS)], index) for index in range(3 * STEPS)]
        self.data = write_json_lines(folder / "train.jsonl", self.records)
        self.rows = [self.encode(record) for record in self.records]
        torch.manual_seed(1)
        config = LoraConfig(r=3, lora_alpha=5, target_modules=LINEAR, init_lora_weights=False)
        self.adapter = folder / "adapter"
        get_peft_model(load_mllama(mllama), config).save_pretrained(self.adapter)
        self.alone = {}

    def record(self, chat, number):
        def words():
            return "".join(self.random.choices("abcdefg ", k=self.random.randint(1, 6))) + "."

        messages, images = [], []
        for turn in chat:
            parts = [{"type": "image"} if kind == "i" else {"type": "text", "text": words()} for kind in turn]
            messages += [{"role": "user", "content": parts}, {"role": "assistant", "content": words()}]
            for _ in range(turn.count("i")):
                images.append(
                    str(self.braise.folder / f"{number}-{len(images)}.{self.random.choice(['png', 'jpg'])}")
                )
                picture(*self.random.choice(SIZES), seed=number).save(images[-1])
        return {"messages": messages, "images": images}

    def encode(self, record, **options):
        text = self.processor.apply_chat_template(record["messages"], **options)
        images = [[Image.open(path) for path in record["images"]]] if record["images"] else None
        inputs = dict(self.processor(images=images, text=text, add_special_tokens=False, return_tensors="pt"))
        ids = inputs.pop("input_ids")[0].tolist()
        labels, learned = [], False
        for at, token in enumerate(ids):
            labels.append(token if learned else -100)
            learned = (learned and token != END) or (
                token == TAIL and self.processor.decode(ids[:at]).endswith("assistant")
            )
        return {"input_ids": ids, "labels": labels, "inputs": inputs}

    def run(self, name, *overrides):
        source = [
            f"model.hf_model_name_or_path={self.base}",
            f"model.data.train_dir={self.data}",
            "model.data.shuffle=false",
        ]
        sizes = ["model.max_context_width=256", f"trainer.max_steps={STEPS}", f"model.lr_decay_iters={STEPS}"]
        return Run(
            self.braise, name, *source, *sizes, *KEEP_EVERY_STEP, "model.data.packing=false", *overrides
        )

    def method(self, name):
        adapting = [f"model.peft.initial_adapter={self.adapter}", "model.peft.dropout=0.2"]
        return {
            "full": [],
            "packed": ["model.data.packing=true", "model.data.images_per_row=4"],
            "random": ["model.do_finetune=false"],
            "lora": ["model.peft.peft_type=lora", *adapting],
            "qlora": ["model.peft.peft_type=qlora_4bit", *adapting],
        }[name]

    def one_process(self, method):
        if method not in self.alone:
            self.alone[method] = self.run(method, *self.method(method)).train()
        return self.alone[method]

    def logits(self, model, index):
        row = self.rows[index]
        return model(torch.tensor([row["input_ids"]]), **row["inputs"]).logits[0]

    def own_logits(self, run):
        requests = [
            {"ids": self.rows[at]["input_ids"], "images": self.records[at]["images"], "logits": True}
            for at in range(len(CHATS))
        ]
        return torch.cat(
            [torch.tensor(answer["values"]) for answer in run.ask(*requests) if answer["event"] == "logits"]
        )

    def all_logits(self, model):
        return torch.cat([self.logits(model, index) for index in range(len(CHATS))])


@pytest.fixture(scope="module")
def lessons(tmp_path_factory, mllama):
    return Lessons(tmp_path_factory.mktemp("lessons"), mllama)


def stored_name(name):
    name = name.replace("model.language_model.", "language_model.model.").removeprefix("model.")
    return name.replace("lm_head", "language_model.lm_head")


def test_losses_gradients_logits_and_the_export_match_transformers(lessons):
    run = lessons.one_process("full")
    model = load_mllama(lessons.base)
    reference = train_reference(model, in_steps(lessons.rows))
    reference.first_gradients = {
        stored_name(name): value for name, value in reference.first_gradients.items()
    }
    assert all(gradient.any() for gradient in reference.first_gradients.values())
    assert_matches(run, reference)

    ours = lessons.own_logits(run)
    assert relative_error(ours, lessons.all_logits(model)) < 1e-4
    assert relative_error(ours, lessons.all_logits(load_mllama(run.folder / "model"))) < 1e-5
    exported = AutoProcessor.from_pretrained(run.folder / "model")
    image = picture(31, 29)
    for key, value in exported(images=image, text="<|image|>a", return_tensors="pt").items():
        assert torch.equal(
            value, lessons.processor(images=image, text="<|image|>a", return_tensors="pt")[key]
        )


def test_lora_and_both_exports_match_peft(lessons):
    run = lessons.run(
        "peft", *lessons.method("lora"), "model.peft.dropout=0", "model.activation_checkpointing=selective"
    ).train()
    model = PeftModel.from_pretrained(load_mllama(lessons.base), lessons.adapter, is_trainable=True)
    assert_matches(run, train_reference(model, in_steps(lessons.rows)))
    ours = lessons.own_logits(run)
    adapted = load_as_its_card_says(run.folder / "adapter")
    assert relative_error(ours, lessons.all_logits(adapted)) < 1e-5
    assert relative_error(ours, lessons.all_logits(load_mllama(run.folder / "model"))) < 1e-5


def test_qlora_starts_from_the_base_that_bitsandbytes_would_hold(lessons):
    run = lessons.run("nf4", "model.peft.peft_type=qlora_4bit", "trainer.max_steps=1").train()
    model = load_mllama(lessons.base)
    plain = mean_loss(model, lessons.rows[:3]).item()
    for name, module in model.named_modules():
        if name.split(".")[-1] in LINEAR:
            codes = quantize_4bit(
                module.weight.data.view(1, -1), blocksize=64, compress_statistics=True, quant_type="nf4"
            )
            module.weight.data = dequantize_4bit(*codes).view_as(module.weight)
    quantized = mean_loss(model, lessons.rows[:3]).item()
    assert abs(run.metrics[0]["loss"] - quantized) < 0.05 * abs(plain - quantized)
    assert (
        relative_error(lessons.own_logits(run), lessons.all_logits(load_mllama(run.merged_as_trained())))
        < 1e-5
    )


RECOMPUTE = ["model.activation_checkpointing=true", "model.offload_activations=true"]


# With one row in a micro-batch, some have no image, and on two ranks some have no row.
@pytest.mark.parametrize(
    ("method", "layout", "overrides"),
    [
        case("full", "model.fused_kernels=false", *RECOMPUTE),
        case("full", data=2),
        case("full", tensor=2, pipeline=2),
        case("packed", *RECOMPUTE, context=2),
        case("lora", tensor=2, context=2, sequence_parallel=False),
        case("qlora", data=2),
        case("random", data=3, marks=full),
        case("full", tensor=4, marks=full),
        case("packed", *RECOMPUTE, pipeline=5, marks=full),
        case("full", data=2, context=2, pipeline=2, strategy="shard_grad_op", marks=full),
    ],
)
def test_any_layout_trains_as_one_process(lessons, method, layout, overrides):
    batch = ["model.train_batch_size=1", "model.global_batch_size=3", "trainer.max_steps=4"]
    run = lessons.run(f"{method}-{layout}", *lessons.method(method), *batch).train(
        *layout.overrides, *overrides
    )
    expected = lessons.one_process(method)
    for field in ("loss", "grad_norm"):
        assert run.series(field) == pytest.approx(expected.series(field)[:4], rel=1e-4)
    found, wanted = (
        {name: value for name, value in each.first_gradients().items() if value.any()}
        for each in (run, expected)
    )
    assert_close_tensors(found, wanted)


def test_packed_documents_see_only_their_own_images(lessons):
    run = lessons.one_process("packed")
    tokens, count = run.metrics[0]["tokens"], 0
    while tokens > 0:
        tokens -= len(lessons.rows[count]["input_ids"])
        count += 1
    assert tokens == 0
    assert count > 5
    assert run.metrics[0]["loss"] == pytest.approx(
        mean_loss(load_mllama(lessons.base), lessons.rows[:count]).item(), rel=1e-5
    )


def test_a_resume_is_exact_and_may_change_the_layout(lessons):
    expected = lessons.one_process("full")
    run = lessons.run("resumed").train("trainer.max_steps=4").train("trainer.max_steps=7")
    assert_same_bits(run.state("weight"), expected.state("weight", 7))
    run.train(*Layout(data=2).overrides)
    assert run.series("loss") == pytest.approx(expected.series("loss"), rel=1e-4)


def test_bf16_stays_near_fp32(lessons):
    run = lessons.run("bf16", "trainer.precision=bf16", "trainer.max_steps=3").train()
    for field in ("loss", "grad_norm"):
        assert run.series(field) == pytest.approx(lessons.one_process("full").series(field)[:3], rel=0.03)


def test_eval_reads_the_images(lessons):
    found = lessons.braise.json("eval", lessons.base, "--data", lessons.data)
    assert found["loss"] == pytest.approx(mean_loss(load_mllama(lessons.base), lessons.rows).item(), rel=1e-5)


@pytest.mark.parametrize("count", [0, 1, 2])
def test_generate_gives_transformers_tokens(lessons, count):
    images = lessons.records[2]["images"][:count]
    parts = [*[{"type": "image"}] * count, {"type": "text", "text": "What?"}]
    row = lessons.encode(
        {"messages": [{"role": "user", "content": parts}], "images": images}, add_generation_prompt=True
    )
    prompt = torch.tensor([row["input_ids"]])
    expected = load_mllama(lessons.base).generate(prompt, **row["inputs"], do_sample=False, max_new_tokens=12)
    flags = [word for image in images for word in ("--image", image)]
    found = lessons.braise.json(
        "generate", lessons.base, "--prompt", "What?", "--temperature", 0, "--max-new-tokens", 12, *flags
    )
    assert found["prompt_ids"].count(IMAGE) == count
    assert found["prompt_ids"] + found["ids"] == expected[0].tolist()


def test_a_random_start_on_synthetic_rows_in_fp8_exports_a_model_that_loads(braise):
    sizes = {
        "hidden_size": 12,
        "attention_heads": 2,
        "intermediate_size": 9,
        "num_hidden_layers": 2,
        "image_size": 8,
        "patch_size": 4,
    }
    tower = [f"model.vision.{key}={value}" for key, value in {**sizes, "num_global_layers": 1}.items()]
    data = ["model.data.use_synthetic_data=true", "model.data.images_per_row=2", "trainer.max_steps=3"]
    run = Run(braise, "run", "model.multi_modal=true", *TINY, *tower, *data, *KEEP_EVERY_STEP).train(
        "trainer.precision=bf16", "model.fp8=true"
    )
    # The gates start shut, so the tower has a gradient only once they have moved.
    assert not run.state("exp_avg", 1)["vision_model.patch_embedding.weight"].any()
    assert run.state("exp_avg", 3)["vision_model.patch_embedding.weight"].all()
    assert load_mllama(run.folder / "model").config.text_config.cross_attention_layers == [1]
    assert load_file(run.folder / "model/model.safetensors")["vision_model.class_embedding"].std() > 0.005
    assert json.loads((run.folder / "model/preprocessor_config.json").read_text())["size"]["width"] == 8
