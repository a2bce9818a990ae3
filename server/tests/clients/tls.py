"""The client's side of the tests of -Z. The second argument names the part to run."""

import ssl
import sys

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


def name() -> None:
    certificate = connect(context()).getpeercert() or {}
    print(certificate["subject"][0][0][1])


{"traffic": traffic, "handshakes": handshakes, "name": name}[sys.argv[2]]()
