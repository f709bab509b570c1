import multiprocessing
import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.support import shards
from tests.support.hub import Hub
from tests.support.mounts import mounts_below
from tests.support.s3 import SECRET
from tests.support.tools import run, tdfs, unavailable

torch.set_num_threads(1)
# A shell starts background jobs with Ctrl-C ignored, and the programs under test would inherit it.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_make_parametrize_id(val, argname):
    """File contents make unreadable names, and some differ from run to run."""
    return argname if isinstance(val, bytes) else None


@pytest.fixture(scope="session", autouse=True)
def cache_of_shared_fixtures(tmp_path_factory):
    """They are set up before a test has its own cache, and must not write into the user's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TDFS_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("TDFS_CACHE_SIZE", raising=False)
        yield


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("TDFS_CACHE_DIR", str(folder))
    return folder


@pytest.fixture
def new_folder(tmp_path):
    """For property tests, whose examples share one `tmp_path`."""
    return lambda: Path(tempfile.mkdtemp(dir=tmp_path))


@pytest.fixture
def folder(tmp_path):
    path = tmp_path / "shards"
    path.mkdir()
    return path


@pytest.fixture
def samples(folder):
    """Fills `folder` with three tars of ten samples."""
    return shards.numbered_tars(folder, 3, 10)


@pytest.fixture
def mountpoint(tmp_path):
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        unavailable("/dev/fuse cannot be used")
    if not any(map(shutil.which, ["fusermount3", "fusermount"])):
        unavailable("FUSE is not installed")
    yield tmp_path / "mnt"
    for point in mounts_below(tmp_path):
        tdfs("unmount", "--lazy", point)


@pytest.fixture
def small_disk(tmp_path):
    """One mebibyte."""
    disk = tmp_path / "disk"
    disk.mkdir()
    mounted = run("mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", disk, check=False)
    if mounted.returncode:
        unavailable(f"cannot mount a tmpfs: {mounted.stderr.decode()}")
    yield disk
    run("umount", "--lazy", disk)


@pytest.fixture
def corpus():
    if not os.environ.get("TDFS_CORPUS"):
        pytest.skip("TDFS_CORPUS is not set")
    return Path(os.environ["TDFS_CORPUS"])


@pytest.fixture
def public_data():
    if not os.environ.get("TDFS_PUBLISHED"):
        pytest.skip("TDFS_PUBLISHED is not set")
    return Path(os.environ["TDFS_PUBLISHED"])


@pytest.fixture(autouse=True)
def workers_fork():
    """Importing torchrl makes the whole process spawn, and tests hand lambdas to workers."""
    multiprocessing.set_start_method("fork", force=True)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Nothing may reach the real Hub, or find the token of whoever runs the tests."""
    with Hub(tmp_path / "hub") as running:
        monkeypatch.setenv("HF_ENDPOINT", running.site.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        from huggingface_hub import constants  # which an earlier test may have imported

        monkeypatch.setattr(constants, "ENDPOINT", running.site.url)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "home" / "token"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield running


@pytest.fixture(scope="session")
def endpoint():
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()


@pytest.fixture
def s3(endpoint, monkeypatch):
    """S3 is moto, on loopback."""
    settings = {
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": endpoint,
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
