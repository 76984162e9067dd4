"""A guest's turn runs only where the agent asks first and our secrets are out of its reach."""

import json
import os
import socket
import sys
from pathlib import Path

import pytest
import trio

from buzzactors import settings
from buzzactors.acp import codex, opencode, permissions, quirks
from buzzactors.acp.hiding import Hiding
from buzzactors.actors import Mailbox
from buzzactors.base.errors import Misconfigured
from buzzactors.testing.agent import echo
from tests.helpers import failing, started, texts

REFUSAL = "I cannot work for guests here"
CODEX_MODES = ("agent", "read-only", "agent-full-access")


def offer_modes(harness, *ids, name="scripted"):
    """The first is the one that sessions start in. Each turn answers with its mode."""
    current = {}

    async def set_mode(params):
        current[params["sessionId"]] = params["modeId"]

    async def tell_mode(turn):
        turn.say(current.get(turn.session_id, ids[0]) if ids else "none")

    modes = {"currentModeId": ids[0], "availableModes": [{"id": id} for id in ids]} if ids else {}
    harness.agent.greeting["agentInfo"]["name"] = name
    harness.agent.session_fields = {"modes": modes}
    harness.agent.handlers["session/set_mode"], harness.agent.script = set_mode, tell_mode


async def warnings(harness):
    return " ".join((await harness.service.health.status())["warnings"])


@pytest.mark.parametrize(
    ("name", "modes"),
    [
        ("hermes-agent", ["default", "accept_edits"]),
        ("pi-acp", ["off"]),
        ("OpenCode", ["build", "plan"]),
        ("unknown", []),
        ("unknown", ["auto"]),
    ],
)
async def test_where_the_agent_cannot_ask_a_guest_gets_a_notice(harness, caplog, name, modes):
    offer_modes(harness, *modes, name=name)
    room, member = await harness.channel(), harness.new_user()
    await harness.start(respond_to="anyone", respond_to_allowlist=member.public)
    assert REFUSAL in await harness.ask(room, "rm -rf", by=harness.new_user())
    assert harness.agent.turns == []
    for by in (None, member):
        assert await harness.ask(room, "hi", by=by) == (modes or ["none"])[0]
    assert "--permission-mode bypass-permissions" in await warnings(harness)
    assert caplog.text.count("Guests are not served") == 1
    assert await harness.service.health.why_not_ready() == {}


async def test_an_agent_that_is_known_not_to_ask_is_named_at_the_start(harness):
    offer_modes(harness, "default", name="hermes-agent")
    await harness.start(respond_to="anyone")
    await trio.sleep(1)
    assert "hermes-agent has no mode in which it asks" in await warnings(harness)


async def test_an_explicit_bypass_serves_guests_on_any_agent(harness):
    offer_modes(harness, *CODEX_MODES, name="hermes-agent")
    room = await harness.channel()
    await harness.start(respond_to="anyone", permission_mode="bypass-permissions")
    assert await harness.ask(room, "hi", by=harness.new_user()) == "agent-full-access"


@pytest.mark.parametrize(
    ("modes", "permission_mode", "usual", "asking"),
    [
        (CODEX_MODES, "", "agent", "read-only"),
        (("auto", "default", "bypassPermissions"), "", "auto", "default"),
        (("auto", "default", "acceptEdits"), "accept-edits", "acceptEdits", "default"),
    ],
)
async def test_each_turn_runs_in_the_mode_of_its_askers_role(
    harness, modes, permission_mode, usual, asking
):
    offer_modes(harness, *modes)
    room, guest = await harness.channel(), harness.new_user()
    await harness.start(respond_to="anyone", permission_mode=permission_mode)
    answers = [await harness.ask(room, "hi", by=by) for by in (None, guest, None, guest)]
    assert answers == [usual, asking, usual, asking]


async def test_a_session_restored_in_the_guests_mode_goes_back_for_the_owner(harness):
    offer_modes(harness, *CODEX_MODES)
    room = await harness.channel()
    await harness.start(respond_to="anyone")
    await harness.ask(room, "hi", by=harness.new_user())
    await harness.stop()
    harness.agent.session_fields["modes"]["currentModeId"] = "read-only"
    await harness.start()
    assert await harness.ask(room, "hi") == "agent"


