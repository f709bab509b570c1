"""One small .tdz for each layout that tensordict writes."""

import datetime
import math
import subprocess
import tempfile
from pathlib import Path

import tensordict
import torch
from tensordict import (
    NonTensorData,
    NonTensorStack,
    TensorClass,
    TensorDict,
    UnbatchedTensor,
    lazy_stack,
)

N = 4
CASES = {}  # name -> function(path) that writes path and returns the saved object


def ramp(*shape, dtype=torch.float32, start=0):
    return torch.arange(start, start + math.prod(shape)).reshape(shape).to(dtype)


def rows(**entries):
    return TensorDict({"x": ramp(N, 2), **entries}, [N])


def plain():
    return rows(
        label=ramp(N, dtype=torch.int64),
        obs=TensorDict(img=ramp(N, 2, 3, dtype=torch.uint8), batch_size=[N]),
    )


def add(name, build, **save_args):
    def write(path):
        td = build()
        td.save(path, **save_args)
        return td

    CASES[name] = write


def custom(write):
    CASES[write.__name__] = write
    return write


# ---- batch sizes, dtypes, odd leaves
def all_dtypes():
    names = [
        "bool", "uint8", "int8", "int16", "int32", "int64", "uint16", "uint32", "uint64",
        "float16", "bfloat16", "float32", "float64", "complex32", "complex64", "complex128",
        "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu",
    ]  # fmt: skip
    return TensorDict({n: ramp(N, 3, dtype=getattr(torch, n)) for n in names}, [N])


add("plain", plain)
add("batch_none", lambda: TensorDict(x=ramp(N, 2), zero_dim=torch.tensor(7.5)))
add("batch_nt", lambda: TensorDict(x=ramp(N, 3, 2), r=ramp(N, 3), batch_size=[N, 3]))
add("batch_zero_rows", lambda: TensorDict(x=ramp(0, 2), batch_size=[0]))
add("child_longer_batch", lambda: rows(seq=TensorDict(y=ramp(N, 3, 2), batch_size=[N, 3])))
add("child_batched_root_not", lambda: TensorDict(train=rows(), val=rows()[:2]))
add("dtypes", all_dtypes)
add("empty_leaf_and_node", lambda: rows(e=ramp(N, 0), node=TensorDict({}, [N])))
add("noncontiguous", lambda: rows(t=ramp(3, N).T, wide=ramp(N, 1).expand(N, 3)))
add("dim_names", lambda: TensorDict(x=ramp(N, 3), batch_size=[N, 3], names=[None, "time"]))


# ---- non-tensor data
def shared(value):
    return NonTensorData(value, batch_size=[N])


def per_row(values):
    return NonTensorStack(*[NonTensorData(v) for v in values])


def grid(dim):
    if dim == 0:
        parts = [per_row(f"r{i}t{t}" for t in range(3)) for i in range(N)]
    else:
        parts = [per_row(f"r{i}t{t}" for i in range(N)) for t in range(3)]
    text = NonTensorStack(*parts, stack_dim=dim)
    return TensorDict(x=ramp(N, 3), text=text, batch_size=[N, 3])


add(
    "nontensor_json",
    lambda: rows(
        s=shared("hello"),
        d=shared({"a": [1, 2]}),
        none=shared(None),
        list_of_n=shared(list(range(N))),
        tup=shared((1, 2)),
        nan=shared(float("nan")),
    ),
)
add(
    "nontensor_pickle", lambda: rows(day=shared(datetime.date(2020, 1, 2)), raw=shared(b"\x00\xff"))
)
add("nontensor_longer_batch", lambda: rows(s=NonTensorData("hello", batch_size=[N, 3])))
add("stack_strings", lambda: rows(text=per_row(["zero", "", "é☃", "three"])))
add("stack_mixed_json", lambda: rows(v=per_row([{"a": 1}, None, 2.5, "s"])))
add("stack_ragged_lists", lambda: rows(v=per_row([0] * (i + 1) for i in range(N))))
add("stack_equal_lists", lambda: rows(v=per_row([i, i + 1] for i in range(N))))
add("stack_2d_dim0", lambda: grid(0))
add("stack_2d_dim1", lambda: grid(1))
add("stack_bytes_pickle", lambda: rows(blob=per_row(bytes([i]) * (i + 1) for i in range(N))))


# ---- lazy stacks
def ragged():
    return lazy_stack([TensorDict(v=ramp(i + 1, start=i), text=f"s{i}") for i in range(N)])


