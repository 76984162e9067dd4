"""One line per event, with its conversation, and with no secret or forged line in it."""

import json
import logging
import re
import sys
import time

from buzzactors.actors.supervisor import current_actor
from buzzactors.base.secrets import redact

_NSEC = re.compile(r"nsec1[0-9a-z]{58}", re.IGNORECASE)
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


class Formatter(logging.Formatter):
    def __init__(self, *, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        when = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created))
        when += f".{int(record.msecs):03d}Z"
        actor = current_actor.get()
        key = getattr(record, "key", actor if ":" in actor else None)
        level, message = record.levelname.lower(), _safe(record.getMessage().rstrip())
        trace = _safe(self.formatException(record.exc_info)) if record.exc_info else None
        if self._as_json:
            fields = {"time": when, "level": level, "actor": actor, "key": key, "message": message}
            return json.dumps(fields | ({"traceback": trace} if trace else {}))
        line = _UNPRINTABLE.sub(
            lambda c: ascii(c[0])[1:-1], f"{when} {level:7} {key or actor} {message}"
        )
        return line + "".join(f"\n    {text}" for text in (trace or "").splitlines())


def _safe(text: str) -> str:
    return _NSEC.sub("[redacted]", redact(text))


def configure(level: str = "info", format: str = "text") -> None:
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(Formatter(as_json=format == "json"))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("buzzactors").setLevel(level.upper())
    logging.raiseExceptions = False  # a full disk must not bury the cause in tracebacks
    # Nothing that we print needs the caller, thread or process, and finding them costs most.
    logging._srcfile = None
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
