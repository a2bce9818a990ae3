//! `hw-setup/` and the Debian package.
