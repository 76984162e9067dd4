"""Messages that meet in one conversation, the owner's controls, and permissions."""

import pytest
import trio

from buzzactors.buzz.events import Kind
from buzzactors.testing.agent import echo
from tests.helpers import key_of, offer_settings, started, texts, when


async def test_fault_5_one_persons_waiting_messages_share_a_turn_and_others_do_not(harness):
    room, guest = await harness.channel(), harness.new_user()
    await harness.start(respond_to="anyone")
    root = await harness.owner.say(room, "topic")
    await harness.mention(room, "sleep:2", under=root)
    await started(harness)
    for text, by in (("a", None), ("b", None), ("c", guest)):
        last = await harness.mention(room, text, under=root, by=by)
    await harness.answer(last)
    assert texts(harness) == ["sleep:2", "a\nb", "c"]
    assert "[Buzz events — 2 events]" in harness.agent.turns[1].prompt
    assert harness.agent.calls("session/cancel") == []


@pytest.mark.parametrize("mode", ["steer", "queue", "interrupt"])
async def test_fault_1_top_level_questions_each_get_their_own_answer(harness, mode):
    harness.agent.greeting["_meta"] = {"steering": {"supported": True}}
    room = await harness.channel()
    await harness.start(respond_to="anyone", multiple_event_handling=mode)
    asked = [await harness.mention(room, f"sleep:1 {n}", by=harness.new_user()) for n in range(3)]
    answers = [await harness.answer(question) for question in asked]
    assert [(a.thread_root, a.content.split("\n")[0]) for a in answers] == [
        (question.id, f"You said: {question.content}") for question in asked
    ]
    assert len(harness.agent.turns) == 3


@pytest.mark.parametrize(("outcome", "turns"), [({"outcome": "injected"}, 1), ({}, 2)])
async def test_fault_6_steering_is_native_or_waits_and_never_cancels(harness, outcome, turns):
    async def steering(_):
        return outcome

    harness.agent.greeting["_meta"] = {"steering": {"supported": True}}
    harness.agent.handlers["_session/steering"] = steering
    room = await harness.channel()
    await harness.start()
    root = await harness.owner.say(room, "topic")
    await harness.mention(room, "sleep:5", under=root)
    await started(harness)
    await harness.answer(await harness.mention(room, "and this", under=root))
    await trio.sleep(5)
    assert "and this" in harness.agent.calls("_session/steering")[0]["prompt"][-1]["text"]
    assert (len(harness.agent.turns), harness.agent.calls("session/cancel")) == (turns, [])
    assert "interrupted" not in harness.agent.turns[-1].prompt
    assert harness.relay.store.find({"kinds": [Kind.REACTION]}, harness.owner.public) == []


async def test_goose_is_steered_by_its_run_id(harness):
    async def script(turn):
        turn.update("session_info_update", _meta={"goose": {"activeRunId": "run-7"}})
        await echo(turn)

    async def accept(_):
        return {}

    harness.agent.greeting["agentInfo"]["name"] = "goose"
    harness.agent.script, harness.agent.handlers["_goose/unstable/session/steer"] = script, accept
    room = await harness.channel()
    await harness.start()
    root = await harness.owner.say(room, "topic")
    await harness.mention(room, "sleep:5", under=root)
    await trio.sleep(1)
    await harness.ask(room, "more", under=root)
    assert harness.agent.calls("_goose/unstable/session/steer")[0]["expectedRunId"] == "run-7"
    assert len(harness.agent.turns) == 1


@pytest.mark.parametrize("mode", ["interrupt", "owner-interrupt"])
async def test_fault_8_an_interrupt_keeps_both_messages_even_through_a_crash(harness, mode):
    room = await harness.channel()
    await harness.start(multiple_event_handling=mode)
    root = await harness.owner.say(room, "topic")
    await harness.mention(room, "sleep:5", under=root)
    await started(harness)
    second = await harness.mention(room, "no, this", under=root)
    await started(harness, 2)
    harness.kill_child()
    await harness.answer(second)
    assert texts(harness) == ["sleep:5", "sleep:5\nno, this", "sleep:5\nno, this"]
    assert len(harness.agent.calls("session/new")) == 1


async def test_fault_9_another_child_starts_only_when_the_first_is_full(harness):
    rooms = [await harness.channel(str(n)) for n in range(5)]
    await harness.start(agents=2, max_concurrent_turns=2)
    for room in rooms[:2]:
        await harness.ask(room, "hi")
    assert len(harness.launcher.processes) == 1
    for asked in [await harness.mention(room, "sleep:5") for room in rooms]:
        await harness.answer(asked)
    assert len(harness.launcher.processes) == 2
    assert len({(turn.session_id, id(turn.run)) for turn in harness.agent.turns}) == 5


async def test_fault_4_a_lazy_pool_sleeps_and_remembers(harness):
    room = await harness.channel()
    await harness.start(lazy_pool=True, idle_pool_sleep=30, exit_after_inactivity=500)
    assert harness.launcher.processes == []
    await harness.ask(room, "plum sleep:40")
    await trio.sleep(40)
    assert harness.launcher.alive == []
    assert "plum" in await harness.ask(room, "again")
    await trio.sleep(490)
    assert harness.running
    await trio.sleep(20)
    assert (harness.running, harness.failure) == (False, None)


