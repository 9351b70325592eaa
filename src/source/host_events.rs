//! Which of the host's perf events stands for each of ours.

use perf_event_open_sys::bindings as sys;

use crate::device::Event;

/// The events that a host may have. An event's place is its code for the broker, so a new one goes
/// at the end.
pub const EVENTS: [Event; 10] = [
    Event::Cycles,
    Event::RefCycles,
    Event::Instructions,
    Event::Branches,
    Event::BranchMisses,
    Event::StalledCyclesFrontend,
    Event::L1dAccesses,
    Event::L1dMisses,
    Event::L2Misses,
    Event::L3Misses,
];

/// A `perf_event_attr`'s type and config.
type HostEvent = (u32, u64);

/// The host's event for `event`, if it may have one.
pub fn lookup(event: Event) -> Option<HostEvent> {
    match event {
        Event::Cycles => generic(sys::PERF_COUNT_HW_CPU_CYCLES),
        Event::RefCycles => generic(sys::PERF_COUNT_HW_REF_CPU_CYCLES),
        Event::Instructions => generic(sys::PERF_COUNT_HW_INSTRUCTIONS),
        Event::Branches => generic(sys::PERF_COUNT_HW_BRANCH_INSTRUCTIONS),
        Event::BranchMisses => generic(sys::PERF_COUNT_HW_BRANCH_MISSES),
        Event::StalledCyclesFrontend => generic(sys::PERF_COUNT_HW_STALLED_CYCLES_FRONTEND),
        Event::L1dAccesses => reads(sys::PERF_COUNT_HW_CACHE_L1D, false),
        Event::L1dMisses => reads(sys::PERF_COUNT_HW_CACHE_L1D, true),
        Event::L2Misses | Event::L3Misses => outer_misses(event == Event::L3Misses),
        _ => None,
    }
}

fn generic(id: sys::perf_hw_id) -> Option<HostEvent> {
    Some((sys::PERF_TYPE_HARDWARE, id.into()))
}

fn reads(cache: sys::perf_hw_cache_id, misses: bool) -> Option<HostEvent> {
    let config = cache | sys::PERF_COUNT_HW_CACHE_OP_READ << 8 | u32::from(misses) << 16;
    Some((sys::PERF_TYPE_HW_CACHE, config.into()))
}

/// Misses of the L2 or the L3. What perf's generic cache events count depends on the vendor.
#[cfg(target_arch = "x86_64")]
fn outer_misses(of_l3: bool) -> Option<HostEvent> {
    use std::arch::x86_64::__cpuid;

    /// Data-cache fills from DRAM: on demand in family 17h, and for any reason later.
    const DEMAND_FILLS: u64 = 0x4843;
    const ANY_FILLS: u64 = 0x4844;

    let signature = __cpuid(1).eax;
    let family = (signature >> 8 & 0xf) + (signature >> 20 & 0xff);
    match (&__cpuid(0).ebx.to_le_bytes(), family, of_l3) {
        (b"Genu", _, false) => generic(sys::PERF_COUNT_HW_CACHE_REFERENCES),
        (b"Genu", _, true) | (b"Auth" | b"Hygo", 0x17.., false) => {
            generic(sys::PERF_COUNT_HW_CACHE_MISSES)
        }
        (b"Auth" | b"Hygo", 0x17..=0x18, true) => Some((sys::PERF_TYPE_RAW, DEMAND_FILLS)),
        (b"Auth", 0x19.., true) => Some((sys::PERF_TYPE_RAW, ANY_FILLS)),
        _ => None,
    }
}

/// Misses of the L2 or the L3, which is taken to be the last level.
#[cfg(not(target_arch = "x86_64"))]
fn outer_misses(of_l3: bool) -> Option<HostEvent> {
    reads(sys::PERF_COUNT_HW_CACHE_LL, of_l3)
}
