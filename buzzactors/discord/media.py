"""Attachments from Discord's own hosts, and voice messages as text."""

import json
from contextlib import suppress
from urllib.parse import urlsplit

from buzzactors.acp.messages import text_block
from buzzactors.base.network import Network, NetworkError, TooLarge, multipart
from buzzactors.base.text import dig, file_name, one_line, well_formed
from buzzactors.chat.interface import AttachmentBlocks, Rejected, Unavailable
from buzzactors.discord import model
from buzzactors.discord.model import Origin, Posting
from buzzactors.discord.options import Speech
from buzzactors.discord.rest import Rest
from buzzactors.store.records import Attachment

MEDIA_HOSTS = ("https://cdn.discordapp.com", "https://media.discordapp.net")
MAX_AUDIO = 25 * 2**20
TRANSFER_TIMEOUT = 120


async def download(rest: Rest, origin: Origin, attachment: Attachment) -> bytes:
    try:
        return await _get(rest, attachment.url, attachment.size)
    except Rejected as refusal:
        if refusal.code not in (403, 404):
            raise
    # Its address is signed and expires; the message has a new one.
    posting = model.parse(
        await rest.call("GET", "/channels/{}/messages/{}", origin.channel, origin.message), Posting
    )
    for upload in posting.attachments if posting else ():
        if urlsplit(upload.url).path == urlsplit(attachment.url).path:
            return await _get(rest, upload.url, attachment.size)
    raise Rejected("it is gone")


async def _get(rest: Rest, url: str, size: int) -> bytes:
    api = urlsplit(rest.url)
    if not url.startswith(
        tuple(f"{host}/" for host in (*MEDIA_HOSTS, f"{api.scheme}://{api.netloc}"))
    ):
        raise Rejected("it is not on Discord's own media hosts")
    try:
        answer = await rest.network.request(
            "GET", url, {}, limit=size + 4096, timeout=TRANSFER_TIMEOUT
        )
    except TooLarge:
        raise Rejected("its size is not as stated") from None
    except NetworkError as error:
        raise Unavailable(str(error)) from None
    if answer.status >= 500 or answer.status == 429:
        raise Unavailable(f"HTTP {answer.status}")
    if answer.status != 200:
        raise Rejected(f"HTTP {answer.status}", answer.status)
    return answer.body


async def transcribe(
    stt: Speech, network: Network, attachment: Attachment, audio: bytes
) -> AttachmentBlocks:
    text = None
    if len(audio) <= MAX_AUDIO:
        file = (file_name(attachment.name), attachment.mime, audio)
        kind, body = multipart({"model": stt.model, "response_format": "json"}, {"file": file})
        headers = {"authorization": f"Bearer {stt.api_key}", "content-type": kind}
        with suppress(NetworkError, ValueError):
            url = f"{stt.base_url}/audio/transcriptions"
            answer = await network.request("POST", url, headers, body, timeout=TRANSFER_TIMEOUT)
            text = dig(json.loads(answer.body), "text") if answer.status == 200 else None
    if not isinstance(text, str):
        failed = text_block("[A voice message could not be transcribed.]")
        return AttachmentBlocks((failed,), remarks=("> 🎤 (transcription failed)",))
    heard = text_block(f"[Voice message transcript]: {well_formed(text)}")
    return AttachmentBlocks(
        (heard,), remarks=(f"> 🎤 {one_line(text, 1500)}",) if stt.echo_transcript else ()
    )
