<?php
// Two copies of each key on a ketama ring, with PHP's memcached extension. See docs/fleet.md.

declare(strict_types=1);

/**
 * A key is on its node of libmemcached's ring, and on the next one of the list.
 *
 * Memcached::OPT_NUMBER_OF_REPLICAS places copies in the same way, but does not tell when one has
 * missed a change. With it, in libmemcached 1.1.4, a delete of an absent key also puts the
 * connection out of step, and later gets return other keys' values.
 */
final class ReplicatedCache
{
    /** Every client must have the same list, in the same order. */
    private const NODES = ['192.0.2.1:11211', '192.0.2.2:11211', '192.0.2.3:11211'];
    private const COPIES = 2;
    private const TIMEOUT_MS = 1000;
    /** How long a node that has failed is left alone. */
    private const RETRY_S = 1;

    /** It only places keys. It never connects, so it never ejects a node. */
    private Memcached $ring;
    /** @var list<Memcached> */
    private array $nodes = [];

    public function __construct()
    {
        $this->ring = new Memcached();
        $this->ring->setOption(Memcached::OPT_LIBKETAMA_COMPATIBLE, true);
        foreach (self::NODES as $address) {
            [$host, $port] = explode(':', $address);
            $this->ring->addServer($host, (int) $port);
            // The id keeps the connection from one web request to the next.
            $node = new Memcached(self::class . " $address");
            if ($node->isPristine()) {
                $node->setOptions([
                    Memcached::OPT_TCP_NODELAY => true,
                    Memcached::OPT_CONNECT_TIMEOUT => self::TIMEOUT_MS,
                    Memcached::OPT_POLL_TIMEOUT => self::TIMEOUT_MS,
                    Memcached::OPT_RETRY_TIMEOUT => self::RETRY_S,
                ]);
                $node->addServer($host, (int) $port);
            }
            $this->nodes[] = $node;
        }
    }

    /** Null for a miss, and when no copy can be reached. */
    public function get(string $key): mixed
    {
        foreach ($this->copies($key) as $node) {
            $value = $node->get($key);
            switch ($node->getResultCode()) {
                case Memcached::RES_SUCCESS:
                    return $value;
                // A miss is final. Asking on could find a copy that a delete has not reached.
                case Memcached::RES_NOTFOUND:
                    return null;
            }
        }
        return null;
    }

    /** False if a copy may still have the old value. Repeat the call until it is true. */
    public function set(string $key, mixed $value, int $expiry = 0): bool
    {
        return $this->change($key, fn (Memcached $node): bool => $node->set($key, $value, $expiry));
    }

    /** False if a copy may still have the key. Repeat the call until it is true. */
    public function delete(string $key): bool
    {
        return $this->change($key, fn (Memcached $node): bool =>
            $node->delete($key) || $node->getResultCode() === Memcached::RES_NOTFOUND);
    }

    /** Tries every copy, so that those which serve on have the change. */
    private function change(string $key, callable $apply): bool
    {
        return !in_array(false, array_map($apply, $this->copies($key)), true);
    }

    /** @return list<Memcached> */
    private function copies(string $key): array
    {
        $owner = $this->ring->getServerByKey($key)
            ?: throw new InvalidArgumentException('a key has 1 to 250 bytes, and no spaces');
        $first = array_search("{$owner['host']}:{$owner['port']}", self::NODES, true);
        return array_map(
            fn (int $step): Memcached => $this->nodes[($first + $step) % count($this->nodes)],
            range(0, self::COPIES - 1),
        );
    }
}
