"""The benchmarks. Each has the GPU to itself, and times Braise and its peers in turn."""

import re
import statistics
import sys
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import peer
from checks import BF16, EXACT, FP8, Check, Json
from host import EngineRun, Host, require
from peer import Setting, Timing
from workloads import LLAMA_1B, LLAMA_8B_LORA, LLAMA_8B_PART, LORA_TARGETS, Workload

H100_BF16_FLOPS = 989e12
# The first step compiles cuDNN's graphs and grows the allocator. Under FP8 it is also unquantized.
WARM_UP_STEPS = 2
TIMED_STEPS = 3
TWO_ROWS: Json = {"batch": {"micro_rows": 2}}


def sized(host: Host, workload: Workload) -> Workload:
    return workload if host.on_gpu else workload.shrunk()


def make_run(host: Host, name: str, workload: Workload, *layers: Json) -> EngineRun:
    sizes = ("layers", "hidden", "heads", "kv_heads", "head_dim", "ffn", "vocab")
    architecture = {size: getattr(workload, size) for size in sizes} | {"tied_embeddings": workload.tied}
    job: Json = {
        "max_steps": WARM_UP_STEPS + TIMED_STEPS,
        "model": {"architecture": architecture},
        "data": {"synthetic": True, "row_length": workload.row_length},
        "batch": {"micro_rows": 1, "global_rows": workload.step_rows},
        "schedule": {"peak": 1e-5, "minimum": 1e-5, "warmup_steps": 0},
        "checkpoint": {"save_last": False},
    }
    if workload.lora_rank:
        job["lora"] = {"rank": workload.lora_rank, "dropout": 0, "targets": LORA_TARGETS}
    return EngineRun(host, name, job, *layers)


class Table:
    """One workload's timings, and the targets that they are held to."""

    def __init__(self, host: Host, name: str, workload: Workload) -> None:
        self.host, self.name, self.workload = host, name, sized(host, workload)
        self.lines = [f"{workload.name}, rows of {self.workload.row_length}"]
        self.missed = False

    def mfu(self, timing: Timing) -> float:
        return self.rate(timing) * self.workload.flops_per_token() / H100_BF16_FLOPS

    def rate(self, timing: Timing) -> float:
        return self.workload.step_tokens / timing.step_seconds

    def add(self, label: str, timing: Timing) -> Timing:
        self.lines.append(
            f"{label:50}{self.rate(timing):9,.0f} tokens/s {self.mfu(timing):6.1%} MFU "
            f"{timing.peak_bytes / 1e9:5.1f} GB"
        )
        return timing

    def braise(self, label: str, *layers: Json) -> Timing:
        run = make_run(self.host, f"{self.name}/{label}", self.workload, *layers).train()
        lines = run.metrics[WARM_UP_STEPS:]
        flops = lines[0]["tflops"] * 1e12 * lines[0]["step_seconds"] / self.workload.step_tokens
        require(
            lines[1]["tokens"] - lines[0]["tokens"] == self.workload.step_tokens, "a step has another size"
        )
        require(
            abs(flops / self.workload.flops_per_token() - 1) < 0.01,
            f"the engine counts {flops} FLOPs a token",
        )
        seconds = statistics.median(line["step_seconds"] for line in lines)
        return self.add(f"Braise, {label}", Timing(seconds, lines[-1]["peak_memory_bytes"]))

    def peers(self, *settings: Setting) -> list[Timing]:
        timings = []
        for setting in settings:
            timing = peer.measure(self.workload, setting, self.host.device, TIMED_STEPS)
            if timing is None:
                self.lines.append(f"transformers, {setting}: out of memory")
            else:
                timings.append(self.add(f"transformers, {setting}", timing))
        require(bool(timings), "\n".join(self.lines))
        return timings

    def target(self, what: str, value: float, least: float) -> None:
        if self.host.on_gpu:
            self.missed |= not value >= least
            self.lines.append(
                f"{what}: {value:,.3f}, target {least:,}: {'met' if value >= least else 'MISSED'}"
            )

    def verdict(self) -> str:
        return require(not self.missed, "\n".join(self.lines))


def fastest(timings: list[Timing]) -> Timing:
    return min(timings, key=lambda timing: timing.step_seconds)


