"""Trains with Braise and with transformers or peft in turn, on the CPU. See docs/performance.md.

The exit status is 1 if a target is missed. This file imports no torch: a child's peak memory, as the kernel
reports it, is at least that of the process that started it.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from programs import BRAISE, cpu_has_bf16, peer_command, read_lines
from turns import Trainer, run_in_turns

ROOT = Path(__file__).resolve().parents[1]
PEER = peer_command("cpu_peer.py")
KERNELS = BRAISE.with_name("benchmark-kernels")
PARTS = ["full", "rate", "lora", "qlora", "sharded", "experts", "start"]

# The shape of SmolLM2-135M.
CONFIG = {
    "hidden_size": 576,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "intermediate_size": 1536,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
}
MIXTRAL: dict[str, Any] = {
    "model_type": "mixtral",
    "num_hidden_layers": 8,
    "hidden_size": 512,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "intermediate_size": 1024,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "vocab_size": 32000,
}
# Of transformers' others, two need a GPU, and batched_mm copies the weights for each token: 8 GB here.
EXPERTS_IMPLEMENTATIONS = ["eager", "grouped_mm"]
LOSS_TOLERANCE = {"fp32": 1e-4, "bf16": 1e-3}
ROWS, WIDTH = 2, 512
RANK, ALPHA = 32, 16
OPTIMIZER: dict[str, Any] = {"lr": 1e-4, "betas": [0.9, 0.95], "weight_decay": 0.01}


@dataclass
class Training:
    tokens_per_second: float
    peak_bytes: int
    losses: list[float]
    threads: int
    trainable_parameters: int
    step_tokens: int


@dataclass
class Figure:
    name: str
    value: float
    at_least: float | None = None
    at_most: float | None = None

    def missed(self) -> bool:
        too_low = self.at_least is not None and not self.value >= self.at_least
        return too_low or (self.at_most is not None and not self.value <= self.at_most)

    def __str__(self) -> str:
        bound = f"at least {self.at_least}" if self.at_least is not None else f"at most {self.at_most}"
        verdict = (
            f"  {'MISSED' if self.missed() else 'met'}: {bound}" if self.at_least or self.at_most else ""
        )
        return f"{self.name:<52}{self.value:>10.3f}{verdict}"


def summarize(trainer: Trainer, facts: dict[str, Any], tokens: int) -> Training:
    return Training(
        tokens / statistics.median(trainer.step_seconds()),
        trainer.peak_bytes(),
        [step["loss"] for step in read_lines(trainer.metrics)],
        facts["threads"],
        facts["trainable_parameters"],
        tokens,
    )


def start_event(trainer: Trainer) -> dict[str, Any]:
    lines = [
        line for log in trainer.metrics.parent.glob("logs/*.log") for line in log.read_text().splitlines()
    ]
    events = (json.loads(line) for line in lines if line.startswith("{"))
    return next(event for event in events if event["event"] == "start")


def our_result(trainer: Trainer, tokens: int = ROWS * WIDTH) -> Training:
    """`tokens` are those of a step."""
    return summarize(trainer, start_event(trainer), tokens)


def peer_result(
    trainer: Trainer, ours: Training, equal_losses: int | None = None, precision: str = "fp32"
) -> Training:
    """Stops unless the peer did the same work, with the same first `equal_losses` losses: by default, all."""
    theirs = summarize(trainer, read_lines(trainer.metrics)[0], ours.step_tokens)
    pairs = list(zip(ours.losses, theirs.losses, strict=True))[:equal_losses]
    same_losses = all(abs(mine - other) <= LOSS_TOLERANCE[precision] * other for mine, other in pairs)
    same_work = (ours.threads, ours.trainable_parameters) == (theirs.threads, theirs.trainable_parameters)
    if not (same_losses and same_work):
        sys.exit(f"the two sides did not do the same work:\n{ours}\n{theirs}")
    return theirs


def model_flops_per_token(layers: int) -> float:
    """Forward and backward, with nothing recomputed, and causal attention at half of the square."""
    hidden = CONFIG["hidden_size"]
    key_width = hidden // CONFIG["num_attention_heads"] * CONFIG["num_key_value_heads"]
    layer = hidden * (2 * hidden + 2 * key_width + 3 * CONFIG["intermediate_size"])
    weights = layers * layer + hidden * CONFIG["vocab_size"]
    return 6 * (weights + layers * hidden * WIDTH)


class Benchmark:
    def __init__(
        self, folder: Path, options: argparse.Namespace, rows: int = ROWS, width: int = WIDTH
    ) -> None:
        self.rows, self.width = rows, width
        self.folder = folder
        self.options = options
        self.model = folder / "model"
        self.data = folder / "rows.jsonl"

    def prepare(self, config: dict[str, Any]) -> dict[str, Any]:
        draw = random.Random(0)
        rows = (
            draw.choices(range(config["vocab_size"]), k=self.width)
            for _ in range(self.rows * self.options.steps)
        )
        self.data.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
        return self.ask_peer("save-model", {"model": str(self.model), "config": config})

    def threads(self, ranks: int) -> int:
        """For each rank."""
        return max(1, int(self.options.threads) // ranks)

    def ask_peer(self, task: str, settings: dict[str, Any]) -> dict[str, Any]:
        threads = {name: str(self.threads(1)) for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS")}
        output = subprocess.check_output([*PEER, task, json.dumps(settings)], env=os.environ | threads)
        return dict(json.loads(output))

    def braise(
        self, name: str, model: dict[str, Any], steps: int, ranks: int = 1, precision: str = "fp32"
    ) -> Trainer:
        """Each run has a results folder of its own, and so an empty cache."""
        results = self.folder / name
        recipe = {
            "trainer": {"accelerator": "cpu", "precision": precision, "max_steps": steps, "devices": ranks},
            "model": model,
            "exp_manager": {
                "checkpoint_callback_params": {"save_last": False},
                "export_full_model": {"save_last": False},
            },
        }
        path = self.folder / f"{name}.yaml"
        path.write_text(json.dumps(recipe))
        command = [str(BRAISE), "run", str(path), f"base_results_dir={json.dumps(str(results))}"]
        return Trainer(
            [command], self.threads(ranks), results / name / "metrics.jsonl", path.with_suffix(".log")
        )

    def ours(
        self, name: str, peft_type: str | None = None, ranks: int = 1, precision: str = "fp32", **keys: Any
    ) -> Trainer:
        model = {
            "hf_model_name_or_path": str(self.model),
            "max_context_width": self.width,
            "train_batch_size": self.rows // ranks,
            "global_batch_size": self.rows,
            "sharding_strategy": "full_shard",
            "activation_checkpointing": False,
            "optim": {**OPTIMIZER, "sched": {"warmup_steps": 0, "min_lr": OPTIMIZER["lr"]}},
            "data": {"train_dir": str(self.data), "shuffle": False},
        }
        if peft_type:
            model["peft"] = {
                "peft_type": peft_type,
                "rank": RANK,
                "alpha": ALPHA,
                "dropout": self.options.dropout,
            }
        return self.braise(name, model | keys, self.options.steps, ranks, precision)

    def peer(
        self, name: str, lora: bool = False, ranks: int = 1, precision: str = "fp32", **loading: str
    ) -> Trainer:
        metrics = self.folder / f"peer-{name}.jsonl"
        settings = {
            "model": str(self.model),
            "data": str(self.data),
            "metrics": str(metrics),
            "store": str(self.folder / "store"),
            "rows": self.rows,
            "ranks": ranks,
            "optimizer": OPTIMIZER,
            "lora": {"r": RANK, "lora_alpha": ALPHA, "lora_dropout": self.options.dropout} if lora else None,
            "precision": precision,
            "loading": loading,
        }
        commands = [[*PEER, "train", json.dumps(settings | {"rank": rank})] for rank in range(ranks)]
        return Trainer(commands, self.threads(ranks), metrics, metrics.with_suffix(".log"))

    def compare(
        self, name: str, peer: str, speed: float, memory: float | None, ranks: int = 1
    ) -> list[Figure]:
        lora = name == "lora"
        trainers = self.ours(name, "lora" if lora else None, ranks), self.peer(name, lora, ranks)
        run_in_turns(*trainers)
        ours = our_result(trainers[0])
        # Adapters start from different random values, so only their first losses are equal.
        theirs = peer_result(trainers[1], ours, 1 if lora else None)
        return [
            Figure(f"{name}: Braise, tokens/s", ours.tokens_per_second),
            Figure(f"{name}: {peer}, tokens/s", theirs.tokens_per_second),
            Figure(f"{name}: speed ratio", ours.tokens_per_second / theirs.tokens_per_second, at_least=speed),
            Figure(f"{name}: Braise, peak GB", ours.peak_bytes / 1e9),
            Figure(f"{name}: {peer}, peak GB", theirs.peak_bytes / 1e9),
            Figure(f"{name}: memory ratio", ours.peak_bytes / theirs.peak_bytes, at_most=memory),
        ]

    def full(self) -> list[Figure]:
        return self.compare("full", "transformers", speed=1.3, memory=0.8)

    def lora(self) -> list[Figure]:
        return self.compare("lora", "peft", speed=1.7, memory=0.5)

    def share_of_large_product(self, precision: str, target: float) -> list[Figure]:
        """Each library's rate is that of its best shape, taken in turns with the steps."""
        trainer = self.ours(f"rate-{precision}", precision=precision)
        products = self.folder / f"products-{precision}.jsonl"
        command = [str(KERNELS), precision, str(products), str(self.options.steps)]
        run_in_turns(trainer, Trainer([command], self.threads(1), products, products.with_suffix(".log")))
        rate = our_result(trainer).tokens_per_second * model_flops_per_token(self.options.layers)
        rounds = read_lines(products)[1:]
        libraries = {name: statistics.median(line[name] for line in rounds) for name in rounds[0]}
        return [
            Figure(f"rate: {precision} step, model GFLOP/s", rate / 1e9),
            *(
                Figure(f"rate: {precision} product, {name}, GFLOP/s", of / 1e9)
                for name, of in libraries.items()
            ),
            Figure(f"rate: {precision} share of the faster", rate / max(libraries.values()), at_least=target),
        ]

    def rate(self) -> list[Figure]:
        if not KERNELS.exists():
            sys.exit(f"{KERNELS} is missing; run scripts/build all benchmark-kernels")
        figures = self.share_of_large_product("fp32", 0.85)
        return figures + (self.share_of_large_product("bf16", 0.75) if cpu_has_bf16() else [])

    def qlora(self) -> list[Figure]:
        trainer = self.ours("qlora", "qlora_4bit")
        run_in_turns(trainer)
        ours, start = our_result(trainer), start_event(trainer)
        return [
            Figure("qlora: Braise, tokens/s", ours.tokens_per_second),
            Figure("qlora: Braise, peak GB", ours.peak_bytes / 1e9),
            Figure(
                "qlora: bytes for each linear weight", start["nf4_bytes"] / start["nf4_values"], at_most=0.55
            ),
        ]

    def sharded(self) -> list[Figure]:
        return self.compare("sharded", "FSDP2", speed=1.2, memory=None, ranks=2)

    def experts(self) -> list[Figure]:
        mixtral = Benchmark(self.folder / "experts", self.options)
        mixtral.folder.mkdir()
        mixtral.prepare(MIXTRAL)
        plain = mixtral.ours("plain", moe_load_balancing="none", moe_z_loss_coeff=0)
        sinkhorn = mixtral.ours("sinkhorn", moe_load_balancing="sinkhorn")
        others = {name: mixtral.peer(name, experts_implementation=name) for name in EXPERTS_IMPLEMENTATIONS}
        run_in_turns(plain, sinkhorn, *others.values())
        ours, balanced = our_result(plain), our_result(sinkhorn)
        peers = {name: peer_result(trainer, ours) for name, trainer in others.items()}
        best = max(peers.values(), key=lambda peer: peer.tokens_per_second)
        return [
            Figure("experts: Braise, tokens/s", ours.tokens_per_second),
            Figure("experts: Braise with Sinkhorn, tokens/s", balanced.tokens_per_second),
            *(
                Figure(f"experts: transformers {name}, tokens/s", peer.tokens_per_second)
                for name, peer in peers.items()
            ),
            Figure(
                "experts: speed ratio to the faster",
                ours.tokens_per_second / best.tokens_per_second,
                at_least=1.2,
            ),
            Figure("experts: Braise, peak GB", ours.peak_bytes / 1e9),
            Figure("experts: the faster peer, peak GB", best.peak_bytes / 1e9),
        ]

    def start(self) -> list[Figure]:
        model = {
            "num_hidden_layers": 2,
            "hidden_size": 64,
            "num_attention_heads": 4,
            "intermediate_size": 128,
            "max_context_width": 64,
            "data": {"train_dir": str(ROOT / "docs" / "performance.md")},
        }
        trainers = [self.braise(f"tiny-{i}", model, steps=1) for i in range(3)]
        run_in_turns(*trainers)
        median = statistics.median(trainer.step_ends[0] for trainer in trainers)
        return [Figure("start: seconds to the end of the first step", median, at_most=1.5)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="the parts to run")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--layers", type=int, default=30, help="the targets are meant for 30")
    parser.add_argument("--steps", type=int, default=6, help="the first is not timed")
    parser.add_argument("--dropout", type=float, default=0.0, help="of LoRA, on both sides")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if options.steps < 2:
        parser.error("--steps must be at least 2")
    if not BRAISE.exists():
        parser.error(f"{BRAISE} is missing; run scripts/build")

    figures: list[Figure] = []
    with tempfile.TemporaryDirectory(prefix="braise-benchmark-") as folder:
        benchmark = Benchmark(Path(folder), options)
        llama = {**CONFIG, "model_type": "llama", "num_hidden_layers": options.layers}
        setting = vars(options) | (
            benchmark.prepare(llama) if set(options.only) - {"experts", "start"} else {}
        )
        for part in dict.fromkeys(options.only):
            print(f"running {part}", file=sys.stderr)
            figures += getattr(benchmark, part)()
    if options.json:
        print(json.dumps({"setting": setting, "figures": [asdict(figure) for figure in figures]}))
    else:
        print(", ".join(f"{key} {value}" for key, value in setting.items() if key not in ("only", "json")))
        print(*figures, sep="\n")
    sys.exit(1 if any(figure.missed() for figure in figures) else 0)


if __name__ == "__main__":
    main()
