"""The observer actor: shows the owner's Buzz Desktop the agent at work, and obeys its controls."""

import json
import logging
from contextlib import suppress

import attrs
import trio

from buzzactors.acp.messages import Choose, Trace
from buzzactors.actors import ActorDied, Mailbox, Node, Spec
from buzzactors.base.cache import Cache
from buzzactors.base.clock import now
from buzzactors.base.text import Json, objects
from buzzactors.buzz import events, nip44, rules
from buzzactors.buzz.events import Event, Kind
from buzzactors.buzz.options import BuzzOptions
from buzzactors.buzz.origin import channel_of, keys_in
from buzzactors.buzz.relay import Relay
from buzzactors.buzz.telemetry import Telemetry
from buzzactors.chat.intake import admit
from buzzactors.chat.interface import Rejected, Unavailable
from buzzactors.store import chats, inbox
from buzzactors.store.actor import Store
from buzzactors.store.records import Command

log = logging.getLogger(__name__)

MODEL_TOPIC = "buzz.models"  # from channel to the model that the owner chose for it
CONTROL_MAX_AGE = 300
FRAME_EVERY = 1
_ANNOUNCEMENT_KINDS = (30617, 30621)


class Observer:
    def __init__(self, options: BuzzOptions, relay: Relay, store: Store, agent: Mailbox) -> None:
        self._options = options
        self._relay = relay
        self._store = store
        self._agent = agent
        self._key = nip44.conversation_key(relay.keys, options.owner)
        self._telemetry = Telemetry()
        self._has_news = trio.Event()
        self._mailbox = Mailbox()
        self._obeyed: Cache[str, bool] = Cache(1000)
        self._recent_keys: dict[str, None] = {}
        self.trace(Trace("harness_started", None, {"relayUrl": relay.url}))

    def spec(self) -> Spec:
        return Spec("buzz.observer", self._run, self._mailbox)

    def trace(self, trace: Trace) -> None:
        if trace.kind == "pool":
            whose = {"pubkey": self._relay.keys.public, "relayUrl": self._relay.url}
            payload = trace.payload | whose | {"startNonce": self._options.start_nonce}
            trace = Trace("managed_agent_runtime_lifecycle", None, payload)
        elif trace.kind == "session_config_captured" and (key := trace.key):
            trace = attrs.evolve(trace, payload=trace.payload | {"relayUrl": self._relay.url})
            self._recent_keys.pop(key, None)
            self._recent_keys[key] = None
            if len(self._recent_keys) > 2000:
                del self._recent_keys[next(iter(self._recent_keys))]
        self._telemetry.add(trace)
        self._has_news.set()

    def overhear(self, event: Event) -> None:
        if (
            event.kind == Kind.OBSERVER
            and event.pubkey == self._options.owner
            and event.value("frame") == "control"
            and event.value("agent") == self._relay.keys.public
            and abs(event.created_at - now()) <= CONTROL_MAX_AGE
            and not self._obeyed.get(event.id)
        ):
            self._obeyed.put(event.id, True, 2 * CONTROL_MAX_AGE)
            self._mailbox.notify((event.id, event.content))

    async def _run(self, node: Node) -> None:
        node.ready()
        async with trio.open_nursery() as tasks:
            tasks.start_soon(self._send_frames)
            tasks.start_soon(self._show_life)
            while True:
                if isinstance(control := (await self._mailbox.receive()).message, tuple):
                    await self._obey(*control)

    async def _send_frames(self) -> None:
        me = self._relay.keys
        tags = [["p", self._options.owner], ["agent", me.public], ["frame", "telemetry"]]
        while True:
            if not self._telemetry:
                self._has_news = trio.Event()
                await self._has_news.wait()
            if self._relay.can_spare():
                sealed = nip44.encrypt(self._key, self._telemetry.next_frame())
                await self._relay.publish_best_effort(events.sign(me, Kind.OBSERVER, tags, sealed))
            await trio.sleep(FRAME_EVERY)

    async def _show_life(self) -> None:
        while every := self._options.turn_liveness_secs:
            await trio.sleep(every)
            for key in list(self._telemetry.turns):
                self.trace(Trace("turn_liveness", key, {}))

    async def _obey(self, id: str, sealed: str) -> None:
        try:
            control = json.loads(nip44.decrypt(self._key, sealed))
            match control:
                case {"type": "cancel_turn", "channelId": channel}:
                    result = await self._cancel(id, rules.channel_id(channel))
                case {"type": "switch_model", "channelId": channel, "modelId": str(model)}:
                    result = await self._switch_model(rules.channel_id(channel), model)
                case {"type": "publish_project_owner_announcements"}:
                    result = await self._announce(objects(control.get("announcements")))
                case _:
                    return
        except ValueError as error:
            log.warning("skipped a control frame: %s", error)
            return
        echoed = {
            name: control[name] for name in ("type", "requestId", "modelId") if name in control
        }
        key = f"buzz:channel:{control['channelId']}" if "channelId" in control else None
        self.trace(Trace("control_result", key, echoed | result))

    async def _cancel(self, id: str, channel: str) -> Json:
        running = {m.key: m for m in await self._store.read(inbox.running, keys_in(channel))}
        cancels = [
            attrs.evolve(
                message, id=f"{id}:{key}", text="", trusted=True, command=Command("cancel")
            )
            for key, message in running.items()
        ]
        await admit(self._store, cancels)
        return {"status": "sent" if cancels else "no_active_turn"}

    async def _switch_model(self, channel: str, model: str) -> Json:
        """Open sessions switch where they are, and keep their history; later ones start on it."""
        results = []
        for key in [key for key in self._recent_keys if channel_of(key) == channel]:
            with suppress(ActorDied):
                if choices := await self._agent.ask(Choose(key, "model", model)):
                    results.append(choices)
        if any(model not in choices.offered for choices in results):
            return {"status": "unsupported_model"}
        if any(model != choices.current for choices in results):
            return {"status": "failure"}
        await self._store.write(chats.set_note, MODEL_TOPIC, channel, model)
        return {"status": "switched" if results else "no_active_turn"}

    async def _announce(self, announcements: list[Json]) -> Json:
        try:
            if not 1 <= len(announcements) <= 2:
                raise ValueError("there must be one or two announcements")
            signed = [self._sign(announcement) for announcement in announcements]
        except ValueError as error:
            return {"status": "error", "error": str(error), "events": []}
        published: list[Json] = []
        for event in signed:
            try:
                await self._relay.publish(event)
            except (Unavailable, Rejected) as error:
                return {"status": "error", "error": str(error), "events": published}
            published.append(event.to_json())
        return {"status": "ok", "events": published}

    def _sign(self, announcement: Json) -> Event:
        match announcement:
            case {"kind": int(kind), "content": str(content), "tags": list(tags)} if (
                kind in _ANNOUNCEMENT_KINDS
                and all(isinstance(t, list) and all(isinstance(s, str) for s in t) for t in tags)
                and isinstance(when := announcement.get("createdAt"), int | None)
            ):
                event = events.sign(self._relay.keys, kind, tags, content, when)
                if event.value("d"):
                    return event
        raise ValueError("an announcement must be of kind 30617 or 30621, with a d tag")
