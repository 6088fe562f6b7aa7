"""Checks of results. Each returns what it measured, or raises."""

import json
import random
import re
import shutil
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from host import EngineRun, Host, require
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from support.families import save_variant
from support.models import load, save_tiny_llama
from support.parity import as_transformers_has
from support.programs import BIN
from support.reference import Trained, in_steps, relative_error, train_reference
from support.shards import write_shards
from workloads import LORA_TARGETS

Check = Callable[[Host, str], str]
Json = dict[str, Any]

FP32: Json = {"compute": {"precision": "fp32"}}
BF16: Json = {"compute": {"precision": "bf16"}}
FP8: Json = {"compute": {"precision": "bf16", "fp8": {"history_length": 4}}}
EXACT: Json = {"compute": {"deterministic": True}}
# Sizes that the 16-byte kernels, cuDNN and FP8 all take. The tests' default model has none of them.
ROUND: Json = {
    "hidden_size": 256,
    "intermediate_size": 336,
    "num_attention_heads": 4,
    "initializer_range": 0.03,
}
RANK, ALPHA = 8, 12
# What job.json says of three of the tests' variants, beyond their sizes. They use every dense operation.
BIASED: Json = {
    "norm": "layer",
    "norm_epsilon": 1e-5,
    "qkv_bias": True,
    "attention_out_bias": True,
    "mlp_bias": True,
}
FAMILIES: Json = {
    "gpt2": {**BIASED, "activation": "gelu_tanh", "learned_positions": True, "max_positions": 256},
    "neox": {**BIASED, "activation": "gelu", "residual": "parallel", "rotary_share": 0.5, "rope_theta": 300},
    "qwen3": {"qk_norm": True, "sliding_window": 9, "full_attention_layers": [1]},
}


SMALL_LLAMA: Json = {
    "layers": 3,
    "hidden": 128,
    "heads": 4,
    "kv_heads": 2,
    "head_dim": 32,
    "ffn": 96,
    "vocab": 272,
    "init_std": 0.05,
}
TOWER: Json = {
    "hidden": 48,
    "heads": 2,
    "ffn": 64,
    "layers": 2,
    "gated_layers": 1,
    "tile_size": 20,
    "patch_size": 5,
    "feature_layers": [0],
    "cross_attention_layers": [1],
    "image_token": 272,
}
# Changes to SMALL_LLAMA, and how far bf16 may move a tensor's gradient. Rounding sends a few tokens to other
# experts, and a gate's gradient is a single sum whose terms mostly cancel.
JUDGED_BY_THE_CPU: dict[str, tuple[Json, float]] = {
    "mixtral": ({"family": "mixtral", "experts": 4, "experts_per_token": 2}, 0.4),
    "vision": ({"family": "mllama", "vision": TOWER}, 0.3),
    "attention-dropout": ({"attention_dropout": 0.2}, 0.05),
}