@pytest.mark.parametrize(
    ("modes", "mode"),
    [
        (("auto", "bypassPermissions"), "bypassPermissions"),
        (("plan", "bypassPermissions"), "plan"),
        (CODEX_MODES, "agent"),
    ],
)
async def test_a_mode_that_the_operator_chose_is_not_loosened(harness, modes, mode):
    offer_modes(harness, *modes)
    room = await harness.channel()
    await harness.start()
    assert await harness.ask(room, "hi") == mode


@pytest.mark.parametrize("config", [None, '{"sandbox_workspace_write": {"network_access": false}}'])
def test_codexs_network_is_left_as_it_is(config):
    env = {"CODEX_CONFIG": config} if config else {}
    loaded = settings.load({"agent_command": "codex-acp", "private_key": "11" * 32}, env)
    assert loaded.child_env.get("CODEX_CONFIG") == config


async def test_an_agent_that_will_not_switch_gets_no_guests_prompt(harness):
    offer_modes(harness, *CODEX_MODES)
    harness.agent.handlers["session/set_mode"] = failing(-32603, "no")
    room = await harness.channel()
    await harness.start(respond_to="anyone")
    assert REFUSAL in await harness.ask(room, "hi", by=harness.new_user())
    assert harness.agent.turns == []


async def test_a_guests_turn_stops_if_the_agent_leaves_its_asking_mode(harness):
    async def script(turn):
        turn.update("current_mode_update", currentModeId="agent")
        await trio.sleep(5)
        turn.say("ran unasked")

    offer_modes(harness, *CODEX_MODES)
    harness.agent.script, room = script, await harness.channel()
    await harness.start(respond_to="anyone")
    assert (await harness.ask(room, "hi", by=harness.new_user())).startswith("⚠️ The agent switched")


async def test_an_owners_choice_of_mode_waits_for_the_end_of_a_guests_turn(harness):
    offer_modes(harness, *CODEX_MODES)
    tell_mode, discord = harness.agent.script, harness.discord

    async def slowly(turn):
        await trio.sleep(10)
        await tell_mode(turn)

    harness.agent.script = slowly
    harness.use_discord()
    await harness.start()
    at = f"<@{discord.bot['id']}>"
    thread = discord.say(discord.create_channel(), f"{at} go", discord.new_user("guest"))["id"]
    await trio.sleep(2)
    discord.interact(thread, {"custom_id": "mode pick", "values": ["agent-full-access"]})
    discord.say(thread, "and mine")
    await trio.sleep(30)
    said = [post["content"] for post in discord.posts(thread) if "<@" not in post["content"]]
    assert said == ["read-only", "agent-full-access"]


async def test_an_owners_message_that_shares_a_refused_turn_is_still_answered(harness):
    harness.agent.session_fields, discord = {}, harness.discord
    harness.use_discord('message_processing_mode = "per-thread"')
    await harness.start()
    thread = discord.say(discord.create_channel(), f"<@{discord.bot['id']}> sleep:5")["id"]
    await trio.sleep(2)
    discord.say(thread, "a guest's", discord.new_user("guest"))
    discord.say(thread, "the owner's")
    await trio.sleep(30)
    assert texts(harness) == ["sleep:5", "the owner's"]
    assert "interrupted" not in harness.agent.turns[1].prompt
    assert sum(REFUSAL in post["content"] for post in discord.posts(thread)) == 1


async def test_a_guests_text_is_no_command_of_the_agents(harness):
    harness.use_discord()
    discord = harness.discord
    await harness.start()
    discord.say(discord.create_channel(), f"<@{discord.bot['id']}> /model x", discord.new_user("g"))
    await started(harness)
    assert harness.agent.turns[0].params["prompt"][-1]["text"] == "\u2060/model x"


async def test_claude_is_told_to_ask_about_every_tool_where_guests_are_admitted(harness):
    harness.agent.greeting["agentInfo"]["name"] = "@agentclientprotocol/claude-agent-acp"
    room = await harness.channel()
    for audience in ("owner-only", "anyone"):
        await harness.start(respond_to=audience)
        await harness.ask(room, "hi")
        await harness.stop()
    assert "claudeCode" not in harness.agent.calls("session/new")[0]["_meta"]
    options = harness.agent.calls("session/load")[0]["_meta"]["claudeCode"]["options"]
    assert options == {"settings": {"permissions": {"ask": ["*"]}}}


