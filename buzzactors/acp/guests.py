"""Whether guests can be served: the agent has to ask first, and our secrets be out of its reach."""

import math
from collections.abc import Callable, Collection
from pathlib import Path

import attrs
import trio

from buzzactors.acp import codex, modes, openclaw
from buzzactors.acp.child import Child
from buzzactors.acp.jsonrpc import RpcError
from buzzactors.acp.options import AgentOptions
from buzzactors.acp.process import Launcher
from buzzactors.acp.quirks import OPENCODE_ASKING_MODE
from buzzactors.base.cache import Cache
from buzzactors.base.finding import Finding

# OpenClaw's Gateway can be given other settings, or another user, while our child runs.
POLICY_FRESH_FOR, GATEWAY_FRESH_FOR = 5, 300
REMEMBERED_SESSIONS = 1024

_CURES = (
    "admit only listed people (--respond-to allowlist, or allowed_users on Discord), "
    "or let guests' tools run unasked with --permission-mode bypass-permissions"
)


@attrs.frozen
class Clearance:
    """Its obstacle is empty if a guest's turn may run."""

    obstacle: str = ""
    mode: str = ""  # to run it in
    directive: str = ""  # to lead its prompt


class Guests:
    def __init__(
        self,
        options: AgentOptions,
        launcher: Launcher,
        *,
        cwd: Path,
        tell: Callable[[str], None] = lambda obstacle: None,
    ) -> None:
        self._options = options
        self._launcher = launcher
        self._cwd = cwd
        self._tell = tell
        self._hook_records: Cache[str, codex.HookRecord] = Cache(REMEMBERED_SESSIONS)
        self._looking = trio.Lock()
        self._policy: openclaw.ToolPolicy | RpcError | None = None
        self._gateway: Finding | None = None
        self._policy_until = self._gateway_until = -math.inf

    async def clearance(
        self, child: Child, offered: Collection[str] | None, cwd: Path | None = None
    ) -> Clearance:
        """`offered` and `cwd` are a session's; without, only what holds for all is looked at."""
        findings = [await self.secrets(child)]
        bypassed = self._options.permission_mode == "bypass-permissions"
        if not bypassed:
            findings.append(await self.asking(child, offered, cwd))
        obstacle = ". Also, ".join(f.text for f in findings if f.cure)
        self._tell(obstacle)
        if obstacle or bypassed:
            return Clearance(obstacle)
        if child.quirks.has_gateway and isinstance(self._policy, openclaw.ToolPolicy):
            return Clearance(directive=self._policy.guest_directive)
        return Clearance(mode=modes.asking(child.quirks, offered or ()))

    def hook_record(self, session_id: str) -> codex.HookRecord:
        """It outlasts a closing of the session, as Codex's sub-agents do."""
        record = self._hook_records.get(session_id) or codex.HookRecord()
        self._hook_records.put(session_id, record, math.inf)
        return record

    async def secrets(self, child: Child) -> Finding:
        hiding = self._launcher.hiding
        if not child.quirks.has_gateway or hiding.turned_off:
            return hiding.finding()
        async with self._looking:
            if not self._gateway or trio.current_time() > self._gateway_until:
                args = self._options.agent_args
                self._gateway = await openclaw.gateway_finding(self._launcher, args)
                fresh_for = POLICY_FRESH_FOR if self._gateway.cure else GATEWAY_FRESH_FOR
                self._gateway_until = trio.current_time() + fresh_for
            return self._gateway

    async def asking(
        self, child: Child, offered: Collection[str] | None, cwd: Path | None = None
    ) -> Finding:
        if child.quirks.has_gateway:
            return await self._gateway_asks(child)
        if child.quirks.needs_our_hook and not await codex.runs_our_hook(child, cwd or self._cwd):
            found = "Codex does not run our hook, without which it reads files unasked"
            cure = "start it by its own name with `features.hooks` on, and then restart the bot"
            return Finding("permissions", found, f"{cure}, {_CURES}")
        if mode := modes.asking(child.quirks, offered or ()):
            return Finding("permissions", f"it asks before it runs tools, in its {mode} mode")
        if offered is None and child.quirks.asking_modes:
            return Finding("permissions", "it may have a mode that asks")
        found = f"{child.name} has no mode in which it asks before it runs tools"
        if OPENCODE_ASKING_MODE in child.quirks.asking_modes:
            cure = "start it by its own name and see the log, so that it is given one"
            return Finding("permissions", found, f"{cure}, {_CURES}")
        return Finding("permissions", found, _CURES)

    async def policy(self, child: Child) -> openclaw.ToolPolicy | RpcError:
        async with self._looking:
            if not self._policy or trio.current_time() > self._policy_until:
                try:
                    args = self._options.agent_args
                    self._policy = await openclaw.tool_policy(child, args, self._cwd)
                except RpcError as error:
                    self._policy = error
                self._policy_until = trio.current_time() + POLICY_FRESH_FOR
            return self._policy

    async def _gateway_asks(self, child: Child) -> Finding:
        policy = await self.policy(child)
        if isinstance(policy, RpcError):
            found = f"OpenClaw did not say which tools it runs unasked ({policy})"
        elif unasked := policy.unasked:
            more = f" and {len(unasked) - 4} more tools" if len(unasked) > 4 else ""
            telling = sorted(
                unasked, key=lambda tool: tool not in ("exec", "edit", "read", "write")
            )
            found = f"OpenClaw runs {', '.join(telling[:4])}{more} without asking"
        else:
            return Finding("permissions", "it has no tool but exec, and asks before that")
        cure = f'give its agent `tools: {{allow: ["exec"], exec: {{mode: "ask"}}}}`, {_CURES}'
        return Finding("permissions", found, cure)
