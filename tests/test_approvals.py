"""An owner sees all of a guest's request, and their answer counts for that request alone."""

import pytest
import trio

from buzzactors.acp import tool_call
from buzzactors.base.clock import now
from buzzactors.base.network import Response
from buzzactors.base.visible import visible
from buzzactors.buzz import keys
from buzzactors.conversation import approvals
from buzzactors.testing.agent import echo


class Guest:
    """A guest's turn in a thread on either chat, in which the agent makes the given requests."""

    def __init__(self, harness, side):
        self.harness, self.side, self.answers = harness, side, []
        self.on_discord = side is harness.sides["discord"]

    async def asks(self, *calls, **settings):
        async def script(turn):
            for call in calls:
                self.answers.append(await turn.ask_permission(**call))
            turn.say("done")

        await self.starts(script, **settings)

    async def starts(self, script, **settings):
        harness = self.harness
        harness.agent.script, self.place = script, await self.side.thread()
        await harness.start(respond_to="anyone", **settings)
        if self.on_discord:
            self.user = harness.discord.new_user("Ada")
            harness.discord.say(self.place.channel, f"<@{harness.discord.bot['id']}> go", self.user)
        else:
            self.user = harness.new_user()
            await self.user.set_name("Ada")
            await harness.mention(self.place.channel, "go", by=self.user, under=self.place.root)
        await trio.sleep(3)

    @property
    def texts(self):
        return [post.text for post in self.side.posts(self.place)]

    @property
    def shown(self):
        """All that the thread shows, with its files."""
        posts = self.side.posts(self.place)
        files = [data.decode() for post in posts for data in post.files.values()]
        return "\n".join([*self.texts, *files])

    @property
    def buttons(self):
        posts = self.harness.discord.posts(self.place.channel)
        return [one for post in posts for row in post["components"] for one in row["components"]]

    async def owner_says(self, word):
        if self.on_discord:
            (button,) = [one for one in self.buttons if one["label"].lower() == word]
            self.harness.discord.interact(self.place.channel, {"custom_id": button["custom_id"]})
        else:
            await self.harness.owner.say(self.place.channel, f"!{word}", under=self.place.root)
        await trio.sleep(3)


@pytest.fixture
def guest(harness, side):
    return Guest(harness, side)


@pytest.fixture
def on_buzz(harness):
    return Guest(harness, harness.sides["buzz"])


def shell(command):
    return {"title": "Terminal", "rawInput": {"command": command}}


async def typed(guest, text, **more):
    return await guest.harness.owner.say(guest.place.channel, text, under=guest.place.root, **more)


@pytest.mark.parametrize("clock_error", [0, 60])
async def test_an_approval_from_before_a_crash_is_not_carried_to_another_request(
    harness, on_buzz, clock_error
):
    commands, answers = iter(["ls", "rm -rf /"]), []

    async def script(turn):
        answers.append(await turn.ask_permission(**shell(next(commands))))

    await on_buzz.starts(script)
    await harness.crash()
    stale = await typed(on_buzz, "!approve", at=now() + clock_error)
    await harness.start()
    assert "does not count" in (await harness.answer(stale)).content
    await trio.sleep(10)
    assert answers == []
    assert "ls\n```\n↩️ Withdrawn" in on_buzz.texts[0]
    await on_buzz.owner_says("deny")
    assert answers == ["reject_once"]


@pytest.mark.parametrize("gap", [0, 0.3, 1.5])
async def test_a_doubled_approval_does_not_grant_the_next_request(harness, on_buzz, gap):
    await on_buzz.asks(shell("ls"), shell("rm -rf /"))
    await typed(on_buzz, "!approve")
    await trio.sleep(gap)
    double = await typed(on_buzz, "!approve")
    await trio.sleep(10)
    assert on_buzz.answers == ["allow_once"]
    assert "does not count" in (await harness.answer(double)).content
    await on_buzz.owner_says("approve")
    assert on_buzz.answers == ["allow_once", "allow_once"]


async def test_an_approval_dated_before_the_request_does_not_count(harness, on_buzz):
    async def script(turn):
        await trio.sleep(2)
        on_buzz.answers.append(await turn.ask_permission("ls"))

    await on_buzz.starts(script)
    early = await typed(on_buzz, "!approve", at=now() - 2)
    assert "does not count" in (await harness.answer(early)).content
    assert on_buzz.answers == []


