"""Ranks as clusters run them: started by others, on several hosts, with no shared disk."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from safetensors.torch import load_file
from support.programs import BIN, json_lines, series
from support.ranks import Layout, finish, rank_environment, start_ranks
from support.reference import assert_close_tensors
from support.runs import NO_OUTPUT, TINY, Run

SYNTHETIC = ["model.data.use_synthetic_data=true", "model.vocab_size=101", "model.lr_decay_iters=9"]
BATCH = ["model.global_batch_size=4", "model.train_batch_size=1"]


def new_run(braise, name, *overrides):
    return Run(braise, name, *TINY, *SYNTHETIC, *BATCH, "trainer.max_steps=9", *overrides)


@pytest.fixture
def expected(braise):
    return new_run(braise, "alone").train()


def start_on(places, job_path, address):
    return [
        subprocess.Popen(
            [*place, BIN / "braise-engine", "train", job_path],
            env=rank_environment(rank, len(places), address, 29500),
            stdout=subprocess.PIPE,
        )
        for rank, place in enumerate(places)
    ]


def test_ranks_on_two_hosts_train_together(braise, hosts, expected):
    first, second = hosts.pair()
    run = new_run(
        braise, "run", *Layout(data=2, tensor=2).overrides, "trainer.num_nodes=2", "trainer.devices=2"
    )
    finish(start_on([first, first, second, second], run.prepare(), "10.77.0.1"))
    assert run.series("loss") == pytest.approx(expected.series("loss"), rel=1e-5)


def test_torchrun_starts_the_engine(braise, hosts, expected):
    run = new_run(braise, "run", *Layout(data=2).overrides)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    command = [*hosts(), *launcher, "--master-addr=127.0.0.1", BIN / "braise-engine", "train", run.prepare()]
    subprocess.run(command, check=True, timeout=300, env=braise.env)
    braise("export", run.folder, "--output", "exported")
    assert run.series("loss") == pytest.approx(expected.series("loss"), rel=1e-5)


def test_saving_resuming_and_exporting_need_no_shared_disk(braise, tmp_path, expected):
    # The job's paths are relative, so ranks with different working folders see different disks.
    disks = [tmp_path / "disk0", tmp_path / "disk1"]
    for disk in disks:
        disk.mkdir()

    def train(layout, steps):
        path = new_run(braise, "run", *layout.overrides).prepare(f"trainer.max_steps={steps}")
        job = json.loads(path.read_text())
        job["output"] |= {"run_dir": "run", "tensorboard_dir": ""}
        job["checkpoint"] |= {"dir": "run/checkpoints", "every_steps": 2, "keep": 2}
        path.write_text(json.dumps(job))
        return finish(start_ranks(path, [disks[rank * 2 // layout.world] for rank in range(layout.world)]))[0]

    train(Layout(data=4), 4)
    saved = [
        sorted(path.name for path in (disk / "run/checkpoints/sharded/step_4").iterdir()) for disk in disks
    ]
    assert saved[0] == ["manifest.json", "rank_0.safetensors", "rank_1.safetensors"]
    assert saved[1] == ["manifest.json", "rank_2.safetensors", "rank_3.safetensors"]

    # As if the second host had died before it published its part.
    shutil.rmtree(disks[1] / "run/checkpoints/sharded/step_4")
    assert "going back to step 2" in train(Layout(tensor=2), 6)
    train(Layout(data=2, pipeline=2, strategy="no_shard"), 9)
    assert series(disks[0] / "run", "loss") == pytest.approx(expected.series("loss"), rel=1e-5)
    assert_close_tensors(
        *(load_file(run / "model/model.safetensors") for run in (disks[0] / "run", expected.folder))
    )
    assert sorted(path.name for path in disks[1].glob("run/checkpoints/sharded/step_*")) == [
        "step_8",
        "step_9",
    ]


def test_a_signal_to_one_rank_saves_and_stops_all(braise):
    run = new_run(braise, "run", *Layout(pipeline=2).overrides, "trainer.max_steps=100000")
    ranks = start_ranks(run.prepare())
    while json.loads(ranks[0].stdout.readline())["event"] != "step":
        pass
    ranks[1].send_signal(signal.SIGTERM)
    finish(ranks)
    assert list(run.checkpoints) == [run.metrics[-1]["step"]]


def test_ranks_with_different_jobs_refuse_to_train(braise, tmp_path):
    job = json.loads(new_run(braise, "run", *Layout(data=2).overrides).prepare().read_text())
    folders = [tmp_path / "node0", tmp_path / "node1"]
    for seed, folder in enumerate(folders):
        folder.mkdir()
        (folder / "job.json").write_text(json.dumps(job | {"seed": seed}))
    ranks = start_ranks(Path("job.json"), folders)
    errors = [json_lines(rank.communicate(timeout=300)[0])[-1] for rank in ranks]
    assert 2 in [rank.returncode for rank in ranks]
    assert any(
        'rank 1 has another job than rank 0; they differ in ["/seed"]' in error["message"] for error in errors
    )


def children(parent):
    return [
        int(pid)
        for task in Path(f"/proc/{parent}/task").iterdir()
        for pid in (task / "children").read_text().split()
    ]


@pytest.mark.parametrize("victim", [0, 2])
def test_a_killed_rank_ends_the_job_and_is_named(braise, victim):
    run = new_run(braise, "run", *Layout(data=3).overrides, "trainer.max_steps=100000", "run.max_restarts=0")
    command = [BIN / "braise", *run.words]
    with subprocess.Popen(
        command, cwd=braise.folder, env=braise.env, stderr=subprocess.PIPE, text=True
    ) as agent:
        while "loss" not in (line := agent.stderr.readline()):
            assert line
        ranks = children(agent.pid)
        assert len(ranks) == 3
        mark = f"RANK={victim}".encode()
        [chosen] = [pid for pid in ranks if mark in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")]
        os.kill(chosen, signal.SIGKILL)
        message = agent.communicate(timeout=300)[1]
    assert agent.returncode == 1
    assert f"rank {victim}" in message
    assert not any(Path(f"/proc/{pid}").exists() for pid in ranks)


def test_an_impossible_layout_is_refused_with_one_that_works(braise):
    run = new_run(braise, "run", "trainer.devices=6", "model.tensor_model_parallel_degree=3")
    message = run.train("model.pipeline_model_parallel_degree=4", status=2).result.stderr
    assert "4 attention heads" in message
    assert "2 layers" in message
    assert not run.folder.exists()
    suggestion = message.split("a layout that works here: ")[1].splitlines()[0].split()
    assert run.train(*suggestion, "trainer.max_steps=1").series("step") == [1]


LAYERS, HIDDEN, FFN, ROW = 8, 256, 512, 128
WIDE = [
    f"model.num_hidden_layers={LAYERS}",
    f"model.hidden_size={HIDDEN}",
    f"model.intermediate_size={FFN}",
    f"model.max_context_width={ROW}",
    "model.num_key_value_heads=4",
]
WEIGHT_BYTES = 4 * (LAYERS * (4 * HIDDEN**2 + 3 * HIDDEN * FFN + 2 * HIDDEN) + (2 * 101 + 1) * HIDDEN)
STEP_ACTIVATION_BYTES = 4 * 4 * ROW * HIDDEN


# Over all n ranks, a gather or a scatter sends n - 1 times the whole. An all-reduce is one of each.
@pytest.mark.full
@pytest.mark.parametrize(
    ("layout", "theory"),
    [
        (Layout(data=4, strategy="no_shard"), 3 * 2 * WEIGHT_BYTES),
        (Layout(data=4, strategy="zero1"), 3 * 2 * WEIGHT_BYTES),
        (Layout(data=4, strategy="shard_grad_op"), 3 * 2 * WEIGHT_BYTES),
        (Layout(data=4), 3 * 3 * WEIGHT_BYTES),
        (Layout(data=4, strategy="hybrid_shard", shard_degree=2), (2 * 3 + 2) * WEIGHT_BYTES),
        (Layout(tensor=2, sequence_parallel=False), 2 * (4 * LAYERS + 2) * STEP_ACTIVATION_BYTES),
        (Layout(tensor=2), (10 * LAYERS + 4) * STEP_ACTIVATION_BYTES),
        (Layout(context=2, strategy="no_shard"), 2 * WEIGHT_BYTES + 3 * LAYERS * 2 * STEP_ACTIVATION_BYTES),
        # Each rank has two interleaved runs of layers, so activations cross three times each way.
        (Layout(pipeline=2), 3 * 2 * STEP_ACTIVATION_BYTES),
    ],
    ids=str,
)
def test_bytes_on_the_wire_are_those_of_the_scheme(braise, hosts, layout, theory):
    sent = []
    for steps in (1, 4):
        host = hosts()
        run = new_run(
            braise, f"run{steps}", *WIDE, *NO_OUTPUT, *layout.overrides, f"trainer.max_steps={steps}"
        )
        finish(start_on([host] * layout.world, run.prepare(), "127.0.0.1"))
        counters = Path(f"/proc/{host[-1]}/net/dev").read_text()
        sent.append(int(counters.split("lo:")[1].split()[0]))
    print(f"{layout}: {(sent[1] - sent[0]) / 3 / theory:.3f} of the theoretical count")
    assert (sent[1] - sent[0]) / 3 == pytest.approx(theory, rel=0.05)


def peak_memory(braise, name, *overrides):
    """Of the fullest rank from start to exit, above that of a model of no size in the same layout."""
    peaks = []
    for size, shape in {"none": ["model.max_context_width=16", *TINY], "real": []}.items():
        ranks = start_ranks(new_run(braise, name + size, "trainer.max_steps=2", *overrides, *shape).prepare())
        # wait4's figure would start at this process's own peak.
        peak = 0
        while running := [rank for rank in ranks if rank.poll() is None]:
            statuses = "".join(Path(f"/proc/{rank.pid}/status").read_text() for rank in running)
            peak = max([peak, *map(int, re.findall(r"VmHWM:\s*(\d+)", statuses))])
            time.sleep(0.01)
        finish(ranks)
        peaks.append(peak * 1024)
    return peaks[1] - peaks[0]


@pytest.mark.full
def test_no_rank_holds_the_whole_model(braise):
    shape = ["model.num_hidden_layers=32", "model.hidden_size=512", "model.intermediate_size=1408"]
    shape += ["model.max_context_width=8", "model.activation_checkpointing=true"]
    alone = peak_memory(braise, "alone", *shape)
    sharded = peak_memory(braise, "sharded", *shape, *Layout(data=4).overrides)
    block = 2 * 4 * (3 * 512**2 + 3 * 512 * 1408)  # weights and gradient
    print(f"{alone / 1e6:.0f} MB alone, {sharded / 1e6:.0f} MB on each of four shards")
    assert sharded <= 0.3 * alone + 2 * block


@pytest.mark.full
def test_memory_falls_with_the_context_degree(braise):
    shape = [
        *WIDE,
        "model.num_key_value_heads=1",
        "model.max_context_width=4096",
        "model.global_batch_size=1",
    ]
    peaks = [
        peak_memory(braise, f"c{degree}", *shape, *Layout(context=degree).overrides) for degree in (1, 2, 4)
    ]
    print([f"{peak / 1e6:.0f} MB" for peak in peaks])
    assert peaks[1] < 0.65 * peaks[0]
    assert peaks[2] < 0.65 * peaks[1]
