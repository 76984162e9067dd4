"""The addresses and settings that every conversation is given."""

import os
from collections.abc import Callable, Mapping

import attrs

from buzzactors.acp.actor import Agent
from buzzactors.acp.messages import Usage
from buzzactors.actors import Mailbox
from buzzactors.chat.interface import Chat
from buzzactors.conversation.options import ConversationOptions
from buzzactors.store.actor import Store


@attrs.frozen
class TurnReport:
    outcome: str
    waited: float
    took: float
    usage: Usage


@attrs.frozen
class Dependencies:
    options: ConversationOptions
    store: Store
    agent: Agent
    host: Mailbox  # of the `conversations` actor
    chats: Mapping[str, Chat]
    started_at: float
    shut_down: Callable[[], None]
    report: Callable[[TurnReport], None]
    secret: bytes = attrs.field(factory=lambda: os.urandom(32), repr=False)  # of the chat tools
