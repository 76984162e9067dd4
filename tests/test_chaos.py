import pytest

from buzzactors.acp.child import Child
from buzzactors.buzz import events
from buzzactors.buzz.posting import Poster
from buzzactors.conversation import scheduler
from buzzactors.conversation.conversation_store import ConversationStore
from buzzactors.store import inbox
from buzzactors.testing.chaos import Violation, run_seed


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_the_promises_hold(first):
    stories = [run_seed(seed) for seed in range(first, first + 50)]
    struck = {fault.rpartition(".")[2] for run_record in stories for fault in run_record.faults}
    assert struck >= {"store", "agent", "conversation", "listener", "sender", "service"}


def test_a_seed_replays():
    assert run_seed(3).audit == run_seed(3).audit != run_seed(4).audit


def skip_the_commit_of_an_attempt(patch):
    patch.setattr(inbox, "count_attempts", lambda db, entries: None)


def sign_again_on_every_try(patch):
    deliver = Poster.deliver

    async def signing_again(self, payload):
        old = events.Event(**payload["event"])
        new = events.sign(self._relay.keys, old.kind, old.tags, old.content)
        return await deliver(self, payload | {"event": new.to_json()})

    patch.setattr(Poster, "deliver", signing_again)


def drop_the_id_on_evict(patch):
    record = ConversationStore.note

    async def forgetting(self, event, *rest):
        if event == "evict":
            self.change(session_id=None)
        await record(self, event, *rest)

    patch.setattr(ConversationStore, "note", forgetting)


def route_chunks_to_the_wrong_key(patch):
    dispatch = Child._dispatch

    def misrouting(self, message):
        busy = [id for id, session in self.routes.items() if session.turn]
        if busy and message.get("method") == "session/update":
            message["params"]["sessionId"] = busy[0]
        return dispatch(self, message)

    patch.setattr(Child, "_dispatch", misrouting)


def blame_everyone_for_a_crash(patch):
    patch.setattr(scheduler, "SUSPECT_AT", 99)


@pytest.mark.parametrize(
    ("sabotage", "complaint"),
    [
        (skip_the_commit_of_an_attempt, "came again as new|no outcome"),
        (sign_again_on_every_try, "answered twice|a double"),
        (drop_the_id_on_evict, r"had \d sessions"),
        (route_chunks_to_the_wrong_key, "was answered in"),
        (blame_everyone_for_a_crash, "was failed: The agent crashed"),
    ],
)
def test_a_broken_promise_is_caught(monkeypatch, sabotage, complaint):
    sabotage(monkeypatch)
    with pytest.raises(Violation, match=rf"seed \d+: .*({complaint})"):
        for seed in range(200):
            run_seed(seed)
