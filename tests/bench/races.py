"""Work that any Buzz bridge can be given. Each returns its figures; lower is better."""

import math
import time

import trio

from tests.bench.rig import open_rig, percentile


async def warm_threads(rig, room, number):
    roots = [await rig.owner.say(room, "a topic") for _ in range(number)]
    for root in roots:
        await rig.answers([await rig.ask(room, root=root)], 10)
    return roots


async def paced(rig, ask, turns, every):
    numbers, began = [], trio.current_time()
    for turn in range(turns):
        numbers.append(await ask(turn))
        await trio.sleep_until(began + (turn + 1) * every)
    return await rig.answers(numbers, 15)


async def warm(target):
    """40 threads are more than the default 32 sessions, so each turn also evicts and restores."""
    async with open_rig(target) as rig:
        rooms = await rig.rooms(40)
        first = await rig.start_and_wait(rooms[0])
        threads = [(room, (await warm_threads(rig, room, 1))[0]) for room in rooms]
        await trio.sleep(3)
        kinds = ("EVENT", "REQ", "/events", "/query")
        cpu, calls, turns = rig.cpu(), rig.calls(*kinds), 200
        waits = await paced(
            rig, lambda n: rig.ask(threads[n % 40][0], root=threads[n % 40][1]), turns, 0.1
        )
        return {
            "start to first answer, ms": 1000 * first,
            "warm turn p50, ms": 1000 * percentile(waits, 0.5),
            "warm turn p95, ms": 1000 * percentile(waits, 0.95),
            "relay calls a turn": (rig.calls(*kinds) - calls) / turns,
            "CPU a turn, ms": 1000 * (rig.cpu() - cpu) / turns,
            "RSS, MB": rig.rss(),
        }


async def burst(target):
    async with open_rig(target) as rig:
        first, *rooms = await rig.rooms(33)
        await rig.start_and_wait(first)
        return {
            "32 rooms at once, 1 s turns, s": await rig.span(
                await rig.ask_all(rooms, "sleep:1"), 60
            )
        }


async def rooms(target):
    async with open_rig(target) as rig:
        first, *many = await rig.rooms(501)
        await rig.start_and_wait(first)
        await trio.sleep(2)
        took = await rig.span(await rig.ask_all(many), 120)
        return {"500 rooms, ms a turn": 1000 * took / 500, "RSS after them, MB": rig.rss()}


async def quota(target):
    async with open_rig(target, rationed=True) as rig:
        many = await rig.rooms(40)
        await rig.start_and_wait(many[0])
        waits = await paced(
            rig, lambda n: rig.ask(many[n % 40], "sleep:2", over_http=True), 120, 0.25
        )
        return {
            "default quotas, unanswered of 120": sum(map(math.isinf, waits)),
            "default quotas, 2 s turns, p95, s": percentile(waits, 0.95),
        }


async def channels(target):
    async with open_rig(target, rationed=True) as rig:
        many = await rig.rooms(300)
        await rig.start()
        await trio.sleep(1.5)
        numbers = await rig.ask_all(many[::30])
        await rig.answers(numbers, 45)
        figures = {
            "300 channels, start to 10 answers, s": max(
                rig.answered_at.get(n, math.inf) for n in numbers
            )
            - rig.started_at
        }
        if rig.relay:
            await trio.sleep(5)
            for peer in [peer for peer in rig.relay.peers if peer.key == rig.bot.public]:
                peer.send_text(1012)
            cut_at = time.perf_counter()
            await rig.span(await rig.ask_all(many[1::30]), 45)
            figures["the same after a reconnect, s"] = max(rig.answered_at.values()) - cut_at
        return figures


RACES = [warm, burst, rooms, quota, channels]
