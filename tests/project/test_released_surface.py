"""Every released signature, command and flag still takes the calls that it took.

`released-surface.json` is what `surface()` gave at the release. It only ever grows.
"""

import inspect
import json

import pytest

import tdfs
from tdfs.cli import app
from tests.support.shards import numbered_tar
from tests.support.tools import FIXTURES

RELEASED = FIXTURES / "released-surface.json"
PROTOCOLS = ("__len__", "__getitem__", "__getitems__", "__enter__", "__exit__", "__fspath__")
BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
REQUIRED = repr(inspect.Parameter.empty)


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, repr(p.default)] for p in found if p.name != "self"]


def members(kind):
    """What tdfs itself gives a class. An attribute has no parameters."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith(("tdfs", "indexer"))]
    names = {name for base in ours for name in vars(base) if name[0] != "_" or name in PROTOCOLS}
    values = {name: getattr(kind, name) for name in sorted(names)}
    return {name: parameters(v) if inspect.isfunction(v) else [] for name, v in values.items()}


def option(parameter):
    choices = list(getattr(parameter.type, "choices", ()))
    return [parameter.nargs, parameter.multiple, parameter.required, choices]


def surface(shard):
    public = {name: getattr(tdfs, name) for name in tdfs.__all__}
    errors = {n: v for n, v in public.items() if inspect.isclass(v) and issubclass(v, Exception)}
    dataset = tdfs.IndexedShardDataset(shard)
    classes = {n: v for n, v in public.items() if inspect.isclass(v) and n not in errors} | {
        "view": type(dataset.map(str)),
        "mix": type(tdfs.mix([dataset])),
        "loader": type(tdfs.make_loader(dataset, batch_size=1)),
        "location": type(dataset.locate(0)),
        "mount": inspect.signature(tdfs.mount, eval_str=True).return_annotation,
    }
    calls = {name: parameters(value) for name, value in public.items() if name not in errors}
    for owner, kind in classes.items():
        calls |= {f"{owner}.{name}": found for name, found in members(kind).items()}
    commands = {}
    for name, command in app.commands.items():
        arguments = [option(p) for p in command.params if p.param_type_name == "argument"]
        flags = {f: option(p) for p in command.params for f in p.opts + p.secondary_opts}
        commands[name] = arguments, {flag: o for flag, o in flags.items() if flag[0] == "-"}
    bases = {name: [base.__name__ for base in kind.__mro__] for name, kind in errors.items()}
    return json.loads(json.dumps({"calls": calls, "errors": bases, "commands": commands}))


@pytest.fixture
def then_and_now(tmp_path):
    numbered_tar(tmp_path / "a.tar", [0])
    return json.loads(RELEASED.read_text()), surface(tmp_path / "a.tar")


def test_signatures_have_gained_only_optional_keywords(then_and_now):
    then, now = (version["calls"] for version in then_and_now)
    for name, released in then.items():
        added = [parameter for parameter in now[name] if parameter not in released]
        assert [p for p in now[name] if p not in added] == released, name
        assert [p for p in added if p[1] in BY_POSITION or p[2] == REQUIRED] == [], name


def test_errors_are_caught_as_they_were(then_and_now):
    then, now = (version["errors"] for version in then_and_now)
    for name, bases in then.items():
        assert set(bases) <= set(now[name]), name


def test_commands_keep_their_arguments_and_flags(then_and_now):
    then, now = (version["commands"] for version in then_and_now)
    for name, (arguments, flags) in then.items():
        assert now[name][0] == arguments, name
        for flag, (*shape, choices) in flags.items():
            *shape_now, choices_now = now[name][1][flag]
            assert (shape_now, set(choices) - set(choices_now)) == (shape, set()), (name, flag)
        added = [found for flag, found in now[name][1].items() if flag not in flags]
        assert not any(is_required for _, _, is_required, _ in added), name
