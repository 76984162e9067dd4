"""One open session's model, mode and other settings, and the switch of mode for guests."""

import logging
from collections.abc import Awaitable, Callable

import attrs

from buzzactors.acp import config
from buzzactors.acp.jsonrpc import RpcError
from buzzactors.acp.messages import Choices
from buzzactors.base.text import Json

log = logging.getLogger(__name__)


class SessionConfig:
    def __init__(self, key: str, request: Callable[[str, Json], Awaitable[object]]) -> None:
        self.selectors: dict[str, config.Selector] = {}
        self._key = key
        self._request = request
        self._usual_mode: str | None = None  # to go back to, while it is in the mode for guests

    def current(self, category: str) -> str:
        return self.selectors[category].choices.current if category in self.selectors else ""

    @property
    def modes(self) -> tuple[str, ...]:
        return config.offered(self.selectors, "mode")

    @property
    def for_guests(self) -> tuple[str, ...]:
        return config.modes_for_guests(self.selectors)

    def on_update(self, update: Json) -> None:
        self.selectors |= config.selectors(update)
        if "currentModeId" in update and "mode" in self.selectors:
            self.selectors["mode"] = self.selectors["mode"].showing(str(update["currentModeId"]))

    async def choose(self, category: str, value: str) -> Choices | None:
        if category != "mode" or self._usual_mode is None:
            return await self._set(category, value)
        # A guest's turn may be running, so the choice waits for the next trusted one.
        if value in self.modes:
            self._usual_mode = value
        return attrs.evolve(self.selectors["mode"].choices, current=self._usual_mode)

    async def enter_guest_mode(self, mode: str) -> bool:
        """Returns whether the agent took it."""
        if self._usual_mode is None:
            self._usual_mode = self.current("mode")
        # It is set each time, since an agent need not say that its mode has changed.
        self.selectors["mode"] = self.selectors["mode"].showing("")
        await self._set("mode", mode)
        return self.current("mode") == mode

    async def leave_guest_mode(self) -> None:
        if (mode := self._usual_mode) is not None:
            await self._set("mode", mode)
            if self.current("mode") == mode or mode not in self.modes:
                self._usual_mode = None

    async def _set(self, category: str, value: str) -> Choices | None:
        if (selector := self.selectors.get(category)) is None:
            return None
        if value != selector.choices.current and value in selector.choices.offered:
            params = {**selector.params, selector.value_field: value}
            try:
                result = await self._request(selector.method, params)
            except RpcError as error:
                log.warning("cannot set the %s: %s", category, error, extra={"key": self._key})
            else:
                self.selectors[category] = selector.showing(value)
                self.selectors |= config.selectors(result)
        return self.selectors[category].choices
