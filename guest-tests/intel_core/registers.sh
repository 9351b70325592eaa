# shellcheck shell=sh
# Intel's core PMU as the driver and the msr module see it, on every back end.

. /guest-tests/x86/lib.sh

check_intel_registers() {
	logged driver 'Performance Events:.*full-width counters, Intel PMU driver'
	logged version '\.\.\. version: +4$'
	logged counters '\.\.\. generic (registers|counters): +4$'
	logged fixed-counters '\.\.\. fixed-purpose (events|counters): +3$'
	allow_msr_access
	breaks x86.reserved-bits
	check_msr_keeps legacy-write-sign-extends 0xc4 0x123480000000 0xffff80000000
	check_msr_keeps full-width-write 0x4c4 0x123480000000 0x123480000000
	check_msr_absent fifth-counter-raises-gp 0xc5
	check_msr_refuses select-reserved-bit 0x189 0x100000000
	check_msr_refuses counter-reserved-bit 0x4c4 0x1000000000000
	check_msr_refuses fixed-control-reserved-bit 0x38d 0x1000
	check_msr_refuses global-control-reserved-bit 0x38f 0x10
	check_msr_refuses debug-control-reserved-bit 0x1d9 0x80
	check_msr_refuses global-status-is-read-only 0x38e 0
}
