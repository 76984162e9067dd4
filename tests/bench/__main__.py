"""python -m tests.bench: times a bridge as a black box, beside a peer if one is given."""

import math
from urllib.parse import urlsplit

import attrs
import click
import trio

from tests.bench.races import RACES
from tests.bench.rig import OURS, Target
from tests.bench.scale import SCALE

WORK = {work.__name__: work for work in (*RACES, *SCALE)}


def on_loopback(context, option, url):
    if url and urlsplit(url).hostname not in ("127.0.0.1", "localhost", "::1"):
        raise click.BadParameter("this is a load test; give a relay on loopback")
    return url


def cell(value):
    return (
        "-"
        if math.isnan(value)
        else "never"
        if math.isinf(value)
        else f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f}"
    )


@click.command()
@click.argument("names", nargs=-1, type=click.Choice([*WORK, "scale"]))
@click.option("--bridge", default=OURS, help="The command to measure.")
@click.option("--peer", help="Another bridge's command.")
@click.option("--peer-children", default="1,10", help="Run the peer with each of these.")
@click.option("--relay", callback=on_loopback, help="A real relay with raised quotas.")
@click.option(
    "--rationed-relay", callback=on_loopback, help="A real relay with the default quotas."
)
@click.option("--size", default=1.0, help="Scales the work that is for buzzactors alone.")
def main(names, bridge, peer, peer_children, relay, rationed_relay, size):
    """With no NAMES, the work that any bridge can do; `scale` is all the rest."""
    ours = Target(bridge, 1, relay, rationed_relay, size)
    peers = [
        attrs.evolve(ours, command=peer, children=int(n)) for n in peer_children.split(",") if peer
    ]
    columns = [
        "Work",
        "buzzactors",
        *(f"Peer, {p.children} children" for p in peers),
        *["Best peer / ours"] * bool(peers),
    ]
    click.echo("| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|")
    for work in [
        w for name in names for w in (SCALE if name == "scale" else [WORK[name]])
    ] or RACES:
        mine, *theirs = [trio.run(work, target) for target in [ours, *peers * (work in RACES)]]
        for name, value in mine.items():
            others = [figures[name] for figures in theirs]
            ratio = [min(others) / value if value else math.nan] if others else []
            click.echo("| " + " | ".join([name, *map(cell, [value, *others, *ratio])]) + " |")


main()
