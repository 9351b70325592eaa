#!/bin/sh
# The counter facility's drivers. The guest needs s390-tools.

. /guest-tests/lib.sh

# describes NAME OPTION PATTERN: lscpumf prints a line that matches.
describes() {
	line=$(lscpumf "$2" 2>&1 | grep -E -m 1 "$3")
	verdict "lscpumf-$1" "${line:-nothing matches $3}" test -n "$line"
}

for driver in cpum_sf cpum_cf cpum_cf_diag; do
	succeeds "$driver-registers" cat "/sys/bus/event_source/devices/$driver/type"
done
same facility-list "$(workload facilities 4)" '40 67 68 142 '
same short-facility-list "$(workload facilities 2)" '40 67 68 '

describes version -i 'Version: 3\.6'
for set in Basic Problem-State Crypto-Activity Extended MT-diagnostic; do
	describes "$set" -i "$set [Cc]ounter [Ss]et"
done
describes interval -i 'Minimum: +800 cycles'
describes basic -i 'basic: .*32 bytes'
describes diagnostic -i 'diagnostic: .*112 bytes'
describes counter -c 'PROBLEM_STATE_INSTRUCTIONS'
describes sampling-event -s 'SF_CYCLES_BASIC_DIAG'

beside_busy_cpu check_known_loop instructions:u 0.001% 50000000
check_faults instructions:u
near execute-counts-once "$(growth instructions:u execute 300000 800000)" $((LOOP_INSTRUCTIONS * 500000)) 20

# shellcheck disable=SC2046 # one count a word
set -- $(count cycles,instructions,cycles:u,instructions:u,cpum_cf/L1I_DIR_WRITES/ workload loop 10000000)
near problem-state-cycles "$3" $((LOOP_INSTRUCTIONS * 10000000)) 1%
near cycles-follow-instructions "$1" "$2" 1%
verdict all-states "$2 against $4 in the problem state" test "$2" -gt $(($4 + 10000))
same unavailable-counter-stays-still "$5" 0

# This driver stores whole sets with STCCTM, at each context switch. By frequency, perf also stops and
# restarts the event to adjust its period, and the samples need not add up.
succeeds sets-record perf record -q -B -N --no-bpf-event -o perf.data -R -c 1 -e cpum_cf_diag/CF_DIAG/ workload loop 10000000
in_sets=0
for value in $(perf report -i perf.data -D 2>/dev/null | grep -A 2 'Counterset:1 ' | sed -n 's/.*Counter:001 .*Value://p'); do
	in_sets=$((in_sets + value))
done
near sets-problem-state-instructions "$in_sets" $((LOOP_INSTRUCTIONS * 10000000)) 1%

succeeds privileged-instructions workload privileged
same driver-errors "$(dmesg | grep -E 'cpum_cf.*(failed|error)')" ''
finish
