"""What the agent can and cannot reach, with real processes, as root and as an ordinary user."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import attrs
import pytest

from buzzactors import settings
from buzzactors.acp import ssh_config
from buzzactors.acp.hiding import Hiding, Way
from buzzactors.base import guarded_files, secrets
from buzzactors.buzz.keys import Keys
from buzzactors.settings import secret_paths
from buzzactors.testing.live import LiveService
from tests import as_user
from tests.helpers import eventually, live_ask

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux can hide them")

IS_ROOT = os.geteuid() == 0
GIT = "git -c user.name=test -c user.email=test@example.invalid"
KEY = Keys.generate()
TOKEN = "MTIz.made-up.discord-token"
DISCORD = f'[discord]\nbot_token = "{TOKEN}"\nowners = ["1"]\n'

# Prints what the probe found, and what each script then prints in a child of its own.
PROBE = """
import json, os, subprocess, sys
from buzzactors import settings
from buzzactors.acp.hiding_probe import probe
from buzzactors.base import secrets

loaded = settings.load({}, os.environ)
secrets.seal_process()
hiding = probe(loaded.secrets, turned_off=loaded.agent.no_hide_secrets)
outputs = []
for script in sys.argv[1:]:
    argv = ["sh", "-c", script.removeprefix("outside:")]
    done = subprocess.run(
        argv if script.startswith("outside:") else hiding.wrap(argv),
        env=loaded.child_env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True,
    )
    outputs.append(done.stdout)
finding = hiding.finding()
print(json.dumps([hiding.way.value, finding.found, finding.cure and finding.text, outputs]))
"""

# Runs each message as a shell script, or as a call of a chat tool.
SHELL_AGENT = """
import json, subprocess, sys
from buzzactors.testing import echo_agent

async def script(turn):
    command, given, env = ["sh", "-c", turn.text], "", None
    if turn.text.startswith("{"):
        calls = turn.run._agent.calls("session/new") + turn.run._agent.calls("session/load")
        server = calls[-1]["mcpServers"][-1]
        command = [server["command"], *server["args"]]
        env = {entry["name"]: entry["value"] for entry in server["env"]}
        given = json.dumps({"id": 1, "method": "tools/call", "params": json.loads(turn.text)})
    done = subprocess.run(command, input=given + "\\n", env=env, capture_output=True, text=True)
    open("output", "w").write(done.stdout + done.stderr)
    turn.say("done")

