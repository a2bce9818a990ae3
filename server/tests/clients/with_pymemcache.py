"""pymemcache, which speaks the text protocol."""

from pymemcache import serde
from pymemcache.client.base import Client

from common import HOST, LARGE, LONG_AGO, MANY, PORT, TIMEOUT_S, expect

cache = Client((HOST, PORT), serde=serde.pickle_serde, default_noreply=False, timeout=TIMEOUT_S)
expect(cache.version()[:4], b"1.6.")

expect(cache.get("key"), None)
expect(cache.replace("key", b"b"), False)
expect(cache.add("key", b"b"), True)
expect(cache.add("key", b"x"), False)
expect(cache.append("key", b"c"), True)
expect(cache.prepend("key", b"a"), True)
expect(cache.get("key"), b"abc")

# The flags say how to decode it.
expect(cache.set("object", {"list": [1, 2]}), True)
expect(cache.get("object"), {"list": [1, 2]})

cache.set_many(MANY, noreply=True)
expect(cache.get_many(["absent", *MANY]), MANY)

_, token = cache.gets("key")
expect(cache.cas("key", b"first", token), True)
expect(cache.cas("key", b"second", token), False)
expect(cache.cas("absent", b"second", token), None)
expect(cache.get("key"), b"first")

expect(cache.incr("count", 1), None)
expect(cache.set("count", b"10"), True)
expect(cache.incr("count", 5), 15)
expect(cache.decr("count", 20), 0)

expect(cache.touch("absent", 100), False)
expect(cache.touch("count", LONG_AGO), True)
expect(cache.get("count"), None)

expect(cache.delete("key"), True)
expect(cache.delete("key"), False)
expect(cache.get("key"), None)

expect(cache.set("large", LARGE), True)
expect(cache.get("large"), LARGE)

expect(cache.stats()[b"cas_badval"], 1)
expect(cache.flush_all(), True)
expect(cache.get("object"), None)
expect(cache.set("finished", b"yes"), True)
