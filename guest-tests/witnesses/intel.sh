#!/bin/sh
# intel.sh LEAF:FIELD=VALUE...: the witnesses of Intel's PMU and of resctrl. It needs two vCPUs.

. /guest-tests/witnesses/x86.sh

# resctrl_test NAME WAYS [COMMAND...]: that selftest passes on so many ways, and the command then succeeds.
resctrl_test() {
	resctrl_case=$1
	hear /selftests/resctrl_tests -t "$1" -n "$2"
	shift 2
	testifies "$resctrl_case" "^ok 1 $resctrl_case: test" "$@"
}

# The test is content if nothing ever misses.
# shellcheck disable=SC2317 # resctrl_test calls it
misses_rise() {
	sed -n 's/^# Average LLC val: //p' log.txt | tee misses.txt | sed 's/^/fact misses /'
	[ "$(wc -l <misses.txt)" -gt 1 ] && sort -c -n -u misses.txt
}

check_cpuid "$@"
check_perf_with_overflows cpu
# These come last, because the cache model runs on after them.
# CMT passes any result within 2 MB, so its span is 10 MiB.
resctrl_test CMT 10
# On more than three ways, LRU can miss every line under two masks, and L3_CAT wants a difference.
resctrl_test L3_CAT 3 misses_rise
resctrl_test L3_NONCONT_CAT 3
finish
