"""scripts/gpu-check in its CPU mode, and the choice of the CUDA environment."""

import importlib
import json
import os
import re
import subprocess
import sys
import time

import pytest
from support.models import save_tiny_llama
from support.programs import BIN, ROOT, write_json_lines
from support.runs import tokenized_rows

SCRIPTS = ROOT / "scripts/gpu_check"


def gpu_check(tmp_path, parts, *flags, programs=BIN):
    report = tmp_path / "report.txt"
    words = [SCRIPTS / "main.py", "--cpu", "--only", parts, "--report", report, *flags]
    result = subprocess.run(
        [sys.executable, *words],
        env={**os.environ, "PYTHONPATH": str(ROOT / "tests"), "BRAISE_BIN": str(programs)},
        capture_output=True,
        text=True,
    )
    assert report.read_text() == result.stdout, result.stderr
    return result


@pytest.fixture
def scripts(monkeypatch):
    """Imports one of gpu-check's modules."""
    monkeypatch.syspath_prepend(SCRIPTS)
    return importlib.import_module


def test_the_rehearsal_goes_on_after_a_failure(tmp_path):
    """With the unit tests' program missing, its check fails and all the others still pass."""
    (tmp_path / "braise-engine").symlink_to(BIN / "braise-engine")
    parts = [
        "kernels/full-sizes",
        "paths/fused-lora-dropout",
        "parity/fp32-odd-sizes",
        "exact/resume-bf16",
        "ranks/pipeline",
        "speed/8b-lora",
        "speed/generate",
        "speed/dpo",
        "speed/grpo",
    ]
    result = gpu_check(tmp_path, ",".join(parts), programs=tmp_path)
    assert result.returncode == 1
    assert re.search(r"\n9 checks in \d+ s; failed: kernels/full-sizes\n$", result.stdout), result.stdout
    assert "speed over torch.compile" in result.stdout
    assert "speed over transformers' generate" in result.stdout
    assert result.stdout.count("speed over TRL") == 2


@pytest.mark.full
def test_every_part_passes_on_the_cpu(tmp_path):
    result = gpu_check(
        tmp_path, "kernels,paths,parity,exact,runtime,ranks,speed,races,profile,memory,sanitizer"
    )
    assert result.returncode == 0, result.stdout


@pytest.mark.full
def test_a_run_that_is_out_of_time_says_what_is_left(tmp_path):
    result = gpu_check(tmp_path, "ranks/tensor,speed/1b", "--minutes", "1e-6")
    assert result.returncode == 1
    assert result.stdout.endswith("out of time; the rest is --only ranks/tensor,speed/1b\n")


@pytest.mark.parametrize("recipe", ["training/pretrain", "fine-tuning/lora"])
def test_the_benchmarks_have_their_recipes_settings(braise, scripts, recipe):
    base = save_tiny_llama(braise.folder / "base", max_position_embeddings=4096)
    data = write_json_lines(braise.folder / "rows.jsonl", tokenized_rows(400))
    words = [
        "run",
        recipe,
        f"model.hf_model_name_or_path={base}",
        f"model.data.train_dir={data}",
        "--dry-run",
    ]
    files = braise.json(*words)["files"]
    job = json.loads(next(braise.folder / file for file in files if file.endswith("job.json")).read_text())
    frozen = scripts("workloads").RECIPES[recipe]
    assert {name: frozen[name] and {key: job[name][key] for key in frozen[name]} for name in frozen} == frozen
    assert bool(job["lora"]) == bool(frozen["lora"])
    assert not job["compute"]["fast_paths"]
    assert not job["compute"]["fp8"]


def test_checks_of_results_turn_off_every_fast_path(scripts):
    header = (ROOT / "src/engine/kernels/kernels.h").read_text()
    fields = re.findall(r"bool (\w+) = false;", header.split("struct FastPaths {")[1].split("};")[0])
    assert sorted(scripts("host").NO_FAST_PATHS) == sorted(fields)


def test_a_failing_or_hanging_rank_ends_the_others(tmp_path, scripts):
    module = scripts("host")
    host = module.Host(on_gpu=False, scratch=tmp_path)
    hangs, fails = module.Command(["sleep", 600]), module.Command(["sh", "-c", "echo broken >&2; exit 3"])
    with host.turn:
        with pytest.raises(
            module.Failure, match="rank 0 was still running:\nrank 1 ended with status 3:\nbroken"
        ):
            host.execute_together([hangs, fails])
        with pytest.raises(module.Failure, match="stopped after"):
            host.execute_together([hangs, hangs], seconds=0.1)


def test_a_slow_stage_leaves_time_for_the_later_ones(tmp_path, scripts, monkeypatch):
    schedule = scripts("schedule")
    monkeypatch.setattr(
        schedule, "STAGES", [schedule.Stage(("first",), 1, 0.2), schedule.Stage(("last",), 1)]
    )
    start = time.monotonic()
    host = scripts("host").Host(on_gpu=False, scratch=tmp_path, deadline=start + 3)
    seconds = {"first/slow": 0.7, "first/hangs": 600, "first/never": 0, "last/quick": 0}
    checks = dict.fromkeys(seconds, lambda host, name: host.execute("sleep", seconds[name]))
    schedule.run_all(host, schedule.Report(tmp_path / "report.txt"), checks, start)
    verdicts = [line.split(" (")[0] for line in (tmp_path / "report.txt").read_text().splitlines()]
    assert verdicts == ["ok first/slow", "ok last/quick", "CUT SHORT first/hangs"]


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
