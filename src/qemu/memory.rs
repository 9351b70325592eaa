//! Feeds the guest's memory accesses to the cache model.

use std::cell::UnsafeCell;
use std::ffi::c_uint;
use std::sync::Arc;

use super::{plugin, sys, vcpu};
use crate::device::{CacheGeometry, Modes};
use crate::source::cache::{Core, L3, STORE};

pub struct Caches {
    pub l3: Arc<L3>,
    cores: Box<[UnsafeCell<Core>]>,
}

// SAFETY: a core is used only in its own vCPU's callbacks, which QEMU runs one at a time.
unsafe impl Sync for Caches {}

impl Caches {
    pub fn new(geometry: &CacheGeometry, vcpus: usize) -> Self {
        Self {
            l3: Arc::new(L3::new(geometry.l3, vcpus)),
            cores: (0..vcpus)
                .map(|vcpu| UnsafeCell::new(Core::new(geometry, vcpu)))
                .collect(),
        }
    }

    /// The data for this module's callbacks.
    pub fn data(&self) -> sys::Data {
        self.cores.as_ptr().expose_provenance() as u64
    }
}

/// For each mode, the callbacks for reads and for writes.
pub const ON_ACCESS: [[sys::MemoryCallback; 2]; Modes::COUNT] = [
    [on_access::<0>, on_access::<STORE>],
    [on_access::<1>, on_access::<{ STORE + 1 }>],
    [on_access::<2>, on_access::<{ STORE + 2 }>],
    [on_access::<3>, on_access::<{ STORE + 3 }>],
    [on_access::<4>, on_access::<{ STORE + 4 }>],
];

/// # Safety
///
/// `data` is [`Caches::data`], and the caller is a callback of that vCPU.
#[allow(clippy::cast_possible_truncation, reason = "it was a pointer")]
unsafe fn core<'a>(data: sys::Data, vcpu: c_uint) -> &'a mut Core {
    // SAFETY: there is a core for each vCPU that QEMU may start, and no other thread uses it.
    unsafe { &mut *std::ptr::with_exposed_provenance_mut::<Core>(data as usize).add(vcpu as usize) }
}

/// This runs for every load and store.
extern "C" fn on_access<const KIND: usize>(
    vcpu: c_uint,
    access: u32,
    address: u64,
    data: sys::Data,
) {
    // SAFETY: the callback is registered with that data.
    let core = unsafe { core(data, vcpu) };
    if !core.offer(address, KIND) {
        make_way(vcpu, access, address, core, KIND);
    }
}

/// Gives the core what it lacked to take an access.
#[cold]
#[inline(never)]
extern "C" fn make_way(vcpu: c_uint, access: u32, address: u64, core: &mut Core, kind: usize) {
    while !core.offer(address, kind) {
        if core.is_full() {
            settle_core(vcpu, core);
            continue;
        }
        // SAFETY: this is the access's own callback, and QEMU's handle lasts as long.
        unsafe {
            let place = sys::qemu_plugin_get_hwaddr(access, address);
            if place.is_null() || sys::qemu_plugin_hwaddr_is_io(place) {
                return;
            }
            core.map(address, sys::qemu_plugin_hwaddr_phys_addr(place));
        }
    }
}

fn settle_core(vcpu: c_uint, core: &mut Core) {
    core.settle(&plugin().caches.l3, |event, mode, misses| {
        vcpu::count(vcpu, event, mode, misses)
    });
}

/// Brings a vCPU's miss counts up to date.
pub extern "C" fn on_settle(vcpu: c_uint, data: sys::Data) {
    // SAFETY: the callback is registered with that data.
    settle_core(vcpu, unsafe { core(data, vcpu) });
}

pub extern "C" fn on_line_flush(vcpu: c_uint, token: sys::Data) {
    let caches: &Caches = &plugin().caches;
    // SAFETY: this is a callback of that vCPU.
    let core = unsafe { core(caches.data(), vcpu) };
    if let Some(physical) = vcpu::flushed(vcpu, token) {
        settle_core(vcpu, core);
        core.flush(&caches.l3, physical);
    }
}

pub extern "C" fn on_remap(vcpu: c_uint, data: sys::Data) {
    // SAFETY: the callback is registered with that data.
    unsafe { core(data, vcpu) }.remap();
}
