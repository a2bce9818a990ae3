//! `windrow import`, `dump` and `load`.
