"""A stand-in for Buzz's relay: its frames, HTTP routes, logins and quotas. No I/O."""

import base64
import hashlib
import json
from collections import Counter
from collections.abc import Callable, Mapping
from itertools import count
from typing import Any

import attrs

from buzzactors.base.clock import now
from buzzactors.base.network import Response
from buzzactors.base.text import Json, to_json
from buzzactors.buzz import attestation, events
from buzzactors.buzz.events import Event, Kind
from buzzactors.testing.relay_store import MAX_LIMIT, EventStore, Refusal, matches

MAX_CHANNELS = 128
MAX_SUBSCRIPTIONS = 1024
_FOR_ITS_SUBJECT_ONLY = {Kind.OBSERVER, Kind.MEMBER_ADDED, Kind.MEMBER_REMOVED, Kind.TURN_METRIC}


@attrs.frozen
class Quotas:
    """Per key. The defaults are the real relay's."""

    frames_per_5s: int = 50
    events_per_minute: int = 60  # twice as many for a bot with an owner
    http_per_minute: int = 300


UNLIMITED = Quotas(10**9, 10**9, 10**9)


class StandInRelay:
    def __init__(self, url: str, quotas: Quotas = UNLIMITED) -> None:
        self.url = url
        self.quotas = quotas
        self.rationed: set[str] | None = None  # the keys that the quotas hold for; None for all
        self.delivers_to_groups = True  # older relays do not
        self.store = EventStore(self._broadcast, self._evict)
        self.blobs: dict[str, bytes] = {}  # by hash
        self.ephemeral: list[Event] = []
        self.calls: Counter[tuple[str, str]] = Counter()  # by key, and frame type or path
        self.peers: list[Peer] = []
        self._windows: dict[tuple[str, str], tuple[float, int]] = {}
        self._used_proofs: set[str] = set()
        self._challenges = count()

    def connect(self, send: Callable[[str], None]) -> "Peer":
        self.peers.append(peer := Peer(self, send, f"challenge-{next(self._challenges)}"))
        return peer

    def http(self, method: str, path: str, headers: Mapping[str, str], body: bytes) -> Response:
        if method == "GET" and path in ("/", "/info"):
            return _answer(
                200, {"self": self.store.keys.public, "limitation": {"max_limit": MAX_LIMIT}}
            )
        if path == "/upload" or path.startswith("/media/"):
            return self._media(method, path, proof_in(headers), body)
        if (method, path) not in (("POST", "/events"), ("POST", "/query")):
            return Response(404, b"")
        if not (key := self._http_signer(path, headers, body)):
            return _answer(401, {"error": "NIP-98: verification failed"})
        self.calls[key, path] += 1
        try:
            self.charge(key, "http", self.quotas.http_per_minute, 60)
            if path == "/query":
                self.check_filters(filters := json.loads(body), key)
                return _answer(
                    200, [e.to_json() for one in filters for e in self.store.find(one, key)]
                )
            event, words = self.submit(json.loads(body), key)
            return _answer(200, {"event_id": event.id, "accepted": True, "message": words})
        except Refusal as refusal:
            prefix = str(refusal).partition(":")[0]
            status = {"rate-limited": 429, "error": 500}.get(prefix, 400)
            return _answer(status, {"error": str(refusal).removeprefix("error: ")})

    def submit(self, raw: object, key: str) -> tuple[Event, str]:
        if not (event := events.parse(raw)):
            raise Refusal("invalid: bad signature")
        if event.pubkey != key:
            raise Refusal("invalid: event pubkey does not match authenticated identity")
        return event, self.store.accept(event)

    def charge(self, key: str, budget: str, limit: int, seconds: int) -> None:
        began, used = self._windows.get((key, budget), (0, 0))
        if now() >= began + seconds:
            began, used = now(), 0
        self._windows[key, budget] = (began, used + 1)
        if used >= limit and (self.rationed is None or key in self.rationed):
            self.calls[key, "refused"] += 1
            raise Refusal(f"rate-limited: quota exceeded; retry in {int(began + seconds - now())}s")

    def check_filters(self, filters: list[Json], key: str) -> None:
        if sum(len(one.get("#h", ())) for one in filters) > MAX_CHANNELS:
            raise Refusal("restricted: too many explicit channels")
        for one in filters:
            gated = _FOR_ITS_SUBJECT_ONLY & set(one.get("kinds", _FOR_ITS_SUBJECT_ONLY))
            if gated and "ids" not in one and one.get("#p") != [key]:
                raise Refusal("restricted: p-gated events require #p matching your pubkey")

    def _media(self, method: str, path: str, proof: Event | None, body: bytes) -> Response:
        uploading = method == "PUT"
        hash = hashlib.sha256(body).hexdigest() if uploading else path.removeprefix("/media/")[:64]
        if (
            not proof
            or not proof.content
            or (proof.kind, proof.value("t"), proof.value("x"))
            != (Kind.MEDIA_AUTH, "upload" if uploading else "get", hash)
        ):
            return _answer(401, {"error": "authentication failed"})
        if not uploading:
            return Response(200, self.blobs[hash]) if hash in self.blobs else Response(404, b"")
        png = body.startswith(b"\x89PNG")
        if png and (b"tEXt" in body or b"pHYs" in body):
            return _answer(422, {"error": "media contains metadata"})
        self.blobs[hash] = body
        type, ending = ("image/png", "png") if png else ("application/octet-stream", "bin")
        url = f"http{self.url.removeprefix('ws')}/media/{hash}.{ending}"
        return _answer(200, {"url": url, "sha256": hash, "size": len(body), "type": type})

    def _http_signer(self, path: str, headers: Mapping[str, str], body: bytes) -> str:
        proof = proof_in(headers)
        if not proof or proof.kind != Kind.HTTP_AUTH or proof.id in self._used_proofs:
            return ""
        self._used_proofs.add(proof.id)
        fits = (
            proof.value("u") == "http" + self.url.removeprefix("ws") + path
            and proof.value("payload") in ("", hashlib.sha256(body).hexdigest())
            and abs(proof.created_at - now()) <= 60
        )
        return proof.pubkey if fits else ""

    def _broadcast(self, event: Event, room: str) -> None:
        if 20000 <= event.kind < 30000:
            self.ephemeral.append(event)
        for peer in self.peers:
            peer.offer(event, room)

    def _evict(self, key: str, room: str) -> None:
        for peer in self.peers:
            if peer.key == key:
                peer.lose(room)