class Task:
    """A tiny model made by transformers, rows for it, and a job with the settings of the tests' reference."""

    def __init__(self, host: Host, name: str, packed: bool = True, variant: str = "", **changes: Any) -> None:
        self.host, self.name = host, name
        self.steps = 20 if host.on_gpu else 3
        folder = host.scratch / name / "base"
        self.base = (
            save_variant(folder, variant, max_position_embeddings=256)
            if variant
            else save_tiny_llama(folder, **changes)
        )
        config = json.loads((self.base / "config.json").read_text())
        sizes = load(self.base).config
        generator = random.Random(0)
        self.rows = [self.make_row(generator, sizes.vocab_size, packed) for _ in range(3 * self.steps)]
        architecture = {
            "family": sizes.model_type,
            "layers": sizes.num_hidden_layers,
            "hidden": sizes.hidden_size,
            "heads": sizes.num_attention_heads,
            "kv_heads": config.get("num_key_value_heads", sizes.num_attention_heads),
            "head_dim": config.get("head_dim", sizes.hidden_size // sizes.num_attention_heads),
            "ffn": config.get("intermediate_size") or sizes.n_inner,
            "vocab": sizes.vocab_size,
            "tied_embeddings": sizes.tie_word_embeddings,
            **FAMILIES.get(variant, {}),
        }
        shards = write_shards(host.scratch / name / "shards", self.rows)
        self.job: Json = {
            "max_steps": self.steps,
            "model": {"architecture": architecture, "weights_dir": str(self.base), "config": config},
            "data": {"train_shards": str(shards), "row_length": 256, "shuffle": False},
            "batch": {"micro_rows": 2, "global_rows": 3},
            "optimizer": {"beta1": 0.9, "clip_norm": 1.0, "beta2": 0.95, "weight_decay": 0.1},
            "schedule": {"peak": 1e-3, "minimum": 1e-4, "warmup_steps": 0, "decay_steps": self.steps},
            "checkpoint": {"every_steps": 1, "keep": 0},
        }

    @staticmethod
    def make_row(generator: random.Random, vocabulary: int, packed: bool) -> Json:
        lengths = [generator.randint(1, 80) for _ in range(3)] if packed else [256]
        ids = [generator.randrange(vocabulary) for _ in range(sum(lengths))]
        targets = [generator.randrange(vocabulary) if generator.random() < 0.8 else -100 for _ in ids]
        return {"ids": ids, "targets": targets, "document_lengths": lengths}

    def run(self, name: str, *layers: Json) -> EngineRun:
        return EngineRun(self.host, f"{self.name}/{name}", self.job, *layers)

    def add_adapter(self, **settings: Any) -> Path:
        """B starts random too, so that A has a gradient in the first step."""
        folder = self.host.scratch / self.name / "adapter"
        config = LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=LORA_TARGETS, init_lora_weights=False)
        get_peft_model(load(self.base), config).save_pretrained(folder)
        lora = {"rank": RANK, "alpha": ALPHA, "dropout": 0, "targets": LORA_TARGETS}
        self.job["lora"] = {**lora, "initial_adapter": str(folder), **settings}
        return folder

    def judge(self, model: Any) -> Any:
        """Trains `model` on the CPU in fp32, on each document alone."""
        steps = []
        for rows in in_steps(self.rows):
            documents = []
            for row in rows:
                ends = torch.tensor([0, *row["document_lengths"]]).cumsum(0).tolist()
                documents += [
                    {"input_ids": row["ids"][a:b], "targets": row["targets"][a:b]} for a, b in pairwise(ends)
                ]
            steps.append(documents)
        return train_reference(model, steps)


def worst(found: list[float], expected: list[float]) -> float:
    return max(abs(a / b - 1) for a, b in zip(found, expected, strict=True))


def compare(
    run: EngineRun, reference: Any, loss_limit: float = 1e-4, gradient_limit: float = 1e-4, config: Any = None
) -> str:
    gradients = as_transformers_has(run.first_gradients(), config)
    require(gradients.keys() == reference.first_gradients.keys(), "other tensors are trained")
    errors = [relative_error(gradients[name], wanted) for name, wanted in reference.first_gradients.items()]
    loss, norm = worst(run.series("loss"), reference.losses), worst(run.series("grad_norm"), reference.norms)
    return require(
        loss < loss_limit and all(error < gradient_limit for error in [norm, *errors]),
        f"relative errors: loss {loss:.1e} (limit {loss_limit:.0e}), gradient norm {norm:.1e} and worst "
        f"tensor's first gradient {max(errors):.1e} (limit {gradient_limit:.0e})",
    )


def require_same_bits(run: EngineRun, expected: EngineRun, precision: Json) -> None:
    scaling = ["amax_history"] if precision is FP8 else []
    for state in ["weight", "exp_avg", "exp_avg_sq", *scaling]:
        found, wanted = run.state(state), expected.state(state)
        different = [name for name in wanted if not torch.equal(found[name], wanted[name])]
        require(not different, f"{run.folder.name}: {state} differs in {different[:3]}")
    require(run.series("loss") == expected.series("loss"), f"{run.folder.name}: the losses differ")


