"""Where the daemon's log goes, and how its lines look."""

from __future__ import annotations

import contextlib
import json
import logging
import logging.handlers
import os
import re
import sys
from datetime import datetime, timezone
from pathlib import Path

_LARGEST_LOG = 1 << 20
_PRIORITIES = {"DEBUG": 7, "INFO": 6, "WARNING": 4, "ERROR": 3, "CRITICAL": 2}  # As in syslog.
_CONTROL = re.compile(r"[\0-\x1f\x7f-\x9f\u2028\u2029]")


def set_up_logging(path: Path | None, style: str) -> None:
    """Without a path it logs to standard error."""
    logging.raiseExceptions = False  # The disk may be full.
    handler: logging.Handler = logging.StreamHandler()
    if path:
        # Whatever happens, let go of the client's pipe: it waits until that closes.
        os.dup2(sys.stdout.fileno(), sys.stderr.fileno())
        with contextlib.suppress(OSError):
            errors = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            os.dup2(errors, sys.stderr.fileno())
            os.close(errors)
            handler = logging.handlers.RotatingFileHandler(
                path, "a", _LARGEST_LOG, 1, "utf-8", errors="backslashreplace"
            )
    logging.basicConfig(handlers=[handler])
    logging.getLogger("stagecache").setLevel(logging.INFO)
    # Its warnings are about malformed requests, with which anyone could flood the log.
    logging.getLogger("uvicorn").setLevel(logging.ERROR)
    set_log_format(style)


def set_log_format(style: str) -> None:
    for handler in logging.getLogger().handlers:
        handler.setFormatter(_Lines(style == "json", _is_journal(sys.stderr.fileno())))


def _is_journal(descriptor: int) -> bool:
    info = os.fstat(descriptor)
    return os.environ.get("JOURNAL_STREAM") == f"{info.st_dev}:{info.st_ino}"


class _Lines(logging.Formatter):
    def __init__(self, as_json: bool, for_journal: bool) -> None:
        super().__init__()
        self._as_json, self._for_journal = as_json, for_journal

    def format(self, record: logging.LogRecord) -> str:
        message = record.getMessage()
        if record.exc_info:
            message += "\n" + self.formatException(record.exc_info)
        prefix = f"<{_PRIORITIES.get(record.levelname, 6)}>" if self._for_journal else ""
        if self._as_json:
            time = datetime.fromtimestamp(record.created, timezone.utc).isoformat()
            line = {"time": time, "level": record.levelname.lower(), "message": message}
            return prefix + json.dumps(line | getattr(record, "facts", {}))
        prefix = prefix or f"{self.formatTime(record)} {record.levelname} "
        # Only a traceback gets lines of its own. Elsewhere a newline may be from a user's name.
        lines = message.split("\n") if record.levelno >= logging.ERROR else [message]
        shown = (_CONTROL.sub(lambda found: ascii(found[0])[1:-1], line) for line in lines)
        return prefix + f"\n{prefix}  ".join(shown)
