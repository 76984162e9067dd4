"""The four promises, as checks on a finished chaos run.

Each message carries a token, and the agent answers with the tokens of its turn.
"""

import re
from collections import Counter, defaultdict
from typing import Any

import attrs

from buzzactors.conversation.retry_policy import MAX_CRASHES
from buzzactors.testing.harness import Harness
from buzzactors.testing.sides import Place, Sent, Side

TOKEN = re.compile(r"<m\d+>")


@attrs.frozen
class Asked:
    side: Side
    sent: Sent
    text: str


@attrs.define
class RunRecord:
    asked: dict[str, Asked] = attrs.field(factory=dict)  # by token
    resets: Counter[Place] = attrs.field(factory=Counter)
    stuck: Place | None = None
    faults: Counter[str] = attrs.field(factory=Counter)
    audit: list[Any] = attrs.field(factory=list)

    def add(self, side: Side, sent: Sent, text: str) -> None:
        self.asked[TOKEN.findall(text)[0]] = Asked(side, sent, text)

    def is_over(self, harness: Harness) -> bool:
        settled = {id for (id,) in harness.rows("SELECT id FROM inbox WHERE state != 'waiting'")}
        undelivered = harness.rows("SELECT 1 FROM outbox WHERE state = 'pending'")
        return not undelivered and all(asked.sent.id in settled for asked in self.asked.values())


def check(run_record: RunRecord, harness: Harness) -> None:
    _one_conversation_one_session(run_record, harness)
    _nothing_is_forgotten(run_record, harness)
    _one_failure_stays_one_failure(run_record, harness)
    _one_outcome_for_every_message(run_record, harness)


def _places_by_session(run_record: RunRecord, harness: Harness) -> dict[str, set[Place]]:
    places = defaultdict(set)
    for turn in harness.agent.turns:
        for token in TOKEN.findall(turn.prompt):
            places[turn.session_id].add(run_record.asked[token].sent.place)
    return places


def _one_conversation_one_session(run_record: RunRecord, harness: Harness) -> None:
    assert not harness.agent.overlaps, "two turns ran at once in one session"
    for session, places in _places_by_session(run_record, harness).items():
        assert len(places) == 1, f"{session} heard several conversations"
    for side, place in {(asked.side, asked.sent.place) for asked in run_record.asked.values()}:
        for token in TOKEN.findall(" ".join(post.text for post in side.posts(place))):
            assert run_record.asked[token].sent.place == place, (
                f"{token} was answered in {place.key}"
            )


def _nothing_is_forgotten(run_record: RunRecord, harness: Harness) -> None:
    sessions = Counter(
        place for places in _places_by_session(run_record, harness).values() for place in places
    )
    for place, count in sessions.items():
        assert count <= 1 + run_record.resets[place], f"{place.key} had {count} sessions"
    heard: set[str] = set()
    for turn in harness.agent.turns:
        tokens = set(TOKEN.findall(turn.text))
        assert not tokens & heard or "interrupted" in turn.prompt, (
            f"{tokens & heard} came again as new"
        )
        heard |= tokens


def _one_failure_stays_one_failure(run_record: RunRecord, harness: Harness) -> None:
    """A stuck conversation is still stuck now, so all else has finished in spite of it."""
    for token, asked in run_record.asked.items():
        found = harness.rows("SELECT state, reason, crashes FROM inbox WHERE id = ?", asked.sent.id)
        assert found and found[0][0] != "waiting", f"{token} has no outcome"
        state, reason, crashes = found[0]
        neighbours = " ".join(
            a.text for a in run_record.asked.values() if a.sent.place == asked.sent.place
        )
        assert crashes <= MAX_CRASHES, f"{token} was tried too often"
        assert (
            state == "answered"
            or (state == "cancelled" and run_record.resets[asked.sent.place])
            or ("crashed" in reason and "POISON" in asked.text)
            or ("the model said no" in reason and "ERROR" in neighbours)
        ), f"{token} was {state}: {reason}"


def _one_outcome_for_every_message(run_record: RunRecord, harness: Harness) -> None:
    for token, asked in run_record.asked.items():
        ((state,),) = harness.rows("SELECT state FROM inbox WHERE id = ?", asked.sent.id)
        outcomes = asked.side.replies(asked.sent)
        assert len(outcomes) == 1, f"{token} has {len(outcomes)} outcomes"
        assert token in outcomes[0] or state != "answered", f"{token} got another's answer"
    for side, place in {(asked.side, asked.sent.place) for asked in run_record.asked.values()}:
        posts = side.posts(place)
        answered = Counter(TOKEN.findall(" ".join(post.text for post in posts)))
        assert max(answered.values(), default=1) == 1, (
            f"{answered.most_common(1)} was answered twice"
        )
        query = "SELECT receipt FROM outbox WHERE key = ? AND state = 'delivered'"
        intended = {receipt for (receipt,) in harness.rows(query, place.key)}
        strays = [post.text for post in posts if post.id not in intended]
        assert not strays, f"{place.key} has a double or a stranded post: {strays}"
