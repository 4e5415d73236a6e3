"""The variables that programs run with.

Nothing is inherited, so that the user's own profiles, proxies and settings play no part.
"""

import shlex
from collections.abc import Mapping
from pathlib import Path

from benchmarks.programs import SEARCH_PATH

Env = Mapping[str, str]


def reaching(url: str) -> dict[str, str]:
    """For an origin that checks no signature. Clients sign all the same, and pay for it."""
    return {
        "AWS_ENDPOINT_URL": url,
        "AWS_ACCESS_KEY_ID": "benchmark",
        "AWS_SECRET_ACCESS_KEY": "benchmark-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def at_home(folder: Path, origin: Env) -> dict[str, str]:
    return {**origin, "PATH": SEARCH_PATH, "HOME": str(folder), "LANG": "C.UTF-8"}


def for_s5cmd(env: Env) -> dict[str, str]:
    return {**env, "S3_ENDPOINT_URL": env["AWS_ENDPOINT_URL"]}


def for_rclone(env: Env) -> dict[str, str]:
    own = {
        **env,
        "RCLONE_S3_PROVIDER": "Minio",
        "RCLONE_S3_ENV_AUTH": "true",
        "RCLONE_S3_ENDPOINT": env["AWS_ENDPOINT_URL"],
    }
    # rclone refuses to start with AWS_CA_BUNDLE set.
    if authority := own.pop("AWS_CA_BUNDLE", None):
        own["RCLONE_CA_CERT"] = authority
    return own


def exports(env: Env) -> str:
    return "\n".join(f"export {name}={shlex.quote(value)}" for name, value in env.items())
