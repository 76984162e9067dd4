"""What a thread takes over from the channel's session, in which its first message ran."""

from collections.abc import Sequence

from buzzactors.acp.messages import Ended, Tool
from buzzactors.base.secrets import redact
from buzzactors.chat.interface import HistoryMessage
from buzzactors.store import inbox, sessions
from buzzactors.store.actor import Store
from buzzactors.store.records import Message, Session

MAX_WORK = 7000  # characters
MAX_TOOLS = 30


def work_done(ended: Ended, last: Message) -> str:
    """The account of a turn that its thread will not show."""
    if not last.root:
        return ""
    parts = []
    if last.place != last.root and ended.text:  # The answer was not posted in that thread.
        parts.append(f"(My answer to this message:)\n{ended.text[: MAX_WORK // 2]}")
    if ended.tools:
        parts.append(_tools(ended.tools, MAX_WORK - sum(map(len, parts))))
    return redact("\n".join(parts))


async def earlier_work(store: Store, message: Message, session: Session) -> list[HistoryMessage]:
    """As context for a thread's first turn."""
    if session.turns or session.reset_seq or not message.parent_key:
        return []
    root = await store.read(inbox.message, message.place)
    if not root or not root.work:
        return []
    return [
        HistoryMessage(f"{root.id}:work", "", root.work[-MAX_WORK:], root.sent_at, about=root.id)
    ]


async def inherited_model(store: Store, message: Message, session: Session) -> str:
    """A thread starts on its channel's model, and keeps that if the channel's changes later."""
    if session.model or session.session_id or not message.parent_key:
        return session.model
    return (await store.read(sessions.load, message.parent_key)).model


def _tools(tools: Sequence[Tool], room: int) -> str:
    lines = [f"(Not posted. I used {len(tools)} tools for this, in an earlier session:)"]
    latest = tools[-MAX_TOOLS:]
    for tool in latest:
        line = f"- {tool.title} ({tool.status})\n{tool.output}".rstrip()
        lines.append(line[: (room - len(lines[0])) // len(latest) - 1])
    return "\n".join(lines)
