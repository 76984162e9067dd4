"""Kills actors at arbitrary checkpoints, heals the faults, and checks the four promises.

One seed decides the workload, the faults and trio's scheduling, so a failure replays:

    python -m buzzactors.testing.chaos --first 17 --seeds 1
"""

import logging
import random
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import click
import trio
import trio.testing
from trio._core import _run as trio_internals

from buzzactors.base.errors import describe
from buzzactors.ops import logs
from buzzactors.testing.harness import Harness, open_harness
from buzzactors.testing.promises import RunRecord, check
from buzzactors.testing.workload import Workload

SETTLE_WITHIN = 300
# More than this could rightly get a message blamed or a conversation parked.
MAX_KILLS = {"child": 3, "conversation": 5}


class Violation(AssertionError):
    pass


class FaultInjector(trio.abc.Instrument):
    """Strikes every so many task steps, and so mostly where the service is busiest."""

    def __init__(self, harness: Harness, rng: random.Random, poisoned: bool) -> None:
        self.strikes: Counter[str] = Counter()
        self._harness = harness
        self._rng = rng
        self._limits = MAX_KILLS | ({"child": 0} if poisoned else {})
        self._mean_gap = rng.choice((60, 150, 400))
        self._steps_left = self._gap()
        self._repairs: list[tuple[float, Callable[[], None]]] = []

    def after_task_step(self, task: trio.lowlevel.Task) -> None:
        self._steps_left -= 1
        if self._steps_left <= 0 and self._harness.running and self.strikes.total() < 16:
            self._steps_left = self._gap()
            self._strike()

    def repair(self, *, everything: bool = False) -> None:
        for due, mend in list(self._repairs):
            if everything or due <= trio.current_time():
                self._repairs.remove((due, mend))
                mend()

    def _gap(self) -> int:
        return int(self._rng.expovariate(1 / self._mean_gap))

    def _strike(self) -> None:
        harness, rng, network = self._harness, self._rng, self._harness.network
        core = list(harness.service.root.children.values())
        talking = [node for parent in core for node in parent.children.values()]
        fault = rng.choice(
            ["actor"] * 5 + ["conversation"] * 3 + ["service"] * 3
            + ["child", "outage", "lost answer", "lost answer", "frozen", "deaf", "full disk"]
        )  # fmt: skip
        if self.strikes[fault] >= self._limits.get(fault, 99):
            return
        match fault:
            case "actor" if core:
                (victim := rng.choice(core)).kill()
                fault = victim.spec.name
            case "conversation" if talking:
                rng.choice(talking).kill()
            case "service":
                harness.cut_power()
            case "child":
                harness.kill_child()
            case "outage":
                network.go_down()
                self._mend_after(rng.choice((0.5, 5, 40)), network.come_back)
            case "lost answer":
                network.answers_to_lose += rng.randint(1, 3)
            case "frozen" | "deaf" if network.sockets:
                setattr(rng.choice(network.sockets), fault, True)
            case "full disk":
                harness.disk.full = True
                self._mend_after(rng.choice((0.1, 5)), lambda: setattr(harness.disk, "full", False))
            case _:
                return
        self.strikes[fault] += 1

    def _mend_after(self, seconds: float, mend: Callable[[], None]) -> None:
        self._repairs.append((trio.current_time() + seconds, mend))


async def _play(seed: int, folder: Path) -> RunRecord:
    rng = random.Random(seed)
    async with open_harness(folder) as harness:
        workload = Workload(harness, rng)
        await workload.prepare()
        injector = FaultInjector(harness, rng, workload.poisoned)

        async def keep_running() -> None:
            """What systemd and an operator would do."""
            while True:
                await trio.sleep(0.5)
                injector.repair()
                if not harness.running:
                    harness.launch()

        async with trio.open_nursery() as tasks:
            tasks.start_soon(keep_running)
            trio.lowlevel.add_instrument(injector)
            await workload.run()
            trio.lowlevel.remove_instrument(injector)
            injector.repair(everything=True)
            with trio.move_on_after(SETTLE_WITHIN):
                while not workload.run_record.is_over(harness):
                    await trio.sleep(3)
                await trio.sleep(16)  # time for a resend to show as a double
            tasks.cancel_scope.cancel()
        check(workload.run_record, harness)
        await harness.crash()
        workload.run_record.faults = injector.strikes
        workload.run_record.audit = harness.rows("SELECT at, key, event, detail FROM audit")
    return workload.run_record


@contextmanager
def seeded_scheduling(seed: int) -> Iterator[None]:
    """These two names are private to trio; a test checks that a seed still replays."""
    before = trio_internals._ALLOW_DETERMINISTIC_SCHEDULING
    trio_internals._ALLOW_DETERMINISTIC_SCHEDULING = True  # type: ignore[misc]
    trio_internals._r.seed(seed)
    try:
        yield
    finally:
        trio_internals._ALLOW_DETERMINISTIC_SCHEDULING = before  # type: ignore[misc]


def run_seed(seed: int) -> RunRecord:
    with tempfile.TemporaryDirectory() as folder, seeded_scheduling(seed):
        try:
            return trio.run(
                _play, seed, Path(folder), clock=trio.testing.MockClock(autojump_threshold=0)
            )
        except Exception as error:
            replay = f"python -m {__spec__.name} --first {seed} --seeds 1 --verbose"
            raise Violation(f"seed {seed}: {describe(error)}\nReplay it with: {replay}") from error


def _attempt(seed: int) -> Counter[str] | str:
    try:
        return run_seed(seed).faults
    except Violation as violation:
        return str(violation)


@click.command()
@click.option("--first", default=0, help="The first seed.")
@click.option("--seeds", default=200, help="How many to run.")
@click.option("--jobs", default=2, help="Processes to run them in.")
@click.option("--verbose", is_flag=True, help="Show the service's log.")
def main(first: int, seeds: int, jobs: int, verbose: bool) -> None:
    faults: Counter[str] = Counter()
    violations = 0
    with ProcessPoolExecutor(jobs, initializer=_set_up_logging, initargs=(verbose,)) as pool:
        for result in pool.map(_attempt, range(first, first + seeds), chunksize=5):
            if isinstance(result, str):
                violations += 1
                click.echo(result)
            else:
                faults += result
    click.echo(f"{seeds} seeds, {faults.total()} faults, {violations} violations: {dict(faults)}")
    raise SystemExit(bool(violations))


def _set_up_logging(verbose: bool) -> None:
    if verbose:
        logs.configure()
    else:
        logging.getLogger().addHandler(logging.NullHandler())


if __name__ == "__main__":
    main()
