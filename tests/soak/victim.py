"""A client that holds something of every kind, and works until it is killed."""

import itertools
import sys

from clsched_client import sync

if __name__ == "__main__":
    address, name = sys.argv[1:]
    client = sync.connect(address)
    shared = client.shared_array((1500, 1000), "u1")
    tensor, named = client.put(shared), client.zeros(shared.shape, "u1", name=name)
    held = client.snapshot(name), client.open("huge.npy")
    reads = [tensor.T.submit(priority="low") for _ in range(20)] + [tensor.submit(out=shared)]
    print(flush=True)
    for number in itertools.count():
        named[...].write(shared + number % 256)
        client.put(named.read(), priority="low")
