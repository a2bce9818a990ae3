# twemproxy in front of three nodes, with each key on one of them. See docs/fleet.md.
windrow:
  listen: 127.0.0.1:22121
  distribution: ketama
  hash: fnv1a_64
  # Milliseconds. A node that is recovering accepts connections and answers nothing.
  timeout: 1000
  tcpkeepalive: true
  # With more than one, a client's pipelined changes could overtake each other.
  server_connections: 1
  # Requests for a dead node's keys fail. With `true` they go to the other nodes, and the node
  # catches up when it returns. A few of their copies may then be served again at its next outage.
  # Keep server_retry_timeout under two minutes, which is how long a node looks out for late clients.
  auto_eject_hosts: false
  # Keys are placed by the names, so a node that moves to another address keeps its keys.
  servers:
    - 192.0.2.1:11211:1 node-1
    - 192.0.2.2:11211:1 node-2
    - 192.0.2.3:11211:1 node-3