def unit_tests(host: Host, _: str, tests: str, wrapper: tuple[str, ...] = ()) -> str:
    env = {"BRAISE_TEST_DEVICE": host.device}
    if wrapper:
        env["PYTORCH_NO_CUDA_MEMORY_CACHING"] = (
            "1"  # Each tensor gets an allocation whose ends can be watched.
        )
    output = host.execute(
        *wrapper, BIN / "test_kernels", f"--gtest_filter={tests}", "--gtest_brief=1", env=env
    )
    passed = re.findall(r"PASSED +\] (\d+)", output.stdout)[0]
    if passed == "0" and not host.on_gpu:
        return "not run without a GPU"
    return require(passed != "0", f"{passed} unit tests passed")


def sanitizer(host: Host, name: str, tool: str) -> str:
    if not host.on_gpu:
        return "not run without a GPU"
    require(shutil.which("compute-sanitizer") is not None, "compute-sanitizer is not on PATH")
    options = (f"--tool={tool}", "--error-exitcode=1", "--kernel-name=kns=braise", "--report-api-errors=no")
    return unit_tests(host, name, "Fused.MatchesTheTwins", ("compute-sanitizer", *options))


def fp32_parity(host: Host, name: str, sizes: Json) -> str:
    task = Task(host, name, **sizes)
    run = task.run("run", FP32).train()
    model = load(task.base)
    trained = compare(run, task.judge(model))
    ids = task.rows[0]["ids"]
    error = relative_error(run.logits(ids), model(torch.tensor([ids])).logits[0])
    return require(error < 1e-3, f"{trained}; logits after training {error:.1e} (limit 1e-03)")


def family_parity(host: Host, name: str, variant: str) -> str:
    task = Task(host, name, variant=variant)
    model = load(task.base)
    reference = task.judge(model)
    exact = compare(task.run("fp32", FP32).train(), reference, config=model.config)
    rounded = compare(task.run("bf16", BF16).train(), reference, 5e-3, 1e-1, model.config)
    return f"fp32: {exact}; bf16: {rounded}"


def cpu_parity(host: Host, name: str, changes: Json, rounding_limit: float) -> str:
    """The device's kernels, with recompute and offload, against the plain twins on the CPU in fp32."""
    job: Json = {
        "max_steps": 3,
        "model": {"architecture": SMALL_LLAMA | changes},
        "data": {"synthetic": True, "row_length": 96, "images_per_row": 2},
        "batch": {"micro_rows": 2, "global_rows": 3},
        "schedule": {"peak": 1e-3, "minimum": 1e-3, "warmup_steps": 0},
        "optimizer": {"beta1": 0.9, "clip_norm": 1.0},
        "checkpoint": {"every_steps": 1, "keep": 0},
    }
    twins: Json = {"compute": {"accelerator": "cpu", "fused_kernels": False}}
    start = EngineRun(host, f"{name}/start", job, twins, {"checkpoint": {"export_last": True}})
    base = start.train(max_steps=1).folder / "model"
    # A vision model's gates start shut, and would hide all that lies behind them.
    weights = load_file(base / "model.safetensors")
    generator = torch.Generator().manual_seed(0)
    for tensor, weight in weights.items():
        if weight.dim() == 1:
            weights[tensor] = torch.empty_like(weight).uniform_(0.3, 1.2, generator=generator)
    save_file(weights, base / "model.safetensors")
    job["model"]["weights_dir"] = str(base)

    judge = EngineRun(host, f"{name}/twins", job, twins).train()
    reference = Trained(
        judge.series("loss"), judge.series("grad_norm"), first_gradients=judge.first_gradients()
    )
    lean: Json = {"compute": {"recompute": "selective", "offload_activations": True, "activation_horizon": 1}}
    exact = compare(EngineRun(host, f"{name}/fp32", job, FP32, lean).train(), reference)
    rounded = compare(
        EngineRun(host, f"{name}/bf16", job, BF16, lean).train(), reference, 5e-3, rounding_limit
    )
    return f"fp32: {exact}; bf16: {rounded}"


