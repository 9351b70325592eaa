# shellcheck shell=sh
# Checks that hold for both arm64 PMUs.

. /guest-tests/lib.sh

pmu_interrupts() {
	awk '$NF == "arm-pmu" { for (i = 2; $i ~ /^[0-9]+$/; i++) sum += $i; print sum }' /proc/interrupts
}

# check_driver NAME COUNTERS
check_driver() {
	logged driver "enabled with $1 PMU driver, $2 .*counters available"
	# On KVM, the kernel's arguments turn perf's throttle off.
	same driver-is-quiet "$(dmesg -r | grep -E '^<[0-4]>.*(perf|PMU|pmu)' | grep -v 'throttling disabled')" ''
}

# check_hotplug TOLERANCE: the second processor counts after being off, and an event that stays
# open meanwhile carries on.
check_hotplug() {
	online=/sys/devices/system/cpu/cpu1/online
	[ -e $online ] || return 0
	cycle="echo 0 >$online && echo 1 >$online && taskset 2 workload loop"
	count instructions:u sh -c "$cycle 10000000" >before.txt
	near known-loop-across-hotplug "$(($(count instructions:u sh -c "$cycle 90000000") - $(cat before.txt)))" \
		$((LOOP_INSTRUCTIONS * 80000000)) "$1"
}

# check_exact_core: counting and sampling where instructions are exact.
check_exact_core() {
	beside_busy_cpu check_known_loop instructions:u 0.001%
	check_faults instructions:u
	check_hotplug 0.001%
	# On the last processor, which may just have come back.
	check_split split 2 cycles:u -g -c 200003 taskset -c $(($(nproc) - 1)) workload split 100000000
	check_call_graph
	record flags cycles -c 100003 workload flags 10000000
	tabulate
	# Apple's driver accepts only events that leave guests out.
	record kernel cycles:kH -c 100003 workload faults 20000
	tabulate
	verdict kernel-samples "$(samples_in '\\[k\\]')" test "$(samples_in '\\[k\\]')" -gt 0
}
