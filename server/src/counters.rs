//! What one core has served, under memcached's names.

use windrow_engine::Counter;

macro_rules! counters {
    ($($name:ident)*) => {
        /// Only its own core raises these. The alignment keeps other cores off its cache lines.
        #[derive(Debug, Default)]
        #[repr(align(128))]
        pub struct Counters {
            $(pub $name: Counter,)*
        }

        impl Counters {
            /// Each count's name, and its sum over all cores.
            pub fn totals<'a>(
                cores: impl Iterator<Item = &'a Self> + Clone,
            ) -> impl Iterator<Item = (&'static str, u64)> {
                [$((stringify!($name), cores.clone().map(|core| core.$name.get()).sum())),*]
                    .into_iter()
            }
        }
    };
}

counters! {
    conn_yields
    cmd_get cmd_set cmd_flush cmd_touch
    get_hits get_misses
    delete_misses delete_hits
    incr_misses incr_hits decr_misses decr_hits
    cas_misses cas_hits cas_badval
    touch_hits touch_misses
    store_too_large store_no_memory
    bytes_read bytes_written
    stalled_kicks idle_kicks
}
