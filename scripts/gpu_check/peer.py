"""Times transformers on a workload, doing the same work as Braise: `peer.py WORKLOAD DEVICE [SETTING]`.

That is the same rows, fp32 master weights and gradients, bf16 arithmetic, clipping and fused AdamW. A
micro-batch has no padding, attention is FlashAttention-2 over its documents, and only labelled tokens reach
the head. Prints a JSON line for each setting. Given a setting's number, only compiles that setting.
"""

import gc
import inspect
import json
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface, AutoModelForCausalLM, LlamaConfig
from workloads import NO_TARGET, WARM_UP_STEPS, WORKLOADS, Json, Workload


@dataclass(frozen=True)
class Setting:
    compiled: bool
    micro_rows: int
    # True: fp32 weights under autocast, as in Trainer. False: a bf16 model beside fp32 masters, as in FSDP.
    autocast: bool = False

    def __str__(self) -> str:
        style = "autocast" if self.autocast else "bf16 copy"
        return f"{'torch.compile' if self.compiled else 'eager'}, {style}, {self.micro_rows} rows"


# Under autocast every trained weight is cast again in each micro-batch, which only LoRA's few can afford.
SETTINGS = {
    "1b": [Setting(True, 8), Setting(True, 4), Setting(False, 4)],
    "8b-layers": [Setting(True, 4)],
    "8b-lora": [Setting(True, 2), Setting(True, 2, autocast=True)],
}
# Newer versions of PyTorch want to be told of grouped heads.
GROUPED_HEADS = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


def flash_attention(query: Any, key: Any, value: Any, offsets: Any, longest: int) -> Any:
    heads = [each[0].transpose(0, 1).to(value.dtype).contiguous() for each in (query, key, value)]
    return varlen_attn(*heads, offsets, offsets, longest, longest, window_size=(-1, 0), **GROUPED_HEADS)[None]


def masked_attention(query: Any, key: Any, value: Any, offsets: Any) -> Any:
    """The same on a CPU, which has no kernel for packed documents."""
    document = (torch.arange(query.size(2))[:, None] >= offsets).sum(1)
    mask = (document[:, None] == document).tril()
    attended = torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)
    return attended.transpose(1, 2)


def packed_attention(_: Any, query: Any, key: Any, value: Any, *__: Any, **inputs: Any) -> tuple[Any, None]:
    """From [1, heads, T, D] to [1, T, heads, D]."""
    if query.is_cuda:
        return flash_attention(query, key, value, inputs["offsets"], inputs["longest"].size(0)), None
    return masked_attention(query, key, value, inputs["offsets"]), None


# Under a name of its own, attention is never handed a mask.
AttentionInterface.register("packed", packed_attention)


def make_micro_batch(rows: list[Json], device: str) -> Json:
    lengths = [length for row in rows for length in row["document_lengths"]]
    targets = np.concatenate([row["targets"] for row in rows])
    labelled = np.flatnonzero(targets != NO_TARGET)
    fixed = {
        "input_ids": np.concatenate([row["ids"] for row in rows])[None],
        "position_ids": np.concatenate([np.arange(length) for length in lengths])[None],
    }
    # The longest length is passed as a tensor's size, so that it too can vary without another compilation.
    varying = {
        "offsets": np.cumsum([0, *lengths], dtype=np.int32),
        "longest": np.zeros(max(lengths), np.uint8),
        "labelled": labelled,
        "targets": targets[labelled],
    }
    batch = {name: torch.from_numpy(values).to(device) for name, values in (fixed | varying).items()}
    for name in varying:
        torch._dynamo.maybe_mark_dynamic(batch[name], 0)
    return batch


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
    lora = workload.recipe["lora"]
    dtype = torch.float32 if setting.autocast and not lora else torch.bfloat16
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="packed")
        if lora:
            adapters = LoraConfig(
                r=lora["rank"],
                lora_alpha=lora["alpha"],
                lora_dropout=lora["dropout"],
                target_modules=lora["targets"],
            )
            model = get_peft_model(model, adapters, autocast_adapter_dtype=setting.autocast).get_base_model()
    return model.train()


