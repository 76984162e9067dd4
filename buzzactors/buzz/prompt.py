"""The words of a turn. Buzz Desktop reads the headers and labels, so those are buzz-acp's."""

import re
from collections.abc import Mapping, Sequence

from buzzactors.acp.messages import text_block
from buzzactors.base.clock import iso
from buzzactors.base.text import one_line, to_json
from buzzactors.buzz import keys
from buzzactors.buzz.gates import without_leading_mentions
from buzzactors.buzz.origin import Origin
from buzzactors.chat.interface import BuiltPrompt, HistoryMessage, PromptInput
from buzzactors.chat.wording import continuation_note
from buzzactors.store.records import Message

MAX_CONTEXT_TEXT = 8000
MAX_NAMED_MENTIONS = 20

_BREAKS = "\n\r\v\f\x1c-\x1e\x85\u2028\u2029"
_BLANK = rf"(?:[^\S{_BREAKS}]|[\u200b-\u200f\u2060\ufeff])*+"
_LOOKS_LIKE_OURS = re.compile(
    rf"(?<![^{_BREAKS}])(?={_BLANK}(?:"
    rf"\[[^\]{_BREAKS}]++\]{_BLANK}(?![^{_BREAKS}])"
    r"|\[(?:\d+\] |Buzz event|(?:Thread |Conversation )?Context|System|Base|Workspace|Team Instr"
    r"|Agent Memory|Huddle Instr|Channel Canvas|Interrupted)"
    r"|--- Event|(?:Event ID|Channel|Kind|From|Time|Content|Tags|Parsed|Scope):))",
    re.IGNORECASE,
)
_SLASH_COMMAND = re.compile(r"/[A-Za-z0-9][\w:-]*(?:\s|$)")


def quoted(text: str) -> str:
    """People's text, with a backslash before each line that could pass for one of ours."""
    return _LOOKS_LIKE_OURS.sub(r"\\", text)


def people_in(prompt_input: PromptInput) -> list[str]:
    named = [key for message in prompt_input.messages for key in _mentions(Origin.of(message))]
    return [
        *(m.author for m in prompt_input.messages),
        *(s.author for s in prompt_input.context),
        *named,
    ]


def build_prompt(
    prompt_input: PromptInput, names: Mapping[str, str], limit: int, *, has_cli: bool
) -> BuiltPrompt:
    newest = prompt_input.messages[-1]
    sections = [] if prompt_input.steering else [_context(Origin.of(newest), has_cli=has_cli)]
    if prompt_input.context:
        sections.append(_earlier(prompt_input.context, Origin.of(newest), names, limit))
    if note := continuation_note(prompt_input):
        sections.append(f"[Interrupted]\n{note}" if prompt_input.resumed else note)
    sections.append(_events(prompt_input.messages, names))
    command = without_leading_mentions(newest.text, tuple(names.values()))
    # Commands can change the agent's permissions, and would run twice if repeated after a crash.
    meant = len(prompt_input.messages) == 1 and newest.trusted and not prompt_input.resumed
    enclosed = [
        b
        for attached in prompt_input.attachment_blocks.values()
        for b in (*attached.before, *attached.after)
    ]
    enclosed = [b | {"text": quoted(b["text"])} if "text" in b else b for b in enclosed]
    *context, asked = map(text_block, sections)
    return BuiltPrompt(
        (*context, asked, *enclosed), command if meant and _SLASH_COMMAND.match(command) else ""
    )


def _context(origin: Origin, *, has_cli: bool) -> str:
    scope = "dm" if origin.is_dm else "thread" if origin.root else "channel"
    lines = ["[Context]", f"Scope: {scope}", _channel(origin)]
    if origin.about and not origin.is_dm:
        lines.append(f"Description: {origin.about}")
    if origin.root:
        lines += [f"Thread root: {origin.root}", f"Parent: {origin.parent}"]
    where = (
        "in this thread" if origin.root else "in this DM" if origin.is_dm else "under the message"
    )
    lines.append(f"Your answer will be posted {where}.")
    if has_cli:
        target = f" --reply-to {origin.anchor}" if origin.anchor else ""
        lines.append(f"To read more: `buzz messages get --channel {origin.channel}`.")
        lines.append(
            f"To post sooner: `buzz messages send --channel {origin.channel}{target} --content -`."
        )
    return "\n".join(lines)


def _earlier(
    context: Sequence[HistoryMessage], origin: Origin, names: Mapping[str, str], limit: int
) -> str:
    ours = [said for said in context if said.about][-1:]
    kept = {said.id for said in (*context[-limit:], *ours)} | {origin.root}
    shown = [said for said in context if said.id in kept]
    title = "Thread Context" if origin.root else "Conversation Context"
    cut = ", truncated" if len(shown) < len(context) else ""
    lines = [f"[{title} ({len(shown)} of {len(context)} messages{cut})]"]
    for number, said in enumerate(shown, 1):
        who = "you" if said.about else _label(said.author, names)
        text = said.text[:MAX_CONTEXT_TEXT] + (" […]" if len(said.text) > MAX_CONTEXT_TEXT else "")
        lines.append(f"[{number}] {who} ({iso(said.sent_at)}): {quoted(text)}")
    return "\n".join(lines)


def _events(messages: Sequence[Message], names: Mapping[str, str]) -> str:
    if len(messages) == 1:
        return f"[Buzz event: {Origin.of(messages[0]).tag}]\n{_event(messages[0], names)}"
    parts = [
        f"--- Event {number} ({Origin.of(message).tag}) ---\n{_event(message, names)}"
        for number, message in enumerate(messages, 1)
    ]
    return f"[Buzz events — {len(messages)} events]\n" + "\n\n".join(parts)


def _event(message: Message, names: Mapping[str, str]) -> str:
    origin, author, npub = Origin.of(message), message.author, keys.npub(message.author)
    mentions = ", ".join(_label(key, names) for key in _mentions(origin))
    parsed = {
        "parent": origin.parent,
        "root": origin.root,
        "mentions": mentions and f"[{mentions}]",
    }
    lines = [
        f"Event ID: {origin.event_id}",
        _channel(origin),
        f"Kind: {origin.kind}",
        f"From: {_name(author, names) or npub} (npub: {npub}, hex: {author})",
        f"Time: {iso(message.sent_at)}",
        f"Content: {quoted(message.text)}",
        f"Tags: {one_line(to_json(origin.tags), 8000)}",
    ]
    if any(parsed.values()):
        lines.append("Parsed: " + ", ".join(f"{k}={v}" for k, v in parsed.items() if v))
    return "\n".join(lines)


def _channel(origin: Origin) -> str:
    return f"Channel: {origin.channel_name or 'unknown'} (#{origin.channel})"


def _mentions(origin: Origin) -> list[str]:
    tagged = [
        tag[1] for tag in origin.tags if len(tag) > 1 and tag[0] == "p" and keys.is_hex_id(tag[1])
    ]
    return tagged[:MAX_NAMED_MENTIONS]


def _name(key: str, names: Mapping[str, str]) -> str:
    """Without the brackets that could make a name look like someone else's key."""
    return re.sub(r"[()\[\]:]", "", names.get(key, ""))


def _label(key: str, names: Mapping[str, str]) -> str:
    return f"{name} ({key})" if (name := _name(key, names)) else key
