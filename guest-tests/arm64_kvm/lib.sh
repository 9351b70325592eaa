# shellcheck shell=sh
# Checks of the KVM adapter on arm64. An exit is slow in the nested rig, so they sample slowly.

. /guest-tests/arm64/lib.sh

tracing=/sys/kernel/tracing

# kprobes FUNCTION OFFSET...: replaces all kprobes with one at each offset that can have one.
kprobes() {
	[ -e $tracing/kprobe_events ] || mount -t tracefs none $tracing
	[ ! -e $tracing/events/kprobes ] || echo 0 >$tracing/events/kprobes/enable
	: >$tracing/kprobe_events
	probed=$1
	shift
	for offset; do echo "p $probed+$offset" >>$tracing/kprobe_events; done 2>/dev/null
	[ $# = 0 ] || echo 1 >$tracing/events/kprobes/enable
}

# check_debugging [WRAPPER]...: what holds with any PMU, or none. The kernel was booted with an
# argument that makes it WARN once.
check_debugging() {
	same warning "$(dmesg | grep -c 'cut here'), $(dmesg | grep -c 'WARNING: .*rcu_init_geometry')" '1, 1'
	dmesg -c >/dev/null
	same single-step "$("$@" workload steps 5)" $((LOOP_INSTRUCTIONS * 5))
	same watchpoint-and-breakpoint "$("$@" workload watch 25)" '25 25'
	kprobes __arm64_sys_sync 0
	"$@" sh -c 'sync; sync; sync'
	same kprobe "$(awk '{ print $2, $3 }' $tracing/kprobe_profile)" '3 0'
	kprobes none
}

check_pmuv3() {
	check_driver armv8_pmuv3 7
	logged kaslr 'KASLR enabled'
	check_debugging perf stat -o /dev/null -e cycles
	same unavailable-event-is-not-supported "$(count branch-misses true)" '<not supported>'
	succeeds user-read-traps workload mrs_traps 0
}

# check_interrupts PERIOD: that many cycles give the 75/25 job some 600 samples.
check_interrupts() {
	check_split split 5 cycles:u -g -c "$1" taskset -c $(($(nproc) - 1)) workload split 1200000000
	check_call_graph
	record period-of-one cycles -c 1 workload flags 100000000
	tabulate
	verdict period-of-one-samples "$(samples_in flags_job)" test "$(samples_in flags_job)" -ge 10
}

# check_measured: counting and sampling where the host counts.
check_measured() {
	beside_busy_cpu check_known_loop instructions:u 1% 20000000
	check_hotplug 1%
	check_interrupts 8000009
}