@pytest.mark.parametrize("mode", ["plan", "dont-ask"])
async def test_where_all_is_denied_claude_reads_unasked_only_in_trusted_turns(harness, mode):
    opened = []

    async def note(params):
        opened.append("asks" if "claudeCode" in params["_meta"] else "reads")

    async def tell(turn):
        turn.say(opened[-1])

    harness.agent.greeting["agentInfo"]["name"] = "@agentclientprotocol/claude-agent-acp"
    harness.agent.handlers |= {"session/new": note, "session/load": note}
    harness.agent.script, room, guest = tell, await harness.channel(), harness.new_user()
    await harness.start(respond_to="anyone", permission_mode=mode)
    answers = [await harness.ask(room, "hi", by=by) for by in (None, guest, guest, None, guest)]
    assert answers == ["reads", "asks", "asks", "reads", "asks"]
    assert len(harness.agent.saved) == 1
    assert not any("interrupted" in turn.prompt for turn in harness.agent.turns)


@pytest.mark.parametrize("turned_off", [False, True])
async def test_exposed_secrets_keep_guests_out_unless_the_operator_accepts_it(harness, turned_off):
    harness.launcher.hiding = Hiding(exposed_tokens=(Path("/mo.key"),), turned_off=turned_off)
    room = await harness.channel()
    await harness.start(respond_to="anyone", permission_mode="bypass-permissions")
    told = await harness.ask(room, "hi", by=harness.new_user())
    assert (REFUSAL in told) != turned_off
    assert "mo.key" not in told
    assert ("/mo.key" in await warnings(harness)) != turned_off


@pytest.mark.parametrize("name", ["hermes-agent", "opencode"])
async def test_an_agent_that_shares_mcp_servers_gets_none_of_one_conversation(harness, name):
    harness.agent.greeting["agentInfo"]["name"] = name
    rooms = [await harness.channel(name) for name in "ab"]
    await harness.start(mcp_command="buzz-mcp")
    for room in rooms:
        await harness.ask(room, "hi")
    first, second = [call["mcpServers"] for call in harness.agent.calls("session/new")]
    assert [server["name"] for server in first] == ["buzz-mcp"]
    assert first == second


def rule(permission, action, pattern="*"):
    return {"permission": permission, "action": action, "pattern": pattern}


def test_opencodes_allows_become_asks_and_its_denies_stay():
    rules = [
        rule("*", "allow"),
        rule("bash", "deny", "rm *"),
        rule("mail_*", "deny"),
        rule("bash", "allow", "rm -i *"),
        rule("task", "allow"),
    ]
    assert list(opencode.tightened(rules, denied=["task"]).items()) == [
        ("*", {"*": "ask"}),
        ("**", {"*": "ask"}),
        ("mail_*", {"*": "deny"}),
        ("bash", {"*": "ask", "rm *": "deny", "rm -i *": "ask"}),
        ("task", "deny"),
    ]


async def test_opencode_is_given_a_mode_that_asks_beside_the_operators_settings(harness):
    offer_modes(harness, "build", "ask-first", name="OpenCode")
    harness.launcher.argv = ["npx", "opencode-ai@1", "acp"]
    harness.launcher.env["OPENCODE_CONFIG_CONTENT"] = '{"model": "m", "agent": {"own": {}}}'
    agent = {"permission": [rule("*", "allow"), rule("bash", "deny")], "tools": {"deploy": True}}
    harness.launcher.outputs["debug config"] = '{"default_agent": "own"}'
    harness.launcher.outputs["debug agent own"] = json.dumps(agent)
    room = await harness.channel()
    await harness.start(respond_to="anyone")
    assert await harness.ask(room, "hi", by=harness.new_user()) == "ask-first"
    config = json.loads(harness.launcher.env["OPENCODE_CONFIG_CONTENT"])
    assert config["model"] == "m"
    assert list(config["agent"]) == ["own", "ask-first"]
    rules = config["agent"]["ask-first"]["permission"]
    assert [name for name in rules if rules[name] == "deny"] == [
        "bash",
        "task",
        "plan_enter",
        "deploy",
    ]


