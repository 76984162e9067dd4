"""Every way in which a WebSocket handshake can go wrong, on real loopback sockets."""

import base64
import hashlib
import json
import os
import re
import socket
import ssl
import struct
import sys
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest
import trio
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from buzzactors import settings
from buzzactors.base import network
from buzzactors.base.errors import Fatal, first_cause
from buzzactors.base.network import HandshakeFailed, Internet, NetworkError, Response
from buzzactors.buzz.keys import Keys
from buzzactors.service import Service, World
from buzzactors.testing.discord import StandInDiscord
from buzzactors.testing.live import agent_settings
from buzzactors.testing.network import on_loopback
from buzzactors.testing.relay import StandInRelay
from tests.helpers import eventually

UPGRADE = (
    b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
    b"Sec-WebSocket-Accept: KEY\r\n"
)
OPEN = UPGRADE + b"\r\n"
BAD_GATEWAY = b"HTTP/1.1 502 Bad Gateway\r\nDate: soon\r\nContent-Length: 4\r\n\r\noops"


def frame(opcode, payload):
    return bytes([0x80 | opcode, len(payload)]) + payload


def replying(reply, then="wait"):
    """A server that sends `reply`, with the right accept key in place of KEY."""

    async def serve(stream):
        request = await stream.receive_some()
        key = re.search(rb"Sec-WebSocket-Key: (\S+)|$", request)[1] or b""
        digest = hashlib.sha1(key + b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11").digest()
        data = reply.replace(b"KEY", base64.b64encode(digest))
        step = 1 if then == "drip" else len(data) + 1
        for at in range(0, len(data), step):
            await stream.send_all(data[at : at + step])
        if then == "reset":
            await reset(stream)
        elif then != "close":
            await trio.sleep_forever()

    return serve


async def reset(stream):
    stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    stream.socket.close()


@asynccontextmanager
async def listening(serve):
    async def quietly(stream):
        with suppress(trio.BrokenResourceError, trio.ClosedResourceError):
            await serve(stream)

    async with trio.open_nursery() as tasks:
        listen = partial(trio.serve_tcp, quietly, 0, host="127.0.0.1")
        (listener,) = await tasks.start(listen)
        with trio.fail_after(60):
            yield f"127.0.0.1:{listener.socket.getsockname()[1]}"
        tasks.cancel_scope.cancel()


async def why_it_fails(serve, scheme="ws"):
    async with listening(serve) as address:
        with pytest.raises(HandshakeFailed) as caught:
            async with Internet().connect(f"{scheme}://{address}"):
                pass
    assert str(caught.value).isprintable()
    assert len(str(caught.value)) < 300
    return str(caught.value)


@pytest.mark.parametrize("status", [100, 103, 200, 204, 301, 401, 404, 429, 502, 503, 999])
async def test_any_status_is_named_without_waiting_for_a_body(status):
    for rest in (
        b"\r\n",
        b"Content-Length: 2\r\n\r\n\xff\xfe",
        b"Content-Length: 99999999999\r\n\r\nnever ends",
        b"Transfer-Encoding: chunked\r\n\r\nnot a chunk",
        b"X: " + b"\xff" * 200_000,
    ):
        reply = b"HTTP/1.1 %d W\xffy\x1b\r\n" % status + rest
        assert f"HTTP {status}" in await why_it_fails(replying(reply))


BAD_REPLIES = {
    "another protocol": (b"SSH-2.0-OpenSSH\r\n", "wait", "not HTTP"),
    "binary": (b"\0\xff\x80" * 9, "wait", "not HTTP"),
    "no status": (b"HTTP/1.1 fine\r\n\r\n", "wait", "not HTTP"),
    "wrong key": (OPEN.replace(b"KEY", b"AAAA"), "wait", "accept token"),
    "no upgrade": (b"HTTP/1.1 101 OK\r\n\r\n", "wait", "Missing header"),
    "extension": (UPGRADE + b"Sec-WebSocket-Extensions: x\r\n\r\n", "wait", "extension x"),
    "subprotocol": (UPGRADE + b"Sec-WebSocket-Protocol: x\r\n\r\n", "wait", "subprotocol x"),
    "not UTF-8": (UPGRADE + b"Sec-WebSocket-Protocol: \xff\r\n\r\n", "wait", "invalid"),
    "bad header": (UPGRADE + b"\0: \0\r\n\r\n", "wait", "invalid"),
    "huge header": (UPGRADE + b"X: " + b"a" * 200_000 + b"\r\n\r\n", "wait", "over 64 KiB"),
    "half an upgrade": (UPGRADE, "close", "closed during"),
    "half a refusal": (b"HTTP/1.1 503 Serv", "close", "HTTP 503"),
    "close": (b"", "close", "closed during"),
    "reset": (b"", "reset", "reset"),
    "slow refusal": (BAD_GATEWAY, "drip", "HTTP 502"),
}


@pytest.mark.parametrize("name", BAD_REPLIES)
async def test_a_bad_reply_is_one_error_that_names_the_cause(name):
    reply, then, cause = BAD_REPLIES[name]
    assert cause in await why_it_fails(replying(reply, then))


@pytest.mark.parametrize("reply", [b"", UPGRADE])
async def test_silence_is_given_up_on(reply, monkeypatch):
    monkeypatch.setattr(network, "CONNECT_TIMEOUT", 0.3)
    assert "no reply to the handshake" in await why_it_fails(replying(reply))


@pytest.mark.parametrize("reply", [b"", BAD_GATEWAY])
async def test_a_peer_that_speaks_no_tls_is_named(reply):
    assert "TLS failed" in await why_it_fails(replying(reply, "close"), "wss")


async def test_an_untrusted_certificate_is_named(tmp_path):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=stand-in")
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now, now + timedelta(1))
    pem = serialization.Encoding.PEM
    (tmp_path / "pem").write_bytes(
        builder.sign(key, hashes.SHA256()).public_bytes(pem)
        + key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "pem")

    async def serve(stream):
        await trio.SSLStream(stream, context, server_side=True).do_handshake()

    assert "certificate verify failed" in await why_it_fails(serve, "wss")


