"""Slash commands, menus and buttons. They pass the same gates as messages."""

import logging
import re
from collections.abc import Awaitable, Callable

import attrs

from buzzactors.acp.messages import Choices
from buzzactors.base.clock import now
from buzzactors.base.text import Json, dig
from buzzactors.chat.intake import admit
from buzzactors.chat.interface import Rejected, Unavailable
from buzzactors.discord import model
from buzzactors.discord.gates import Gates
from buzzactors.discord.model import Channel, Id, Member, Origin, User
from buzzactors.discord.rest import mentions_allowed
from buzzactors.store.records import Command, Message

log = logging.getLogger(__name__)

COMMANDS = {
    "models": ("Choose this conversation's model", Command("model")),
    "agents": ("Choose this conversation's agent or mode", Command("mode")),
    "cancel": ("Stop the running turn", Command("cancel")),
    "cancel-all": ("Stop the running turn and drop what waits", Command("cancel", "all")),
    "reset": ("Start a new, empty session", Command("reset", "all")),
    "status": ("Show this conversation's state, tokens and cost", Command("status")),
}
SLASH, COMPONENT = 2, 3
REPLY, DEFER, DEFER_UPDATE = 4, 5, 6
EPHEMERAL = 64
MENU_PAGE = 25


@attrs.frozen
class Interaction:
    id: Id
    application_id: Id
    channel_id: Id
    token: str
    type: int
    member: Member | None = None
    user: User | None = None


def approval_buttons(code: str, thread: str) -> list[Json]:
    """They name their conversation, since a request that can get no thread is posted outside it."""
    buttons = [
        {"type": 2, "style": style, "label": word.title(), "custom_id": f"{word} {code} {thread}"}
        for word, style in (("approve", 3), ("deny", 4))
    ]
    return [{"type": 1, "components": buttons}]


def menu(what: str, choices: Choices, page: int) -> list[Json]:
    values = sorted(
        (v for v in dict.fromkeys(choices.offered) if 0 < len(v) <= 100),
        key=lambda v: v != choices.current,
    )
    last = max(len(values) - 1, 0) // MENU_PAGE
    page = min(page, last)
    shown = values[page * MENU_PAGE : (page + 1) * MENU_PAGE]
    options = [{"label": v, "value": v, "default": v == choices.current} for v in shown]
    turns = [
        {"type": 2, "style": 2, "label": label, "custom_id": f"{what} page {to}"}
        for label, to in (("◀", page - 1), ("▶", page + 1))
        if 0 <= to <= last
    ]
    rows = [
        [{"type": 3, "custom_id": f"{what} pick", "options": options}] if options else [],
        turns,
    ]
    return [{"type": 1, "components": row} for row in rows if row]


@attrs.frozen
class Interactions:
    gates: Gates
    channel: Callable[[str], Awaitable[Channel | None]]

    async def register(self, application: str) -> None:
        listed = [
            {"name": name, "description": text, "type": 1} for name, (text, _) in COMMANDS.items()
        ]
        try:
            await self.gates.rest.call_with_retry(
                "PUT", "/applications/{}/commands", application, body=listed
            )
        except Rejected as refusal:
            log.warning("cannot register the slash commands: %s", refusal)

    async def handle(self, raw: Json) -> None:
        if not (asked := model.parse(raw, Interaction)) or not (
            meaning := _meaning(asked, raw.get("data"))
        ):
            return None
        command, page = meaning
        user, channel = (
            (asked.member and asked.member.user) or asked.user,
            await self.channel(asked.channel_id),
        )
        if not user or not channel or not re.fullmatch(r"[\w.:=-]+", asked.token):
            return None
        if refusal := self._refusal(user, channel, command):
            return await self._acknowledge(
                asked, REPLY, {"content": refusal, "flags": EPHEMERAL, **mentions_allowed()}
            )
        if asked.type == COMPONENT and command.name not in ("approve", "deny"):
            await self._acknowledge(asked, DEFER_UPDATE, None)
        else:
            await self._acknowledge(asked, DEFER, {"flags": EPHEMERAL})
        origin = Origin(
            channel.id,
            "",
            channel.id,
            interaction=f"{asked.application_id}/{asked.token}",
            page=page,
        )
        message = Message(
            asked.id,
            f"discord:{command.thread or channel.id}",
            user.id,
            "",
            now(),
            place=asked.id,
            channel=channel.home,
            in_thread=channel.is_thread,
            trusted=self.gates.access.trusts(user.id),
            from_owner=user.id in self.gates.access.owners,
            private=channel.is_dm,
            command=command,
            detail=origin.to_json(),
        )
        await admit(self.gates.store, [message])

    def _refusal(self, user: User, channel: Channel, command: Command) -> str:
        access = self.gates.access
        if not access.admits(user.id) or not self.gates.serves(channel):
            return "🚫 You cannot use this bot here."
        if command.name in ("approve", "deny") and user.id not in access.owners:
            return "🚫 Only an owner can answer that."
        if not (channel.is_thread or channel.is_dm or command.thread):
            return "Use this in one of my threads. Mention me to open one."
        return ""

    async def _acknowledge(self, asked: Interaction, kind: int, data: Json | None) -> None:
        body = {"type": kind, **({"data": data} if data else {})}
        try:
            await self.gates.rest.call(
                "POST", "/interactions/{}/{}/callback", asked.id, asked.token, body=body
            )
        except (Unavailable, Rejected) as error:
            log.warning("cannot acknowledge a command: %s", error)


def _meaning(asked: Interaction, data: object) -> tuple[Command, int] | None:
    """The command, and the page of its menu to show."""
    if asked.type == SLASH:
        known = COMMANDS.get(str(dig(data, "name")))
        return (known[1], 0) if known else None
    match str(dig(data, "custom_id")).split(), dig(data, "values"):
        case ["approve" | "deny" as word, code, *thread], _:
            return Command(word, code, thread="".join(thread)), 0
        case ["model" | "mode" as what, "pick"], [str(value)]:
            return Command(what, value), 0
        case ["model" | "mode" as what, "page", page], _ if page.isdecimal() and len(page) < 10:
            return Command(what), int(page)
    return None
