"""What docs/plugins.md promises beyond its own example. Each runs apart, as registering lasts."""

import os

import pytest

from tests.support.tools import python, tdfs

pytestmark = pytest.mark.slow


def test_a_registered_format_of_folders_with_every_kind_of_field(folder):
    for name in ("a.box", "b.box"):
        (folder / name).mkdir()
        (folder / name / "word").write_text(name[0])
    code = """
        import datetime, io, pathlib, sys
        import numpy as np, pytest, tdfs
        from PIL import Image
        from tdfs.plugins import *

        Image.new("RGB", (3, 2)).save(png := io.BytesIO(), "png")
        day = datetime.date(2020, 1, 2)

        class Reversed(Decoder):
            name, kinds = "reversed", ("backwards",)

            def decode(self, value, field, options):
                return value.decode()[::-1]

        class Boxes(Format):
            name = "boxes"

            def claim(self, folder, options):
                return [folder] if "word" in [file.name for file in folder.children()] else None

            def scan(self, stream, options):
                fields = dict.fromkeys(Box(stream).values, 2)
                return Scan(2, fields, classes={("label",): ("no", "yes")})

            def open(self, stream, scan):
                return Box(stream)

        class Box:
            def __init__(self, stream):
                word = pathlib.Path(stream.local_path(), "word").read_bytes()
                self.values = {
                    Field(("label",), Kind.NUMBERS, "int64"): np.arange(2),
                    Field(("in", "ids"), Kind.NUMBERS, "int64", (-1,)): np.split(np.arange(4), [1]),
                    Field(("bytes",), Kind.BYTES): [word] * 2,
                    Field(("own",), "backwards"): [word + b"!"] * 2,
                    Field(("image",), Kind.MEDIA, "image"): [png.getvalue()] * 2,
                    Field(("day",), Kind.VALUE): [day] * 2,
                }

            def take(self, rows, fields):
                for field in fields:
                    own = self.values[field]
                    is_array = isinstance(own, np.ndarray)
                    yield Column(field, own[rows] if is_array else [own[row] for row in rows])

        register_format(Boxes)
        register_decoder(Reversed)
        dataset = tdfs.IndexedShardDataset(sys.argv[1], as_dict=True)
        sample = dataset.get("b.box/1")
        assert (len(dataset), dataset.classes[sample["label"]]) == (4, "yes")
        assert (sample["in"]["ids"].tolist(), sample["image"].shape) == ([1, 2, 3], (3, 2, 3))
        assert (sample["bytes"], sample["own"], sample["day"]) == (b"b", "!b", day)

        Box.take = lambda self, rows, fields: [Column(fields[0], [])]
        with pytest.raises(tdfs.ShardError, match=r"a.box.*gave 0 values"):
            dataset[0]
        for wrong in (np.zeros(1), np.zeros((1, 1), int), Spans(*np.ones((2, 1), int))):
            Box.take = lambda *_: [Column(Field(("label",), Kind.NUMBERS, "int64"), wrong)]
            with pytest.raises(tdfs.ShardError, match=r"a.box.*'label' are not int64"):
                dataset[0]
        for scan, cause in [
            (Scan(1, {Field("label", Kind.TEXT): 1}), "tuple of names, not 'label'"),
            (Scan(1, {Field(("x",), Kind.NUMBERS, ">i4"): 1}), "not '>i4'"),
            (Scan(1, {Field(("x",), Kind.NUMBERS, np.int64): 1}), "such as 'int64'"),
            (Scan(2, keys=["only"]), "1 keys for 2 samples"),
        ]:
            Boxes.scan = lambda *_: scan
            with pytest.raises(tdfs.ShardError, match=f"a.box.*{cause}"):
                tdfs.build_index(sys.argv[1], output=f"{sys.argv[1]}.sqlite", jobs=1)
    """
    python(code, folder)


def test_a_plug_in_that_cannot_be_loaded_is_named(folder, samples, tmp_path, monkeypatch):
    (package := tmp_path / "broken-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: broken\n")
    (package / "entry_points.txt").write_text("[tdfs.formats]\nlost = no_such_module:Lost\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    error = tdfs("index", folder, status=1).err
    assert "'lost' (no_such_module:Lost) cannot be loaded" in error
    assert "uninstall the package broken" in error
