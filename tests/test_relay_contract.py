"""Pins the stand-in relay to the real one. BUZZACTORS_TEST_RELAY=ws://… runs these against that."""

import json
import time
from contextlib import asynccontextmanager

import pytest
import trio

from buzzactors.base.network import Internet
from buzzactors.buzz import channels, events, history, media
from buzzactors.buzz.events import Kind, thread_tags
from buzzactors.chat.interface import Rejected, Unavailable
from buzzactors.testing.users import User
from tests.helpers import picture

PRIVATE = [["visibility", "private"]]


class Wire:
    def __init__(self, socket):
        self.socket = socket

    async def send(self, *frame):
        await self.socket.send(json.dumps(frame))

    async def next(self, within=5):
        with trio.move_on_after(within):
            return json.loads(await self.socket.receive())
        return None

    async def subscribe(self, *filters):
        await self.send("REQ", "s", *filters)
        stored = []
        while (frame := await self.next()) != ["EOSE", "s"]:
            stored.append(frame[2]["id"])
        return stored


@asynccontextmanager
async def wire(user, log_in=True):
    async with Internet().connect(user.relay.url) as socket:
        opened = Wire(socket)
        kind, challenge = await opened.next()
        assert kind == "AUTH"
        if log_in:
            await opened.send("AUTH", (login := user.relay.login(challenge)).to_json())
            assert (await opened.next())[:3] == ["OK", login.id, True]
        yield opened


@pytest.fixture
async def bot(relay_url):
    return User(relay_url)


async def test_a_wrong_challenge_is_refused(bot):
    async with wire(bot, log_in=False) as w:
        await w.send("AUTH", bot.relay.login("wrong").to_json())
        assert (await w.next())[2:] == [False, "auth-required: verification failed"]


async def test_discovery_names_channels_and_knows_a_dm(owner, bot):
    channel = await owner.create_channel("plans", tags=PRIVATE)
    await owner.add(channel, bot.public, "bot")
    dm = await owner.open_dm(bot.public)
    found = (await channels.discover(bot.relay.query_raw, bot.public)).channels
    assert {id: c.type for id, c in found.items()} == {channel: "private", dm: "dm"}
    assert (found[channel].name, found[channel].bots) == ("plans", {bot.public})


async def test_a_resend_is_a_duplicate_and_is_not_delivered_again(owner):
    channel = await owner.create_channel("c")
    event = await owner.say(channel, "once")
    async with wire(owner) as w:
        assert await w.subscribe({"kinds": [9], "#h": [channel]}) == [event.id]
        await w.send("EVENT", event.to_json())
        assert await w.next() == ["OK", event.id, True, "duplicate:"]
        assert await w.next(0.3) is None


async def test_a_group_subscription_is_live_and_one_without_a_channel_is_not(owner, bot):
    a, b = await owner.create_channel("a", bot.public), await owner.create_channel("b", bot.public)
    async with wire(bot) as group, wire(bot) as bare:
        await group.subscribe({"kinds": [9], "#h": [a, b], "limit": 0})
        await bare.subscribe({"kinds": [9], "#p": [bot.public]})
        event = await owner.say(b, "hi", to=bot.public)
        assert await group.next() == ["EVENT", "s", event.to_json()]
        assert await bare.next(0.3) is None


async def test_a_query_without_a_channel_covers_private_ones_that_we_are_in(owner, bot):
    ours, theirs = (
        await owner.create_channel("a", bot.public, tags=PRIVATE),
        await owner.create_channel("b", tags=PRIVATE),
    )
    seen, unseen = await owner.say(ours, "hi"), await owner.say(theirs, "hi")
    found = await bot.relay.query({"kinds": [9], "since": seen.created_at})
    assert seen in found
    assert unseen not in found
    assert await bot.messages(theirs) == []


async def test_membership_news_comes_outside_any_channel_and_removal_ends_a_subscription(
    owner, bot
):
    async with wire(bot) as news, wire(bot) as talk:
        await news.subscribe(
            {"kinds": [Kind.MEMBER_ADDED, Kind.MEMBER_REMOVED], "#p": [bot.public]}
        )
        channel = await owner.create_channel("c", bot.public, tags=PRIVATE)
        added = events.parse((await news.next())[2])
        assert (added.kind, added.value("h")) == (Kind.MEMBER_ADDED, channel)
        assert added.pubkey == (await bot.relay.info())["self"]
        await talk.subscribe({"kinds": [9], "#h": [channel]})
        await owner.remove(channel, bot.public)
        assert (await news.next())[2]["kind"] == Kind.MEMBER_REMOVED
        assert await talk.next() == ["CLOSED", "s", "restricted: channel access revoked"]
    with pytest.raises(Rejected, match="restricted: not a channel member"):
        await bot.say(channel, "hi")


