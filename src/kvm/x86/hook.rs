//! Serving `RDPMC`, which KVM never hands to user space.
//!
//! With its own PMU off, KVM raises #GP for the instruction. A hook on the guest's #GP handler
//! exits to us. If the frame points at `RDPMC` we complete it and undo the exception; otherwise
//! the handler carries on.

use std::time::{Duration, Instant};

use kvm_bindings::{
    KVM_GUESTDBG_ENABLE, KVM_GUESTDBG_INJECT_DB, KVM_GUESTDBG_USE_HW_BP, kvm_debug_exit_arch,
    kvm_guest_debug, kvm_regs, kvm_sregs,
};
use kvm_ioctls::VcpuFd;
use zerocopy::{FromBytes, IntoBytes};

use super::guest::Guest;
use crate::device::Outcome;
use crate::device::x86::{ExceptionFrame, RDPMC};
use crate::kvm::error::{During, Error};
use crate::kvm::machine::Machine;
use crate::profile::RdpmcStrategy;

/// The port that the patch writes. No PC device has it.
pub const PORT: u8 = 0xe7;

const GP_VECTOR: u16 = 13;
const ENDBR64: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];
/// How Linux's handler begins: `clac`, or without SMAP its length in no-ops, and then `cld`.
const PROLOGUES: [[u8; 4]; 3] = [
    [0x0f, 0x01, 0xca, 0xfc],
    [0x0f, 0x1f, 0x00, 0xfc],
    [0x90, 0x90, 0x90, 0xfc],
];
/// `out PORT, al; nop; cld`.
const PATCHED: [u8; 4] = [0xe6, PORT, 0x90, 0xfc];
const OUT_LENGTH: u64 = 2;
const CLAC_LENGTH: u64 = 3;

const RFLAGS_TF: u64 = 1 << 8;
const RFLAGS_RF: u64 = 1 << 16;
const RFLAGS_AC: u64 = 1 << 18;
const DR6_BREAKPOINTS: u64 = 0xf;
const DR6_SINGLE_STEP: u64 = 1 << 14;
/// DR0 as a global instruction breakpoint.
const DR7_G0: u64 = 0x402;

/// How long a look at the handler holds. No kexec replaces a kernel that quickly.
const TRUST: Duration = Duration::from_millis(5);

/// What a #GP leaves on the handler's stack.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Fault {
    error_code: u64,
    frame: ExceptionFrame,
}

/// Performs `RDPMC`, given ECX, the privilege level and CR4.
pub trait Rdpmc: FnOnce(u32, u8, u64) -> Outcome<u64> {}
impl<F: FnOnce(u32, u8, u64) -> Outcome<u64>> Rdpmc for F {}

/// One vCPU's hook on the #GP handler.
#[derive(Debug, Default)]
pub struct Hook {
    site: Option<u64>,
    checked: Option<Instant>,
}

impl Hook {
    /// The hook of a vCPU that was saved with its hook at `site`. A patch is in the guest's memory,
    /// which the VMM restores, but KVM has forgotten a breakpoint.
    pub fn restore(site: Option<u64>, vcpu: &VcpuFd, machine: &Machine) -> Result<Self, Error> {
        if site.is_some() && machine.settings.rdpmc == Some(RdpmcStrategy::Breakpoint) {
            set_breakpoint(vcpu, site, 0)?;
        }
        let checked = None;
        Ok(Self { site, checked })
    }

    /// The hooked instruction's virtual address.
    pub fn site(&self) -> Option<u64> {
        self.site
    }

    /// Hooks the guest's present handler, unless that is done.
    pub fn ensure(&mut self, vcpu: &VcpuFd, machine: &Machine) -> Result<(), Error> {
        if self.checked.is_some_and(|time| time.elapsed() < TRUST) {
            return Ok(());
        }
        let guest = view(vcpu, machine)?;
        let site = find_site(&guest).ok_or(Error::NoHandler)?;
        if machine.settings.rdpmc == Some(RdpmcStrategy::Patch) {
            if guest.read(site) != Some(PATCHED) {
                machine.gate.stopped(|| patch(&guest, site))??;
            }
        } else if self.site != Some(site) {
            set_breakpoint(vcpu, Some(site), 0)?;
        }
        (self.site, self.checked) = (Some(site), Some(Instant::now()));
        Ok(())
    }

    /// Handles a write to [`PORT`], and tells whether it was the patch's.
    pub fn port_written(
        &mut self,
        vcpu: &VcpuFd,
        machine: &Machine,
        rdpmc: impl Rdpmc,
    ) -> Result<bool, Error> {
        let guest = view(vcpu, machine)?;
        let mut regs = vcpu.get_regs().during("KVM_GET_REGS")?;
        // RIP is past the instruction if KVM emulated it.
        let here = |site: &u64| matches!(regs.rip.wrapping_sub(*site), 0 | OUT_LENGTH);
        // Another vCPU may have made the patch.
        let site = self.site.filter(here);
        let Some(site) = site.or_else(|| find_site(&guest).filter(here)) else {
            return Ok(false);
        };
        step_over_prologue(&mut regs, site);
        resume(vcpu, &guest, regs, rdpmc)?;
        Ok(true)
    }

