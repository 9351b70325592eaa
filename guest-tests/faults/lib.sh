# shellcheck shell=sh
# shellcheck disable=SC2034 # the tests use these
# Each script here provokes one fault at its default value. The FAULT_ variables hold
# the fault's own declaration of what a correct driver does.

. /guest-tests/lib.sh

# Otherwise perf would drop samples of its own accord on a busy host. The rate cannot be set
# while the share is zero.
echo 25 >/proc/sys/kernel/perf_cpu_time_max_percent
echo 10000000 >/proc/sys/kernel/perf_event_max_sample_rate
echo 0 >/proc/sys/kernel/perf_cpu_time_max_percent

# The interrupts that the PMU's driver has been offered.
interrupts_taken() {
	awk '/^ *(NMI|CMS):| arm-pmu$/ { for (i = 2; $i ~ /^[0-9]+$/; i++) sum += $i } END { print sum + 0 }' /proc/interrupts
}

# sample PERIOD SLICES ROUNDS [PAUSE-ROUNDS SLEEP-MICROSECONDS]: runs `workload sampled`, and sets
# the variables that it reads, with `cycles` and `due` for what the job ran, and `interrupts`.
sample() {
	interrupts=$(interrupts_taken)
	taskset 1 workload sampled "$@" >sampled.txt
	same sampling-runs $? 0
	read -r counted samples last_samples skid <sampled.txt
	interrupts=$(($(interrupts_taken) - interrupts))
	cycles=$((LOOP_INSTRUCTIONS * $2 * $3))
	due=$((cycles / $1))
	fact interrupts $interrupts
}

# The job's system calls add a little.
check_count() {
	near count "$counted" "$cycles" "$FAULT_COUNT_ERROR.2%"
}

check_no_sample_lost() {
	near samples "$samples" "$due" 2
}

check_samples_lost() {
	verdict samples-lost "$samples of $due" test "$samples" -lt $((due * 95 / 100))
}

check_sampling_goes_on() {
	verdict sampling-goes-on "$last_samples samples in the last quarter" test "$last_samples" -gt 0
}

# check_stray_interrupts LEAST: the handler ran that often with nothing to sample. Linux on x86 must
# claim most of these, unless the fault declares otherwise.
check_stray_interrupts() {
	strays=$((interrupts - samples))
	verdict stray-interrupts "$strays of $interrupts" test "$strays" -ge "$1"
	[ -z "$FAULT_LOGS" ] || return 0
	unclaimed=$(dmesg | grep -c 'NMI received for unknown reason')
	verdict strays-are-claimed "$unclaimed of $strays unclaimed" test $((2 * unclaimed)) -le "$strays"
}

finish_fault() {
	while read -r pattern; do
		[ -z "$pattern" ] || logged declared-line "$pattern"
	done <<-END
		$FAULT_LOGS
	END
	finish
}
