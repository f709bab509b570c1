"""The decoder "audio": what soundfile wrote comes back whole, or is an error."""

import io
import struct
import sys
import wave

import numpy as np
import pytest
import soundfile
import torch

from indexer.content import InMemory
from indexer.decoders import audio
from tdfs import DecodeError, IndexedShardDataset, QueryError, TdfsError, build_index
from tests.support.shards import write_tar

NOISE = np.random.default_rng(0).uniform(-0.5, 0.5, (48000, 2)).astype(np.float32)
KINDS = [
    "WAV",
    "WAVEX",
    "RF64",
    "W64",
    "AIFF",
    "AU",
    "CAF",
    "NIST",
    "FLAC",
    "OGG",
    "OGG OPUS",
    "MP3",
]


def encoded(kind, frames=NOISE, **options):
    container, _, subtype = kind.partition(" ")
    file = io.BytesIO()
    soundfile.write(file, frames, 16000, subtype or None, format=container, **options)
    return file.getvalue()


def read(raw):
    return audio.read_audio(raw)[0]


@pytest.mark.parametrize("kind", [*KINDS, "WAV FLOAT", "WAV ULAW", "WAV GSM610", "WAV PCM_U8"])
def test_a_whole_sound(kind):
    raw = encoded(kind, NOISE[:, 0] if "GSM" in kind else NOISE)
    expected, rate = soundfile.read(io.BytesIO(raw), dtype="float32")
    assert np.allclose(read(raw), expected, atol=1e-6)
    assert audio.read_audio(raw)[1] == rate == 16000
    assert audio.duration(InMemory(raw)) == 3


@pytest.mark.parametrize("kind", KINDS)
def test_a_cut_sound_is_never_a_shorter_one(kind):
    raw = encoded(kind)
    pages = [at for at in range(1, len(raw)) if kind[0] == "O" and raw.startswith(b"OggS", at)]
    for end in [0, 30, len(raw) // 2, len(raw) - 400, len(raw) - 3, *pages]:
        with pytest.raises(ValueError, match="sound"):
            read(raw[:end])


@pytest.mark.parametrize("kind", ["FLAC", "OGG", "OGG OPUS", "MP3"])
@pytest.mark.parametrize("place", [0.2, 0.5, 0.9])
def test_a_hole_in_a_compressed_sound(kind, place):
    raw = encoded(kind)
    at = int(place * len(raw))
    with pytest.raises(ValueError, match="sound"):
        read(raw[:at] + bytes(600) + raw[at + 600 :])


def test_ogg_files_that_were_joined():
    with pytest.raises(ValueError, match="several Ogg streams"):
        read(encoded("OGG") + encoded("OGG"))


def test_an_mp3_with_no_xing_header():
    raw = encoded("MP3", bitrate_mode="CONSTANT", compression_level=0.5)
    bare = raw[raw.index(raw[:2], 100) :]
    assert b"Info" not in bare[:60]
    frames = read(bare + b"TAG" + bytes(125))
    assert 48000 <= len(frames) == 16000 * audio.duration(InMemory(bare)) < 51000
    with pytest.raises(ValueError, match="cut short"):
        read(bare[:-50])


@pytest.mark.parametrize("size", [0xFFFFFFFF, 0x7FFFF000])
def test_a_wav_that_was_written_to_a_pipe(size):
    raw = encoded("WAV")
    assert len(read(raw[:40] + struct.pack("<I", size) + raw[44:])) == 48000


def test_a_wav_whose_header_was_never_finished():
    raw = encoded("WAV")
    with pytest.raises(ValueError, match="never finished"):
        read(raw[:4] + struct.pack("<I", 36) + raw[8:40] + bytes(4) + raw[44:])
    assert read(encoded("WAV", NOISE[:0])).shape == (0, 2)


def pcm(values, rate, channels=1):
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((channels, 2, rate, 0, "NONE", ""))
        writer.writeframes(np.array(values, "<i2").tobytes())
    return file.getvalue()


@pytest.mark.parametrize("as_dict", [False, True])
def test_a_dataset_gives_frames_and_their_rate(as_dict, tmp_path):
    files = [pcm([16384, -32768], 8000), pcm([8192], 44100), pcm([0, 16384], 8000, channels=2)]
    members = {f"{n}.wav": raw for n, raw in enumerate([*files, files[0][:-1]])}
    tar = write_tar(tmp_path / "a.tar", members)
    dataset = IndexedShardDataset(tar, decode={"wav": "audio"}, as_dict=as_dict)
    assert (dataset[2]["wav"].tolist(), dataset[2]["wav_rate"]) == ([[0, 0.5]], 8000)
    batch = dataset.padded(wav=0.0)[[0, 1]]
    assert (batch["wav"].dtype, batch["wav"].tolist()) == (torch.float32, [[0.5, -1], [0.25, 0]])
    assert (batch["wav_rate"].tolist(), batch["wav_length"].tolist()) == ([8000, 44100], [2, 1])
    with pytest.raises(DecodeError, match=r"sample '3', field 'wav'.*cut short"):
        dataset[3]


def test_a_rate_lies_beside_its_sound_and_hides_nothing(tmp_path):
    tar = write_tar(tmp_path / "a.tar", {"k.left.wav": pcm([0], 8000), "k.left.wav_rate": b"1"})
    options = {"decode": {"wav": "audio"}, "nested": True}
    assert IndexedShardDataset(tar, fields=["left.wav"], **options)[0]["left", "wav_rate"] == 8000
    with pytest.raises(QueryError, match="hide the field 'left/wav_rate'"):
        IndexedShardDataset(tar, **options)


def test_a_missing_extra_is_named_and_is_no_bad_sample(tmp_path, monkeypatch):
    tar = write_tar(tmp_path / "a.tar", {"a.wav": encoded("WAV")})
    monkeypatch.setitem(sys.modules, "soundfile", None)
    with pytest.raises(TdfsError, match=r"tdfs\[audio\]") as caught:
        IndexedShardDataset(tar, decode={"wav": "audio"})
    assert not isinstance(caught.value, DecodeError)
    with pytest.raises(TdfsError, match=r"tdfs\[audio\]"):
        build_index(tar, columns={"seconds": "wav.duration"}, on_error="skip")
