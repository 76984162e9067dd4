"""Checks that the agent starts, what it can do, and whether it can be trusted with guests."""

from collections.abc import Callable, Sequence
from pathlib import Path

import attrs

from buzzactors.acp import config, modes, openclaw, probe
from buzzactors.acp.child import Child
from buzzactors.acp.child_supervisor import Demands
from buzzactors.acp.guests import Guests
from buzzactors.acp.jsonrpc import RpcError
from buzzactors.acp.options import AgentOptions
from buzzactors.acp.process import SystemLauncher
from buzzactors.acp.quirks import Quirks
from buzzactors.base.errors import Fatal
from buzzactors.base.finding import Finding
from buzzactors.base.text import dig


@attrs.frozen(kw_only=True)
class Examination:
    options: AgentOptions
    launcher: SystemLauncher
    folders: Sequence[Path]  # its working directories, the usual one first
    admits_guests: bool
    has_budget: bool
    check: Callable[[Child], None]  # raises for an agent that the settings rule out
    report: Callable[[Finding], None]

    async def run(self) -> None:
        try:
            demands = Demands(self.folders, must_ask=True, has_budget=self.has_budget)
            async with probe.visit(self.launcher, demands) as child:
                version = dig(child.greeting, "agentInfo", "version") or ""
                self.report(Finding("agent", f"{child.name} {version}"))
                self.report(_capabilities(child))
                self.check(child)
                await self._examine_session(child)
        except Fatal as error:
            self.report(Finding.of_error("agent", error))

    async def _examine_session(self, child: Child) -> None:
        try:
            selectors = config.selectors(await probe.open_session(child, self.folders[0]))
        except RpcError as error:
            cure = "log it in; `buzzactors auth-methods` lists the ways"
            return self.report(Finding("session", f"it opens none: {error}", cure))
        if (model := self.options.model) and model not in config.offered(selectors, "model"):
            cure = "choose one that `buzzactors models` lists"
            self.report(Finding("model", f"it offers no {model}", cure))
        guests = Guests(self.options, self.launcher, cwd=self.folders[0])
        if child.quirks.has_gateway:
            await self._examine_gateway(child, guests)
        asking = await guests.asking(child, config.modes_for_guests(selectors))
        self.report(self._permissions(asking, child.quirks))

    async def _examine_gateway(self, child: Child, guests: Guests) -> None:
        """OpenClaw opens a session for any agent, and fails only on the first prompt."""
        if isinstance(error := await guests.policy(child), RpcError):
            ids = ", ".join(await openclaw.agent_ids(self.launcher)) or "main"
            cure = f"name one of its agents ({ids}) in --agent-args acp,--session,agent:<id>:buzz"
            self.report(Finding("session", f"it takes no prompt: {error}", cure))
        finding = await guests.secrets(child)
        if finding.cure and self.admits_guests:
            finding = attrs.evolve(finding, found=f"guests are not served: {finding.found}")
        self.report(attrs.evolve(finding, is_warning=not self.admits_guests))

    def _permissions(self, asking: Finding, quirks: Quirks) -> Finding:
        mode = self.options.permission_mode
        if mode == "bypass-permissions":
            return Finding("permissions", "all are granted, as --permission-mode says")
        if self.admits_guests and asking.cure:
            return attrs.evolve(asking, found=f"guests are not served: {asking.found}")
        if self.admits_guests:
            return asking
        if mode in modes.DENY_ALL and asking.cure and not quirks.needs_our_hook:
            cure = f"use an agent that asks, or --permission-mode {mode} cannot be enforced"
            return attrs.evolve(asking, cure=cure)
        return Finding("permissions", f"{asking.found}; no guests are admitted")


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
