"""Settings of the Buzz chat, under the names that buzz-acp gives them."""

import logging
from urllib.parse import urlsplit

import attrs

from buzzactors.base import setting as s
from buzzactors.base.errors import Misconfigured
from buzzactors.base.setting import setting
from buzzactors.buzz import attestation, keys, rules, setup_mode
from buzzactors.buzz.events import SPEECH_KINDS, Kind
from buzzactors.buzz.keys import Keys
from buzzactors.buzz.rules import Rule

log = logging.getLogger(__name__)

AUDIENCES = ("owner-only", "allowlist", "anyone", "nobody")
MENTION_KINDS = (*SPEECH_KINDS, Kind.APPROVAL_REQUEST, Kind.REMINDER)
ANY_KIND = (*MENTION_KINDS, Kind.DIFF, Kind.CANVAS)


def _relay_url(value: object) -> str:
    schemes = {"ws": "ws", "wss": "wss", "http": "ws", "https": "wss"}
    try:
        parts = urlsplit(s.text(value))
        if parts.port == 0 or not parts.hostname or parts.username or " " in parts.netloc:
            raise ValueError
        parts.hostname.encode("idna")
        return f"{schemes[parts.scheme]}://{parts.netloc.lower()}{parts.path.rstrip('/')}"
    except (ValueError, KeyError):
        raise ValueError("give the relay's address, such as wss://chat.example") from None


def _key_file(value: object) -> Keys:
    return keys.parse_private(s.file_text(value))


def _channels(value: object) -> tuple[str, ...]:
    """A typo is skipped, as by buzz-acp; but if nothing is left, all channels would be served."""
    valid = []
    for item in s.Listing(s.text)(value):
        try:
            valid.append(rules.channel_id(item))
        except ValueError as error:
            log.warning("--channels: %s, and is skipped", error)
    if value and not valid:
        raise ValueError("give channel UUIDs, separated by commas")
    return tuple(valid)


