//! memcached's tuning flags, which are accepted and ignored.

use clap::Args;

use super::values::count;

#[derive(Debug, Args)]
pub struct IgnoredFlags {
    #[arg(short = 'f', long, hide = true, value_parser = factor)]
    slab_growth_factor: Option<f64>,
    #[arg(short = 'n', long, hide = true, value_parser = count::<{ i32::MAX as usize }>)]
    slab_min_size: Option<usize>,
    #[arg(short = 'N', long, hide = true, value_parser = count::<{ i32::MAX as usize }>)]
    napi_ids: Option<usize>,
    #[arg(short = 'L', long, hide = true)]
    enable_largepages: bool,
    #[arg(short = 'k', long, hide = true)]
    lock_memory: bool,
    #[arg(short = 'r', long, hide = true)]
    enable_coredumps: bool,
}

impl IgnoredFlags {
    /// The flags that were given. None of them changes anything that a client relies on.
    pub fn tuning(&self) -> impl Iterator<Item = &'static str> {
        let flags = [
            ("-f", self.slab_growth_factor.is_some()),
            ("-n", self.slab_min_size.is_some()),
            ("-N", self.napi_ids.is_some()),
            ("-L", self.enable_largepages),
            ("-k", self.lock_memory),
            ("-r", self.enable_coredumps),
        ];
        flags.into_iter().filter_map(|(flag, given)| given.then_some(flag))
    }
}

fn factor(text: &str) -> Result<f64, String> {
    text.trim().parse().ok().filter(|&factor| factor > 1.0).ok_or("give a number above 1".into())
}
