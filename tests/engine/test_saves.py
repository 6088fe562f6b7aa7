"""When checkpoints are made and kept."""

import json
import math
import os
import re
import resource
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from support.programs import BIN, json_lines, write_json_lines
from support.ranks import Layout, finish, start_ranks
from support.reference import assert_same_bits
from support.runs import FP8, KEEP_EVERY_STEP, POLICY, TINY, Run, engine, tokenized_rows


@pytest.fixture
def new_run(braise, tmp_path):
    data = write_json_lines(tmp_path / "rows.jsonl", tokenized_rows(7, vocabulary=256))
    return lambda name, *overrides: Run(braise, name, *TINY, f"model.data.train_dir={data}", *overrides)


@pytest.fixture
def validated(tmp_path):
    data = write_json_lines(tmp_path / "held-out.jsonl", tokenized_rows(3, seed=1, vocabulary=256))
    return f"model.data.val_dir={data}"


def events_of(job_path, kind):
    return [event for event in json_lines(engine("train", job_path).stdout) if event["event"] == kind]


@pytest.mark.parametrize("more", [[], [*FP8, *Layout(data=2).overrides]], ids=["alone", "fp8-sharded"])
def test_a_background_save_holds_its_own_step_and_no_later_one(new_run, more):
    overrides = ["trainer.max_steps=6", *KEEP_EVERY_STEP, *more]
    background = new_run("background", *overrides).train()
    waited = new_run("waited", *overrides, "exp_manager.async_checkpointing=false").train()
    assert list(background.checkpoints) == list(waited.checkpoints) == [1, 2, 3, 4, 5, 6]
    for step, folder in waited.checkpoints.items():
        for path in folder.glob("*.safetensors"):
            assert path.read_bytes() == (background.checkpoints[step] / path.name).read_bytes()


def test_training_waits_only_for_the_copy(new_run):
    saves = events_of(new_run("run", "trainer.max_steps=3", *KEEP_EVERY_STEP).prepare(), "checkpoint")
    assert [save["stall_seconds"] < save["seconds"] for save in saves] == [True, True, False]


def test_a_failed_background_save_ends_the_run_with_its_path(new_run):
    run = new_run("run", f"{POLICY}.save_top_k=1", f"{POLICY}.every_n_train_steps=2")
    before = run.train("trainer.max_steps=2").state("weight")
    result = subprocess.run(
        [BIN / "braise-engine", "train", run.prepare("trainer.max_steps=50")],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50000, 50000)),
        capture_output=True,
        text=True,
    )
    error = json_lines(result.stdout)[-1]
    assert (result.returncode, error["repeats"]) == (1, False)
    assert "step_4" in error["message"]
    assert run.metrics[-1]["step"] <= 6
    assert [path.name for path in run.checkpoints[2].parent.iterdir()] == ["step_2"]
    assert_same_bits(run.state("weight"), before)


@pytest.mark.parametrize("monitor", ["loss", "val_loss"])
def test_the_best_checkpoints_are_kept_and_the_newest_too(new_run, validated, monitor):
    ranking = [f"{POLICY}.monitor={monitor}", f"{POLICY}.save_top_k=2", f"{POLICY}.every_n_train_steps=2"]
    run = new_run("run", validated, "model.optim.lr=0.02", "model.lr_decay_iters=30", *ranking)
    run.train("trainer.max_steps=10").train("trainer.max_steps=30")
    ranked = sorted(run.metrics[1::2], key=lambda line: line[monitor])
    assert set(run.checkpoints) == {ranked[0]["step"], ranked[1]["step"], 30}
    if monitor == "val_loss":  # Seven rows are soon learned by heart.
        assert min(run.checkpoints) < 10


def test_saves_follow_the_clock(new_run):
    overrides = ["trainer.max_steps=3", "exp_manager.async_checkpointing=false", f"{POLICY}.save_top_k=-1"]
    often = new_run("often", *overrides, f"{POLICY}.train_time_interval='0.000001'").train()
    assert list(often.checkpoints) == [1, 2, 3]
    seldom = new_run("seldom", *overrides, f"{POLICY}.train_time_interval=01:00:00:00").train()
    assert list(seldom.checkpoints) == [3]


