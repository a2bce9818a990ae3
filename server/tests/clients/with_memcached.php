<?php
// PHP's memcached extension, over libmemcached. Arguments: the port, and `text` or `binary`.

declare(strict_types=1);

// memcached reads this expiry as a time in 1970, which ends an item without any waiting.
const LONG_AGO = 30 * 24 * 3600 + 1;

function expect(mixed $found, mixed $wanted): void
{
    global $cache;
    if ($found !== $wanted) {
        throw new Exception(sprintf(
            'wanted %.200s, found %.200s (%s)',
            var_export($wanted, true),
            var_export($found, true),
            $cache->getResultMessage(),
        ));
    }
}

// The extension returns false for a broken connection too, so the reason is what counts.
function refused(mixed $found, int ...$reasons): void
{
    global $cache;
    expect($found, false);
    expect(in_array($cache->getResultCode(), $reasons, true), true);
}

$binary = $argv[2] === 'binary';
$cache = new Memcached();
$cache->setOptions([
    Memcached::OPT_BINARY_PROTOCOL => $binary,
    Memcached::OPT_COMPRESSION => false,
    Memcached::OPT_TCP_NODELAY => true,
    Memcached::OPT_POLL_TIMEOUT => 60_000,
]);
$cache->addServer('127.0.0.1', (int) $argv[1]);
expect(substr(current($cache->getVersion()), 0, 4), '1.6.');

refused($cache->get('key'), Memcached::RES_NOTFOUND);
refused($cache->replace('key', 'b'), $binary ? Memcached::RES_NOTFOUND : Memcached::RES_NOTSTORED);
expect($cache->add('key', 'b'), true);
refused($cache->add('key', 'x'), Memcached::RES_DATA_EXISTS, Memcached::RES_NOTSTORED);
expect($cache->append('key', 'c'), true);
expect($cache->prepend('key', 'a'), true);
expect($cache->get('key'), 'abc');

// The flags say how to decode it.
expect($cache->set('object', ['list' => [1, 2]]), true);
expect($cache->get('object'), ['list' => [1, 2]]);

$many = [];
foreach (range(0, 199) as $n) {
    $many["many:$n"] = "value $n";
}
expect($cache->setMulti($many), true);
expect($cache->getMulti(['absent', ...array_keys($many)]), $many);

$token = $cache->get('key', null, Memcached::GET_EXTENDED)['cas'];
expect($cache->cas($token, 'key', 'first'), true);
refused($cache->cas($token, 'key', 'second'), Memcached::RES_DATA_EXISTS);
refused($cache->cas($token, 'absent', 'second'), Memcached::RES_NOTFOUND);
expect($cache->get('key'), 'first');

refused($cache->increment('count'), Memcached::RES_NOTFOUND);
if ($binary) {
    expect($cache->increment('count', 1, 10), 10);
} else {
    expect($cache->set('count', 10), true);
}
expect($cache->increment('count', 5), 15);
expect($cache->decrement('count', 20), 0);

refused($cache->touch('absent', 100), Memcached::RES_NOTFOUND);
expect($cache->touch('count', LONG_AGO), true);
refused($cache->get('count'), Memcached::RES_NOTFOUND);

expect($cache->delete('key'), true);
refused($cache->delete('key'), Memcached::RES_NOTFOUND);
refused($cache->get('key'), Memcached::RES_NOTFOUND);

$large = random_bytes(700_000);
expect($cache->set('large', $large), true);
expect($cache->get('large'), $large);
refused($cache->set('large', $large . $large), Memcached::RES_E2BIG);

expect(current($cache->getStats())['cas_badval'], 1);
expect($cache->flush(), true);
refused($cache->get('object'), Memcached::RES_NOTFOUND);
expect($cache->set('finished', 'yes'), true);
