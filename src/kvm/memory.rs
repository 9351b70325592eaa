//! The adapter's view of guest memory.

/// The guest's RAM, by physical address.
///
/// Addresses come from the guest, so an implementation checks them. With the `vm-memory` feature,
/// `GuestMemoryMmap` is one.
pub trait GuestRam: Send + Sync {
    /// Fills `bytes` from `address`, and tells whether all of that is RAM.
    fn read(&self, address: u64, bytes: &mut [u8]) -> bool;

    /// Stores `bytes` at `address`, marks the pages dirty, and tells whether all of that is RAM.
    fn write(&self, address: u64, bytes: &[u8]) -> bool;
}

#[cfg(feature = "vm-memory")]
impl<B: vm_memory::bitmap::Bitmap + Send + Sync + 'static> GuestRam
    for vm_memory::GuestMemoryMmap<B>
{
    fn read(&self, address: u64, bytes: &mut [u8]) -> bool {
        vm_memory::Bytes::read_slice(self, bytes, vm_memory::GuestAddress(address)).is_ok()
    }

    fn write(&self, address: u64, bytes: &[u8]) -> bool {
        vm_memory::Bytes::write_slice(self, bytes, vm_memory::GuestAddress(address)).is_ok()
    }
}
