"""What `init` and `doctor` ask of the relay: a login, a profile, channels, and the time."""

from email.utils import parsedate_to_datetime

from buzzactors.base.clock import now
from buzzactors.base.errors import first_cause
from buzzactors.base.network import NetworkError
from buzzactors.base.text import from_json, to_json
from buzzactors.buzz import channels, events, keys
from buzzactors.buzz.channels import Channel
from buzzactors.buzz.connection import Connection
from buzzactors.buzz.events import Kind
from buzzactors.buzz.relay import Relay


async def try_login(relay: Relay) -> None:
    """Raises NetworkError, or LoginRefused if the relay is there and says no."""
    try:
        async with relay.network.connect(relay.url) as socket:
            await Connection(socket).log_in(relay.login)
    except* NetworkError as errors:
        raise first_cause(errors) from None


async def clock_error(relay: Relay) -> float | None:
    """How far our clock is ahead of the relay's; None if it does not tell the time."""
    response = await relay.network.request("GET", f"{relay.http_url}/info", {})
    try:
        return now() - parsedate_to_datetime(response.headers.get("date", "")).timestamp()
    except (ValueError, OverflowError):
        return None


async def publish_profile(relay: Relay, name: str) -> None:
    """So that people can find and mention the bot. What its profiles already say is kept."""
    for kind, fields in (
        (Kind.PROFILE, {"display_name": name, "name": name}),
        (Kind.AGENT_PROFILE, {"name": name, "channel_add_policy": "anyone"}),
    ):
        found = await relay.query({"kinds": [kind], "authors": [relay.keys.public]})
        old = found[-1] if found else None
        kept = from_json(old.content) if old else None
        content = to_json(fields | (kept if isinstance(kept, dict) else {}))
        tags = (relay.auth_tags if kind == Kind.PROFILE else []) or (old.tags if old else [])
        if not old or (content, tags) != (old.content, old.tags):
            when = max(int(now()), old.created_at + 1 if old else 0)
            await relay.publish(events.sign(relay.keys, kind, tags, content, when))


async def own_channels(relay: Relay) -> list[Channel]:
    return list((await channels.discover(relay.query_raw, relay.keys.public)).channels.values())


def how_to_admit(public: str) -> str:
    return f"on the relay's host, an admin runs: buzz-admin add-member --pubkey {public}"


def how_to_add(public: str) -> str:
    return (
        f"an admin of the channel adds {keys.npub(public)} in Buzz, or runs: "
        f"buzz channels add-member --channel <uuid> --pubkey {public} --role bot"
    )
