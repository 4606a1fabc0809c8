#!/usr/bin/env python3
"""lossy-link.py NAMESPACE NAMESPACE: joins them by a link that delays packets and loses some.

Each network namespace gets a device named eth0. This process carries the packets, since many
kernels lack netem. It needs root, and a network namespace of its own.
"""

import collections
import fcntl
import os
import random
import select
import struct
import subprocess
import sys
import time

DELAY_SECONDS = 0.0002
LOSS = 0.01

TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x0001, 0x1000


def open_end(namespace: str) -> int:
    end = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(end, TUNSETIFF, struct.pack("16sH22x", b"eth0", IFF_TUN | IFF_NO_PI))
    subprocess.run(["ip", "link", "set", "eth0", "mtu", "9000", "netns", namespace], check=True)
    return end


def main() -> None:
    first, second = map(open_end, sys.argv[1:])
    other = {first: second, second: first}
    in_flight: collections.deque[tuple[float, int, bytes]] = collections.deque()
    dice = random.Random(1)
    while True:
        wait = max(in_flight[0][0] - time.monotonic(), 0) if in_flight else None
        for end in select.select(list(other), [], [], wait)[0]:
            packet = os.read(end, 65536)
            if dice.random() >= LOSS:
                in_flight.append((time.monotonic() + DELAY_SECONDS, other[end], packet))
        while in_flight and in_flight[0][0] <= time.monotonic():
            _, end, packet = in_flight.popleft()
            try:
                os.write(end, packet)
            except OSError:
                pass  # That end is down, so the packet is lost.


if __name__ == "__main__":
    main()
