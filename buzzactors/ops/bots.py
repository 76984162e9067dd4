"""Where a named bot keeps its settings, key and state: the system's places, or else the user's."""

import os
import re
from pathlib import Path

import attrs
import platformdirs

SYSTEM_CONFIG, SYSTEM_STATE = Path("/etc/buzzactors"), Path("/var/lib/buzzactors")


def name(value: object) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", text := str(value).strip()):
        raise ValueError("give a name of letters, digits, - and _")
    return text


def user_state() -> Path:
    return platformdirs.user_state_path("buzzactors")


@attrs.frozen
class Bot:
    name: str
    system: bool

    @classmethod
    def find(cls, name: str) -> "Bot":
        users, systems = cls(name, system=False), cls(name, system=True)
        return users if users.exists or not systems.exists else systems

    @property
    def exists(self) -> bool:
        return os.path.exists(self.config) or os.path.exists(self.state_dir)

    @property
    def config(self) -> Path:
        folder = SYSTEM_CONFIG if self.system else platformdirs.user_config_path("buzzactors")
        return folder / f"{self.name}.toml"

    @property
    def key_file(self) -> Path:
        return self.config.with_suffix(".key")

    @property
    def state_dir(self) -> Path:
        return (SYSTEM_STATE if self.system else user_state()) / self.name