@pytest.mark.parametrize(("plugins", "pure"), [([], "0"), (["theirs"], "true")])
async def test_opencodes_pure_mode_is_lifted_only_if_it_keeps_no_plugin_out(harness, plugins, pure):
    launcher = harness.launcher
    launcher.argv, launcher.env["OPENCODE_PURE"] = ["opencode", "acp"], "true"
    launcher.outputs["debug config"] = json.dumps({"plugin": plugins})
    launcher.outputs["debug agent build"] = json.dumps(
        {"permission": [rule("*", "allow")], "tools": {}}
    )
    await harness.start(respond_to="anyone")
    assert launcher.env["OPENCODE_PURE"] == pure
    assert ("OPENCODE_CONFIG_CONTENT" in launcher.env) == (not plugins)


def act_as_codex(harness, config="{}", trust="trusted"):
    def our_hook():
        return json.loads(harness.launcher.env["CODEX_CONFIG"])["hooks"]["PreToolUse"][-1]["hooks"][
            0
        ]

    async def list_hooks(_):
        is_added = harness.launcher.env["CODEX_CONFIG"] != config
        return {
            "hooks": 2 * [our_hook() | {"enabled": True, "trustStatus": trust}] if is_added else []
        }

    offer_modes(harness, *CODEX_MODES, name="@agentclientprotocol/codex-acp")
    harness.launcher.argv, harness.launcher.env["CODEX_CONFIG"] = ["codex-acp"], config
    harness.agent.handlers["_codex/hooks/list"] = list_hooks


@pytest.mark.parametrize(
    ("how", "served"),
    [
        ({}, True),
        ({"config": '{"model": "m", "hooks": {"PreToolUse": [{"hooks": []}]}}'}, True),
        ({"config": '{"features": {"hooks": true}}'}, True),
        ({"trust": "modified"}, False),
        ({"config": '{"features": {"hooks": false}}'}, False),
        ({"config": '{"features.hooks": false}'}, False),
        ({"config": '{"hooks.PreToolUse": []}'}, False),
        ({"config": '{"features": 1, "hooks": {"state": 1}}'}, False),
    ],
)
async def test_codex_serves_guests_only_if_it_runs_our_hook(harness, how, served):
    act_as_codex(harness, **how)
    room = await harness.channel()
    await harness.start(respond_to="anyone")
    assert (await harness.ask(room, "hi", by=harness.new_user()) == "read-only") == served
    assert ("does not run our hook" in await warnings(harness)) != served
    assert await harness.ask(room, "hi") == "agent"


async def test_a_codex_session_that_opened_without_our_hook_never_serves_a_guest(harness):
    act_as_codex(harness, trust="untrusted")
    room, other, guest = await harness.channel("a"), await harness.channel("b"), harness.new_user()
    await harness.start(respond_to="anyone")
    await harness.ask(room, "hi")
    config = harness.launcher.env["CODEX_CONFIG"]
    act_as_codex(harness)
    harness.launcher.env["CODEX_CONFIG"] = config
    assert REFUSAL in await harness.ask(room, "hi", by=guest)
    assert await harness.ask(other, "hi", by=guest) == "read-only"


async def test_a_guests_turn_is_stopped_at_a_call_that_codexs_hook_has_missed(harness):
    async def unasked(turn):
        turn.update("tool_call", toolCallId="1", name="exec_command", status="in_progress")
        await trio.sleep(1)
        turn.say("what it read")

    act_as_codex(harness)
    harness.agent.script, room = unasked, await harness.channel()
    await harness.start(respond_to="anyone")
    told = await harness.ask(room, "hi", by=harness.new_user())
    assert told.startswith("⚠️ The agent began a tool without asking an owner")
    assert await harness.ask(room, "hi") == "what it read"


async def test_codexs_work_belongs_to_the_turn_that_began_it():
    record = codex.HookRecord()

    def is_guests(event, turn):
        return record.origin_of({"hook_event_name": event, "turn_id": turn}).guest

    is_guests("UserPromptSubmit", "owner's")
    record.latest = codex.PromptOrigin(guest=True)
    is_guests("UserPromptSubmit", "guest's")
    assert not is_guests("PreToolUse", "owner's")
    assert is_guests("PreToolUse", "unannounced")
    assert is_guests("UserPromptSubmit", "owner's")
    record.latest = codex.PromptOrigin(guest=False)
    assert is_guests("PreToolUse", "guest's")


