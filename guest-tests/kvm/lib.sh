# shellcheck shell=sh
# Checks of the KVM adapter that hold for either source. An exit is slow in the nested rig, so
# they sample and rotate events slowly.

. /guest-tests/amd_core/registers.sh

# check_interrupts PERIOD: that many cycles give the 75/25 job some 600 samples.
check_interrupts() {
	check_split split 5 cycles:u -g -c "$1" workload split 2400000000
	check_call_graph
	record period-of-one cycles -c 1 workload flags 50000000
	tabulate
	verdict period-of-one-samples "$(samples_in flags_job)" test "$(samples_in flags_job)" -ge 10
	check_nmi_watchdog
	fact interrupts "$(nmis)"
}