async def test_a_good_reply_may_come_a_byte_at_a_time_and_with_odd_headers():
    reply = UPGRADE + b"X: \xff\r\n\r\n" + frame(1, b"hello")
    async with listening(replying(reply, "drip")) as address:  # noqa: SIM117
        async with Internet().connect(f"ws://{address}/é b") as opened:
            assert await opened.receive() == "hello"


@pytest.mark.parametrize(
    ("frames", "code"),
    [
        (b"\xff" * 20, 1002),
        (BAD_GATEWAY, 1002),
        (frame(1, b"\xff"), 1007),
        (frame(8, b"\0\0"), 1002),
        (frame(8, struct.pack("!H", 4004)) + frame(9, b""), 4004),
        (b"\x81\x05he", 1006),
    ],
)
async def test_garbage_after_the_handshake_closes_the_socket(frames, code):
    async with listening(replying(OPEN + frames, "close")) as address:  # noqa: SIM117
        async with Internet().connect(f"ws://{address}") as opened:
            with pytest.raises(NetworkError, match=f"code {code}"):
                await opened.receive()
            for call in (partial(opened.send, "hello"), opened.ping):
                with pytest.raises(NetworkError):
                    await call()


ODD_URLS = {
    "empty": "",
    "no scheme": "None",
    "no host": "wss://",
    "not a socket": "ftp://odd.invalid",
    "bracket": "ws://[",
    "word as port": "ws://odd.invalid:port",
    "large port": "ws://odd.invalid:99999",
    "empty label": "ws://odd..invalid",
    "control": "ws://odd\0.invalid",
    "surrogate": "ws://odd.invalid/\ud800",
    "long host": "ws://" + "é" * 100_000 + ".invalid",
}


@pytest.mark.parametrize("name", ODD_URLS)
async def test_an_odd_address_is_refused_before_any_lookup(name):
    with pytest.raises(NetworkError, match="is not a WebSocket address"):
        async with Internet().connect(ODD_URLS[name]):
            pass


class Proxy:
    """Passes everything on to a stand-in, but gives handshakes to `fault` while that is set."""

    def __init__(self, fault):
        self.fault, self.faults, self.target = fault, 0, ""

    async def __call__(self, client):
        head = await client.socket.recv(4096, socket.MSG_PEEK)
        if self.fault and b"upgrade: websocket" in head.lower():
            self.faults += 1
            return await self.fault(client)
        host, port = self.target.split(":")
        async with await trio.open_tcp_stream(host, int(port)) as server:  # noqa: SIM117
            async with trio.open_nursery() as tasks:

                async def copy(source, sink):
                    with suppress(trio.BrokenResourceError):
                        async for data in source:
                            await sink.send_all(data)
                    tasks.cancel_scope.cancel()

                tasks.start_soon(copy, client, server)
                tasks.start_soon(copy, server, client)


def buzz_settings(address):
    return {
        "relay_url": f"ws://{address}",
        "private_key": Keys.generate().nsec,
        "agent_owner": Keys.generate().public,
    }


