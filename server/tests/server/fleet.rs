//! Several nodes behind a proxy, and behind a client that keeps replicas.