async def test_thread_rules(owner):
    channel = await owner.create_channel("c")
    root = await owner.say(channel, "root")
    reply = await owner.say(channel, "reply", under=root)
    with pytest.raises(Rejected, match="invalid: root tag does not match thread ancestry"):
        await owner.say(channel, "wrong", tags=thread_tags(reply.id))
    await owner.publish(Kind.DELETION, [["e", root.id]])
    with pytest.raises(Rejected, match="invalid: reply parent not found"):
        await owner.say(channel, "orphan", under=root)
    with pytest.raises(Rejected, match="invalid: reply parent not found"):
        await owner.relay.publish(reply)  # although it is stored
    await owner.say(channel, "deeper", under=reply)
    assert await owner.relay.query({"ids": [root.id]}) == []
    assert len(await owner.relay.query({"kinds": [5, 9005], "#e": [root.id]})) == 1


async def test_dates_archives_and_nul(owner):
    channel = await owner.create_channel("c")
    await owner.say(channel, "backdated", at=time.time() - 800)
    with pytest.raises(Rejected, match="invalid: event timestamp too far"):
        await owner.say(channel, "too old", at=time.time() - 1000)
    with pytest.raises(Unavailable, match=r"^internal server error"):
        await owner.say(channel, "x", tags=[["t", "\0"]])
    await owner.publish(9002, [["h", channel], ["archived", "true"]])
    with pytest.raises(Rejected, match="invalid: channel is archived"):
        await owner.say(channel, "late")


async def test_paging_misses_nothing_within_one_second(owner, monkeypatch):
    monkeypatch.setattr(history, "PAGE", 4)
    monkeypatch.setattr(history, "WINDOW_SIZE", 8000)
    channel, start, taken = await owner.create_channel("c"), time.time(), []
    sent = [await owner.say(channel, str(n), at=start - 60 + n // 5) for n in range(30)]

    async def take(window):
        taken.extend(event["id"] for event in window if event["id"] not in taken)

    await history.read_oldest_first(owner.relay.query_raw, {"kinds": [9], "#h": [channel]}, take)
    dates = {event.id: event.created_at for event in sent}
    assert [dates[id] for id in taken] == sorted(dates.values())


async def test_one_reaction_per_emoji_and_its_removal(owner):
    message = await owner.say(await owner.create_channel("c"), "hi")
    reaction = await owner.publish(Kind.REACTION, [["e", message.id]], "👀")
    async with wire(owner) as w:
        await w.send("EVENT", owner.sign(Kind.REACTION, [["e", message.id]], "👀").to_json())
        assert (await w.next())[2:] == [False, "duplicate: reaction already exists"]
    await owner.publish(Kind.DELETION, [["e", reaction.id]])
    assert await owner.relay.query({"kinds": [Kind.REACTION], "#e": [message.id]}) == []
    again = await owner.publish(Kind.REACTION, [["e", message.id]], "👀")
    assert await owner.relay.query({"kinds": [Kind.REACTION], "#e": [message.id]}) == [again]


async def test_limits_of_a_filter(owner, bot):
    many = [f"00000000-0000-4000-8000-{n:012d}" for n in range(129)]
    with pytest.raises(Rejected, match="too many explicit channels"):
        await bot.relay.query({"kinds": [9], "#h": many})
    with pytest.raises(Rejected, match="restricted: p-gated"):
        await bot.relay.query({"kinds": [Kind.MEMBER_ADDED], "#p": [owner.public]})


async def test_media_is_authenticated_and_a_picture_loses_its_metadata(owner, bot):
    """Against a real relay, this needs its S3 store."""
    channel = await owner.create_channel("c")
    tags = [
        await owner.attach("a.txt", b"plain text"),
        await owner.attach("b.png", picture(40, dpi=(300, 300))),
    ]
    text, image = media.attachments(await owner.say(channel, "files", tags=tags))
    assert (text.name, text.mime, image.mime) == ("a.txt", "application/octet-stream", "image/png")
    assert await media.download(bot.relay, text) == b"plain text"
    assert b"pHYs" not in await media.download(bot.relay, image)
    assert (await Internet().request("GET", text.url, {})).status == 401


async def test_edits_and_deletions_come_with_their_channel(owner, bot):
    channel = await owner.create_channel("c", bot.public)
    message = await owner.say(channel, "first")
    async with wire(bot) as w:
        await w.subscribe({"kinds": [Kind.EDIT, Kind.DELETION], "#h": [channel], "limit": 0})
        edit = await owner.publish(Kind.EDIT, [["h", channel], ["e", message.id]], "second")
        assert (await w.next())[2]["id"] == edit.id
        deletion = await owner.publish(Kind.DELETION, [["e", message.id]])
        assert (await w.next())[2]["id"] == deletion.id
    assert deletion in await bot.relay.query({"kinds": [Kind.DELETION], "#h": [channel]})
