"""Programs that tests run."""

import os
import shutil
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

TOP = Path(__file__).parents[2]
FIXTURES = TOP / "tests" / "fixtures"


def unavailable(reason):
    """CI must have everything, so there a skip is a failure."""
    if os.environ.get("CI"):
        pytest.fail(f"would be skipped: {reason}")
    pytest.skip(reason)


def run(program, *arguments, check=True, **options):
    if not shutil.which(program):
        unavailable(f"{program} is not installed")
    command = [program, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, check=False, **options)
    assert not check or done.returncode == 0, (done.stdout + done.stderr).decode(errors="replace")
    return done


def tdfs(*arguments, status=0, **options):
    """Runs the command line. The result has `out` and `err` as text."""
    done = run(sys.executable, "-m", "tdfs", *arguments, check=False, **options)
    done.out, done.err = (s.decode(errors="surrogateescape") for s in (done.stdout, done.stderr))
    assert done.returncode == status, done.out + done.err
    assert "Traceback" not in done.err
    return done


def python(code, *arguments, **options):
    return run(sys.executable, "-c", textwrap.dedent(code), *arguments, **options).stdout.decode()


def torchrun(processes, code, folder, *arguments, check=True):
    script = folder / "job.py"
    script.write_text(textwrap.dedent(code))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = [f"--nproc-per-node={processes}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    paths = os.pathsep.join(map(str, [TOP, TOP / "docs" / "examples"]))
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": paths}
    command = [sys.executable, "-m", "torch.distributed.run", *launch, script, *arguments]
    return run(*command, cwd=folder, env=env, check=check)


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


def bytes_read():
    with open("/proc/self/io") as counters:
        return int(counters.readline().split()[1])
