# The recipes of docs/clients.md for Dalli. Arguments: the port, and the password of the tenant `shop`.
require 'dalli'
require 'openssl'
require 'uri'

port, password = ARGV
context = lambda do
  OpenSSL::SSL::SSLContext.new.tap { |tls| tls.set_params(ca_file: 'ca.pem') }
end
with_password = Dalli::Client.new("memcached://shop:#{password}@localhost:#{port}", ssl_context: context.call)
with_password.set('dalli', 'value')

tls = context.call
tls.add_certificate(OpenSSL::X509::Certificate.new(File.read('alice.pem')), OpenSSL::PKey.read(File.read('alice.key')))
found = Dalli::Client.new("localhost:#{port}", ssl_context: tls).get('dalli')
abort "found #{found.inspect}" unless found == 'value'
