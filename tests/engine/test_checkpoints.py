"""Stopping, resuming and damage."""

import json
import os
import resource
import shutil
import signal
import subprocess

import pytest
import torch
from support.programs import BIN, json_lines, write_json_lines
from support.reference import assert_same_bits
from support.runs import POLICY, TINY, Run, engine, tokenized_rows

FIXED_HORIZON = ["model.lr_decay_iters=12", "model.optim.sched.warmup_steps=6"]
REPRODUCIBLE = ["step", "loss", "grad_norm", "lr", "tokens"]


@pytest.fixture
def new_run(braise, tmp_path):
    """Runs over seven shuffled rows, so that steps straddle the ends of epochs."""
    data = write_json_lines(tmp_path / "rows.jsonl", tokenized_rows(7, vocabulary=256))
    return lambda name, *overrides: Run(
        braise, name, *TINY, f"model.data.train_dir={data}", *FIXED_HORIZON, *overrides
    )


def assert_same_run(found, expected):
    for kind in ("weight", "exp_avg", "exp_avg_sq"):
        assert_same_bits(found.state(kind), expected.state(kind))
    for field in REPRODUCIBLE:
        assert found.series(field) == expected.series(field)
    exports = [(run.folder / "model/model.safetensors").read_bytes() for run in (found, expected)]
    assert exports[0] == exports[1]


def start_engine(run, **options):
    command = [BIN / "braise-engine", "train", run.prepare()]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=run.braise.env, **options)


def signal_at_step(run, step, number):
    """Returns the events that the engine gave after the signal."""
    with start_engine(run) as process:
        for line in process.stdout:
            event = json.loads(line)
            if event["event"] == "step" and event["step"] >= step:
                process.send_signal(number)
                break
        return json_lines(process.stdout.read())


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["trainer.precision=bf16"],
        ["trainer.precision=bf16", "model.fp8=true", "model.fp8_amax_history_len=3"],
    ],
    ids=["fp32", "bf16", "fp8"],
)
def test_a_resumed_run_ends_with_the_same_bits(new_run, overrides):
    unbroken = new_run("unbroken", *overrides).train("trainer.max_steps=12")
    broken = new_run("broken", *overrides)
    for steps in (1, 4, 9, 12):
        broken.train(f"trainer.max_steps={steps}")
    assert_same_run(broken, unbroken)


def test_signals_and_kills_lose_nothing(new_run):
    # More events than a pipe holds, so the engine cannot finish before we have read, and signalled.
    overrides = ["trainer.max_steps=700", "trainer.log_every_n_steps=0"]
    unbroken = new_run("unbroken", *overrides).train()
    run = new_run("broken", *overrides, f"{POLICY}.every_n_train_steps=25", f"{POLICY}.save_top_k=1")
    signal_at_step(run, 3, signal.SIGKILL)
    for step, number in [(5, signal.SIGINT), (9, signal.SIGTERM)]:
        end = signal_at_step(run, step, number)[-1]
        assert end["status"] == "stopped"
        assert list(run.checkpoints) == [end["step"]]
    for step in (50, 74, 100):  # Each save follows its step's event at once.
        signal_at_step(run, step, signal.SIGKILL)
    assert_same_run(run.train(), unbroken)
    assert list(run.checkpoints) == [700]
    assert not list(run.folder.rglob(".*partial*"))


def test_each_epoch_reads_every_row_once_in_its_own_order(braise, tmp_path):
    rows = [{"input_ids": [1] * length} for length in range(2, 13)]
    data = write_json_lines(tmp_path / "rows.jsonl", rows)
    run = Run(braise, "run", *TINY, f"model.data.train_dir={data}", "model.train_batch_size=1")
    totals = run.train("trainer.max_steps=-1", "trainer.max_epochs=3").series("tokens")
    epochs = torch.tensor([0, *totals]).diff().view(3, 11).tolist()
    assert all(sorted(epoch) == list(range(2, 13)) for epoch in epochs)
    assert len({tuple(epoch) for epoch in epochs}) == 3


def flip_a_byte(folder):
    path = folder / "rank_0.safetensors"
    content = bytearray(path.read_bytes())
    content[-1000] ^= 1
    path.write_bytes(content)