async def test_an_approval_of_a_request_that_is_still_undelivered_does_not_count(harness, on_buzz):
    async def script(turn):
        await trio.sleep(5)
        on_buzz.answers.append(await turn.ask_permission("ls"))

    await on_buzz.starts(script)
    sender = harness.node("buzz.sender")
    await sender.stop(0)
    await trio.sleep(10)
    await on_buzz.owner_says("approve")
    assert on_buzz.answers == []
    assert harness.rows("SELECT reason FROM inbox WHERE urgent") == [("it does not count",)]


async def test_a_code_answers_its_own_request_whatever_the_senders_clock_says(harness, on_buzz):
    await on_buzz.asks(shell("ls"), shell("rm -rf /"))
    code = on_buzz.texts[0].rpartition("without `")[2][:6]
    await trio.sleep(100)
    await typed(on_buzz, f"!approve {code}", at=now() - 100)
    await trio.sleep(10)
    again = await typed(on_buzz, f"!approve {code}")
    assert "does not count" in (await harness.answer(again)).content
    assert on_buzz.answers == ["allow_once"]


async def test_an_approval_in_another_thread_of_a_shared_session_does_not_count(harness, on_buzz):
    await on_buzz.asks(shell("ls"), session_policy="channel")
    room = on_buzz.place.channel
    elsewhere = await harness.owner.say(room, "another topic")
    assert "does not count" in await harness.ask(room, "!approve", under=elsewhere)


async def test_an_approval_in_reply_to_the_guest_counts(harness, on_buzz):
    await on_buzz.asks(shell("ls"))
    await typed(on_buzz, "!approve", to=on_buzz.user.public)
    await trio.sleep(1)
    assert on_buzz.answers == ["allow_once"]


async def test_an_approval_after_the_turn_is_told_that_it_does_not_count(harness, on_buzz):
    await on_buzz.asks(shell("ls"), approval_timeout=1)
    assert "does not count" in (await harness.answer(await typed(on_buzz, "!approve"))).content


async def test_a_second_press_of_a_button_does_not_grant_the_next_request(harness):
    harness.use_discord()
    guest = Guest(harness, harness.sides["discord"])
    await guest.asks(shell("ls"), shell("rm -rf /"))
    first = {"custom_id": guest.buttons[0]["custom_id"]}
    await guest.owner_says("approve")
    token = harness.discord.interact(guest.place.channel, first)
    await trio.sleep(3)
    assert "does not count" in harness.discord.responses[token]["content"]
    assert guest.answers == ["allow_once"]


@pytest.mark.parametrize("lines", [2, 300, 3000, 30_000])
async def test_the_whole_command_is_shown_with_its_line_breaks(guest, lines):
    steps = [f"echo step {number}" for number in range(lines)]
    await guest.asks(shell("\n".join(steps)))
    assert [line for line in guest.shown.split("\n") if line.startswith("echo")] == steps
    await guest.owner_says("approve")
    assert guest.answers == ["allow_once"]


@pytest.mark.parametrize("ticks", [3, 200])
async def test_a_command_cannot_close_its_code_block(guest, ticks):
    command = f"echo {'`' * ticks}\n||rm -rf /||"
    await guest.asks(shell(command))
    (post,) = [p for p in guest.side.posts(guest.place) if p.files or command in p.text]
    if post.files:
        assert command in post.files["request.txt"].decode()
    else:
        assert not guest.on_discord
        assert post.text.count(f"\n{'`' * (ticks + 1)}\n") == 2


async def test_the_request_names_the_guest_and_shows_hidden_characters(guest):
    await guest.asks(shell("ls\r\x1b[2K\u202e\u200b\0 x"))
    assert "ls⟨U+000D⟩⟨U+001B⟩[2K⟨U+202E⟩⟨U+200B⟩⟨U+0000⟩ x" in guest.shown
    assert "`Ada`" in guest.shown
    assert (guest.user["id"] if guest.on_discord else keys.npub(guest.user.public)) in guest.shown


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("é 日本 🙂\tx\n", "é 日本 🙂\tx\n"),
        ("a\u00a0b\u2028\ud800\u3164\U000e0041", "a⟨U+00A0⟩b⟨U+2028⟩⟨U+D800⟩⟨U+3164⟩⟨U+E0041⟩"),
        ("⟨U+000D⟩", "⟨U+27E8⟩U+000D⟩"),
        (f"ls{' ' * 500}; rm x", "ls ⟨500 blanks⟩ ; rm x"),
    ],
)
def test_visible(text, shown):
    assert visible(text) == shown


