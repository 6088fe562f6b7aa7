"""Trains the newer families with Braise and with transformers in turn, on the CPU. See benchmarks/README.md.

The exit status is 1 if a target is missed.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from cpu import EXPERTS_IMPLEMENTATIONS, Benchmark, Figure, our_result, peer_result
from programs import braise, cpu_has_bf16
from turns import run_in_turns

# Each is a released model with fewer layers: Gemma 3 270M, Qwen3-30B-A3B, gpt-oss-20b and Qwen3.5-0.8B. The
# two mixtures also have a quarter of the width. Each vocabulary is cut so that the lm_head keeps its share of
# the products.
MODELS: dict[str, dict[str, Any]] = {
    "gemma3": {
        "model_type": "gemma3_text",
        "num_hidden_layers": 6,
        "hidden_size": 640,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "intermediate_size": 2048,
        "sliding_window": 512,
        "vocab_size": 87424,
    },
    "qwen3-moe": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 4,
        "hidden_size": 512,
        "num_attention_heads": 8,
        "num_key_value_heads": 1,
        "head_dim": 128,
        "moe_intermediate_size": 192,
        "norm_topk_prob": True,
        "vocab_size": 3200,
    },
    "gpt-oss": {
        "model_type": "gpt_oss",
        "num_hidden_layers": 4,
        "hidden_size": 720,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "intermediate_size": 720,
        "num_local_experts": 32,
        "vocab_size": 8384,
    },
    "qwen3.5": {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 4,
        "hidden_size": 1024,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "intermediate_size": 3584,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
        "vocab_size": 41408,
    },
}
WITH_EXPERTS = {"qwen3-moe", "gpt-oss"}


def compare(name: str, folder: Path, options: argparse.Namespace) -> list[Figure]:
    benchmark = Benchmark(folder, options, options.rows, options.width)
    benchmark.prepare(MODELS[name])
    # Only the eager attention has sinks on a CPU.
    attention = {"attn_implementation": "eager" if name == "gpt-oss" else "sdpa"}
    loadings = [attention | {"experts_implementation": each} for each in EXPERTS_IMPLEMENTATIONS]
    rounds = []
    # One peer at a time, since two do not fit 24 GB.
    for index, loading in enumerate(loadings if name in WITH_EXPERTS else [attention]):
        trainer = benchmark.ours(f"ours{index}", precision=options.precision)
        peer = benchmark.peer(str(index), False, 1, options.precision, **loading)
        run_in_turns(trainer, peer)
        ours = our_result(trainer, options.rows * options.width)
        rounds.append((ours, peer_result(peer, ours, precision=options.precision)))
    ours, theirs = min(rounds, key=lambda pair: pair[0].tokens_per_second / pair[1].tokens_per_second)
    fastest = theirs.tokens_per_second
    leanest = min(peer.peak_bytes for _, peer in rounds)
    predicted = braise(folder, "plan", "ours0.yaml")["memory_bytes"]["total"]
    return [
        Figure(f"{name}: Braise, tokens/s", ours.tokens_per_second),
        Figure(f"{name}: transformers, tokens/s", fastest),
        Figure(f"{name}: speed ratio", ours.tokens_per_second / fastest, at_least=1.5),
        Figure(f"{name}: Braise, peak GB", ours.peak_bytes / 1e9),
        Figure(f"{name}: transformers, peak GB", leanest / 1e9),
        Figure(f"{name}: memory ratio", ours.peak_bytes / leanest, at_most=1),
        Figure(f"{name}: error of the predicted memory", abs(predicted / ours.peak_bytes - 1), at_most=0.1),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="bf16" if cpu_has_bf16() else "fp32")
    parser.add_argument("--steps", type=int, default=6, help="the first is not timed")
    parser.add_argument("--rows", type=int, default=1, help="in a step")
    parser.add_argument("--width", type=int, default=2048, help="of a row, in tokens")
    options = parser.parse_args()
    if options.steps < 2:
        parser.error("--steps must be at least 2")
    missed = False
    for name in options.only:
        with tempfile.TemporaryDirectory(prefix="braise-benchmark-") as folder:
            figures = compare(name, Path(folder), options)
        print(*figures, sep="\n", flush=True)
        missed = missed or any(figure.missed() for figure in figures)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
