"""What teams ask for, on both chats."""

import base64
import io
import json
import subprocess
from pathlib import Path

import pytest
import trio
from PIL import Image

from buzzactors.base.network import Response
from buzzactors.buzz.events import Kind
from buzzactors.chat import attachments
from buzzactors.testing.agent import echo
from tests.helpers import picture, started, texts, when


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch):
    (folder := tmp_path / "work").mkdir()
    monkeypatch.chdir(folder)
    return folder


def configure(harness, side, text):
    if side is harness.sides["discord"]:
        return harness.use_discord(text)
    (config := harness.folder / "config.toml").write_text(
        text[text.find("[") :] if "[" in text else ""
    )
    harness.settings["config"] = str(config)


async def test_a_followed_thread_needs_no_mention_until_another_bot_speaks(harness, side):
    thread, other = await side.thread(), await side.thread()
    await harness.start(follow_threads=True)
    await side.send(thread, "not yet", mention=False)
    await side.ask(thread, "hello")
    await harness.crash()
    await harness.start()
    await side.ask(thread, "followed", mention=False)
    await side.send(other, "not ours", mention=False)
    await side.send(thread, "from a bot", mention=False, bot=True)
    await trio.sleep(2)
    await side.send(thread, "for the other bot, perhaps", mention=False)
    await side.ask(thread, "mentioned")
    assert texts(harness) == ["hello", "followed", "mentioned"]


async def test_on_buzz_the_thread_under_an_answer_is_followed_unless_someone_else_is_addressed(
    harness,
):
    room = await harness.channel()
    await harness.start(follow_threads=True)
    answer = await harness.answer(await harness.mention(room, "top"))
    await harness.owner.say(room, "for Ada", under=answer, to=harness.new_user().public)
    await harness.new_user().say(room, "a stranger", under=answer)
    await harness.owner.say(room, "top level")
    await harness.answer(await harness.owner.say(room, "more", under=answer))
    await harness.stop()
    await harness.start(follow_threads=False)
    await harness.owner.say(room, "off by default", under=answer)
    await trio.sleep(5)
    assert texts(harness) == ["top", "more"]


async def test_a_forum_post_and_a_comment_are_answered_by_comments(harness, room):
    post = await harness.mention(room, "post", kind=Kind.FORUM_POST)
    comment = await harness.mention(room, "comment", kind=Kind.FORUM_COMMENT, under=post)
    answers = [await harness.answer(post), await harness.answer(comment)]
    assert [(a.kind, a.thread_root) for a in answers] == [(Kind.FORUM_COMMENT, post.id)] * 2


async def test_an_edit_that_adds_the_mention_starts_one_turn(harness, side):
    thread = await side.thread()
    await harness.start()
    sent = await side.send(thread, "forgot", mention=False)
    await trio.sleep(2)
    await side.edit(sent, "remembered", mention=True)
    assert await side.answer(sent) == "You said: remembered"
    await side.edit(sent, "again", mention=True)
    await harness.crash()
    await harness.start()
    await trio.sleep(30)
    assert texts(harness) == ["remembered"]


async def test_a_waiting_message_can_be_edited_or_deleted(harness, side, place):
    await side.send(place, "sleep:5")
    await started(harness)
    deleted, edited = await side.send(place, "never mind"), await side.send(place, "tpyo")
    await side.delete(deleted)
    await side.edit(edited, "typo", mention=True)
    await side.answer(edited)
    assert texts(harness) == ["sleep:5", "typo"]


async def test_bots_get_so_many_turns_until_a_person_speaks(harness, side):
    configure(harness, side, 'allow_bot_messages = "mentions"')
    thread = await side.thread()
    await harness.start(max_bot_turns=3)
    for number in range(3):
        await side.ask(thread, f"bot {number}", bot=True)
    await harness.crash()
    await harness.start()
    assert "Bot turn limit reached" in await side.ask(thread, "too many", bot=True)
    await side.send(thread, "still too many", bot=True)
    await trio.sleep(5)
    assert (len(texts(harness)), len(side.posts(thread))) == (3, 4)
    await side.send(thread, "a person", mention=False)
    await trio.sleep(2)
    assert "You said: once more" in await side.ask(thread, "once more", bot=True)


async def test_on_buzz_the_role_makes_a_bot_the_limit_is_ten_and_notices_wake_nobody(harness):
    room, other = await harness.channel(), harness.new_user()
    await harness.owner.add(room, other.public, "bot")
    await harness.start(respond_to="anyone")
    replies = [await harness.answer(await harness.mention(room, "hi", by=other)) for _ in range(11)]
    assert (len(texts(harness)), replies[-1].values("p")) == (10, [])
    dm = await harness.owner.open_dm(harness.bot.public)
    await harness.owner.say(dm, replies[-1].content, tags=replies[-1].tags[-1:])
    await trio.sleep(5)
    assert len(texts(harness)) == 10


