"""The viewer's pages and files, without a browser."""

import html
import io
import re
import threading
import time
from datetime import UTC, datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import torch
from tensordict import TensorDict

from tdfs import Index, build_index
from tdfs.viewer import background, distributions, site
from tdfs.viewer.server import make_app
from tests.support.gallery import captioned, images_in, pixels_of, sparse_tar, write_episodes
from tests.support.photos import photo, saved
from tests.support.servers import FileServer
from tests.support.shards import overwrite, write_tar
from tests.support.tools import bytes_read, wait_until

ENDLESS = "(WITH RECURSIVE n(i) AS (SELECT number UNION ALL SELECT i FROM n) SELECT max(i) FROM n)"


def client_of(source):
    client = make_app(Index(source), "my data", "secret").test_client()
    client.get("/static/icon.svg?token=secret")
    return client


def page(client, path, **arguments):
    """Once nothing in it is late, as the script would leave it."""

    def is_ready():
        texts.append(client.get(path, query_string=arguments or None, follow_redirects=True).text)
        return "data-late" not in texts[-1]

    texts = []
    wait_until(is_ready)
    return texts[-1]


def captions(text):
    return list(map(int, re.findall(r"photo number (\d+)", text)))


def link(text, label):
    return html.unescape(re.search(rf'href="([^"]*)"[^>]*aria-label="{label}"', text)[1])


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = captioned(tmp_path_factory.mktemp("photos"))
    write_tar(folder / "s-2.tar", {"7.txt": b"photo number 100", "k5.txt": b"photo number 101"})
    (folder / "s-3.tar").write_bytes((folder / "s-0.tar").read_bytes()[:700])
    with pytest.warns(UserWarning, match="skipped"):
        return build_index(folder, columns={"label": "cls", "wide": "jpg.width"}, on_error="skip")


@pytest.fixture(scope="module")
def client(photos):
    return client_of(photos)


def test_the_overview(client):
    text = re.sub(r"\s+", " ", re.sub(r"<[^>]*>", " ", page(client, "/")))
    for words in ["Samples 102", "tar 3", "txt file 100%", "jpg file 98%", "s-1.tar 50"]:
        assert words in text
    assert "differ from the most common set: 2" in text
    assert "s-3.tar was skipped" in text
    assert "label 2 missing 0 34 " in text


@pytest.mark.slow
def test_each_bar_leads_to_as_many_samples_as_it_says(client):
    pattern = r'href="(/samples\?where[^"]*)" title="[^"]*: ([\d,]+ samples?)"'
    bars = re.findall(pattern, page(client, "/"))
    assert len(bars) > 20
    for address, count in bars:
        assert f"<b>{count}</b>" in page(client, html.unescape(address))


@pytest.mark.slow
def test_pages_hold_every_sample_once_in_order_or_shuffled(client):
    def walk(**state):
        return [n for at in (1, 2, 3) for n in captions(page(client, "/samples", page=at, **state))]

    assert walk() == list(range(102))
    assert sorted(walk(seed=1)) == walk() != walk(seed=1) != walk(seed=2)
    assert captions(page(client, "/samples", page=10**30)) == list(range(96, 102))
    assert captions(page(client, "/samples", page="x")) == list(range(48))


def test_an_address_gives_the_same_view_in_another_run(photos, client):
    state = {"where": "label = 1", "seed": 5}
    shown = captions(page(client, "/samples", **state))
    assert sorted(shown) == list(range(1, 100, 3)) != shown
    assert captions(page(client_of(photos), "/samples", **state)) == shown
    first = page(client, f"/samples/{shown[0]}", at=0, **state)
    assert captions(page(client, link(first, "Next"))) == [shown[1]]


@pytest.mark.parametrize(
    ("to", "found"), [("42", [42]), ("k9", [9]), ("k5", [5, 101]), ("7", [7, 100]), ("102", [])]
)
def test_jumping_to_a_number_or_key(client, to, found):
    text = page(client, "/samples", to=to)
    assert captions(text) == found
    assert ("Where it lies" in text) == (len(found) == 1)
    assert ("No sample has the number or key" in text) == (not found)


