"""TLS connections, with the certificates that are in the current folder."""

import socket
import ssl

from common import HOST, PORT, TIMEOUT_S


def context(own: str | None = None) -> ssl.SSLContext:
    made = ssl.create_default_context(cafile="ca.pem")
    if own:
        made.load_cert_chain(f"{own}.pem", f"{own}.key")
    return made


def connect(tls: ssl.SSLContext) -> ssl.SSLSocket:
    return tls.wrap_socket(socket.create_connection((HOST, PORT), TIMEOUT_S), server_hostname=HOST)


def exchange(stream: ssl.SSLSocket, requests: bytes) -> bytes:
    """All the replies to some text requests."""
    stream.sendall(requests + b"mn\r\n")
    replies = bytearray()
    while not replies.endswith((b"MN\r\n", b"unauthenticated\r\n")):
        piece = stream.recv(1 << 16)
        if not piece:
            raise ConnectionError("the server has hung up")
        replies += piece
    return bytes(replies).removesuffix(b"MN\r\n")
