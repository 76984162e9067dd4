"""Discord's REST API, within the rate limits that it announces."""

import json
import logging
from collections import deque
from collections.abc import Mapping
from typing import Any

import attrs
import trio

from buzzactors import __version__
from buzzactors.base.cache import Cache
from buzzactors.base.clock import backoff
from buzzactors.base.errors import Misconfigured
from buzzactors.base.network import Network, NetworkError, Response, multipart
from buzzactors.base.text import Json, dig, one_line, to_json
from buzzactors.chat.interface import Rejected, Unavailable

log = logging.getLogger(__name__)

GLOBAL_PER_SECOND = 50
COSMETIC_PER_SECOND = 15  # of those, which leaves room for every slot to answer at once
LONGEST_WAIT = 3600
UNKNOWN_MESSAGE, ARCHIVED, THREAD_EXISTS = 10008, 50083, 160004
BAD_TOKEN = "Discord refused the bot's token; put a current one in discord.bot_token"


class Outage(Unavailable):
    """The address is right, but the server behind it is in trouble."""


@attrs.define
class _Bucket:
    remaining: float
    resets_at: float


class Rest:
    def __init__(self, url: str, token: str, network: Network) -> None:
        self.url = url
        self.network = network
        self._headers = {
            "authorization": f"Bot {token}",
            "user-agent": f"DiscordBot (buzzactors, {__version__})",
        }
        self._bucket_of: dict[str, str] = {}  # from method and route
        self._buckets: Cache[tuple[str, str], _Bucket] = Cache(10_000)
        self._recent: deque[float] = deque(maxlen=GLOBAL_PER_SECOND)
        self._paused_until = 0.0
        self._me = ""

    async def me(self) -> str:
        self._me = self._me or str((await self.call("GET", "/users/@me"))["id"])
        return self._me

    async def call(
        self,
        method: str,
        route: str,
        *ids: str,
        body: object = None,
        file: tuple[str, str, bytes] | None = None,
        cosmetic: bool = False,
    ) -> Any:
        """`ids` fill the route's `{}`. Never waits for a limit: Unavailable says how long to.

        A cosmetic call leaves room for answers.
        """
        template = f"{method} {route.partition('?')[0]}"
        major = ids[0] if ids else ""
        self._take_turn(template, major, cosmetic=cosmetic)
        headers, content = dict(self._headers), b""
        if file:
            headers["content-type"], content = multipart(
                {"payload_json": to_json(body)}, {"files[0]": file}
            )
        elif body is not None:
            headers["content-type"], content = "application/json", to_json(body).encode()
        try:
            response = await self.network.request(
                method, self.url + route.format(*ids), headers, content, timeout=120 if file else 10
            )
        except NetworkError as error:
            raise Unavailable(str(error)) from None
        self._learn(template, major, response.headers)
        return self._meaning(template, major, response)

    async def call_with_retry(self, method: str, route: str, *ids: str, body: object = None) -> Any:
        """Keeps trying until Discord answers. Raises only Rejected."""
        failures = 0
        while True:
            try:
                return await self.call(method, route, *ids, body=body)
            except Unavailable as error:
                if not error.after:
                    failures += 1
                if failures == 1 and not error.after:
                    log.warning("Discord does not answer: %s", error)
                await trio.sleep(error.after or backoff(failures))

    def _take_turn(self, template: str, major: str, *, cosmetic: bool) -> None:
        now, waits = trio.current_time(), [self._paused_until]
        bucket = self._buckets.get((self._bucket_of.get(template, template), major))
        if bucket and bucket.remaining < 1 + (cosmetic and template.endswith("/messages")):
            waits.append(bucket.resets_at)
        share = COSMETIC_PER_SECOND if cosmetic else GLOBAL_PER_SECOND
        counted = "/channels" in template or "/guilds" in template  # interactions are exempt
        if counted and len(self._recent) >= share:
            waits.append(self._recent[-share] + 1)
        if "/interactions" not in template and (wait := max(waits) - now) > 0:
            raise Unavailable("Discord's rate limit is reached", max(wait, 0.005))
        if counted:
            self._recent.append(now)
        if bucket:
            bucket.remaining -= 1

    def _learn(self, template: str, major: str, headers: Mapping[str, str]) -> None:
        if name := headers.get("x-ratelimit-bucket"):
            self._bucket_of[template] = name
        if "x-ratelimit-remaining" in headers:
            self._limit(
                template,
                major,
                _number(headers["x-ratelimit-remaining"]),
                _number(headers.get("x-ratelimit-reset-after")),
            )

    def _limit(self, template: str, major: str, remaining: float, seconds: float) -> None:
        bucket = _Bucket(remaining, trio.current_time() + seconds)
        self._buckets.put((self._bucket_of.get(template, template), major), bucket, seconds)

    def _meaning(self, template: str, major: str, response: Response) -> Any:
        if response.status >= 500:
            raise Outage(f"HTTP {response.status}")
        try:
            answer = json.loads(response.body or b"null")
        except (ValueError, RecursionError):
            raise Unavailable(
                f"HTTP {response.status}, and not from Discord", 5 if response.status == 429 else 0
            ) from None
        if 200 <= response.status < 300:
            return answer
        if response.status == 429:
            wait = _number(dig(answer, "retry_after") or response.headers.get("retry-after")) or 1
            if dig(answer, "global"):
                self._paused_until = trio.current_time() + wait
            self._limit(template, major, 0, wait)
            raise Unavailable("Discord's rate limit is reached", wait)
        # An interaction's own token expires with a 401 too.
        if (
            response.status == 401
            and "/webhooks" not in template
            and "/interactions" not in template
        ):
            raise Misconfigured(BAD_TOKEN)
        code = dig(answer, "code")
        reason = one_line(f"{dig(answer, 'message') or 'HTTP'} ({code or response.status})", 200)
        if 400 <= response.status < 500 and response.status != 408:
            raise Rejected(reason, code if isinstance(code, int) else 0)
        raise Unavailable(reason)


def _number(value: object) -> float:
    try:
        number = float(str(value))
    except ValueError:
        return 0
    return min(number, LONGEST_WAIT) if number > 0 else 0


def mentions_allowed(*, users: bool = False, only: tuple[str, ...] = ()) -> Json:
    """For every write. Roles and @everyone never ping."""
    allowed: Json = {"parse": ["users"] if users else [], "replied_user": False}
    return {"allowed_mentions": allowed | ({"users": list(only[:100])} if only else {})}
