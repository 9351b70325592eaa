//! The two places where tracing, checking and fault injection attach to a device, so that no
//! register model knows of them.

use super::{Access, Outcome, Perturbation, Register};

/// Is told what passes between one vCPU and its device.
pub trait Observer: Send {
    /// The guest accessed one of the device's registers.
    fn access(&mut self, _access: &Access) {}

    /// The device raised its interrupt.
    fn interrupt(&mut self) {}
}

/// A device's observer and perturbation. By default it has neither.
#[derive(Default)]
pub struct Seams {
    /// Sees accesses and interrupts as the guest does: after the perturbation.
    pub observer: Option<Box<dyn Observer>>,
    /// Alters them.
    pub perturbation: Option<Box<dyn Perturbation>>,
}

impl Seams {
    /// Passes the model's answer to a read through both seams.
    pub(crate) fn read(&mut self, register: Register, mut outcome: Outcome<u64>) -> Outcome<u64> {
        if let Some(perturbation) = &mut self.perturbation {
            outcome = outcome.map(|value| perturbation.read(register, value));
        }
        self.observe(Access {
            register,
            written: None,
            outcome,
        });
        outcome
    }

    /// Passes a write through both seams to `model`.
    pub(crate) fn write(
        &mut self,
        register: Register,
        value: u64,
        model: impl FnOnce(u64) -> Outcome<()>,
    ) -> Outcome<()> {
        let outcome = model(match &mut self.perturbation {
            Some(perturbation) => perturbation.write(register, value),
            None => value,
        });
        self.observe(Access {
            register,
            written: Some(value),
            outcome: outcome.map(|()| value),
        });
        outcome
    }

    /// Whether the interrupt is raised now, given whether the model `wants` it.
    pub(crate) fn interrupt(&mut self, wants: bool) -> bool {
        let raised = match &mut self.perturbation {
            Some(perturbation) => perturbation.interrupt(wants),
            None => wants,
        };
        if raised && let Some(observer) = &mut self.observer {
            observer.interrupt();
        }
        raised
    }

    fn observe(&mut self, access: Access) {
        if let Some(observer) = &mut self.observer
            && access.outcome != Outcome::NotOurs
        {
            observer.access(&access);
        }
    }
}
