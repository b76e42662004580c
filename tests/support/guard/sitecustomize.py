"""Refuses traffic beyond loopback. Tests put this folder on PYTHONPATH, so child interpreters load it too."""

import ipaddress
import os
import sys

REPORT_VARIABLE = "LOOPBACK_GUARD_REPORT"


def is_loopback(host):
    if isinstance(host, bytes):
        host = host.decode()
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host in (None, "", "localhost")


def refuse_beyond_loopback(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    if not is_loopback(host):
        # Recorded as well as raised, because clients swallow connection errors and retry.
        with open(os.environ[REPORT_VARIABLE], "a") as report:
            print(f"{event} {host}", file=report)
        raise ConnectionRefusedError(f"tests stay on loopback, not {host}")


if REPORT_VARIABLE in os.environ and __name__ == "sitecustomize":
    sys.addaudithook(refuse_beyond_loopback)
