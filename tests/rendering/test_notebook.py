"""`_repr_html_`, on every kind of view."""

import random
import re

import numpy as np
import pytest
import torch

from tdfs import ImageDecoder, IndexedShardDataset, build_index, mix
from tests.support.gallery import MARKUP, captioned, images_in, sparse_tar, wav, write_episodes
from tests.support.photos import photo, ruler, saved
from tests.support.shards import write_tar
from tests.support.tools import bytes_read, python


def fields_in(html):
    return re.findall(r"<li><b><bdi>(.*?)</bdi>", html)


@pytest.fixture
def photos(folder):
    return IndexedShardDataset(build_index(captioned(folder, 10), columns={"wide": "jpg.width"}))


def test_the_fields_and_the_first_samples(photos):
    html = photos._repr_html_()
    assert "10 samples" in html
    assert sorted(fields_in(html)) == ["cls", "jpg", "txt"]
    assert re.findall(r"photo number (\d+)", html) == ["0", "1", "2", "3"]
    assert re.findall(r">wide</dt><dd>\s*(\d+)", html) == ["40", "41", "42", "43"]
    assert (images_in(html)[1] == photos[1]["jpg"].permute(1, 2, 0).numpy()).all()


@pytest.mark.parametrize(
    ("view", "fields", "images"),
    [
        (lambda ds: ds.where("wide > 47"), "cls jpg txt", 2),
        (lambda ds: ds.where("wide < 0"), "cls jpg txt", 0),
        (lambda ds: ds.map(lambda s: {"half": s["jpg"] / 2}), "half", 4),
        (lambda ds: ds.map(lambda s: s["jpg"].bfloat16()), "value", 4),
        (lambda ds: ds.map(lambda s: (object(), torch.eye(2).to_sparse(), None)), "0 1 2", 0),
        (lambda ds: ds.to_tuple("jpg", "cls"), "0 1", 4),
        (lambda ds: ds.rename(image="jpg", keep=False), "image", 4),
        (lambda ds: ds.padded(jpg=0), "cls jpg jpg_length txt", 4),
        (lambda ds: ds.on_error("skip").with_columns("wide"), "cls jpg txt wide", 4),
        (lambda ds: ds.join(ds.index, prefix="b_"), "b_cls b_jpg b_txt cls jpg txt", 8),
        (lambda ds: mix([ds.to_tuple("txt"), [("plain",)] * 10]), "0", 0),
        (lambda ds: IndexedShardDataset(ds.index, as_dict=True), "cls jpg txt", 4),
        (lambda ds: IndexedShardDataset(ds.index, decode="pil"), "cls jpg txt", 4),
        (lambda ds: IndexedShardDataset(ds.index, decode=False), "cls jpg txt", 4),
        (lambda ds: IndexedShardDataset(ds.index, fields=["cls"]), "cls", 0),
    ],
)
def test_any_view(photos, view, fields, images):
    html = view(photos)._repr_html_()
    assert (sorted(fields_in(html)), len(images_in(html))) == (fields.split(), images)
    assert 'class="error"' not in html


def test_a_tiny_photo_is_an_image_and_so_is_its_mask(folder):
    classes = np.arange(100, dtype=np.uint8).reshape(10, 10) % 5
    write_tar(folder / "a.tar", {"k.jpg": saved(photo(8, 6)), "k.mask.png": saved(classes, "png")})
    image, mask = images_in(IndexedShardDataset(folder)._repr_html_())
    assert image.shape == (6, 8, 3)
    assert (mask.min(), mask.max(), len(np.unique(mask))) == (0, 255, 5)


def test_episodes_and_slices_have_frames_and_curves(folder):
    episodes = IndexedShardDataset(write_episodes(folder / "a.tdz")).episodes()
    html = episodes._repr_html_()
    assert re.findall(r"(\d+) steps", html) == ["30", "20", "25"]
    assert [image[0, 0, 0] for image in images_in(html)] == [0, 30, 50]
    assert html.count("<svg") == 9
    assert "uint8 [10, 3, 16, 16]" in episodes.slices(10)._repr_html_()


def test_a_field_of_later_samples_is_listed_and_audio_plays(folder):
    members = {f"{n}.wav": wav(1) for n in range(9)} | {"9.rare": b""}
    html = IndexedShardDataset(write_tar(folder / "a.tar", members))._repr_html_()
    assert fields_in(html) == ["wav", "rare"]
    assert html.count('src="data:audio/wav') == 4


def test_errors_and_markup_are_text(folder):
    members = {"0.png": b"bad", "0.txt": MARKUP.encode(), "<b>.png": saved(ruler(), "png")}
    dataset = IndexedShardDataset(write_tar(folder / "a.tar", members))
    html = dataset.map(lambda _: {}[MARKUP])._repr_html_()
    assert "not an image" in html
    assert "KeyError" in html
    assert "&lt;b&gt;" in html
    assert "<script" not in html
    (folder / "a.tar").unlink()
    dataset.index.close()
    assert "Restore the shard" in dataset._repr_html_()


def test_it_never_raises(photos):
    class Broken(IndexedShardDataset):
        def __len__(self):
            raise RuntimeError

    assert Broken(photos.index)._repr_html_() is None


def test_it_reads_four_samples_and_leaves_random_states_alone(photos):
    def draw(_=None):
        drawn.append((random.random(), np.random.rand(), torch.rand(()).item()))
        return drawn[-1]

    def seed():
        random.seed(0), np.random.seed(0), torch.manual_seed(0)

    drawn, crops = [], {"jpg": ImageDecoder(8, crop="random")}
    seed()
    expected = draw()
    seed()
    assert IndexedShardDataset(photos.index, decode=crops).map(draw)._repr_html_()
    assert len(drawn) == 1 + 4
    assert draw() == expected


@pytest.mark.parametrize("side", ["alone", "mixed", "joined"])
def test_a_heavy_sample_is_shown_as_it_is_stored(tmp_path, side):
    heavy = IndexedShardDataset(sparse_tar(tmp_path / "a.tar", "0.mp4", b"", 2 << 30))
    light = IndexedShardDataset(write_tar(tmp_path / "b.tar", {"0.cls": b"1"}))
    view = {"alone": heavy.map(dict), "mixed": mix([heavy]), "joined": light.join(heavy)}[side]
    before = bytes_read()
    assert "shown as it is stored" in view._repr_html_()
    assert bytes_read() - before < 20 << 20


def test_a_heavy_episode_is_shown_from_some_of_its_steps(folder, monkeypatch):
    monkeypatch.setattr("tdfs.dataset.notebook.MOST_READ_BYTES", 28 * 3 * 16 * 16)
    html = IndexedShardDataset(write_episodes(folder / "a.tdz")).episodes()._repr_html_()
    assert html.count("shown as it is stored") == 1
    assert [image[0, 0, 0] for image in images_in(html)] == [0, 30, 50]


@pytest.mark.slow
def test_it_needs_no_extra(photos):
    code = """
        import sys, tdfs
        sys.modules["flask"] = sys.modules["werkzeug"] = None
        print(tdfs.IndexedShardDataset(sys.argv[1])._repr_html_())
    """
    assert len(images_in(python(code, photos.index.path))) == 4