def small_model(host: Host, name: str) -> str:
    """Each trainer is compared in its fastest setting, for memory too."""
    table = Table(host, name, LLAMA_1B)
    ours = fastest([table.braise("bf16, 1 x row", BF16), table.braise("bf16, 2 x row", BF16, TWO_ROWS)])
    eager = fastest(table.peers(*peer.EAGER_SETTINGS))
    compiled = fastest(table.peers(*peer.COMPILED_SETTINGS))
    table.target("speed over eager", eager.step_seconds / ours.step_seconds, 1.4)
    table.target("speed over torch.compile", compiled.step_seconds / ours.step_seconds, 1.1)
    table.target(
        "the leaner peer's memory over ours", min(eager.peak_bytes, compiled.peak_bytes) / ours.peak_bytes, 1
    )
    return table.verdict()


def wide_layers(host: Host, name: str) -> str:
    table = Table(host, name, LLAMA_8B_PART)
    bf16 = table.braise("bf16", BF16)
    fp8 = table.braise("FP8", FP8)
    table.peers(Setting(compiled=False, micro_rows=1))
    table.target("MFU in bf16", table.mfu(bf16), 0.55)
    table.target("FP8 over bf16", bf16.step_seconds / fp8.step_seconds, 1.2)
    return table.verdict()


def lora(host: Host, name: str) -> str:
    table = Table(host, name, LLAMA_8B_LORA)
    ours = fastest([table.braise("bf16, 1 x row", BF16), table.braise("bf16, 2 x row", BF16, TWO_ROWS)])
    table.peers(Setting(compiled=False, micro_rows=1))
    table.target("tokens/s", table.rate(ours), 12500)
    return table.verdict()


def memory_savers(host: Host, name: str) -> str:
    table = Table(host, name, LLAMA_1B)
    plain = table.braise("bf16", BF16)
    ways: dict[str, Json] = {
        "selective recompute": {"recompute": "selective"},
        "full recompute": {"recompute": "full"},
        "full recompute and offload": {"recompute": "full", "offload_activations": True},
    }
    for label, compute in ways.items():
        timing = table.braise(label, BF16, {"compute": compute})
        table.target("memory of the row above over this", plain.peak_bytes / timing.peak_bytes, 1.005)
        plain = timing
    table.braise("deterministic", BF16, EXACT)
    return table.verdict()


def compile_ahead(host: Host, _: str, index: int) -> str:
    """Fills torch.compile's cache while the other checks run."""
    if host.on_gpu:
        host.execute(sys.executable, Path(peer.__file__), index)
    return str(peer.COMPILED_SETTINGS[index])


def profile(host: Host, name: str, workload: Workload, precision: Json) -> str:
    """GPU time by kernel, for a step of two micro-batches."""
    workload = sized(host, workload)
    short: Json = {"max_steps": 3, "batch": {"global_rows": 2}}
    traced = {"output": {"trace_first_step": 3, "trace_last_step": 3}}
    categories = ("kernel", "gpu_memcpy", "gpu_memset") if host.on_gpu else ("cpu_op",)
    events: list[dict[str, Any]] = make_run(host, name, workload, precision, short, traced).train().trace()
    events = [event for event in events if event.get("cat") in categories]
    microseconds: Counter[str] = Counter()
    calls: Counter[str] = Counter()
    for event in events:
        kernel = re.sub(r"^void |\w+::|\(anonymous namespace\)::", "", event["name"])[:80]
        microseconds[kernel] += event["dur"]
        calls[kernel] += 1
    span = max(event["ts"] + event["dur"] for event in events) - min(event["ts"] for event in events)
    lines = [f"{span / 1e3:.1f} ms, of which {microseconds.total() / span:.1%} in kernels"]
    for kernel, total in microseconds.most_common(32):
        lines.append(f"{total / span:6.1%} {calls[kernel]:5} x {total / calls[kernel]:8.1f} us  {kernel}")
    return "\n".join(lines)


PREPARATIONS: dict[str, Check] = {
    f"compile-{index}": partial(compile_ahead, index=index) for index in range(len(peer.COMPILED_SETTINGS))
}
PARTS: dict[str, dict[str, Check]] = {
    "speed": {"1b": small_model, "8b-layers": wide_layers, "8b-lora": lora},
    "memory": {"savers": memory_savers},
    "profile": {
        "1b": partial(profile, workload=LLAMA_1B, precision=BF16),
        "8b-layers": partial(profile, workload=LLAMA_8B_PART, precision=BF16),
        "8b-layers-fp8": partial(profile, workload=LLAMA_8B_PART, precision=FP8),
        "8b-lora": partial(profile, workload=LLAMA_8B_LORA, precision=BF16),
    },
}
