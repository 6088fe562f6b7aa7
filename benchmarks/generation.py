"""Times generation against transformers for 32 sequences, and against llama.cpp for one."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from programs import BRAISE, braise, peer_command

CACHE = Path(os.environ.get("BRAISE_CACHE") or Path.home() / ".cache" / "braise")
TOKENS = 128


def llama_cpp_rate(program: Path, model: Path) -> float:
    """Tokens a second in the best of three rounds, with the better of its two kinds of attention."""
    threads = os.environ.get("OMP_NUM_THREADS") or str(len(os.sched_getaffinity(0)))
    words = [
        "-m",
        str(model),
        "-p",
        "0",
        "-n",
        str(TOKENS),
        "-r",
        "3",
        "-t",
        threads,
        "-fa",
        "0,1",
        "-o",
        "json",
    ]
    output = subprocess.run([program, *words], capture_output=True, text=True, check=True).stdout
    return float(max(rate for test in json.loads(output) for rate in test["samples_ts"]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--llama-bench", type=Path, default=CACHE / "envs/product/bin/llama-bench")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        export = ["export", options.model, "--dtype", options.precision, "--output"]
        braise(folder, *export, "model")
        braise(folder, *export, "model.gguf", "--format", "gguf")
        words = [str(BRAISE.with_name("braise-engine")), str(folder / "model"), "--tokens", str(TOKENS)]
        command = [
            *peer_command("../scripts/gpu_check/decoding.py"),
            *words,
            "--precision",
            options.precision,
        ]
        ours = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        theirs = llama_cpp_rate(options.llama_bench, folder / "model.gguf")
    alone, growth = ours["one_sequence_tokens_per_second"], ours["time_of_ten_times_the_tokens"]
    rates = ", ".join(f"{name} {rate:.1f}" for name, rate in ours["tokens_per_second"].items())
    print(f"32 sequences, tokens/s: {rates}; {ours['speedup']:.2f}x; {ours['equal_answers']} equal answers")
    print(f"one sequence, tokens/s: braise {alone:.1f}, llama.cpp {theirs:.1f}; {alone / theirs:.2f}x")
    print(f"ten times the tokens take {growth:.1f} times as long")
    return int(ours["speedup"] < 2.5 or alone < theirs or growth > 15)


if __name__ == "__main__":
    sys.exit(main())