@pytest.mark.parametrize(
    ("where", "error"),
    [
        ("nope = 1", "no such column: nope"),
        ("label =", "bad SQL"),
        ("1; DROP TABLE records", "one statement"),
    ],
)
def test_a_bad_condition_has_its_error_in_place(client, where, error):
    text = page(client, "/samples", where=where)
    assert error in text
    assert f'value="{where}"' in text


@pytest.mark.slow
def test_a_slow_query_shows_its_first_page_and_is_stopped(photos, monkeypatch):
    monkeypatch.setattr(site, "QUERY_SECONDS", 2)
    client, where = client_of(photos), f"number < 70 OR {ENDLESS}"
    wait_until(lambda: "64 samples so far" in client.get(f"/samples?where={where}").text)
    assert "stopped, because it ran for more than 2 seconds" in page(
        client, "/samples", where=where
    )


@pytest.mark.slow
def test_a_query_is_stopped_when_its_page_is_left(photos, monkeypatch):
    monkeypatch.setattr(site, "QUERY_SECONDS", 1000)
    monkeypatch.setattr(background, "ABANDONED_SECONDS", 0.5)
    before = set(threading.enumerate())
    assert "so far" in client_of(photos).get("/samples", query_string={"where": ENDLESS}).text
    wait_until(lambda: set(threading.enumerate()) <= before)


@pytest.mark.slow
def test_estimates_stand_in_until_the_counts_come(photos, monkeypatch):
    def held(*arguments):
        go.wait()
        return distributions.exact_distribution(*arguments)

    go, client = threading.Event(), client_of(photos)
    monkeypatch.setattr(distributions, "_SAMPLED", 30)
    monkeypatch.setattr(site, "exact_distribution", held)
    wait_until(lambda: "≈" in client.get("/").text)
    go.set()
    assert "≈" not in page(client, "/")


@pytest.mark.slow
def test_the_last_page_of_ten_million_reads_no_more_than_the_first(folder):
    TensorDict({"n": torch.arange(10**7, dtype=torch.int32)}, [10**7]).save(folder / "a.tdz")
    client = client_of(folder)
    page(client, "/samples", page=2)
    for state, number in [({}, 0), ({"page": 208_334}, 9_999_999), ({"to": "a.tdz/77"}, 77)]:
        before = bytes_read()
        assert re.search(rf">\s*{number}\s*<", page(client, "/samples", **state))
        assert bytes_read() - before < 1 << 20


def test_a_samples_page_and_its_downloads(folder):
    members = {"d/é 1.tif": saved(photo(1500, 90), "tiff"), "d/é 1.jpg": b"bad", "d/é 1.txt": b"hi"}
    client = client_of(write_tar(folder / "a.tar", members))
    text = page(client, "/samples/0")
    assert "not an image" in text
    assert "a.tar/d/é 1.tif" in text
    for name, raw in members.items():
        got = client.get(link(text, f"Download {name[-3:]}"))
        assert got.data == raw
        assert got.headers["Content-Disposition"].endswith(f"''%C3%A9%201.{name[-3:]}")
    full = client.get(re.search(r'class="stage" href="([^"]*)"', text)[1])
    assert (pixels_of(full.data) == np.asarray(photo(1500, 90))).all()


def test_every_one_of_many_fields_can_be_downloaded(folder):
    client = client_of(write_tar(folder / "a.tar", {f"0.f{n}": b"x" for n in range(210)}))
    assert len(set(re.findall(r"files/\d+\?download", page(client, "/samples/0")))) == 210


def test_a_name_that_is_not_utf8(folder):
    client = client_of(write_tar(folder / "a.tar", {"caf\udce9.t\udce9": b"hi"}))
    assert "caf\\udce9" in page(client, "/samples")
    assert "t\\udce9" in page(client, "/")
    assert "caf%E9" in client.get("/samples/0/files/0").headers["Content-Disposition"]


def test_an_index_with_no_samples(folder):
    client = client_of(write_tar(folder / "a.tar", {}))
    assert "There are no samples" in page(client, "/samples")
    assert "Shards" in page(client, "/")


