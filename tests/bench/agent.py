"""An ACP agent that costs next to nothing, so that the bridge is what gets measured.

It answers with the `#number#` of each message in the turn, in 20 chunks. `sleep:S` delays that,
`chunks:N` changes the count, and `crash:` ends the process once.
"""

import json
import os
import re
import sys
import threading
import uuid

write_lock = threading.Lock()
GREETING = {
    "protocolVersion": 1,
    "agentInfo": {"name": "bench", "version": "1"},
    "agentCapabilities": {"loadSession": True, "sessionCapabilities": {"close": {}}},
}


def line(**message):
    return json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n"


def write(data):
    with write_lock:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


def answer(id, session, text, chunks):
    def chunk(text):
        update = {"sessionUpdate": "agent_message_chunk", "content": {"type": "text", "text": text}}
        return line(method="session/update", params={"sessionId": session, "update": update})

    for start in range(1, chunks, 100):
        write(chunk("word ") * min(100, chunks - start))
    write(chunk(text) + line(id=id, result={"stopReason": "end_turn"}))


def prompt(id, params):
    whole = "\n".join(block.get("text", "") for block in params["prompt"])
    asked = whole[max(whole.find("[Buzz event"), 0) :]
    if "crash:" in asked and "interrupted" not in whole:
        os._exit(1)
    chunks, pause = re.search(r"chunks:(\d+)", asked), re.search(r"sleep:([\d.]+)", asked)
    args = (
        id,
        params["sessionId"],
        " ".join(re.findall(r"#\d+#", asked)),
        int(chunks[1]) if chunks else 20,
    )
    if pause or chunks:
        threading.Timer(float(pause[1]) if pause else 0, answer, args).start()
    else:
        answer(*args)


def main():
    for request in map(json.loads, sys.stdin.buffer):
        match request:
            case {"method": "session/prompt"}:
                prompt(request["id"], request["params"])
            case {"method": method, "id": id}:
                results = {"initialize": GREETING, "session/new": {"sessionId": str(uuid.uuid4())}}
                write(line(id=id, result=results.get(method, {})))
    os._exit(0)


if __name__ == "__main__":
    main()
