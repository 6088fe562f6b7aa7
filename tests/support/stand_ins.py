"""Shell scripts that stand in for other programs, and a terminal to watch."""

import os
import pty
import subprocess


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/bash\n{body}\n")
    path.chmod(0o755)
    return path


def on_terminal(command, **options):
    """All that a command writes to a terminal."""
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=theirs, stderr=theirs, **options
    ) as process:
        os.close(theirs)
        output = b""
        try:
            while piece := os.read(ours, 65536):
                output += piece
        except OSError:  # Linux's end of file on a terminal
            pass
    os.close(ours)
    assert process.returncode == 0, output
    return output.decode()
