"""Each PE sends a row to the next, and then all add up what they received.

farput run -n 4 python examples/python/ring.py
"""

import farput
import numpy as np

with farput.start(timeout=60) as job:
    inbox = job.zeros(4, "float32")
    arrived = job.zeros(1, "uint64")

    row = np.full(4, job.pe + 1, "float32")
    job.put_signal(inbox, row, arrived, 1, (job.pe + 1) % job.size)
    job.wait_until(arrived, "==", 1)
    job.all_reduce(inbox)

    assert (np.asarray(inbox) == job.size * (job.size + 1) / 2).all()
    if job.pe == 0:
        print(f"{job.size} PEs: verified")
