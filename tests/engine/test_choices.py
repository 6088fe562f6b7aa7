"""What the engine chooses at start-up, precision and fast paths, is checked, told, and kept by the run."""

import json
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from support.models import load, save_tiny_llama
from support.parity import logits
from support.programs import json_lines
from support.reference import assert_same_bits, relative_error
from support.runs import KEEP_EVERY_STEP, Run, engine, tokenized_rows, tuning

# Wide enough for oneDNN to be given the products.
WIDE = [
    "model.num_hidden_layers=1",
    "model.hidden_size=192",
    "model.num_attention_heads=4",
    "model.intermediate_size=256",
    "model.data.use_synthetic_data=true",
    "trainer.precision=32",
    "trainer.max_steps=4",
    *KEEP_EVERY_STEP,
]
ONEDNN = "model.fast_paths.onednn"


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BRAISE_CACHE", str(tmp_path / "cache"))


def stored_compute(run):
    return json.loads((run.checkpoints[max(run.checkpoints)] / "manifest.json").read_text())["job"]["compute"]


def forget_steps_after(run, step):
    for later, folder in run.checkpoints.items():
        if later > step:
            folder.rename(run.folder / f"later_{later}")


def test_a_forced_path_is_checked_and_kept_on_a_resume(braise, tmp_path):
    usual = Run(braise, "usual", *WIDE).train(f"{ONEDNN}=false")
    assert "onednn is off: model.fast_paths says so" in usual.result.stderr
    assert not (tmp_path / "cache/races").exists()

    run = Run(braise, "run", *WIDE).train(f"{ONEDNN}=true")
    assert stored_compute(run)["fast_paths"] == {"onednn": True}
    assert len(list((tmp_path / "cache/races").iterdir())) == 1
    assert run.series("grad_norm") == pytest.approx(usual.series("grad_norm"), rel=1e-4)
    whole = run.state("exp_avg")

    forget_steps_after(run, 2)
    assert "onednn is on: as earlier in the run" in run.train().result.stderr
    assert_same_bits(run.state("exp_avg"), whole)


@pytest.mark.parametrize("wanted", [True, False])
def test_the_choice_reaches_the_products(braise, monkeypatch, wanted):
    job = Run(braise, "run", *WIDE).prepare(f"{ONEDNN}={wanted}")
    monkeypatch.setenv("ONEDNN_VERBOSE", "profile_exec")
    assert ("exec,cpu,matmul" in engine("train", job).stdout) == wanted


def test_rank_0_races_for_all(braise):
    run = Run(braise, "run", *WIDE, "trainer.devices=2").train(f"{ONEDNN}=true")
    assert run.result.stderr.count("onednn is on") == 1
    assert stored_compute(run)["fast_paths"] == {"onednn": True}


def test_the_start_event_has_the_race_and_no_path_of_another_device(braise):
    job = Run(braise, "run", *WIDE).prepare(f"{ONEDNN}=true", "model.fast_paths.fused_lora=true")
    start = next(event for event in json_lines(engine("train", job).stdout) if event["event"] == "start")
    assert start["fast_paths"] == {"onednn": True}
    assert [(race["path"], race["chosen"]) for race in start["races"]] == [("onednn", True)]
    assert start["races"][0]["old_seconds"] > 0 < start["races"][0]["new_seconds"]


def test_an_unknown_path_is_refused(braise):
    run = Run(braise, "run", *WIDE)
    assert "fast_paths.onednn" in braise.refuses(*run.words, "model.fast_paths.one_dnn=true")
    job = run.prepare()
    job.write_text(job.read_text().replace('"fast_paths": {}', '"fast_paths": {"one_dnn": true}'))
    assert "no path named 'one_dnn'" in engine("train", job, status=2).stderr


def test_auto_precision_is_bf16_where_the_cpu_has_it(braise):
    run = Run(braise, "run", *WIDE, "trainer.max_steps=1").train("trainer.precision=auto")
    has_bf16 = "avx512_bf16" in Path("/proc/cpuinfo").read_text().split()
    assert stored_compute(run)["precision"] == ("bf16" if has_bf16 else "fp32")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_run_keeps_its_precision_on_any_cpu(braise, precision):
    run = Run(braise, "run", *WIDE).train(f"trainer.precision={precision}")
    whole = run.state("weight")
    forget_steps_after(run, 2)
    assert_same_bits(run.train("trainer.precision=auto").state("weight"), whole)


def test_a_small_adapter_trained_in_bf16_survives_its_merge(braise, tmp_path):
    base = tmp_path / "rounded"
    load(save_tiny_llama(tmp_path / "base")).to(torch.bfloat16).save_pretrained(base)
    overrides = ["model.peft.peft_type=lora", "trainer.precision=bf16", "trainer.max_steps=2"]
    run = tuning(braise, "run", base, tokenized_rows(6), *overrides, "model.optim.lr=1e-4").train()
    braise("export", "run", "--output", "again")

    untuned = logits(load(base))
    gain = logits(PeftModel.from_pretrained(load(base), run.folder / "adapter")) - untuned
    for merged in (run.folder / "model", tmp_path / "again"):
        assert json.loads((merged / "config.json").read_text())["dtype"] == "float32"
        assert relative_error(logits(load(merged)) - untuned, gain) < 0.03