def bf16_parity(host: Host, name: str, packed: bool) -> str:
    task = Task(host, name, packed, **ROUND)
    return compare(task.run("run", BF16).train(), task.judge(load(task.base)), 5e-3, 5e-2)


def fp8_parity(host: Host, name: str, lora: bool) -> str:
    task = Task(host, name, **ROUND)
    if lora:
        task.add_adapter()
    # The first step only records ranges, so the second is the first to tell the two apart.
    runs = [task.run("fp8", FP8).train(), task.run("bf16", BF16).train()]
    loss = worst(*(run.series("loss") for run in runs))
    moments = [run.state("exp_avg", 2) for run in runs]
    errors = [relative_error(moments[0][tensor], wanted) for tensor, wanted in moments[1].items()]
    return require(
        loss < 0.02 and max(errors) > 0.02 and all(error < 0.3 for error in errors),
        f"against bf16: loss {loss:.1e} (limit 2e-02), worst tensor's moment after two steps "
        f"{max(errors):.2f} (between 0.02 and 0.3)",
    )


def lora_parity(host: Host, name: str, quantized: bool) -> str:
    task = Task(host, name, tie_word_embeddings=True)
    adapter = task.add_adapter(quantize_base=quantized)
    run = task.run("run", FP32, {"checkpoint": {"export_last": True}}).train()
    # Taking the adapters out of the merged export leaves the base that training saw.
    merged = load_file(run.folder / "model/model.safetensors")
    trained = run.state("weight")
    base = load(task.base)
    for tensor, weight in base.named_parameters():
        if "proj" in tensor:
            a, b = (trained[f"base_model.model.{tensor[:-6]}lora_{matrix}.weight"] for matrix in "AB")
            seen = merged[tensor] - ALPHA / RANK * b @ a
            error = relative_error(seen, weight)
            require(0.05 < error < 0.12 if quantized else error < 1e-5, f"{tensor} is off by {error:.1e}")
            weight.data = seen
    return compare(run, task.judge(PeftModel.from_pretrained(base, adapter, is_trainable=True)))


def generation(host: Host, name: str, precision: Json, margin: float) -> str:
    """Each token from the key-value cache must be transformers' choice too, or within rounding of it."""
    task = Task(host, name, **{**ROUND, "initializer_range": 0.1})
    run = task.run("run", precision).train(max_steps=1)
    prompt = task.rows[0]["ids"][:20]
    events = run.ask({"ids": prompt, "max_new_tokens": 40, "temperature": 0})
    tokens = [event["id"] for event in events if event["event"] == "token"]
    model = load(task.base)
    model.load_state_dict(run.state("weight"))
    logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
    gap = (logits.amax(1) - logits[range(len(tokens)), tokens]).max().item()
    return require(
        len(tokens) == 40 and gap <= margin,
        f"{len(tokens)} greedy tokens, at most {gap:.1e} below the best logit (limit {margin:.0e})",
    )


def saving_memory(host: Host, name: str, precision: Json) -> str:
    task = Task(host, name, **ROUND, num_hidden_layers=5)
    task.job["max_steps"] = 3
    plain = task.run("plain", precision, EXACT).train()
    ways: dict[str, Json] = {
        "selective": {"recompute": "selective"},
        "full+offload": {"recompute": "full", "offload_activations": True, "activation_horizon": 1},
        "offload": {"offload_activations": True},
    }
    for way, compute in ways.items():
        require_same_bits(task.run(way, precision, EXACT, {"compute": compute}).train(), plain, precision)
    return f"the same bits with {', '.join(ways)}"


