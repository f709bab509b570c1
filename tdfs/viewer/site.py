"""The viewer's pages. Each comes within a second, with a place for whatever is not ready."""

import random
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from flask import Response, redirect, request, url_for
from werkzeug.exceptions import HTTPException, NotFound

from indexer import Index, Subset, Summary, open_snapshot
from indexer.decoders.stored import StoredValue
from tdfs.mounting.nodes import numbered
from tdfs.rendering.episodes import preview_episode
from tdfs.rendering.markup import html_of, stylesheet
from tdfs.rendering.panels import CARD, PAGE, Detail, Panel, Preview
from tdfs.rendering.samples import name_of, preview_sample, stored_panels, stored_values
from tdfs.viewer.background import Errand, Errands
from tdfs.viewer.distributions import Distribution, estimated_distribution, exact_distribution
from tdfs.viewer.downloads import file_of, file_response
from tdfs.viewer.listing import Address, EpisodeList, Listing, Search, has_episodes, list_episodes

PATIENCE_SECONDS = 0.6
QUERY_SECONDS, QUERY_SECONDS_PER_MILLION = 10.0, 5.0

_PREVIEW_SECONDS = 15  # after which a shard is read again, since it may have changed or come back
_MOST_CHARTS, _MOST_SHARDS = 60, 50
_FULL_SIZE = PAGE._replace(side=1 << 14)