def change_the_position(folder):
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["progress"]["rows"] += 1
    (folder / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_byte,
        change_the_position,
        lambda folder: os.truncate(folder / "rank_0.safetensors", 20000),
        lambda folder: (folder / "rank_0.safetensors").unlink(),
    ],
)
def test_a_damaged_checkpoint_is_skipped_loudly(new_run, damage):
    unbroken = new_run("unbroken").train("trainer.max_steps=12")
    run = new_run("run", f"{POLICY}.every_n_train_steps=5", f"{POLICY}.save_top_k=2").train(
        "trainer.max_steps=10"
    )
    damage(run.checkpoints[10])
    run.train("trainer.max_steps=12")
    assert "damaged checkpoint" in run.result.stderr
    assert_same_run(run, unbroken)


def test_a_run_with_only_damaged_checkpoints_is_not_started_again_in_silence(new_run):
    run = new_run("run").train("trainer.max_steps=2")
    flip_a_byte(run.checkpoints[2])
    assert "--fresh" in run.train("trainer.max_steps=4", status=2).result.stderr
    assert run.series("step") == [1, 2]


def test_old_checkpoints_go_by_step_number(new_run):
    run = new_run("run", f"{POLICY}.every_n_train_steps=1", f"{POLICY}.save_top_k=2").train(
        "trainer.max_steps=10"
    )
    assert list(run.checkpoints) == [9, 10]


def test_a_failed_save_is_an_error_and_harms_no_earlier_one(new_run):
    run = new_run("run", f"{POLICY}.save_top_k=1", "trainer.max_steps=2").train()
    before = run.state("weight")
    longer = new_run("run", f"{POLICY}.save_top_k=1", "trainer.max_steps=4")
    with start_engine(
        longer, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50000, 50000))
    ) as process:
        error = json_lines(process.stdout.read())[-1]
    assert process.returncode == 1
    assert "step_4" in error["message"]
    assert list(run.checkpoints) == [2]
    assert_same_bits(run.state("weight"), before)
    assert longer.train().series("step") == [1, 2, 3, 4]


def test_the_runs_own_checkpoint_wins_over_a_named_one(new_run):
    unbroken = new_run("unbroken").train("trainer.max_steps=12")
    origin = new_run("origin").train("trainer.max_steps=4")
    run = new_run("run", f"exp_manager.resume_from_checkpoint={origin.checkpoints[4]}").train(
        "trainer.max_steps=8"
    )
    assert run.series("step") == [5, 6, 7, 8]
    assert f"{run.checkpoints[8].name}" in run.train("trainer.max_steps=12").result.stderr
    assert_same_bits(run.state("weight"), unbroken.state("weight"))


def test_extending_a_run_announces_the_new_rate(braise):
    run = Run(braise, "run", *TINY, "model.data.use_synthetic_data=true").train("trainer.max_steps=2")
    run.train("trainer.max_steps=4")
    assert "step 3 uses the rate 0.00055 instead of 0.0001" in run.result.stderr
    assert run.series("lr")[2] == pytest.approx(5.5e-4)


def test_a_finished_run_is_not_trained_again(new_run):
    run = new_run("saved", "trainer.max_steps=3").train()
    metrics, exported = run.metrics, (run.folder / "model/model.safetensors").read_bytes()
    shutil.rmtree((run.folder / "model").resolve())  # As after a kill between the save and the export.
    assert run.train().metrics == metrics
    assert (run.folder / "model/model.safetensors").read_bytes() == exported

    unsaved = new_run("unsaved", "trainer.max_steps=3", f"{POLICY}.save_last=false", f"{POLICY}.save_top_k=0")
    metrics = unsaved.train().metrics
    assert not unsaved.checkpoints
    assert unsaved.train().metrics == metrics
    assert "model.optim.lr" in unsaved.train("model.optim.lr=0.002", status=2).result.stderr


def test_the_engine_refuses_a_job_that_it_does_not_understand(new_run, tmp_path):
    job = json.loads(new_run("run").prepare().read_text())
    path = tmp_path / "edited.json"
    for change, named in [
        ({"max_stepz": 3}, "max_stepz"),
        ({"compute": {"precision": "fp16"}}, "fp16"),
        ({"batch": {"micro_rows": 0}}, "row counts"),
        ({"version": 99}, "update Braise"),
    ]:
        path.write_text(json.dumps(job | change))
        assert named in engine("train", path, status=2).stderr
