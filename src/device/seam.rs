//! The two places where tracing, checking and fault injection attach to a device, so that no
//! register model knows of them.

use super::{Access, Outcome, Perturbation, Register};

/// Is told what passes between one vCPU and its device.
pub trait Observer: Send {
    /// The guest accessed one of the device's registers.
    fn access(&mut self, _access: &Access) {}

    /// The device raised its interrupt.
    fn interrupt(&mut self) {}

    /// The perturbation altered the access that is about to be told of.
    fn perturbed(&mut self) {}

    /// The accesses since the last call were made at `site`, which may be slow to find out.
    fn locate(&mut self, _site: &mut dyn FnMut() -> Site) {}
}

/// Where a vCPU is in the guest's code.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Site {
    /// The address of the instruction.
    pub pc: u64,
    /// On x86, the top of the stack: where a function that has no frame returns to.
    pub stack_top: Option<u64>,
    /// Whether the code is known to be a program's, and so not the driver's.
    pub user: bool,
}

impl Site {
    /// The instruction at `pc`, of which no more is known.
    pub fn at(pc: u64) -> Self {
        Self {
            pc,
            ..Self::default()
        }
    }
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
    /// Tells the observer where the vCPU is. A back end does so after each call to the device.
    pub fn locate(&mut self, mut site: impl FnMut() -> Site) {
        if let Some(observer) = &mut self.observer {
            observer.locate(&mut site);
        }
    }

    /// Passes the model's answer to a read through both seams.
    pub(crate) fn read(&mut self, register: Register, mut outcome: Outcome<u64>) -> Outcome<u64> {
        let genuine = outcome;
        if let Some(perturbation) = &mut self.perturbation {
            outcome = outcome.map(|value| perturbation.read(register, value));
        }
        self.disclose(outcome != genuine);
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
        let received = match &mut self.perturbation {
            Some(perturbation) => perturbation.write(register, value),
            None => value,
        };
        let outcome = model(received);
        self.disclose(received != value && outcome != Outcome::NotOurs);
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

    fn disclose(&mut self, altered: bool) {
        if altered && let Some(observer) = &mut self.observer {
            observer.perturbed();
        }
    }

    pub(crate) fn observe(&mut self, access: Access) {
        if let Some(observer) = &mut self.observer
            && access.outcome != Outcome::NotOurs
        {
            observer.access(&access);
        }
    }
}
