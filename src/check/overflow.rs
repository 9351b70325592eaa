//! What the rules on acknowledging an overflow have in common.

/// The overflow flags that a handler has seen and not yet dealt with.
#[derive(Default)]
pub struct Owed {
    /// The next read of the flags is a handler's. Drivers also poll them, and owe nothing for that.
    interrupted: bool,
    flags: u64,
}

impl Owed {
    pub fn interrupt(&mut self) {
        self.interrupted = true;
    }

    /// The driver read the status register, in which `flags` are its concern.
    pub fn read(&mut self, flags: u64) {
        if std::mem::take(&mut self.interrupted) {
            self.flags = flags;
        }
    }

    pub fn settle(&mut self, flags: u64) {
        self.flags &= !flags;
    }

    /// The driver let `counters` run. Returns the flags that it owes for them, once.
    pub fn resume(&mut self, counters: u64) -> Option<u64> {
        let owed: u64 = self.flags & counters;
        self.settle(owed);
        (owed != 0).then_some(owed)
    }
}