def new_service(folder, flags):
    flags = {"state_dir": str(folder / "state"), **agent_settings(folder), **flags}
    return Service(settings.load(flags, {"HOME": str(folder)}), World())


@pytest.fixture
def short_waits(monkeypatch):
    for module in ("buzz.relay", "discord.gateway"):
        monkeypatch.setattr(f"buzzactors.{module}.backoff", lambda *_, **__: 0.01)


@pytest.mark.parametrize("chat", ["buzz", "discord"])
async def test_a_first_start_waits_out_every_bad_reply(chat, tmp_path, short_waits):
    proxy = Proxy(replying(BAD_GATEWAY))
    async with listening(proxy) as address:
        if chat == "buzz":
            server, flags = StandInRelay(f"ws://{address}"), buzz_settings(address)
        else:
            server, flags = StandInDiscord(address), {"config": str(tmp_path / "config.toml")}
            (tmp_path / "config.toml").write_text(server.config())
        service = new_service(tmp_path, flags)
        async with on_loopback(lambda _: server) as proxy.target, trio.open_nursery() as tasks:
            tasks.start_soon(service.run)
            await eventually(lambda: proxy.faults > 12, 60)
            assert "HTTP 502" in str(service.health.troubles())
            for reply, then, cause in [*BAD_REPLIES.values(), (OPEN + b"\xff\xff", "wait", "1002")]:
                proxy.fault = replying(reply, then)
                await eventually(lambda cause=cause: cause in str(service.health.troubles()), 60)
            proxy.fault = None
            await eventually(lambda: service.root.has_served and not service.health.troubles(), 60)
            assert not any(node.restarts for node in service.root.walk())
            service.stop()


async def why_it_exits(service):
    with pytest.raises((Fatal, BaseExceptionGroup)) as caught:
        await service.run()
    assert first_cause(caught.value).status == 1
    return str(first_cause(caught.value))


async def test_a_first_start_ends_if_nothing_takes_the_connection(tmp_path):
    with socket.socket() as unheard, trio.fail_after(60):
        unheard.bind(("127.0.0.1", 0))
        flags = buzz_settings(f"127.0.0.1:{unheard.getsockname()[1]}")
        assert "cannot reach" in await why_it_exits(new_service(tmp_path, flags))


async def test_a_first_start_ends_on_a_refused_login_even_after_an_outage(tmp_path, short_waits):
    refusal = frame(1, b'["AUTH","x"]') + frame(1, b'["OK","",false,"no"]')
    replies = iter([BAD_GATEWAY, OPEN + refusal])

    async def serve(stream):
        await replying(next(replies, BAD_GATEWAY))(stream)

    async with listening(serve) as address:
        service = new_service(tmp_path, buzz_settings(address))
        assert "refused the login" in await why_it_exits(service)


@pytest.mark.parametrize(
    "answer",
    [
        {"url": None},
        {"url": ""},
        {"session_start_limit": {"remaining": 0, "reset_after": -(10**400)}},
    ],
)
async def test_an_odd_gateway_from_discord_is_waited_out(harness, answer):
    def intercept(method, path, body):
        if path.endswith("/gateway/bot"):
            return Response(200, json.dumps(answer).encode())
        return None

    harness.use_discord()
    place = await harness.sides["discord"].place()
    harness.network.intercept = intercept
    await harness.start()
    await trio.sleep(30)
    assert "discord.listener" in harness.service.health.troubles()
    harness.network.intercept = lambda *_: None
    assert "plum" in await harness.sides["discord"].ask(place, "plum")


@pytest.mark.parametrize("command", ["init", "doctor"])
async def test_a_command_names_the_status_in_one_line(command, tmp_path):
    async with listening(replying(BAD_GATEWAY, "close")) as address:
        flags = [f"--relay-url=ws://{address}", f"--agent-owner={Keys.generate().public}"]
        name = ["mo"] if command == "init" else []
        done = await trio.run_process(
            [sys.executable, "-m", "buzzactors", command, *name, *flags, "--agent-command=false"],
            env={
                "HOME": str(tmp_path),
                "PATH": os.environ["PATH"],
                "BUZZ_PRIVATE_KEY": Keys.generate().nsec,
            },
            cwd=tmp_path,
            capture_stdout=True,
            capture_stderr=True,
            check=False,
        )
    output = (done.stdout + done.stderr).decode()
    assert done.returncode == 1
    assert output.count("HTTP 502 Bad Gateway") == 1
    assert "Traceback" not in output