def make_backward(model: Any, setting: Setting, device: str) -> Callable[[Json, int], Any]:
    """A function that adds a micro-batch's share of the gradients, and returns its share of the loss."""

    def head_loss(hidden: Any, labelled: Any, targets: Any) -> Any:
        logits = model.lm_head(hidden[0].index_select(0, labelled)).float()
        return torch.nn.functional.cross_entropy(logits, targets, reduction="sum")

    loss_of = head_loss
    if setting.compiled:
        # Layer by layer, as torchtitan does, and the head with its loss.
        # A rehearsal on the CPU traces the same graphs, but spares the minute that generating C++ takes.
        options = {"fullgraph": True, "backend": "inductor" if device == "cuda" else "eager"}
        for module in [*model.model.layers, model.model.norm]:
            module.compile(**options)
        loss_of = torch.compile(head_loss, **options)

    def backward(batch: Json, step_labels: int) -> Any:
        inputs = {name: batch[name] for name in ("input_ids", "position_ids", "offsets", "longest")}
        with torch.autocast(device, torch.bfloat16, enabled=setting.autocast):
            hidden = model.model(**inputs).last_hidden_state
            loss = loss_of(hidden, batch["labelled"], batch["targets"]) / step_labels
        loss.backward()
        return loss.detach()

    return backward


def add_master(weight: Any) -> Any:
    """An fp32 copy, which takes over each bf16 gradient as soon as backward has made it."""
    master = weight.detach().float()
    master.grad = torch.zeros_like(master)

    def accumulate(weight: Any) -> None:
        master.grad.add_(weight.grad)
        weight.grad = None

    weight.register_post_accumulate_grad_hook(accumulate)
    return master


def time_steps(workload: Workload, setting: Setting, device: str) -> float:
    """The median step's seconds. The rows are on the device before the clock starts."""
    model = build_model(workload, setting, device)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    masters = weights if setting.autocast else [add_master(weight) for weight in weights]
    optimizer = torch.optim.AdamW(masters, lr=1e-5, fused=True)
    backward = make_backward(model, setting, device)
    seconds = []
    for number, rows in enumerate(workload.steps()):
        firsts = range(0, len(rows) if number >= WARM_UP_STEPS else 1, setting.micro_rows)
        batches = [make_micro_batch(rows[first : first + setting.micro_rows], device) for first in firsts]
        labels = sum(len(batch["targets"]) for batch in batches)
        start = time.perf_counter()
        loss = sum(backward(batch, labels) for batch in batches)
        torch.nn.utils.clip_grad_norm_(masters, 1.0)
        optimizer.step()
        optimizer.zero_grad(set_to_none=setting.autocast)
        if not setting.autocast:
            with torch.no_grad():
                torch._foreach_copy_(weights, masters)
        if not np.isfinite(float(loss)):  # This waits for the whole step.
            raise ValueError("the loss is not finite")
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[WARM_UP_STEPS:])


def measure(workload: Workload, setting: Setting, device: str) -> Json:
    torch.compiler.reset()
    gc.collect()
    on_gpu = device == "cuda"
    left_over = torch.cuda.memory_allocated() if on_gpu else 0  # By an earlier setting, so not counted.
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    try:
        seconds = time_steps(workload, setting, device)
    except torch.OutOfMemoryError:
        return {"out_of_memory": True}
    except Exception:
        return {"error": traceback.format_exc()[-1500:]}
    return {
        "step_seconds": seconds,
        "peak_bytes": torch.cuda.max_memory_allocated() - left_over if on_gpu else 0,
    }


def compile_ahead(workload: Workload, setting: Setting, device: str) -> None:
    """All layers but the first share their graphs, so two serve for the whole model."""
    backward = make_backward(build_model(replace(workload, layers=2), setting, device), setting, device)
    backward(make_micro_batch(workload.steps()[0][: setting.micro_rows], device), 1)


def main(name: str, device: str, number: str = "") -> None:
    workload = WORKLOADS[name] if device == "cuda" else WORKLOADS[name].shrunk()
    if number:
        compile_ahead(workload, SETTINGS[name][int(number)], device)
        return
    for setting in SETTINGS[name]:
        described = {"setting": str(setting), "compiled": setting.compiled}
        print(json.dumps(described | measure(workload, setting, device)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
