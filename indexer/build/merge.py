"""Joining indexes into one, without reading any shard."""

from dataclasses import asdict, replace

from indexer.build import sources
from indexer.build.parts import in_merging_order
from indexer.build.refresh import Outcome, Request, fulfil


def merge(source: sources.Source, request: Request) -> Outcome:
    assert request.output
    indexes = in_merging_order(sources.indexes_in(sources.items_of(source), request.access))
    has_skips = any(index.options.on_error == "skip" for index in indexes)
    options = replace(indexes[0].options, on_error="skip" if has_skips else "fail")
    found = sources.of_indexes(indexes)
    return fulfil(found, replace(request, options=asdict(options)), [request.target()])
