"""Prometheus metrics. No label names a conversation, and none holds anyone's text."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping

import trio

from buzzactors.actors import Node
from buzzactors.conversation.dependencies import TurnReport
from buzzactors.ops.health import ANSWER_WITHIN, Health
from buzzactors.store import reports

BUCKETS = (0.01, 0.05, 0.25, 1, 5, 15, 60, 300, 1800, math.inf)
FAMILIES = {
    "turns_total": ("counter", "Attempts at a turn, by how they ended."),
    "turn_wait_seconds": ("histogram", "From a message's arrival to its turn's start."),
    "turn_duration_seconds": ("histogram", "From a turn's start to its end."),
    "tokens_total": ("counter", "As the agent reports them."),
    "cost_dollars_total": ("counter", "As the agent reports it."),
    "restarts_total": ("counter", "Restarts of actors and children."),
    "mailbox_depth": ("gauge", "Messages in an actor's mailbox."),
    "ready": ("gauge", "1 if an actor can do its job."),
    "sessions": ("gauge", "Sessions, by state."),
    "queue_depth": ("gauge", "What waits, by queue."),
    "oldest_undelivered_reply_seconds": ("gauge", "0 if there is none."),
}

Samples = dict[str, float]  # by what follows the family's name: a suffix and labels


class Histogram:
    def __init__(self) -> None:
        self._counts = dict.fromkeys(BUCKETS, 0)
        self._sum = 0.0

    def observe(self, seconds: float) -> None:
        self._sum += max(seconds, 0)
        self._counts[next(bound for bound in BUCKETS if seconds <= bound)] += 1

    def samples(self) -> dict[str, float]:
        samples: dict[str, float] = {}
        total = 0
        for bound, count in self._counts.items():
            total += count
            samples[f'_bucket{{le="{"+Inf" if bound == math.inf else bound}"}}'] = total
        return samples | {"_sum": self._sum, "_count": total}


class Metrics:
    """Counts since the process started; they outlive any actor's restart."""

    def __init__(self) -> None:
        self._turns: Counter[str] = Counter(answered=0, failed=0)
        self._tokens: Counter[str] = Counter(input=0, output=0)
        self._cost = 0.0
        self._waits, self._durations = Histogram(), Histogram()

    def record(self, report: TurnReport) -> None:
        self._turns[report.outcome] += 1
        self._waits.observe(report.waited)
        self._durations.observe(report.took)
        self._tokens["input"] += report.usage.input_tokens or 0
        self._tokens["output"] += report.usage.output_tokens or 0
        self._cost += report.usage.cost or 0

    async def render(self, health: Health) -> str:
        samples = {
            "turns_total": _by("outcome", self._turns),
            "turn_wait_seconds": self._waits.samples(),
            "turn_duration_seconds": self._durations.samples(),
            "tokens_total": _by("direction", self._tokens),
            "cost_dollars_total": {"": self._cost},
            **_of_the_tree(health.root.children),
            **await _of_the_store(health),
        }
        return "".join(
            f"{line}\n"
            for name, values in samples.items()
            for line in _lines(name, *FAMILIES[name], values)
        )


def _of_the_tree(actors: Mapping[str, Node]) -> dict[str, Samples]:
    host = actors["conversations"]
    restarts: Samples = {name: node.restarts for name, node in actors.items()}
    restarts["child"] = actors["agent"].figures.get("child_restarts", 0)
    restarts["conversation"] = host.figures.get("child_restarts", 0)
    restarts["conversation"] += sum(node.restarts for node in host.children.values())
    depths = {name: len(n.spec.mailbox) for name, n in actors.items() if n.spec.mailbox is not None}
    return {
        "restarts_total": _by("actor", restarts),
        "mailbox_depth": _by("actor", depths),
        "ready": _by("actor", {name: int(not node.trouble) for name, node in actors.items()}),
    }


async def _of_the_store(health: Health) -> dict[str, Samples]:
    """Nothing, if it does not answer."""
    with trio.move_on_after(ANSWER_WITHIN):
        backlog = await health.store.read(reports.backlog)
        stored = await health.store.read(reports.stored_sessions)
        host = health.root.children["conversations"]
        live = Counter(node.state for node in host.children.values())
        sessions = {state: live[state] for state in ("opening", "ready", "busy")}
        sessions["closed"] = max(0, stored - live["ready"] - live["busy"])
        queues = {"inbox": backlog["waiting"], "outbox": backlog["undelivered"]}
        queues["seats"] = host.figures.get("turns_waiting", 0)
        return {
            "sessions": _by("state", sessions),
            "queue_depth": _by("queue", queues),
            "oldest_undelivered_reply_seconds": {"": backlog["oldest_undelivered_seconds"]},
        }
    return {}


def _by(label: str, values: Mapping[str, float]) -> dict[str, float]:
    return {f'{{{label}="{name}"}}': value for name, value in values.items()}


def _lines(name: str, kind: str, help: str, samples: Mapping[str, float]) -> Iterator[str]:
    yield f"# HELP buzzactors_{name} {help}"
    yield f"# TYPE buzzactors_{name} {kind}"
    for suffix, value in samples.items():
        yield f"buzzactors_{name}{suffix} {value}"
