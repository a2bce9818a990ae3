# An image that takes the official memcached image's arguments. See docs/containers.md.

FROM rust:1.95-slim-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --locked --release --package windrow

FROM debian:bookworm-slim
COPY --from=build /source/target/release/windrow /usr/local/bin/windrow
COPY packaging/container/entrypoint.sh /usr/local/bin/docker-entrypoint.sh
COPY LICENSE /usr/share/doc/windrow/LICENSE
# The user is the official image's. A container that is given another user runs in group 0.
RUN groupadd --gid 11211 memcache \
    && useradd --uid 11211 --gid memcache --no-create-home --shell /usr/sbin/nologin memcache \
    && install -d -o memcache -g 0 -m 0770 /var/lib/windrow \
    && ln -s windrow /usr/local/bin/memcached

ENV STATE_DIRECTORY=/var/lib/windrow
ENV WINDROW_LISTEN=*
VOLUME ["/var/lib/windrow"]
EXPOSE 11211
# By number, as Kubernetes cannot otherwise tell that it is not root.
USER 11211:11211
ENTRYPOINT ["docker-entrypoint.sh"]
CMD ["memcached"]
