"""The decoder "audio": what soundfile wrote comes back whole, or is an error."""

import io
import struct
import sys
import wave
from types import SimpleNamespace

import av
import numpy as np
import pytest
import soundfile
import torch

from indexer.content import InMemory
from indexer.decoders import audio
from tdfs import AudioDecoder, DecodeError, IndexedShardDataset, QueryError, TdfsError, build_index
from tests.support.shards import write_tar
from tests.support.videos import video_bytes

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


def piped(container, codec, rate=16000):
    """As ffmpeg writes to a pipe, where it cannot go back to state a length."""
    chunks = []
    with av.open(SimpleNamespace(write=chunks.append), "w", container) as output:
        stream = output.add_stream(codec, rate, layout="stereo")
        frame = av.AudioFrame.from_ndarray(NOISE.reshape(1, -1), "flt", "stereo")
        frame.rate = rate
        output.mux(stream.encode(frame) + stream.encode(None))
    return b"".join(chunks)


SUBTYPES = ["FLOAT", "DOUBLE", "ULAW", "ALAW", "GSM610", "PCM_U8", "PCM_24", "PCM_32"]
OTHERS = ["FLAC PCM_24", "FLAC PCM_S8", "AIFF PCM_S8", "AIFF FLOAT", "CAF ALAC_16"]


@pytest.mark.parametrize("kind", [*KINDS, *OTHERS, *(f"WAV {name}" for name in SUBTYPES)])
def test_a_whole_sound(kind):
    tone = np.sin(np.arange(48000)[:, None] / [9, 14]) / 2
    raw = encoded(kind, tone[:, 0] if "GSM" in kind else tone)
    expected, rate = soundfile.read(io.BytesIO(raw), dtype="float32")
    error = {"OGG": 1e-5, "MP3": 1e-4, "OGG OPUS": 0.1}.get(kind, 0)
    np.testing.assert_allclose(read(raw), expected, rtol=0, atol=error)
    assert audio.read_audio(raw)[1] == rate == 16000
    assert audio.duration(InMemory(raw)) == 3


@pytest.mark.parametrize("length", [100, 16000, 48000])
def test_vorbis_that_fits_in_one_page(length):
    raw = encoded("OGG", np.sin(np.arange(length) / 10) / 2)
    np.testing.assert_allclose(read(raw), soundfile.read(io.BytesIO(raw))[0], rtol=0, atol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_a_cut_sound_is_never_a_shorter_one(kind):
    raw = encoded(kind)
    pages = [at for at in range(1, len(raw)) if kind[0] == "O" and raw.startswith(b"OggS", at)]
    for end in [0, 30, len(raw) // 2, len(raw) - 400, len(raw) - 3, *pages]:
        with pytest.raises(ValueError, match="audio"):
            read(raw[:end])


@pytest.mark.parametrize("kind", ["FLAC", "OGG", "OGG OPUS", "MP3"])
@pytest.mark.parametrize("place", [0.2, 0.5, 0.9])
def test_a_hole_in_a_compressed_sound(kind, place):
    raw = encoded(kind)
    at = int(place * len(raw))
    with pytest.raises(ValueError, match="audio"):
        read(raw[:at] + bytes(600) + raw[at + 600 :])


@pytest.mark.parametrize(("kind", "channels"), [("WAV", 3), ("WAVEX", 6), ("FLAC", 8), ("WAV", 70)])
def test_channels_keep_their_order(kind, channels):
    raw = encoded(kind, NOISE.ravel()[: 100 * channels].reshape(100, channels))
    assert np.array_equal(read(raw), soundfile.read(io.BytesIO(raw), dtype="float32")[0])


@pytest.mark.parametrize("between", [b"", b"TAG" + bytes(125), b"ID3\4\0\0\0\0\0\2\xff\xfb"])
def test_mp3_files_that_were_joined(between):
    files = [encoded("MP3"), encoded("MP3", NOISE[:800]), piped("mp3", "mp3")]
    for some in files, files[:2], files[::-1]:
        assert np.array_equal(read(between.join(some)), np.concatenate(list(map(read, some))))
        assert (
            audio.duration(InMemory(between.join(some))) == sum(map(len, map(read, some))) / 16000
        )
    with pytest.raises(ValueError, match="changes its rate"):
        read(files[0] + between + piped("mp3", "mp3", 22050))


@pytest.mark.parametrize(
    "kind", ["mp3 mp3", "flac flac", "wav pcm_s16le", "au pcm_s16be", "ogg libopus"]
)
def test_what_ffmpeg_wrote_to_a_pipe(kind):
    raw = piped(*kind.split())
    assert 48000 <= len(read(raw)) <= (50000 if "mp3" in kind else 48000)
    assert audio.duration(InMemory(raw)) == len(read(raw)) / 16000
    for damaged in () if "pcm" in kind else (raw[:-3], raw[:12000] + raw[12100:]):
        with pytest.raises(ValueError, match="audio"):
            read(damaged)


def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.wav").write_bytes(encoded("WAV"))
    with pytest.raises(ValueError, match="not audio"):
        read(b"ffconcat version 1.0\nfile a.wav\n")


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
    assert len(read(raw[:4] + struct.pack("<I", 36) + raw[8:40] + bytes(4) + raw[44:])) == 48000
    assert read(encoded("WAV", NOISE[:0])).shape == (0, 2)


def pcm(values, rate, channels=1):
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((channels, 2, rate, 0, "NONE", ""))
        writer.writeframes(np.array(values, "<i2").tobytes())
    return file.getvalue()


@pytest.mark.parametrize("as_dict", [False, True])
def test_a_dataset_gives_frames_and_their_rate(as_dict, tmp_path):
    files = [pcm([16384, -32768], 8000), pcm([8192], 8000), pcm([0, 16384], 8000, channels=2)]
    members = {f"{n}.wav": raw for n, raw in enumerate([*files, files[0][:-1]])}
    tar = write_tar(tmp_path / "a.tar", members)
    dataset = IndexedShardDataset(tar, decode={"wav": "audio"}, as_dict=as_dict)
    assert (dataset[2]["wav"].tolist(), dataset[2]["wav_rate"]) == ([[0, 0.5]], 8000)
    batch = dataset.padded(wav=0.0)[[0, 1]]
    assert (batch["wav"].dtype, batch["wav"].tolist()) == (torch.float32, [[0.5, -1], [0.25, 0]])
    assert (batch["wav_rate"].tolist(), batch["wav_length"].tolist()) == ([8000, 8000], [2, 1])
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
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(TdfsError, match=r"tdfs\[audio\]") as caught:
        IndexedShardDataset(tar, decode={"wav": "audio"})
    assert not isinstance(caught.value, DecodeError)
    with pytest.raises(TdfsError, match=r"tdfs\[audio\]"):
        build_index(tar, columns={"seconds": "wav.duration"}, on_error="skip")


def tones(rate, *pitches):
    """A second of them, one in each channel."""
    return np.sin(2 * np.pi * np.outer(np.arange(rate) / rate, pitches)).astype(np.float32) / 2


def in_container(container, codec, rate, with_video=False, **muxing):
    file = io.BytesIO()
    with av.open(file, "w", container, container_options=muxing) as output:
        stream = output.add_stream(codec, rate, layout="stereo", bit_rate=192_000)
        if with_video:
            video = output.add_stream("libx264", 10, width=16, height=16)
            picture = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8), "rgb24")
            output.mux(video.encode(picture) + video.encode(None))
        frame = av.AudioFrame.from_ndarray(tones(rate, 440, 660).reshape(1, -1), "flt", "stereo")
        frame.rate, frame.pts = rate, 0
        output.mux(stream.encode(frame) + stream.encode(None))
    return file.getvalue()