async def test_what_a_guest_left_running_in_codex_is_refused_after_an_eviction_too(harness):
    async def hook(name):
        config = json.loads(harness.launcher.env["CODEX_CONFIG"])
        address = config["hooks"][name][0]["hooks"][0]["command"].rpartition(" @")[2]
        event = {"hook_event_name": name, "session_id": "session-1", "turn_id": "the guest's"}
        with socket.socket(socket.AF_UNIX) as sock:
            sock.connect(f"\0{address}")
            sock.sendall(json.dumps(event).encode())
            sock.shutdown(socket.SHUT_WR)
            await trio.sleep(1)
            return sock.recv(8, socket.MSG_DONTWAIT)

    if sys.platform != "linux":
        pytest.skip("needs a socket without a file")
    act_as_codex(harness)
    room, other = await harness.channel("a"), await harness.channel("b")
    await harness.start(respond_to="anyone", max_sessions=1)
    await harness.ask(room, "hi", by=harness.new_user())
    assert await hook("UserPromptSubmit") == b"allowed"
    await harness.ask(other, "hi")
    await harness.ask(room, "thanks")
    assert await hook("PreToolUse") == b""


async def test_a_call_that_the_hook_refuses_as_one_too_many_is_explained(autojump_clock):
    caller = Mailbox()
    async with trio.open_nursery() as tasks:
        asked = permissions.Permissions(caller, [].append, tasks)
        for number in range(permissions.MAX_OPEN):
            tasks.start_soon(asked.ask_ahead, str(number), {})
        await trio.sleep(0.1)
        assert not await asked.ask_ahead("one more", {})
        asked.withdraw_all()
    assert "things at once" in (await caller.receive()).message.reason


async def test_codexs_hook_blocks_the_call_if_the_service_is_gone():
    config = json.loads(codex.environment({}, "/no/such/socket")["CODEX_CONFIG"])
    command = config["hooks"]["PreToolUse"][0]["hooks"][0]["command"]
    done = await trio.run_process(command, shell=True, check=False, capture_stderr=True)
    assert (done.returncode, done.stderr.endswith(b"not approved.\n")) == (2, True)


def act_as_openclaw(harness, *, policy="security=allowlist, ask=on-miss", tools="exec", **gateway):
    async def command(turn):
        turn.say(
            f"Current exec defaults: host=auto, effective=gateway, {policy}, node=(unset)."
            if turn.text == "/exec"
            else f"Available tools\n\nBuilt-in tools\n  {tools}\n\nUse /tools verbose.\n\n  a note"
        )

    async def script(turn):
        await (command if turn.text in ("/exec", "/tools") else echo)(turn)

    harness.agent.greeting["agentInfo"]["name"], harness.agent.script = "openclaw-acp", script
    harness.agent.saved["probe"] = []
    info = {"hostname": "elsewhere"} | gateway
    harness.launcher.outputs["gateway call system.info --json"] = json.dumps(info)
    harness.launcher.hiding = Hiding(hidden=(harness.folder,))


@pytest.mark.parametrize(
    ("how", "unasked"),
    [
        ({"policy": "security=full, ask=off"}, "runs exec without"),
        ({"policy": "security=allowlist, ask=off"}, "runs exec without"),
        ({"tools": "exec, sessions_history, write"}, "runs write, sessions_history without"),
        ({"policy": "something new"}, "did not say"),
    ],
)
async def test_an_openclaw_that_runs_any_tool_unasked_serves_no_guest(harness, how, unasked):
    act_as_openclaw(harness, **how)
    room = await harness.channel()
    await harness.start(respond_to="anyone")
    assert REFUSAL in await harness.ask(room, "hi", by=harness.new_user())
    assert unasked in await warnings(harness)


async def test_an_openclaw_that_asks_and_runs_elsewhere_serves_guests(harness):
    act_as_openclaw(harness)
    room = await harness.channel()
    await harness.start(respond_to="anyone")
    assert "You said" in await harness.ask(room, "/exec ask=off", by=harness.new_user())
    assert harness.agent.turns[-1].prompt.startswith("/exec ask=always\n")
    assert "\u2060/exec ask=off" in harness.agent.turns[-1].prompt


