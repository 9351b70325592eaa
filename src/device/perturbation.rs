//! The seam at which fault injection attaches to a device.

use super::Register;

/// May alter what passes between one vCPU and its device.
pub trait Perturbation: Send {
    /// What the guest reads from `register`, which holds `value`.
    fn read(&mut self, _register: Register, value: u64) -> u64 {
        value
    }

    /// What `register` receives when the guest writes `value`.
    fn write(&mut self, _register: Register, value: u64) -> u64 {
        value
    }

    /// Whether the interrupt is raised now, given whether the device `wants` it.
    fn interrupt(&mut self, wants: bool) -> bool {
        wants
    }
}
