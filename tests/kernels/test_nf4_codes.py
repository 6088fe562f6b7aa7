"""NF4 codes, scales and dequantized values equal bitsandbytes', bit for bit."""

import json
import subprocess

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, get_4bit_type, quantize_4bit
from support.programs import BIN


def awkward_weights(count):
    torch.manual_seed(count)
    weights = torch.randn(count) * 0.02
    weights[64:128] = 0
    weights[200] = -3
    # A block whose largest value is 1, with values on and beside each boundary between two levels.
    levels = get_4bit_type("nf4", device="cpu")
    bounds = (levels[:-1] + levels[1:]) / 2
    beside = [bounds.nextafter(torch.tensor(side)) for side in (-2.0, 2.0)]
    weights[256:317] = torch.cat([levels, bounds, *beside])
    return weights


# The last is odd, ends in a partial block, and is quantized in two pieces.
@pytest.mark.parametrize("count", [320, 64 * 256 * 3, 2**18 + 12345])
def test_nf4_equals_bitsandbytes(count):
    weights = awkward_weights(count)
    printed = subprocess.run(
        [BIN / "nf4-codes"], input=weights.numpy().tobytes(), capture_output=True, check=True
    )
    ours = {name: torch.tensor(values) for name, values in json.loads(printed.stdout).items()}

    codes, state = quantize_4bit(weights, blocksize=64, quant_type="nf4", compress_statistics=True)
    assert torch.equal(ours["codes"].byte(), codes.flatten())
    assert torch.equal(ours["scale_offset"][0], state.offset)
    assert torch.equal(ours["scale_scales"], state.state2.absmax)

    # Their CPU build looks scale codes up in a coarse table. Their portable kernel takes the nearest.
    scales = quantize_4bit(weights, blocksize=64, quant_type="nf4")[1].absmax
    # A device for which they have no kernel of their own is dispatched to the portable one.
    nearest, _ = torch.ops.bitsandbytes.quantize_blockwise.default.redispatch(
        torch.DispatchKeySet(torch.DispatchKey.XLA), scales - state.offset, state.state2.code, 256
    )
    assert torch.equal(ours["scale_codes"].byte(), nearest)

    state.absmax = nearest
    assert torch.equal(ours["values"], dequantize_4bit(codes, state).flatten())
