"""The sender actor: delivers one chat's outbox, in order within each conversation."""

import logging

import attrs
import trio

from buzzactors.actors import Mailbox, Node, Spec, Stop
from buzzactors.base.clock import backoff
from buzzactors.chat.interface import Chat, Delivered, Delivery, Rejected, Rewritten, Unavailable
from buzzactors.store import outbox
from buzzactors.store.actor import Store
from buzzactors.store.records import OutboxChanged, Post, Rescan, chat_of

log = logging.getLogger(__name__)

MAX_IN_FLIGHT = 32
MAX_LANES = 1024


def sender(chat: Chat, store: Store) -> Spec:
    mailbox = Mailbox()
    store.subscribe(OutboxChanged, mailbox)
    return Spec(
        f"{chat.name}.sender", lambda node: _Actor(chat, store, mailbox).run(node), mailbox, grace=1
    )


class _Actor:
    def __init__(self, chat: Chat, store: Store, mailbox: Mailbox) -> None:
        self._chat = chat
        self._store = store
        self._mailbox = mailbox
        self._in_flight = trio.CapacityLimiter(MAX_IN_FLIGHT)
        self._lanes: set[str] = set()
        self._changed: dict[str, None] = {}  # keys to look at, oldest first

    async def run(self, node: Node) -> None:
        self._mailbox.notify(Rescan())
        node.ready()
        # On Stop the nursery lets the lanes finish, until the supervisor's deadline.
        async with trio.open_nursery() as self._tasks:
            while True:
                match (await self._mailbox.receive()).message:
                    case OutboxChanged(key):
                        self._wake(key)
                    case Rescan():
                        for key in await self._store.read(outbox.pending_keys):
                            self._wake(key)
                    case Stop():
                        return

    def _wake(self, key: str) -> None:
        if chat_of(key) == self._chat.name:
            self._changed[key] = None
            if key not in self._lanes and len(self._lanes) < MAX_LANES:
                self._lanes.add(key)
                self._tasks.start_soon(self._lane, key)

    async def _lane(self, key: str) -> None:
        while key in self._changed:
            del self._changed[key]
            post = await self._store.read(outbox.next_post, key)
            while post:
                post = await self._deliver(post)
        self._lanes.remove(key)
        if unserved := next((key for key in self._changed if key not in self._lanes), None):
            self._wake(unserved)

    async def _deliver(self, post: Post) -> Post | None:
        """Keeps at it until the post is delivered or refused, and returns the next one."""
        failures, where = 0, {"key": post.key}
        while True:
            delivery: Delivery | Unavailable | Rejected
            try:
                async with self._in_flight:
                    delivery = await self._chat.deliver(post)
            except (Unavailable, Rejected) as error:
                delivery = error
            match delivery:
                case Delivered(receipt):
                    log.info("posted %s", receipt, extra=where)
                    return await self._store.write_lazily(outbox.delivered, post, receipt)
                case Rejected():
                    log.error("the chat refused a reply: %s", delivery, extra=where)
                    return await self._store.write(outbox.refused, post, str(delivery))
                case Rewritten(payload, reason):
                    log.debug("rewrote a reply: %s", reason, extra=where)
                    post = attrs.evolve(post, payload=payload)
                    await self._store.write(outbox.rewrite, post)
                case Unavailable(after=after):
                    failures += 1
                    if failures == 1:
                        log.warning("a reply has to wait: %s", delivery, extra=where)
                    await trio.sleep(after or backoff(failures))
