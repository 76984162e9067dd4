"""Checks that the agent starts, what it can do, and whether it asks before it runs tools."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import trio

from buzzactors.acp import config, probe, quirks
from buzzactors.acp.child import Child
from buzzactors.acp.hiding import Hiding
from buzzactors.acp.jsonrpc import RpcError
from buzzactors.acp.options import AgentOptions
from buzzactors.base.errors import Fatal
from buzzactors.base.finding import Finding
from buzzactors.base.text import dig


async def examine(
    options: AgentOptions,
    argv: Sequence[str],
    env: Mapping[str, str],
    cwd: Path,
    report: Callable[[Finding], None],
    *,
    strangers: bool,
    hiding: Hiding,
) -> None:
    try:
        async with probe.visit(argv, env, cwd, hiding=hiding) as child:
            report(
                Finding(
                    "agent", f"{child.name} {dig(child.greeting, 'agentInfo', 'version') or ''}"
                )
            )
            report(_capabilities(child))
            try:
                selectors = config.selectors(await probe.open_session(child, cwd))
            except RpcError as error:
                cure = "log it in; `buzzactors auth-methods` lists the ways"
                return report(Finding("session", f"it opens none: {error}", cure))
            if options.model and options.model not in (
                selectors["model"].choices.offered if "model" in selectors else ()
            ):
                report(
                    Finding(
                        "model",
                        f"it offers no {options.model}",
                        "choose one that `buzzactors models` lists",
                    )
                )
            asks, how, cure = await _asks_first(child, selectors, argv, env, hiding=hiding)
            if options.permission_mode == "bypass-permissions":
                report(Finding("permissions", "all are granted, as --permission-mode says"))
            elif strangers or options.permission_mode in ("plan", "dont-ask"):
                report(Finding("permissions", how, "" if asks else cure))
            else:
                report(
                    Finding(
                        "permissions",
                        f"{how}; only trusted people are admitted, and theirs are granted",
                    )
                )
    except Fatal as error:
        report(Finding.of_error("agent", error))


def _capabilities(child: Child) -> Finding:
    able = {
        "load": child.can("loadSession"),
        "resume": child.can("sessionCapabilities", "resume"),
        "close": child.can("sessionCapabilities", "close"),
        "images": child.can("promptCapabilities", "image"),
        "steering": child.takes_steering,
    }
    cure = "it cannot restore a session, so each restart starts afresh; upgrade it, or use another"
    found = ", ".join(name for name, can in able.items() if can) or "none"
    return Finding("capabilities", found, "" if able["load"] or able["resume"] else cure)


async def _asks_first(
    child: Child,
    selectors: Mapping[str, config.Selector],
    argv: Sequence[str],
    env: Mapping[str, str],
    *,
    hiding: Hiding,
) -> tuple[bool, str, str]:
    """Whether it asks, how we know, and what would make it."""
    if name := child.quirks.asking_setting:
        read = await trio.run_process(
            hiding.wrap([argv[0], "config", "get", name]),
            env=env,
            capture_stdout=True,
            capture_stderr=True,
            check=False,
        )
        asks = read.stdout.split()[-1:] in ([b"ask"], [b"deny"], [b"allowlist"])
        how = "it asks before it runs tools" if asks else "it runs tools without asking"
        return asks, f"{how}, by its {name}", f"run `{argv[0]} config set {name} ask`"
    offered = selectors["mode"].choices.offered if "mode" in selectors else ()
    if mode := next((mode for mode in quirks.ASKING_MODES if mode in offered), None):
        return True, f"it can ask before it runs tools, in its {mode} mode", ""
    cure = (
        "make it ask in its own settings, or admit only trusted people with --respond-to allowlist"
    )
    return False, "it has no asking mode, so it may run tools without asking", cure
