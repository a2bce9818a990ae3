-- memcached's built-in proxy in front of three nodes, each with a copy of every key:
--   memcached -l 127.0.0.1 -p 22122 -o proxy_config=routelib,proxy_arg=proxy.lua
-- See docs/fleet.md.

settings {
    -- Seconds. A node that is recovering accepts connections and answers nothing.
    backend_connect_timeout = 1,
    backend_read_timeout = 1,
    backend_retry_waittime = 1,
    tcp_keepalive = true,
}

-- Each pool is one copy. To hold more than a node can, give each pool several nodes.
pools {
    set_copies = {
        { backends = { "192.0.2.1:11211" } },
        { backends = { "192.0.2.2:11211" } },
        { backends = { "192.0.2.3:11211" } },
    },
}

-- A miss is final. Asking on could find a copy that a delete has not reached.
local function first_that_answers()
    return route_failover { children = "set_copies", miss = false }
end

-- The reply is an error unless every copy has answered.
local function every_copy()
    return route_allsync { children = "set_copies" }
end

-- Other commands are refused: their outcome depends on what a node holds, so copies would differ.
routes {
    cmap = {
        get = first_that_answers(),
        set = every_copy(),
        delete = every_copy(),
        touch = every_copy(),
    },
}
