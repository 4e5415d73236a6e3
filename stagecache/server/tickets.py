"""Tokens for TCP that stand for one user of the socket. They are signed, and so need no storage."""

from __future__ import annotations

import hmac
import re
import time

from stagecache.server.peers import Peer

LIFETIME = 7 * 24 * 3600
_TICKET = re.compile(r"(\d+)\.(\d+)\.([\d-]+)\.[0-9a-f]{32}")


def issue(peer: Peer, key: str) -> str:
    groups = "-".join(map(str, sorted(peer.groups)))
    claim = f"{peer.uid}.{int(time.time()) + LIFETIME}.{groups}"
    return f"{claim}.{_signature(claim, key)}"


def redeem(ticket: str, key: str) -> Peer | None:
    claim, _, signature = ticket.rpartition(".")
    parts = _TICKET.fullmatch(ticket)
    if not parts or not hmac.compare_digest(signature, _signature(claim, key)):
        return None
    peer = Peer(int(parts[1]), frozenset(map(int, parts[3].split("-"))))
    return peer if time.time() < int(parts[2]) else None


def _signature(claim: str, key: str) -> str:
    return hmac.new(key.encode(), claim.encode(), "sha256").hexdigest()[:32]
