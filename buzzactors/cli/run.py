"""`buzzactors run`: the only place that knows about signals."""

import gc
import logging
import os
import signal
from typing import Any

import click
import trio

from buzzactors import settings
from buzzactors.base import secrets
from buzzactors.cli.flags import given, setting_flags
from buzzactors.ops import logs
from buzzactors.ops.options import ServiceOptions
from buzzactors.service import Service, World
from buzzactors.settings.sources import Sources

log = logging.getLogger(__name__)


@setting_flags()
@click.command()
def run(**flags: Any) -> None:
    """Connect the chat to the agent, until stopped."""
    early = Sources(given(flags), os.environ).read(ServiceOptions)
    logs.configure(early.log_level, early.log_format)
    loaded = settings.load(given(flags), os.environ)
    logs.configure(loaded.service.log_level, loaded.service.log_format)
    secrets.seal_process()
    gc.freeze()  # what is imported lives for ever, and need not be searched for cycles
    trio.run(_serve, loaded)


async def _serve(loaded: settings.Settings) -> None:
    service = Service(loaded, World())
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:

        async def stop_on_signal() -> None:
            async for number in signals:
                log.info("stopping on %s", signal.Signals(number).name)
                service.stop()

        async with trio.open_nursery() as tasks:
            tasks.start_soon(stop_on_signal)
            await service.run()
            tasks.cancel_scope.cancel()
    log.info("stopped")
