"""One tenant tries every command on another's keys, over TLS, in all three protocols.

The arguments after the port are the part to run, and the victim's and the intruder's passwords.
Commands that no library here has a call for go over a library's own connection, or a plain one.
"""

import select
import socket
import struct
import sys
import threading

import bmemcached
from meta_memcache import CacheClient, ConnectionPool, Key, ServerAddress, SetMode
from pymemcache.client.base import Client

from common import HOST, LARGE, PORT, TIMEOUT_S, expect
from secure import connect, context, exchange

PASSWORDS = {"victim": sys.argv[3], "intruder": sys.argv[4]}
ITEMS = {"secret": b"the victim's", "number": b"41", "large": LARGE}


def text_client(tenant: str) -> Client:
    client = Client((HOST, PORT), timeout=TIMEOUT_S, default_noreply=False, tls_context=context())
    expect(client.set("auth", f"{tenant} {PASSWORDS[tenant]}"), True)
    return client


def check_victim() -> None:
    victim = text_client("victim")
    expect(victim.get_many([*ITEMS, "planted"]), ITEMS)
    expect(victim.stats()[b"curr_items"], len(ITEMS))
    expect(exchange(victim.sock, b"mg secret t\r\n"), b"HD t-1\r\n")


def fill() -> None:
    expect(text_client("victim").set_many(ITEMS), [])


def intrude_in_text(cas: bytes) -> None:
    client = text_client("intruder")
    for key in ITEMS:
        expect((client.get(key), client.gets(key)), (None, (None, None)))
        expect(exchange(client.sock, f"gat 1 {key}\r\ngats 1 {key}\r\n".encode()), b"END\r\n" * 2)
        changes = (client.replace, client.append, client.prepend)
        expect([change(key, b"x") for change in changes], [False] * 3)
        expect((client.incr(key, 1), client.decr(key, 1)), (None, None))
        expect((client.touch(key, 1), client.delete(key)), (False, False))
        expect(client.cas(key, b"x", cas), None)
    listings = b"lru_crawler metadump all\r\nlru_crawler mgdump all\r\nstats cachedump 1 0\r\n"
    expect(exchange(client.sock, listings), b"END\r\nEN\r\nEND\r\n")
    for group in (b"items", b"slabs", b"sizes", b"conns"):
        expect(exchange(client.sock, b"stats %s\r\n" % group), b"END\r\n")
    expect((client.stats()[b"curr_items"], client.stats()[b"bytes"]), (0, 0))
    for command in (b"shutdown", b"verbosity 9", b"refresh_certs"):
        expect(exchange(client.sock, command + b"\r\n"), b"CLIENT_ERROR permission denied\r\n")
    expect((client.add("secret", b"own"), client.set("planted", b"own")), (True, True))
    expect(client.set("large", LARGE[::-1]), True)
    expect(exchange(client.sock, b"lru_crawler mgdump all\r\n").count(b"mg "), 3)
    check_victim()
    expect((client.flush_all(delay=1), client.flush_all()), (True, True))
    expect(client.get("secret"), None)


def tunnel() -> socket.socket:
    """meta-memcache reads its descriptor itself, so it is given one end of a relay into TLS."""
    client = text_client("intruder")
    near, far = socket.socketpair()

    def relay() -> None:
        while True:
            source = select.select([far, client.sock], [], [])[0][0]
            piece = source.recv(1 << 16)
            if not piece:
                return
            (client.sock if source is far else far).sendall(piece)

    threading.Thread(target=relay, daemon=True).start()
    near.settimeout(TIMEOUT_S)
    return near


