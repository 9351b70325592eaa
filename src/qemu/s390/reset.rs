//! CPU resets. QEMU does not tell a plugin of them, so they are known by what orders them.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

/// The CPUs that have been reset and do not know yet, by CPU address, which is QEMU's index.
static PENDING: [AtomicBool; 256] = [const { AtomicBool::new(false) }; 256];

const INITIAL_CPU_RESET: u64 = 0x0b;
/// What a program orders first after it is loaded, which covers a reset by the host.
const SET_ARCHITECTURE: u64 = 0x12;
/// The subcodes of DIAGNOSE 0x308 that reset the machine.
const RELOADS: [u64; 4] = [0, 1, 3, 4];

/// Notes SIGNAL PROCESSOR, with that second-operand address and content of R3.
pub fn signal_processor(order: u64, cpu_address: u64) {
    match order & 0xff {
        INITIAL_CPU_RESET => {
            if let Some(pending) = PENDING.get((cpu_address & 0xffff) as usize) {
                pending.store(true, SeqCst);
            }
        }
        SET_ARCHITECTURE => reset_all(),
        _ => {}
    }
}

/// Notes DIAGNOSE 0x308, with that content of R3.
pub fn diagnose_ipl(subcode: u64) {
    if RELOADS.contains(&subcode) {
        reset_all();
    }
}

/// Whether that vCPU has been reset since it last asked.
pub fn take(vcpu: usize) -> bool {
    PENDING
        .get(vcpu)
        .is_some_and(|pending| pending.load(SeqCst) && pending.swap(false, SeqCst))
}

fn reset_all() {
    for pending in &PENDING {
        pending.store(true, SeqCst);
    }
}
