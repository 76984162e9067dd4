"""Commands that look into a service or steer it. They import little, so as to answer at once."""

import json
import os
import time
from collections.abc import Callable, Iterator, Sequence
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar

import click

from buzzactors.base.clock import iso, span
from buzzactors.base.errors import Fatal
from buzzactors.base.text import Json, one_line
from buzzactors.ops import bots, control_socket
from buzzactors.store import database, reports

T = TypeVar("T")

_json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_limit_flag = click.option(
    "--limit", "-n", default=100, show_default=True, help="The newest so many; -1 for all."
)


def _in_state_dir(command: Callable[..., None]) -> Callable[..., None]:
    @click.option("--bot", "-b", envvar="BUZZ_ACP_BOT", help="The bot's name.")
    @click.option(
        "--state-dir", envvar="BUZZ_ACP_STATE_DIR", type=Path, help="Or its state directory."
    )
    @wraps(command)
    def with_directory(
        bot: str | None, state_dir: Path | None, name: str | None = None, **more: Any
    ) -> None:
        command(_find_state(name or bot, state_dir), **more)

    return with_directory


def _find_state(bot: str | None, directory: Path | None) -> Path:
    if bot and not directory:
        directory = bots.Bot.find(bot).state_dir
    if not directory:
        found = [path for root in (bots.user_state(), bots.SYSTEM_STATE) for path in root.glob("*")]
        if len(found) != 1:
            names = ", ".join(sorted(path.name for path in found)) or "none has run yet"
            raise Fatal(f"name the bot with --bot ({names}), or give --state-dir")
        directory = found[0]
    directory = directory.expanduser().absolute()
    if directory.exists() and not os.access(directory, os.R_OK | os.X_OK):
        raise Fatal(f"{directory} is for its owner only; run this as that user, or with sudo")
    if not (directory / database.FILE_NAME).exists():
        raise Fatal(f"no bot has run in {directory}; check --bot or --state-dir")
    return directory


def _show(value: object, lines: Iterator[str] | Sequence[str], as_json: bool) -> None:
    click.echo(json.dumps(value) if as_json else "\n".join(lines))


def _table(rows: Sequence[Sequence[object]]) -> list[str]:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return [
        "  ".join(f"{cell!s:{w}}" for cell, w in zip(row, widths, strict=True)).rstrip()
        for row in rows
    ]


def _tree_rows(node: Json, lead: str = "", indent: str = "") -> Iterator[list[object]]:
    state = node["trouble"] or node["state"]
    if node["turn_seconds"] is not None:
        state += f" for {span(node['turn_seconds'])}"
    if node["child_restarts"] and node["name"] == "agent":
        state += f"; child restarts: {node['child_restarts']}"
    name = ":".join(part[:8] + "…" if len(part) > 30 else part for part in node["name"].split(":"))
    yield [
        lead + name,
        node["restarts"],
        "-" if node["mailbox"] is None else node["mailbox"],
        state,
    ]
    for child in node["children"]:
        last = child is node["children"][-1]
        yield from _tree_rows(
            child, indent + ("└─ " if last else "├─ "), indent + ("   " if last else "│  ")
        )


def _status_lines(report: Json) -> Iterator[str]:
    if report["running"]:
        yield from _table([["ACTOR", "RESTARTS", "MAILBOX", "STATE"], *_tree_rows(report["tree"])])
        yield from report.get("warnings", ())
    else:
        yield "The service is not running, or is still starting."
    if "waiting" in report:
        oldest = ""
        if report["undelivered"]:
            oldest = f" (the oldest for {span(report['oldest_undelivered_seconds'])})"
        yield f"Unanswered messages: {report['waiting']}"
        yield f"Undelivered replies: {report['undelivered']}{oldest}"
    else:
        yield "The store does not answer."


def _audit_lines(lines: Sequence[Json], *, with_key: bool) -> list[str]:
    rows = [
        [
            iso(e["at"]),
            *([e.get("key")] if with_key else []),
            e["event"],
            one_line(e["detail"], 400),
        ]
        for e in lines
    ]
    return _table(rows)


@click.command()
@click.argument("name", required=False)
@_json_flag
@click.option("--watch", is_flag=True, help="Keep it on the screen.")
@_in_state_dir
def status(directory: Path, as_json: bool, watch: bool) -> None:
    """Show the supervision tree, with restarts, mailboxes and running turns."""
    while True:
        report = control_socket.call(directory, "status")
        report = report or {"running": False, **database.peek(directory, reports.backlog)}
        if watch and not as_json:
            click.clear()
        _show(report, _status_lines(report), as_json)
        if not watch:
            return
        time.sleep(1)


@click.command()
@click.argument("name", required=False)
@_json_flag
@_limit_flag
@_in_state_dir
def sessions(directory: Path, as_json: bool, limit: int) -> None:
    """List conversations and their sessions, the most recently used first."""
    listed = database.peek(directory, lambda db: reports.sessions(db, limit))
    # After a kill the database still calls some open; only the running service knows.
    report = control_socket.call(directory, "status")
    live = (
        {c["name"]: c["state"] for a in report["tree"]["children"] for c in a["children"]}
        if report
        else {}
    )
    for row in listed:
        row["state"] = {"ready": "open", "busy": "busy"}.get(live.get(row["key"], ""), "closed")
    rows = [
        [
            r["key"],
            r["state"],
            r["turns"],
            r["tokens"],
            iso(r["updated_at"]),
            r["session_id"] or "-",
        ]
        for r in listed
    ]
    _show(listed, _table([["KEY", "STATE", "TURNS", "TOKENS", "USED", "SESSION"], *rows]), as_json)


@click.command()
@click.argument("key", required=False)
@_json_flag
@_limit_flag
@_in_state_dir
def log(directory: Path, key: str | None, as_json: bool, limit: int) -> None:
    """Show the audit log, of one conversation or of all."""
    lines = database.peek(directory, lambda db: reports.log(db, key, limit))
    _show(lines, _audit_lines(lines, with_key=not key) or ["Nothing is recorded."], as_json)


@click.command()
@click.argument("message_id")
@_json_flag
@_in_state_dir
def why(directory: Path, message_id: str, as_json: bool) -> None:
    """Tell one message's story. The first eight characters of its id will do."""
    story = database.peek(directory, lambda db: reports.why(db, message_id))
    if story is None:
        summary = (
            "never seen: the bot is not in its channel or does not serve it, has not been "
            "connected since, or has pruned it. `buzzactors doctor` checks membership."
        )
        _show({"id": message_id, "state": "unknown", "summary": summary}, [summary], as_json)
        raise SystemExit(1)
    received = {"at": story["received_at"], "event": "received", "detail": f"in {story['key']}"}
    events = sorted([received, *story["events"]], key=lambda line: line["at"])
    _show(story, [story["summary"], *_audit_lines(events, with_key=False)], as_json)


def _order(name: str, argument: str, help: str) -> click.Command:
    @click.command(name, help=help)
    @click.argument("target", metavar=argument)
    @_in_state_dir
    def command(directory: Path, target: str) -> None:
        if (answer := control_socket.call(directory, name, target)) is None:
            raise Fatal(f"{name}: the service is not running; start it first")
        click.echo(answer["done"])

    return command


reset = _order("reset", "KEY", "Give a conversation a new, empty session.")
evict = _order("evict", "KEY", "Close a conversation's session without forgetting it.")
retry = _order("retry", "MESSAGE_ID", "Run a message again, or resend a reply that was refused.")
