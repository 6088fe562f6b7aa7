"""scripts/gpu-check in its CPU mode, and the choice of the CUDA environment."""

import os
import subprocess
import sys

import pytest
from support.programs import BIN, ROOT


def gpu_check(tmp_path, parts, programs=BIN):
    report = tmp_path / "report.txt"
    result = subprocess.run(
        [sys.executable, ROOT / "scripts/gpu_check/main.py", "--cpu", "--only", parts, "--report", report],
        env={**os.environ, "PYTHONPATH": str(ROOT / "tests"), "BRAISE_BIN": str(programs)},
        capture_output=True,
        text=True,
    )
    assert report.read_text() == result.stdout, result.stderr
    return result


def test_the_rehearsal_goes_on_after_a_failure(tmp_path):
    """With the unit tests' program missing, its check fails and all the others still pass."""
    (tmp_path / "braise-engine").symlink_to(BIN / "braise-engine")
    parts = (
        "kernels/full-sizes,parity/fp32-odd-sizes,parity/fp8,parity/generate-bf16,exact/resume-bf16,speed/1b"
    )
    result = gpu_check(tmp_path, parts, programs=tmp_path)
    assert result.returncode == 1
    assert result.stdout.endswith("; failed: kernels/full-sizes\n"), result.stdout
    assert "transformers, torch.compile" in result.stdout


@pytest.mark.full
def test_every_part_passes_on_the_cpu(tmp_path):
    result = gpu_check(tmp_path, "kernels,parity,exact,runtime,sanitizer,speed,memory,profile")
    assert result.returncode == 0, result.stdout


def test_the_cuda_environment_replaces_packages_and_keeps_the_rest():
    def setup(cuda, command):
        words = ["bash", "-c", f'source "$0"; {command}', ROOT / "scripts/lib/setup.sh"]
        return subprocess.check_output(words, env={**os.environ, "BRAISE_CUDA": cuda}, text=True)

    def packages(text):
        return [line[4:] for line in text.splitlines() if line.startswith("  - ") and "=" in line]

    assert setup("0", 'echo "$BRAISE_ENV"').endswith("/product\n")
    assert setup("1", 'echo "$BRAISE_ENV"').endswith("/product-cuda\n")
    merged = packages(setup("1", "braise_cuda_packages"))
    names = [package.split("=")[0] for package in merged]
    assert len(names) == len(set(names))
    assert {package.split("=")[0] for package in packages((ROOT / "environment.yml").read_text())} < set(
        names
    )
    assert "cuda" in merged[names.index("libtorch")]
