"""What a guest may do to their own work, and may not do to anyone else's."""

import pytest
import trio

from tests.helpers import offer_settings, started


@pytest.fixture(params=["thread", "conversation", "channel"])
async def open_room(request, harness):
    channel = await harness.channel()
    await harness.start(respond_to="anyone", session_policy=request.param)
    return channel


@pytest.mark.parametrize("at_top_level", [False, True])
async def test_a_guest_cancels_their_own_turn_on_buzz(harness, open_room, at_top_level):
    guest = harness.new_user()
    asked = await harness.mention(open_room, "sleep:50", by=guest)
    await started(harness)
    told = await harness.ask(open_room, "!cancel", by=guest, under=None if at_top_level else asked)
    assert told == "Cancelled. The session is kept."
    assert len(harness.agent.calls("session/cancel")) == 1


@pytest.mark.parametrize("at_top_level", [False, True])
async def test_a_guest_cannot_cancel_anothers_turn_on_buzz(harness, open_room, at_top_level):
    asked = await harness.mention(open_room, "sleep:50")
    await started(harness)
    under = None if at_top_level else asked
    assert "only your own" in await harness.ask(
        open_room, "!cancel", by=harness.new_user(), under=under
    )
    assert (await harness.answer(asked)).content == "You said: sleep:50"


async def test_a_guest_withdraws_a_waiting_message_and_spares_the_running_turn(harness, open_room):
    guest, asked = harness.new_user(), await harness.mention(open_room, "sleep:50")
    await started(harness)
    await harness.mention(open_room, "mine", by=guest, under=asked)
    assert "Cancelled" in await harness.ask(open_room, "!cancel", by=guest, under=asked)
    assert (await harness.answer(asked)).content == "You said: sleep:50"
    await trio.sleep(5)
    assert len(harness.agent.turns) == 1


async def test_a_cancel_under_a_waiting_question_spares_the_running_one(harness, open_room):
    running = await harness.mention(open_room, "sleep:50")
    await started(harness)
    second = await harness.mention(open_room, "sleep:40")
    await trio.sleep(1)
    assert "Cancelled" in await harness.ask(open_room, "!cancel", under=second)
    assert (await harness.answer(running)).content == "You said: sleep:50"


async def test_a_cancel_that_its_answer_beats_spares_the_next_message(harness, room):
    async def script(turn):
        turn.ignores_cancel = True
        await trio.sleep(2)
        turn.say(turn.text)

    harness.agent.script = script
    await harness.mention(room, "one")
    await started(harness)
    following = await harness.mention(room, "two")
    await harness.ask(room, "!cancel")
    assert (await harness.answer(following)).content == "two"


async def test_someone_who_is_not_admitted_cancels_nothing(harness, room):
    asked = await harness.mention(room, "sleep:50")
    await started(harness)
    cancel = await harness.mention(room, "!cancel", by=harness.new_user(), under=asked)
    assert (await harness.answer(asked)).content == "You said: sleep:50"
    assert harness.replies(cancel) == []


async def test_a_member_cancels_anyones_turn(harness):
    room, member = await harness.channel(), harness.new_user()
    await harness.start(respond_to="allowlist", respond_to_allowlist=member.public)
    asked = await harness.mention(room, "sleep:50")
    await started(harness)
    assert "Cancelled" in await harness.ask(room, "!cancel", by=member, under=asked)


async def test_a_guests_message_does_not_interrupt_anothers_turn(harness):
    room = await harness.channel()
    await harness.start(respond_to="anyone", multiple_event_handling="interrupt")
    asked = await harness.mention(room, "sleep:50")
    await started(harness)
    await harness.mention(room, "stop that", by=harness.new_user(), under=asked)
    assert (await harness.answer(asked)).content == "You said: sleep:50"
    assert harness.agent.calls("session/cancel") == []


@pytest.fixture
async def discord(harness):
    harness.use_discord()
    offer_settings(harness)
    await harness.start()
    return harness.discord


def open_thread(discord, text, by):
    return discord.say(discord.create_channel(), f"<@{discord.bot['id']}> {text}", by)["id"]


async def use(discord, thread, data, by):
    token = discord.interact(thread, data, by)
    await trio.sleep(2)
    return discord.responses[token]["content"]


CONTROLS = [
    *({"name": name} for name in ("cancel", "cancel-all", "reset", "models")),
    {"custom_id": "model pick", "values": ["large"]},
]


