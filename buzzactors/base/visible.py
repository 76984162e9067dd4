"""Text in which nothing can hide from a person who has to read all of it."""

import re

# These count as printable, but are drawn as nothing or as a space.
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0"
    "\U000e0100-\U000e01ef]"
)
_NOT_PLAIN = re.compile(r"[^\t\n -~]")
# So much white space could push what follows it out of view.
_WIDE_GAP = re.compile(r"[ \t]{80,}")


def visible(text: str) -> str:
    """Hidden and control characters become their code points, such as ⟨U+202E⟩."""
    named = _NOT_PLAIN.sub(_named, text)
    return _WIDE_GAP.sub(lambda gap: f" ⟨{len(gap[0])} blanks⟩ ", named)


def inline_code(line: str) -> str:
    """One line of someone's words, as Markdown that they cannot shape."""
    return "`" + visible(line).replace("`", "'") + "`"


def _named(found: re.Match[str]) -> str:
    character = found[0]
    # Our own bracket is named too, so that no text can pass for one of these names.
    if character.isprintable() and character != "⟨" and not _BLANK.match(character):
        return character
    return f"⟨U+{ord(character):04X}⟩"
