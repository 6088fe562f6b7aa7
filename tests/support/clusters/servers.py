"""Real servers for tests, each set of them in namespaces of its own.

Inside a Namespace there is only loopback, so ports never clash and nothing can be reached. Files are shared
with the test. Everything inside dies when it is closed, or when pytest does.
"""

import functools
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from support.programs import CACHE, Braise

SERVERS = CACHE / "envs" / "servers"
# The environment of tests/servers.yml comes last, so that its Python hides nobody's.
PATH = os.pathsep.join([os.environ["PATH"], "/usr/sbin", "/sbin", str(SERVERS / "bin")])
NAMESPACES = ["--net", "--mount", "--uts", "--pid", "--cgroup"]

# Slurm cannot resolve a name until loopback has a second address.
PRELUDE = """set -e
ip link set lo up; ip addr add 127.0.0.2/8 dev lo; hostname ctl
printf '127.0.0.1 localhost ctl\\n127.0.0.11 n1\\n127.0.0.12 n2\\n127.0.0.13 n3\\n' >hosts
mount --bind hosts /etc/hosts
[ ! -e /etc/resolv.conf ] || mount --bind /dev/null /etc/resolv.conf
"""


def unavailable(reason):
    """Skips the test, or fails it where every server must run, as in CI."""
    if os.environ.get("BRAISE_REQUIRE_SERVERS") == "1":
        pytest.fail(f"{reason}, and BRAISE_REQUIRE_SERVERS=1 forbids skipping")
    pytest.skip(reason)


def need(program):
    """The program's path. That of tests/servers.yml is preferred to the machine's."""
    found = shutil.which(program, path=SERVERS / "bin") or shutil.which(program, path=PATH)
    return found or unavailable(f"{program} is not installed; tests/README.md says how to get it")


@functools.cache
def may_unshare():
    return subprocess.run(["unshare", *NAMESPACES, "--fork", "true"], capture_output=True).returncode == 0


def need_namespaces():
    if not may_unshare():
        unavailable("creating namespaces needs root")


def wait_for(condition, what, seconds=180, pause=0.2):
    """The first true result of `condition`. `what` may be a function, to describe the state at the end."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what() if callable(what) else what}"
        time.sleep(pause)
    return result


class Namespace:
    """Runs the bash script `setup` as the first process, with $DIR as its working folder, and stays.

    The script starts daemons with `&` and ends once they answer. The host is `ctl`, and n1 to n3
    are on loopback too.
    """

    def __init__(self, setup="", env=None):
        need("ip")
        need_namespaces()
        # Short, for the sake of socket paths.
        self.dir = Path(tempfile.mkdtemp(prefix="ns", dir="/tmp"))
        self.dir.chmod(0o755)
        self.env = {"PATH": PATH, "DIR": str(self.dir), **(env or {})}
        self.env = {name: value.replace("$DIR", str(self.dir)) for name, value in self.env.items()}
        script = f"{PRELUDE}{{\n:\n{setup}\n}} </dev/null\nset +e; touch $DIR/ready; read -r _"
        with (self.dir / "setup.log").open("w") as log:
            self.holder = subprocess.Popen(
                ["unshare", *NAMESPACES, "--fork", "--mount-proc", "--kill-child", "bash", "-c", script],
                cwd=self.dir,
                env={**os.environ, **self.env},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
            )
        try:
            wait_for(lambda: (self.dir / "ready").exists() or self.holder.poll() is not None, self.logs)
            assert self.holder.poll() is None, self.logs()
        except BaseException:
            self.close()
            raise
        self.pid = Path(f"/proc/{self.holder.pid}/task/{self.holder.pid}/children").read_text().split()[0]

    def logs(self):
        files = sorted(self.dir.glob("*.log"))
        return "".join(f"\n--- {file.name}\n{file.read_text(errors='replace')[-2000:]}" for file in files)

    def prefix(self, folder=None):
        """The words before a command that is to run inside, in `folder`."""
        return ["nsenter", "--target", self.pid, *NAMESPACES, "env", "-C", str(folder or self.dir)]

    def run(self, *words, status=0, env=None, stdin="", folder=None):
        """`status` None takes any."""
        result = subprocess.run(
            [*self.prefix(folder), *map(str, words)],
            env={**os.environ, **self.env, **(env or {})},
            input=stdin,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert status in (None, result.returncode), f"exit status {result.returncode}\n{result.stderr}"
        return result

    def braise(self, folder):
        """The real program, running inside."""
        braise = Braise(folder, self.prefix(folder))
        braise.env.update(self.env)
        return braise

    def close(self):
        self.holder.stdin.close()
        try:
            self.holder.wait(timeout=10)
        except subprocess.TimeoutExpired:
            self.holder.kill()
            self.holder.wait()
        shutil.rmtree(self.dir, ignore_errors=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