@pytest.mark.parametrize("takes_images", [True, False])
async def test_attachments_reach_the_agent_and_skipped_ones_are_named(
    harness, side, work, monkeypatch, takes_images
):
    monkeypatch.setattr(attachments, "MAX_SIZE", 5000)
    harness.agent.greeting["agentCapabilities"]["promptCapabilities"] = {"image": takes_images}
    place = await side.place()
    await harness.start()
    files = {
        "dot.png": picture(40),
        "notes.txt": "```é".encode(),
        "..data.bin": b"\0\1",
        "huge.bin": bytes(6000),
    }
    assert "⚠️ Skipped `huge.bin`: it is over" in await side.ask(place, "see", files=files)
    blocks = harness.agent.turns[0].params["prompt"]
    assert "[File: notes.txt]\n````\n```é\n````" in harness.agent.turns[0].prompt
    assert [base64.b64decode(b["data"]) for b in blocks if b["type"] == "image"] == [
        picture(40)
    ] * takes_images
    saved = {
        b["name"]: Path(b["uri"].removeprefix("file://"))
        for b in blocks
        if b["type"] == "resource_link"
    }
    assert saved.keys() == {"data.bin", *["dot.png"] * (not takes_images)}
    assert (saved["data.bin"].read_bytes(), saved["data.bin"].is_relative_to(work)) == (
        b"\0\1",
        True,
    )


async def test_on_buzz_only_the_relays_media_with_the_stated_hash_is_fetched(harness, room):
    good = await harness.owner.attach("swapped.txt", b"original")
    foreign = [
        item.replace("relay.invalid", "elsewhere.invalid").replace("swapped", "foreign")
        for item in good
    ]
    harness.network.intercept = lambda _, path, body: (
        Response(200, b"tampered") if "/media/" in path else None
    )
    told = await harness.ask(room, "see", tags=[good, foreign])
    assert "`swapped.txt`: its hash is not as stated" in told
    assert "`foreign.txt`: it is not on the relay's own media host" in told
    assert "tampered" not in harness.agent.turns[0].prompt


async def test_files_that_the_agent_returns_are_uploaded(harness, side, place, work):
    (work / "report.txt").write_text("inside")
    (work / "link.txt").symlink_to(harness.state_dir / "buzzactors.db")

    async def script(turn):
        image = {
            "type": "image",
            "mimeType": "image/png",
            "data": base64.b64encode(picture(40, dpi=(9, 9))).decode(),
        }
        links = [
            {"type": "resource_link", "name": n, "uri": (work / n).as_uri()}
            for n in ("report.txt", "link.txt")
        ]
        for content in (image, *links):
            turn.update("agent_message_chunk", content=content)

    harness.agent.script = script
    assert await side.ask(place, "draw") == "⚠️ Skipped `link.txt`: it is outside the workspace."
    await harness.until(lambda: len(side.posts(place)) == 3)
    files = {name: data for post in side.posts(place) for name, data in post.files.items()}
    assert (Image.open(io.BytesIO(files["image.png"])).size, files["report.txt"]) == (
        (40, 20),
        b"inside",
    )


class McpClient:
    """Speaks to the service as the pipe that the agent runs does."""

    def __init__(self, harness, session=0, ticket=None):
        server = harness.agent.calls("session/new")[session]["mcpServers"][-1]
        self.ticket = ticket or server["env"][0]["value"]
        self.path = server["args"][-1].replace("@", "\0", 1)

    async def call(self, tool, **arguments):
        async with await trio.open_unix_socket(self.path) as stream:
            request = {
                "id": 1,
                "method": "tools/call",
                "params": {"name": tool, "arguments": arguments},
            }
            await stream.send_all(f"{self.ticket}\n{json.dumps(request)}\n".encode())
            answer = await stream.receive_some()
        return json.loads(answer)["result"]["content"][0]["text"] if answer else None


async def test_chat_tools_act_in_their_own_conversation_only(harness, side, work):
    (work / "out.txt").write_text("data")
    ours, theirs = await side.thread(), await side.thread()
    await harness.start()
    asked = await side.send(ours, "plum")
    await side.answer(asked)
    await side.ask(theirs, "SECRET")
    tools = McpClient(harness)
    history = await tools.call("read_history")
    assert ("plum" in history, "SECRET" in history) == (True, False)
    assert await tools.call("post_update", text="halfway") == "Done."
    assert (
        await tools.call("upload_file", path="out.txt")
        == await tools.call("react", emoji="🎉")
        == "Done."
    )
    assert "outside the workspace" in await tools.call("upload_file", path="../state/buzzactors.db")
    forged = McpClient(harness, ticket=tools.ticket.replace(ours.key, theirs.key))
    assert await forged.call("read_history") is None
    await trio.sleep(5)
    assert [post.files or post.text for post in side.posts(ours)[1:]] == [
        "halfway",
        {"out.txt": b"data"},
    ]
    on_buzz = [
        e.content
        for e in harness.relay.store.find({"kinds": [Kind.REACTION]}, harness.owner.public)
    ]
    assert "🎉" in on_buzz + harness.discord.reactions[asked.id]
    assert len(side.posts(theirs)) == 1


