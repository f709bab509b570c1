"""The viewer's pages. Each comes within a second, with a place for whatever is not ready."""

import random
import time
from collections.abc import Callable
from functools import partial
from itertools import filterfalse
from typing import Any, get_args

import numpy as np
from flask import Response, redirect, request, url_for
from werkzeug.exceptions import HTTPException, NotFound

from indexer import Index, Subset, Summary, open_snapshot
from indexer.cached import cached_property
from indexer.decoders.signatures import extension_by_content
from indexer.decoders.stored_value import StoredValue
from indexer.names import Split, split_path
from indexer.schema import Integers
from tdfs.mounting.nodes import numbered
from tdfs.rendering.arrays import FRAME_SIDE
from tdfs.rendering.episodes import preview_episode, preview_step
from tdfs.rendering.markup import html_of, stylesheet
from tdfs.rendering.panels import CARD, PAGE, Detail, Panel, Preview
from tdfs.rendering.samples import name_of, preview_sample, stored_panels, stored_values
from tdfs.viewer.background import Task, Tasks
from tdfs.viewer.distributions import Distribution, estimated_distribution, exact_distribution
from tdfs.viewer.downloads import file_of, file_response
from tdfs.viewer.listing import (
    Address,
    EpisodeList,
    Listing,
    Search,
    has_episodes,
    in_order_of,
    list_episodes,
)

PATIENCE_SECONDS = 0.6
QUERY_SECONDS, QUERY_SECONDS_PER_MILLION = 10.0, 5.0

_PREVIEW_SECONDS = 15  # after which a shard is read again, since it may have changed or come back
_MOST_CHARTS, _MOST_SHARDS = 60, 50
# A chart of a field reads every shard, so past this size it must be asked for.
_MOST_BYTES_FOR_FIELDS = 256 << 20
_STEP = PAGE._replace(side=FRAME_SIDE, frames=1, characters=400)
_FULL_SIZE = PAGE._replace(side=1 << 14)


