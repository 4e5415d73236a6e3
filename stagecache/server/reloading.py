"""Rereading the config while the daemon runs."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from dataclasses import replace

from stagecache.config import Settings
from stagecache.engine.engine import Engine
from stagecache.errors import explain
from stagecache.server.keys import Keys
from stagecache.server.logs import set_log_format

log = logging.getLogger(__name__)


async def reload(reread: Callable[[], Settings], engine: Engine, keys: Keys) -> str:
    """All of a config takes effect, or none of it. Returns what became of it."""
    old = engine.resources.settings
    try:
        new = await asyncio.to_thread(reread)
        fixed = ["root", "listen", "workers"]
        if bool(new.tls_cert) != bool(old.tls_cert):
            fixed += ["tls_cert", "tls_key"]
        kept = {name: vars(old)[name] for name in fixed if vars(new)[name] != vars(old)[name]}
        new = replace(new, **kept)
        keys.check(new)
        await engine.reconfigure(new)
        keys.renew(new)
    except Exception as failure:
        error = explain(failure)
        log.error("Not reloaded; the old config stays in force. %s %s", error.message, error.hint)
        return f"The last reload failed: {error.message}"
    set_log_format(new.log_format)
    if kept:
        log.warning("A restart is needed to change %s", ", ".join(kept))
    log.info("Reloaded %s", new.config or "the settings")
    return "Reloaded"
