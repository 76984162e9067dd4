"""Scheduled prompts. A job that is still running skips its tick, and a missed tick is lost."""

import logging
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import attrs
import trio
from cronsim import CronSim

from buzzactors.actors import Node, Spec
from buzzactors.base.clock import now
from buzzactors.chat.intake import admit
from buzzactors.chat.interface import Rejected
from buzzactors.discord import gates, rendering
from buzzactors.discord.model import Origin
from buzzactors.discord.options import DiscordOptions, Job
from buzzactors.discord.rest import Rest, mentions_allowed
from buzzactors.discord.writer import nonce
from buzzactors.store import inbox
from buzzactors.store.actor import Store
from buzzactors.store.records import Message

log = logging.getLogger(__name__)

SENDER = "openab-cron"


def is_due(job: Job, minute: float) -> bool:
    zone = UTC if job.timezone == "UTC" else ZoneInfo(job.timezone)
    before = (datetime.fromtimestamp(minute, UTC) - timedelta(seconds=1)).astimezone(zone)
    upcoming = next(CronSim(job.schedule, before), None)
    return job.enabled and upcoming is not None and upcoming.timestamp() == minute


@attrs.frozen
class CronRunner:
    options: DiscordOptions
    rest: Rest
    store: Store

    def spec(self) -> Spec:
        return Spec("discord.cron", self._run)

    async def _run(self, node: Node) -> None:
        last_run: dict[Job, str] = {}
        complained: list[str] = []
        node.ready()
        async with trio.open_nursery() as tasks:
            minute = 0.0
            while True:
                minute = max(minute, now() // 60 * 60) + 60
                await trio.sleep(max(0, minute - now()))
                more, complaints = self.options.user_jobs() if self.options.user_jobs else ([], [])
                for complaint in complaints if complaints != complained else ():
                    log.warning("skipped a job: %s", complaint)
                complained = complaints
                for job in (*self.options.jobs, *more):
                    if is_due(job, minute):
                        tasks.start_soon(self._fire, job, minute, last_run)

    async def _fire(self, job: Job, minute: float, last_run: dict[Job, str]) -> None:
        if await self.store.read(inbox.still_waiting, [last_run.get(job, "")]):
            return log.info("a job skips its tick, since it is still running")
        channel = job.thread_id or job.channel
        text = rendering.final(f"🕐 [{job.sender_name}]: {job.message}", (), "none", "off")[0]
        body = {"content": text, **nonce(f"{job} {minute}"), **mentions_allowed()}
        try:
            with trio.fail_after(55):
                id = str(
                    (
                        await self.rest.call_with_retry(
                            "POST", "/channels/{}/messages", channel, body=body
                        )
                    )["id"]
                )
        except (Rejected, trio.TooSlowError) as error:
            return log.error("a job cannot post in %s: %s", channel, error or "Discord is away")
        thread = job.thread_id or id
        sender = gates.sender_context(
            SENDER,
            job.sender_name,
            job.sender_name,
            channel=job.channel,
            thread=thread,
            is_bot=True,
            at=now(),
        )
        origin = Origin(
            channel, id, thread, "" if job.thread_id else gates.thread_name(job.message), sender
        )
        last_run[job] = id
        await admit(self.store, [Message(
            id, f"discord:{thread}", SENDER, job.message, now(), place=thread, channel=job.channel,
            in_thread=True, trusted=True, detail=origin.to_json(),
        )])  # fmt: skip