@pytest.mark.parametrize("written", ["1:30", "soon", "00:00:00:00", "00:-1:00"])
def test_a_time_that_is_unclear_is_refused(new_run, written):
    assert "DD:HH:MM:SS" in new_run("run").train(f"trainer.max_time='{written}'", status=2).result.stderr


def test_max_time_saves_and_exports_and_the_same_command_continues(new_run):
    unbroken = new_run("unbroken", "trainer.max_steps=3").train()
    run = new_run("run", "trainer.max_steps=3", "trainer.max_time=01:00:00")
    job = run.prepare()
    for step, status in [(1, "max_time"), (2, "max_time"), (3, "finished")]:
        long_ago = run.braise.env | {"BRAISE_LAUNCHED_AT": "1000"}
        output = subprocess.check_output([BIN / "braise-engine", "train", job], env=long_ago, text=True)
        assert json_lines(output)[-1] == {"event": "end", "status": status, "step": step}
        assert (run.folder / "model").resolve().name == f"steps_{step}"
    assert_same_bits(run.state("weight"), unbroken.state("weight"))


def test_auto_checkpoint_measures_a_save_and_says_why(new_run):
    auto = ["exp_manager.auto_checkpoint.enabled=true", "exp_manager.auto_checkpoint.node_failure_hours=5000"]
    run = new_run("run", "trainer.max_steps=5", f"{POLICY}.save_top_k=0", *auto)
    events = json_lines(engine("train", run.prepare()).stdout)
    stall = next(event["stall_seconds"] for event in events if event["event"] == "checkpoint")
    reason = next(event["message"] for event in events if event["event"] == "note")
    assert "fail every 5000 h" in reason
    interval = float(re.search(r"saves every (\S+) s", reason)[1])
    assert interval == pytest.approx(math.sqrt(2 * stall * 5000 * 3600), rel=1e-3)
    assert list(run.checkpoints) == [1, 5]


def test_a_checkpoint_published_on_one_disk_only_is_finished_on_the_other(new_run, tmp_path):
    disks = [tmp_path / "disk0", tmp_path / "disk1"]

    def train(steps):
        path = new_run("run", *Layout(data=2).overrides).prepare(f"trainer.max_steps={steps}")
        job = json.loads(path.read_text())
        job["output"] |= {"run_dir": "run", "tensorboard_dir": ""}
        job["checkpoint"] |= {"dir": "saves"}
        path.write_text(json.dumps(job))
        return json_lines(finish(start_ranks(path, disks))[0])

    for disk in disks:
        disk.mkdir()
    train(2)
    shutil.move(disks[1] / "saves/sharded/step_2", disks[1] / "saves/sharded/.step_2.partial-0badcafe")
    assert next(event for event in train(3) if event["event"] == "start")["step"] == 2


def usage_with_children(pid):
    """Resident bytes and open files."""
    resident = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * resource.getpagesize()
    usage = torch.tensor([resident, len(os.listdir(f"/proc/{pid}/fd"))])
    for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
        usage += usage_with_children(child)
    return usage


@pytest.mark.full
def test_memory_and_open_files_stay_flat_over_20000_steps(new_run, validated):
    often = [f"{POLICY}.every_n_train_steps=50", "trainer.val_check_interval=100"]
    run = new_run("run", validated, *often, "trainer.max_steps=20500", "trainer.log_every_n_steps=100")
    samples = []
    with subprocess.Popen(
        [BIN / "braise", *run.words],
        cwd=run.braise.folder,
        env=run.braise.env,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        for line in process.stderr:
            if (saved := re.match(r"Saved step (\d+)", line)) and 500 < int(saved[1]) <= 20000:
                samples.append(usage_with_children(process.pid))
    assert process.returncode == 0
    early, late = torch.stack(samples[:40]).median(0).values, torch.stack(samples[-40:]).median(0).values
    print(f"resident bytes and open files: {early.tolist()} at first, {late.tolist()} at last")
    assert late[0] - early[0] < 2_000_000
    assert late[1] <= early[1]
