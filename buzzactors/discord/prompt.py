"""The words of a turn, in OpenAB's blocks."""

import json
import re

from buzzactors.acp.messages import text_block
from buzzactors.base.text import Json
from buzzactors.chat.interface import AttachmentBlocks, BuiltPrompt, PromptInput
from buzzactors.chat.wording import continuation_note
from buzzactors.discord.model import Origin

CONTEXT_LIMIT = 12
_OUR_TAGS = re.compile(
    r"<(?=\s*+/?\s*+(?:sender_context|thread_history|interrupted))", re.IGNORECASE
)


def escaped(text: str) -> str:
    """People's text, in which nothing can pass for one of our tags."""
    return _OUR_TAGS.sub("&lt;", text)


def build_prompt(prompt_input: PromptInput) -> BuiltPrompt:
    blocks = []
    if prompt_input.context:
        said = [one.to_json() for one in prompt_input.context[-CONTEXT_LIMIT:]]
        blocks.append(_tagged("thread_history", _json(said)))
    if note := continuation_note(prompt_input):
        blocks.append(_tagged("interrupted", note))
    for message in prompt_input.messages:
        attached = prompt_input.attachment_blocks.get(message.id, AttachmentBlocks())
        theirs = (
            *attached.before,
            *([text_block(message.text)] if message.text else []),
            *attached.after,
        )
        blocks.append(_tagged("sender_context", _json(Origin.of(message).sender)))
        blocks += [b | {"text": escaped(b["text"])} if "text" in b else b for b in theirs]
    return BuiltPrompt(tuple(blocks))


def _tagged(tag: str, text: str) -> Json:
    return text_block(f"<{tag}>\n{text}\n</{tag}>")


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c")
