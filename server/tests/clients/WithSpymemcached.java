import java.net.InetSocketAddress;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Random;
import net.spy.memcached.CASResponse;
import net.spy.memcached.ConnectionFactoryBuilder;
import net.spy.memcached.ConnectionFactoryBuilder.Protocol;
import net.spy.memcached.MemcachedClient;
import net.spy.memcached.auth.AuthDescriptor;
import net.spy.memcached.auth.PlainCallbackHandler;

/** spymemcached. Arguments: the port, `text` or `binary`, and optionally a name and a password. */
public class WithSpymemcached {
    /** memcached reads this expiry as a time in 1970, which ends an item without any waiting. */
    static final int LONG_AGO = 30 * 24 * 3600 + 1;

    public static void main(String[] arguments) throws Exception {
        var address = new InetSocketAddress("127.0.0.1", Integer.parseInt(arguments[0]));
        var protocol = arguments[1].equals("binary") ? Protocol.BINARY : Protocol.TEXT;
        var factory = new ConnectionFactoryBuilder().setProtocol(protocol).setOpTimeout(60_000);
        if (arguments.length > 2) {
            var login = new PlainCallbackHandler(arguments[2], arguments[3]);
            factory.setAuthDescriptor(new AuthDescriptor(new String[] {"PLAIN"}, login));
        }
        // Otherwise the client's thread would keep the program alive after a failure.
        var cache = new MemcachedClient(factory.setDaemon(true).build(), List.of(address));
        expect(cache.getVersions().get(address).substring(0, 4), "1.6.");

        expect(cache.get("key"), null);
        expect(cache.replace("key", 0, "b").get(), false);
        expect(cache.add("key", 0, "b").get(), true);
        expect(cache.add("key", 0, "x").get(), false);
        expect(cache.append(0, "key", "c").get(), true);
        expect(cache.prepend(0, "key", "a").get(), true);
        expect(cache.get("key"), "abc");

        // The flags say how to decode it.
        expect(cache.set("object", 0, List.of(1, 2)).get(), true);
        expect(cache.get("object"), List.of(1, 2));

        // Nothing waits for these, so the binary client merges them into runs of quiet sets.
        Map<String, Object> many = new HashMap<>();
        for (int n = 0; n < 200; n++) {
            many.put("many:" + n, "value " + n);
        }
        many.forEach((key, value) -> cache.set(key, 0, value));
        var keys = new ArrayList<>(many.keySet());
        keys.add("absent");
        expect(cache.getBulk(keys), many);

        long token = cache.gets("key").getCas();
        expect(cache.cas("key", token, "first"), CASResponse.OK);
        expect(cache.cas("key", token, "second"), CASResponse.EXISTS);
        expect(cache.cas("absent", token, "second"), CASResponse.NOT_FOUND);
        expect(cache.get("key"), "first");

        expect(cache.incr("count", 1), -1L);
        expect(cache.incr("count", 1, 10), 10L);
        expect(cache.incr("count", 5), 15L);
        expect(cache.decr("count", 20), 0L);

        expect(cache.touch("absent", 100).get(), false);
        expect(cache.touch("count", LONG_AGO).get(), true);
        expect(cache.get("count"), null);

        expect(cache.delete("key").get(), true);
        expect(cache.delete("key").get(), false);
        expect(cache.get("key"), null);

        var large = new byte[700_000];
        new Random(1).nextBytes(large);
        expect(cache.set("large", 0, large).get(), true);
        expect(cache.get("large"), large);

        expect(cache.getStats().get(address).get("cas_badval"), "1");
        expect(cache.flush().get(), true);
        expect(cache.get("object"), null);
        expect(cache.set("finished", 0, "yes").get(), true);
        cache.shutdown();
    }

    static void expect(Object found, Object wanted) {
        if (!Objects.deepEquals(found, wanted)) {
            throw new AssertionError(String.format("wanted %.200s, found %.200s", wanted, found));
        }
    }
}
