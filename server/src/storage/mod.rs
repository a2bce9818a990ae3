pub mod default_path;
mod ext_path;
pub mod health;

pub use ext_path::ExtPath;