class Site:
    """The pages of one build of an index, and the work that they share."""

    def __init__(self, index: Index, title: str) -> None:
        self._index, self._title = index, title
        self._snapshot = open_snapshot(index)
        self._has_episodes = has_episodes(self._snapshot)
        seconds = QUERY_SECONDS + QUERY_SECONDS_PER_MILLION * len(index) / 1e6
        self._searches = Errands[Subset](at_once=3, kept=16, most_seconds=seconds)
        self._cards = Errands[Preview](at_once=8, kept=256, fresh_seconds=_PREVIEW_SECONDS)
        self._pages = Errands[Preview](at_once=3, kept=8, fresh_seconds=_PREVIEW_SECONDS)
        self._summary = Errands[Summary](at_once=1, kept=1)
        self._estimates = Errands[Distribution](at_once=1, kept=_MOST_CHARTS)
        self._counts = Errands[Distribution](at_once=1, kept=_MOST_CHARTS)
        self._episodes = Errands[EpisodeList](at_once=1, kept=1)

    def overview(self) -> str:
        snapshot, deadline = self._snapshot, _deadline()
        summary = self._summary.ask((), lambda _: snapshot.summary())
        columns = [*snapshot.columns.shown, "size"] if len(snapshot) else []
        for column in columns[:_MOST_CHARTS]:
            self._estimate(column)
        firsts = snapshot.starts[:-1][:_MOST_SHARDS].tolist()
        return self._page(
            "overview",
            summary=summary.wait(deadline),
            charts={column: self._chart(column, deadline) for column in columns[:_MOST_CHARTS]},
            uncharted=columns[_MOST_CHARTS:],
            shards=[(snapshot.shard(n), at, Listing.page_of(at)) for n, at in enumerate(firsts)],
            shard_count=len(snapshot.starts) - 1,
        )

    def samples(self) -> Any:
        address, deadline = Address.of(request.args), _deadline()
        listing = self._listing(address, deadline - PATIENCE_SECONDS / 2)
        if address.to and listing.length == 1:
            return redirect(url_for("sample", number=listing.at(0)))
        return self._grid("sample", address, listing, deadline)

    def sample(self, number: int) -> str:
        self._check(number, len(self._snapshot), "sample")
        address, deadline = Address.of(request.args), _deadline()
        preview = self._preview("sample", number, PAGE)
        listing = self._listing(address, deadline - PATIENCE_SECONDS / 2)
        location = self._snapshot.locate(number)
        return self._page(
            "sample",
            preview=preview.wait(deadline),
            location=location,
            paths=self._snapshot.members.paths(location),
            **_neighbours(number, address, listing, len(self._snapshot)),
        )

    def episodes(self) -> str:
        address, deadline = Address(seed=Address.of(request.args).seed), _deadline()
        found = self._episode_list().wait(deadline)
        listing = Listing(len(found.value.starts)) if found.value else Listing(0, error=found.error)
        listing.found = 0 if found.is_pending else None
        return self._grid("episode", address, listing.shuffled(address.seed), deadline)

    def episode(self, number: int) -> str:
        address, deadline = Address(seed=Address.of(request.args).seed), _deadline()
        found = self._episode_list().wait(deadline)
        if not found.value:
            return self._page("waiting", errand=found)
        self._check(number, count := len(found.value.starts), "episode")
        first = found.value.timeline.place(found.value.starts[[number]])[0][0]
        return self._page(
            "episode",
            preview=self._preview("episode", number, PAGE).wait(deadline),
            location=self._snapshot.locate(first),
            **_neighbours(number, address, Listing(count).shuffled(address.seed), count),
        )

    def episode_of(self, number: int) -> Any:
        self._check(number, len(self._snapshot), "sample")
        found = self._episode_list().wait(_deadline())
        if not found.value:
            return self._page("waiting", errand=found)
        (shard,), _ = self._snapshot.place(np.array([number]))
        return redirect(url_for("episode", number=found.value.holding(int(shard), number)))

    def file(self, number: int, part: int) -> Response:
        stored = self._field(number, part)
        ending, file = file_of(stored)
        stem = self._snapshot.locate(number).key.rpartition("/")[2]
        name = f"{stem}.{name_of(stored.field).replace('/', '.')}{ending}"
        return file_response(file, name, is_download="download" in request.args)

    def image(self, number: int, part: int, item: int) -> Response:
        """At full size, for what a browser cannot show as it is stored."""
        for panel in stored_panels(self._field(number, part), _FULL_SIZE)[item : item + 1]:
            for thumbnail in panel.thumbnails:
                return Response(thumbnail.data, mimetype=thumbnail.media_type)
            if panel.error:
                raise NotFound(panel.error)
        raise NotFound("That field has no image.")

    def previews_css(self) -> Response:
        return Response(stylesheet(), mimetype="text/css")

    def failure(self, error: Exception) -> Response:
        if not isinstance(error, HTTPException):
            return Response(self._page("failure", heading="This cannot be read", cause=error), 503)
        if error.code != 404:  # such as a wrong Host, which must learn nothing of the data
            headers = dict(error.get_headers()) | {"Content-Type": "text/plain"}
            return Response(f"{error.name}\n", error.code, headers)
        return Response(self._page("failure", heading=error.name, cause=error.description), 404)

    def _grid(self, noun: str, address: Address, listing: Listing, deadline: float) -> str:
        page = max(1, request.args.get("page", 1, type=int))
        page = min(page, listing.pages) if listing.is_whole else page
        numbers = listing.page(page)
        cards = {at: (n, self._preview(noun, n, CARD)) for at, n in (numbers or {}).items()}
        for _, card in cards.values():
            card.wait(deadline)
        return self._page(
            "grid",
            noun=noun,
            address=address,
            listing=listing,
            page=page,
            cards=None if numbers is None else cards,
            new_seed=random.SystemRandom().randrange(1, 10_000),
            columns=[*self._snapshot.columns.shown, "key", "shard", "size", "number", "row"],
        )

    def _listing(self, address: Address, deadline: float) -> Listing:
        if address.to:
            return self._named(address.to)
        if not address.where:
            return Listing(len(self._snapshot)).shuffled(address.seed)
        search = Search(self._snapshot, address.where)
        errand = self._searches.ask(address.where, search.run, search).wait(deadline)
        if errand.value is not None:
            return Listing(len(errand.value), errand.value.__getitem__).shuffled(address.seed)
        if errand.error:
            return Listing(0, error=errand.error.removeprefix(f"{self._snapshot.path}: "))
        assert isinstance(errand.progress, Search)
        return Listing.of(errand.progress.first, errand.progress.found).shuffled(address.seed)

    def _named(self, text: str) -> Listing:
        """Digits may be one sample's number and another's key."""
        number = numbered(text.strip().replace(",", ""), range(len(self._snapshot)))
        keyed = self._snapshot.find_all(text) or self._snapshot.find_all(text.strip())
        found = [] if number is None else [number]
        found += [at.index for at in keyed if at.index != number]
        if not found:
            return Listing(0, error=f"No sample has the number or key {text!r}.")
        return Listing.of(np.array(found))

    def _preview(self, noun: str, number: int, detail: Detail) -> Errand[Preview]:
        make = partial(self._preview_sample, number, detail)
        if noun == "episode" and (found := self._episode_list().value):
            steps = found.steps(number)
            make = partial(preview_episode, self._snapshot, number, steps, detail)
        errands = self._cards if detail is CARD else self._pages
        return errands.ask((noun, number), lambda _: make())

    def _preview_sample(self, number: int, detail: Detail) -> Preview:
        preview = preview_sample(self._snapshot, number, detail)
        if detail is PAGE:
            preview.size = self._snapshot.sizes(np.array([number])).item()
        return preview

    def _estimate(self, column: str) -> Errand[Distribution]:
        return self._estimates.ask(column, lambda _: estimated_distribution(self._snapshot, column))

    def _chart(self, column: str, deadline: float) -> Errand[Distribution]:
        estimate = self._estimate(column).wait(deadline)
        if estimate.value is None or estimate.value.is_exact:
            return estimate
        count = partial(exact_distribution, self._snapshot, estimate.value)
        exact = self._counts.ask(column, count)
        return estimate if exact.is_pending else exact

    def _episode_list(self) -> Errand[EpisodeList]:
        if not self._has_episodes:
            raise NotFound("Nothing marks episodes in this data.")
        return self._episodes.ask((), lambda _: list_episodes(self._index))

    def _field(self, number: int, part: int) -> StoredValue:
        self._check(number, len(self._snapshot), "sample")
        values = stored_values(self._snapshot, number)
        self._check(part, len(values), "field")
        members, stored = self._snapshot.members, values[part]
        if place := members.place_of(stored.value):
            members.check(place, stored.value.size)
        return stored

    def _check(self, number: int, count: int, noun: str) -> None:
        if number >= count:
            raise NotFound(f"There is no {noun} {number:,}: there are {count:,}, numbered from 0.")

    def _page(self, name: str, **values: Any) -> str:
        return html_of(
            f"{name}.html",
            __package__,
            title=self._title,
            samples=len(self._snapshot),
            has_episodes=self._has_episodes,
            url_for=url_for,
            file_of=_file_of,
            image_of=_image_of,
            **values,
        )


def _deadline() -> float:
    return time.monotonic() + PATIENCE_SECONDS


def _neighbours(number: int, address: Address, listing: Listing, total: int) -> dict[str, Any]:
    """In the grid that the page was opened from, or else by number."""
    position = request.args.get("at", number, type=int)
    if listing.is_whole and listing.at(position) != number:
        address, listing, position = Address(), Listing(total), number
    return {"number": number, "address": address, "listing": listing, "position": position}


def _file_of(number: int) -> Callable[..., str]:
    return lambda panel, **more: url_for("file", number=number, part=panel.part, **more)


def _image_of(number: int) -> Callable[[Panel], str]:
    return lambda panel: url_for("image", number=number, part=panel.part, item=panel.item)
