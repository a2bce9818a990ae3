//! The container, as its files set it up.
