import time

import pytest


@pytest.fixture
def wait(monkeypatch):
    """Puts the clock forward by some seconds, so that the files on disk are that much older."""

    def forward(seconds):
        now = time.time
        monkeypatch.setattr(time, "time", lambda: now() + seconds)

    return forward
