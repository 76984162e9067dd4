"""Reads the TOML config file."""

import tomllib
from pathlib import Path

from buzzactors.base import setting as s
from buzzactors.base.errors import Misconfigured
from buzzactors.base.text import Json


def read(path: Path) -> Json:
    try:
        return tomllib.loads(s.file_text(str(path)))
    except ValueError as error:
        raise Misconfigured(f"--config {path}: {error}") from None
