"""Django's cache with django-elastipymemcache, which finds its nodes by `config get cluster`.

Arguments: one node's HOST:PORT. For each line of its input it waits until it knows just the nodes
that the line lists after a name, stores and reads back the keys NAME:0 to NAME:99, and says `done`.
"""

import sys
import time

from django.conf import settings
from django.core.cache import caches

PATIENCE_S = 60

settings.configure(
    CACHES={
        "default": {
            "BACKEND": "django_elastipymemcache.backend.ElastiPymemcache",
            "LOCATION": sys.argv[1],
            "OPTIONS": {"discovery_interval": 0.05, "timeout": PATIENCE_S},
        }
    }
)
cache = caches["default"]


def known_nodes() -> set[str]:
    # Only a request makes the client ask for the list again.
    cache.get("absent")
    return set(cache._cache.clients)


for line in sys.stdin:
    name, *nodes = line.split()
    deadline = time.monotonic() + PATIENCE_S
    while (known := known_nodes()) != set(nodes):
        assert time.monotonic() < deadline, f"wanted {nodes}, found {known}"
        time.sleep(0.01)
    values = {f"{name}:{n}": f"value {n}" for n in range(100)}
    assert cache.set_many(values) == []
    assert cache.get_many(values) == values
    print("done", flush=True)
