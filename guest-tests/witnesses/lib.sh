# shellcheck shell=sh
# Other people's tests. Many of them pass when they have nothing to test, so each check here also
# looks for a sign that the hardware took part, and fails under `--pmu none`.

. /guest-tests/lib.sh

# hear COMMAND...: runs a witness, whose output goes to log.txt.
hear() {
	interrupts_before=$(pmu_interrupts) heard_from=$(date +%s)
	"$@" >log.txt 2>&1
}

# testifies NAME RESULT [COMMAND...]: the witness printed a line that matches RESULT, and the command
# then succeeds.
testifies() {
	testifies_name=$1 testifies_result=$2
	shift 2
	if says "$testifies_result"; then
		verdict "$testifies_name" "passed in $(($(date +%s) - heard_from)) s${1:+, and must show: $*}" "${@:-true}"
	else
		verdict "$testifies_name" "$(tail -n 8 log.txt | tr -s ' \n' ' ')" false
	fi
}

# perf_test CASE [COMMAND...]: that case of `perf test` passes, and the command then succeeds.
perf_test() {
	perf_case=$1
	shift
	hear perf test --sequential -vv "$perf_case"
	testifies "$perf_case" ": $perf_case +: Ok\$" "$@"
}

# says PATTERN: the witness's log has a line that matches.
says() {
	grep -aqE "$1" log.txt
}

pmu_interrupts() {
	awk -v cpus="$(nproc)" '/PMI:|arm-pmu|CMS:/ { for (i = 2; i <= cpus + 1; i++) sum += $i } END { print sum + 0 }' /proc/interrupts
}

interrupted() {
	[ "$(pmu_interrupts)" -gt "$interrupts_before" ]
}

# The case tries a software clock if it cannot have cycles, and is content with no samples.
cycle_samples() {
	says 'Bytes read match' && ! says "Parsing event 'cpu-clock"
}

# check_perf_anywhere PMU: the cases that every architecture has. PMU is the driver's name in sysfs.
check_perf_anywhere() {
	perf_test 'Parsing of all PMU events from sysfs' says "Attempt to add: $1[_0-9]*/"
	perf_test 'Use a dummy software event to keep tracking'
	perf_test 'Track with sched_switch' says '^[0-9]+ events recorded'
	kernel_symbols shown
	perf_test 'Object code reading' cycle_samples
	kernel_symbols hidden
}

# check_perf_with_overflows PMU: the same, and the cases for counters that interrupt and that
# programs can read.
check_perf_with_overflows() {
	check_perf_anywhere "$1"
	perf_test 'User space counter reading of instructions'
	perf_test 'User space counter reading of cycles'
	perf_test 'Perf time to TSC'
	hear /selftests/remove_on_exec
	testifies remove_on_exec '^# Totals: pass:[1-9][0-9]* fail:0 .*skip:0 error:0'
}
