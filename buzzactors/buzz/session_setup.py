"""What a session is told once: its title, its system prompt and its tools."""

import hmac
import json
import logging
from contextlib import suppress
from pathlib import Path

import trio

from buzzactors.acp.messages import SessionSetup
from buzzactors.base.cache import Cache
from buzzactors.base.clock import iso
from buzzactors.base.text import Json, one_line
from buzzactors.buzz import events, nip44
from buzzactors.buzz.events import Event, Kind
from buzzactors.buzz.options import BuzzOptions
from buzzactors.buzz.origin import Origin
from buzzactors.buzz.prompt import quoted
from buzzactors.buzz.relay import Relay
from buzzactors.chat.interface import Rejected, Unavailable

log = logging.getLogger(__name__)

LOOKUP_TIMEOUT = 3
MEMORY_FRESH_FOR = 60
CHANNEL_FRESH_FOR = 600  # changes are also heard of live
SURVEY_LIMIT = 100
MAX_TITLE = 80
_CHANNEL_KINDS = (Kind.CANVAS, Kind.HUDDLE_INSTRUCTIONS)

_CLI_HELP = (
    "The `buzz` command is logged in as you; `buzz --help` lists what it can do. Your answer is "
    "posted without it. Keep what you must remember across conversations up to date with "
    "`buzz mem set core`."
)


def title(base: str, origin: Origin | None) -> str:
    base = one_line(base, 10_000)[:MAX_TITLE].rstrip()
    if not base or not origin or origin.is_dm or origin.channel_name in ("", "unknown"):
        return base
    name = origin.channel_name[: max(0, MAX_TITLE - len(f"{base} · #"))].rstrip()
    return f"{base} · #{name}" if name else base


def shared_credentials(options: BuzzOptions) -> dict[str, str]:
    assert options.keys
    env = {"BUZZ_RELAY_URL": options.relay_url}
    if options.share_key:
        env["BUZZ_PRIVATE_KEY"] = options.keys.nsec
    if options.auth_tag:
        env["BUZZ_AUTH_TAG"] = json.dumps(options.auth_tag, separators=(",", ":"))
    return env


