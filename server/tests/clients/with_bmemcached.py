"""python-binary-memcached, which speaks the binary protocol."""

from bmemcached import Client

from common import HOST, LARGE, LONG_AGO, MANY, PORT, TIMEOUT_S, expect

address = f"{HOST}:{PORT}"
cache = Client([address], socket_timeout=TIMEOUT_S)

expect(cache.get("key"), None)
expect(cache.replace("key", b"a"), False)
expect(cache.add("key", b"a"), True)
expect(cache.add("key", b"x"), False)
expect(cache.replace("key", b"b"), True)
expect(cache.get("key"), b"b")

# The flags say how to decode it.
expect(cache.set("object", {"list": [1, 2]}), True)
expect(cache.get("object"), {"list": [1, 2]})

# These send quiet commands, and one that is answered after them.
expect(cache.set_multi(MANY), [])
expect(cache.get_multi(["absent", *MANY]), MANY)
expect(cache.delete_multi(list(MANY)), True)
expect(cache.get_multi(list(MANY)), {})

_, token = cache.gets("key")
expect(cache.cas("key", b"first", token), True)
expect(cache.cas("key", b"second", token), False)
expect(cache.delete("key", cas=token), False)
expect(cache.get("key"), b"first")

expect(cache.incr("count", 1, default=10), 10)
expect(cache.incr("count", 5), 15)
expect(cache.decr("count", 20), 0)

# This client has no touch.
expect(cache.set("count", 1, time=LONG_AGO), True)
expect(cache.get("count"), None)

expect(cache.delete("key"), True)
expect(cache.get("key"), None)

expect(cache.set("large", LARGE), True)
expect(cache.get("large"), LARGE)

expect(cache.stats()[address]["version"][:4], b"1.6.")
expect(cache.flush_all(), True)
expect(cache.get("object"), None)
expect(cache.set("finished", b"yes"), True)
