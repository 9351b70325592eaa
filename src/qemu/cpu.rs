//! The registers and memory of the vCPU whose callback is running.

use std::ffi::CStr;
use std::slice;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::sys;

/// Large enough for any register, which QEMU reads from the buffer without checking its length.
const LARGEST_REGISTER: usize = 256;

#[derive(Clone, Copy)]
pub struct Register(sys::Handle);

/// Which kind of address a memory access names. Neither checks protection or raises a fault.
#[derive(Clone, Copy)]
pub enum Space {
    Virtual,
    Physical,
}

/// Access to the current vCPU.
pub struct Cpu {
    buffer: *mut sys::Array<u8>,
    big_endian: bool,
}

impl Cpu {
    /// # Safety
    ///
    /// The value may be used only inside one vCPU's callbacks.
    pub unsafe fn new(big_endian: bool) -> Self {
        let mut cpu = Self {
            buffer: sys::g_byte_array_new(),
            big_endian,
        };
        // A GByteArray never gives back its storage.
        cpu.fill(&[0; LARGEST_REGISTER]);
        cpu
    }

    /// The register that QEMU's debugger interface calls `name`.
    pub fn register(&self, name: &str) -> Result<Register, String> {
        // SAFETY: there is a current vCPU. The array is ours to free, and its names are C strings.
        let found = unsafe {
            let array = sys::qemu_plugin_get_registers();
            let found = slice::from_raw_parts((*array).data, (*array).len as usize)
                .iter()
                .find(|register| CStr::from_ptr(register.name).to_bytes() == name.as_bytes())
                .map(|register| Register(register.handle));
            sys::g_array_free(array, 1);
            found
        };
        found.ok_or_else(|| format!("this QEMU's processor has no register {name}"))
    }

    /// The value of a register of up to 64 bits. QEMU refuses only a callback that was registered
    /// with [`sys::NO_REGS`], and none of those comes here.
    pub fn get(&mut self, register: Register) -> u64 {
        self.fill(&[]);
        // SAFETY: the handle came from QEMU, and the buffer is a live GByteArray.
        unsafe { sys::qemu_plugin_read_register(register.0, self.buffer) };
        let append = |value: u64, byte: &u8| value << 8 | u64::from(*byte);
        if self.big_endian {
            self.bytes().iter().fold(0, append)
        } else {
            self.bytes().iter().rfold(0, append)
        }
    }

    /// Writes a register, which on a big-endian guest must have 64 bits. It must not be the program
    /// counter, for which QEMU aborts. QEMU may refuse an x86 selector whose descriptor the guest
    /// has since removed, and then keeps the old one.
    pub fn set(&mut self, register: Register, value: u64) {
        self.fill(&if self.big_endian {
            value.to_be_bytes()
        } else {
            value.to_le_bytes()
        });
        // SAFETY: as in `get`; and the buffer's storage covers any register.
        unsafe { sys::qemu_plugin_write_register(register.0, self.buffer) };
    }

    /// The physical page that the virtual `address` is in, if it is mapped.
    pub fn page_of(&mut self, address: u64) -> Option<u64> {
        let mut physical: u64 = 0;
        // SAFETY: there is a current vCPU.
        let mapped = unsafe { sys::qemu_plugin_translate_vaddr(address, &mut physical) };
        mapped.then_some(physical & !super::target::PAGE_OFFSET)
    }

    /// Reads guest memory, if it is there.
    pub fn read<T: FromBytes>(&mut self, space: Space, address: u64) -> Option<T> {
        T::read_from_bytes(self.fetch(space, address, size_of::<T>())?).ok()
    }

    /// Fills `bytes` from guest memory, and says whether it was there.
    pub fn read_into(&mut self, space: Space, address: u64, bytes: &mut [u8]) -> bool {
        let found = self.fetch(space, address, bytes.len());
        found.map(|found| bytes.copy_from_slice(found)).is_some()
    }

    fn fetch(&mut self, space: Space, address: u64, length: usize) -> Option<&[u8]> {
        // SAFETY: there is a current vCPU, and QEMU sizes the buffer.
        let done = unsafe {
            match space {
                Space::Virtual => sys::qemu_plugin_read_memory_vaddr(address, self.buffer, length),
                Space::Physical => {
                    sys::qemu_plugin_read_memory_hwaddr(address, self.buffer, length)
                        == sys::HWADDR_OK
                }
            }
        };
        done.then(|| self.bytes())
    }

    /// Writes guest memory, and says whether it was there.
    pub fn write<T: IntoBytes + Immutable + ?Sized>(
        &mut self,
        space: Space,
        address: u64,
        value: &T,
    ) -> bool {
        self.fill(value.as_bytes());
        // SAFETY: there is a current vCPU, and the buffer is a live GByteArray.
        unsafe {
            match space {
                Space::Virtual => sys::qemu_plugin_write_memory_vaddr(address, self.buffer),
                Space::Physical => {
                    sys::qemu_plugin_write_memory_hwaddr(address, self.buffer) == sys::HWADDR_OK
                }
            }
        }
    }

    fn fill(&mut self, bytes: &[u8]) {
        let length = u32::try_from(bytes.len()).expect("a device writes less than 4 GiB at once");
        // SAFETY: the buffer is a live GByteArray, which has just been given this length.
        unsafe {
            sys::g_byte_array_set_size(self.buffer, length);
            (*self.buffer)
                .data
                .copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
        }
    }

    fn bytes(&self) -> &[u8] {
        // SAFETY: the buffer is a live GByteArray with storage, and only `&mut self` changes it.
        unsafe { slice::from_raw_parts((*self.buffer).data, (*self.buffer).len as usize) }
    }
}
