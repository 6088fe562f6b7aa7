"""Keeps the fuzz targets alive: each replays its seeds, and seeded damage to them."""

import random
import subprocess

import pytest
from support.programs import BIN, ROOT


@pytest.mark.parametrize("reader", ["tokenizer", "template", "safetensors"])
def test_seeds_and_damaged_copies_are_read_or_refused(tmp_path, reader):
    seeds = sorted((ROOT / "tests" / "fuzz" / "seeds" / reader).iterdir())
    draw = random.Random(0)
    for number in range(300):
        data = bytearray(draw.choice(seeds).read_bytes())
        to, source = draw.randrange(len(data)), draw.randrange(len(data))
        data[to : to + draw.randrange(4)] = data[source : source + draw.randrange(4)]
        (tmp_path / str(number)).write_bytes(data)
    result = subprocess.run(
        [BIN / f"replay-{reader}", *seeds, *tmp_path.iterdir()], capture_output=True, text=True
    )
    assert (result.returncode, result.stdout) == (0, f"replayed {len(seeds) + 300} files\n"), result.stderr
