"""Attachments: `imeta` tags, and the relay's Blossom store."""

import base64
import hashlib
import json
import re
from urllib.parse import urljoin, urlsplit

from buzzactors.acp.messages import File
from buzzactors.base.clock import in_background, now
from buzzactors.base.network import NetworkError, Response, TooLarge
from buzzactors.base.text import one_line, well_formed
from buzzactors.buzz.events import Event, Kind
from buzzactors.buzz.relay import Relay
from buzzactors.chat.attachments import redrawn
from buzzactors.chat.interface import Rejected, Unavailable
from buzzactors.store.records import Attachment

TRANSFER_TIMEOUT = 120
MAX_NAMED = 30
_HAS_METADATA = 422


def attachments(event: Event) -> tuple[Attachment, ...]:
    found = []
    for tag in event.tags:
        if tag[:1] == ["imeta"]:
            fields = {k: well_formed(v) for k, _, v in (item.partition(" ") for item in tag[1:])}
            url, size = fields.get("url", ""), fields.get("size", "")
            stated = int(size) if size.isdecimal() and len(size) < 15 else 0
            found.append(
                Attachment(
                    fields.get("filename") or url,
                    fields.get("m", ""),
                    stated,
                    url,
                    fields.get("x", ""),
                )
            )
    return tuple(found[:MAX_NAMED])


async def download(relay: Relay, attachment: Attachment) -> bytes:
    hash = attachment.sha256
    own = re.escape(urljoin(relay.http_url, "/media/"))
    found = re.fullmatch(rf"(?:{own}|/media/)([0-9a-f]{{64}})(\.\w+)?", attachment.url)
    if not found or found[1] != hash:
        raise Rejected("it is not on the relay's own media host")
    path = f"/media/{hash}{found[2] or ''}"
    return (await _transfer(relay, "GET", path, "get", hash, b"", attachment.size + 4096)).body


async def upload(relay: Relay, file: File) -> tuple[str, list[str]]:
    """Returns the text and the tag of a post that shows it."""

    async def put(data: bytes) -> Response:
        return await _transfer(
            relay, "PUT", "/upload", "upload", hashlib.sha256(data).hexdigest(), data, 2**16
        )

    try:
        data = base64.b64decode(file.base64)
        try:
            answer = await put(data)
        except Rejected as refusal:
            if refusal.code != _HAS_METADATA:
                raise
            # The relay refuses pictures with any metadata, even a PNG's DPI.
            format = "JPEG" if file.mime == "image/jpeg" else "PNG"
            answer = await put(await in_background(redrawn, data, 8000, format))
        blob = json.loads(answer.body)
        fields = {"url": blob["url"], "m": blob["type"], "x": blob["sha256"], "size": blob["size"]}
    except (ValueError, KeyError, TypeError) as error:
        raise Rejected(f"it is malformed ({one_line(str(error), 100)})") from None
    fields |= {
        name: blob[name] for name in ("dim", "blurhash", "thumb", "duration") if blob.get(name)
    }
    link = f"[{file.name}]({blob['url']})"
    shown = f"!{link}" if str(blob["type"]).startswith("image/") else link
    return shown, ["imeta", *(f"{k} {v}" for k, v in (fields | {"filename": file.name}).items())]


async def _transfer(
    relay: Relay, method: str, path: str, verb: str, hash: str, body: bytes, limit: int
) -> Response:
    tags = [
        ["t", verb],
        ["x", hash],
        ["expiration", str(int(now()) + 60)],
        ["server", urlsplit(relay.url).netloc],
    ]
    headers = relay.credentials(Kind.MEDIA_AUTH, tags, verb) | {"x-sha-256": hash}
    try:
        answer = await relay.network.request(
            method, relay.http_url + path, headers, body, limit=limit, timeout=TRANSFER_TIMEOUT
        )
    except TooLarge:
        raise Rejected("its size is not as stated") from None
    except NetworkError as error:
        raise Unavailable(str(error)) from None
    if answer.status == 429 or answer.status in (502, 503, 504):
        raise Unavailable(f"HTTP {answer.status}")
    # A relay with no media store answers 500 for good, which must not block the replies behind.
    if answer.status not in (200, 201):
        words = one_line(answer.body[:200].decode(errors="replace"), 200)
        raise Rejected(f"HTTP {answer.status} {words}".strip(), answer.status)
    return answer
