"""Runs `axiowl relay-session` behind a bad carrier: after the hellos, frames are lost, repeated and overtaken."""

import os
import random
import subprocess
import sys
import threading


def spoil(source, sink):
    late = []
    for number, line in enumerate(source):
        luck = random.random() if number and not line.startswith(b'{"error"') else 1
        if luck < 0.03:
            late.append(line)
        elif luck > 0.04:
            sink.write(line * (2 if luck < 0.1 else 1))
        if late and random.random() < 0.2:
            sink.write(late.pop(0))
        sink.flush()
    sink.close()


if __name__ == "__main__":
    relay = subprocess.Popen(["axiowl", "relay-session"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    threading.Thread(target=spoil, args=(sys.stdin.buffer, relay.stdin), daemon=True).start()
    spoil(relay.stdout, sys.stdout.buffer)
    os._exit(0)
