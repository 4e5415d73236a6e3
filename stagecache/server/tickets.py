"""Tokens for TCP that stand for one user of the socket. They are signed, and so need no storage."""

from __future__ import annotations

import hmac
import re
import time

from stagecache.server.accounts import Account

LIFETIME = 7 * 24 * 3600
_TICKET = re.compile(r"(\d+)\.(\d+)\.([\d-]+)\.[0-9a-f]{32}")


def issue(account: Account, key: str) -> str:
    groups = "-".join(map(str, sorted(account.groups)))
    claim = f"{account.uid}.{int(time.time()) + LIFETIME}.{groups}"
    return f"{claim}.{_signature(claim, key)}"


def redeem(ticket: str, key: str) -> Account | None:
    claim, _, signature = ticket.rpartition(".")
    parts = _TICKET.fullmatch(ticket)
    if not parts or not hmac.compare_digest(signature, _signature(claim, key)):
        return None
    account = Account(int(parts[1]), frozenset(map(int, parts[3].split("-"))))
    return account if time.time() < int(parts[2]) else None


def _signature(claim: str, key: str) -> str:
    return hmac.new(key.encode(), claim.encode(), "sha256").hexdigest()[:32]