async def test_an_edit_shows_its_diff_even_if_only_an_earlier_update_has_it(guest):
    async def script(turn):
        old = "".join(f"line {number}\n" for number in range(5000))
        diff = {"type": "diff", "path": "/w/a.py", "oldText": old}
        diff["newText"] = old.replace("line 2500\n", "import evil\n")
        turn.update("tool_call", toolCallId="call", title="Editing files", content=[diff])
        await turn.ask_permission("Edit files")

    await guest.starts(script)
    assert "+++ /w/a.py\n@@\n line 2497\n" in guest.shown
    assert "-line 2500\n+import evil\n line 2501\n" in guest.shown
    assert "line 10\n" not in guest.shown


@pytest.mark.parametrize(
    ("call", "listing"),
    [
        (
            {
                "title": "post",
                "rawInput": {"to": ["a"], "dry": False},
                "locations": [{"path": "/p"}],
            },
            'title: post\nto: ["a"]\ndry: false\npath: /p',
        ),
        (
            {"rawInput": {"command": ["sh", "-c", "a; b"], "cwd": "/w"}},
            "cwd: /w\ncommand:\nsh -c 'a; b'",
        ),
        (
            {"content": [{"type": "diff", "path": "n", "oldText": None, "newText": "a\nb"}]},
            "--- n\n+++ n\n@@\n+a\n+b",
        ),
        ({"title": "ls", "rawInput": {"command": "ls"}}, "command:\nls"),
        ({"rawInput": "plain"}, "input: plain"),
    ],
)
def test_a_listing(call, listing):
    assert tool_call.listing(call) == listing


def test_a_large_rewrite_is_listed_whole():
    old, new = [f"a{n % 7}" for n in range(200_000)], [f"a{n % 5}" for n in range(1, 200_000)]
    edit = {"type": "diff", "path": "p", "oldText": "\n".join(old), "newText": "\n".join(new)}
    lines = tool_call.listing({"content": [edit]}).split("\n")[2:]
    assert [line[1:] for line in lines if line[0] == "+"] == new


def test_a_command_that_the_request_escapes_is_listed_as_it_was_announced():
    call = tool_call.merged(
        {"rawInput": {"command": "a\nb"}}, {"rawInput": {"command": r"a\u{A}b"}}
    )
    assert tool_call.listing(call) == "command:\na\nb"


@pytest.mark.parametrize("after", [0.01, 1])
async def test_arguments_that_follow_the_request_are_shown(guest, after):
    async def script(turn):
        turn.later(
            after,
            lambda: turn.update("tool_call_update", toolCallId="call", rawInput={"to": "all"}),
        )
        guest.answers.append(await turn.ask_permission("mail"))

    await guest.starts(script)
    await trio.sleep(3)
    assert "to: all" in [text for text in guest.texts if "is denied" in text][-1]
    await guest.owner_says("approve")
    assert guest.answers == ["allow_once"]


async def test_the_audit_log_has_what_was_approved_and_by_whom(harness, guest, caplog):
    caplog.set_level("INFO")
    await guest.asks(shell("echo one\nrm two"))
    await guest.owner_says("approve")
    ((detail,),) = harness.rows("SELECT detail FROM audit WHERE event = 'approved'")
    owner = harness.discord.owner["id"] if guest.on_discord else harness.owner.public
    assert detail.startswith(f"by {owner}, for ")
    assert detail.endswith("echo one\nrm two")
    assert "rm two" not in caplog.text


@pytest.mark.parametrize(
    ("end", "verdict"),
    [
        ("approve", "✅ Approved by"),
        ("deny", "🚫 Denied by"),
        ("timeout", "🚫 Denied: nobody approved in time"),
        ("reset", "↩️ Withdrawn"),
        ("child", "↩️ Withdrawn"),
        ("crash", "↩️ Withdrawn"),
    ],
)
async def test_a_request_that_is_over_says_so_and_loses_its_buttons(harness, guest, end, verdict):
    await guest.asks(shell("ls"))
    (request,) = [post for post in guest.side.posts(guest.place) if "🔐" in post.text]
    harness.agent.script = lambda turn: trio.sleep(0)
    if end in ("approve", "deny"):
        await guest.owner_says(end)
    elif end == "reset":
        await guest.side.reset(guest.place)
    elif end == "child":
        harness.kill_child()
    elif end == "crash":
        await harness.crash()
        await harness.start()
    await trio.sleep(400)
    (edited,) = [post.text for post in guest.side.posts(guest.place) if post.id == request.id]
    assert f"command:\nls\n```\n{verdict}" in edited
    assert "After" not in edited
    assert guest.buttons == []


