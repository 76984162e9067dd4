"""Work for buzzactors alone. `--size 0.1` runs each at a tenth."""

import os
import shlex
import sqlite3
import sys
import time
from contextlib import closing
from pathlib import Path

import attrs
import trio

from tests.bench import races
from tests.bench.rig import open_rig, percentile


def fill(state, conversations):
    numbers = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < ?2)"
    key = "'buzz:channel:00000000-0000-4000-8000-000000000000:thread:' || printf('%064d', i % ?3)"
    with closing(sqlite3.connect(state / "buzzactors.db")) as db, db:
        for rows, insert in (
            (
                conversations,
                f"sessions SELECT {key}, hex(randomblob(18)), 'closed', ?1, ?1 + i / 1e6, '{{}}'",
            ),
            (10 * conversations, f"audit SELECT NULL, ?1, {key}, 'turn', hex(randomblob(32))"),
            (
                conversations,
                "inbox (id, key, received_at, state) "
                f"SELECT hex(randomblob(32)), {key}, ?1, 'answered'",
            ),
        ):
            db.execute(
                f"{numbers} INSERT INTO {insert} FROM n", (time.time() - 100, rows, conversations)
            )


async def store(target):
    figures = {}
    async with open_rig(target) as rig:
        (room,) = await rig.rooms(1)
        await rig.start_and_wait(room)
        for label in ("empty store", "full store"):
            await rig.stop()
            if label == "full store":
                fill(rig.folder / "state", rig.sized(100_000))
            figures[f"{label}: start to answer, ms"] = 1000 * await rig.start_and_wait(room)
            roots = [await rig.owner.say(room, "a topic") for _ in range(30)]
            for what in ("new thread", "warm turn"):
                waits = await races.paced(
                    rig, lambda n, roots=roots: rig.ask(room, root=roots[n]), 30, 0.1
                )
                figures[f"{label}: {what} p50, ms"] = 1000 * percentile(waits, 0.5)
                figures[f"{label}: {what} worst, ms"] = 1000 * max(waits)
            for command in (["status"], ["why", rig.last_id], ["sessions"], ["log"]):
                figures[f"{label}: `{command[0]}`, ms"] = 1000 * await rig.command(*command)
            figures[f"{label}: RSS, MB"] = rig.rss()
    return figures


async def backlog(target):
    async with open_rig(target) as rig:
        many = await rig.rooms(rig.sized(3000))
        listening = await rig.start_and_wait(many[-1])
        await rig.stop()
        numbers = await rig.ask_all([many[n % len(many)] for n in range(rig.sized(10_000))])
        await rig.start()
        await rig.answers(numbers, 300)
        return {
            "3,000 channels, start to answer, s": listening,
            "backlog of 10,000 in them, s": max(
                rig.answered_at.get(n, float("inf")) for n in numbers
            )
            - rig.started_at,
            "RSS after it, MB": rig.rss(),
        }


async def flood(target):
    async with open_rig(target) as rig:
        loud, quiet = await rig.rooms(2)
        await rig.start_and_wait(quiet)
        long, waits = await rig.ask(loud, f"chunks:{rig.sized(100_000)}"), []
        with trio.move_on_after(60):
            while long not in rig.answered_at:
                waits += await rig.answers([await rig.ask(quiet)], 10)
        return {
            "100,000 chunks, s": (await rig.answers([long], 0))[0],
            "worst turn beside them, ms": 1000 * max(waits),
        }


async def soak(target):
    figures = {}
    async with open_rig(target) as rig:
        many = await rig.rooms(100)
        await rig.start_and_wait(many[0])
        rounds = rig.sized(1000)
        for round in range(1, rounds + 1):
            await rig.answers(await rig.ask_all(many), 60)
            if round % 25 == 0:
                await rig.answers([await rig.ask(many[0], "crash:")], 60)
                if rig.relay:
                    rig.relay.store.forget_messages()
            if round in (rounds // 5, rounds):
                when = "at the end" if round == rounds else "a fifth in"
                figures[f"100,000 turns: RSS {when}, MB"] = rig.rss()
                figures[f"100,000 turns: descriptors {when}"] = len(
                    os.listdir(f"/proc/{rig.process.pid}/fd")
                )
    return figures


async def idle(target):
    async with open_rig(target, rationed=True) as rig:
        many = await rig.rooms(rig.sized(300))
        await rig.start_and_wait(many[0])
        await trio.sleep(2)
        cpu, calls = rig.cpu(), rig.calls("/query", "/events")
        await trio.sleep(60)
        return {
            "idle in 300 channels, % of a core": 100 * (rig.cpu() - cpu) / 60,
            "idle, HTTP calls a minute": rig.calls("/query", "/events") - calls,
        }


async def slow_disk(target):
    command = shlex.join([sys.executable, str(Path(__file__).with_name("slow_disk.py")), "run"])
    figures = await races.rooms(attrs.evolve(target, command=command))
    return {"500 rooms, 5 ms a commit, ms a turn": figures["500 rooms, ms a turn"]}


async def discord(target):
    async with open_rig(target) as rig, rig.discord() as chat:
        general = chat.create_channel()
        threads = [chat.open_thread(chat.say(general, "a topic"), chat.owner) for _ in range(32)]
        await rig.start()
        await rig.logged("listening in")
        await rig.answers([rig.say(chat, thread) for thread in threads], 30)
        await trio.sleep(5)

        async def say(turn):
            return rig.say(chat, threads[turn % 32])

        cpu, waits = rig.cpu(), await races.paced(rig, say, 100, 0.2)
        cpu = rig.cpu() - cpu
        await trio.sleep(2)
        return {
            "Discord: warm turn p50, ms": 1000 * percentile(waits, 0.5),
            "Discord: warm turn p95, ms": 1000 * percentile(waits, 0.95),
            "Discord: CPU a turn, ms": 10 * cpu,
            "Discord: 32 threads at once, 1 s turns, s": await rig.span(
                [rig.say(chat, t, "sleep:1") for t in threads], 60
            ),
        }


async def attachment(target):
    async with open_rig(target) as rig:
        (room,) = await rig.rooms(1)
        await rig.start_and_wait(room)
        tag = await rig.owner.attach("data.bin", os.urandom(rig.sized(20_000_000)))
        (wait,) = await rig.answers([await rig.ask(room, tags=[tag])], 60)
        figures = {"attachment of 20 MB, ms": 1000 * wait}
        key = f"buzz:channel:{room}:thread:{rig.last_id}"
        for command in (
            ["evict", key],
            ["reset", key],
            ["retry", rig.last_id],
            ["doctor"],
            ["models"],
            ["auth-methods"],
        ):
            figures[f"`{command[0]}`, ms"] = 1000 * await rig.command(*command)
        figures["`init`, ms"] = 1000 * await rig.command("init", "mo", "--no-wait")
    return figures


SCALE = [store, backlog, flood, soak, idle, slow_disk, discord, attachment]
