"""Brings a message's attachments to the agent: as content where it can, else as files."""

import base64
import hashlib
import io
import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import trio

from buzzactors.acp.messages import text_block
from buzzactors.base import guarded_files
from buzzactors.base.clock import backoff, in_background
from buzzactors.base.guarded_files import real_path
from buzzactors.base.text import Json, fenced, file_name
from buzzactors.chat.interface import AttachmentBlocks, Chat, Rejected, Unavailable
from buzzactors.store.records import Attachment, Message

OUR_FOLDER = ".buzzactors"
MAX_ATTACHMENTS = 10
MAX_SIZE = 50 * 2**20
MAX_IMAGE, MAX_IMAGE_AS_IS, MAX_PIXELS = 10 * 2**20, 3 * 2**20, 50_000_000
MAX_TEXT_FILE, MAX_TEXT_FILES, MAX_TEXT = 512 * 1024, 5, 2**20
FETCH_ATTEMPTS = 3
_IMAGES = {"image/png": "PNG", "image/jpeg": "JPEG", "image/gif": "GIF", "image/webp": "WEBP"}


async def unpack(
    chat: Chat, message: Message, cwd: Path, takes_images: bool, *, off_limits: Collection[Path]
) -> AttachmentBlocks:
    before: list[Json] = []
    after: list[Json] = []
    remarks: list[str] = []
    texts: list[str] = []
    for number, attachment in enumerate(message.attachments):
        name = file_name(attachment.name)
        try:
            if number >= MAX_ATTACHMENTS:
                raise Rejected(f"a message may have {MAX_ATTACHMENTS} attachments")
            data = await _fetch(chat, message, attachment)
            if attachment.mime.startswith("audio/") and (
                heard := await chat.transcribe(attachment, data)
            ):
                before[:0], remarks = heard.before, [*remarks, *heard.remarks]
            elif takes_images and (
                image := await _as_image(attachment, data, chat.policy.image_side)
            ):
                after.append(image)
            elif (text := _as_text(attachment, data, texts)) is not None:
                texts.append(text)
                before.append(text_block(f"[File: {name}]\n{fenced(text)}"))
            else:
                place = Path("attachments", file_name(f"{message.id[-16:]}-{number}"), name)
                path = await in_background(_save, cwd, place, data, off_limits)
                after.append(
                    text_block(f"The attachment {name} ({len(data)} bytes) is saved at {path}")
                )
                after.append({"type": "resource_link", "name": name, "uri": path.as_uri()})
        except (Rejected, Unavailable, OSError) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            remarks.append(f"⚠️ Skipped `{name}`: {reason}.")
            after.append(text_block(f"The attachment {name} could not be passed on: {reason}."))
    return AttachmentBlocks(tuple(before), tuple(after), tuple(remarks))


def own_folder(cwd: Path, off_limits: Collection[Path]) -> Path:
    """Ours, inside the agent's working directory."""
    # In the container image the usual name is that of the state directory.
    usual = real_path(cwd) / OUR_FOLDER
    if any(usual == real_path(path) for path in off_limits if path.name == OUR_FOLDER):
        return cwd / f"{OUR_FOLDER}-work"
    return cwd / OUR_FOLDER


def make_own_folder(cwd: Path, off_limits: Collection[Path]) -> Path:
    """It is invisible to the agent's git."""
    folder, real = own_folder(cwd, off_limits), real_path(cwd)
    with (
        guarded_files.open_folder(real, off_limits, make=Path(folder.name)) as handle,
        suppress(FileExistsError),
    ):
        guarded_files.write_new(handle, ".gitignore", b"*\n")
    return folder


def redrawn(data: bytes, side: int, format: str) -> bytes:
    """The picture alone, upright and no larger than `side`. Raises ValueError if it is none."""
    from PIL import Image, ImageOps

    try:
        with Image.open(io.BytesIO(data), formats=list(_IMAGES.values())) as original:
            if original.width * original.height > MAX_PIXELS:
                raise ValueError("it has too many pixels")
            original.draft("RGB", (side, side))
            image = ImageOps.exif_transpose(original).convert("RGB" if format == "JPEG" else "RGBA")
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError(str(error)) from None
    image.thumbnail((side, side))
    image.info.clear()
    image.save(result := io.BytesIO(), format, quality=75)
    return result.getvalue()


async def _fetch(chat: Chat, message: Message, attachment: Attachment) -> bytes:
    if attachment.size > MAX_SIZE:
        raise Rejected(f"it is over {MAX_SIZE >> 20} MiB")
    for attempt in range(1, FETCH_ATTEMPTS + 1):
        try:
            data = await chat.fetch(message, attachment)
            break
        except Unavailable:
            if attempt == FETCH_ATTEMPTS:
                raise
            await trio.sleep(backoff(attempt, first=1))
    if len(data) != attachment.size:
        raise Rejected("its size is not as stated")
    if attachment.sha256 and hashlib.sha256(data).hexdigest() != attachment.sha256:
        raise Rejected("its hash is not as stated")
    return data


async def _as_image(attachment: Attachment, data: bytes, side: int) -> Json | None:
    def fitted() -> tuple[str, bytes]:
        from PIL import Image

        with Image.open(io.BytesIO(data), formats=list(_IMAGES.values())) as image:
            if image.format == "GIF" or (max(image.size) <= side and len(data) <= MAX_IMAGE_AS_IS):
                return Image.MIME[image.format or ""], data
        return "image/jpeg", redrawn(data, min(side, 2000), "JPEG")

    if attachment.mime not in _IMAGES or len(data) > MAX_IMAGE:
        return None
    try:
        mime, picture = await in_background(fitted)
    except Exception:  # Pillow has many words for "not a picture"; it is then passed on as a file
        return None
    return {"type": "image", "mimeType": mime, "data": base64.b64encode(picture).decode()}


def _as_text(attachment: Attachment, data: bytes, earlier: list[str]) -> str | None:
    """By its bytes, since Buzz calls every text file application/octet-stream."""
    room = min(MAX_TEXT_FILE, MAX_TEXT - sum(map(len, earlier)))
    if len(earlier) >= MAX_TEXT_FILES or len(data) > room or b"\0" in data:
        return None
    if attachment.mime.startswith(("image/", "audio/", "video/", "application/pdf")):
        return None
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return None


def _save(cwd: Path, place: Path, data: bytes, off_limits: Collection[Path]) -> Path:
    path, real = make_own_folder(cwd, off_limits) / place, real_path(cwd)
    with guarded_files.open_folder(real, off_limits, make=path.parent.relative_to(cwd)) as folder:
        with suppress(FileNotFoundError):
            os.unlink(path.name, dir_fd=folder)
        guarded_files.write_new(folder, path.name, data)
    return path
