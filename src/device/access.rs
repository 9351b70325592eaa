//! A guest's access to a device, and how it ends.

/// What the guest addressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Register {
    /// An x86 model-specific register.
    Msr(u32),
    /// An x86 counter, by its `RDPMC` index.
    Rdpmc(u32),
    /// An arm64 system register.
    System(super::arm64::SystemRegister),
    /// An s390 instruction, one of its operands, or a part of the sampling buffer.
    S390(super::s390::Item),
}

/// An architectural exception, which the back end raises in the guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Exception {
    /// x86's #GP(0).
    GeneralProtection,
    /// Arm's Undefined Instruction exception, class 0x00.
    Undefined,
    /// Arm's trap of an `MRS` or `MSR` from EL0, class 0x18.
    SystemRegisterTrap,
    /// s390's privileged-operation exception.
    PrivilegedOperation,
    /// s390's addressing exception.
    Addressing,
    /// s390's specification exception.
    Specification,
}

/// How an access ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Outcome<T> {
    /// The register is not this device's: carry on as if there were no PMU.
    NotOurs,
    /// The access took place.
    Done(T),
    /// The access had no effect and raises this exception.
    Raise(Exception),
}

impl<T> Outcome<T> {
    /// The outcome of an access to a `device` that the machine may lack.
    pub(crate) fn of<D>(device: Option<D>, access: impl FnOnce(D) -> Self) -> Self {
        device.map_or(Self::NotOurs, access)
    }

    /// Offers the access to the `next` device, if this one did not want it.
    pub(crate) fn or_else(self, next: impl FnOnce() -> Self) -> Self {
        match self {
            Self::NotOurs => next(),
            outcome => outcome,
        }
    }

    /// Converts the result of an access that took place.
    pub fn map<U>(self, convert: impl FnOnce(T) -> U) -> Outcome<U> {
        self.and_then(|value| Outcome::Done(convert(value)))
    }

    /// Carries on with an access that has gone well so far.
    pub(crate) fn and_then<U>(self, rest: impl FnOnce(T) -> Outcome<U>) -> Outcome<U> {
        match self {
            Self::NotOurs => Outcome::NotOurs,
            Self::Done(value) => rest(value),
            Self::Raise(exception) => Outcome::Raise(exception),
        }
    }
}

/// A finished access, as an [`Observer`](super::Observer) sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access {
    /// What the guest addressed.
    pub register: Register,
    /// The value that the guest wrote, or `None` for a read.
    pub written: Option<u64>,
    /// How it ended, with the value that the guest read or wrote.
    pub outcome: Outcome<u64>,
}
