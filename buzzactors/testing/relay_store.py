"""What the stand-in relay holds, and the rules by which it accepts and finds events. No I/O."""

import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable

import attrs

from buzzactors.base.clock import now
from buzzactors.base.text import Json, to_json
from buzzactors.buzz import events
from buzzactors.buzz.events import SPEECH_KINDS, Event, Kind
from buzzactors.buzz.keys import Keys

CREATE_CHANNEL, ADD_MEMBER, REMOVE_MEMBER, EDIT_CHANNEL, OPEN_DM = 9007, 9000, 9001, 9002, 41010
MAX_LIMIT = 1000
MAX_CONTENT = 256 * 1024
MAX_DRIFT = 900


class Refusal(Exception):
    pass


@attrs.define
class Room:
    id: str
    name: str
    type: str
    private: bool
    members: dict[str, str]  # from key to role
    archived: bool = False

    def admits(self, key: str) -> bool:
        return not self.private or key in self.members


class EventStore:
    def __init__(
        self, broadcast: Callable[[Event, str], None], evict: Callable[[str, str], None]
    ) -> None:
        self.keys = Keys(b"\x01" * 32)
        self.rooms: dict[str, Room] = {}
        self.events: dict[str, Event] = {}
        self.deleted: set[str] = set()
        self._room_of: dict[str, str] = {}
        self._index: dict[object, list[Event]] = defaultdict(list)  # by room, and by kind
        self._newest: dict[tuple[int, str, str], Event] = {}  # of replaceable events
        self._broadcast = broadcast
        self._evict = evict

    def accept(self, event: Event) -> str:
        """Returns the text of the OK. The order of the checks is the real relay's."""
        if 20000 <= event.kind < 30000:
            self._broadcast(event, event.value("h"))
            return ""
        if abs(event.created_at - now()) > MAX_DRIFT:
            raise Refusal("invalid: event timestamp too far from server time")
        if len(event.content.encode()) > MAX_CONTENT:
            raise Refusal("invalid: content exceeds maximum size")
        room = self._room_for(event)
        if event.kind in SPEECH_KINDS:
            self._check_thread(event, room)
        if "\0" in event.content or any("\0" in item for tag in event.tags for item in tag):
            raise Refusal("error: internal server error")
        if event.id in self.events:
            return "duplicate:"
        if event.kind == Kind.REACTION and any(
            (e.pubkey, e.content) == (event.pubkey, event.content)
            for e in self.find(
                {"kinds": [Kind.REACTION], "#e": event.values("e")[-1:]}, event.pubkey
            )
        ):
            raise Refusal("duplicate: reaction already exists")
        self._store(event, room)
        return self._act_on(event)

    def find(self, wanted: Json, reader: str) -> list[Event]:
        mark = (-wanted["until"], wanted["before_id"]) if "before_id" in wanted else None
        found = [
            event
            for event in self._candidates(wanted)
            if event.id not in self.deleted
            and matches(wanted, event, self._room_of[event.id])
            and self.readable(self._room_of[event.id], reader)
            and (not mark or (-event.created_at, event.id) > mark)
        ]
        found.sort(key=lambda event: (-event.created_at, event.id))
        return found[: min(wanted.get("limit", MAX_LIMIT), MAX_LIMIT)]

    def forget_messages(self) -> None:
        """For long runs, in which the stand-in would become the slow part."""
        gone = {event.id for event in self._index.pop(Kind.MESSAGE, ())}
        for id in gone:
            del self.events[id], self._room_of[id]
            self._index.pop(id, None)
        for room in self.rooms:
            self._index[room] = [event for event in self._index[room] if event.id not in gone]

    def readable(self, room: str, reader: str) -> bool:
        return not room or (room in self.rooms and self.rooms[room].admits(reader))

    def _candidates(self, wanted: Json) -> Iterable[Event]:
        if "ids" in wanted:
            return [self.events[id] for id in wanted["ids"] if id in self.events]
        names = wanted.get("#e") or wanted.get("#h") or wanted.get("kinds") or []
        return {event.id: event for name in names for event in self._index[name]}.values()

    def _room_for(self, event: Event) -> str:
        id = event.value("h")
        if event.kind in (Kind.REACTION, Kind.DELETION, Kind.EDIT):
            target = self.events.get(event.values("e")[-1] if event.has("e") else "")
            if not target:
                raise Refusal("invalid: target event not found")
            if event.kind != Kind.REACTION and target.pubkey != event.pubkey:
                raise Refusal("invalid: must be event author")
            id = self._room_of[target.id]
        if event.kind == CREATE_CHANNEL or (not id and event.kind not in SPEECH_KINDS):
            return ""
        if not id or not self.readable(id, event.pubkey):
            raise Refusal("restricted: not a channel member")
        if self.rooms[id].archived and event.kind != EDIT_CHANNEL:
            raise Refusal("invalid: channel is archived")
        return id

    def _check_thread(self, event: Event, room: str) -> None:
        if parent_id := event.marked("reply"):
            parent = self.events.get(parent_id)
            if not parent or parent_id in self.deleted:
                raise Refusal("invalid: reply parent not found")
            if self._room_of[parent_id] != room:
                raise Refusal("invalid: parent event belongs to a different channel")
            if event.thread_root != (parent.thread_root or parent.id):
                raise Refusal("invalid: root tag does not match thread ancestry")

    def _store(self, event: Event, room: str) -> None:
        if event.kind == Kind.PROFILE or 10000 <= event.kind < 40000:
            address = (event.kind, event.pubkey, event.value("d"))
            if older := self._newest.get(address):
                self.deleted.add(older.id)
            self._newest[address] = event
        self.events[event.id], self._room_of[event.id] = event, room
        for name in (room, event.kind, *event.values("e")):
            self._index[name].append(event)
        self._broadcast(event, room)

    def _act_on(self, event: Event) -> str:
        id, member = event.value("h"), event.value("p")
        if event.kind in (Kind.DELETION, Kind.MODERATOR_DELETION):
            self.deleted.add(event.value("e"))
        elif event.kind == CREATE_CHANNEL:
            type, private = (
                event.value("channel_type") or "stream",
                event.value("visibility") == "private",
            )
            self.rooms[id] = Room(id, event.value("name"), type, private, {event.pubkey: "owner"})
            self._describe(self.rooms[id])
        elif event.kind == ADD_MEMBER:
            self.rooms[id].members[member] = event.value("role") or "member"
            self._describe(self.rooms[id], Kind.MEMBER_ADDED, [member])
        elif event.kind == REMOVE_MEMBER:
            self.rooms[id].members.pop(member, None)
            self._evict(member, id)
            self._describe(self.rooms[id], Kind.MEMBER_REMOVED, [member])
        elif event.kind == EDIT_CHANNEL:
            self.rooms[id].archived = event.value("archived") == "true"
            self.rooms[id].name = event.value("name") or self.rooms[id].name
            self._describe(self.rooms[id])
        elif event.kind == OPEN_DM:
            people = sorted({event.pubkey, *event.values("p")})
            id = str(uuid.uuid5(uuid.NAMESPACE_OID, "".join(people)))
            if created := id not in self.rooms:
                self.rooms[id] = Room(id, "DM", "dm", True, dict.fromkeys(people, "member"))
                self._describe(self.rooms[id], Kind.MEMBER_ADDED, people)
            return "response:" + to_json({"channel_id": id, "created": created})
        return ""

    def _describe(self, room: Room, news: int = 0, about: Iterable[str] = ()) -> None:
        tags = [
            ["name", room.name],
            ["t", room.type],
            ["private" if room.private else "public"],
            ["closed"],
        ]
        tags += [["hidden"], *(["p", key] for key in room.members)] if room.type == "dm" else []
        if room.archived:
            tags.append(["archived", "true"])
        members = [["p", key, "", role] for key, role in room.members.items()]
        for kind, rest in ((Kind.CHANNEL, tags), (Kind.MEMBERS, members)):
            older = self._newest.get((kind, self.keys.public, room.id))
            when = max(int(now()), older.created_at + 1 if older else 0)
            self._store(events.sign(self.keys, kind, [["d", room.id], *rest], "", when), room.id)
        for key in about:
            self._store(events.sign(self.keys, news, [["p", key], ["h", room.id]]), "")


def matches(wanted: Json, event: Event, room: str) -> bool:
    for name, value in wanted.items():
        match name:
            case "kinds":
                fits = event.kind in value
            case "ids":
                fits = event.id in value
            case "authors":
                fits = event.pubkey in value
            case "since":
                fits = event.created_at >= value
            case "until":
                fits = event.created_at <= value
            case "#h":
                fits = room in value
            case _:
                fits = not name.startswith("#") or any(v in value for v in event.values(name[1:]))
        if not fits:
            return False
    return True
