"""Mailboxes, requests and supervision. Knows nothing of chat or ACP."""

from buzzactors.actors.mailbox import ActorDied, Envelope, Mailbox, Request
from buzzactors.actors.supervisor import ExternalFailure, Node, OverBudget, Spec, Stop, supervise

__all__ = [
    "ActorDied",
    "Envelope",
    "ExternalFailure",
    "Mailbox",
    "Node",
    "OverBudget",
    "Request",
    "Spec",
    "Stop",
    "supervise",
]
