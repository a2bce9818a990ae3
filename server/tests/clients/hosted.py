"""The recipes of docs/clients.md for Python.

The arguments are the server's port, the ports of a tunnel with a certificate and of one without,
and the password of the tenant `shop`.
"""

import os
import socket
import sys
import sysconfig

import bmemcached
from django.conf import settings
from django.core.cache import caches
from meta_memcache import CacheClient, ConnectionPool, ServerAddress
from pymemcache import Client

from common import HOST, PORT, expect
from secure import context

TUNNEL_PORT, ANONYMOUS_PORT, PASSWORD = sys.argv[2:5]

with_password = Client((HOST, PORT), tls_context=context(), default_noreply=False)
expect(with_password.set("auth", f"shop {PASSWORD}"), True)
expect(with_password.set("shared", b"value"), True)
expect(Client((HOST, PORT), tls_context=context("alice")).get("shared"), b"value")
binary = bmemcached.Client(f"{HOST}:{PORT}", "shop", PASSWORD, tls_context=context())
expect(binary.set("binary", "value"), True)
expect(bmemcached.Client(f"{HOST}:{PORT}", tls_context=context("alice")).get("binary"), "value")


def logged_in() -> socket.socket:
    connection = socket.create_connection((HOST, int(ANONYMOUS_PORT)))
    login = f"shop {PASSWORD}"
    connection.sendall(f"set auth 0 0 {len(login)}\r\n{login}\r\n".encode())
    expect(connection.recv(8), b"STORED\r\n")
    return connection


meta = CacheClient.cache_client_from_servers(
    [ServerAddress(HOST, int(ANONYMOUS_PORT))],
    lambda address: ConnectionPool(str(address), logged_in, initial_pool_size=1, max_pool_size=1),
)
expect(meta.set("meta", b"value", 100), True)
expect(meta.get("meta"), b"value")

os.environ["SASL_PATH"] = f"/usr/lib/{sysconfig.get_config_var('MULTIARCH')}/sasl2"
settings.configure(
    CACHES={
        "default": {
            "BACKEND": "django.core.cache.backends.memcached.PyMemcacheCache",
            "LOCATION": f"{HOST}:{PORT}",
            "OPTIONS": {"tls_context": context("alice")},
        },
        "pylibmc": {
            "BACKEND": "django.core.cache.backends.memcached.PyLibMCCache",
            "LOCATION": f"{HOST}:{TUNNEL_PORT}",
        },
        "sasl": {
            "BACKEND": "django.core.cache.backends.memcached.PyLibMCCache",
            "LOCATION": f"{HOST}:{ANONYMOUS_PORT}",
            "OPTIONS": {"binary": True, "username": "shop", "password": PASSWORD},
        },
    }
)
for name in settings.CACHES:
    caches[name].set(name, {"user": 7})
    # Django closes its connections after each request.
    caches[name].close()
    expect(caches[name].get(name), {"user": 7})
