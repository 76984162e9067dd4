"""Checks that Discord knows the bot, and will show it what people write."""

from collections.abc import Callable

from buzzactors.base.errors import Fatal
from buzzactors.base.finding import Finding
from buzzactors.base.network import Network
from buzzactors.base.text import dig
from buzzactors.chat.interface import Rejected, Unavailable
from buzzactors.discord.options import Access
from buzzactors.discord.rest import Rest

_MESSAGE_CONTENT = 1 << 18 | 1 << 19  # the application's flags, for verified bots and others


async def examine(access: Access, network: Network, report: Callable[[Finding], None]) -> None:
    rest = Rest(access.api_url, access.bot_token, network)
    try:
        report(Finding("discord", f"logged in as {await rest.me()}"))
        can_read = (
            dig(await rest.call("GET", "/applications/@me"), "flags") or 0
        ) & _MESSAGE_CONTENT
        cure = "turn on Message Content Intent in the developer portal"
        report(
            Finding(
                "intents",
                f"message content is {'on' if can_read else 'off'}",
                "" if can_read else cure,
            )
        )
        guilds = await rest.call("GET", "/users/@me/guilds")
        cure = "invite it with the link from the developer portal"
        report(Finding("servers", f"in {len(guilds)}", "" if guilds else cure))
    except Fatal as error:
        report(Finding.of_error("discord", error))
    except (Unavailable, Rejected) as error:
        report(Finding("discord", f"{rest.url}: {error}", "check the network, and discord.api_url"))
