//! The options of `-o`.

use std::str::FromStr;
use std::time::Duration;

use super::tls_option::TlsOption;
use crate::storage::ExtPath;

/// These tune memcached's hash table, slabs, LRU, buffers and extstore.
const IGNORED: &str = "\
    modern no_modern maxconns_fast no_maxconns_fast inline_ascii_resp no_inline_ascii_resp \
    hashpower no_hashexpand hash_algorithm tail_repair_time track_sizes sock_cookie_id \
    slab_reassign no_slab_reassign slab_automove no_slab_automove slab_automove_ratio \
    slab_automove_window slab_automove_freeratio slab_sizes slab_chunk_max no_chunked_items \
    lru_crawler no_lru_crawler lru_crawler_sleep lru_crawler_tocrawl lru_maintainer \
    no_lru_maintainer hot_lru_pct warm_lru_pct hot_max_factor warm_max_factor temporary_ttl \
    watcher_logbuf_size worker_logbuf_size resp_obj_mem_limit read_buf_mem_limit \
    no_drop_privileges relaxed_privileges ssl_wbuf_size ssl_kernel_tls \
    ext_page_size ext_wbuf_size ext_threads ext_io_depth ext_item_size ext_item_age ext_low_ttl \
    ext_recache_rate ext_compact_under ext_drop_under ext_max_sleep ext_max_frag ext_drop_unread";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Extended {
    Path(ExtPath),
    IdleTimeout(Duration),
    Tls(TlsOption),
    Ignored(&'static str),
    /// An empty option, as a trailing or doubled comma leaves.
    Nothing,
}

impl FromStr for Extended {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, value) = text.split_once('=').unwrap_or((text, ""));
        if let Some(option) = TlsOption::parse(name.trim(), value.trim()) {
            return option.map(Self::Tls);
        }
        match (name.trim(), value.trim()) {
            ("", "") => Ok(Self::Nothing),
            ("ext_path", value) => value.parse().map(Self::Path),
            ("idle_timeout", value) => value
                .parse::<u32>()
                .map(|seconds| Self::IdleTimeout(Duration::from_secs(seconds.into())))
                .map_err(|_| "give whole seconds, as in idle_timeout=60, or 0 for none".into()),
            ("drop_privileges", _) => Err("windrow does not filter its own system calls; leave \
                the option out, and confine it with systemd or a container"
                .into()),

            (name, _) if name.starts_with("proxy_") => {
                Err("windrow is no proxy; leave the option out, and run the proxy in front".into())
            }
            (name, _) => IGNORED
                .split(' ')
                .find(|known| *known == name)
                .map(Self::Ignored)
                .ok_or("there is no such option; check its spelling, or leave it out".into()),
        }
    }
}
