"""`buzzactors doctor`: checks what `run` would need, and names the cure for each failure."""

import json
import os
from collections.abc import Callable
from typing import Any

import click
import trio

from buzzactors import settings
from buzzactors.acp import quirks
from buzzactors.acp.doctor import Examination
from buzzactors.acp.hiding_probe import probe
from buzzactors.acp.probe import launcher_for
from buzzactors.base import secrets
from buzzactors.base.errors import Fatal
from buzzactors.base.finding import Finding
from buzzactors.base.network import Internet
from buzzactors.buzz import doctor as buzz_doctor
from buzzactors.cli.flags import given, setting_flags
from buzzactors.discord import doctor as discord_doctor
from buzzactors.ops import logs
from buzzactors.store import chats, database

MIN_FREE = 100 * 2**20


@setting_flags()
@click.command()
@click.argument("name", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def doctor(name: str | None, as_json: bool, **flags: Any) -> None:
    """Check the key, clock, relay, membership, owner, state, secrets and agent."""
    logs.configure("error" if as_json else "warning")
    findings: list[Finding] = []

    def report(finding: Finding) -> None:
        findings.append(finding)
        if not as_json:
            mark = _mark(finding)
            cure = f"\n{'':19}→ {finding.cure}" if finding.cure else ""
            click.echo(secrets.redact(f"{mark}  {finding.check:13}{finding.found}{cure}"))

    try:
        loaded = settings.load(given(flags | {"bot": name or flags["bot"]}), os.environ)
    except Fatal as error:
        report(Finding.of_error("settings", error))
    else:
        secrets.seal_process()
        trio.run(_examine, loaded, report)
    if as_json:
        click.echo(
            secrets.redact(
                json.dumps(
                    [
                        {"check": f.check, "found": f.found, "cure": f.cure, "ok": f.ok}
                        for f in findings
                    ]
                )
            )
        )
    raise SystemExit(0 if all(finding.ok for finding in findings) else 1)


def _mark(finding: Finding) -> str:
    if not finding.ok:
        return click.style("FAIL", "red")
    return click.style("warn", "yellow") if finding.cure else click.style("ok  ", "green")


async def _examine(loaded: settings.Settings, report: Callable[[Finding], None]) -> None:
    if loaded.buzz:
        await buzz_doctor.examine(loaded.buzz, Internet(), report)
    if loaded.discord:
        await discord_doctor.examine(loaded.discord.access, Internet(), report)
    report(_state_directory(loaded))
    try:
        hiding = probe(loaded.secrets, turned_off=loaded.agent.no_hide_secrets)
    except Fatal as error:
        return report(Finding.of_error("secrets", error))
    if not quirks.expected_of(loaded.agent.agent_command).has_gateway:
        report(hiding.finding())
    await Examination(
        options=loaded.agent,
        launcher=launcher_for(loaded.argv, loaded.child_env, cwd=loaded.cwd, hiding=hiding),
        folders=loaded.folders,
        admits_guests=loaded.admits_guests,
        has_budget=bool(loaded.conversation.daily_budget),
        check=loaded.check_agent,
        report=report,
    ).run()


def _state_directory(loaded: settings.Settings) -> Finding:
    directory = loaded.state_dir
    nearest = next(path for path in (directory, *directory.parents) if os.path.exists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        return Finding(
            "state", f"{directory} cannot be written", "name a writable directory in --state-dir"
        )
    disk = os.statvfs(nearest)
    if (free := disk.f_bavail * disk.f_frsize) < MIN_FREE:
        return Finding(
            "state", f"only {free >> 20} MiB are free in {nearest}", "make room on that disk"
        )
    if (directory / database.FILE_NAME).exists() and loaded.buzz and loaded.buzz.keys:
        identity = loaded.buzz.keys.public
        try:
            database.peek(directory, lambda db: chats.is_claimed(db, "buzz", identity, directory))
        except Fatal as error:
            return Finding.of_error("state", error)
    return Finding("state", str(directory))
