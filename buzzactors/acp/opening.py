"""Opening a session: restore it if that can be done, start one only if it surely cannot."""

import logging
from pathlib import Path
from typing import Any

import trio

from buzzactors.acp import config, modes, openclaw, opencode, quirks
from buzzactors.acp import messages as m
from buzzactors.acp.child import Child, ChildGone
from buzzactors.acp.jsonrpc import RpcError
from buzzactors.acp.session import SHORT_TIMEOUT, OpenSession, SessionDependencies
from buzzactors.base.text import Json, dig, objects, well_formed
from buzzactors.store import chats, records, spending

log = logging.getLogger(__name__)

RATIONING_PATIENCE = 120
MAX_LIST_PAGES = 1000
_SELECTORS = "acp.selectors"


class RestoreFailed(Exception):
    """The session may well exist, so its id must be kept."""


class Opening:
    def __init__(self, child: Child, request: m.Open, deps: SessionDependencies, cwd: Path) -> None:
        self._child = child
        self._request = request
        self._deps = deps
        self._agent_id = openclaw.agent_id(deps.options.agent_args)
        self._cwd = request.setup.cwd or cwd
        self._cost_in_doubt = False

    async def run(self) -> tuple[OpenSession, m.Opened]:
        child, request = self._child, self._request
        restored = await self._restored(request.session_id) if request.session_id else None
        session, result = restored or await self._started()
        id, is_new = session.id, not restored
        session.config.selectors = await self._selectors(result, is_new=is_new)
        starting_mode = session.config.current("mode")
        if restored and request.starting_mode:
            starting_mode = request.starting_mode
        if request.cut_off and child.quirks.runs_outlive_child:
            # With `prefixCwd: false` this prompt would never be answered.
            await self._give_command(id, "/stop")
        await self._configure(session, starting_mode)
        if restored and self._cost_in_doubt:
            await self._ask_for_cost(id)
        child.trace("session_resolved", request.key, {"sessionId": id, "isNewSession": is_new})
        captured = {name: result.get(name) for name in ("configOptions", "modes", "models")}
        chosen = {"sessionId": id, "modelOverridden": bool(request.setup.model)}
        child.trace("session_config_captured", request.key, captured | chosen)
        delivered = await self._deliver_system_prompt(id)
        system_prompt = () if delivered else request.setup.system_prompt
        return session, m.Opened(
            session.stored_id,
            is_new,
            system_prompt,
            child.takes_steering or child.quirks.steers_by_run_id,
            child.can("promptCapabilities", "image"),
            starting_mode=starting_mode,
        )

    async def _restored(self, id: str) -> tuple[OpenSession, Json] | None:
        if id in self._child.stuck_sessions:
            return await self._forked(id)
        # It listens from now on, since a restore may say what the session has cost so far.
        reading = await self._deps.store.read(spending.last_reading, self._request.key)
        if reading is None and self._child.quirks.exports_sessions:
            cost = await opencode.cost_so_far(self._deps.launcher, id)
            reading = None if cost is None else records.Reading({"cost": cost})
        self._cost_in_doubt = self._doubts(reading)
        session = self._listen(id, reading, stored_id=id)
        result = None
        try:
            result = await self._restore(id)
        finally:
            if result is None and self._child.routes.get(id) is session:
                del self._child.routes[id]
        return None if result is None else (session, result)

    async def _forked(self, stuck_id: str) -> tuple[OpenSession, Json]:
        """The copy has the same history, and its totals start from nothing."""
        try:
            result = await self._call("session/fork", {"sessionId": stuck_id, **self._params("")})
            id = self._new_id_in(result)
        except RpcError as error:
            # Only a new process can take the session up again.
            self._child.kill(reason := f"it cannot fork a stuck session: {error}")
            raise ChildGone(m.Ending.INTERRUPTED, reason) from None
        return self._listen(id, records.Reading(), stored_id=id), dict(result)

    def _doubts(self, reading: records.Reading | None) -> bool:
        """Whether the session's cost may go on from another total than the one that we last saw."""
        if not self._child.quirks.cost_falls_back:
            return False
        if reading is None or (reading.past_unknown and "cost" not in reading.totals):
            return True
        may_have_died = self._request.cut_off or reading.process != self._child.token
        return "cost" in reading.totals and may_have_died

    async def _ask_for_cost(self, id: str) -> None:
        try:
            await self._give_command(id, quirks.CLAUDES_FREE_COMMAND)
        except RpcError as error:
            log.warning("cannot learn the cost so far: %s", error, extra={"key": self._request.key})

    async def _started(self) -> tuple[OpenSession, Json]:
        own_key = ""
        if self._child.quirks.has_gateway and not self._agent_id:
            own_key = openclaw.new_key()
        result = await self._start(own_key)
        id = self._new_id_in(result)
        return self._listen(id, records.Reading(), stored_id=own_key or id), dict(result)

    def _listen(self, id: str, reading: records.Reading | None, *, stored_id: str) -> OpenSession:
        self._child.routes[id] = session = OpenSession(
            self._child,
            id,
            self._request,
            deps=self._deps,
            reading=reading,
            stored_id=stored_id,
        )
        return session

    async def _selectors(self, result: Json, *, is_new: bool) -> dict[str, config.Selector]:
        """A restore may describe no settings; they are then those of the last new session."""
        store, found = self._deps.store, config.selectors(result)
        if is_new and found:
            unset = {name: selector.showing("") for name, selector in found.items()}
            await store.write_lazily(
                chats.set_note, _SELECTORS, self._child.name, records.dump(unset)
            )
        elif not is_new and not found:
            noted = await store.read(chats.note, _SELECTORS, self._child.name)
            return records.load(noted or "{}", dict[str, config.Selector])
        return found

    async def _restore(self, id: str) -> Json | None:
        """None if the session is definitely gone, or the agent cannot restore any."""
        child = self._child
        if child.can("sessionCapabilities", "resume") and not child.quirks.resume_is_unreliable:
            method = "session/resume"
        elif child.can("loadSession"):
            method = "session/load"
        else:
            return None
        try:
            result = await self._call(method, {"sessionId": id, **self._params(id)})
        except RpcError as error:
            if quirks.session_is_gone(error) or await self._missing_from_list(id, error):
                return None
            if error.code == quirks.LOGIN_NEEDED:
                raise
            raise RestoreFailed(f"restoring the session failed: {error}") from None
        if not result and child.quirks.empty_load_means_gone:
            return None
        return result if isinstance(result, dict) else {}

    async def _missing_from_list(self, id: str, error: RpcError) -> bool:
        if error.timed_out or not self._child.quirks.list_tells_if_gone:
            return False
        params: Json = {}
        for _ in range(MAX_LIST_PAGES):
            try:
                page = await self._call("session/list", params)
            except RpcError:
                return False
            listed = dig(page, "sessions")
            if not isinstance(listed, list) or id in (s.get("sessionId") for s in objects(listed)):
                return False
            if not page.get("nextCursor"):
                return True
            params = {"cursor": page["nextCursor"]}
        return False

    async def _start(self, own_key: str) -> Any:
        params = self._params(own_key)
        if self._request.wipe and "sessionKey" in params["_meta"]:
            params["_meta"]["resetSession"] = True  # or OpenClaw keeps the key's history
        return await self._call("session/new", params)

    def _new_id_in(self, result: object) -> str:
        id = dig(result, "sessionId")
        if not isinstance(id, str) or not id.strip() or well_formed(id) != id:
            raise RpcError({"message": "it opened a session without a usable id"})
        if (holder := self._child.routes.get(id)) and holder.key != self._request.key:
            raise RpcError({"message": "it handed out the session of another conversation"})
        return id

    def _params(self, stored_id: str) -> Json:
        setup, child = self._request.setup, self._child
        meta: Json = {}
        if setup.keyed and self._agent_id:
            meta["sessionKey"] = f"agent:{self._agent_id}:{self._request.key}"
        elif child.quirks.has_gateway and not self._agent_id:
            meta["sessionKey"] = openclaw.key_of(stored_id)
        if setup.title:
            meta["sessionTitle"] = setup.title
        if child.quirks.takes_claude_options and (options := self._claude_options()):
            meta["claudeCode"] = {"options": options}
        if stored_id and self._cost_in_doubt:
            meta.setdefault("claudeCode", {})["emitRawSDKMessages"] = [{"type": "result"}]
        private = () if child.quirks.pools_mcp_servers else setup.private_mcp_servers
        by_name = {server["name"]: server for server in setup.mcp_servers + private}
        servers = [
            server
            for server in by_name.values()
            if not child.quirks.refuses_mcp_servers
            and ("type" not in server or child.can("mcpCapabilities", server["type"]))
        ]
        params: Json = {"cwd": str(self._cwd), "mcpServers": servers, "_meta": meta}
        if setup.system_prompt and child.quirks.system_prompt_in == "meta":
            meta["systemPrompt"] = {"append": self._system_prompt_text()}
        elif setup.system_prompt and child.quirks.system_prompt_in == "parameter":
            params["systemPrompt"] = self._system_prompt_text()
        return params

    def _claude_options(self) -> Json:
        options: Json = {}
        if cap := self._request.setup.cost_cap:
            options["maxBudgetUsd"] = cap
        # Its asking mode alone runs reads, and whatever its settings allow.
        if self._deps.asks_about_all(for_guest=self._request.for_guest):
            options["settings"] = {"permissions": {"ask": ["*"]}}
        return options

    def _system_prompt_text(self) -> str:
        workspace = f"[Workspace]\nYour working directory is {self._cwd}."
        return "\n\n".join((workspace, *self._request.setup.system_prompt))

    async def _deliver_system_prompt(self, id: str) -> bool:
        where = self._child.quirks.system_prompt_in
        if where == "goose-request" and self._request.setup.system_prompt:
            params = {
                "sessionId": id,
                "mode": "set",
                "key": "buzz",
                "text": self._system_prompt_text(),
            }
            method = "_goose/unstable/session/system-prompt/set"
            try:
                await self._child.request(method, params, self._request.key, SHORT_TIMEOUT)
            except RpcError:
                return False
        return bool(where)

    async def _configure(self, session: OpenSession, starting_mode: str) -> None:
        options, setup = self._deps.options, self._request.setup
        model = setup.model or options.model
        for category, value in (("model", model), ("thought_level", options.effort_level)):
            choices = await session.config.choose(category, value)
            if value and not (choices and value in choices.offered):
                log.warning(
                    "the agent offers no %s %s", category, value, extra={"key": session.key}
                )
        if setup.mode and not options.permission_mode:
            choices = await session.config.choose("agent", setup.mode)
            choices = choices or await session.config.choose("mode", setup.mode)
            if choices and choices.current == setup.mode:
                return
        child, guests = self._child, self._deps.admits_guests
        mode = modes.usual(
            options.permission_mode,
            child.quirks,
            offered=session.config.modes,
            starting=starting_mode,
            guests=guests,
        )
        # A restore may find it in the mode of a guest's turn.
        may_be_ours = guests and not child.quirks.forgets_mode
        if not mode and may_be_ours and session.config.current("mode") in child.quirks.asking_modes:
            mode = starting_mode
        await session.config.choose("mode", mode)

    async def _give_command(self, id: str, command: str) -> None:
        await self._call("session/prompt", {"sessionId": id, "prompt": [m.text_block(command)]})

    async def _call(self, method: str, params: Json) -> Any:
        give_up = trio.current_time() + RATIONING_PATIENCE
        while True:
            try:
                return await self._child.request(method, params, self._request.key)
            except RpcError as error:
                if (pause := quirks.rationed_for(error)) is None or trio.current_time() > give_up:
                    raise
            await trio.sleep(max(pause, 1))
