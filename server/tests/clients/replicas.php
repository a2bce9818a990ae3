<?php
// Carries out a request for each line of its input, and prints each result as JSON.
// Arguments: `class` and a copy of deploy/ReplicatedCache.php, or `built-in` and each HOST:PORT.

declare(strict_types=1);

if ($argv[1] === 'class') {
    require $argv[2];
    $cache = new ReplicatedCache();
} else {
    $cache = new Memcached();
    $cache->setOptions([
        Memcached::OPT_BINARY_PROTOCOL => true,
        Memcached::OPT_LIBKETAMA_COMPATIBLE => true,
        Memcached::OPT_NUMBER_OF_REPLICAS => 1,
        Memcached::OPT_TCP_NODELAY => true,
        Memcached::OPT_CONNECT_TIMEOUT => 60_000,
        Memcached::OPT_POLL_TIMEOUT => 60_000,
    ]);
    foreach (array_slice($argv, 2) as $address) {
        [$host, $port] = explode(':', $address);
        $cache->addServer($host, (int) $port);
    }
}

while (($line = fgets(STDIN)) !== false) {
    $words = explode(' ', rtrim($line));
    echo json_encode($cache->{$words[0]}(...array_slice($words, 1))), "\n";
}
