"""The link that signs a browser in, and the dashboard in a notebook cell."""

from __future__ import annotations

import contextlib
import importlib
import ipaddress
from dataclasses import dataclass
from html import escape
from urllib.parse import urlencode, urlsplit

from stagecache.client.daemon import Daemon, connect
from stagecache.client.notebook import in_notebook
from stagecache.model import Status


@dataclass
class _Ticket:
    token: str


def dashboard(height: int = 720) -> str | None:
    """In a notebook, show the dashboard in the cell. Elsewhere, return a link that signs in.

    The link, and so a saved notebook, holds a token that acts as you.
    """
    link = signed_in_link(connect())
    if not in_notebook():
        return link
    if not _shown_by_colab(link, height):
        _show_in_a_frame(link, height)
    return None


def signed_in_link(daemon: Daemon) -> str:
    # Asked of a remote daemon too, so that a wrong address or token is told here.
    status = daemon.call(Status, "GET", "/v1/status")
    if daemon.settings.url:
        url, token = daemon.settings.url, daemon.settings.token
    else:
        url, token = status.url, daemon.call(_Ticket, "POST", "/private/tickets").token
    return f"{url.rstrip('/')}/?{urlencode({'token': token})}"


def loopback_port(link: str) -> int | None:
    """The port, if a browser on another machine needs it forwarded."""
    url = urlsplit(link)
    with contextlib.suppress(ValueError):
        if url.hostname == "localhost" or ipaddress.ip_address(url.hostname or "").is_loopback:
            return url.port
    return None


def _shown_by_colab(link: str, height: int) -> bool:
    url, port = urlsplit(link), loopback_port(link)
    if port is None:
        return False
    try:
        output = importlib.import_module("google.colab.output")
    except ImportError:
        return False
    output.serve_kernel_port_as_iframe(port, path=f"{url.path}?{url.query}", height=str(height))
    return True


def _show_in_a_frame(link: str, height: int) -> None:
    address = escape(link)
    html = (
        f'<iframe src="{address}" title="stagecache" width="100%" height="{height:d}" '
        f'style="border:0"></iframe><p><a href="{address}" target="_blank">Open in a tab</a>'
    )
    if port := loopback_port(link):
        html += f". If the kernel runs on another machine, forward its port {port} first."
    bundle = {"text/html": f"{html}</p>", "text/plain": link}
    importlib.import_module("IPython.display").display(bundle, raw=True, display_id=True)
