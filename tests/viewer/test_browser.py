"""The viewer as people use it, in one headless Chromium."""

import re
import shutil
import threading
from contextlib import ExitStack, contextmanager
from functools import cache

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from indexer.storage.cache import Cache
from tdfs import Index, IndexedShardDataset, build_index
from tdfs.viewer.server import listen
from tests.support import hub
from tests.support.gallery import MARKUP, captioned, npy, pixels_of, wav, write_episodes
from tests.support.photos import photo, saved
from tests.support.s3 import Bucket
from tests.support.servers import FileServer
from tests.support.shards import write_tar
from tests.support.tools import FIXTURES, unavailable

pytestmark = pytest.mark.slow
expect.set_options(timeout=30_000)

everywhere = pytest.mark.parametrize("place", ["disk", "s3", "hub"])

COLUMNS = {
    "photos": {"label": "cls", "wide": "jpg.width"},
    "kinds": {"caption": "txt"},
    "steps": {},
}
SCRIPT = b"<script>window.ran = 1</script>"


@contextmanager
def serving(index):
    server, address = listen(index, "shards", 0)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield address
    finally:
        server.shutdown()


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium")):
        unavailable("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    photos, kinds, steps = map(tmp_path_factory.mktemp, ["photos", "kinds", "steps"])
    name = MARKUP.replace("/", "").replace(".", "")
    members = {
        "media.wav": wav(60),
        "media.webm": (FIXTURES / "colours.webm").read_bytes(),
        "images.jpg": saved(photo(1600, 900)),
        "images.tif": saved(photo(300, 200), "tiff"),
        "images.png": saved(np.arange(400, dtype=np.uint16).reshape(20, 20), "png"),
        "images.npy": npy(np.random.default_rng(0).random((200, 300))),
        f"{name}.txt": MARKUP.encode(),
        f"{name}.html": SCRIPT,
        f"{name}.svg": b'<svg xmlns="http://www.w3.org/2000/svg">%s</svg>' % SCRIPT,
        f"{name}.gif": b"GIF89a" + SCRIPT,
        f"{name}.{name}": b"",
    }
    write_tar(kinds / f"{name}.tar", members)
    write_episodes(steps / "a.tdz")
    return {"photos": captioned(photos), "kinds": kinds, "steps": steps}


@pytest.fixture
def place():
    return "disk"


@pytest.fixture
def index_of(folders, place, request, tmp_path):
    def index_of(name):
        source = folders[name]
        if place == "s3":
            request.getfixturevalue("s3")
            (bucket := Bucket()).upload(source)
            source = f"{bucket.url}/set/"
        elif place == "hub":
            request.getfixturevalue("hub").push(source)
            source = hub.URL
        return build_index(source, output=tmp_path / f"{name}.sqlite", columns=COLUMNS[name])

    return index_of


@pytest.fixture
def root_of(index_of, page):
    with ExitStack() as stack:
        yield cache(lambda name: admitted(page, stack.enter_context(serving(index_of(name)))))


def admitted(page, address):
    """The site's root, once the browser has its cookie."""
    assert page.request.get(address.replace("/?", "/static/icon.svg?")).ok
    return address.partition("/?")[0]


@pytest.fixture
def page(browser):
    """It fails the test if a script fails, or if anything is asked of another machine."""
    page, faults = browser.new_page(viewport={"width": 1100, "height": 800}), []
    own = re.compile(r"data:|http://127\.0\.0\.1:")
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda request: own.match(request.url) or faults.append(request.url))
    yield page
    page.close()
    assert faults == []


def visit(page, address=None):
    page.goto(address) if address else page.wait_for_load_state()
    expect(page.locator("[data-late]")).to_have_count(0)


def press(page, key, address):
    page.keyboard.press(key)
    page.wait_for_url(re.compile(address))


@everywhere
def test_clicking_a_bar_filters(page, root_of):
    visit(page, root_of("photos"))
    page.get_by_role("link", name="wide >= 50 AND wide < 55").click()
    expect(page.locator(".caption")).to_have_text([f"photo number {n}" for n in range(10, 15)])
    page.go_back()
    page.get_by_title("label = 2").click()
    expect(page.get_by_role("status")).to_contain_text("33 samples")
    expect(page.get_by_label("where")).to_have_value("label = 2")


@everywhere
def test_everything_works_from_the_keyboard(page, root_of):
    visit(page, root_of("photos"))
    press(page, "s", "samples$")
    press(page, "n", "page=2")
    page.keyboard.press("/")
    page.keyboard.type("nope")
    press(page, "Enter", "where=nope")
    expect(page.locator("#problem")).to_contain_text("no such column: nope")
    expect(page.get_by_label("where")).to_be_focused()
    page.keyboard.press("Control+a")
    page.keyboard.type("label = 1")
    press(page, "Enter", "where=label")
    visit(page)
    for key in ("ArrowRight", "ArrowRight", "ArrowDown"):  # there are five cards in a row
        page.keyboard.press(key)
    press(page, "Enter", r"samples/19\?")
    press(page, "ArrowRight", r"samples/22\?")
    press(page, "u", "#card-7")
    expect(page.locator("#card-7 a")).to_be_focused()
    press(page, "r", "where=label.*seed=")
    page.keyboard.press("g")
    page.keyboard.type("k77")
    press(page, "Enter", "samples/77$")


