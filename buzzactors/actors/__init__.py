"""Mailboxes, requests and supervision. Knows nothing of chat or ACP."""

from buzzactors.actors.mailbox import ActorDied, Letter, Mailbox, Request
from buzzactors.actors.supervisor import Node, OverBudget, Setback, Spec, Stop, supervise

__all__ = [
    "ActorDied",
    "Letter",
    "Mailbox",
    "Node",
    "OverBudget",
    "Request",
    "Setback",
    "Spec",
    "Stop",
    "supervise",
]