def intrude_in_meta(cas: bytes) -> None:
    def pool(address: ServerAddress) -> ConnectionPool:
        return ConnectionPool(str(address), tunnel, 1, 1)

    cache = CacheClient.cache_client_from_servers([ServerAddress(HOST, PORT)], pool)
    stream = text_client("intruder")
    for key in ITEMS:
        expect((cache.get(key), cache.get(key, touch_ttl=1)), (None, None))
        modes = (SetMode.REPLACE, SetMode.APPEND, SetMode.PREPEND)
        expect([cache.set(key, b"x", 1, set_mode=mode) for mode in modes], [False] * 3)
        expect(cache.set(key, b"x", 1, cas_token=int(cas)), False)
        expect((cache.delta(key, 1), cache.touch(key, 1), cache.delete(key)), (False,) * 3)
        requests = f"me {key}\r\nmd {key} I\r\nmd {key} x\r\nma {key} MD\r\n".encode()
        expect(exchange(stream.sock, requests), b"EN\r\n" + b"NF\r\n" * 3)
    expect(exchange(stream.sock, b"mg c2VjcmV0 b v\r\nmg number N9 v\r\n"), b"EN\r\nVA 0 W\r\n\r\n")
    expect(cache.set("secret", b"own", 100, set_mode=SetMode.ADD), True)
    expect(cache.get(Key("secret")), b"own")
    check_victim()
    expect(stream.flush_all(), True)


def intrude_in_binary(cas: bytes) -> None:
    password = PASSWORDS["intruder"]
    client = bmemcached.Client(f"{HOST}:{PORT}", "intruder", password, tls_context=context())
    expect(client.get_multi(list(ITEMS)), {})
    stream = next(iter(client.servers)).connection
    # The opcodes that have a key and must miss, by the length of their extras.
    opcodes = {
        0: (0x00, 0x0C, 0x04, 0x14, 0x0E, 0x19, 0x0F, 0x1A),
        4: (0x1C, 0x1D, 0x23),
        8: (0x03, 0x13),
        20: (0x05, 0x15, 0x06, 0x16),
    }
    for key in ITEMS:
        expect((client.get(key), client.gets(key)), (None, (None, None)))
        expect((client.replace(key, b"x"), client.cas(key, b"x", int(cas))), (False, False))
        for extras, group in opcodes.items():
            for opcode in group:
                expect(binary_status(stream, opcode, extras, key) in (0x01, 0x05), True)
        # The quiet reads say nothing, so the next reply is the no-op's.
        for opcode, extras in ((0x09, 0), (0x0D, 0), (0x1E, 4), (0x24, 4)):
            stream.sendall(binary_request(opcode, extras, key))
        expect(binary_status(stream, 0x0A, 0, ""), 0)
    expect(next(iter(client.stats().values()))["curr_items"], b"0")
    expect((client.add("secret", b"own"), client.set("planted", b"own")), (True, True))
    expect(client.set_multi({"large": b"own"}), [])
    expect(client.incr("number", 1, default=7), 7)
    check_victim()
    expect(client.flush_all(), True)


def binary_request(opcode: int, extras: int, key: str) -> bytes:
    body = b"\xff" * extras + key.encode()
    return struct.pack(">BBHBxxxI12x", 0x80, opcode, len(key), extras, len(body)) + body


def binary_status(stream: socket.socket, opcode: int, extras: int, key: str) -> int:
    stream.sendall(binary_request(opcode, extras, key))
    answered, status = struct.unpack_from(">xB4xH", stream.recv(1 << 16))
    expect(answered, opcode)
    return int(status)


def by_certificate(own: str) -> bytes:
    return exchange(connect(context(own)), b"mg secret v\r\n")


def intrude() -> None:
    _, cas = text_client("victim").gets("secret")
    for attempt in (intrude_in_text, intrude_in_meta, intrude_in_binary):
        attempt(cas)
        check_victim()
    expect(by_certificate("alice"), b"VA 12\r\nthe victim's\r\n")
    expect(by_certificate("bob").startswith(b"CLIENT_ERROR unauthenticated"), True)


def revoked() -> None:
    expect(by_certificate("alice").startswith(b"CLIENT_ERROR unauthenticated"), True)
    check_victim()


{"fill": fill, "intrude": intrude, "revoked": revoked}[sys.argv[2]]()