@pytest.mark.parametrize(
    "text", ["!cancel", " @Mo !cancel ", "@Mo Bot !cancel", "nostr:npub1abc !cancel"]
)
async def test_fault_17_cancel_is_confirmed_keeps_the_session_and_spares_other_threads(
    harness, room, text
):
    await harness.bot.set_name("Mo Bot")
    roots = [await harness.owner.say(room, "topic") for _ in range(2)]
    _, spared = [await harness.mention(room, "plum sleep:9", under=root) for root in roots]
    await started(harness, 2)
    assert await harness.ask(room, text, under=roots[0]) == "Cancelled. The session is kept."
    assert (await harness.answer(spared)).content == "You said: plum sleep:9"
    assert "plum" in await harness.ask(room, "again", under=roots[0])
    assert await harness.ask(room, "!cancel") == "Nothing was running here."


async def test_cancel_under_a_top_level_question_finds_its_turn(harness, room):
    asked = await harness.mention(room, "sleep:50")
    await started(harness)
    assert "Cancelled" in await harness.ask(room, "!cancel", under=asked)


async def test_commands_from_others_are_ordinary_text(harness):
    room = await harness.channel()
    await harness.start(respond_to="anyone")
    assert await harness.ask(room, "!shutdown", by=harness.new_user()) == "You said: !shutdown"


async def test_controls_run_once_and_a_missed_reset_keeps_its_place(harness, room):
    await harness.ask(room, "plum")
    assert "session-1" in await harness.ask(room, "!status")
    stop = await harness.mention(room, "!shutdown")
    await harness.until(lambda: not harness.running)
    assert ([r.content for r in harness.replies(stop)], harness.failure) == (
        ["Shutting down."],
        None,
    )
    missed = []
    for text in ("before", "!rotate", "!shutdown", "after"):
        await trio.sleep(2)
        missed.append(await harness.mention(room, text))
    await harness.start()
    before, _, _, after = [(await harness.answer(event)).content for event in missed]
    assert ("plum" in before, after) == (True, "You said: after")
    await harness.crash()
    await harness.start()
    assert "after" in await harness.ask(room, "still there")


async def test_fault_11_names_of_members_become_mentions(harness, room):
    people = {
        name: harness.new_user()
        for name in ("Ada", "Ada Lovelace", "Coded", "Outsider", "Twin", "twin")
    }
    for name, user in people.items():
        await user.set_name(name)
        if name != "Outsider":
            await harness.owner.add(room, user.public)
    asked = await harness.mention(
        room, "@ada lovelace, @Outsider @Twin @Adam `@Coded` x@Ada.example"
    )
    assert (await harness.answer(asked)).values("p") == [people["Ada Lovelace"].public]


@pytest.mark.parametrize(
    ("posted", "final", "count"),
    [("The answer.", "The answer.", 0), ("The answer.", "", 0), ("Working…", "The answer.", 1)],
)
async def test_fault_1_an_answer_that_the_agent_posted_is_not_doubled(
    harness, posted, final, count
):
    room = await harness.channel()

    async def script(turn):
        await harness.bot.say(room, posted, under=asked)
        turn.say(final)

    harness.agent.script = script
    await harness.start(share_key=True)
    asked = await harness.mention(room, "hi")
    await trio.sleep(5)
    assert len(harness.replies(asked)) == count


async def asks(turn):
    turn.say(await turn.ask_permission("rm -rf ```build```"))


@pytest.mark.parametrize(("mode", "by_owner"), [("", True), ("bypass-permissions", False)])
async def test_fault_16_permissions_that_need_no_asking(harness, mode, by_owner):
    harness.agent.script, room = asks, await harness.channel()
    await harness.start(respond_to="anyone", permission_mode=mode)
    by = None if by_owner else harness.new_user()
    assert await harness.ask(room, "go", by=by) == "allow_once"


@pytest.mark.parametrize(
    ("word", "answer"),
    [("!approve", "allow_once"), ("!deny", "reject_once"), (None, "reject_once")],
)
async def test_for_a_stranger_the_owner_is_asked_and_nobody_else_waits(harness, word, answer):
    harness.agent.script, guest = when("go", asks), harness.new_user()
    offer_settings(harness)
    room, other = await harness.channel("a"), await harness.channel("b")
    await harness.start(respond_to="anyone", max_sessions=1, idle_timeout=10)
    asked = await harness.mention(room, "go", by=guest)
    question = await harness.answer(asked)
    assert ("rm -rf" in question.content, question.values("p")) == (True, [harness.owner.public])
    assert harness.agent.calls("session/set_mode")[0]["modeId"] == "default"
    await harness.answer(await harness.mention(other, "meanwhile"), within=1)
    assert "Nothing" in await harness.ask(other, "!approve")
    await guest.say(room, "!approve", under=question)
    await trio.sleep(60)
    assert len(harness.replies(asked)) == 1
    if word:
        await harness.owner.say(room, word, under=question)
    await harness.until(
        lambda: answer in [r.content for r in harness.replies(asked)], within=1 if word else 300
    )
    assert harness.node(key_of(room)).state != "busy"


async def test_a_cancel_answers_an_open_permission_request(harness):
    async def script(turn):
        turn.ignores_cancel = True
        answers.append(await turn.ask_permission("x"))
        return "cancelled"

    harness.agent.script, room, answers = script, await harness.channel(), []
    await harness.start(respond_to="anyone")
    await harness.ask(room, "go", by=harness.new_user())
    await harness.ask(room, "!cancel")
    assert answers == ["cancelled"]