class SetupBuilder:
    def __init__(self, options: BuzzOptions, relay: Relay) -> None:
        self._options = options
        self._relay = relay
        self._memory: Cache[None, str] = Cache(1)
        self._reading_memory = trio.Lock()  # so that many sessions at once share one lookup
        self._surveyed: Cache[None, bool] = Cache(1)  # whether the set below is complete
        self._surveying = trio.Lock()
        self._may_have_sections: set[str] = set()
        self._channels: Cache[str, tuple[str, ...]] = Cache(5_000)
        base = options.base_prompt_file
        if not base and not options.no_base_prompt:
            base = Path(__file__).with_name("base_prompt.md").read_text()
            base += f"- {_CLI_HELP}" if options.share_key else ""
        self._fixed = (
            _section("Base", base),
            _section("System", options.system_prompt or options.system_prompt_file),
            _section("Team Instructions", options.team_instructions),
        )

    def overhear(self, event: Event) -> None:
        if event.kind == Kind.ENGRAM:
            self._memory.forget(None)
        elif event.kind in (*_CHANNEL_KINDS, Kind.MEMBER_ADDED):
            self._channels.forget(event.value("h"))
            self._may_have_sections.add(event.value("h"))

    async def build(self, origin: Origin | None) -> SessionSetup:
        """Without an origin, for the heartbeat."""
        options, sections = self._options, list(self._fixed)
        if origin:
            sections += [await self._core_memory(), *await self._channel_sections(origin)]
        return SessionSetup(
            title(options.session_title, origin),
            tuple(filter(None, sections)),
            (self._mcp_server(None),) if options.mcp_command else (),
            # With its channel in its environment, the server belongs to one conversation.
            (self._mcp_server(origin),) if options.mcp_command and origin else (),
            keyed=origin is not None,
        )

    def _mcp_server(self, origin: Origin | None) -> Json:
        options = self._options
        env = shared_credentials(options) | {"BUZZ_ACP_DISPLAY_NAME": options.display_name}
        if origin and origin.channel_type == "stream":
            env["BUZZ_GIT_ORIGIN_CHANNEL_ID"] = origin.channel
        elif origin:
            env["BUZZ_GIT_ORIGIN_AGENT_NAME"] = title(options.session_title, None)
        return {
            "name": Path(options.mcp_command).stem,
            "command": options.mcp_command,
            "args": [],
            "env": [{"name": name, "value": value} for name, value in env.items() if value],
        }

    async def _core_memory(self) -> str:
        options = self._options
        if not options.owner or options.no_memory or options.memory is False:
            return ""
        with trio.move_on_after(LOOKUP_TIMEOUT):
            async with self._reading_memory:
                if self._memory.get(None) is None:
                    try:
                        self._memory.put(None, await self._read_memory(), MEMORY_FRESH_FOR)
                    except (Unavailable, Rejected, ValueError) as error:
                        log.warning("cannot read the core memory: %s", error)
                        self._memory.put(None, self._memory.last_known(None) or "", LOOKUP_TIMEOUT)
        return _section("Agent Memory — core", self._memory.last_known(None) or "")

    async def _read_memory(self) -> str:
        me, owner = self._relay.keys, self._options.owner
        key = nip44.conversation_key(me, owner)
        d = hmac.digest(key, b"agent-memory/v1/d-tag\0core", "sha256").hex()
        wanted = {"kinds": [Kind.ENGRAM], "authors": [me.public], "#p": [owner], "#d": [d]}
        engrams = [event for event in await self._relay.query(wanted) if event.pubkey == me.public]
        if not engrams:
            return (
                "There is none yet. Create it with `buzz mem set core`."
                if self._options.share_key
                else ""
            )
        newest = min(engrams, key=lambda event: (-event.created_at, event.id))
        match json.loads(nip44.decrypt(key, newest.content), object_pairs_hook=_without_repeats):
            case {"slug": "core", "profile": str(profile)}:
                return profile
        raise ValueError("it is not a core engram")

    async def _surely_has_no_sections(self, channel: str) -> bool:
        """Most channels have none, and one query for all of them spares each its own."""
        async with self._surveying:
            if self._surveyed.get(None) is None:
                found = await self._relay.query_raw(
                    {"kinds": list(_CHANNEL_KINDS), "limit": SURVEY_LIMIT}
                )
                self._may_have_sections |= {event.value("h") for event in events.parse_all(found)}
                self._surveyed.put(None, len(found) < SURVEY_LIMIT, CHANNEL_FRESH_FOR)
        return bool(self._surveyed.get(None)) and channel not in self._may_have_sections

    async def _channel_sections(self, origin: Origin) -> tuple[str, ...]:
        if (known := self._channels.get(origin.channel)) is not None:
            return known
        owner, here = self._options.owner, {"#h": [origin.channel], "limit": 1}
        filters = [] if origin.is_dm else [here | {"kinds": [Kind.CANVAS]}]
        if owner:
            filters.append(here | {"kinds": [Kind.HUDDLE_INSTRUCTIONS], "authors": [owner]})
        try:
            with trio.fail_after(LOOKUP_TIMEOUT):
                with suppress(Unavailable, Rejected):
                    if not filters or await self._surely_has_no_sections(origin.channel):
                        return ()
                found = await self._relay.query_over_socket(*filters)
        except (Unavailable, Rejected, trio.TooSlowError):
            return ()
        huddle = canvas = ""
        for event in found:
            if event.kind == Kind.HUDDLE_INSTRUCTIONS and event.pubkey == owner:
                huddle = quoted(event.content)
            elif event.kind == Kind.CANVAS and event.content.strip():
                canvas = (
                    f"This channel has a canvas: event {event.id}, of {iso(event.created_at)}. "
                    f"`buzz canvas get --channel {origin.channel}` fetches it."
                )
        sections = (_section("Huddle Instructions", huddle), _section("Channel Canvas", canvas))
        self._channels.put(origin.channel, sections, CHANNEL_FRESH_FOR)
        return sections


def _section(header: str, text: str) -> str:
    return f"[{header}]\n{text.strip()}" if text.strip() else ""


def _without_repeats(pairs: list[tuple[str, object]]) -> Json:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError("it repeats a key")
    return fields
