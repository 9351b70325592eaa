#!/bin/sh
# What Linux's driver never shows, because it unmasks LVTPC and leaves freezing off. The guest has a
# model for which the driver is the generic one, and either x2APIC mode or `iomem=relaxed`.

. /guest-tests/intel_core/registers.sh

DEBUGCTL=0x1d9 PMC3=0xc4 PERFEVTSEL3=0x189 GLOBAL_STATUS=0x38e GLOBAL_CTRL=0x38f

check_intel_registers
fact x2apic "$(dmesg | grep -c 'x2apic enabled')"
logged generic-driver 'generic architected perfmon'

# lvtpc [VALUE]: writes it, or prints it.
lvtpc() {
	if ! dmesg | grep -q 'x2apic enabled'; then
		devmem 0xfee00340 32 "$@"
	elif [ $# = 0 ]; then
		workload rdmsr 0x834
	else
		workload wrmsr 0x834 "$1"
	fi
}

# overflow: has a counter of user-mode instructions overflow, with its interrupt on.
overflow() {
	workload wrmsr $PMC3 0xfffffc00
	workload wrmsr $PERFEVTSEL3 0x5100c0
	workload wrmsr $GLOBAL_CTRL 8
	taskset 1 workload loop 1000
} >/dev/null

# As a fixed interrupt, the PMI goes to Linux's handler for APIC errors, which only ends it.
lvtpc 0xfe >/dev/null
overflow
same pmi-masks-lvtpc $(($(lvtpc))) $((0x100fe))
workload wrmsr $DEBUGCTL 0x1000 >/dev/null
overflow
same pmi-freezes "$(workload rdmsr $GLOBAL_STATUS)" 0x800000000000008
near frozen-count "$(($(workload rdmsr $PMC3)))" 0 512
finish
