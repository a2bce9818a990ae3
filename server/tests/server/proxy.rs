//! Three copies of every key behind memcached's proxy, with `deploy/proxy.lua`.

mod late_delete;
mod outages;
mod process;
mod races;
mod replies;
