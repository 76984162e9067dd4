"""What people and the agent do during a chaos run, all drawn from its seed."""

import random
import re

import trio

from buzzactors.testing.agent import AgentError, AgentTurn, Crash
from buzzactors.testing.harness import Harness
from buzzactors.testing.promises import TOKEN, RunRecord
from buzzactors.testing.sides import Place, Side


class Workload:
    def __init__(self, harness: Harness, rng: random.Random) -> None:
        self.run_record = RunRecord()
        self.poisoned = rng.random() < 0.25
        self._harness = harness
        self._rng = rng
        self._places: list[tuple[Side, Place]] = []

    async def prepare(self) -> None:
        harness, rng = self._harness, self._rng
        harness.agent.script = self._script
        harness.disk.delay = rng.choice((0, 0, 0.005))
        harness.agent.greeting["_meta"] = {"steering": {"supported": rng.random() < 0.5}}
        harness.agent.handlers["_session/steering"] = self._steer
        harness.use_discord(rng.choice(("", 'message_processing_mode = "per-thread"')))
        policy = rng.choice(("thread", "conversation"))
        for _ in range(rng.randint(3, 6)):
            side = rng.choice(list(harness.sides.values()))
            # Under the thread policy, a whole channel is no conversation.
            place = await (side.thread() if policy == "thread" else side.place())
            self._places.append((side, place))
        await harness.start(
            session_policy=policy,
            max_sessions=rng.choice((2, 3, 32)),
            session_ttl=rng.choice((1, 10, 3600)),
            agents=rng.choice((1, 1, 2)),
            follow_threads=True,
            daily_token_budget=10**6,
            relay_observer=rng.random() < 0.1,
            multiple_event_handling=rng.choice(("steer", "queue", "interrupt")),
        )

    async def run(self) -> None:
        rng, run_record = self._rng, self.run_record
        if rng.random() < 0.3:
            side, run_record.stuck = self._places.pop()
            await side.send(run_record.stuck, "STUCK")
        messages = rng.randint(8, 16)
        poison = rng.randrange(messages) if self.poisoned else None
        for number in range(messages):
            await trio.sleep(rng.choice((0, 0.01, 0.3, 1.1, 3)))
            side, place = rng.choice(self._places)
            if rng.random() < 0.06:
                run_record.resets[place] += 1
                await side.reset(place)
            mood = "POISON" if number == poison else rng.choice(("",) * 12 + ("ERROR", "FILE"))
            text = f"<m{number}> {mood} pause={rng.choice((0, 0, 0, 0.2, 2, 4))}"
            files = {"notes.txt": b"a note"} if rng.random() < 0.1 else None
            run_record.add(side, await side.send(place, text, files=files), text)
        await trio.sleep(3)

    async def _script(self, turn: AgentTurn) -> None:
        if "STUCK" in turn.text:
            turn.update("tool_call", toolCallId="1", title="a long build")
            await trio.sleep_forever()
        turn.update("plan", entries=[{"content": "answer", "status": "in_progress"}])
        turn.usage = {"inputTokens": 10, "outputTokens": 1}
        if "FILE" in turn.text:
            turn.update(
                "agent_message_chunk",
                content={"type": "resource", "resource": {"uri": "r.txt", "text": turn.text}},
            )
        for token in TOKEN.findall(turn.text):
            turn.say(token)
        await trio.sleep(max(map(float, re.findall(r"pause=([\d.]+)", turn.text)), default=0))
        if "POISON" in turn.text:
            raise Crash
        if "ERROR" in turn.text:
            raise AgentError(-32603, "the model said no")

    async def _steer(self, params: dict[str, object]) -> dict[str, str]:
        for process in self._harness.launcher.alive:
            if turn := process.run.busy.get(str(params["sessionId"])):
                for token in TOKEN.findall(AgentTurn("", params, [], process.run).text):
                    turn.say(token)
                return {"outcome": "injected"}
        return {"outcome": "promptRequired"}