    /// Handles a debug exit, and tells whether the breakpoint is the reason that there are any.
    pub fn debug_exit(
        &mut self,
        vcpu: &VcpuFd,
        machine: &Machine,
        exit: kvm_debug_exit_arch,
        rdpmc: impl Rdpmc,
    ) -> Result<bool, Error> {
        if self.site.is_none() {
            return Ok(false);
        }
        let mut regs = vcpu.get_regs().during("KVM_GET_REGS")?;
        if self.site == Some(exit.pc) {
            let guest = view(vcpu, machine)?;
            let site = find_site(&guest);
            if site == self.site {
                // KVM ignores the resume flag in code that it emulates, so that is the last resort.
                match guest.read(exit.pc) {
                    Some(code) if PROLOGUES.contains(&code) => {
                        step_over_prologue(&mut regs, exit.pc)
                    }
                    _ => regs.rflags |= RFLAGS_RF,
                }
                resume(vcpu, &guest, regs, rdpmc)?;
            } else {
                // Another kernel has other code at that address.
                set_breakpoint(vcpu, site, 0)?;
                self.site = site;
            }
        // A single step without the guest's trap flag is KVM's own, taken to inject an NMI.
        } else if exit.dr6 & DR6_SINGLE_STEP == 0 || regs.rflags & RFLAGS_TF != 0 {
            let mut debug = vcpu.get_debug_regs().during("KVM_GET_DEBUGREGS")?;
            debug.dr6 = exit.dr6 & !DR6_BREAKPOINTS;
            vcpu.set_debug_regs(&debug).during("KVM_SET_DEBUGREGS")?;
            set_breakpoint(vcpu, self.site, KVM_GUESTDBG_INJECT_DB)?;
        }
        Ok(true)
    }
}

fn view<'a>(vcpu: &VcpuFd, machine: &'a Machine) -> Result<Guest<'a>, Error> {
    Ok(Guest {
        memory: &*machine.memory,
        sregs: vcpu.get_sregs().during("KVM_GET_SREGS")?,
    })
}

/// The handler's first instruction but for `endbr64`, which must run to satisfy branch tracking.
fn find_site(guest: &Guest) -> Option<u64> {
    let handler = guest.handler(GP_VECTOR)?;
    let skip = if guest.read::<[u8; 4]>(handler)? == ENDBR64 {
        4
    } else {
        0
    };
    Some(handler.wrapping_add(skip))
}

/// Does what the `clac` at `site` would. Where no-ops stand for it, nothing heeds the flag.
fn step_over_prologue(regs: &mut kvm_regs, site: u64) {
    regs.rflags &= !RFLAGS_AC;
    regs.rip = site.wrapping_add(CLAC_LENGTH);
}

fn patch(guest: &Guest, address: u64) -> Result<(), Error> {
    let code = guest.read(address).ok_or(Error::NoHandler)?;
    if code == PATCHED || PROLOGUES.contains(&code) && guest.write(address, &PATCHED) {
        Ok(())
    } else {
        Err(Error::UnknownHandler { address, code })
    }
}

fn set_breakpoint(vcpu: &VcpuFd, site: Option<u64>, inject: u32) -> Result<(), Error> {
    let mut debug = kvm_guest_debug::default();
    if let Some(site) = site {
        debug.control = KVM_GUESTDBG_ENABLE | KVM_GUESTDBG_USE_HW_BP | inject;
        (debug.arch.debugreg[0], debug.arch.debugreg[7]) = (site, DR7_G0);
    }
    vcpu.set_guest_debug(&debug).during("KVM_SET_GUEST_DEBUG")
}

/// Resumes the guest after a faulting `RDPMC`, or else in its handler with `regs`.
fn resume(vcpu: &VcpuFd, guest: &Guest, regs: kvm_regs, rdpmc: impl Rdpmc) -> Result<(), Error> {
    let (regs, sregs) = complete(guest, regs, rdpmc).unwrap_or((regs, None));
    if let Some(sregs) = sregs {
        vcpu.set_sregs(&sregs).during("KVM_SET_SREGS")?;
    }
    vcpu.set_regs(&regs).during("KVM_SET_REGS")
}

/// The state after the `RDPMC` that faulted, if one did and the guest may execute it.
fn complete(
    guest: &Guest,
    regs: kvm_regs,
    rdpmc: impl Rdpmc,
) -> Option<(kvm_regs, Option<kvm_sregs>)> {
    const LOW: u64 = 0xffff_ffff;

    let Fault { error_code, frame } = guest.read(regs.rsp)?;
    let [cs, ss] = [frame.cs, frame.ss].map(|slot| (slot & 0xffff) as u16);
    // The exception loaded new segments only if it came from another ring.
    let sregs = if cs == guest.sregs.cs.selector {
        None
    } else {
        Some(kvm_sregs {
            cs: guest.segment(cs)?,
            ss: guest.segment(ss)?,
            interrupt_bitmap: Default::default(),
            ..guest.sregs
        })
    };
    let code = sregs.map_or(guest.sregs.cs, |sregs| sregs.cs);
    let base = if code.l == 1 { 0 } else { code.base };
    if error_code & LOW != 0 || guest.read(base.wrapping_add(frame.rip)) != Some(RDPMC) {
        return None;
    }
    let Outcome::Done(value) = rdpmc((regs.rcx & LOW) as u32, frame.cpl(), guest.sregs.cr4) else {
        return None;
    };
    let ExceptionFrame {
        rip, rflags, rsp, ..
    } = frame.skip(RDPMC.len());
    let (rax, rdx) = (value & LOW, value >> 32);
    Some((
        kvm_regs {
            rax,
            rdx,
            rip,
            rflags,
            rsp,
            ..regs
        },
        sregs,
    ))
}
