import re

import pytest

from buzzactors import settings
from buzzactors.base.errors import Misconfigured
from buzzactors.buzz import keys
from buzzactors.buzz.keys import Keys

BOT, OWNER = Keys(b"b" * 32), Keys(b"o" * 32)
ENV = {"BUZZ_PRIVATE_KEY": BOT.nsec, "BUZZ_ACP_AGENT_OWNER": OWNER.public}


def load(flags=None, **env):
    return settings.load(flags or {}, ENV | env)


@pytest.mark.parametrize("saved", ["{}", "{}\r", " {} \n", '"{}"', "'{}'\r"])
@pytest.mark.parametrize("case", [str.lower, str.upper])
def test_variables_as_people_save_them(saved, case):
    loaded = load(
        BUZZ_PRIVATE_KEY=saved.format(case(BOT.secret.hex())),
        BUZZ_ACP_AGENT_OWNER=saved.format(case(keys.npub(OWNER.public))),
        BUZZ_RELAY_URL=saved.format(case("https://chat.example/")),
        BUZZ_ACP_NO_TYPING=saved.format(case("yes")),
        BUZZ_ACP_AGENT_ARGS=saved.format("acp, ,--session , agent:mo:buzz"),
        BUZZ_ACP_MAX_SESSIONS=saved.format(5),
        BUZZ_ACP_MCP_COMMAND=saved.format(""),
    )
    buzz = loaded.buzz
    assert (buzz.keys.public, buzz.owner, buzz.relay_url) == (
        BOT.public,
        OWNER.public,
        "wss://chat.example",
    )
    assert (buzz.no_typing, buzz.mcp_command, loaded.conversation.max_sessions) == (True, "", 5)
    assert loaded.argv == ["goose", "acp", "--session", "agent:mo:buzz"]


@pytest.mark.parametrize("variable", ["BUZZ_ACP_PRIVATE_KEY_FILE", "CREDENTIALS_DIRECTORY"])
def test_a_key_file_or_credential_is_read_and_hidden_from_the_child(tmp_path, variable):
    (tmp_path / "private-key").write_text(BOT.nsec + "\r\n", "utf-8-sig")
    place = tmp_path if variable.startswith("CRED") else tmp_path / "private-key"
    loaded = settings.load({}, {variable: str(place), "BUZZ_MANAGED_AGENT": "desktop"})
    assert loaded.buzz.keys.public == BOT.public
    assert loaded.child_env.keys() == {"BUZZ_MANAGED_AGENT", "BUZZ_RELAY_URL"}


def test_flags_outrank_variables_which_outrank_the_file(tmp_path):
    (config := tmp_path / "c.toml").write_text(
        'model = "file"\r\neffort-level = "file"\r\nagents = 3', "utf-8-sig"
    )
    agent = load(
        {"config": str(config), "model": "flag"}, BUZZ_ACP_MODEL="env", BUZZ_ACP_EFFORT_LEVEL="env"
    ).agent
    assert (agent.model, agent.effort_level, agent.agents) == ("flag", "env", 3)


def test_the_default_state_directory(monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", "/x")
    assert load().state_dir.parts[-2:] == ("buzzactors", BOT.public)
    assert str(load(STATE_DIRECTORY="/var/lib/a:/var/lib/b").state_dir) == "/var/lib/a"


@pytest.mark.parametrize(
    ("command", "args", "argv"),
    [
        ("/bin/Codex_ACP.exe", "acp", []),
        ("goose", "", ["acp"]),
        ("hermes-acp", "acp", []),
        ("claude-agent-acp", "acp,-v", ["acp", "-v"]),
        ("x", "", []),
    ],
)
def test_the_commands_identity_decides_its_default_arguments(command, args, argv):
    assert load(BUZZ_ACP_AGENT_COMMAND=command, BUZZ_ACP_AGENT_ARGS=args).argv == [command, *argv]


def test_timeouts_and_the_childs_environment_follow_buzz_acp():
    assert load({"turn_timeout": "0", "max_turn_duration": "0"}).agent.idle_timeout == 1
    env = load({"agent_command": "codex-acp", "share_key": "1"}, CODEX_CONFIG='{"a": 1}').child_env
    assert env["CODEX_CONFIG"] == '{"a": 1}'
    assert env["BUZZ_PRIVATE_KEY"] == BOT.nsec


@pytest.mark.parametrize(
    "flags",
    [
        {"private_key": "0" * 64},
        {"private_key": keys.npub(BOT.public)},
        {"agent_owner": OWNER.nsec},
        {"relay_url": "chat.example"},
        {"relay_url": "ws://chat.example:port"},
        {"agent_command": " "},
        {"agents": "33"},
        {"session_ttl": "4h"},
        {"session_ttl": "nan"},
        {"heartbeat_interval": "9"},
        {"idle_timeout": "7200"},
        {"max_turn_duration": "604801"},
        {"respond_to": "allowlist"},
        {"respond_to": "anyone", "allowed_respond_to": "owner-only"},
        {"dedup": "drop"},
        {"channels": "general"},
        {"no_typing": "maybe"},
        {"memory": "1", "no_memory": "1"},
        {"system_prompt": "x", "system_prompt_file": __file__},
        {"base_prompt_file": "/no/such/file"},
        {"auth_tag": "{"},
        {"setup_payload": "{"},
        {"config": "/no/such/file"},
    ],
    ids=str,
)
def test_a_wrong_value_is_refused_by_name_and_no_key_is_echoed(flags):
    with pytest.raises(Misconfigured, match="--" + next(iter(flags)).replace("_", "-")) as refusal:
        load(flags)
    assert not re.search(r"[0-9a-z]{40}", str(refusal.value))


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("modle = 'x'", "`modle` is not a setting.*did you mean model"),
        ("\n\nmodel = x", "line 3"),
        ("[[rules]]\nname = 'a'", "rule `a`: give channels"),
        ("[[rules]]\nname = 'a'\nchannels = 'all'\nrequire_mentoin = true", "require_mentoin"),
        ("[[rules]]\nname = 'a'\nchannels = 'all'\nfilter = 'autor == 1'", "`autor` is unknown"),
    ],
)
def test_a_wrong_config_file_names_the_cause(tmp_path, text, complaint):
    (config := tmp_path / "c.toml").write_text(text)
    with pytest.raises(Misconfigured, match=complaint):
        load({"config": str(config)})


def test_settings_without_a_meaning_say_so_once(caplog):
    load({"idle_pool_sleep": "5"}, BUZZ_ACP_EVENT_BUFFER="9", RUST_LOG="x", BUZZ_ACP_MODLE="x")
    assert sorted(record.message.split()[0] for record in caplog.records) == [
        "--idle-pool-sleep", "BUZZ_ACP_EVENT_BUFFER", "BUZZ_ACP_MODLE", "RUST_LOG"
    ]  # fmt: skip