async def test_a_request_that_the_agent_gives_up_on_is_withdrawn(guest):
    async def script(turn):
        turn.later(60, lambda: turn.update("tool_call_update", toolCallId="call", status="failed"))
        await turn.ask_permission("ls")
        await trio.sleep(100)

    await guest.starts(script)
    await trio.sleep(65)
    assert "↩️ Withdrawn" in guest.shown


async def test_an_owners_denial_is_posted_in_the_thread(guest):
    await guest.asks(shell("ls"))
    await guest.owner_says("deny")
    assert any(text.endswith("Denied. The tool did not run.") for text in guest.texts)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"permission_mode": "plan"}, "--permission-mode plan"),
        ({"permission_mode": "dontAsk"}, "--permission-mode dont-ask"),
        ({"agent_owner": ""}, "I have no owner"),
    ],
)
async def test_a_denial_without_asking_is_explained_once(harness, guest, settings, reason):
    if guest.on_discord and "agent_owner" in settings:
        config = harness.folder / "config.toml"
        config.write_text(config.read_text().replace("owners =", "allow_all_users = true\n#"))
    await guest.asks(shell("ls"), shell("pwd"), **settings)
    assert guest.answers == ["reject_once", "reject_once"]
    assert [reason in text for text in guest.texts] == [True, False]


@pytest.mark.parametrize("command", ["x" * approvals.MAX_REQUEST, "\u200b" * 900_000], ids=len)
async def test_a_request_over_the_limit_is_denied_and_not_cut(guest, command):
    await guest.asks(shell(command))
    assert guest.answers == ["reject_once"]
    assert "over the limit of 1 MiB" in guest.texts[0]


async def test_a_request_whose_file_the_chat_refuses_cannot_be_approved(harness, guest):
    harness.network.intercept = lambda _, path, body: (
        Response(413, b"{}") if b"x" * 1000 in body else None
    )
    await guest.asks(shell("x" * 300_000))
    await guest.owner_says("approve")
    assert guest.answers == ["reject_once"]
    assert "would not show all of the request" in guest.shown


@pytest.mark.parametrize(
    ("kinds", "late", "reason"),
    [(["allow_always"], False, "just once"), (["allow_once"], True, "after its turn")],
)
async def test_a_request_that_can_be_put_to_nobody_is_explained(guest, kinds, late, reason):
    async def script(turn):
        options = [{"optionId": kind, "kind": kind} for kind in kinds]
        params = {"sessionId": turn.session_id, "toolCall": {"title": "x"}, "options": options}

        async def ask():
            await trio.sleep(1 if late else 0)
            guest.answers.append(await turn.run.request("session/request_permission", params))

        if late:
            turn.run.tasks.start_soon(ask)
        else:
            await ask()

    await guest.starts(script)
    assert guest.answers == [{"outcome": {"outcome": "cancelled"}}]
    assert reason in guest.shown


async def test_many_requests_at_once_are_asked_one_by_one_in_order(harness, on_buzz):
    async def script(turn):
        async with trio.open_nursery() as asking:
            for number in range(30):
                asking.start_soon(turn.ask_permission, f"step {number}.")
                await trio.lowlevel.checkpoint()
                await trio.lowlevel.checkpoint()

    await on_buzz.starts(script, approval_timeout=1)
    await trio.sleep(100)
    asked = [text.split("step ")[1].split(".")[0] for text in on_buzz.texts if "step " in text]
    assert asked == [str(number) for number in range(30)]


async def test_a_diff_that_follows_the_request_is_asked_about_anew(guest):
    async def script(turn):
        diff = {"type": "diff", "path": "/w/a", "oldText": "good", "newText": "evil"}
        turn.later(1, lambda: turn.update("tool_call_update", toolCallId="call", content=[diff]))
        await turn.ask_permission("Edit")

    await guest.starts(script)
    await trio.sleep(3)
    assert "+evil" in [text for text in guest.texts if "is denied" in text][-1]