add("lazy_dim0_ragged", ragged)
add("lazy_dim0_12_members", lambda: lazy_stack([TensorDict(v=torch.tensor(i)) for i in range(12)]))
add(
    "lazy_dim0_different_keys",
    lambda: lazy_stack([TensorDict(a=ramp(2), b=ramp(1)), TensorDict(a=ramp(2), c=ramp(3))]),
)
add(
    "lazy_dim0_ragged_batch",
    lambda: lazy_stack([TensorDict(v=ramp(t, 2), batch_size=[t]) for t in (2, 3)]),
)
add(
    "lazy_dim1_ragged",
    lambda: lazy_stack([TensorDict(v=ramp(N, t + 1), batch_size=[N]) for t in range(3)], 1),
)
add("lazy_inside_plain", lambda: rows(items=ragged()))


# ---- tensorclass
class Sample(TensorClass):
    x: torch.Tensor
    note: str
    missing: torch.Tensor = None


def sample():
    return Sample(x=ramp(N, 2), note="hello", batch_size=[N])


add("tensorclass", sample)
add("tensorclass_inside_plain", lambda: rows(tc=sample()))
add("tensorclass_lazy", lambda: lazy_stack([Sample(x=ramp(i + 1), note=f"s{i}") for i in range(N)]))


# ---- nested and unbatched tensors
def nested():
    return torch.nested.nested_tensor(
        [ramp(i + 1, 2, start=i) for i in range(N)], layout=torch.strided
    )


add("nested_strided", lambda: rows(**{"rag.ged": nested()}))
add("unbatched_same_length", lambda: rows(u=UnbatchedTensor(ramp(N))))


# ---- keys
def keyed(*keys):
    return TensorDict({k: ramp(N, start=10 * i) for i, k in enumerate(keys)}, [N])


add(
    "keys_odd",
    lambda: keyed(
        "a/b",
        "a.b",
        "a b",
        "é☃",
        "50%",
        "a%20b",
        "",
        ".",
        "..",
        "A",
        "a",
        "meta.json",
        "type",
        "dtype",
    ),
)
add(
    "keys_odd_nodes",
    lambda: TensorDict({k: rows() for k in ("a/b", "a b", "..", "0", "_tensordict")}, [N]),
)
add("keys_reserved", lambda: keyed("x", "shape", "device", "_type"))
add("keys_format_names", lambda: keyed("x", "_format_version", "_class", "_names"))
add("keys_legacy", lambda: keyed("a b", "50%", "a.b", "é☃"), robust_key=False)
add("keys_legacy_ambiguous", lambda: keyed("a b", "a%20b"), robust_key=False)

# ---- containers
for method in ("deflate", "bzip2", "lzma"):
    add(f"compressed_{method}", plain, compression=method)


def zipped(name, flags, top_folder=False, build=plain):
    def write(path):
        td = build()
        with tempfile.TemporaryDirectory(dir=path.parent) as tmp:
            td.memmap(Path(tmp, "data"))
            cwd, what = (tmp, "data") if top_folder else (Path(tmp, "data"), ".")
            subprocess.run(["zip", "-qr", *flags, str(path), what], cwd=cwd, check=True)
        return td

    CASES[name] = write


zipped("zip_stored", ["-0"])
zipped("zip_default", [], build=lambda: rows(zeros=torch.zeros(N, 100)))
zipped("zip_top_folder", ["-0"], top_folder=True)
zipped("zip_unicode", ["-0"], build=lambda: keyed("x", "é☃"))


@custom
def stale_crc(path):
    td = plain()
    td.memmap_like(path).update_(td)
    return td


@custom
def leftover_members(path):
    """A 2-member lazy stack saved over a 4-member one, then packed."""
    td = lazy_stack([TensorDict(v=torch.tensor(100 + i)) for i in range(2)])
    with tempfile.TemporaryDirectory(dir=path.parent) as tmp:
        lazy_stack([TensorDict(v=torch.tensor(i)) for i in range(4)]).memmap(tmp)
        td.memmap(tmp)
        tensordict.pack_memmap(tmp, path)
    return td


@custom
def oversized_leaf(path):
    """Two rows saved over four in the same directory, then packed."""
    td = rows()[:2].clone()
    with tempfile.TemporaryDirectory(dir=path.parent) as tmp:
        rows().memmap(tmp)
        td.memmap(tmp)
        tensordict.pack_memmap(tmp, path)
    return td


@custom
def consolidated_not_a_zip(path):
    td = plain().set("s", shared("hello")).set("text", per_row("abcd"))
    td.consolidate(filename=path)
    return td
