"""Settings of the service as a whole."""

from pathlib import Path

import attrs

from buzzactors.base import setting as s
from buzzactors.base.setting import setting
from buzzactors.ops import bots


def _address(value: object) -> tuple[str, int]:
    host, _, port = s.text(value).rpartition(":")
    if not port.isdecimal() or int(port) > 65535:
        raise ValueError("give HOST:PORT, such as 127.0.0.1:8080")
    return host.strip("[]") or "127.0.0.1", int(port)


@attrs.frozen
class ServiceOptions:
    bot: str = setting(
        "", bots.name, "Use the settings, key and state that `init` made for this name."
    )
    config: str = setting(
        "", s.text, "A TOML file or URL: settings, [[rules]], or OpenAB's tables."
    )
    state_dir: Path | None = setting(
        None,
        s.path,
        "Where state is kept. Unset: systemd's state directory, else one per identity.",
    )
    http: tuple[str, int] | None = setting(
        None, _address, "Serve /healthz, /readyz and /metrics at HOST:PORT."
    )
    retention_days: float = setting(
        30.0, s.positive, "Days that finished messages and audit lines are kept. Sessions stay."
    )
    log_level: str = setting(
        "info",
        s.choice("debug", "info", "warning", "error", warn="warning"),
        "debug, info, warning or error. Only debug shows what people wrote.",
    )
    log_format: str = setting("text", s.choice("text", "json"), "text or json.")
