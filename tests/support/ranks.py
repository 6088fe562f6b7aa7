"""Layouts, and engines started rank by rank as a cluster's launcher would."""

import json
import math
import os
import socket
import subprocess
from dataclasses import dataclass

import pytest

from support.programs import BIN


@dataclass(frozen=True)
class Layout:
    data: int = 1
    tensor: int = 1
    context: int = 1
    pipeline: int = 1
    expert: int = 1
    strategy: str = "full_shard"
    shard_degree: int | None = None
    sequence_parallel: bool = True

    @property
    def world(self):
        return math.prod([self.data, self.tensor, self.context, self.pipeline])

    @property
    def overrides(self):
        zero1 = self.strategy == "zero1"
        return [
            f"trainer.devices={self.world}",
            f"model.tensor_model_parallel_degree={self.tensor}",
            f"model.context_parallel_degree={self.context}",
            f"model.pipeline_model_parallel_degree={self.pipeline}",
            f"model.expert_model_parallel_degree={self.expert}",
            f"model.sharding_strategy={'no_shard' if zero1 else self.strategy}",
            f"model.distributed_optimizer={zero1}",
            f"model.shard_degree={self.shard_degree or 'null'}",
            f"model.sequence_parallel={self.sequence_parallel}",
        ]

    def __str__(self):
        axes = f"d{self.data}-t{self.tensor}-c{self.context}-p{self.pipeline}"
        axes += f"-e{self.expert}" if self.expert > 1 else ""
        return f"{axes}-{self.strategy}{self.shard_degree or ''}{'' if self.sequence_parallel else '-no-sp'}"


def case(method, *overrides, marks=(), **degrees):
    """The parameters `method`, `layout` and `overrides` of a test."""
    layout = Layout(**degrees)
    return pytest.param(method, layout, overrides, marks=marks, id=f"{method}-{layout}")


def rank_environment(rank, world, address, port):
    names = {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": world,
        "MASTER_ADDR": address,
        "MASTER_PORT": port,
    }
    return {**os.environ, "OMP_NUM_THREADS": "1", **{name: str(value) for name, value in names.items()}}


def start_ranks(job_path, folders=None, prefix=()):
    """One engine per rank on loopback, each working in its own entry of `folders`."""
    layout = json.loads((folders[0] / job_path if folders else job_path).read_text())["parallel"]
    world = layout["nodes"] * layout["devices"]
    with socket.create_server(("127.0.0.1", 0)) as store:
        return [
            subprocess.Popen(
                [*prefix, BIN / "braise-engine", "train", job_path],
                env=rank_environment(rank, world, *store.getsockname())
                | {"BRAISE_STORE_FD": str(store.fileno())},
                pass_fds=[store.fileno()] if rank == 0 else [],
                cwd=folders[rank] if folders else None,
                stdout=subprocess.PIPE,
                text=True,
            )
            for rank in range(world)
        ]


def finish(processes):
    """Each rank's output. All must succeed."""
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * len(processes), outputs
    return outputs
