"""`tdfs show`, and `tdfs serve` as a command."""

import re
import signal
import socket
import subprocess
import sys
from urllib.request import HTTPCookieProcessor, ProxyHandler, build_opener

import numpy as np
import pytest
from click.testing import CliRunner

from tdfs import QueryError, SampleKeyError, TdfsError, build_index
from tdfs.cli import app
from tests.support.gallery import captioned, npy
from tests.support.shards import write_tar
from tests.support.tools import python


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_show_prints_each_kind_readably(folder):
    members = {"a.txt": b"one\n\x1b[2Jtwo\n", "a.json": b'{"b": "x  y"}', "a.png": b"no"}
    write_tar(folder / "s.tar", members | {"a.npy": npy(np.arange(3, dtype=np.int8))})
    build_index(folder, columns={"b": "json.b"})
    assert invoke("show", folder).stdout.splitlines() == [
        "sample 0: a (s.tar, row 0)",
        "  png         error: not an image, or of a kind that Pillow does not read "
        "(it starts with b'no')",
        '  json        { "b": "x  y" }',
        "  npy         int8 [3] = [0 1 2]",
        "  txt         one",
        "              \\x1b[2Jtwo",
        "  b (column)  x  y",
    ]


@pytest.mark.parametrize(
    ("arguments", "numbers", "said"),
    [
        ([], [0, 1, 2, 3, 4], "first 5 of 20 samples"),
        (["7", "k2", "--", "-1"], [7, 2, 19], ""),
        (["--where", "number % 2"], [1, 3, 5, 7, 9], "first 5 of 10 samples"),
        (["3", "4", "--where", "number % 2"], [3], ""),
        (["--where", "0"], [], "No sample meets"),
    ],
)
def test_show_chooses_samples(folder, arguments, numbers, said):
    done = invoke("show", captioned(folder, 20), *arguments)
    assert list(map(int, re.findall(r"photo number (\d+)", done.stdout))) == numbers
    assert said in done.stderr if said else not done.stderr


def test_show_tells_numbers_from_keys_and_names_what_is_not_there(folder):
    write_tar(folder / "s.tar", {"1.txt": b"first", "0.txt": b"second"})
    assert "second" in invoke("show", folder, "1").stdout
    assert "first" in invoke("show", folder, "1", "--key").stdout
    with pytest.raises(SampleKeyError, match="'2', and there are only 2 samples"):
        invoke("show", folder, "2")
    with pytest.raises(QueryError, match="no such column: nope"):
        invoke("show", folder, "--where", "nope")


@pytest.mark.slow
def test_show_loads_nothing_heavy(folder):
    code = """
        import sys
        from tdfs.cli import app
        app(["show", sys.argv[1]], standalone_mode=False)
        print([name for name in ("torch", "flask", "jinja2", "pandas") if name in sys.modules])
    """
    assert python(code, captioned(folder, 2)).endswith("photo number 1\n[]\n")


@pytest.mark.slow
def test_serve_prints_its_address_and_ctrl_c_ends_it_during_a_query(folder):
    command = [sys.executable, "-m", "tdfs", "serve", captioned(folder, 2), "--port", "0"]
    endless = "(WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT count(*) FROM n)"
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as server:
        try:
            address = server.stdout.readline().decode().strip()
            assert re.fullmatch(r"http://127\.0\.0\.1:\d+/\?token=\w{48}", address)
            get = build_opener(ProxyHandler({}), HTTPCookieProcessor).open
            get(address).close()
            address = address.partition("?")[0]
            assert b"2 samples" in get(f"{address}samples").read()
            assert b"so far" in get(f"{address}samples?where={endless.replace(' ', '+')}").read()
            server.send_signal(signal.SIGINT)
            assert server.wait(8) == 0
            assert len(server.stderr.readlines()) == 1
        finally:
            server.kill()


def test_serve_names_a_port_that_is_taken(samples, folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(TdfsError, match=f"port {port}: Address already in use"):
            invoke("serve", folder, "--port", port)


def test_serve_names_its_extra(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "flask", None)
    with pytest.raises(TdfsError, match=r"tdfs\[viewer\]"):
        invoke("serve", folder)
