"""Runs a script, and resets the process's connections to hetlink's ports.

That is every second, unless CUT_EVERY has other seconds.
"""

import ctypes
import os
import runpy
import socket
import sys
import threading
import time

FIRST, LAST = map(int, os.environ["HETLINK_PORTS"].split("-"))
LIBC = ctypes.CDLL(None)


def reset(descriptor):
    copy = os.dup(descriptor)
    try:
        connection = socket.socket(fileno=copy)
    except OSError:
        os.close(copy)
        raise
    with connection:
        if connection.family in (socket.AF_INET, socket.AF_INET6):
            ports = connection.getsockname()[1], connection.getpeername()[1]
            if any(FIRST <= port <= LAST for port in ports):
                LIBC.connect(copy, bytes(16), 16)  # to AF_UNSPEC


def cut():
    while True:
        time.sleep(float(os.environ.get("CUT_EVERY", "1")))
        for name in os.listdir("/proc/self/fd"):
            try:
                if os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                    reset(int(name))
            except OSError:  # it listens, or has just been closed
                continue


threading.Thread(target=cut, daemon=True).start()
sys.argv.pop(0)
runpy.run_path(os.path.join(os.path.dirname(__file__), sys.argv[0]), run_name="__main__")
