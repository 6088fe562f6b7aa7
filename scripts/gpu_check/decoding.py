"""Times generation against transformers' batched `generate`, on one device and in one precision.

Both sides get the same uneven prompts, decode greedily and never stop early. Loading is not timed, and the
prefill is. The two take turns, and each one's best round counts. It prints one JSON object.
"""

import argparse
import json
import random
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers

Prompts = list[list[int]]
PROMPT_TOKENS = (16, 64)
WARM_UP_TOKENS = 4


class Engine:
    """`braise-engine generate`, on a folder of the Llama family."""

    def __init__(self, program: Path, model: Path, compute: dict[str, str], scratch: Path) -> None:
        config = transformers.AutoConfig.from_pretrained(model)
        architecture = {
            "layers": config.num_hidden_layers,
            "hidden": config.hidden_size,
            "heads": config.num_attention_heads,
            "kv_heads": config.num_key_value_heads,
            "head_dim": config.head_dim,
            "ffn": config.intermediate_size,
            "vocab": config.vocab_size,
            "norm_epsilon": config.rms_norm_eps,
            "rope_theta": json.loads((model / "config.json").read_text()).get("rope_theta")
            or config.rope_parameters["rope_theta"],
            "tied_embeddings": config.tie_word_embeddings,
        }
        job = {"model": {"architecture": architecture, "weights_dir": str(model)}, "compute": compute}
        (scratch / "job.json").write_text(json.dumps(job))
        self.process = subprocess.Popen(
            [program, "generate", scratch / "job.json"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def generate(self, prompts: Prompts, tokens: int) -> Prompts:
        assert self.process.stdin and self.process.stdout
        request = {"prompts": [{"ids": ids} for ids in prompts], "max_new_tokens": tokens, "temperature": 0}
        print(json.dumps(request), file=self.process.stdin, flush=True)
        answers = {}
        while (event := json.loads(self.process.stdout.readline()))["event"] != "answered":
            if event["event"] != "answer":
                raise RuntimeError(event)
            answers[event["index"]] = event["ids"]
        return [answers[index] for index in range(len(prompts))]


class Peer:
    def __init__(self, model: Any, cache: str | None) -> None:
        self.model, self.cache = model, cache

    def generate(self, prompts: Prompts, tokens: int) -> Prompts:
        width = max(map(len, prompts))
        ids = [[0] * (width - len(row)) + row for row in prompts]
        mask = [[0] * (width - len(row)) + [1] * len(row) for row in prompts]
        settings = transformers.GenerationConfig(
            max_new_tokens=tokens, do_sample=False, pad_token_id=0, cache_implementation=self.cache
        )
        inputs = [torch.tensor(rows, device=self.model.device) for rows in (ids, mask)]
        with torch.inference_mode():
            output = self.model.generate(inputs[0], attention_mask=inputs[1], generation_config=settings)
        answers: Prompts = output[:, width:].tolist()
        return answers


def timed(side: Engine | Peer, prompts: Prompts, tokens: int) -> tuple[float, Prompts]:
    began = time.perf_counter()
    answers = side.generate(prompts, tokens)
    assert all(len(ids) == tokens for ids in answers)
    return time.perf_counter() - began, answers


def compare(options: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    compute = {"accelerator": "cpu" if options.device == "cpu" else "gpu", "precision": options.precision}
    engine = Engine(options.engine, options.model, compute, scratch)
    dtype = torch.float32 if options.precision == "fp32" else torch.bfloat16
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(options.device)
    model.generation_config.eos_token_id = None
    generator = random.Random(0)
    prompts = [
        generator.choices(range(3, model.config.vocab_size), k=generator.randint(*PROMPT_TOKENS))
        for _ in range(options.sequences)
    ]
    sides: dict[str, Engine | Peer] = {"braise": engine}
    sides |= {
        cache: Peer(model, None if cache == "dynamic" else cache) for cache in options.caches.split(",")
    }
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    answers = {}
    for side in sides.values():
        side.generate(prompts, WARM_UP_TOKENS)
    for _ in range(options.rounds):
        for name, side in sides.items():
            took, answers[name] = timed(side, prompts, options.tokens)
            seconds[name].append(took)
    rates = {name: options.sequences * options.tokens / min(times) for name, times in seconds.items()}
    best = max(list(sides)[1:], key=rates.__getitem__)
    # One token of prompt, as llama-bench has it.
    short = min(timed(engine, [[1]], options.tokens)[0] for _ in range(options.rounds))
    long = timed(engine, [[1]], 10 * options.tokens)[0]
    engine.process.communicate()
    return {
        "tokens_per_second": rates,
        "speedup": rates["braise"] / rates[best],
        "equal_answers": sum(map(list.__eq__, answers["braise"], answers[best])),
        "one_sequence_tokens_per_second": options.tokens / short,
        "time_of_ten_times_the_tokens": long / short,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--sequences", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--caches", default="dynamic,static", help="of transformers; the faster counts")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(compare(parser.parse_args(), Path(scratch))))


if __name__ == "__main__":
    main()
