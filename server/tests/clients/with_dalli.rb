# frozen_string_literal: true

# Dalli, which speaks the binary protocol. Its only argument is the port.

require 'dalli'

def expect(found, wanted)
  raise "wanted #{wanted.inspect[0, 200]}, found #{found.inspect[0, 200]}" unless found == wanted
end

# A store that succeeds returns the item's CAS. One that fails returns false or 0, by the version.
def stored(result, wanted: true)
  expect(result == true || (result.is_a?(Integer) && result.positive?), wanted)
end

address = "127.0.0.1:#{ARGV[0]}"
cache = Dalli::Client.new(address, socket_timeout: 60, compress: false)
expect(cache.version[address][0, 4], '1.6.')

expect(cache.get('key'), nil)
stored(cache.replace('key', 'b'), wanted: false)
stored(cache.add('key', 'b', 0, raw: true))
expect(cache.add('key', 'x'), false)
stored(cache.append('key', 'c'))
stored(cache.prepend('key', 'a'))
expect(cache.get('key'), 'abc')

# The flags say how to decode it.
stored(cache.set('an öbject', { list: [1, 2] }))
expect(cache.get('an öbject'), { list: [1, 2] })

many = (0...200).to_h { |n| ["many:#{n}", "value #{n}"] }
cache.multi { many.each { |key, value| cache.set(key, value) } }
expect(cache.get_multi('absent', *many.keys), many)

_, token = cache.get_cas('key')
stored(cache.set_cas('key', 'first', token))
expect(cache.set_cas('key', 'second', token), false)
expect(cache.delete_cas('key', token), false)
expect(cache.get('key'), 'first')

expect(cache.incr('count'), nil)
expect(cache.incr('count', 1, 0, 10), 10)
expect(cache.incr('count', 5), 15)
expect(cache.decr('count', 20), 0)

expect(cache.touch('absent', 100), nil)
expect(cache.gat('key', 100), 'first')
# Dalli cannot send an expiry in the past, so nothing here sees one take effect.
expect(cache.touch('key', 200), true)
expect(cache.get('key'), 'first')

expect(cache.delete('key'), true)
expect(!cache.delete('key'), true)
expect(cache.get('key'), nil)

large = Random.new(1).bytes(700_000)
stored(cache.set('large', large))
expect(cache.get('large'), large)

expect(cache.stats[address]['version'][0, 4], '1.6.')
expect(cache.flush, [true])
expect(cache.get('an öbject'), nil)
stored(cache.set('finished', 'yes', 0, raw: true))
