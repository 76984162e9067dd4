import attrs
import pytest
import trio
import trio.testing

from buzzactors.actors import ActorDied, Mailbox, Node, OverBudget, Request, Spec, Stop, supervise


@attrs.frozen
class Double(Request[int]):
    number: int


def doubler(mailbox):
    async def run(node):
        node.ready()
        while True:
            envelope = await mailbox.receive()
            if envelope.message.number < 0:
                await trio.sleep(1)
                raise ValueError("negative")
            envelope.reply(2 * envelope.message.number)

    return Node(Spec("doubler", run, mailbox))


async def test_requests_fail_at_once_when_their_actor_dies_and_the_address_lives_on(
    autojump_clock, nursery
):
    node = doubler(mailbox := Mailbox())
    await nursery.start(node.run)

    async def expect_death(number):
        with pytest.raises(ActorDied):
            await mailbox.ask(Double(number))
        assert trio.current_time() == 1

    async with trio.open_nursery() as askers:
        askers.start_soon(expect_death, -1)
        await trio.sleep(0.5)
        askers.start_soon(expect_death, 3)
    assert await mailbox.ask(Double(4)) == 8
    assert node.restarts == 1
    assert trio.current_time() <= 2


async def test_a_full_mailbox_blocks_sends_but_loses_no_notification(autojump_clock):
    mailbox = Mailbox(1)
    await mailbox.send("first")
    with trio.move_on_after(1) as waiting:
        await mailbox.send("second")
    for notify in "abab":
        mailbox.notify(notify)
    assert waiting.cancelled_caught
    assert sorted(envelope.message for envelope in mailbox.drain()) == ["a", "b", "first"]


async def test_restarts_back_off_until_the_budget_is_spent(autojump_clock):
    starts = []

    async def run(node):
        starts.append(trio.current_time())
        raise ValueError("again")

    with pytest.raises(OverBudget, match="flaky keeps failing: again"):
        await Node(Spec("flaky", run, budget=3)).run()
    assert starts == pytest.approx([0, 0.1, 0.3, 0.7])


async def test_actors_start_in_order_stop_in_reverse_and_are_killed_past_their_grace(
    autojump_clock,
):
    story, stop = [], trio.Event()

    def actor(name, lingers):
        async def run(node):
            story.append(f"+{name}")
            node.ready()
            try:
                assert isinstance((await node.spec.mailbox.receive()).message, Stop)
                await trio.sleep(lingers)
            finally:
                story.append(f"-{name}@{trio.current_time():g}")

        return Spec(name, run, Mailbox(), grace=2)

    async with trio.open_nursery() as tasks:
        specs = [actor("a", 1), actor("b", 100)]
        tasks.start_soon(lambda: supervise(Node(specs[0]), specs, stop, stop_within=10))
        await trio.testing.wait_all_tasks_blocked()
        stop.set()
    assert story == ["+a", "+b", "-b@2", "-a@3"]


async def test_notifications_beyond_the_capacity_keep_their_order():
    mailbox = Mailbox(4)
    for number in range(10):
        mailbox.notify(number)
    received = [(await mailbox.receive()).message]
    mailbox.notify(10)
    received += [(await mailbox.receive()).message for _ in range(10)]
    assert received == list(range(11))
