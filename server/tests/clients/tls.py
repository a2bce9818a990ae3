"""The client's side of the tests of -Z. The second argument names the part to run."""

import contextlib
import socket
import ssl
import sys
import time

from pymemcache.client.base import Client

from common import HOST, LARGE, MANY, PORT, TIMEOUT_S, expect
from secure import connect, context, exchange


def traffic() -> None:
    for version in (ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3):
        tls = context()
        tls.maximum_version = version
        client = Client((HOST, PORT), timeout=TIMEOUT_S, default_noreply=False, tls_context=tls)
        for size in (0, 1, 16_383, 16_384, 65_537, len(LARGE)):
            expect(client.set("key", LARGE[:size]), True)
            expect(client.get("key"), LARGE[:size])
        expect(client.set_many(MANY), [])
        expect(client.get_many(list(MANY)), MANY)
        # A deep pipeline, whose replies outrun the client; and then a goodbye in good form.
        stream = connect(tls)
        expect(exchange(stream, b"get key\r\n" * 40).count(LARGE), 40)
        stream.suppress_ragged_eofs = False
        stream.sendall(b"quit\r\n")
        expect(stream.recv(1), b"")


def awkward() -> None:
    """Records that come in pieces, tiny records, and a close alert right behind the requests."""
    incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
    tls = context().wrap_bio(incoming, outgoing, server_hostname=HOST)
    stream = socket.create_connection((HOST, PORT), TIMEOUT_S)
    stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def flush(piece_bytes: int) -> None:
        while piece := outgoing.read(piece_bytes):
            stream.sendall(piece)
            time.sleep(0.0002)

    while not tls.version():
        try:
            tls.do_handshake()
        except ssl.SSLWantReadError:
            flush(7)
            incoming.write(stream.recv(1 << 16))
    value = LARGE[:70_000]
    request = b"set awkward 0 0 70000\r\n" + value + b"\r\n"
    for record_bytes, piece_bytes in ((1 << 14, 1000), (10, 5000)):
        for start in range(0, len(request), record_bytes):
            tls.write(request[start : start + record_bytes])
        flush(piece_bytes)
    tls.write(b"get awkward\r\n")
    with contextlib.suppress(ssl.SSLWantReadError):
        tls.unwrap()
    flush(1 << 16)
    while piece := stream.recv(1 << 16):
        incoming.write(piece)
    replies = b""
    with contextlib.suppress(ssl.SSLZeroReturnError):
        while piece := tls.read(1 << 16):
            replies += piece
    expect(replies, b"STORED\r\n" * 2 + b"VALUE awkward 0 70000\r\n" + value + b"\r\nEND\r\n")


def handshakes() -> None:
    old, narrow = context("alice"), context("alice")
    old.maximum_version = narrow.maximum_version = ssl.TLSVersion.TLSv1_2
    narrow.set_ciphers("ECDHE-ECDSA-AES128-GCM-SHA256")
    for tls in (context(), context("alice"), context("stranger"), old, narrow):
        try:
            expect(exchange(connect(tls), b"get absent\r\n"), b"END\r\n")
            print("yes", end=" ")
        except (ssl.SSLError, ConnectionError):
            print("no", end=" ")


def upgrade() -> None:
    """Finishes a request once standard input ends, by when the server is being upgraded."""
    idle, busy = connect(context()), connect(context())
    request = b"set slow 0 0 %d\r\n%b\r\n" % (len(LARGE), LARGE)
    busy.sendall(request[:200_000])
    expect(exchange(idle, b""), b"")
    print("half sent", flush=True)
    sys.stdin.read()
    busy.sendall(request[200_000:])
    expect([busy.recv(100), busy.recv(100), idle.recv(100)], [b"STORED\r\n", b"", b""])
    expect(exchange(connect(context()), b"get slow\r\n").count(LARGE), 1)


def name() -> None:
    certificate = connect(context()).getpeercert() or {}
    print(certificate["subject"][0][0][1])


PARTS = {part.__name__: part for part in (traffic, awkward, handshakes, upgrade, name)}
PARTS[sys.argv[2]]()
