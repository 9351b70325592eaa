//! The exit statuses that are `vpmu`'s own.

/// The exit status when the guest kernel oopsed or panicked, or `--strict` objects.
pub const GUEST_CRASHED: u8 = 123;
/// The exit status when time ran out.
pub const TIMED_OUT: u8 = 124;
/// The exit status when `vpmu` could not do the job. `git bisect run` reads it as "skip".
pub const FAILED: u8 = 125;
