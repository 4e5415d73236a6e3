"""Looking for a secret everywhere that a user or an operator can read."""

import json


def places_holding(secret, node, *results):
    """Search finished commands' output, the daemon's replies, and every file under the root."""
    texts = {}
    for number, result in enumerate(results):
        texts[f"output of command {number}"] = result.stdout + result.stderr
    for route in "/v1/stagings", "/v1/datasets", "/v1/leases":
        status, reply = node.rest("GET", route)
        assert status == 200
        texts[route] = json.dumps(reply)
    for path in node.root.rglob("*"):
        texts[str(path)] = path.name + (path.read_text("latin-1") if path.is_file() else "")
    return [place for place, text in texts.items() if secret in text]