class Site:
    """The pages of one build of an index, and the work that they share."""

    def __init__(self, index: Index, title: str) -> None:
        self.index, self._title = index, title
        self._snapshot = open_snapshot(index)
        self._has_episodes = has_episodes(self._snapshot)
        seconds = QUERY_SECONDS + QUERY_SECONDS_PER_MILLION * len(index) / 1e6
        self._searches = Tasks[Subset](at_once=3, kept=16, most_seconds=seconds)
        self._cards = Tasks[Preview](at_once=8, kept=256, fresh_seconds=_PREVIEW_SECONDS)
        self._pages = Tasks[Preview](at_once=3, kept=8, fresh_seconds=_PREVIEW_SECONDS)
        self._steps = Tasks[Preview](at_once=3, kept=64, fresh_seconds=_PREVIEW_SECONDS)
        self._orders = Tasks[Integers](at_once=1, kept=2)
        self._summary = Tasks[Summary](at_once=1, kept=1)
        self._estimates = Tasks[Distribution](at_once=1, kept=2 * _MOST_CHARTS)
        self._counts = Tasks[Distribution](at_once=1, kept=2 * _MOST_CHARTS)
        self._episodes = Tasks[EpisodeList](at_once=1, kept=1)

    def overview(self) -> str:
        snapshot, deadline = self._snapshot, _deadline()
        summary = self._summary.ask((), lambda _: snapshot.summary())
        in_index = [*filterfalse(snapshot.columns.holds_lists, snapshot.columns.shown), "size"]
        columns = [*in_index, *snapshot.columns.plain_fields] if len(snapshot) else []
        is_small = self._stored_bytes <= _MOST_BYTES_FOR_FIELDS
        asked_for = request.args.getlist("chart")
        usual = (columns if is_small else in_index)[:_MOST_CHARTS]
        charted = [column for column in columns if column in usual or column in asked_for]
        for column in charted:
            self._estimate(column)
        firsts = snapshot.starts[:-1][:_MOST_SHARDS].tolist()
        return self._page(
            "overview",
            summary=summary.wait(deadline),
            charts={column: self._chart(column, deadline) for column in charted},
            asked_for=asked_for,
            uncharted=[column for column in columns if column not in charted],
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
            episode=request.args.get("episode", type=int),  # that it was opened from
            step=request.args.get("step", type=int),
            **_neighbours(number, address, listing, len(self._snapshot)),
        )

    def episodes(self) -> str:
        address, deadline = Address.of(request.args)._replace(to=""), _deadline()
        return self._grid("episode", address, self._episode_listing(address, deadline), deadline)

    def episode(self, number: int) -> str:
        address, deadline = Address.of(request.args)._replace(to=""), _deadline()
        found = self._episode_list().wait(deadline)
        if not found.value:
            return self._page("waiting", task=found)
        self._check(number, count := len(found.value.starts), "episode")
        steps = found.value.steps(number)
        step = min(max(request.args.get("step", 0, type=int), 0), len(steps) - 1)
        first = found.value.timeline.place(found.value.starts[[number]])[0][0]
        make_step = partial(preview_step, self._snapshot, steps, step, _STEP)
        return self._page(
            "episode",
            now=self._steps.ask((number, step), lambda _: make_step()).wait(deadline),
            preview=self._preview("episode", number, PAGE).wait(deadline),
            step=step,
            steps=len(steps),
            location=self._snapshot.locate(first),
            **_neighbours(number, address, self._episode_listing(address, deadline), count),
        )

    def episode_of(self, number: int) -> Any:
        self._check(number, len(self._snapshot), "sample")
        found = self._episode_list().wait(_deadline())
        if not found.value:
            return self._page("waiting", task=found)
        (shard,), _ = self._snapshot.place(np.array([number]))
        return redirect(url_for("episode", number=found.value.holding(int(shard), number)))

    def file(self, number: int, part: int) -> Response:
        stored = self._field(number, part)
        if (item := request.args.get("item", type=int)) is None:
            ending, file = file_of(stored)
        elif inner := next((p.file for p in stored_panels(stored, PAGE) if p.item == item), None):
            ending, file = f".{item}.{extension_by_content(inner) or 'bin'}", inner
        else:
            raise NotFound("That field has no such file.")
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

    @cached_property
    def _stored_bytes(self) -> int:
        return sum(shard.size for shard in self._snapshot.shards())

    def _grid(self, noun: str, address: Address, listing: Listing, deadline: float) -> str:
        page = max(1, request.args.get("page", 1, type=int))
        page = min(page, listing.pages) if listing.is_whole else page
        numbers = listing.page(page)
        columns = self._snapshot.columns
        named = {*columns.named_in(address.where), address.sort.removeprefix("-").lower()}
        asked_for = frozenset(named.intersection([*map(str.lower, columns.shown), *columns.fields]))
        cards = {
            at: (n, self._preview(noun, n, CARD, asked_for)) for at, n in (numbers or {}).items()
        }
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
            columns=[
                *columns.shown,
                *columns.plain_fields,
                "key",
                "shard",
                "size",
                "number",
                "row",
            ],
            splits=self._snapshot.splits * columns.has_split,
        )

    def _listing(self, address: Address, deadline: float) -> Listing:
        if address.to:
            return self._named(address.to)
        found = self._search(address, deadline)
        if isinstance(found, Listing):  # so far
            return (
                Listing(0, found=found.found, error=found.error)
                if address.sort
                else found.shuffled(address.seed)
            )
        if address.sort and not address.seed:
            order = partial(in_order_of, self._snapshot, address.sort, found)
            task = self._orders.ask((address.condition, address.sort), lambda _: order())
            numbers = task.wait(deadline).value
            return self._unfinished(task) if numbers is None else Listing.of(numbers)
        whole = (
            Listing(len(self._snapshot))
            if found is None
            else Listing(len(found), found.__getitem__)
        )
        return whole.shuffled(address.seed)

    def _episode_listing(self, address: Address, deadline: float) -> Listing:
        """An episode meets a condition if its first step does, as in `episodes().where`."""
        episodes, found = self._episode_list().wait(deadline), self._search(address, deadline)
        if not episodes.value:
            return self._unfinished(episodes)
        if isinstance(found, Listing):
            return Listing(0, found=None if found.error else 0, error=found.error)
        lengths = episodes.value.lengths
        numbers = np.arange(len(lengths)) if found is None else episodes.value.starting_in(found)
        if sign := {"steps": 1, "-steps": -1}.get(address.sort):
            numbers = numbers[np.argsort(sign * lengths[numbers], kind="stable")]
        return Listing.of(numbers).shuffled(address.seed)

    def _search(self, address: Address, deadline: float) -> Subset | Listing | None:
        """The samples that meet its condition, or as many as are known yet; None if it has none."""
        if not address.condition:
            return None
        search = Search(self._snapshot, address.condition)
        task = self._searches.ask(address.condition, search.run, search).wait(deadline)
        if task.value is not None:
            return task.value
        if task.error:
            return self._unfinished(task)
        assert isinstance(task.progress, Search)
        return Listing.of(task.progress.first, task.progress.found)

    def _unfinished(self, task: Task[Any]) -> Listing:
        error = task.error.removeprefix(f"{self._snapshot.path}: ")
        return Listing(0, found=None if error else 0, error=error)

    def _named(self, text: str) -> Listing:
        """Digits may be one sample's number and another's key. A file's name has its key first."""
        bare, find = text.strip(), self._snapshot.find_all
        number = numbered(bare.removeprefix("#").replace(",", ""), range(len(self._snapshot)))
        keys = text, bare, *(split_path(bare, dot)[0] for dot in get_args(Split))
        found = [] if number is None else [number]
        found += [at.index for at in next(filter(None, map(find, keys)), []) if at.index != number]
        if not found:
            return Listing(0, error=f"No sample has the number or key {text!r}.")
        return Listing.of(np.array(found))

    def _preview(
        self, noun: str, number: int, detail: Detail, asked_for: frozenset[str] = frozenset()
    ) -> Task[Preview]:
        make = partial(self._preview_sample, number, detail, asked_for)
        if noun == "episode" and (found := self._episode_list().value):
            steps = found.steps(number)
            make = partial(preview_episode, self._snapshot, number, steps, detail)
        tasks = self._cards if detail is CARD else self._pages
        return tasks.ask((noun, number, asked_for), lambda _: make())

    def _preview_sample(self, number: int, detail: Detail, asked_for: frozenset[str]) -> Preview:
        preview = preview_sample(self._snapshot, number, detail, asked_for)
        if detail is PAGE:
            preview.size = self._snapshot.sizes(np.array([number])).item()
        return preview

    def _estimate(self, column: str) -> Task[Distribution]:
        return self._estimates.ask(column, lambda _: estimated_distribution(self._snapshot, column))

    def _chart(self, column: str, deadline: float) -> Task[Distribution]:
        estimate = self._estimate(column).wait(deadline)
        if estimate.value is None or estimate.value.is_exact:
            return estimate
        count = partial(exact_distribution, self._snapshot, estimate.value)
        exact = self._counts.ask(column, count)
        return estimate if exact.is_pending else exact

    def _episode_list(self) -> Task[EpisodeList]:
        if not self._has_episodes:
            raise NotFound("Nothing marks episodes in this data.")
        return self._episodes.ask((), lambda _: list_episodes(self.index))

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
    def address(panel: Panel, **more: Any) -> str:
        item = panel.item if panel.file else None
        return url_for("file", number=number, part=panel.part, item=item, **more)

    return address


def _image_of(number: int) -> Callable[[Panel], str]:
    return lambda panel: url_for("image", number=number, part=panel.part, item=panel.item)
