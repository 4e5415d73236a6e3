#!/usr/bin/env bash
# Stages a dataset over the REST API and prints its path. Needs curl and jq.
#
#   DATA=$(stage_with_curl.sh s3://bucket/train '{"extract": true, "hold": "12h"}')
#
# With STAGECACHE_URL and STAGECACHE_TOKEN it uses that daemon. Otherwise it asks the stagecache
# command for the socket, which needs no token.
set -euo pipefail
[ $# -ge 1 ] || { echo "Usage: $0 SOURCE [OPTIONS_AS_JSON]" >&2; exit 2; }

if [ -n "${STAGECACHE_URL:-}" ]; then
  url=${STAGECACHE_URL%/} way=()
else
  socket=$(stagecache status --json | jq --raw-output .socket)
  url=http://localhost way=(--unix-socket "$socket")
fi

# Not --fail: a failure's body has the message. The token stays off the command line.
call() {
  curl --silent --show-error --noproxy '*' ${way[@]+"${way[@]}"} \
    --header @<(echo "Authorization: Bearer ${STAGECACHE_TOKEN:-}") "$url$1" "${@:2}"
}
field() { jq --raw-output "$1" <<<"$staging"; }

request=$(jq --null-input --arg source "$1" --argjson options "${2:-null}" '$options + {$source}')
staging=$(call /v1/stagings --data-binary @- <<<"$request")
while [ "$(field '.path == null and .error == null')" = true ]; do
  staging=$(call "/v1/stagings/$(field .id)?wait=30")
done

if [ "$(field .state)" != ready ]; then
  field '.error | "Error (\(.code)): \(.message)\n\(.hint)"' >&2
  exit 1
fi
field '.warnings[] | "Warning: \(.message)"' >&2
field .path
