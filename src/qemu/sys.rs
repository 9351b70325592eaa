//! The part of QEMU's plugin interface, version 7 (QEMU 11.1), that the plugin uses. The loading process
//! supplies these symbols, GLib's among them.

use std::ffi::{c_char, c_int, c_uint, c_void};

pub const VERSION: c_int = 7;

pub const NO_REGS: c_uint = 0;
pub const R_REGS: c_uint = 1;
pub const RW_REGS_PC: c_uint = 3;
pub const COND_ALWAYS: c_uint = 1;
pub const COND_NE: c_uint = 3;
pub const COND_LT: c_uint = 4;
pub const INLINE_ADD: c_uint = 0;
pub const INLINE_STORE: c_uint = 1;
pub const MEM_R: c_uint = 1;
pub const MEM_W: c_uint = 2;
pub const MEM_RW: c_uint = 3;
pub const DISCON_INTERRUPT: c_int = 1;
pub const DISCON_EXCEPTION: c_int = 2;
pub const HWADDR_OK: c_uint = 0;

pub type Id = u64;
pub type Handle = *mut c_void;
/// A callback's user data. QEMU never looks inside the pointer, so it carries plain numbers.
pub type Data = u64;
pub type Callback = extern "C" fn(Data);
pub type VcpuCallback = extern "C" fn(c_uint, Data);
pub type MemoryCallback = extern "C" fn(c_uint, u32, u64, Data);

#[repr(C)]
pub struct Info {
    pub target_name: *const c_char,
    pub min_version: c_int,
    pub current_version: c_int,
    pub system_emulation: bool,
    pub smp_vcpus: c_int,
    pub max_vcpus: c_int,
}

/// The public head of GLib's `GArray` and `GByteArray`.
#[repr(C)]
pub struct Array<T> {
    pub data: *mut T,
    pub len: c_uint,
}

#[repr(C)]
pub struct RegisterDescriptor {
    pub handle: Handle,
    pub name: *const c_char,
    pub feature: *const c_char,
    pub is_readonly: bool,
}

/// A 64-bit member of each vCPU's scoreboard entry.
#[repr(C)]
pub struct Member {
    pub scoreboard: Handle,
    pub offset: usize,
}

unsafe extern "C" {
    pub fn g_array_free(array: *mut Array<RegisterDescriptor>, free_segment: c_int) -> *mut c_char;
    pub safe fn g_byte_array_new() -> *mut Array<u8>;
    pub fn g_byte_array_set_size(array: *mut Array<u8>, length: c_uint) -> *mut Array<u8>;

    // QEMU checks the id, so these cannot be misused.
    pub safe fn qemu_plugin_reset(id: Id, done: Callback, data: Data);
    pub safe fn qemu_plugin_register_atexit_cb(id: Id, callback: Callback, data: Data);
    pub safe fn qemu_plugin_register_flush_cb(id: Id, callback: Callback, data: Data);
    pub safe fn qemu_plugin_register_vcpu_init_cb(id: Id, callback: VcpuCallback, data: Data);
    pub safe fn qemu_plugin_register_vcpu_tb_trans_cb(
        id: Id,
        callback: extern "C" fn(Handle, Data),
        data: Data,
    );
    pub safe fn qemu_plugin_register_vcpu_discon_cb(
        id: Id,
        kinds: c_int,
        callback: extern "C" fn(c_uint, c_int, u64, u64, Data),
        data: Data,
    );

    pub safe fn qemu_plugin_scoreboard_new(entry_size: usize) -> Handle;
    pub fn qemu_plugin_scoreboard_find(scoreboard: Handle, vcpu: c_uint) -> *mut c_void;

    pub fn qemu_plugin_tb_vaddr(block: Handle) -> u64;
    pub fn qemu_plugin_tb_n_insns(block: Handle) -> usize;
    pub fn qemu_plugin_tb_get_insn(block: Handle, index: usize) -> Handle;
    pub fn qemu_plugin_insn_vaddr(instruction: Handle) -> u64;
    pub fn qemu_plugin_insn_haddr(instruction: Handle) -> *mut c_void;
    pub fn qemu_plugin_insn_data(instruction: Handle, into: *mut u8, capacity: usize) -> usize;

    pub fn qemu_plugin_register_vcpu_tb_exec_cb(
        block: Handle,
        callback: VcpuCallback,
        flags: c_uint,
        data: Data,
    );
    pub fn qemu_plugin_register_vcpu_tb_exec_cond_cb(
        block: Handle,
        callback: VcpuCallback,
        flags: c_uint,
        condition: c_uint,
        member: Member,
        operand: u64,
        data: Data,
    );
    pub fn qemu_plugin_register_vcpu_tb_exec_inline_per_vcpu(
        block: Handle,
        operation: c_uint,
        member: Member,
        operand: u64,
    );
    pub fn qemu_plugin_register_vcpu_insn_exec_cb(
        instruction: Handle,
        callback: VcpuCallback,
        flags: c_uint,
        data: Data,
    );
    pub fn qemu_plugin_register_vcpu_insn_exec_cond_cb(
        instruction: Handle,
        callback: VcpuCallback,
        flags: c_uint,
        condition: c_uint,
        member: Member,
        operand: u64,
        data: Data,
    );
    pub fn qemu_plugin_register_vcpu_mem_cb(
        instruction: Handle,
        callback: MemoryCallback,
        flags: c_uint,
        accesses: c_uint,
        data: Data,
    );

    pub fn qemu_plugin_register_vcpu_mem_inline_per_vcpu(
        instruction: Handle,
        accesses: c_uint,
        operation: c_uint,
        member: Member,
        operand: u64,
    );
    pub fn qemu_plugin_get_hwaddr(access: u32, address: u64) -> Handle;
    pub fn qemu_plugin_hwaddr_is_io(place: Handle) -> bool;
    pub fn qemu_plugin_hwaddr_phys_addr(place: Handle) -> u64;

    pub fn qemu_plugin_translate_vaddr(address: u64, physical: *mut u64) -> bool;

    pub fn qemu_plugin_get_registers() -> *mut Array<RegisterDescriptor>;
    pub fn qemu_plugin_read_register(register: Handle, append_to: *mut Array<u8>) -> bool;
    pub fn qemu_plugin_write_register(register: Handle, value: *mut Array<u8>) -> bool;
    pub fn qemu_plugin_set_pc(address: u64) -> !;
    pub fn qemu_plugin_read_memory_vaddr(address: u64, into: *mut Array<u8>, length: usize)
    -> bool;
    pub fn qemu_plugin_write_memory_vaddr(address: u64, bytes: *mut Array<u8>) -> bool;
    pub fn qemu_plugin_read_memory_hwaddr(
        address: u64,
        into: *mut Array<u8>,
        length: usize,
    ) -> c_uint;
    pub fn qemu_plugin_write_memory_hwaddr(address: u64, bytes: *mut Array<u8>) -> c_uint;
}