def resume(host: Host, name: str, precision: Json, qlora: bool = False) -> str:
    task = Task(host, name, **ROUND)
    if qlora:
        task.add_adapter(dropout=0.2, quantize_base=True)
    whole = task.run("whole", precision, EXACT).train()
    resumed = task.run("resumed", precision, EXACT).train(max_steps=task.steps // 2 + 1).train()
    start = next(event for event in resumed.events if event["event"] == "start")
    require(start["step"] == task.steps // 2 + 1, f"the second launch began at step {start['step']}")
    require_same_bits(resumed, whole, precision)
    return f"the same bits after {task.steps} steps"


def synchronization(host: Host, name: str) -> str:
    task = Task(host, name, **ROUND, num_hidden_layers=5)
    traced = {"max_steps": 3, "output": {"trace_first_step": 3, "trace_last_step": 3}}
    events = task.run("run", FP8, traced, {"compute": {"offload_activations": True}}).train().trace()
    require(any(event["name"] == "optimizer" for event in events), "the trace lacks the optimizer")
    if not host.on_gpu:
        return f"{len(events)} events traced; a CPU has nothing to wait for"
    # The profiler waits for the device too, but outside the step.
    calls = sorted((event for event in events if event.get("cat") == "cuda_runtime"), key=lambda e: e["ts"])
    names = [call["name"] for call in calls]
    launches = [index for index, call in enumerate(names) if "Launch" in call]
    waits = [
        call for call in names[launches[0] : launches[-1]] if re.search("Synchronize|Free|Memcpy$", call)
    ]
    pageable = [event["name"] for event in events if "Pageable -> Device" in event["name"]]
    return require(
        not waits and not pageable,
        f"{len(waits) + len(pageable)} waits between a step's first and last of {len(launches)} launches "
        f"{sorted({*waits, *pageable}) or ''}",
    )


def out_of_memory(host: Host, name: str) -> str:
    if not host.on_gpu:
        return "not run without a GPU"
    # One activation of a terabyte fails at once, and leaves the memory to the other checks.
    architecture = {"layers": 1, "hidden": 16, "heads": 1, "kv_heads": 1, "head_dim": 16, "ffn": 1 << 20}
    job = {
        "model": {"architecture": architecture},
        "data": {"synthetic": True, "row_length": 1000},
        "batch": {"micro_rows": 256, "global_rows": 256},
    }
    message = EngineRun(host, name, job).train(status=1).events[-1]["message"]
    keys = ["model.train_batch_size", "model.activation_checkpointing"]
    return require(all(key in message for key in keys), " ".join(message.split()))


PARTS: dict[str, dict[str, Check]] = {
    "kernels": {
        "fused-against-twins": partial(unit_tests, tests="Fused.MatchesTheTwins"),
        "twins-against-cpu": partial(unit_tests, tests="Fused.TwinsGiveTheSameOnTheGpu"),
        "full-sizes": partial(unit_tests, tests="Gpu.*"),
    },
    "parity": {
        "fp32-odd-sizes": partial(fp32_parity, sizes={"tie_word_embeddings": True}),
        "fp32-round-sizes": partial(fp32_parity, sizes=ROUND),
        **{variant: partial(family_parity, variant=variant) for variant in FAMILIES},
        **{
            name: partial(cpu_parity, changes=changes, rounding_limit=limit)
            for name, (changes, limit) in JUDGED_BY_THE_CPU.items()
        },
        "bf16-packed": partial(bf16_parity, packed=True),
        "bf16-whole-rows": partial(bf16_parity, packed=False),
        "fp8": partial(fp8_parity, lora=False),
        "fp8-lora": partial(fp8_parity, lora=True),
        "lora": partial(lora_parity, quantized=False),
        "qlora": partial(lora_parity, quantized=True),
        "generate-fp32": partial(generation, precision=FP32, margin=1e-3),
        "generate-bf16": partial(generation, precision=BF16, margin=0.3),
    },
    "exact": {
        "saving-memory-bf16": partial(saving_memory, precision=BF16),
        "saving-memory-fp8": partial(saving_memory, precision=FP8),
        "resume-fp32": partial(resume, precision=FP32),
        "resume-bf16": partial(resume, precision=BF16),
        "resume-fp8": partial(resume, precision=FP8),
        "resume-qlora": partial(resume, precision=BF16, qlora=True),
    },
    "runtime": {
        "synchronization": synchronization,
        "out-of-memory": out_of_memory,
        "nccl": partial(unit_tests, tests="Nccl.*"),
    },
    "sanitizer": {tool: partial(sanitizer, tool=tool) for tool in ("memcheck", "racecheck")},
}