@attrs.frozen
class BuzzOptions:
    relay_url: str = setting(
        "ws://localhost:3000",
        _relay_url,
        "The relay, spelt as it spells itself.",
        env=("BUZZ_RELAY_URL",),
    )
    private_key: Keys | None = setting(
        None,
        keys.parse_private,
        "The bot's key, as hex or nsec.",
        env=("BUZZ_PRIVATE_KEY", "BUZZ_ACP_PRIVATE_KEY"),
        secret=True,
    )
    private_key_file: Keys | None = setting(
        None,
        _key_file,
        "A file that holds the key. The systemd credential `private-key` is found by itself.",
        env=("BUZZ_ACP_PRIVATE_KEY_FILE", "BUZZ_PRIVATE_KEY_FILE"),
        secret=True,
    )
    auth_tag: tuple[str, ...] = setting(
        (),
        attestation.parse_tag,
        "The owner's attestation (NIP-OA), as JSON.",
        env=("BUZZ_AUTH_TAG",),
    )
    agent_owner: str = setting(
        "", keys.parse_public, "The owner's key, unless the auth tag names it."
    )
    share_key: bool = setting(
        False, s.switch, "Give the key to the agent, to post with the buzz CLI."
    )
    respond_to: str = setting("owner-only", s.choice(*AUDIENCES), f"One of {', '.join(AUDIENCES)}.")
    respond_to_allowlist: tuple[str, ...] = setting(
        (), s.Listing(keys.parse_public), "Keys that --respond-to allowlist admits too."
    )
    allowed_respond_to: tuple[str, ...] = setting(
        (), s.Listing(s.choice(*AUDIENCES)), "Refuse to start unless --respond-to is one of these."
    )
    allow_dms: bool = setting(False, s.switch, "Let all whom --respond-to admits write DMs too.")
    subscribe: str = setting(
        "mentions", s.choice("mentions", "all", "config"), "mentions, all, or config for [[rules]]."
    )
    kinds: tuple[int, ...] = setting(
        (), s.Listing(s.whole(0, 65535)), "Event kinds that start a turn."
    )
    channels: tuple[str, ...] = setting((), _channels, "Serve only these channels.")
    no_mention_filter: bool = setting(False, s.switch, "Need no mention.")
    no_ignore_self: bool = setting(False, s.switch, "Let the agent's own posts start turns.")
    dedup: str = setting(
        "queue", s.choice("queue", "drop"), "drop ignores messages to a busy conversation."
    )
    multiple_event_handling: str = setting(
        "steer",
        s.choice("steer", "queue", "interrupt", "owner-interrupt"),
        "What a message does during a turn: steer, queue, interrupt or owner-interrupt.",
    )
    session_policy: str = setting(
        "",
        s.choice("thread", "conversation", "channel"),
        "What shares a session: thread, conversation or channel. Unset: thread, or conversation "
        "if the agent's arguments have OpenClaw's --session agent:<id>:….",
    )
    context_message_limit: int = setting(12, s.whole(0, 100), "Earlier messages shown as context.")
    replay_floor: int = setting(
        0, s.whole(0, 2**35), "On the first start, read from this Unix time."
    )
    session_title: str = setting("", s.text, "The title of sessions, before the channel's name.")
    display_name: str = setting("", s.text, "The bot's name, for mentions and the MCP server.")
    system_prompt: str = setting("", s.text, "The bot's persona.")
    system_prompt_file: str = setting("", s.file_text, "A file that holds the persona.")
    no_base_prompt: bool = setting(False, s.switch, "Leave out the built-in base prompt.")
    base_prompt_file: str = setting("", s.file_text, "A file that replaces the base prompt.")
    team_instructions: str = setting("", s.text, "Instructions that all the team's bots share.")
    memory: bool | None = setting(
        None, s.switch, "Show new sessions the bot's core memory, as by default."
    )
    no_memory: bool = setting(False, s.switch, "Show them no memory.")
    mcp_command: str = setting("", s.text, "A stdio MCP server for each session.")
    heartbeat_interval: float = setting(
        0.0, s.interval(10), "Seconds between heartbeat turns; 0 for none."
    )
    heartbeat_prompt: str = setting("", s.text, "The heartbeat's prompt.")
    heartbeat_prompt_file: str = setting("", s.file_text, "A file that holds it.")
    no_presence: bool = setting(False, s.switch, "Do not show the bot as online.")
    no_typing: bool = setting(False, s.switch, "Do not show the bot as typing.")
    no_status: bool = setting(False, s.switch, "Post no status message during a long turn.")
    relay_observer: bool = setting(
        False, s.switch, "Let the owner watch and steer from Buzz Desktop."
    )
    turn_liveness_secs: float = setting(
        10.0, s.interval(5), "Seconds between signs of life to an observer; 0 for none."
    )
    setup_payload: str = setting(
        "", setup_mode.notify, "From Buzz Desktop: start no agent, and say what it lacks."
    )
    start_nonce: str = setting(
        "", s.text, "From Buzz Desktop: names this start.", env=("BUZZ_MANAGED_AGENT_START_NONCE",)
    )
    rules: tuple[Rule, ...] = ()  # from the config file

    @property
    def keys(self) -> Keys | None:
        return self.private_key or self.private_key_file

    @property
    def owner(self) -> str:
        return self.auth_tag[1] if self.auth_tag else self.agent_owner

    @property
    def active_rules(self) -> tuple[Rule, ...]:
        if self.subscribe == "config":
            return self.rules
        everything = self.subscribe == "all"
        kinds = self.kinds or (ANY_KIND if everything else MENTION_KINDS)
        mention = not everything and not self.no_mention_filter
        return (
            Rule(
                "all" if everything else "@mention",
                frozenset(self.channels) or None,
                kinds,
                mention,
            ),
        )

    def checked(self) -> "BuzzOptions":
        """Raises for settings that contradict each other, and warns of those that do nothing."""
        assert self.keys
        if (
            self.private_key
            and self.private_key_file
            and self.private_key.public != self.private_key_file.public
        ):
            raise Misconfigured(
                "BUZZ_PRIVATE_KEY and --private-key-file hold different keys; give one"
            )
        for one, other in (
            ("system_prompt", "system_prompt_file"),
            ("no_base_prompt", "base_prompt_file"),
            ("memory", "no_memory"),
            ("heartbeat_prompt", "heartbeat_prompt_file"),
        ):
            if getattr(self, one) and getattr(self, other):
                raise Misconfigured(
                    f"{s.flag(one)} and {s.flag(other)} exclude each other; give one"
                )
        if self.allowed_respond_to and self.respond_to not in self.allowed_respond_to:
            allowed = ", ".join(self.allowed_respond_to)
            raise Misconfigured(
                f"--respond-to {self.respond_to} is not in --allowed-respond-to; use {allowed}"
            )
        if self.respond_to == "allowlist" and not self.respond_to_allowlist:
            raise Misconfigured("--respond-to allowlist needs keys in --respond-to-allowlist")
        if self.dedup == "drop" and self.multiple_event_handling != "queue":
            raise Misconfigured("--dedup drop needs --multiple-event-handling queue")
        if self.auth_tag and not attestation.is_valid(self.auth_tag, self.keys.public):
            if not self.agent_owner:
                raise Misconfigured(
                    "BUZZ_AUTH_TAG is not a valid attestation of this key; get a new one"
                )
            log.warning("BUZZ_AUTH_TAG is not a valid attestation of this key; using --agent-owner")
            return attrs.evolve(self, auth_tag=()).checked()
        by_rules = self.subscribe == "config"
        for applies, warning in (
            (
                not self.owner and self.respond_to == "owner-only",
                "nobody is answered: set --agent-owner",
            ),
            (
                not self.owner and self.relay_observer,
                "--relay-observer has no effect without an owner",
            ),
            (by_rules and not self.rules, "nobody is answered: the config file has no [[rules]]"),
            (self.rules and not by_rules, "[[rules]] have no effect without --subscribe config"),
            (
                by_rules and (self.kinds or self.channels or self.no_mention_filter),
                "--kinds, --channels and --no-mention-filter have no effect beside [[rules]]",
            ),
            (
                self.respond_to_allowlist and self.respond_to not in ("allowlist", "anyone"),
                f"--respond-to-allowlist has no effect with --respond-to {self.respond_to}",
            ),
        ):
            if applies:
                log.warning(warning)
        return self
