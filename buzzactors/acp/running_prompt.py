"""One prompt to the agent, from its preparation to its end."""

import trio

from buzzactors.acp.messages import Ended, Ending
from buzzactors.acp.transcript import Transcript


class RunningPrompt:
    def __init__(self, *, guest: bool = False) -> None:
        self.guest = guest
        self.prompted = False
        self.asking_mode = ""  # that it has to stay in
        self.transcript = Transcript()
        self.began = self.heard = trio.current_time()
        self.stopped: Ended | None = None  # why we asked it to stop
        self.reported_usage: object = None
        self._waiting = trio.CancelScope()
        self.over = trio.Event()

    def stop(self, ending: Ending, detail: str = "") -> None:
        self.stopped = self.stopped or Ended(ending, detail)
        self._waiting.cancel()

    def until_stopped(self) -> trio.CancelScope:
        self._waiting = trio.CancelScope()
        if self.stopped:
            self._waiting.cancel()
        return self._waiting
