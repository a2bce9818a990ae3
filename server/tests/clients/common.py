"""What the Python programs share. Each takes the server's port as its first argument."""

import random
import sys

HOST = "127.0.0.1"
PORT = int(sys.argv[1])
TIMEOUT_S = 60
# Random, so that no client's compression brings it down to a single record.
LARGE = random.Random(1).randbytes(700_000)
MANY = {f"many:{n}": f"value {n}".encode() for n in range(200)}
# memcached reads this expiry as a time in 1970, which ends an item without any waiting.
LONG_AGO = 30 * 24 * 3600 + 1


def expect(found: object, wanted: object) -> None:
    if found != wanted:
        raise AssertionError(f"wanted {wanted!r:.200}, found {found!r:.200}")
