"""Runs each linter on the files of its kind. Started by scripts/lint."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from tidy import ROOT, run_clang_tidy

CPP_SUFFIXES = {".cpp", ".h", ".cu", ".cuh"}


def project_files() -> list[Path]:
    """Tracked or new, but not ignored."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout.split("\0")
    return sorted({ROOT / name for name in names if (ROOT / name).is_file()})


def is_script(path: Path, suffix: str, interpreter: bytes) -> bool:
    with path.open("rb") as file:
        first_line = file.readline(100)
    return path.suffix == suffix or (first_line.startswith(b"#!") and interpreter in first_line)


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/lint", description=__doc__)
    parser.add_argument(
        "--environment", type=Path, required=True, help="where the compiler and libraries are"
    )
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--jobs", type=int, required=True)
    parser.add_argument("paths", nargs="*", type=Path, help="files or folders (default: the whole project)")
    options = parser.parse_args()

    everything = project_files()
    files = [] if options.paths else everything
    for path in options.paths:
        found = [file for file in everything if file.is_relative_to(path.resolve())]
        if not found:
            parser.error(f"{path} is not a file or folder of the project")
        files += found
    os.chdir(ROOT)

    cpp = [file for file in files if file.suffix in CPP_SUFFIXES]
    python = [file for file in files if is_script(file, ".py", b"python")]
    checks = [
        (["clang-format", "--dry-run", "--Werror"], cpp),
        (["shellcheck", "--external-sources"], [file for file in files if is_script(file, ".sh", b"sh")]),
        (["ruff", "check", "--quiet"], python),
        (["ruff", "format", "--diff", "--quiet"], python),
    ]
    # Scripts import their neighbours by bare name, so mypy takes a whole folder at a time.
    for folder in sorted({file.parent for file in python if not file.is_relative_to(ROOT / "tests")}):
        neighbours = [
            file for file in everything if file.parent == folder and is_script(file, ".py", b"python")
        ]
        checks.append((["mypy", "--no-error-summary", "--scripts-are-modules"], neighbours))

    failed = []
    for command, chosen in checks:
        if (
            chosen
            and subprocess.run([*command, *(file.relative_to(ROOT) for file in chosen)]).returncode != 0
        ):
            failed.append(command[0])
    if not run_clang_tidy(cpp, everything, options.environment, options.cache, options.jobs):
        failed.append("clang-tidy")
    print(
        f"lint failed: {', '.join(dict.fromkeys(failed))}" if failed else f"lint passed ({len(files)} files)"
    )
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
