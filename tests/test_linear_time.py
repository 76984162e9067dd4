"""Hostile text, so large that a quadratic scan would hang for minutes. Nothing here is timed."""

import pytest

from buzzactors import settings
from buzzactors.acp import jsonrpc, quirks
from buzzactors.acp.messages import text_block
from buzzactors.base import text
from buzzactors.base.errors import Misconfigured
from buzzactors.buzz import mentions
from buzzactors.buzz.gates import without_leading_mentions
from buzzactors.buzz.prompt import quoted
from buzzactors.chat.split import split
from buzzactors.discord import prompt
from buzzactors.discord.gates import thread_name
from buzzactors.discord.rendering import with_tables
from buzzactors.settings.config_file import ConfigFile

N = 500_000


def same(found, expected):
    """Keeps pytest from building a diff of two huge texts."""
    return found == expected


def test_only_our_tags_are_escaped_however_long_the_blank_before_them():
    blank = " " * N
    escaped = prompt.escaped(f"<{blank}x <{blank}/{blank}interrupted>")
    assert same(escaped, f"<{blank}x &lt;{blank}/{blank}interrupted>")


@pytest.mark.parametrize(
    ("style", "header", "first_row"),
    [
        ("code", "a|" * 50_000, "b|"),
        ("code", "a|b", "b|" * 50_000),
        ("bullets", "a" * 50_000 + "|", ""),
    ],
    ids=["wide header", "wide row", "long header"],
)
def test_a_table_that_would_grow_too_much_is_left_as_written(style, header, first_row):
    table = f"{header}\n-|-\n{first_row or 'b|'}\n" + "b|\n" * 4000
    assert same(with_tables(table, style), table)


def test_bullets_skip_the_columns_that_a_row_lacks():
    table = "a|" * 200_000 + "\n-|-" + "\nb|" * 4000
    assert same(with_tables(table, "bullets"), "\n\n".join(["• a: b"] * 4000))


@pytest.mark.parametrize("style", ["code", "bullets"])
@pytest.mark.parametrize("rows", ["a|b\n" * 5000, "a" * N + "|b\n"], ids=["rows", "text"])
def test_a_huge_table_is_left_as_written_and_the_next_is_laid_out(style, rows):
    huge, small = "a|b\n-|-\n" + rows + "\n", "a|b\n-|-\nc|d"
    assert same(with_tables(huge + small, style), huge + with_tables(small, style))


def test_the_tables_of_an_answer_share_the_limit_on_rows():
    answer = ("a|b\n-|-\n" + "c|d\n" * 1999 + "\n") * 10
    assert same(with_tables(answer, "code").count("```"), 4)


def test_many_small_tables_share_one_allowance():
    answer = ("a|" * 100 + "\n-|-\n" + "|\n" * 100 + "\n") * 200
    assert len(with_tables(answer, "code")) < 10 * len(answer)


def test_a_sparse_table_of_ordinary_size_is_still_laid_out():
    table = "|".join(["a" * 70] * 8) + "\n-|-" + "\n|b|" * 50
    assert with_tables(table, "code").startswith("```\n")


