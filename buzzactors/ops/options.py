"""Settings of the service as a whole."""

from pathlib import Path

import attrs

from buzzactors.base import setting as s
from buzzactors.base.setting import setting


@attrs.frozen
class ServiceOptions:
    config: Path | None = setting(None, s.path, "A TOML file of settings and [[rules]].")
    state_dir: Path | None = setting(
        None,
        s.path,
        "Where state is kept. Unset: systemd's state directory, else one per identity.",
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
