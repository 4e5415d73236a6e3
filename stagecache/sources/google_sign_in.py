"""Google's application default credentials, found by google-auth."""

from __future__ import annotations

import functools
import os
import warnings
from typing import Any

from stagecache.errors import StagecacheError
from stagecache.sources.protocol import unreachable

SIGN_IN_HINT = (
    "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS "
    "to a service account's key file."
)


class GoogleSignIn:
    def __init__(self, scope: str, key_file: str | None) -> None:
        self._scope, self._key_file = scope, key_file
        self._credentials: Any = None
        self._searched = False

    def headers(self, rejected: bool) -> dict[str, str]:
        """What signs a request; nothing if the user has no credentials at all."""
        # google-auth reads these on import. Off Google's cloud its probe would take nine seconds.
        os.environ.setdefault("GCE_METADATA_TIMEOUT", "2")
        os.environ.setdefault("GCE_METADATA_DETECT_RETRIES", "2")
        from google.auth import exceptions
        from google.auth.transport.requests import Request

        if rejected or not self._searched:
            self._credentials, self._searched = self._search(), True
        if self._credentials is None:
            return {}
        headers: dict[str, str] = {}
        try:
            if not self._credentials.valid:
                self._credentials.refresh(functools.partial(Request(), timeout=10))
            self._credentials.apply(headers)
        except exceptions.GoogleAuthError as error:
            if error.retryable or isinstance(error, exceptions.TransportError):
                raise unreachable(f"Cannot reach Google's sign-in service: {error}") from None
            raise StagecacheError(
                "access_denied", f"Google refuses your credentials: {error.args[0]}", SIGN_IN_HINT
            ) from None
        return headers

    def _search(self) -> Any:
        import google.auth

        library: Any = google.auth
        named = self._key_file or os.environ.get("GOOGLE_APPLICATION_CREDENTIALS")
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                if named:
                    return library.load_credentials_from_file(named, scopes=[self._scope])[0]
                return library.default(scopes=[self._scope])[0]
        except (library.exceptions.DefaultCredentialsError, OSError, ValueError) as error:
            if not named and "were not found" in str(error):
                return None
            reason = error.args[0] if isinstance(error.args[0], str) else error
            raise StagecacheError(
                "credentials_missing", f"Cannot load Google credentials: {reason}", SIGN_IN_HINT
            ) from None
