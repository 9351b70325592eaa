//! Where counts come from: implementations of [`Source`](crate::device::Source).

pub mod tcg;
