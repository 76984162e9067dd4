"""Reading stored events completely, although the relay pages them newest first."""

from collections.abc import Awaitable, Callable
from typing import Any

from buzzactors.base.text import Json
from buzzactors.chat.interface import Unavailable

PAGE = 500
# A backlog larger than this is read in several windows, so that memory stays flat.
WINDOW_SIZE = 8 * 2**20
_EVENT_OVERHEAD = 1500

Query = Callable[[Json], Awaitable[list[Any]]]


async def read_oldest_first(
    query: Query, wanted: Json, take: Callable[[list[Json]], Awaitable[None]]
) -> None:
    """Hands every matching event to `take`, unverified, oldest first, perhaps more than once."""
    bookmarks: list[Json] = [{}]  # where each window that is yet to be taken starts
    floor: Json = {}
    while bookmarks:
        mark = bookmarks[-1]
        window: list[Json] = []
        size = 0
        while page := _well_formed(await query(wanted | floor | mark | {"limit": PAGE})):
            # With a floor this window was measured before, and is taken whatever its size.
            if size > WINDOW_SIZE and not floor:
                bookmarks.append(mark)
                window, size = [], 0
            window += page
            size += sum(len(str(event.get("content"))) + _EVENT_OVERHEAD for event in page)
            following = {"until": page[-1]["created_at"], "before_id": page[-1]["id"]}
            if following == mark:
                raise Unavailable("the relay does not page its history")
            mark = following
        await take(sorted(window, key=lambda event: event["created_at"]))
        floor = {"since": bookmarks.pop().get("until", 0)}


def _well_formed(page: list[Any]) -> list[Json]:
    return [
        event
        for event in page
        if isinstance(event, dict)
        and isinstance(event.get("id"), str)
        and isinstance(event.get("created_at"), int)
    ]
