"""Every decoder, by name, by extension and by kind of field."""

from functools import cache

from indexer.decoders import arrays, media, serialised, text
from indexer.decoders.base import Decoder
from indexer.entry_points import load_entry_points
from indexer.errors import TdfsError, reason
from indexer.schema import Field, Kind

_ENTRY_POINTS = "tdfs.decoders"

_by_name: dict[str, Decoder] = {}
_by_extension: dict[str, Decoder] = {}  # those that apply without being asked
_by_kind: dict[str, Decoder] = {}


def register_decoder(decoder: Decoder | type[Decoder]) -> None:
    """Replaces one of the same name. Raises `ValueError` for another's extension or kind."""
    decoder = decoder() if isinstance(decoder, type) else decoder
    if not isinstance(decoder, Decoder) or not getattr(decoder, "name", ""):
        raise TypeError(f"{decoder!r} is not a Decoder with a name")
    if isinstance(decoder.extensions, str) or isinstance(decoder.kinds, str):
        raise TypeError(f"the extensions and kinds of the decoder {decoder.name!r} must be tuples")
    extensions = [extension.lower().removeprefix(".") for extension in decoder.extensions]
    claims = (_by_extension, extensions if decoder.is_default else []), (_by_kind, decoder.kinds)
    for table, keys in claims:
        for key in keys:
            if key in table and table[key].name != decoder.name:
                raise ValueError(
                    f"the decoder {table[key].name!r} already reads {key!r}. With is_default = "
                    f"False, users can ask for {decoder.name!r} in decode="
                )
    for table, keys in claims:
        table.update(dict.fromkeys(keys, decoder))
    _by_name[decoder.name] = decoder


def decoder_for(field: Field) -> Decoder:
    """The one that applies unless a user asks for another."""
    is_file = field.kind == Kind.FILE
    table, key = (_by_extension, field.extension) if is_file else (_by_kind, field.kind)
    if key not in table:
        _load_plugins()
    if key in table:
        return table[key].for_field(field)
    if is_file:
        return _by_kind[Kind.BYTES]
    raise TdfsError(
        f"no decoder reads fields of the kind {field.kind!r}",
        field="/".join(field.name),
        remedy="Install the plug-in that the index was built with.",
    )


def named_decoders() -> dict[str, Decoder]:
    """Those that `decode=` can ask for, which are the ones that read files."""
    _load_plugins()
    return {name: decoder for name, decoder in _by_name.items() if not decoder.kinds}


@cache
def _load_plugins() -> None:
    """They add to the built-in ones, so a field that tdfs knows itself never leads here."""
    for decoder in load_entry_points(_ENTRY_POINTS):
        try:
            if type(_by_name.get(decoder.name)).__module__.startswith("indexer."):
                raise ValueError(f"the name {decoder.name!r} is taken")
            register_decoder(decoder)
        except (AttributeError, TypeError, ValueError) as error:
            raise TdfsError(
                f"the decoder plug-in {decoder!r} cannot be used: {reason(error)}",
                remedy="Repair or uninstall its package.",
            ) from error


for _decoder in (*text.DECODERS, *arrays.DECODERS, *media.DECODERS, *serialised.DECODERS):
    register_decoder(_decoder)
