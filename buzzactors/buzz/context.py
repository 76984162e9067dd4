"""Earlier messages of a conversation, read from the relay."""

import logging
from collections.abc import Sequence

import trio

from buzzactors.base.text import Json, well_formed
from buzzactors.buzz.events import OUR_TAG, SPEECH_KINDS, STATUS, Event
from buzzactors.buzz.origin import Origin
from buzzactors.buzz.relay import Relay
from buzzactors.chat.interface import HistoryMessage, Rejected, Unavailable

log = logging.getLogger(__name__)

TIMEOUT = 3
# More than a prompt shows: some are left out later, and the header counts the rest.
MAX_READ = 150


async def fetch_history(
    relay: Relay, origin: Origin, ids: Sequence[str] | None
) -> list[HistoryMessage]:
    here: Json = {"kinds": list(SPEECH_KINDS), "#h": [origin.channel]}
    if ids is not None:
        filters = [here | {"ids": list(ids)}]
    elif origin.root:
        filters = [{"ids": [origin.root]}, here | {"#e": [origin.root], "limit": MAX_READ}]
    else:
        filters = [here | {"limit": MAX_READ}]
    for read in (relay.query_over_socket, relay.query):
        try:
            with trio.fail_after(TIMEOUT):
                found = await read(*filters)
        except (Unavailable, Rejected, trio.TooSlowError) as error:
            log.warning("cannot read the thread: %s", error or "the relay is slow")
        else:
            me = relay.keys.public
            said = [_said(event, me) for event in found if _belongs(event, origin, me)]
            return sorted(said, key=lambda one: one.id != origin.root)
    return []


def _about(event: Event, me: str) -> str:
    return (event.value(OUR_TAG) or event.id) if event.pubkey == me else ""


def _belongs(event: Event, origin: Origin, me: str) -> bool:
    if event.value("h") != origin.channel or event.value(OUR_TAG) == STATUS:
        return False
    if origin.root:
        return origin.root in (event.id, event.thread_root)
    # Our answer to a top-level message opens its thread, but was said in the channel's session.
    return event.thread_root in ("", _about(event, me))


def _said(event: Event, me: str) -> HistoryMessage:
    return HistoryMessage(
        event.id, event.pubkey, well_formed(event.content), event.created_at, _about(event, me)
    )
