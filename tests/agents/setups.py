"""How each real agent is run offline, against the model stub, and else on its own defaults."""

import json
import os
import socket
import subprocess
from contextlib import asynccontextmanager

import trio

from buzzactors.base.network import Internet, NetworkError


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def switched_on(*names):
    return dict.fromkeys(names, "1")


@asynccontextmanager
async def openclaw(home, model_url, env, **more):
    port = free_port()
    model = {
        "id": "stub",
        "name": "stub",
        "contextWindow": 200000,
        "maxTokens": 4096,
        "input": ["text", "image"],
    }
    provider = {
        "baseUrl": f"{model_url}/v1",
        "apiKey": "made-up",
        "api": "openai-completions",
        "models": [model],
    }
    config = {
        "gateway": {
            "mode": "local",
            "bind": "loopback",
            "port": port,
            "controlUi": {"enabled": False},
            "auth": {"mode": "token", "token": "made-up-token-0123456789"},
        },
        "update": {"checkOnStart": False},
        "discovery": {"mdns": {"mode": "off"}},
        **{name: {"enabled": False} for name in ("telemetry", "cron")},
        "models": {
            "mode": "replace",
            "catalogRefresh": {"enabled": False},
            "providers": {"stub": provider},
        },
        "agents": {
            "defaults": {
                "model": {"primary": "stub/stub"},
                "skipBootstrap": True,
                "heartbeat": {"every": "0m"},
                "workspace": str(home / "work"),
            }
        },
        **more,
    }
    (home / ".openclaw").mkdir()
    (home / ".openclaw/openclaw.json").write_text(json.dumps(config))
    env |= switched_on(
        "OPENCLAW_NO_AUTO_UPDATE", "OPENCLAW_DISABLE_BONJOUR", "OPENCLAW_SKIP_CHANNELS"
    )
    env |= switched_on("OPENCLAW_NO_RESPAWN")  # one process, so that a kill -9 leaves its run going
    with (home / "gateway.log").open("wb") as log:
        gateway = subprocess.Popen(
            ["openclaw", "gateway", "run"], env=env, stdout=log, stderr=log, start_new_session=True
        )
    try:
        with trio.fail_after(120):
            while not await is_ready(port):
                assert gateway.poll() is None, (home / "gateway.log").read_text()
                await trio.sleep(0.3)
        yield {"agent_command": "openclaw"}
    finally:
        os.killpg(gateway.pid, 9)
        gateway.wait()


async def is_ready(port):
    try:
        return (
            await Internet().request("GET", f"http://127.0.0.1:{port}/readyz", {})
        ).status == 200
    except NetworkError:
        return False


@asynccontextmanager
async def claude(home, model_url, env):
    env |= {
        "ANTHROPIC_BASE_URL": model_url,
        "ANTHROPIC_API_KEY": "made-up",
        "CLAUDE_CODE_MAX_RETRIES": "0",
        "ENABLE_TOOL_SEARCH": "false",  # the stub calls only tools that are listed
    }
    env |= switched_on(
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
        "CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL",
        "DISABLE_AUTOUPDATER",
        "DISABLE_TELEMETRY",
        "DISABLE_ERROR_REPORTING",
    )
    yield {"agent_command": "claude-agent-acp"}


@asynccontextmanager
async def codex(home, model_url, env):
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(f"""
        model = "gpt-5.5"
        model_provider = "stub"
        check_for_update_on_startup = false
        web_search = "disabled"
        analytics.enabled = false
        feedback.enabled = false
        otel.metrics_exporter = "none"
        features = {{ plugins = false, remote_plugin = false, apps = false }}
        [model_providers.stub]
        name = "stub"
        base_url = "{model_url}/v1"
        wire_api = "responses"
        request_max_retries = 0
        stream_max_retries = 0
    """)
    env |= {"NO_BROWSER": "1"}
    yield {"agent_command": "codex-acp"}


@asynccontextmanager
async def opencode(home, model_url, env):
    options = {"baseURL": f"{model_url}/v1", "apiKey": "made-up"}
    config = {
        "model": "stub/stub",
        "enabled_providers": ["stub"],
        "share": "disabled",
        "provider": {
            "stub": {
                "npm": "@ai-sdk/openai-compatible",
                "models": {
                    "stub": {
                        "cost": {"input": 1000, "output": 1000},
                        "limit": {"context": 200000, "output": 4096},  # or it reports no cost
                        "modalities": {"input": ["text", "image"], "output": ["text"]},
                    }
                },
                "options": options,
            }
        },
    }
    env |= {"OPENCODE_CONFIG_CONTENT": json.dumps(config)}
    disabled = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")
    env |= switched_on(*(f"OPENCODE_DISABLE_{name}" for name in disabled))
    yield {"agent_command": "opencode", "agent_args": "acp,--hostname,127.0.0.1"}


@asynccontextmanager
async def hermes(home, model_url, env):
    model = {
        "provider": "custom",
        "default": "stub",
        "base_url": f"{model_url}/v1",
        "api_key": "made-up",
        "context_length": 200000,
        "supports_vision": True,
    }
    config = {
        "model": model,
        "security": {"tirith_enabled": False, "allow_lazy_installs": False},
        "model_catalog": {"enabled": False},
    }
    (home / ".hermes").mkdir()
    (home / ".hermes/config.yaml").write_text(json.dumps(config))
    yield {"agent_command": "hermes-acp"}


SETUPS = {setup.__name__: setup for setup in (openclaw, claude, codex, opencode, hermes)}
