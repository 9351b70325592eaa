# shellcheck shell=sh
# AMD's core PMU as the driver and the msr module see it, on every back end.

. /guest-tests/x86/lib.sh

# check_amd_registers VERSION: 2 with PerfMonV2, else 0.
check_amd_registers() {
	logged driver 'Performance Events:.*AMD PMU driver'
	logged version "\.\.\. version: +$1\$"
	logged counters '\.\.\. generic (registers|counters): +6$'
	allow_msr_access
	breaks x86.reserved-bits
	check_msr_keeps select-ignores-reserved-bits 0xc001020a 0xffffffffffbfffff 0x30fff97ffff
	check_msr_keeps counter-has-48-bits 0xc001020b 0xffffffffffffffff 0xffffffffffff
	check_msr_absent seventh-counter-raises-gp 0xc001020d
	if [ "$1" = 2 ]; then
		check_msr_keeps global-status-ignores-writes 0xc0000300 0xffffffffffffffff 0x0
	else
		check_msr_absent global-control-raises-gp 0xc0000301
	fi
}