class Peer:
    """One WebSocket, from the relay's side."""

    def __init__(self, relay: StandInRelay, send: Callable[[str], None], challenge: str) -> None:
        self.key = ""
        self.send_text = send
        self._relay = relay
        self._challenge = challenge
        self._has_owner = False
        self._subscriptions: dict[str, list[Json]] = {}
        self._listening: dict[
            str, dict[str, None]
        ] = {}  # from room, or "" for none, to subscriptions
        self._send("AUTH", challenge)

    def close(self) -> None:
        self._relay.peers.remove(self)

    def receive(self, text: str | bytes) -> None:
        try:
            frame = json.loads(text)
        except ValueError:
            frame = None
        match frame:
            case ["AUTH", {"id": id} as raw]:
                self._log_in(id, events.parse(raw))
            case ["EVENT", {"id": id}] if not self.key:
                self._send("OK", id, False, "auth-required: not authenticated")
            case ["EVENT", {"id": id} as raw]:
                self._publish(id, raw)
            case ["REQ", str(id), *filters] if 0 < len(filters) <= 10:
                try:
                    self._subscribe(id, filters)
                except Refusal as refusal:
                    self._send("CLOSED", id, str(refusal))
            case ["CLOSE", str(id)]:
                self._drop(id, "")
            case _:
                self._send("NOTICE", "invalid message: malformed frame")

    def offer(self, event: Event, room: str) -> None:
        for id in self._listening.get(room, ()):
            if any(matches(one, event, room) for one in self._subscriptions[id]):
                self._send("EVENT", id, event.to_json())

    def lose(self, room: str) -> None:
        for id in self._listening.pop(room, {}):
            if not any(id in others for others in self._listening.values()):
                self._drop(id, "restricted: channel access revoked")

    def _log_in(self, id: str, login: Event | None) -> None:
        if (
            login
            and not self.key
            and (
                login.kind == Kind.LOGIN
                and login.value("challenge") == self._challenge
                and login.value("relay").rstrip("/") == self._relay.url
                and abs(login.created_at - now()) <= 60
            )
        ):
            self.key, self._has_owner = login.pubkey, bool(attestation.owner_of(login))
            self._send("OK", id, True, "")
        else:
            self._send("OK", id, False, "auth-required: verification failed")

    def _publish(self, id: str, raw: Json) -> None:
        relay = self._relay
        relay.calls[self.key, "EVENT"] += 1
        try:
            relay.charge(self.key, "frames", relay.quotas.frames_per_5s, 5)
            relay.charge(self.key, "events", relay.quotas.events_per_minute << self._has_owner, 60)
        except Refusal as refusal:
            return self._send("NOTICE", str(refusal))
        try:
            self._send("OK", id, True, relay.submit(raw, self.key)[1])
        except Refusal as refusal:
            self._send("OK", id, False, str(refusal))

    def _subscribe(self, id: str, filters: list[Json]) -> None:
        relay = self._relay
        if not self.key:
            raise Refusal("auth-required: authenticate before subscribing")
        relay.calls[self.key, "REQ"] += 1
        relay.charge(self.key, "frames", relay.quotas.frames_per_5s, 5)
        relay.check_filters(filters, self.key)
        if len(self._subscriptions) >= MAX_SUBSCRIPTIONS:
            raise Refusal("error: too many subscriptions")
        rooms = [""]
        if all("#h" in one for one in filters):
            named = {room for one in filters for room in one["#h"]}
            if not (rooms := [room for room in named if relay.store.readable(room, self.key)]):
                raise Refusal("restricted: not a channel member")
            rooms *= len(named) == 1 or relay.delivers_to_groups
        self._subscriptions[id] = filters
        for room in rooms:
            self._listening.setdefault(room, {})[id] = None
        for one in filters:
            for event in relay.store.find(one, self.key) if one.get("limit") != 0 else ():
                self._send("EVENT", id, event.to_json())
        self._send("EOSE", id)

    def _drop(self, id: str, reason: str) -> None:
        for one in self._subscriptions.pop(id, ()):
            for room in ("", *one.get("#h", ())):
                self._listening.get(room, {}).pop(id, None)
        self._send("CLOSED", id, reason)

    def _send(self, *frame: object) -> None:
        self.send_text(to_json(frame))


def proof_in(headers: Mapping[str, str]) -> Event | None:
    try:
        return events.parse(
            json.loads(base64.b64decode(headers["authorization"].removeprefix("Nostr ")))
        )
    except (KeyError, ValueError):
        return None


def _answer(status: int, body: Any) -> Response:
    return Response(status, to_json(body).encode())
