"""Times Braise's tokenizer and the `tokenizers` library in turn, on the same documents and threads.

Run it with the tools environment's Python, after `scripts/build text-driver`. It fails if any id differs, or
if Braise is slower.
"""

import argparse
import os
import sys
import time
from pathlib import Path

from tokenizers import Tokenizer

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support.text import REAL_TOKENIZERS, Driver, corpus_texts, real_tokenizer


def compare(name: str, texts: list[str], threads: int, rounds: int) -> bool:
    """Prints the best round of each. Only `tokenizers` keeps its cache of words between rounds."""
    folder = real_tokenizer(name)
    start = time.perf_counter()
    peer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    peer_load = time.perf_counter() - start
    ours, theirs = [], []
    with Driver() as driver:
        start = time.perf_counter()
        driver("open", name=folder)
        load = time.perf_counter() - start
        for _ in range(rounds):
            start = time.perf_counter()
            encodings = peer.encode_batch_fast(texts, add_special_tokens=False)  # It tracks no offsets.
            theirs.append(time.perf_counter() - start)
            result = driver("encode_in_threads", texts=texts, threads=threads)
            ours.append(result["seconds"])
            if result["ids"] != [encoding.ids for encoding in encodings]:
                sys.exit(f"{name}: the ids differ")
            del encodings
    megabytes = sum(len(text.encode()) for text in texts) / 1e6
    speeds = f"{megabytes / min(ours):.1f} | {megabytes / min(theirs):.1f} | {min(theirs) / min(ours):.1f}x"
    print(f"| {name} | {speeds} | {load:.2f} | {peer_load:.2f} |", flush=True)
    return bool(min(ours) <= min(theirs))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with tinyshakespeare/*.txt and gsm8k/*.jsonl")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    os.environ.update(RAYON_NUM_THREADS=str(options.threads), TOKENIZERS_PARALLELISM="true")

    texts = corpus_texts(options.data)
    if not texts:
        parser.error(f"{options.data} holds neither corpus")
    print(f"{len(texts)} documents, {options.threads} threads, best of {options.rounds}\n")
    print("| Tokenizer | Braise, MB/s | `tokenizers`, MB/s | Ratio | Braise loads in, s | `tokenizers`, s |")
    print("|---|---|---|---|---|---|")
    as_fast = [compare(name, texts, options.threads, options.rounds) for name in REAL_TOKENIZERS]
    return 0 if all(as_fast) else 1


if __name__ == "__main__":
    sys.exit(main())
