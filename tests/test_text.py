import re
from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from buzzactors.acp.jsonrpc import Lines, Overlong
from buzzactors.chat.split import split

LINES = st.lists(
    st.sampled_from(["```", "```py", "````", "~~~", ""]) | st.text("ab é😀\u0301", max_size=700),
    max_size=25,
)


def without_fences(text):
    return re.sub(r"```py|[`~\s]", "", text)


@given(LINES, st.integers(256, 600), st.sampled_from(["utf-8", "utf-16-le"]))
def test_parts_fit_and_lose_nothing(lines, limit, encoding):
    text = "\n".join(lines)
    parts = split(text, limit, encoding)
    assert all(len(part.encode(encoding)) <= limit for part in parts)
    assert without_fences("".join(parts)) == without_fences(text)


def test_plain_text_is_cut_at_line_ends_and_joins_up_again():
    text = "".join(f"line {n}\n" for n in range(100))
    parts = split(text, 256)
    assert "".join(parts) == text
    assert all(part.endswith("\n") for part in parts)


def test_a_longer_fence_holds_a_shorter_one():
    parts = split("````md\n" + "```\ninner\n" * 50 + "````", 256)
    assert all(part.startswith("````md\n") and part.endswith("\n````") for part in parts)


def test_a_family_stays_together():
    family = "👩‍👩‍👧"
    assert all(not part.replace(family, "") for part in split(family * 100, 256))


@given(st.lists(st.binary(max_size=30).map(lambda b: b.replace(b"\n", b""))), st.integers(1, 40))
def test_lines_are_the_same_wherever_reads_end(lines, step):
    stream, reader = b"".join(line + b"\n" for line in lines), Lines(limit=20)
    read = [
        line for at in range(0, len(stream), step) for line in reader.feed(stream[at : at + step])
    ]
    assert [None if isinstance(line, Overlong) else line for line in read] == [
        line if len(line) <= 20 else None for line in lines
    ]


@given(st.lists(st.text("ab é😀", min_size=1, max_size=20).filter(str.strip), max_size=200))
def test_each_part_takes_all_the_short_lines_that_fit(lines):
    parts = split("".join(line + "\n" for line in lines), 256)
    for part, following in pairwise(parts):
        assert len((part + following.splitlines(keepends=True)[0]).encode()) > 256
