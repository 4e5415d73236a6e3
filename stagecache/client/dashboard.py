"""The link that signs a browser in, and the dashboard in a notebook cell.

Whatever a cell shows is saved with the notebook, so no token is ever shown there.
"""

from __future__ import annotations

import contextlib
import importlib
import ipaddress
import os
import sys
from dataclasses import dataclass
from html import escape
from urllib.parse import urlencode, urlsplit

from stagecache.client.daemon import Daemon, connect
from stagecache.client.progress import in_notebook, say
from stagecache.client.requests import colab_module
from stagecache.core.inventory import Status

_SECONDS_TO_LOAD = 20


@dataclass
class _Ticket:
    token: str


@dataclass
class _Code:
    code: str


def dashboard(height: int = 720) -> str | None:
    """In a notebook, show the dashboard in the cell. Elsewhere, return a link that signs in.

    The link holds a token that acts as you. The cell's output does not.
    """
    daemon = connect()
    if not in_notebook():
        return dashboard_link(daemon)
    if is_headless():
        _show(_address(daemon), height)
    else:
        _show_signed_in(daemon, height)
    return None


def dashboard_link(daemon: Daemon) -> str:
    """It signs a browser in, unless it may end up in a notebook."""
    address = _address(daemon)
    if started_by_notebook():
        say(
            "This link does not sign in, since the notebook would save its token. Call "
            "stagecache.dashboard() in a cell, or run `stagecache dashboard` in a terminal."
        )
        return address
    if daemon.is_local:
        token: str | None = daemon.call(_Ticket, "POST", "/private/tickets").token
    else:
        token = daemon.settings.token
    return f"{address}?{urlencode({'token': token})}"


def loopback_port(link: str) -> int | None:
    """The port, if a browser on another machine needs it forwarded."""
    url = urlsplit(link)
    with contextlib.suppress(ValueError):
        if url.hostname == "localhost" or ipaddress.ip_address(url.hostname or "").is_loopback:
            return url.port
    return None


def _address(daemon: Daemon) -> str:
    # Asked of a remote daemon too, so that a wrong address or token is told here.
    status = daemon.call(Status, "GET", "/v1/status")
    return f"{(daemon.settings.url or status.url).rstrip('/')}/"


def _show_signed_in(daemon: Daemon, height: int) -> None:
    """The frame gets a code that works once. Used or not, it has ended when this returns."""
    address = _address(daemon)
    code = daemon.call(_Code, "POST", "/sign-in/codes").code
    route = f"/sign-in/codes/{code}"
    try:
        _show(f"{address}?code={code}", height)
        used = daemon.call(dict, "DELETE", f"{route}?wait={_SECONDS_TO_LOAD}")["used"]
    except KeyboardInterrupt:
        daemon.call(dict, "DELETE", route)
        raise
    if not used:
        say(
            f"No browser loaded the dashboard in {_SECONDS_TO_LOAD} seconds, so it is not signed "
            "in. Run the cell again while it is in view."
        )


def _show(link: str, height: int) -> None:
    if not _shown_by_colab(link, height):
        _show_in_a_frame(link, height)


def _shown_by_colab(link: str, height: int) -> bool:
    url, port = urlsplit(link), loopback_port(link)
    if port is None or not (output := colab_module("output")):
        return False
    output.serve_kernel_port_as_iframe(port, path=f"{url.path}?{url.query}", height=str(height))
    return True


def _show_in_a_frame(link: str, height: int) -> None:
    html = (
        f'<iframe src="{escape(link)}" title="stagecache" width="100%" height="{height:d}" '
        'style="border:0"></iframe>'
    )
    if port := loopback_port(link):
        html += f"<p>If the kernel runs on another machine, forward its port {port} first.</p>"
    bundle = {"text/html": html, "text/plain": link.partition("?")[0]}
    importlib.import_module("IPython.display").display(bundle, raw=True, display_id=True)


def is_headless() -> bool:
    """In a notebook: whether nbconvert, papermill or the like runs it, which take no input."""
    request = sys.modules["IPython"].get_ipython().parent_header
    return not request.get("content", {}).get("allow_stdin", True)


def started_by_notebook() -> bool:
    """As by `!command` in a cell. Jupyter marks its kernels; other editors start them unmarked."""
    import psutil

    if "JPY_PARENT_PID" in os.environ:
        return True
    with contextlib.suppress(psutil.Error):
        return any("ipykernel_launcher" in each.cmdline() for each in psutil.Process().parents())
    return False
