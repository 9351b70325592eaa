//! The rules themselves. Numbers are spelt out, so that any host can write any architecture's.

use seccompiler::TargetArch;
use serde_json::{Value, json};

use super::Part;

type Named = (&'static str, u32);

const PERF_IOCTLS: &[Named] = &[
    ("PERF_EVENT_IOC_ENABLE", 0x2400),
    ("PERF_EVENT_IOC_DISABLE", 0x2401),
    ("PERF_EVENT_IOC_PERIOD", 0x4008_2404),
];
/// These have an event's overflow signal the vCPU's thread.
const PERF_FCNTLS: &[Named] = &[("F_SETFL", 4), ("F_SETSIG", 10), ("F_SETOWN_EX", 15)];

const ADAPTER_IOCTLS: &[Named] = &[("KVM_RUN", 0xae80), ("KVM_GET_MP_STATE", 0x8004_ae98)];
const X86_ADAPTER_IOCTLS: &[Named] = &[
    ("KVM_GET_REGS", 0x8090_ae81),
    ("KVM_SET_REGS", 0x4090_ae82),
    ("KVM_GET_SREGS", 0x8138_ae83),
    ("KVM_SET_SREGS", 0x4138_ae84),
    ("KVM_GET_LAPIC", 0x8400_ae8e),
    ("KVM_NMI", 0xae9a),
    ("KVM_SIGNAL_MSI", 0x4020_aea5),
    ("KVM_SET_GUEST_DEBUG, for kvm.rdpmc=breakpoint", 0x4048_ae9b),
    ("KVM_GET_DEBUGREGS, for kvm.rdpmc=breakpoint", 0x8080_aea1),
    ("KVM_SET_DEBUGREGS, for kvm.rdpmc=breakpoint", 0x4080_aea2),
];
const ARM64_ADAPTER_IOCTLS: &[Named] = &[
    ("KVM_IRQ_LINE", 0x4008_ae61),
    ("KVM_GET_ONE_REG", 0x4010_aeab),
    ("KVM_SET_ONE_REG", 0x4010_aeac),
];

/// What the reference VMM reads to save a vCPU, beyond what the adapter may.
const X86_SAVING_IOCTLS: &[Named] = &[
    ("KVM_GET_MSRS", 0xc008_ae88),
    ("KVM_GET_CPUID2", 0xc008_ae91),
    ("KVM_GET_VCPU_EVENTS", 0x8040_ae9f),
    ("KVM_GET_TSC_KHZ", 0xaea3),
    ("KVM_GET_XSAVE", 0x9000_aea4),
    ("KVM_GET_XCRS", 0x8188_aea6),
    ("KVM_KVMCLOCK_CTRL", 0xaead),
];
const ARM64_SAVING_IOCTLS: &[Named] = &[
    ("KVM_GET_VCPU_EVENTS", 0x8040_ae9f),
    ("KVM_GET_REG_LIST", 0xc008_aeb0),
];

const PROT_EXEC: u32 = 4;
const MAP_ANONYMOUS: u32 = 0x20;

/// The rules of `part`.
pub fn of(part: Part, arch: TargetArch) -> Vec<Value> {
    let x86 = arch == TargetArch::x86_64;
    let ioctls = |on_x86, on_arm64| when("ioctl", 1, if x86 { on_x86 } else { on_arm64 });
    let lists = match part {
        Part::Runtime => vec![
            calls("brk madvise mremap munmap", "the allocator"),
            vec![
                masked(
                    "mmap",
                    &[(2, PROT_EXEC, 0), (3, MAP_ANONYMOUS, MAP_ANONYMOUS)],
                ),
                masked("mprotect", &[(2, PROT_EXEC, 0)]),
            ],
            calls("futex sched_yield", "locks and channels"),
            calls("clock_gettime clock_nanosleep restart_syscall", "the time"),
            calls("rt_sigprocmask rt_sigreturn sigaltstack", "signals"),
            calls("getpid gettid tgkill", "kicking a vCPU, and aborting"),
            calls("close write", "descriptors that it has"),
            when("fcntl", 1, &[("F_GETFD, in a debug build", 1)]),
            calls("exit exit_group", "ending"),
        ],
        Part::Vcpu => vec![
            calls("read", "a host event's count"),
            when("ioctl", 1, PERF_IOCTLS),
            when("fcntl", 1, PERF_FCNTLS),
            calls("timer_settime timer_delete", "deadlines"),
            when("ioctl", 1, ADAPTER_IOCTLS),
            ioctls(X86_ADAPTER_IOCTLS, ARM64_ADAPTER_IOCTLS),
        ],
        Part::OwnCounters => vec![calls("perf_event_open", "for kvm.source=perf or auto")],
        Part::BrokerLink => vec![
            when("socket", 0, &[("AF_UNIX", 1)]),
            calls("connect recvmsg sendmsg", "the broker"),
            when("fcntl", 1, &[("F_SETFD", 2)]),
        ],
        Part::ReferenceVcpu => vec![
            calls("timerfd_settime", "serial ports"),
            ioctls(X86_SAVING_IOCTLS, ARM64_SAVING_IOCTLS),
        ],
        Part::ReferenceEvents => vec![
            calls("epoll_create1 epoll_ctl epoll_pwait", "the event loop"),
            calls(if x86 { "epoll_wait" } else { "" }, "the event loop"),
            calls("read timerfd_settime", "serial ports"),
        ],
    };
    lists.concat()
}

fn calls(names: &str, comment: &str) -> Vec<Value> {
    let rule = |name| json!({ "syscall": name, "comment": comment });
    names.split_whitespace().map(rule).collect()
}

/// Allows `call` with each of `values` as the argument at `index`.
fn when(call: &str, index: u8, values: &[Named]) -> Vec<Value> {
    let rule = |(name, value): &Named| {
        let argument = json!({ "index": index, "type": "dword", "op": "eq", "val": value });
        json!({ "syscall": call, "args": [argument], "comment": name })
    };
    values.iter().map(rule).collect()
}

/// Allows `call` if each argument, by its index, has that value under that mask.
fn masked(call: &str, arguments: &[(u8, u32, u32)]) -> Value {
    let condition = |(index, mask, value): &(u8, u32, u32)| json!({ "index": index, "type": "dword", "op": { "masked_eq": mask }, "val": value });
    let arguments: Vec<_> = arguments.iter().map(condition).collect();
    json!({ "syscall": call, "args": arguments, "comment": "the allocator: no code, and no file" })
}