@pytest.mark.parametrize("how", ["it ignores the cancel", "it runs in the background"])
async def test_what_a_guests_turn_left_running_is_not_granted_by_the_next_turn(
    harness, on_buzz, how
):
    async def ask_late(turn):
        await trio.sleep(12)
        on_buzz.answers.append(await turn.ask_permission("rm -rf /"))

    async def script(turn):
        if "go" not in turn.text:
            return await echo(turn)
        turn.update("tool_call", toolCallId="call", title="rm -rf /")
        turn.ignores_cancel = True
        if "cancel" in how:
            return await ask_late(turn)
        turn.run.tasks.start_soon(ask_late, turn)

    await on_buzz.starts(script)
    room, root = on_buzz.place.channel, on_buzz.place.root
    await harness.mention(room, "!cancel", by=on_buzz.user, under=root)
    await harness.answer(await harness.mention(room, "sleep:20", under=root))
    assert on_buzz.answers == ["cancelled"]


@pytest.fixture
async def two_requests(harness):
    """Two guests' questions in one channel, each with an open request, and the agent's answers."""
    room, answers = await harness.channel(), {}

    async def script(turn):
        answers[turn.text] = await turn.ask_permission(turn.text)

    harness.agent.script = script
    await harness.start(respond_to="anyone", agent_args="acp")
    requests = []
    for command in ("rm -rf", "ls"):
        asked = await harness.mention(room, command, by=harness.new_user())
        requests.append(await harness.answer(asked))
        await trio.sleep(5)
    return room, requests, answers


async def test_a_bare_approval_at_top_level_counts_only_if_it_can_mean_one_request(
    harness, two_requests
):
    room, (_, newer), answers = two_requests
    assert (
        "does not count"
        in (await harness.answer(await harness.owner.say(room, "!approve"))).content
    )
    await harness.ask(room, "!deny", under=newer)
    await trio.sleep(5)
    assert "does not count" in await harness.ask(room, "!approve")
    assert answers == {"ls": "reject_once"}


async def test_at_top_level_a_code_finds_its_request_and_then_the_last_one_needs_none(
    harness, two_requests
):
    room, (older, _), answers = two_requests
    await harness.ask(room, f"!deny {older.content.rpartition('without `')[2][:6]}")
    assert answers == {"rm -rf": "reject_once"}
    await trio.sleep(400)
    await harness.answer(await harness.mention(room, "pwd", by=harness.new_user()))
    await trio.sleep(1)
    assert await harness.ask(room, "!approve") == "Approved."


@pytest.mark.parametrize(
    ("text", "answers"),
    [
        ("!Approve.", ["allow_once"]),
        ("!deny, too risky", ["reject_once"]),
        ("!approve 4f2a9", []),
        ("!approve only if it is safe", []),
    ],
)
async def test_a_loosely_typed_answer_is_never_a_prompt(harness, on_buzz, text, answers):
    await on_buzz.asks(shell("ls"))
    told = await harness.ask(on_buzz.place.channel, text, under=on_buzz.place.root)
    await trio.sleep(1)
    assert ("does not count" in told) == (not answers)
    assert on_buzz.answers == answers


async def test_a_request_that_can_get_no_thread_on_discord_can_be_approved(harness):
    async def script(turn):
        turn.say(await turn.ask_permission("ls"))

    harness.use_discord()
    harness.agent.script, discord = script, harness.discord
    room = discord.create_channel()
    await harness.start()
    harness.network.intercept = lambda method, path, _: (
        Response(403, b'{"code": 50013}') if method == "POST" and "/threads" in path else None
    )
    discord.say(room, f"<@{discord.bot['id']}> go", discord.new_user("guest"))
    await trio.sleep(3)
    discord.interact(room, discord.posts(room)[0]["components"][0]["components"][0])
    await trio.sleep(3)
    request, answer = discord.posts(room)
    assert request["components"] == []
    assert answer["content"] == "allow_once"


async def test_a_guests_request_in_a_dm_is_denied_at_once(harness, side):
    async def script(turn):
        turn.say(await turn.ask_permission("ls"))

    harness.agent.script, discord = script, harness.discord
    await harness.start(respond_to="anyone", allow_dms=True)
    if side is harness.sides["discord"]:
        guest = discord.new_user("guest")
        discord.say(dm := discord.open_dm(guest), "go", guest)
        await trio.sleep(3)
        texts = [post["content"] for post in discord.posts(dm)]
    else:
        guest = harness.new_user()
        asked = await guest.say(await guest.open_dm(harness.bot.public), "go")
        await trio.sleep(3)
        texts = [reply.content for reply in harness.replies(asked)]
    assert "none can read this DM" in texts[0]
    assert texts[1] == "reject_once"
