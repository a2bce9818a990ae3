"""meta-memcache, which speaks the meta protocol."""

from meta_memcache import (
    CacheClient,
    Key,
    LeasePolicy,
    RecachePolicy,
    RequestFlags,
    ServerAddress,
    SetMode,
    StalePolicy,
    connection_pool_factory_builder,
)

from common import HOST, LARGE, LONG_AGO, MANY, PORT, TIMEOUT_S, expect

TTL_S = 1000

pools = connection_pool_factory_builder(connection_timeout=TIMEOUT_S, recv_timeout=TIMEOUT_S)
cache = CacheClient.cache_client_from_servers([ServerAddress(HOST, PORT)], pools)

expect(cache.get("key"), None)
expect(cache.set("key", b"b", TTL_S, set_mode=SetMode.REPLACE), False)
expect(cache.set("key", b"b", TTL_S, set_mode=SetMode.ADD), True)
expect(cache.set("key", b"x", TTL_S, set_mode=SetMode.ADD), False)
expect(cache.set("key", b"c", TTL_S, set_mode=SetMode.APPEND), True)
expect(cache.set("key", b"a", TTL_S, set_mode=SetMode.PREPEND), True)
expect(cache.get("key"), b"abc")

# The flags say how to decode it, and the key travels in base64.
expect(cache.set("an öbject", {"list": [1, 2]}, TTL_S), True)
expect(cache.get("an öbject"), {"list": [1, 2]})

for key, value in MANY.items():
    cache.set(key, value, TTL_S, no_reply=True)
found = cache.multi_get(["absent", *MANY])
expect({key.key: value for key, value in found.items()}, {"absent": None, **MANY})

# This client gives no token for a CAS of more than 32 bits.
_, token = cache.get_cas("key")
expect(token is None, False)
expect(cache.set("key", b"first", TTL_S, cas_token=token), True)
expect(cache.set("key", b"second", TTL_S, cas_token=token), False)
expect(cache.delete("key", cas_token=token), False)
expect(cache.get("key"), b"first")

expect(cache.delta_and_get("count", 1), None)
expect(cache.delta_initialize_and_get("count", 1, initial_value=10, initial_ttl=TTL_S), 10)
expect(cache.delta_and_get("count", 5), 15)
expect(cache.delta_and_get("count", -20), 0)

expect(cache.touch("absent", TTL_S), False)
expect(cache.touch("count", LONG_AGO), True)
expect(cache.get("count"), None)

expect(cache.delete("key"), True)
expect(cache.delete("key"), False)
expect(cache.get("key"), None)

expect(cache.set("large", LARGE, TTL_S), True)
expect(cache.get("large"), LARGE)

# The first to miss wins the lease. The next is told to wait, and then finds what the winner stored.
lease = LeasePolicy(ttl=TTL_S, miss_retries=2)
value, token = cache.get_or_lease_cas("leased", lease)
expect(value, None)


def fill_as_winner(_wait_s: float) -> None:
    expect(cache.set("leased", b"filled", TTL_S, cas_token=token), True)


expect(cache.get_or_lease("leased", lease, lease_wait_fn=fill_as_winner), b"filled")

# Near its expiry, one reader is told to fetch it anew, and the others are served meanwhile.
recache = RecachePolicy(ttl=2 * TTL_S)
expect(cache.get("leased", recache_policy=RecachePolicy(ttl=1)), b"filled")
expect(cache.get("leased", recache_policy=recache), None)
expect(cache.get("leased", recache_policy=recache), b"filled")

# Likewise once it is marked stale, until it is stored again.
expect(cache.set("leased", b"old", TTL_S), True)
expect(cache.delete("leased", stale_policy=StalePolicy(mark_stale_on_deletion_ttl=TTL_S)), True)
expect(cache.get("leased"), None)
expect(cache.get("leased"), b"old")
expect(cache.meta_get(Key("leased"), RequestFlags(return_value=True)).flags.stale, True)
expect(cache.set("leased", b"new", TTL_S), True)
expect(cache.meta_get(Key("leased"), RequestFlags(return_value=True)).flags.stale, False)
expect(cache.get("leased"), b"new")

expect(cache.set("finished", b"yes", TTL_S), True)
