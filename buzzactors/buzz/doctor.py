"""Checks everything that has to be right for a bot to be heard on Buzz."""

from collections.abc import Callable

from buzzactors.base.finding import Finding
from buzzactors.base.network import Network, NetworkError
from buzzactors.buzz import admission, keys
from buzzactors.buzz.connection import LoginRefused
from buzzactors.buzz.options import BuzzOptions
from buzzactors.buzz.relay import Relay
from buzzactors.chat.interface import Rejected, Unavailable

MAX_CLOCK_ERROR = 30  # the relay refuses logins at 60


async def examine(
    options: BuzzOptions, network: Network, report: Callable[[Finding], None]
) -> None:
    assert options.keys
    me, relay = (
        options.keys.public,
        Relay(options.relay_url, options.keys, options.auth_tag, network),
    )
    report(Finding("key", keys.npub(me)))
    if options.owner and options.owner != me:
        report(
            Finding(
                "owner", keys.npub(options.owner) + (", by attestation" if options.auth_tag else "")
            )
        )
    else:
        found = "it is the bot itself" if options.owner else "none, so nobody can use controls"
        report(
            Finding("owner", found, "set --agent-owner to your own public key, or BUZZ_AUTH_TAG")
        )
    try:
        if (error := await admission.clock_error(relay)) is None:
            report(Finding("clock", "the relay does not tell its time"))
        else:
            cure = "set this machine's clock, for example with `timedatectl set-ntp true`"
            report(
                Finding(
                    "clock",
                    f"{abs(error):.0f} s from the relay's",
                    cure if abs(error) > MAX_CLOCK_ERROR else "",
                )
            )
        await admission.try_login(relay)
        report(Finding("relay", f"logged in to {relay.url}"))
        joined = await admission.own_channels(relay)
    except LoginRefused as refusal:
        cure = f"mend the clock if it is wrong; else {admission.how_to_admit(me)}"
        return report(Finding("relay", f"it refused the login: {refusal}", cure))
    except (NetworkError, Unavailable, Rejected) as failure:
        cure = "check that it is up, and that BUZZ_RELAY_URL is spelt as the relay spells it"
        return report(Finding("relay", f"{relay.url}: {failure}", cure))
    served = [c for c in joined if any(rule.covers(c.id) for rule in options.active_rules)]
    cure = "widen --channels or the [[rules]]" if joined else admission.how_to_add(me)
    report(
        Finding(
            "membership",
            f"in {len(joined)} channels and DMs, serving {len(served)}",
            "" if served else cure,
        )
    )