def test_a_stalled_store_is_named_and_its_cards_fill_in_and_disturb_no_typing(page, folders):
    go = threading.Event()
    with FileServer(folders["kinds"]) as store, serving(Index(f"{store.url}/")) as address:
        Cache().clear()
        store.before_get = lambda: go.wait(30)
        page.clock.install()
        page.goto(address.replace("/?", "/samples?"))
        expect(page.locator(".skeleton")).to_have_count(3)
        page.get_by_label("where").fill("half a condi")
        page.clock.fast_forward("00:10")
        expect(page.get_by_text("may have stalled")).to_be_visible()
        go.set()
        visit(page)
        expect(page.get_by_text("may have stalled")).to_be_hidden()
        expect(page.locator(".skeleton")).to_have_count(0)
        expect(page.locator("audio")).to_have_js_property("duration", 60)
        expect(page.get_by_label("where")).to_be_focused()


@everywhere
def test_audio_and_video_play_and_seek(page, root_of):
    seek = """async (player, seconds) => {
        player.muted = true;
        await player.play();
        player.pause();
        player.currentTime = seconds;
        await new Promise((resume) => (player.onseeked = resume));
        return player.currentTime;
    }"""
    visit(page, f"{root_of('kinds')}/samples/0")
    assert page.locator("audio").evaluate(seek, 55) == 55
    assert page.locator("video").evaluate(seek, 2.2) == pytest.approx(2.2)
    assert pixels_of(page.locator("video").screenshot())[40, 300, :3].argmax() == 2  # it ends blue
    audio = page.locator("audio")
    audio.evaluate("player => { player.onplay = () => (player.title = 'playing'); }")
    audio.click(position={"x": 24, "y": 20})  # its Play button
    expect(audio).to_have_attribute("title", "playing")
    press(page, "n", "samples/1")


@everywhere
def test_every_image_is_shown_and_downloads(page, root_of):
    visit(page, f"{root_of('kinds')}/samples/1")
    sizes = (
        "images => Promise.all(images.map((i) => i.decode().then(() => [i.alt, i.naturalWidth])))"
    )
    widths = dict(page.locator("main img").evaluate_all(sizes))
    assert widths == {"jpg": 1600, "tif": 300, "png": 20, "npy": 300}
    with page.expect_download() as download:
        page.get_by_label("Download tif").click()
    assert download.value.suggested_filename == "images.tif"
    assert download.value.path().read_bytes() == saved(photo(300, 200), "tiff")
    page.get_by_alt_text("jpg").click()
    page.wait_for_url(re.compile("files"))
    expect(page.locator("img")).to_have_js_property("naturalWidth", 1600)


def test_text_stays_text_and_no_member_runs(page, root_of, index_of):
    for path in ("/", "/samples", "/samples/2"):
        visit(page, root_of("kinds") + path)
        expect(page.locator("main")).to_contain_text(MARKUP)
        assert page.locator("main script, main [onerror]").count() == 0
    for part in range(5):
        headers = page.request.get(f"{root_of('kinds')}/samples/2/files/{part}").headers
        assert headers["content-type"] in ("application/octet-stream", "image/gif")
        assert headers["content-security-policy"].endswith("sandbox")
        assert headers["x-content-type-options"] == "nosniff"
    page.goto("about:blank")  # a notebook has no policy to fall back on
    page.set_content(IndexedShardDataset(index_of("kinds"))._repr_html_())
    expect(page.locator(".caption")).to_have_text(MARKUP)
    assert page.evaluate("window.ran") is None


def test_another_site_can_neither_read_nor_embed(page, root_of, tmp_path):
    (tmp_path / "page.html").write_text("<!doctype html><body>")
    attempt = """async (site) => {
        const image = Object.assign(new Image(), { src: `${site}/samples/0/files/1` });
        const frame = Object.assign(document.createElement("iframe"), { src: `${site}/samples/0` });
        await new Promise((resume) => { frame.onload = resume; document.body.append(frame); });
        const tries = [image.decode(), fetch(site), fetch(site, { mode: "no-cors" })];
        return (await Promise.allSettled(tries)).map((outcome) => outcome.status);
    }"""
    with FileServer(tmp_path) as other:
        page.goto(f"{other.url}/page.html")
        assert page.evaluate(attempt, root_of("photos")) == ["rejected"] * 3
        assert "photo number" not in page.frames[1].content()
    page.goto(root_of("photos"))
    assert page.evaluate(attempt, root_of("photos")) == ["fulfilled"] * 3


@pytest.mark.parametrize(("scheme", "is_dark"), [("light", False), ("dark", True)])
def test_light_and_dark_in_a_narrow_window(page, root_of, scheme, is_dark):
    complaints = []
    page.on("console", lambda message: complaints.append(message.text))
    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size({"width": 340, "height": 600})
    for name, path in [
        ("kinds", "/"),
        ("photos", "/samples"),
        ("kinds", "/samples/2"),
        ("steps", "/episodes/1"),
    ]:
        visit(page, root_of(name) + path)
        assert page.evaluate("document.documentElement.scrollWidth") <= 340
    assert (np.median(pixels_of(page.screenshot())) < 100) == is_dark
    assert complaints == []  # such as of a style that the policy blocks


@everywhere
def test_the_slider_steps_through_an_episode(page, root_of):
    visit(page, root_of("steps") + "/episodes/1")
    page.get_by_role("slider").focus()
    for _ in range(5):
        page.keyboard.press("ArrowRight")
    expect(page.locator("#now")).to_contain_text("in sample 35")
    assert page.url.endswith("step=5")
    press(page, "n", "episodes/2")


def test_audio_that_the_browser_cannot_play_says_so(page, folder):
    write_tar(folder / "a.tar", {"k.aac": bytes(range(256))})
    with serving(Index(folder)) as address:
        visit(page, admitted(page, address) + "/samples/0")
        expect(page.get_by_text("cannot play it")).to_be_visible()