def test_a_range_of_a_huge_video_is_read_from_the_shard(folder):
    size = 2 << 30
    client = client_of(sparse_tar(folder / "a.tar", "0.mp4", b"\0\0\0\x18ftypisom", size, b"end"))
    assert '<video controls preload="metadata" src="/samples/0/files/0"' in page(
        client, "/samples/0"
    )
    before = bytes_read()
    got = client.get("/samples/0/files/0", headers={"Range": f"bytes={size - 4}-"})
    assert (got.status_code, got.data, got.mimetype) == (206, b"\0end", "video/mp4")
    assert got.headers["Content-Range"] == f"bytes {size - 4}-{size - 1}/{size}"
    with client.get("/samples/0/files/0") as whole:
        assert whole.content_length == size
    assert bytes_read() - before < 4 << 20
    assert client.get("/samples/0/files/0", headers={"Range": f"bytes={size}-"}).status_code == 416


@pytest.mark.slow
def test_remote_shards(folder):
    with FileServer(captioned(folder, 6)) as server:
        client = client_of(f"{server.url}/s-{{0..1}}.tar")
        text = page(client, "/samples")
        assert (captions(text), len(images_in(text))) == (list(range(6)), 6)
        assert client.get("/samples/5/files/2", headers={"Range": "bytes=-8"}).data == b"number 5"


def test_a_changed_shard_is_an_error_and_never_other_bytes(folder):
    client = client_of(write_tar(folder / "a.tar", {"0.txt": b"right"}))
    overwrite(folder / "a.tar", 512, b"wrong")
    for got in (page(client, "/samples/0"), client.get("/samples/0/files/0").text):
        assert "has changed" in got
        assert "wrong" not in got


def test_an_episodes_curves_and_frames(folder):
    client = client_of(write_episodes(folder / "a.tdz"))
    assert re.findall(r"(\d+) steps", page(client, "/episodes")) == ["30", "20", "25"]
    text = page(client, "/samples/49/episode")
    assert "Episode 1" in text
    steps = list(map(int, re.findall(r'<figure>\s*<a href="/episodes/1\?step=(\d+)"', text)))
    assert [image[0, 0, 0] - 30 for image in images_in(text)] == [0, *steps]
    assert (steps[0], steps[-1]) == (0, 19)
    assert images_in(page(client, "/episodes/1", step=7))[0][0, 0, 0] == 37
    assert re.findall(r"(\d+) steps", page(client, "/episodes", where="number >= 30")) == [
        "20",
        "25",
    ]
    assert {"Plot from 30 to 49", "Plot from -49 to 49"} <= set(re.findall(r'"(Plot[^"]*)"', text))


def test_a_state_of_39_values_has_a_curve_for_each(folder):
    state = torch.linspace(-4.398, 2, 20 * 39).reshape(20, 39)
    TensorDict({"episode": torch.zeros(20).long(), "state": state}, [20]).save(folder / "a.tdz")
    plot = page(client_of(folder), "/episodes/0").partition("Plot from -4.398 to 2")[2]
    assert plot.partition("</svg>")[0].count("<path") == 39


def test_episodes_are_sorted_by_their_length(folder):
    text = page(client_of(write_episodes(folder / "a.tdz")), "/episodes", sort="-steps")
    assert re.findall(r"(\d+) steps", text) == ["30", "25", "20"]


def test_a_row_leads_back_to_the_step_that_it_was_opened_from(folder):
    done = (torch.arange(20) % 5 == 4).reshape(2, 10)
    TensorDict({"next": {"done": done}}, [2, 10]).save(folder / "a.tdz")
    client = client_of(folder)
    row = re.search(r'href="([^"]*)">in sample 1', page(client, "/episodes/3", step=2))[1]
    assert 'href="/episodes/3?step=2">Its episode' in page(client, html.unescape(row))


def test_the_fields_of_a_table_have_charts_which_a_large_one_offers(folder, monkeypatch):
    days = [datetime(2024, 3, day, tzinfo=UTC) for day in range(1, 21)]
    pq.write_table(pa.table({"when": days, "raw": [b""] * 20}), folder / "a.parquet")
    client, ends = client_of(folder), "<span>2024-03-01</span><span>2024-03-21</span>"
    assert ends in page(client, "/")
    monkeypatch.setattr(site, "_MOST_BYTES_FOR_FIELDS", 0)
    assert ends not in (text := page(client, "/"))
    assert re.findall(r"chart=(\w+)", text) == ["when"]
    assert ends in page(client, "/", chart="when")


