"""The image's health check. Over the socket it works whatever `listen` and TLS are set to."""

import http.client
import os
import socket
import sys

os.chdir(os.environ["STAGECACHE_ROOT"])
connection = http.client.HTTPConnection("localhost")
connection.sock = socket.socket(socket.AF_UNIX)
try:
    connection.sock.connect("daemon.sock")
    connection.request("GET", "/healthz")
    status = connection.getresponse().status
except OSError as error:
    sys.exit(f"The daemon does not answer: {error}")
sys.exit(0 if status == 200 else f"The daemon answers {status}.")
