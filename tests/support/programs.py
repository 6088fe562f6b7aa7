"""Runs the built programs as a user would."""

import json
import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(os.environ.get("BRAISE_BIN", ROOT / "build" / "bin"))
USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
CACHE = Path(os.environ.get("BRAISE_CACHE") or USER_CACHE / "braise")


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def write_json_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read_metrics(run_dir):
    return json_lines((run_dir / "metrics.jsonl").read_text())


def series(run_dir, field):
    return [line[field] for line in read_metrics(run_dir)]


class Braise:
    def __init__(self, folder, prefix=()):
        self.folder = folder
        self.prefix = prefix
        # Test models are tiny, and tests run side by side.
        self.env = {**os.environ, "OMP_NUM_THREADS": "1"}

    def __call__(self, *words, status=0, env=None, stdin=""):
        result = subprocess.run(
            [*self.prefix, BIN / "braise", *map(str, words)],
            cwd=self.folder,
            env={**self.env, **(env or {})},
            input=stdin,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=1800,
        )
        assert result.returncode == status, f"exit status {result.returncode}\n{result.stderr}"
        return result

    def json(self, *words, **options):
        return json.loads(self(*words, "--json", **options).stdout)

    def refuses(self, *words, **options):
        """The message of a command that must end with the status for bad input."""
        return self(*words, status=2, **options).stderr


# A Python program that runs a command and prints its peak memory in KiB.
# A child starts with its parent's peak, so the parent must be a small process and not pytest.
PRINT_PEAK = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)
