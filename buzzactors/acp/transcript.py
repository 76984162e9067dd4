"""What a turn's updates add up to. No I/O."""

import base64
import mimetypes

from buzzactors.acp import tool_call
from buzzactors.acp.messages import File, Tool
from buzzactors.base.text import Json, dig, file_name, objects, one_line, to_json, well_formed

MAX_ANSWER = 4 * 2**20  # characters
MAX_TOOLS = 1000  # remembered at once
MAX_TOOL_OUTPUT = 1000  # characters of each
MAX_FILES, MAX_FILE_BYTES = 10, 25 * 2**20
FILE_LIMITS = f"{MAX_FILES} files, of {MAX_FILE_BYTES >> 20} MiB in all"
TAIL = 2000


class Transcript:
    def __init__(self) -> None:
        self.tools: dict[str, Tool] = {}
        self.calls: dict[str, Json] = {}  # all that is known of those that have not ended
        self.plan: tuple[Tool, ...] = ()
        self.files: list[File] = []
        self.links: list[str] = []
        self.overflowed = False
        self._chunks: list[str] = []
        self._length = 0
        self._new_paragraph = False

    def add(self, update: Json) -> None:
        match update.get("sessionUpdate"):
            case "agent_message_chunk":
                self._add_content(update.get("content"))
            case "tool_call" | "tool_call_update" as kind:
                self._new_paragraph |= kind == "tool_call"
                self._add_tool(update)
            case "plan":
                self.plan = tuple(
                    Tool(one_line(str(step.get("content")), 200), str(step.get("status")))
                    for step in objects(update.get("entries"))[:50]
                )

    @property
    def text(self) -> str:
        self._chunks = ["".join(self._chunks)]
        return well_formed(self._chunks[0]).rstrip().lstrip("\n")

    @property
    def tail(self) -> str:
        """The end of the text, at a cost that does not grow with it."""
        return well_formed("".join(chunk[-TAIL:] for chunk in self._chunks[-TAIL:])[-TAIL:])

    @property
    def in_tool_call(self) -> bool:
        return any(tool.running for tool in self.tools.values())

    def _add_content(self, content: object) -> None:
        match content:
            case {"text": str(text)}:
                self._add_text(text)
            case {"type": "image" | "audio" as kind, "data": str(data)}:
                self._add_file(dig(content, "uri") or kind, dig(content, "mimeType"), data)
            case {"resource": {"blob": str(data)} as resource}:
                self._add_file(resource.get("uri"), resource.get("mimeType"), data)
            case {"resource": {"text": str(text)} as resource}:
                data = base64.b64encode(well_formed(text).encode()).decode()
                self._add_file(resource.get("uri"), resource.get("mimeType") or "text/plain", data)
            case {"type": "resource_link", "uri": str(uri)} if uri.startswith("file:"):
                self._add_link(uri)
            case {"type": "resource_link", "uri": str(uri)}:
                self._add_text(uri)

    def _add_file(self, uri: object, mime: object, data: str) -> None:
        mime = one_line(str(mime or "application/octet-stream"), 100)
        name = file_name(str(uri or "file"))
        name += "" if "." in name else mimetypes.guess_extension(mime) or ""
        size = len(data) + sum(len(file.base64) for file in self.files)
        if len(self.files) < MAX_FILES and size <= MAX_FILE_BYTES * 4 // 3:
            self.files.append(File(name, mime, data))
        else:
            self._add_text(f"\n⚠️ Skipped `{name}`: an answer may have {FILE_LIMITS}.\n")

    def _add_link(self, uri: str) -> None:
        if len(self.links) < MAX_FILES:
            self.links.append(well_formed(uri))
        else:
            self._add_text(f"\n⚠️ Skipped `{file_name(uri)}`: an answer may have {FILE_LIMITS}.\n")

    def _add_text(self, text: str) -> None:
        if self._new_paragraph and self._length and text:
            text = "\n\n" + text
        self._new_paragraph = False
        if kept := text[: MAX_ANSWER - self._length]:
            self._chunks.append(kept)
            self._length += len(kept)
        self.overflowed |= len(kept) < len(text)

    def _add_tool(self, update: Json) -> None:
        id = str(update.get("toolCallId"))
        # An update to a call that we never saw begin must not count as an open one.
        unseen = Tool("tool", "pending" if update["sessionUpdate"] == "tool_call" else "completed")
        known = self.tools.get(id, unseen)
        title = well_formed(str(update.get("title") or known.title)[:500])
        output = well_formed(_output(update)[:MAX_TOOL_OUTPUT]) or known.output
        self.tools[id] = Tool(title, str(update.get("status") or known.status), output)
        if self.tools[id].running:
            self.calls[id] = tool_call.merged(self.calls.get(id, {}), update)
        else:
            self.calls.pop(id, None)
        if len(self.tools) > MAX_TOOLS:
            oldest = next(iter(self.tools))
            del self.tools[oldest]
            self.calls.pop(oldest, None)


def _output(update: Json) -> str:
    texts = [dig(item, "content", "text") for item in objects(update.get("content"))]
    if text := "\n".join(text for text in texts if isinstance(text, str)):
        return text
    raw = update.get("rawOutput")
    if raw is None:
        return ""
    return raw if isinstance(raw, str) else to_json(raw)
