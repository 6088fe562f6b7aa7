"""Times transformers on a workload, doing the same work as Braise.

That is fp32 master weights and gradients, bf16 arithmetic, clipping and fused AdamW, with every token
labelled.
"""

import gc
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AttentionInterface, AutoModelForCausalLM, LlamaConfig
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from workloads import LLAMA_1B, LORA_TARGETS, Workload

# Under a name of its own, SDPA is never handed a mask. Under "sdpa", a compiled model may build one, which
# would keep it off the fast causal kernels.
AttentionInterface.register("causal_sdpa", sdpa_attention_forward)


@dataclass(frozen=True)
class Setting:
    compiled: bool
    micro_rows: int
    # True: fp32 weights under autocast, as in Trainer. False: a bf16 model beside fp32 masters, as in FSDP.
    autocast: bool = False

    def __str__(self) -> str:
        style = "autocast" if self.autocast else "bf16 copy"
        return f"{'torch.compile' if self.compiled else 'eager'}, {style}, {self.micro_rows} x row"


EAGER_SETTINGS = [Setting(False, 1), Setting(False, 2), Setting(False, 1, autocast=True)]
COMPILED_SETTINGS = [Setting(True, 1), Setting(True, 2), Setting(True, 2, autocast=True)]


@dataclass(frozen=True)
class Timing:
    step_seconds: float
    peak_bytes: int


def build_model(workload: Workload, setting: Setting, device: str) -> Any:
    config = LlamaConfig(
        vocab_size=workload.vocab,
        hidden_size=workload.hidden,
        intermediate_size=workload.ffn,
        num_hidden_layers=workload.layers,
        num_attention_heads=workload.heads,
        num_key_value_heads=workload.kv_heads,
        max_position_embeddings=workload.row_length,
        tie_word_embeddings=workload.tied,
        use_cache=False,
    )
    dtype = torch.float32 if setting.autocast and not workload.lora_rank else torch.bfloat16
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="causal_sdpa")
        if workload.lora_rank:
            adapters = LoraConfig(r=workload.lora_rank, target_modules=LORA_TARGETS, lora_dropout=0.0)
            model = get_peft_model(model, adapters, autocast_adapter_dtype=setting.autocast).get_base_model()
    return model.train()


def add_master(weight: Any) -> Any:
    """An fp32 copy, which takes over each bf16 gradient as soon as backward has made it."""
    master = weight.detach().float()
    master.grad = torch.zeros_like(master)

    def accumulate(weight: Any) -> None:
        master.grad.add_(weight.grad)
        weight.grad = None

    weight.register_post_accumulate_grad_hook(accumulate)
    return master


def make_step(workload: Workload, setting: Setting, device: str) -> Callable[[int], float]:
    """A function that trains on so many rows, and returns the loss."""
    model = build_model(workload, setting, device)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    masters = weights if setting.autocast else [add_master(weight) for weight in weights]
    optimizer = torch.optim.AdamW(masters, lr=1e-5, fused=True)

    def head_loss(hidden: Any, targets: Any) -> Any:
        logits = model.lm_head(hidden).float().flatten(0, 1)
        return torch.nn.functional.cross_entropy(logits, targets.flatten(), reduction="sum")

    loss_of = head_loss
    if setting.compiled:
        # Layer by layer, as torchtitan does, and the head with its loss.
        # A rehearsal on the CPU traces the same graphs, but spares the minute that generating C++ takes.
        options = {
            "fullgraph": True,
            "dynamic": False,
            "backend": "inductor" if device == "cuda" else "eager",
        }
        for module in [*model.model.layers, model.model.norm]:
            module.compile(**options)
        loss_of = torch.compile(head_loss, **options)

    def step(rows: int) -> float:
        total = torch.zeros((), device=device)
        tokens = torch.randint(workload.vocab, (rows, workload.row_length + 1), device=device)
        for batch in tokens.split(setting.micro_rows):
            with torch.autocast(device, torch.bfloat16, enabled=setting.autocast):
                hidden = model.model(input_ids=batch[:, :-1]).last_hidden_state
                loss = loss_of(hidden, batch[:, 1:].contiguous()) / (rows * workload.row_length)
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(masters, 1.0)
        optimizer.step()
        optimizer.zero_grad(set_to_none=setting.autocast)
        if not setting.autocast:
            with torch.no_grad():
                torch._foreach_copy_(weights, masters)
        return float(total)

    return step


def time_steps(workload: Workload, setting: Setting, device: str, steps: int) -> float:
    step = make_step(workload, setting, device)
    for _ in range(2):  # The second has the optimizer's state beside its activations.
        step(setting.micro_rows)
    seconds = []
    for _ in range(steps):
        start = time.perf_counter()
        step(workload.step_rows)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def measure(workload: Workload, setting: Setting, device: str, steps: int) -> Timing | None:
    """The median of `steps` steps after a warm-up, or None if the setting does not fit in memory."""
    if device != "cuda":
        return Timing(time_steps(workload, setting, device, steps), 0)
    release_gpu()
    left_over = torch.cuda.memory_allocated()  # By an earlier peer, and so not counted against this one.
    torch.cuda.reset_peak_memory_stats()
    try:
        seconds = time_steps(workload, setting, device, steps)
        timing = Timing(seconds, torch.cuda.max_memory_allocated() - left_over)
    except torch.OutOfMemoryError:
        timing = None
    release_gpu()
    return timing


def release_gpu() -> None:
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()


if __name__ == "__main__":
    # All layers share their graphs, so two fill the cache for the whole model.
    chosen = COMPILED_SETTINGS[int(sys.argv[1])]
    make_step(replace(LLAMA_1B, layers=2), chosen, "cuda")(chosen.micro_rows)
