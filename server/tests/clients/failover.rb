# frozen_string_literal: true

# Carries out a request for each line of its input, through Dalli with its default of failing over.
# Prints whether it was answered, any value, and the node that had it last, as JSON.
# Arguments: each node's HOST:PORT.

require 'dalli'
require 'json'

Dalli.logger.level = Logger::FATAL
cache = Dalli::Client.new(ARGV, down_retry_delay: 0.3, socket_max_failures: 1, compress: false)
node = nil
cache.send(:ring).servers.each do |server|
  server.define_singleton_method(:request) do |*arguments|
    node = name
    super(*arguments)
  end
end

$stdout.sync = true
$stdin.each_line do |line|
  command, key, value = line.split
  begin
    case command
    when 'get' then value = cache.get(key)
    when 'set' then cache.set(key, value, 0, raw: true)
    when 'delete' then cache.delete(key)
    end
    puts JSON.generate([true, value, node])
  rescue Dalli::DalliError
    puts JSON.generate([false, nil, node])
  end
end