@pytest.mark.parametrize("unit", ["-|", " ", "-", "-| "])
def test_a_line_that_is_almost_a_rule_makes_no_table(unit):
    answer = "a|b\n|" + unit * (N // len(unit)) + "x"
    assert same(with_tables(answer, "code"), answer)


@pytest.mark.parametrize("unit", ["[", "[a](", "* ", "~"])
def test_markup_that_never_closes_stays_in_its_cell(unit):
    cell = (unit * (400_000 // len(unit))).strip()
    assert same(with_tables(f"a|b\n-|-\n|{cell}", "code").count(cell), 1)


@pytest.mark.parametrize("unit", ["`", " a", "\u0301", "~"])
def test_one_huge_line_is_split_without_loss(unit):
    line = unit * (4 * 2**20 // len(unit))
    assert same("".join(split(line, 4000, "utf-16-le")), line)


def test_a_mention_is_found_among_many_members_and_many_at_signs():
    members = {f"{number}th": str(number) for number in range(100_000)}
    assert mentions.mentioned("@x " * 200_000 + "@7th", members) == ["7"]


def test_the_longest_whole_name_is_the_one_mentioned():
    members = {"ann": "1", "ann lee": "2", "bo @ann": "3"}
    assert mentions.mentioned("@Ann Lee, @bo @ann, @ann-x `@ann`", members) == ["2", "3"]
    assert mentions.mentioned("@Ann Leeds", members) == ["1"]


def test_a_fence_that_never_closes_hides_a_mention():
    assert mentions.mentioned("`" * N + "\n ``" * N + " @ann", {"ann": "1"}) == []


@pytest.mark.parametrize("unit", [" ", "[", "[1", "\u200b", " \n"])
def test_lines_that_only_begin_like_ours_are_not_quoted(unit):
    assert same(quoted(unit * N + "\nFrom: me"), unit * N + "\n\\From: me")


def test_any_number_of_leading_mentions_is_removed():
    assert without_leading_mentions("@a " * N + " " * N + "!status", ("a b",)) == "!status"


def test_a_thread_is_named_after_links_that_lead_nowhere():
    link = "https://github.com/a"
    assert thread_name(link * (N // 10)) == link * 2 + "..."


def test_a_long_path_is_no_directive():
    block = text_block("/" + "a" * N + "/")
    assert same(quirks.defused(block), block)


def test_an_agents_error_is_cut_before_it_is_searched():
    error = jsonrpc.RpcError({"message": "session creation rate limit " * 100_000})
    assert quirks.rationed_for(error) is None


def test_a_huge_line_may_arrive_in_small_pieces():
    lines = jsonrpc.Lines()
    assert not any(list(lines.feed(b"a" * 256)) for _ in range(200_000))
    assert [len(line) for line in lines.feed(b"\n")] == [256 * 200_000]


def test_a_huge_number_is_malformed_json():
    assert text.from_json("1" * 20 * N) is None
    assert jsonrpc.decode(b'{"id":' + b"1" * 20 * N + b"}") is None


def config(folder, content):
    (folder / "config.toml").write_text(content)
    return ConfigFile(str(folder / "config.toml"), {"N": "1"})


@pytest.mark.parametrize(
    "content",
    [
        '"' + '\\"' * N,
        '"""' + '\n\\"""' * (N // 3),
        '"""' + '\n\\"""' * (N // 3) + "\\",
        "a." * N + "a = 1",
        "[" + '"a" . ' * (N // 4) + "a]",
        "a = " + "[" * N,
        "a = " + "1" * N,
    ],
    ids=["string", "long string", "backslash", "key", "table", "nesting", "number"],
)
def test_a_hostile_config_file_is_refused(tmp_path, content):
    with pytest.raises(Misconfigured):
        config(tmp_path, content)


def test_an_unknown_key_is_reported_after_a_huge_blank_line(tmp_path):
    with pytest.raises(Misconfigured, match="is not a setting"):
        config(tmp_path, " " * N + '\n"" = 1').refuse_unknown((), ["a"])


def test_dots_and_quotes_in_strings_and_comments_are_left_alone(tmp_path):
    dots = "." * 100
    file = config(tmp_path, f'a = ["""{dots}"""", ${{N}}, \'{dots}\'] # {dots} "\nb = ${{N}}')
    assert file.get("a") == [dots + '"', 1, dots]
    assert file.get("b") == 1


def test_each_of_many_tables_is_found_on_its_line():
    file = ConfigFile("many", text="[[a.jobs]]\n'b c' = 1 # jobs.\n" * 30_000)
    found = [file.where(("a", "jobs", number, "b c")) for number in range(30_000)]
    assert same(found, [f"--config many, line {line}" for line in range(2, 60_001, 2)])


JOB = '[[jobs]]\nschedule = "* * * * *"\nchannel = "1"\nmessage = "hi"\n'


def user_jobs(home, content):
    (home / ".openab").mkdir()
    (home / ".openab/jobs.toml").write_bytes(content.encode("latin-1"))
    (home / "config.toml").write_text(
        '[discord]\nbot_token = "MTIz.made-up.discord-token"\nowners = ["1"]\n'
        '[cron]\nusercron_enabled = true\nusercron_path = "jobs.toml"\n'
    )
    loaded = settings.load({"config": str(home / "config.toml")}, {"HOME": str(home)})
    return loaded.discord.user_jobs()


def test_the_usercron_file_is_read_no_further_than_its_tenth_wrong_job(tmp_path):
    jobs, complaints = user_jobs(tmp_path, JOB + "[[jobs]]\n" * 100_000)
    assert (len(jobs), len(complaints)) == (1, 11)
    assert "line 15: the rest is not read, since 10 jobs are wrong" in complaints[-1]


def test_only_the_first_jobs_of_a_long_usercron_file_run(tmp_path):
    jobs, [complaint] = user_jobs(tmp_path, JOB * 4000)
    assert len(jobs) == 200
    assert "line 801: the rest is not read, since there may be 200 jobs" in complaint


@pytest.mark.parametrize(
    ("content", "cure"),
    [("#" * 3 * N, "shorten it"), ("\xff", "save it as UTF-8"), ("jobs = 1", "[[jobs]]")],
    ids=["huge", "binary", "no list"],
)
def test_a_usercron_file_that_cannot_be_used_gets_one_complaint(tmp_path, content, cure):
    jobs, [complaint] = user_jobs(tmp_path, content)
    assert (jobs, complaint.endswith(cure)) == ([], True)