echo_agent.main(script)
"""


def as_(*options):
    return [sys.executable, "-I", "-S", as_user.__file__, *options, "--"]


@cache
def works(way, *options):
    script = Path(settings.__file__).parent.parent / "acp/hide_and_exec.py"
    command = [*as_(*options), sys.executable, "-I", "-S", script, f"way={way}", "--"]
    return subprocess.run(command, capture_output=True, cwd="/").returncode == 0


@attrs.frozen
class Probed:
    way: str
    found: str
    guest_obstacle: str
    outputs: list[str]


@attrs.define
class Account:
    """A user's home, with a bot called mo in it."""

    home: Path
    options: list[str]

    @property
    def env(self):
        return {"HOME": str(self.home), "PATH": os.environ["PATH"]}

    def write(self, name, text):
        (path := self.home / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def own_everything(self):
        if IS_ROOT and "ordinary" in self.options:
            subprocess.run(
                ["chown", "-hR", f"{as_user.USER}:{as_user.USER}", self.home], check=True
            )

    def run(self, *command, cwd="work", **env):
        self.own_everything()
        return subprocess.run(
            [*as_(*self.options), *command],
            env=self.env | {name: str(value) for name, value in env.items()},
            cwd=self.home / cwd,
            capture_output=True,
            text=True,
            timeout=60,
        )

    def probe(self, *scripts, under=(), **env):
        done = self.run(*under, sys.executable, "-c", PROBE, *scripts, **env)
        assert done.returncode == 0, done.stderr
        return Probed(*json.loads(done.stdout))

    def cli(self, *args, **more):
        return self.run(sys.executable, "-m", "buzzactors", *args, **more)


@pytest.fixture
def home():
    # Only its owner can enter pytest's own folder.
    with tempfile.TemporaryDirectory(prefix="buzzactors-") as folder:
        os.chmod(folder, 0o755)
        (home := Path(folder).resolve() / "home").mkdir()
        (home / "work").mkdir()
        yield home


def with_bot(account):
    account.write(".config/buzzactors/mo.toml", f'agent_owner = "{Keys.generate().public}"\n')
    account.write(".config/buzzactors/mo.key", KEY.nsec)
    account.write(".local/state/buzzactors/mo/notes", "the state")
    return account


@pytest.fixture
def user(home):
    if not works("user-namespace", "ordinary"):
        pytest.skip("this system gives an ordinary user no namespace")
    return with_bot(Account(home, ["ordinary"]))


@pytest.fixture
def root(home):
    if not IS_ROOT or not works("mount-namespace"):
        pytest.skip("needs root, with a mount namespace")
    return with_bot(Account(home, []))


@pytest.fixture(params=["user", "root"])
def account(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def container(home):
    """No namespaces, the key mounted read-only, and the state in the home."""
    (mounted := home.parent / "mounted").mkdir()
    (mounted / "key").write_text(KEY.nsec)
    options = ["ordinary", f"bind={mounted}:/mnt", "no-namespaces"]
    if not works("landlock", "ordinary", f"bind={Path(__file__).parent}:/mnt", "no-namespaces"):
        pytest.skip("needs Landlock, and a namespace in which to imitate a container")
    return Account(home, options)


class ServiceOfAccount(LiveService):
    def __init__(self, owner, account, **more):
        agent = account.write("agent.py", SHELL_AGENT)
        given = {"agent_command": sys.executable, "agent_args": f"{agent},{account.home}/sessions"}
        super().__init__(owner, account.home, given | {"bot": "mo"} | more)
        del self.settings["state_dir"], self.env["BUZZ_PRIVATE_KEY"]
        self.bot, self.cwd, self.account, self.owner = KEY, account.home / "work", account, owner
        self.command = [*as_(*account.options), *self.command]

    async def launch(self):
        self.account.own_everything()
        await super().launch()

    async def output(self, channel, text, **more):
        assert await live_ask(self.owner, self, channel, text, **more) == "done"
        return (self.cwd / "output").read_text()

    async def tool(self, channel, name, **arguments):
        answer = await self.output(channel, json.dumps({"name": name, "arguments": arguments}))
        return json.loads(answer)["result"]["content"][0]["text"]


async def test_a_running_bots_agent_reads_no_secret_and_keeps_its_chat_tools(owner, account):
    account.write(".config/buzzactors/other.key", "another bot's key")
    account.write("work/.env", f"BUZZ_PRIVATE_KEY={KEY.secret.hex()}")
    account.write("work/.env.test", "nothing=secret")
    channel = await owner.create_channel("c", KEY.public)
    async with ServiceOfAccount(owner, account) as service:
        await service.start()
        # The chat may be up before the control socket is.
        await eventually((account.home / ".local/state/buzzactors/mo/control.sock").exists)
        look = "cat .env*; find ~/.config ~/.local ! -type d"
        assert await service.output(channel, look) == "nothing=secret"
        rewrite = "echo no_hide_secrets=true > ~/.config/buzzactors/mo.toml"
        assert "Read-only" in await service.output(channel, rewrite)
        assert "hidden from the agent" in await service.tool(channel, "upload_file", path=".env")
        assert "a namespace hides" in service.log
        assert ("root can uncover them" in service.log) == (account.options == [])

        await service.kill()
        await service.start()
        assert await service.tool(channel, "react", emoji="🎉") == "Done."


async def test_a_repositorys_hooks_see_no_more_than_the_agent(owner, user):
    work = user.home / "work"
    user.run("sh", "-c", f"git init && {GIT} commit --allow-empty -m first")
    hook = "#!/bin/sh\ncat ~/.config/buzzactors/mo.key > ~/seen 2>&1; true"
    user.write("work/.git/hooks/post-checkout", hook).chmod(0o755)
    channel = await owner.create_channel("c", KEY.public)
    async with ServiceOfAccount(owner, user, workspace="worktree") as service:
        await service.start()
        await owner.say(channel, "true", to=KEY.public, under=await owner.say(channel, "a topic"))
        await eventually(lambda: (work / "output").exists())
    assert "No such file" in (user.home / "seen").read_text()


def test_each_file_with_a_token_is_hidden_and_all_else_is_as_before(user):
    user.write("bot/config.toml", DISCORD)
    user.write("bot/config.env", f"TOKEN={TOKEN}")
    user.write("bot/notes", "notes")
    (user.home / "bot/link").symlink_to(user.write("vault/key", KEY.nsec))
    user.write("credentials/other", "a credential")
    shared = user.home.parent / "shared"
    shared.write_text("the group's")
    if IS_ROOT:
        os.chown(shared, 0, as_user.EXTRA_GROUP)
        shared.chmod(0o640)
    secret, rest = user.probe(
        "cd; cat bot/config.* bot/link vault/key; ls credentials",
        f"cd; cat bot/notes {shared}; touch new bot/new && ln bot/new work/linked && id -u",
        BUZZ_ACP_CONFIG=user.home / "bot/config.toml",
        BUZZ_ACP_PRIVATE_KEY_FILE=user.home / "bot/link",
        CREDENTIALS_DIRECTORY=user.home / "credentials",
    ).outputs
    assert secret == ""
    assert rest == f"notesthe group's{as_user.USER if IS_ROOT else os.getuid()}\n"


def test_a_file_that_holds_the_key_is_hidden_under_any_name(user):
    names = ["work/mo.key", "work/start.sh", "work/config.toml.bak", "work/odd", ".env", "memo"]
    for name in names:
        user.write(name, f"KEY={KEY.nsec}")
    user.write("work/compose.yaml", "no key")
    probed = user.probe(f"cd; cat {' '.join(names)} work/compose.yaml", BUZZ_PRIVATE_KEY=KEY.nsec)
    assert (probed.outputs, probed.guest_obstacle) == (["no key"], "")


@pytest.mark.parametrize(("count", "size", "most"), [(2000, 1, 500), (40, 2**18, 16)])
def test_a_huge_folder_is_searched_in_part_and_likely_names_first(
    home, monkeypatch, count, size, most
):
    for number in range(count):
        (home / f"work/{number}").write_text("x" * size)
    (key := home / "work/z.key").write_text(KEY.nsec)
    read, original = [], secrets.found_in_file
    monkeypatch.setattr(secrets, "found_in_file", lambda *a: read.append(a) or original(*a))
    monkeypatch.chdir(home / "work")
    loaded = settings.load({}, {"BUZZ_PRIVATE_KEY": KEY.nsec})
    assert key in [secret.path for secret in loaded.secrets.paths]
    assert len([path for path, *_ in read if path.parent == key.parent]) <= most


@pytest.mark.parametrize("name", [".bashrc", ".claude.json", "work/wrapper", "work/script"])
def test_what_the_agent_needs_is_reported_as_exposed_and_not_blanked(user, name):
    user.write("work/wrapper", "").chmod(0o755)
    path = user.write(name, KEY.nsec)
    probed = user.probe(
        f"cat {path}; ls ~/.config/buzzactors",
        BUZZ_ACP_BOT="mo",
        BUZZ_ACP_AGENT_COMMAND="./wrapper",
        BUZZ_ACP_AGENT_ARGS="script",
    )
    assert probed.outputs == [KEY.nsec]
    assert f"; take the key or token out of {path}, " in probed.guest_obstacle


def test_a_link_with_a_profiles_name_uncovers_nothing(user):
    (user.home / ".zshrc").symlink_to(user.write("work/copy", KEY.nsec))
    probed = user.probe("cat copy ~/.zshrc", BUZZ_ACP_BOT="mo")
    assert (probed.outputs, probed.guest_obstacle) == ([""], "")


def test_the_usual_folders_are_hidden_beside_those_that_xdg_names(user):
    user.write("xdg/config/buzzactors/bo.key", "a key")
    user.write("xdg/state/buzzactors/bo/notes", "the state")
    probed = user.probe(
        "find ~ -type f",
        BUZZ_PRIVATE_KEY=KEY.nsec,
        XDG_CONFIG_HOME=user.home / "xdg/config",
        XDG_STATE_HOME=user.home / "xdg/state",
    )
    assert probed.outputs == [""]


def test_what_a_hidden_folder_links_to_is_hidden_unless_the_agent_needs_it(user):
    for link, target in {
        ".config/buzzactors/bo.key": user.write("dot/bo.key", "a key"),
        ".local/state/buzzactors/bo": user.write("data/bo/notes", "the state").parent,
        ".local/state/buzzactors/mo/more": user.write("data/more", "the state"),
        ".config/buzzactors/work": user.write("work/notes", "notes").parent,
        ".config/buzzactors/script": user.write("script", ", script"),
        ".config/buzzactors/off.toml": "/dev/null",
    }.items():
        (user.home / link).symlink_to(target)
    script = "cd; cat dot/* data/more work/notes script; ls data/bo; echo x > /dev/null"
    probed = user.probe(script, BUZZ_ACP_BOT="mo", BUZZ_ACP_AGENT_ARGS="../script")
    assert probed.outputs == ["notes, script"]


@pytest.mark.parametrize("how", ["path", "search", "link", "table", "flag"])
def test_a_program_in_a_hidden_folder_is_refused_by_name(user, how):
    (program := user.write(".config/buzzactors/tool", "#!/bin/sh")).chmod(0o755)
    flags, env = ["--agent-command", "true"], {}
    if how == "link":
        program.unlink()
        program.symlink_to(shutil.which("true"))
    if how == "search":
        flags, env = ["--agent-command", "tool"], {"PATH": program.parent}
    elif how == "table":
        user.write(".config/buzzactors/mo.toml", f'[mcp_servers.x]\ncommand = "{program}"')
    elif how == "flag":
        flags += ["--mcp-command", program]
    else:
        flags = ["--agent-command", program]
    done = user.cli("run", "--bot", "mo", "--relay-url", "ws://127.0.0.1:1", *flags, **env)
    assert done.returncode == 78
    assert f"is hidden from the agent, which needs {program}" in done.stderr


COMMIT = f"git init -q; git add -A; {GIT} commit -qm first"


@pytest.mark.parametrize("name", [".env", "config.toml"])
def test_a_tracked_file_with_a_token_is_reported_and_is_not_committed_empty(account, name):
    account.write("work/config.toml", DISCORD.replace(TOKEN, "${TOKEN}"))
    path = account.write(f"work/{name}", DISCORD)
    account.run("sh", "-c", COMMIT)
    probed = account.probe("git status --short; ls ~/.config/buzzactors", TOKEN=TOKEN)
    assert probed.outputs == [""]
    assert f"since git tracks {path}; untrack {path} and change the token" in probed.guest_obstacle


def test_the_agent_does_not_uncover_a_file_by_committing_its_cover(user):
    user.write("work/.env", KEY.nsec)
    user.probe(COMMIT, BUZZ_ACP_BOT="mo")
    probed = user.probe("git ls-files; cat .env", BUZZ_ACP_BOT="mo")
    assert (probed.outputs, probed.guest_obstacle) == ([".env\n"], "")


def test_a_file_stays_covered_if_git_has_only_some_of_its_tokens(user):
    user.write("work/.env", TOKEN)
    user.run("sh", "-c", COMMIT)
    user.write("work/.env", f"{TOKEN} {KEY.nsec}")
    user.write(".config/buzzactors/mo.toml", DISCORD)
    probed = user.probe("cat .env", BUZZ_ACP_BOT="mo")
    assert probed.outputs == [""]
    assert "git tracks" in probed.guest_obstacle


def test_asking_git_runs_none_of_the_repositorys_programs(user):
    user.write("work/.env", KEY.nsec)
    monitor = user.write("monitor", f"#!/bin/sh\ntouch {user.home}/ran")
    monitor.chmod(0o755)
    user.run("sh", "-c", f"{COMMIT}; git config core.fsmonitor {monitor}")
    assert "git tracks" in user.probe(BUZZ_ACP_BOT="mo").guest_obstacle
    assert not (user.home / "ran").exists()


def test_git_is_asked_only_about_a_secret_in_a_repository_and_sees_no_secret(user):
    # A folder above the test's, such as /tmp, may look like a repository too.
    script = f"cd {user.home}; case $1 in *work/.git) cat work/.env > seen; esac"
    git = user.write("bin/git", f"#!/bin/sh\n{script}")
    git.chmod(0o755)
    env = {"BUZZ_ACP_BOT": "mo", "PATH": f"{git.parent}:{os.environ['PATH']}"}
    (user.home / "work/.git").mkdir()
    user.probe(**env)
    assert not (user.home / "seen").exists()
    user.write("work/.env", KEY.nsec)
    user.probe(**env)
    assert (user.home / "seen").read_text() == ""


def test_root_keeps_other_users_files(root):
    (theirs := root.write("theirs", "private")).chmod(0o600)
    os.chown(theirs, os.stat(theirs).st_uid or as_user.USER, -1)
    probed = root.probe("cat ~/theirs", BUZZ_ACP_BOT="mo")
    assert (probed.outputs, probed.guest_obstacle) == (["private"], "")


def test_moving_or_locking_a_folder_above_a_secret_does_not_uncover_it_for_the_next_child(user):
    (user.home / ".config").rename(user.home / "dotfiles")
    (user.home / ".config").symlink_to("dotfiles")
    refused, _, _, after = user.probe(
        "cd; mv dotfiles moved; rm .config",
        "outside:cd; mv dotfiles moved",
        "chmod 0 ~/moved",
        "cd; chmod 700 moved; ls moved/buzzactors",
        BUZZ_ACP_BOT="mo",
    ).outputs
    assert refused.count("busy") == 2
    assert after == ""


def test_a_folder_that_the_agent_locked_before_a_start_is_not_taken_for_an_empty_one(user):
    (user.home / ".config").chmod(0)
    done = user.cli("models", "--agent-command", "true")
    (user.home / ".config").chmod(0o700)
    assert (done.returncode, "chmod u+x" in done.stderr) == (78, True)


def test_a_bot_that_is_made_while_the_agent_runs_is_hidden_too(user):
    shutil.rmtree(user.home / ".config")
    script = "mkdir -p ~/.config/buzzactors; touch ~/.config/buzzactors/planted.toml"
    assert "Read-only" in user.probe(script, BUZZ_PRIVATE_KEY=KEY.nsec).outputs[0]


def test_the_parents_environment_is_closed_and_a_key_on_its_command_line_is_reported(user):
    parent = ["sh", "-c", f'export OUTER=$$; "$@"; exit # {KEY.nsec}', "sh"]
    probed = user.probe("cat /proc/$OUTER/environ", under=parent, BUZZ_PRIVATE_KEY=KEY.nsec)
    assert "Permission denied" in probed.outputs[0]
    assert "; keep keys and tokens off the command line" in probed.guest_obstacle


@pytest.mark.skipif(not IS_ROOT or not shutil.which("ssh"), reason="needs root, and ssh")
def test_ssh_accepts_the_files_that_the_systems_configuration_includes(user):
    (etc := user.home.parent / "ssh").mkdir()
    (etc / "ssh_config").write_text("Include /etc/ssh/*.conf\n")
    (etc / "first.conf").write_text(f"Include {etc}/nested\n")
    (etc / "nested").write_text("Port 2222\n")
    user.options.append(f"bind={etc}:/etc/ssh")
    assert "port 2222\n" in user.probe("ssh -G git.invalid", BUZZ_ACP_BOT="mo").outputs[0]


def test_each_launch_looks_anew_for_the_files_that_ssh_includes(monkeypatch):
    hiding = Hiding(Way.USER_NAMESPACE)
    hiding.wrap([])
    monkeypatch.setattr(ssh_config, "files_of_root", lambda: [Path("/late.conf")])
    assert "adopt=/late.conf" in hiding.wrap([])


@pytest.mark.parametrize(("name", "number"), [("/dev/stdin", 0), ("/dev/fd/7", 7)])
def test_a_key_file_given_as_a_descriptor_is_hidden_with_the_rest(user, name, number):
    user.write("vault/key", KEY.nsec)
    probed = user.probe(
        "cd; cat vault/key; ls .config/buzzactors",
        under=["sh", "-c", f'exec "$@" {number}< ~/vault/key', "sh"],
        BUZZ_ACP_PRIVATE_KEY_FILE=name,
    )
    assert (probed.outputs, probed.guest_obstacle) == ([""], "")


def test_a_path_that_cannot_be_covered_is_named_and_the_rest_stay_hidden(user):
    # A descriptor from outside the namespace cannot be mounted on.
    odd = "secrets.SecretPath(Path('/dev/stdin'), holds_tokens=True)"
    script = "import attrs; from pathlib import Path" + PROBE.replace(
        "probe(loaded.secrets",
        f"probe(attrs.evolve(loaded.secrets, paths=(*loaded.secrets.paths, {odd}))",
    )
    command = ["sh", "-c", 'exec "$@" < /dev/null', "sh", sys.executable, "-c", script]
    done = user.run(*command, "ls ~/.config/buzzactors", BUZZ_ACP_BOT="mo")
    probed = Probed(*json.loads(done.stdout))
    assert probed.outputs == [""]
    assert "/dev/stdin cannot be covered" in probed.guest_obstacle
    assert "namespace" not in probed.guest_obstacle


def test_a_state_directory_named_through_a_parent_is_found_as_the_system_finds_it(user):
    user.write("deep/st/notes", "the state")
    (user.home / "deep/er").mkdir()
    (user.home / "work/link").symlink_to("../deep/er")
    probed = user.probe(
        "ls ~/deep/st; mv link renamed", BUZZ_ACP_BOT="mo", BUZZ_ACP_STATE_DIR="link/../st"
    )
    assert probed.outputs == [""]
    assert f" {user.home}/deep/st " in probed.found


def test_the_child_gets_the_same_environment_signals_and_descriptors(user):
    script = "env | sort; grep -E '^(Sig(Ign|Blk)|CapEff)' /proc/self/status; ls /proc/self/fd; pwd"
    hidden, plain = user.probe(script, f"outside:{script}", BUZZ_ACP_BOT="mo").outputs
    assert hidden == plain


def test_a_launch_that_cannot_hide_runs_nothing(user):
    # The link now leads to the working directory, which cannot be covered.
    (user.home / "link").symlink_to(user.write("key", KEY.nsec))
    probed = user.probe(
        "outside:ln -sf work ~/link", "echo ran", BUZZ_ACP_PRIVATE_KEY_FILE=user.home / "link"
    )
    assert probed.outputs[1].startswith("cannot hide the secrets: ")


def test_a_state_directory_that_holds_the_agents_work_is_refused(user):
    done = user.cli("run", "--bot", "mo", "--state-dir", user.home)
    assert done.returncode == 78
    assert "keep --state-dir" in done.stderr


@pytest.mark.parametrize(("flags", "reads_it"), [([], False), (["--no-hide-secrets"], True)])
def test_commands_that_only_ask_the_agent_hide_them_too_unless_told_not_to(user, flags, reads_it):
    script = "cat ~/.config/buzzactors/mo.key > seen"
    user.cli("models", "--agent-command", "sh", "--agent-args", f"-c,{script}", *flags)
    assert ((user.home / "work/seen").read_text() == KEY.nsec) == reads_it


def test_share_key_still_hands_over_the_key(user):
    probed = user.probe("echo $BUZZ_PRIVATE_KEY", BUZZ_ACP_BOT="mo", BUZZ_ACP_SHARE_KEY="1")
    assert probed.outputs == [f"{KEY.nsec}\n"]
    assert "by --share-key" in probed.found


def test_in_a_container_the_key_is_out_of_reach_as_a_file_and_in_the_inits_environment(container):
    probed = container.probe(
        "cat /mnt/key /proc/$INIT/environ",
        "cd; mkdir a b; echo kept > a/file; ln a/file b/file; cat b/file",
        under=["sh", "-c", 'export INIT=$$; "$@"; exit', "sh"],
        BUZZ_PRIVATE_KEY=KEY.nsec,
        BUZZ_ACP_PRIVATE_KEY_FILE="/mnt/key",
        BUZZ_ACP_STATE_DIR=container.home / ".buzzactors",
    )
    assert probed.outputs[0].count("Permission denied") == 2
    assert probed.outputs[1] == "kept\n"
    assert (probed.way, probed.guest_obstacle) == ("landlock", "")
    assert f"state in {container.home}/.buzzactors" in probed.found


@pytest.mark.parametrize("landlock", [True, False])
def test_in_a_container_without_an_init_the_variables_of_an_exec_are_closed_or_reported(
    container, landlock
):
    container.options += ["no-landlock"] * (not landlock)
    first_process = f"import os; os.getppid = lambda: 0{PROBE}"
    scripts = ["outside:sleep 9 > /dev/null 2>&1 & echo $! > pid", "cat /proc/$(cat pid)/environ"]
    scripts.append("outside:kill $(cat pid)")
    done = container.run(sys.executable, "-c", first_process, *scripts, BUZZ_PRIVATE_KEY=KEY.nsec)
    probed = Probed(*json.loads(done.stdout))
    assert ("Permission denied" in probed.outputs[1]) == landlock
    assert ("each command run in this container" in probed.guest_obstacle) != landlock


def fill_volume(folder, version, **files):
    """As the kubelet does, at the start and at each update."""
    (content := folder / f"..{version}").mkdir(parents=True)
    for name, text in files.items():
        (content / name).write_text(text)
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(f"..data/{name}")
    (folder / "..new").symlink_to(content.name)
    (folder / "..new").replace(folder / "..data")


def test_in_a_pod_a_copy_of_the_key_in_its_volume_is_denied_too(container):
    fill_volume(container.home.parent / "mounted/volume", 1, key=KEY.nsec, copy=KEY.secret.hex())
    script = "cd /mnt/volume; cat key copy ..data/copy ..1/key"
    probed = container.probe(script, BUZZ_ACP_PRIVATE_KEY_FILE="/mnt/volume/key")
    assert (probed.outputs[0].count("Permission denied"), probed.guest_obstacle) == (4, "")


async def test_an_update_of_a_pods_volume_uncovers_nothing_for_a_running_agent(owner, user):
    fill_volume(volume := user.home / "volume", 1, key=KEY.nsec)
    channel = await owner.create_channel("c", KEY.public)
    async with ServiceOfAccount(owner, user, private_key_file=volume / "key") as service:
        await service.start()
        assert KEY.nsec not in await service.output(channel, "cat ~/volume/key")
        fill_volume(volume, 2, key=KEY.nsec)
        shutil.rmtree(volume / "..1")
        assert KEY.nsec not in await service.output(channel, "cat ~/volume/key")


def test_a_volume_with_the_agents_script_in_it_loses_only_the_files_with_a_token(user):
    fill_volume(user.home / "volume", 1, key=KEY.nsec, copy=KEY.nsec, script="the script")
    probed = user.probe(
        "cat ~/volume/*",
        BUZZ_ACP_PRIVATE_KEY_FILE=user.home / "volume/key",
        BUZZ_ACP_AGENT_ARGS=user.home / "volume/script",
    )
    assert (probed.outputs, probed.guest_obstacle) == (["the script"], "")


def test_a_containers_secret_that_an_entrypoint_has_put_in_a_variable_is_found(home, monkeypatch):
    (key := home / "key").write_text(KEY.nsec)
    (other := home / "other").write_text("the agent's own")
    monkeypatch.setattr(secret_paths, "CONTAINER_SECRETS", home)
    found = [s.path for s in settings.load({}, {"BUZZ_PRIVATE_KEY": KEY.nsec}).secrets.paths]
    assert key in found
    assert other not in found


def test_where_nothing_can_hide_the_key_doctor_fails_until_that_is_accepted(container):
    def finding(*flags):
        agent = ["--agent-command", "true", "--relay-url", "ws://127.0.0.1:1"]
        report = json.loads(container.cli("doctor", "mo", "--json", *agent, *flags).stdout)
        return next(entry for entry in report if entry["check"] == "secrets")

    with_bot(container)
    exposed = finding()
    assert f"a key or token in {container.home}/.config/buzzactors" in exposed["found"]
    assert f"below the writable {container.home.parent.parent}" in exposed["found"]
    assert "read-only folders" in exposed["cure"]
    assert "another user" in exposed["cure"]
    assert finding("--no-hide-secrets")["ok"]


def test_the_compose_file_keeps_the_folder_above_its_secrets_from_being_writable():
    assert '"/run:mode=755"' in (Path(__file__).parents[1] / "deploy/compose.yaml").read_text()


def test_without_landlock_a_key_in_the_inits_environment_keeps_guests_out(container):
    container.options.append("no-landlock")
    probed = container.probe(under=["sh", "-c", '"$@"; exit', "sh"], BUZZ_PRIVATE_KEY=KEY.nsec)
    found, cures = probed.guest_obstacle.split("; ")
    assert "/environ" in found
    assert "--no-hide-secrets" in cures


@pytest.mark.parametrize("path", ["secret/file", "hard-link", "swapped/file", "fifo"])
def test_no_link_or_special_file_is_opened_for_the_agent(tmp_path, path):
    (tmp_path / "secret").mkdir()
    for name in ("secret/file", "key"):
        (tmp_path / name).write_text("x")
    (tmp_path / "hard-link").hardlink_to(tmp_path / "key")
    (tmp_path / "swapped").symlink_to("secret")  # as if since the path was resolved
    os.mkfifo(tmp_path / "fifo")
    with pytest.raises(OSError):
        guarded_files.open_file(tmp_path / path, [tmp_path / "secret", tmp_path / "key"])


@pytest.mark.parametrize("link", [".buzzactors", ".buzzactors/attachments"])
async def test_an_attachment_is_not_saved_through_a_link(harness, home, monkeypatch, link):
    monkeypatch.chdir(home)
    (secret := home / "secret").mkdir()
    (home / link).parent.mkdir(exist_ok=True)
    (home / link).symlink_to(secret)
    harness.launcher.hiding = Hiding(hidden=(secret,))
    side = harness.sides["buzz"]
    place = await side.place()
    await harness.start()
    assert "Skipped `data.bin`" in await side.ask(place, "see", files={"data.bin": b"\0"})
    assert list(secret.iterdir()) == []


async def test_attachments_go_beside_a_state_directory_that_has_our_folders_name(
    harness, home, monkeypatch
):
    monkeypatch.chdir(home)
    side = harness.sides["buzz"]
    place = await side.place()
    harness.state_dir = home / ".buzzactors"
    await harness.start(state_dir=str(harness.state_dir))
    await side.ask(place, "see", files={"data.bin": b"\0"})
    await harness.stop()
    assert [path.parts[-4] for path in home.rglob("data.bin")] == [".buzzactors-work"]


def test_the_usercron_file_leads_to_no_secret_by_a_link_or_a_variable(home):
    account = Account(home, [])
    cron = '[cron]\nusercron_enabled = true\nusercron_path = "jobs.toml"\n'
    config = account.write("config.toml", DISCORD + cron)
    job = '[[jobs]]\nschedule = "* * * * *"\nchannel = "1"\nmessage = "${TOKEN}"\n'
    jobs = account.write(".openab/jobs.toml", job)
    read = settings.load({"config": str(config)}, account.env | {"TOKEN": TOKEN}).discord.user_jobs
    assert read() == ([], [f"--config {jobs}, line 4: the variable TOKEN is not set; set it"])
    jobs.unlink()
    jobs.symlink_to(config)
    assert read() == ([], [f"{jobs}: that place is hidden from the agent"])