def test_the_episodes_of_all_splits(folder):
    for split in ("train", "test"):
        write_episodes(folder / f"{split}.tdz")
    assert len(re.findall(r"\d+ steps", page(client_of(folder), "/episodes"))) == 6


def test_episodes_within_rows_of_many_steps(folder):
    steps = torch.arange(40).reshape(2, 20)
    TensorDict({"next": {"done": steps % 10 == 9}, "n": steps}, [2, 20]).save(folder / "a.tdz")
    text = page(client_of(folder), "/samples/1/episode")
    assert "Episode 2" in text
    assert "Plot from 20 to 29" in text
    assert "<bdi>n</bdi></dt><dd>33" in page(client_of(folder), "/episodes/3", step=3)


@pytest.mark.parametrize(
    "path",
    [
        "/samples/102",
        "/samples/-1",
        "/samples/0/files/3",
        "/samples/0/images/0/0",
        "/episodes",
        "/s-0.tar",
        "/static/../site.py",
        f"/samples/{10**30}/files/0",
    ],
)
def test_only_what_is_in_the_index_is_served(client, path):
    assert client.get(path).status_code == 404


@pytest.mark.parametrize("path", ["/", "/samples/0/files/2", "/static/viewer.js", "/nothing"])
def test_other_hosts_and_sites_are_refused(client, path):
    for headers, status in [
        ({"Host": "other.invalid"}, 400),
        ({"Host": "localhost.other.invalid:8337"}, 400),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "image"}, 403),
        ({"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "iframe"}, 403),
    ]:
        got = client.get(path, headers=headers)
        assert got.status_code == status
        assert "my data" not in got.text


@pytest.mark.parametrize("path", ["/", "/samples", "/samples/0/files/2", "/nothing"])
def test_a_request_without_the_token_is_refused(client, path):
    stranger = client.application.test_client()
    for query in ("", "?token=", "?token=secre", "?token=%C3%A9"):
        got = stranger.get(path + query)
        assert (got.status_code, got.headers.get("Set-Cookie")) == (403, None)
        assert got.text.startswith("Open the whole address")


def test_viewers_on_two_ports_keep_a_cookie_each(client):
    browser = client.application.test_client()
    for port in (1, 2):
        got = browser.get(f"http://localhost:{port}/?token=secret")
        assert got.headers["Set-Cookie"].startswith(f"tdfs-{port}=secret; HttpOnly")


def test_a_link_from_elsewhere_and_a_forwarded_port_work(client):
    headers = {
        "Host": "localhost:9999",
        "Sec-Fetch-Site": "cross-site",
        "Sec-Fetch-Dest": "document",
    }
    assert client.get("/samples?token=secret", headers=headers).status_code == 200


def test_nothing_is_changed(folder):
    def state():
        return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    client, before = client_of(captioned(folder, 4)), state()
    for path in ("/", "/samples", "/samples/0"):
        page(client, path)
        assert client.post(path).status_code == 405
    assert state() == before


@pytest.mark.slow
def test_a_link_to_a_sample_keeps_its_filter_while_the_search_runs(photos, monkeypatch):
    monkeypatch.setattr(site, "QUERY_SECONDS", 2)
    text = client_of(photos).get("/samples/3", query_string={"where": ENDLESS, "at": 1}).text
    assert re.search(r'id="neighbours"[^>]*data-late', text)


def test_a_task_that_failed_is_tried_again(monkeypatch):
    tasks, outcomes = background.Tasks(at_once=1, kept=1), iter([lambda: 1 / 0, lambda: 7])

    def ask():
        return tasks.ask((), lambda _: next(outcomes)()).wait(time.monotonic() + 10)

    assert "division" in ask().error
    monkeypatch.setattr(background, "ERROR_SECONDS", 0)
    assert ask().value == 7


def test_a_key_may_have_spaces_around_it(folder):
    client = client_of(
        write_tar(folder / "a.tar", {" a .txt": b"photo number 1", "a.txt": b"photo number 2"})
    )
    assert [captions(page(client, "/samples", to=key)) for key in (" a ", "a ")] == [[1], [2]]


def test_a_row_with_objects_times_and_a_list_of_images(folder):
    moment, images = (
        datetime(2024, 3, 5, 12, 30, 15, tzinfo=UTC),
        [saved(photo(9, n)) for n in (7, 8)],
    )
    objects = [
        {"box": [n, 1.5, 2, 3], "seen": moment, "cost": Decimal("1" * 31)} for n in range(40)
    ]
    row = {"objects": objects, "images": images, "caption": "a street"}
    pq.write_table(pa.Table.from_pylist([row]), folder / "a.parquet")
    text = page(client := client_of(folder), "/samples/0")
    assert text.count("<td><bdi>2024-03-05 12:30:15+00:00") == text.count("1" * 31) == 40
    assert text.index("<td><bdi>2024") < text.index("images/0") < text.index("a street")
    assert client.get(link(text, "Download images/1")).data == images[1]


def test_a_tile_has_the_caption_and_the_column_that_is_asked_for(folder):
    write_tar(folder / "a.tar", {"k.txt": "猫".encode()})
    table = {"key": ["k"], "license": ["CC BY 4.0"]} | {f"c{n}": [n] for n in range(30)}
    text = page(client_of(Index(folder).attach(table)), "/samples", where="C29 > 0")
    assert re.findall(r'class="caption[^>]*>([^<]*)', text) == ["猫"]
    assert re.search("<dt[^>]*>([^<]*)", text)[1] == "c29"


def test_a_chart_leaves_no_value_out(folder, monkeypatch):
    monkeypatch.setattr(distributions, "_SAMPLED", 20)
    keys = list(map(str, range(400)))
    write_tar(folder / "a.tar", {f"{key}.txt": b"" for key in keys})
    table = {"key": keys, "rare": ["x"] + [None] * 399, "year": [1994 + n / 16 for n in range(400)]}
    client = client_of(Index(folder).attach(table))
    wait_until(lambda: "≈" not in page(client, "/"))
    text = re.sub(r"\s+", " ", re.sub(r"<[^>]*>", " ", page(client, "/")))
    assert re.search(r"rare 399 missing (\(others\)|x) 1 ", text)
    assert re.search(r"year 199\d 20\d\d ", text)


def test_a_mask_and_a_silent_left_channel_are_visible(folder):
    audio = np.stack([np.zeros(800), np.sin(np.arange(800) / 9) / 2], 1)
    soundfile.write(file := io.BytesIO(), audio, 8000, format="WAV")
    mask = saved(np.arange(5, dtype=np.uint8).repeat(8).reshape(5, 8), "png")
    write_tar(folder / "a.tar", {"k.png": mask, "k.wav": file.getvalue()})
    text = page(client_of(folder), "/samples/0")
    assert np.abs(np.diff(images_in(text)[0][:, 0].astype(int), axis=0)).max(1).min() > 40
    assert "Plot from -0.5 to 0.5" in text
    left, right = (re.findall(r" ([\d.]+)", path) for path in re.findall(r' d="(M[^"]*)"', text))
    assert set(left) == {"25.0"}
    assert (min(map(float, right)), max(map(float, right))) == (50, 100)


def test_sorting_splits_jumps_and_a_column_that_comes_later(folder):
    for split, numbers in {"train": (0, 1, 2), "test": (3,)}.items():
        write_tar(folder / f"{split}.tar", {f"k{n}.txt": b"photo number %d" % n for n in numbers})
    client = client_of(folder)
    assert "no such column" in page(client, "/samples", where="score > 0")
    Index(folder).attach({"key": ["k0", "k1", "k2", "k3"], "score": [5, None, 7, 6]})
    assert captions(page(client, "/samples", sort="-score")) == [2, 3, 0, 1]
    assert captions(page(client, "/samples", sort="-key", split="train")) == [2, 1, 0]
    assert captions(page(client, "/samples", sort="score", where="score > 5 -- good")) == [3, 2]
    assert "no such column" in page(client, "/samples", sort="nothing")
    assert [captions(page(client, "/samples", to=to)) for to in ("#0", "k2.txt")] == [[3], [2]]