@pytest.mark.parametrize("control", CONTROLS, ids=str)
async def test_a_guest_controls_nothing_in_the_owners_thread(harness, discord, control):
    guest, thread = discord.new_user("guest"), open_thread(discord, "sleep:50", discord.owner)
    await trio.sleep(2)
    assert (await use(discord, thread, control, guest)).startswith("🚫")
    await trio.sleep(60)
    assert [post["content"] for post in discord.posts(thread)] == ["You said: sleep:50"]
    assert harness.agent.calls("session/set_config_option") == []


@pytest.mark.parametrize("control", CONTROLS, ids=str)
async def test_a_guest_controls_a_thread_that_is_theirs_alone(harness, discord, control):
    guest = discord.new_user("guest")
    thread = open_thread(discord, "sleep:50", guest)
    await trio.sleep(2)
    assert not (await use(discord, thread, control, guest)).startswith("🚫")


async def test_a_thread_stays_shared_after_its_messages_are_pruned(harness, discord):
    guest, thread = discord.new_user("guest"), open_thread(discord, "plum", discord.owner)
    await trio.sleep(5)
    discord.say(thread, "me too", guest)
    await trio.sleep(5)
    await harness.service.store.write(lambda db: db.execute("DELETE FROM inbox"))
    await harness.stop()
    await harness.start()
    assert (await use(discord, thread, {"name": "reset"}, guest)).startswith("🚫")


async def test_a_reset_on_discord_shows_in_the_thread(harness, discord):
    thread = open_thread(discord, "plum", discord.owner)
    await trio.sleep(5)
    await use(discord, thread, {"name": "reset"}, discord.owner)
    last = discord.posts(thread)[-1]["content"]
    assert last.startswith(f"<@{discord.owner['id']}>: Session reset")


async def test_a_guest_cannot_reset_a_thread_in_which_they_have_asked_nothing(harness, discord):
    thread = (await harness.sides["discord"].thread()).channel
    assert (await use(discord, thread, {"name": "reset"}, discord.new_user("g"))).startswith("🚫")


async def test_an_owners_model_stays_theirs_after_a_reset(harness, discord):
    guest, thread = discord.new_user("guest"), open_thread(discord, "plum", discord.owner)
    await trio.sleep(5)
    await use(discord, thread, {"custom_id": "model pick", "values": ["large"]}, discord.owner)
    await use(discord, thread, {"name": "reset"}, discord.owner)
    discord.say(thread, "hello", guest)
    await trio.sleep(5)
    told = await use(discord, thread, {"custom_id": "model pick", "values": ["tiny"]}, guest)
    assert told.startswith("🚫")


async def test_a_top_level_cancel_that_is_caught_up_with_finds_its_question(harness, open_room):
    await harness.stop()
    await harness.mention(open_room, "sleep:50")
    await trio.sleep(2)
    cancel = await harness.mention(open_room, "!cancel")
    await harness.start()
    assert "Cancelled" in (await harness.answer(cancel)).content


@pytest.mark.parametrize("at_top_level", [False, True])
async def test_a_members_cancel_is_for_their_own_question(harness, open_room, at_top_level):
    member = harness.new_user()
    await harness.stop()
    await harness.start(respond_to_allowlist=member.public)
    running = await harness.mention(open_room, "sleep:50")
    await started(harness)
    own = await harness.mention(open_room, "sleep:40", by=member)
    under = None if at_top_level else own
    assert "Cancelled" in await harness.ask(open_room, "!cancel", by=member, under=under)
    assert "Nothing" in await harness.ask(open_room, "!cancel", by=member, under=own)
    assert (await harness.answer(running)).content == "You said: sleep:50"


async def test_a_reset_under_a_waiting_question_spares_the_running_one(harness, room):
    running = await harness.mention(room, "sleep:50")
    await started(harness)
    await harness.ask(room, "!rotate", under=await harness.mention(room, "second"))
    assert (await harness.answer(running)).content == "You said: sleep:50"


async def test_a_guests_reply_does_not_keep_the_owner_from_interrupting(harness):
    room = await harness.channel()
    await harness.start(respond_to="anyone", multiple_event_handling="owner-interrupt")
    asked = await harness.mention(room, "sleep:50")
    await started(harness)
    await harness.mention(room, "me too", by=harness.new_user(), under=asked)
    await harness.mention(room, "Stop!", under=asked)
    await trio.sleep(1)
    assert harness.agent.turns[-1].text == "sleep:50\nStop!"