@pytest.mark.parametrize(
    ("agent", "servers"), [("scripted", "docs chat"), ("opencode", "docs"), ("openclaw-acp", "")]
)
async def test_own_servers_and_a_channels_folder_model_and_prompt(
    harness, side, tmp_path, agent, servers
):
    harness.agent.greeting["agentInfo"]["name"] = agent
    harness.agent.session_fields = {"models": {"availableModels": [{"modelId": "large"}]}}
    special, plain = await side.thread(), await side.thread()
    channel = harness.discord.channels.get(special.channel, {}).get("parent_id", special.channel)
    configure(harness, side, f"""
        [mcp_servers.docs]
        command = "/opt/docs"
        env = {{ TOKEN = "${{HOME}}" }}
        [mcp_servers.remote]
        url = "https://mcp.example"
        [channel.{channel.upper()}]
        cwd = "{tmp_path}"
        model = "large"
        system_prompt = "Speak French."
    """)  # fmt: skip
    await harness.start()
    await side.ask(special, "one")
    await side.ask(plain, "two")
    first, second = harness.agent.calls("session/new")
    assert [server["name"] for server in first["mcpServers"]] == servers.split()
    assert (first["cwd"], second["cwd"]) == (str(tmp_path), str(tmp_path / "work"))
    assert ["Speak French." in turn.prompt for turn in harness.agent.turns] == [True, False]
    assert harness.agent.calls("session/set_model") == [
        {"sessionId": "session-1", "modelId": "large"}
    ]


def git(folder, *args):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    subprocess.run(["git", "-C", folder, *identity, *args], check=True, capture_output=True)


async def test_each_thread_keeps_its_worktree_and_work_is_never_removed(harness, side, work):
    git(work, "init")
    git(work, "commit", "--allow-empty", "-m", "first")
    threads = [await side.thread() for _ in range(3)]
    await harness.start(workspace="worktree", session_ttl=100)
    for thread in threads:
        await side.ask(thread, "hi")
    clean, dirty, unmerged = trees = [
        Path(call["cwd"]) for call in harness.agent.calls("session/new")
    ]
    (dirty / "draft.txt").write_text("x")
    git(unmerged, "commit", "--allow-empty", "-m", "work")
    await side.reset(threads[1])
    await trio.sleep(200)
    assert [tree.exists() for tree in trees] == [False, True, True]
    await side.ask(threads[0], "back")
    assert Path(harness.agent.calls("session/load")[0]["cwd"]) == clean
    assert (clean / ".git").exists()


async def test_a_long_turn_keeps_one_status_and_a_waiting_one_is_told(harness, side):
    async def working(turn):
        turn.update(
            "plan",
            entries=[
                {"content": "Read", "status": "completed"},
                {"content": "Fix", "status": "in_progress"},
            ],
        )
        for tool in ("grep", "make"):
            turn.update("tool_call", toolCallId=tool, title=tool)
            await trio.sleep(10)
            turn.update("tool_call_update", toolCallId=tool, status="completed")
        await echo(turn)

    harness.agent.script = when("work", working)
    busy, waiting, gone = [await side.thread() for _ in range(3)]
    await harness.start(max_concurrent_turns=1)
    await side.send(busy, "work")
    await started(harness)
    behind, deleted = await side.send(waiting, "hi"), await side.send(gone, "never mind")
    for tool in ("grep", "make"):
        await trio.sleep(8)
        (status,) = side.posts(busy)
        assert status.text.startswith("✅ Read\n▶️ Fix\n")
        assert status.text.endswith(f"🔧 `{tool}`...")
    assert [post.text for post in side.posts(waiting)] == ["⏳ Waiting for a free slot."]
    await side.delete(deleted)
    await trio.sleep(0.01)
    await harness.crash()
    await harness.start()
    await side.answer(behind)
    await trio.sleep(30)
    assert [
        [("You said" in post.text) for post in side.posts(p)] for p in (busy, waiting, gone)
    ] == [[True], [True], []]


async def test_the_daily_budget_warns_then_holds_until_the_next_day(harness, side):
    async def costly(turn):
        turn.update(
            "usage_update", cost={"amount": 4.5 * len(harness.agent.turns), "currency": "USD"}
        )
        await echo(turn)

    harness.agent.script, place = costly, await side.thread()
    await harness.start(daily_budget="$10")
    for text in ("one", "two", "three"):
        await side.ask(place, text)
        await trio.sleep(2)
    held = await side.send(place, "four")
    await trio.sleep(5)
    await harness.crash()
    await harness.start()
    await trio.sleep(3600)
    notices = [post.text for post in side.posts(place) if "budget" in post.text]
    assert (
        "running out: $9.00 of $10.00" in notices[0],
        "used up ($13.50" in notices[1],
        len(notices),
    ) == (True, True, 2)
    assert len(texts(harness)) == 3
    await harness.stop()
    await trio.sleep(15 * 3600 - 60)
    await harness.start()
    assert "You said: four" in await side.answer(held, within=120)
