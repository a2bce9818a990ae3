"""The recipes of docs/clients.md for Python.

The arguments are the server's port, a tunnel's port, and the password of the tenant `shop`.
"""

import sys

import bmemcached
from django.conf import settings
from django.core.cache import caches
from pymemcache import Client

from common import HOST, PORT, expect
from secure import context

TUNNEL_PORT, PASSWORD = sys.argv[2:4]

with_password = Client((HOST, PORT), tls_context=context(), default_noreply=False)
expect(with_password.set("auth", f"shop {PASSWORD}"), True)
expect(with_password.set("shared", b"value"), True)
expect(Client((HOST, PORT), tls_context=context("alice")).get("shared"), b"value")
binary = bmemcached.Client(f"{HOST}:{PORT}", "shop", PASSWORD, tls_context=context())
expect(binary.set("binary", "value"), True)
expect(bmemcached.Client(f"{HOST}:{PORT}", tls_context=context("alice")).get("binary"), "value")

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
    }
)
for name in settings.CACHES:
    caches[name].set(name, {"user": 7})
    # Django closes its connections after each request.
    caches[name].close()
    expect(caches[name].get(name), {"user": 7})
