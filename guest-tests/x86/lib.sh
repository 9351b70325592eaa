# shellcheck shell=sh
# Checks that hold for every x86 core PMU, on every back end.

. /guest-tests/lib.sh

allow_msr_access() {
	modprobe msr
	echo on >/sys/module/msr/parameters/allow_writes
}

# check_msr_keeps NAME MSR WRITTEN KEPT: the write is accepted, and only those bits stay.
check_msr_keeps() {
	original=$(workload rdmsr "$2")
	same "$1" "$(workload wrmsr "$2" "$3") $(workload rdmsr "$2")" "done $4"
	workload wrmsr "$2" "$original" >/dev/null
}

# check_msr_refuses NAME MSR WRITTEN
check_msr_refuses() {
	same "$1" "$(workload wrmsr "$2" "$3")" GP
}

# check_msr_absent NAME MSR
check_msr_absent() {
	same "$1" "$(workload rdmsr "$2") $(workload wrmsr "$2" 0)" 'GP GP'
}

# check_rdpmc TOLERANCE [ROUNDS]
check_rdpmc() {
	rdpmc_rounds=${2:-100000000}
	near user-rdpmc "$(workload rdpmc "$rdpmc_rounds")" $((LOOP_INSTRUCTIONS * rdpmc_rounds)) "$1"
	check_rdpmc_faults
}

check_rdpmc_faults() {
	succeeds rdpmc-without-pce-raises-gp workload rdpmc_gp 0 0
	succeeds rdpmc-of-missing-counter-raises-gp workload rdpmc_gp 99 1
}

nmis() {
	awk '$1 == "NMI:" { for (i = 2; i <= NF; i++) sum += $i; print sum }' /proc/interrupts
}

check_nmi_watchdog() {
	echo 1 >/proc/sys/kernel/watchdog_thresh
	echo 1 >/proc/sys/kernel/nmi_watchdog
	logged watchdog-enabled 'NMI watchdog: Enabled'
	nmis_before=$(nmis) tries=0
	while [ "$(nmis)" = "$nmis_before" ] && [ $((tries += 1)) -le 40 ]; do
		taskset 1 workload loop 100000000
	done
	verdict watchdog-interrupts "$(($(nmis) - nmis_before))" test "$(nmis)" -gt "$nmis_before"
	echo 0 >/proc/sys/kernel/nmi_watchdog
	echo 10 >/proc/sys/kernel/watchdog_thresh
}

# check_exact_core COUNTERS: counting and sampling where instructions and branches are exact, and
# that many counters can count instructions.
check_exact_core() {
	beside_busy_cpu check_known_loop instructions:u 0.001%
	near branches "$(growth branches:u loop 10000000 20000000)" 10000000 0.001%
	check_faults instructions:u
	near repeated-string "$(growth instructions:u strings 100 300)" 1200 50
	check_multiplexing instructions:u "$1"
	check_rdpmc 0.001%
	check_split split 2 cycles:u -g -c 200003 workload split 100000000
	check_call_graph
	record flags cycles -c 100003 workload flags 10000000
	tabulate
	verdict kernel-samples "$(samples_in '\\[k\\]')" test "$(samples_in '\\[k\\]')" -gt 0
	check_nmi_watchdog
}
