# shellcheck shell=sh
# Resource monitoring, on every back end.

. /guest-tests/x86/traffic.sh

# check_rdt_registers RMIDS CLASSES
check_rdt_registers() {
	logged driver 'resctrl: L3 monitoring detected'
	check_l3_is_shared
	allow_msr_access
	breaks x86.reserved-bits
	check_msr_refuses rmid-out-of-range 0xc8f "$1"
	check_msr_refuses class-out-of-range 0xc8f $((($2 ? $2 : 1) << 32))
	check_msr_refuses select-reserved-bit 0xc8d 0x101
	check_msr_refuses counter-is-read-only 0xc8e 0
	check_msr_refuses mask-with-a-gap 0xc90 5
	erroneous=4
	if grep -q AuthenticAMD /proc/cpuinfo; then
		check_msr_refuses select-rmid-out-of-range 0xc8d $(($1 << 32 | 1))
	else
		erroneous="$erroneous $(($1 << 32 | 1))"
	fi
	for select in $erroneous; do
		workload wrmsr 0xc8d "$select" >/dev/null
		same error-bit "$(workload rdmsr 0xc8e)" 0x8000000000000000
	done
	mount_resctrl
	same rmids "$(cat $RESCTRL/info/L3_MON/num_rmids)" "$1"
}

# in_group GROUP KIB PASSES: sweeps a buffer that is in no cache at first.
in_group() {
	taskset -c "$LAST_CPU" workload sweep_in_group "$2" "$3" $SWEEP_KIB >"$RESCTRL/$1/tasks"
}

# check_bandwidth GROUP PASSES
check_bandwidth() {
	in_group "$1" $SWEEP_KIB "$2"
	for event in mbm_total_bytes mbm_local_bytes; do
		near $event "$(monitored "$1" $event)" $(($2 * SWEEP_KIB * 1024)) 5%
	done
}