@pytest.mark.skipif(not os.path.exists("/proc/net/tcp"), reason="needs /proc")
async def test_a_gateway_under_our_user_is_said_to_expose_the_secrets(harness, caplog):
    with socket.create_server(("127.0.0.1", 0)) as gateway:
        act_as_openclaw(harness, hostname=socket.gethostname(), port=gateway.getsockname()[1])
        room = await harness.channel()
        await harness.start(respond_to="anyone")
        assert REFUSAL in await harness.ask(room, "hi", by=harness.new_user())
    assert "secrets: the agent's tools run in OpenClaw's Gateway, which runs as" in caplog.text
    assert "run the Gateway as another user" in await warnings(harness)


@pytest.mark.parametrize(
    "args",
    [
        "--session,main",
        "--session=main",
        "--session,agent:mo:buzz,--session,main",
        "--session,agent:mo:buzz,--session,agent:other:buzz",
        "--session-label,team",
        "--session,agent:mo:buzz,--reset-session",
        "--require-existing",
    ],
)
def test_arguments_that_break_openclaws_histories_are_refused(args):
    flags = {"agent_command": "openclaw", "agent_args": f"acp,{args}", "private_key": "11" * 32}
    with pytest.raises(Misconfigured, match="would make OpenClaw"):
        settings.load(flags, {})


async def test_without_an_agent_id_each_openclaw_session_has_a_lasting_key(harness):
    async def load(_):
        return {}

    act_as_openclaw(harness)
    harness.agent.handlers["session/load"] = load
    old, new = await harness.channel("old"), await harness.channel("new")
    harness.state_dir.mkdir()
    (harness.state_dir / "thread_map.json").write_text(json.dumps({f"buzz:channel:{old}": "id"}))
    await harness.start(agent_args="acp", session_policy="channel")
    await harness.ask(new, "hi")
    await harness.crash()
    await harness.start()
    for room in (new, old):
        await harness.ask(room, "again")
    key = harness.agent.calls("session/new")[0]["_meta"]["sessionKey"]
    loaded = dict.fromkeys(c["_meta"]["sessionKey"] for c in harness.agent.calls("session/load"))
    assert list(loaded) == [key, "acp-bridge:id"]


async def test_a_restore_does_not_take_the_mode_of_another_conversation(harness):
    offer_modes(harness, "plan", "auto", "bypassPermissions")
    careful, other = await harness.channel("a"), await harness.channel("b")
    await harness.start()
    await harness.ask(careful, "hi")
    harness.agent.session_fields["modes"]["currentModeId"] = "auto"
    assert await harness.ask(other, "hi") == "bypassPermissions"
    await harness.stop()
    await harness.start()
    assert await harness.ask(careful, "hi") == "plan"


async def test_a_restore_keeps_a_sandbox_that_the_operator_has_tightened_since(harness):
    name = "@agentclientprotocol/codex-acp"
    offer_modes(harness, *CODEX_MODES, name=name)
    room = await harness.channel()
    await harness.start(respond_to="anyone")
    await harness.ask(room, "hi")
    await harness.stop()
    offer_modes(harness, "read-only", "agent", name=name)
    await harness.start()
    assert await harness.ask(room, "hi") == "read-only"


async def test_another_agents_session_flag_is_left_alone_but_not_a_wrapped_openclaws(harness):
    await harness.start(agent_args="--session,main")
    await harness.stop()
    act_as_openclaw(harness)
    with pytest.raises(Misconfigured, match="one history for all"):
        await harness.start()


def test_openclaw_is_given_no_variable_that_starts_its_own_buzz_channel():
    env = {"BUZZ_RELAY_URL": "wss://chat.example", "BUZZ_PRIVATE_KEY": "11" * 32, "LANG": "C"}
    assert settings.load({"agent_command": "openclaw"}, env).child_env == {"LANG": "C"}


@pytest.mark.parametrize("allow_all", ["on", "off"])
async def test_copilot_serves_guests_unless_it_allows_all(harness, allow_all):
    offer_modes(harness, *quirks.of("Copilot", 1).asking_modes, name="Copilot")
    option = {"id": "allow_all", "category": "permissions", "currentValue": allow_all}
    harness.agent.session_fields["configOptions"] = [option]
    room = await harness.channel()
    await harness.start(respond_to="anyone")
    assert (REFUSAL in await harness.ask(room, "hi", by=harness.new_user())) == (allow_all == "on")
