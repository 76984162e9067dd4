"""The relay as Buzz's actors use it, and the link actor that keeps its WebSocket up.

The socket and HTTP have separate quotas. Everything tries the socket first, because it is
cheaper; HTTP is kept for answers that the socket will not take, and for reading that must be
complete.
"""

import base64
import hashlib
import json
import logging
import secrets
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import trio

from buzzactors.actors import Node, Spec
from buzzactors.base.clock import backoff
from buzzactors.base.errors import Fatal, describe, first_cause
from buzzactors.base.network import HandshakeFailed, Network, NetworkError
from buzzactors.base.text import Json, dig, from_json, one_line, to_json
from buzzactors.buzz import events, refusals
from buzzactors.buzz.connection import Connection, LoginRefused
from buzzactors.buzz.events import Event, Kind
from buzzactors.buzz.keys import Keys
from buzzactors.chat.interface import Rejected, Unavailable
from buzzactors.store import chats
from buzzactors.store.actor import Store

log = logging.getLogger(__name__)

# Cosmetic events a minute, of the relay's default quota of 60, or 120 for a bot with an owner.
COSMETIC_SHARE = {False: 40, True: 100}
STEADY_AFTER = 10


class Relay:
    def __init__(self, url: str, keys: Keys, auth_tag: Sequence[str], network: Network) -> None:
        self.url = url
        self.keys = keys
        self.auth_tags = [list(auth_tag)] if auth_tag else []
        self.http_url = "http" + url.removeprefix("ws")
        self.network = network
        self._connection: Connection | None = None
        self._connected = trio.Event()
        self._http_limited_until = 0.0
        self._cosmetics_paid_until = float("-inf")

    def link(self, store: Store) -> Spec:
        return Spec("buzz.link", lambda node: self._stay_connected(node, store))

    async def connection(self) -> Connection:
        while not self._connection or self._connection.closed:
            if self._connected.is_set():
                self._connected = trio.Event()
            await self._connected.wait()
        return self._connection

    async def publish(self, event: Event) -> None:
        """Returns once it is stored. Raises Rejected or Unavailable."""
        if connection := self._unlimited_connection():
            with suppress(Unavailable):
                return await connection.publish(event)
        answer = await self.post("/events", event.to_json())
        if not isinstance(accepted := dig(answer, "accepted"), bool):
            raise Unavailable("the relay's answer is malformed")
        refusals.check_stored(accepted, one_line(str(answer.get("message")), 200))

    def can_spare(self, events: int = 1) -> bool:
        """Take from the share of the quota that cosmetic events may use, if enough is left."""
        now = trio.current_time()
        if not self._unlimited_connection() or now < self._http_limited_until:
            return False
        paid_until = max(self._cosmetics_paid_until, now - 30)
        paid_until += events * 60 / COSMETIC_SHARE[bool(self.auth_tags)]
        if paid_until <= now:
            self._cosmetics_paid_until = paid_until
        return paid_until <= now

    async def publish_best_effort(self, event: Event) -> bool:
        """Publish over the socket alone. Returns False if it is worth another try."""
        if not (connection := self._unlimited_connection()):
            return False
        try:
            await connection.publish(event)
        except Unavailable:
            return False
        except Rejected as error:
            log.debug("the relay refused an event of kind %d: %s", event.kind, error)
        return True

    async def query_raw(self, *filters: Json) -> list[Any]:
        found = await self.post("/query", filters)
        if not isinstance(found, list):
            raise Unavailable("the relay's answer is malformed")
        return found

    async def query(self, *filters: Json) -> list[Event]:
        """Valid events, oldest first. Here an empty result does mean that there are none."""
        return events.parse_all(await self.query_raw(*filters))

    async def query_over_socket(self, *filters: Json) -> list[Event]:
        """A cheaper query, for when a missing event is no disaster."""
        connection = self._connection
        if connection and trio.current_time() >= connection.requests_limited_until:
            with suppress(Unavailable):
                return events.parse_all(await connection.query_over_socket(filters))
        return await self.query(*filters)

    async def info(self) -> Json:
        """Its NIP-11 document; empty if it has none."""
        try:
            accept = {"accept": "application/nostr+json"}
            response = await self.network.request("GET", f"{self.http_url}/", accept)
        except NetworkError as error:
            raise Unavailable(str(error)) from None
        if response.status >= 500:
            raise Unavailable(f"HTTP {response.status}")
        document = from_json(response.body)
        return document if isinstance(document, dict) else {}

    def credentials(self, kind: int, tags: list[list[str]], content: str = "") -> dict[str, str]:
        proof = events.sign(self.keys, kind, [*tags, ["nonce", secrets.token_hex(8)]], content)
        token = base64.b64encode(to_json(proof.to_json()).encode()).decode()
        headers = {"x-auth-tag": json.dumps(self.auth_tags[0])} if self.auth_tags else {}
        return headers | {"authorization": f"Nostr {token}"}

    def login(self, challenge: str) -> Event:
        tags = [["relay", self.url], ["challenge", one_line(challenge, 1000)], *self.auth_tags]
        return events.sign(self.keys, Kind.LOGIN, tags)

    def _unlimited_connection(self) -> Connection | None:
        connection = self._connection
        usable = (
            connection
            and not connection.closed
            and trio.current_time() >= connection.events_limited_until
        )
        return connection if usable else None

    async def post(self, path: str, payload: object) -> Any:
        if (wait := self._http_limited_until - trio.current_time()) > 0:
            raise Unavailable("the relay's HTTP quota is used up", min(wait, refusals.LONGEST_WAIT))
        url, body = self.http_url + path, to_json(payload).encode()
        tags = [["u", url], ["method", "POST"], ["payload", hashlib.sha256(body).hexdigest()]]
        headers = self.credentials(Kind.HTTP_AUTH, tags) | {"content-type": "application/json"}
        try:
            response = await self.network.request("POST", url, headers, body)
        except NetworkError as error:
            raise Unavailable(str(error)) from None
        answer = from_json(response.body)
        if response.status == 200:
            return answer
        if not isinstance(words := dig(answer, "error"), str):
            # Not the relay's own word, so some proxy's: only a body too large is final.
            raise (Rejected if response.status == 413 else Unavailable)(f"HTTP {response.status}")
        if limited := refusals.quota_wait(words):
            self._http_limited_until = trio.current_time() + limited
        raise refusals.refusal(one_line(words, 200), response.status)

    async def _stay_connected(self, node: Node, store: Store) -> None:
        proven = await store.read(chats.note, "buzz", "relay") == self.url
        answered, failures = False, 0
        while True:
            began, refused = trio.current_time(), False
            try:
                async with self.network.connect(self.url) as socket:
                    answered, connection = True, Connection(socket)
                    await connection.log_in(self.login)
                    if not proven:
                        await store.write(chats.set_note, "buzz", "relay", self.url)
                    proven, self._connection = True, connection
                    self._connected.set()
                    log.info("logged in to %s as %s", self.url, self.keys.public)
                    node.ready()
                    await connection.run()
                    reason = connection.closed
            except* NetworkError as errors:
                error = first_cause(errors)
                reason, refused = explain(self.url, error), isinstance(error, LoginRefused)
                answered = answered or isinstance(error, HandshakeFailed)
            # A new address is a mistake if nothing is there, or if its relay refuses us. Any
            # other reply may come from a proxy whose relay is still starting.
            if not proven and (refused or not answered):
                raise Fatal(reason)
            failures = 1 if trio.current_time() - began > STEADY_AFTER + 10 else failures + 1
            if reason != node.trouble:
                log.warning("no link to the relay: %s", reason)
            node.ready()
            node.state, node.trouble = "reconnecting", reason
            await trio.sleep(backoff(failures, first=0.1))


def explain(url: str, error: BaseException) -> str:
    if isinstance(error, LoginRefused):
        return (
            f"the relay at {url} refused the login ({error}); check that BUZZ_PRIVATE_KEY is "
            "admitted or has a BUZZ_AUTH_TAG, that BUZZ_RELAY_URL is spelt as the relay spells "
            "it, and that this machine's clock is right"
        )
    return (
        f"BUZZ_RELAY_URL (--relay-url): cannot reach {url} ({describe(error)}); check that the "
        "relay is up, and that the address is spelt as the relay spells it"
    )
