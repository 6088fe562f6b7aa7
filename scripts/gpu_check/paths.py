"""Each fast path forced on, against the same training with it off, which the part `parity` judges."""

from functools import partial

from host import Check, EngineRun, Host, Json, merged, require
from support.reference import relative_error
from tasks import BF16, FP8, WIDE_HEADS, packed_job, worst
from workloads import LORA

STEPS = 3
TRACED: Json = {"output": {"trace_first_step": STEPS, "trace_last_step": STEPS}}


def kernel_names(run: EngineRun) -> set[str]:
    return {event["name"] for event in run.trace() if event.get("cat") == "kernel"}


def forced(host: Host, name: str, path: str, job: Json, shape: Json, limit: float = 0.05) -> str:
    """The engine also holds a forced path to its twin at start-up, and stops if they differ.

    Moments are compared after two steps, since in the first FP8 is not quantized and LoRA's B is zero.
    """
    base = merged(packed_job(host, name, WIDE_HEADS | shape, STEPS), job, TRACED)
    off = EngineRun(host, f"{name}/off", base).train()
    on = EngineRun(host, f"{name}/on", base, {"compute": {"fast_paths": {path: True}}}).train()
    loss = worst(on.series("loss"), off.series("loss"))
    found, wanted = on.state("exp_avg", 2), off.state("exp_avg", 2)
    errors = [relative_error(found[tensor], wanted[tensor]) for tensor in wanted]
    close = require(
        loss < 5e-3 and all(error < limit for error in errors),
        f"against the path off: loss {loss:.1e} (limit 5e-03), worst tensor's moment after two steps "
        f"{max(errors):.1e} (limit {limit:.0e})",
    )
    if not host.on_gpu:
        return f"{close}; a CPU does not have the path"
    # A path that quietly falls back would pass everything above.
    added = sorted(kernel[:60] for kernel in kernel_names(on) - kernel_names(off))
    return require(bool(added), f"{close}; {len(added)} kernels ran only with it on {added[:3]}")


def adapters(dropout: float) -> Json:
    return BF16 | {"lora": LORA["lora"] | {"dropout": dropout}}


# One layer and a tiny rate keep the two runs' routing alike. Rounding would send tokens to other experts.
EXPERTS: Json = {"family": "mixtral", "layers": 1, "experts": 4, "experts_per_token": 2}
TINY_STEPS: Json = {"schedule": {"peak": 1e-9, "minimum": 1e-9}}
WINDOWED: Json = {"family": "mistral", "head_dim": 128, "sliding_window": 9}
PARTS: dict[str, dict[str, Check]] = {
    "paths": {
        "ragged-attention": partial(forced, path="ragged_attention", job=BF16, shape={}),
        "ragged-window": partial(forced, path="ragged_attention", job=BF16, shape=WINDOWED),
        "fused-lora": partial(forced, path="fused_lora", job=adapters(0), shape={}),
        "fused-lora-dropout": partial(forced, path="fused_lora", job=adapters(0.1), shape={}),
        "fused-experts": partial(forced, path="fused_experts", job=BF16 | TINY_STEPS, shape=EXPERTS),
        "fused-fp8": partial(forced, path="fused_fp8", job=FP8, shape={}, limit=0.2),
    }
}
