"""Shards with one of everything that is shown, and ways to look at the result."""

import base64
import io
import re
import tarfile
import wave

import numpy as np
import torch
from PIL import Image
from tensordict import TensorDict

from tests.support.photos import photo, saved
from tests.support.shards import write_tar

MARKUP = '"><script>window.ran = 1</script><img src=x onerror="window.ran = 1">'


def npy(array, **options):
    file = io.BytesIO()
    np.save(file, array, **options)
    return file.getvalue()


def wav(seconds, rate=8000):
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, rate, 0, "NONE", ""))
        sound.writeframes((np.sin(np.arange(seconds * rate) / 9) * 2**14).astype("<i2").tobytes())
    return file.getvalue()


def captioned(folder, count=100):
    """Sample n has the key `kN`, a photo 40 + n wide, a caption, and n % 3 as `cls`."""
    for shard, numbers in enumerate(np.array_split(range(count), 2)):
        members = {}
        for n in numbers.tolist():
            members[f"k{n}.jpg"] = saved(photo(40 + n, 30, left=n))
            members |= {f"k{n}.txt": b"photo number %d" % n, f"k{n}.cls": b"%d" % (n % 3)}
        write_tar(folder / f"s-{shard}.tar", members)
    return folder


def sparse_tar(path, name, head, size, tail=b""):
    """One member of any size, with zeros that take no room between its two ends."""
    info = tarfile.TarInfo(name)
    info.size = size
    with open(path, "wb") as file:
        file.write(info.tobuf(tarfile.GNU_FORMAT) + head)
        file.seek(512 + size - len(tail))
        file.write(tail + bytes(-size % 512 + 1024))
    return path


def write_episodes(path, lengths=(30, 20, 25)):
    """Each step has its own number as `reward`, and as the grey of its frame."""
    steps = torch.arange(sum(lengths))
    entries = {
        "episode": torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)),
        "reward": steps.float(),
        "state": torch.stack([steps, -steps], 1).float(),
        "pixels": steps.to(torch.uint8)[:, None, None, None].expand(-1, 3, 16, 16),
    }
    TensorDict(entries, [len(steps)]).save(path)
    return path


def pixels_of(file):
    return np.asarray(Image.open(io.BytesIO(file)))


def images_in(html):
    found = re.findall(r'src="data:image/\w+;base64,([^"]*)"', html)
    return [pixels_of(base64.b64decode(text)) for text in found]