CONTAINED = {
    "m4a": ("ipod", "aac", 44100),
    "alac.m4a": ("ipod", "alac", 22050),
    "mp4": ("mp4", "aac", 16000, True),
    "webm": ("webm", "libopus", 48000),
    "mkv": ("matroska", "flac", 32000, True),
}


@pytest.mark.parametrize("name", CONTAINED)
def test_sound_in_a_container(name, tmp_path):
    raw, rate = in_container(*CONTAINED[name]), CONTAINED[name][2]
    tar = write_tar(tmp_path / "a.tar", {f"0.{name}": raw})
    index = build_index(tar, columns={"hz": f"{name}.rate", "sides": f"{name}.channels"})
    dataset = IndexedShardDataset(index, decode={name: AudioDecoder()})
    sample = dataset.with_columns("hz", "sides")[0]
    assert (sample[f"{name}_rate"], sample["hz"], sample["sides"]) == (rate, rate, 2)
    assert sample[name].shape == (rate, 2)
    assert np.abs(sample[name].numpy() - tones(rate, 440, 660)).mean() < 0.02
    for size in (len(raw) // 2, len(raw) - 30):
        with pytest.raises(ValueError, match="cut short"):
            read(raw[:size])


@pytest.mark.parametrize("name", ["m4a", "webm"])
def test_the_duration_of_sound_in_a_container(name, tmp_path):
    tar = write_tar(tmp_path / "a.tar", {f"0.{name}": in_container(*CONTAINED[name])})
    index = build_index(tar, columns={"seconds": f"{name}.duration"})
    assert IndexedShardDataset(index).column("seconds")[0] == pytest.approx(1, abs=0.01)


def test_a_video_with_no_sound():
    with pytest.raises(ValueError, match="has no audio"):
        AudioDecoder()(video_bytes(np.zeros((2, 16, 16, 3), np.uint8)))


def test_recordings_of_any_rate_and_channels_make_one_tensor(tmp_path):
    """The tone of 10 kHz must go, and not fold down to 6."""
    recordings = [(16000, [440]), (22050, [440]), (48000, [440, 10000]), (8000, [440, 440])]
    members = {}
    for number, (rate, pitches) in enumerate(recordings):
        soundfile.write(file := io.BytesIO(), tones(rate, *pitches), rate, format="WAV")
        members[f"{number}.wav"] = file.getvalue()
    decode = {"wav": AudioDecoder(16000, mono=True)}
    batch = IndexedShardDataset(write_tar(tmp_path / "a.tar", members), decode=decode)[:]
    assert batch["wav_rate"].tolist() == [16000] * 4
    expected = tones(16000, 440).T * np.array([[1], [1], [0.5], [1]])
    assert np.abs(batch["wav"].numpy() - expected)[:, 200:-200].max() < 1e-3


@pytest.mark.parametrize("options", [{"rate": 0}, {"rate": 1.5}, {"mono": "yes"}])
def test_arguments_are_checked(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        AudioDecoder(**options)
