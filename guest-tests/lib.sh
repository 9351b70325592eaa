# shellcheck shell=sh
# What every guest test shares. A test prints one line for each check, `ok NAME: DETAIL` or
# `FAIL NAME: DETAIL`, and `fact KEY NUMBER` for the host to hold against the device's report.
# It ends with `finish`.

LOOP_INSTRUCTIONS=4
failures=0
cd /tmp || exit 1

# kernel_symbols shown|hidden: perf reads all of them several times as it starts to record or
# report, which takes seconds under emulation. So only the checks that need them show them.
kernel_symbols() {
	case $1 in shown) echo 0 ;; hidden) echo 2 ;; esac >/proc/sys/kernel/kptr_restrict
}
kernel_symbols hidden

# verdict NAME DETAIL COMMAND...: the check passes if the command does.
verdict() {
	verdict_line="$1: $2"
	shift 2
	if "$@"; then
		echo "ok $verdict_line"
	else
		echo "FAIL $verdict_line"
		failures=$((failures + 1))
	fi
}

# succeeds NAME COMMAND...
succeeds() {
	succeeds_name=$1
	shift
	succeeds_output=$("$@" 2>&1)
	succeeds_status=$?
	# That perf misses the kernel's symbols is no news.
	succeeds_end=$(echo "$succeeds_output" | sed '/kernel reference relocation symbol/,+2d' | tail -n 3 | tr '\n' ' ')
	verdict "$succeeds_name" "$succeeds_end" test "$succeeds_status" = 0
}

# same NAME ACTUAL EXPECTED
same() {
	verdict "$1" "'$2', expected '$3'" test "$2" = "$3"
}

# near NAME ACTUAL EXPECTED TOLERANCE: the tolerance is absolute, or relative if it ends in %.
near() {
	verdict "$1" "$2, expected $3 within $4" awk -v got="$2" -v want="$3" -v slack="$4" 'BEGIN {
		limit = slack ~ /%$/ ? want * substr(slack, 1, length(slack) - 1) / 100 : slack
		exit !(got ~ /^-?[0-9.]+$/ && got - want <= limit && want - got <= limit)
	}'
}

# logged NAME PATTERN: the kernel's log has a line that matches.
logged() {
	logged_line=$(dmesg | grep -E -m 1 "$2")
	verdict "$1" "${logged_line:-nothing matches $2}" test -n "$logged_line"
}

fact() {
	echo "fact $1 $2"
}

# breaks RULE: the test itself breaks that rule, so a finding is not the driver's fault.
breaks() {
	echo "breaks $1"
}

# skip REASON: the test cannot run on this kernel, and so does not pass.
skip() {
	echo "skip $1"
	exit $((failures > 0))
}

finish() {
	# An injected fault may excuse some lines.
	same clean-log "$(dmesg | grep -v -E "${FAULT_MAY_LOG:-^$}" | grep -E -m 3 'WARNING:.* at |BUG:|Oops|unchecked MSR|unknown reason|Dazed|LOCKUP|Firmware Bug.*PMU')" ''
	echo finished
	exit $((failures > 0))
}

# count EVENTS COMMAND...: prints each event's count, one a line.
count() {
	count_events=$1
	shift
	rm -f count.csv
	perf stat -x, -o count.csv -e "$count_events" "$@" >/dev/null
	awk -F, '/^[^#]/ { print $1 }' count.csv
}

# growth EVENTS JOB SHORT LONG: prints by how much each count differs between two lengths of a job.
growth() {
	count "$1" workload "$2" "$3" >short.txt
	count "$1" workload "$2" "$4" | paste - short.txt |
		awk '{ if ($0 ~ /^[0-9\t]+$/) printf "%.0f\n", $1 - $2; else print }'
}

# beside_busy_cpu COMMAND...: runs it while another job keeps a processor busy.
beside_busy_cpu() {
	workload loop 1000000000000 &
	busy_job=$!
	"$@"
	kill "$busy_job"
	wait "$busy_job" 2>/dev/null
}

# check_known_loop EVENT TOLERANCE [ROUNDS]: the event counts user-mode instructions.
check_known_loop() {
	loop_rounds=${3:-100000000}
	near known-loop "$(growth "$1" loop "$loop_rounds" $((2 * loop_rounds)))" \
		$((LOOP_INSTRUCTIONS * loop_rounds)) "$2"
}

# check_faults EVENT: an instruction that faults and runs again counts once.
check_faults() {
	near faulting-loop "$(growth "$1" faults 10000 30000)" $((LOOP_INSTRUCTIONS * 20000)) 100
}

# kernel_share COMMAND...: the percentage of its cycles that are the kernel's.
kernel_share() {
	count cycles:u,cycles:k "$@" | paste -s | awk '{ print 100 * $2 / ($1 + $2) }'
}

# check_kernel_share: of a job that is half system time. In the nested rig the timer's ticks take a
# good part of the other half, unseen by the job, so a job that makes no system call measures them.
# Their share follows the host's load, so it is measured before and after, and may be anything between.
# Under the limit, the two jobs must still differ.
check_kernel_share() {
	ticks_before=$(kernel_share workload loop 500000000)
	half_share=$(kernel_share sh -c 'workload half_system 10000 >truth.txt')
	ticks_after=$(kernel_share workload loop 500000000)
	near user-job-kernel-share-before "$ticks_before" 0 70
	near user-job-kernel-share-after "$ticks_after" 0 70
	awk -v before="$ticks_before" -v after="$ticks_after" '{
		user = (100 - $1) / 100
		print $1 + user * (before + after) / 2, 10 + user * (before > after ? before - after : after - before) / 2
	}' truth.txt >expected.txt
	read -r half_expected half_slack <expected.txt
	near kernel-share "$half_share" "$half_expected" "$half_slack"
}

# record NAME EVENT PERF-RECORD-ARGUMENT...: samples into perf.data with the hardware event,
# which perf would silently replace with a software clock if it could not have it.
record() {
	record_name=$1 record_event=$2
	shift 2
	rm -f perf.data
	succeeds "$record_name-runs" perf record -q -B -N --no-bpf-event -o perf.data -e "$record_event" "$@"
	same "$record_name-event" "$(perf evlist -i perf.data 2>&1 | head -n 1)" "$record_event"
}

# recorded KIND: how many records of that kind, such as SAMPLE, perf.data has.
recorded() {
	perf report -i perf.data --stats 2>/dev/null | awk -v kind="$1" '$1 == kind && !count { count = $3 } END { print count + 0 }'
}

# tabulate: writes perf.data's samples to samples.txt as `COUNT PROCESS [MODE] SYMBOL`, and states
# their number as a fact.
tabulate() {
	perf report -i perf.data --stdio -q --no-children -g none -F sample,comm,sym 2>/dev/null | grep . >samples.txt
	fact samples "$(samples_in .)"
}

# samples_in PATTERN: how many samples are in the matching lines of samples.txt.
samples_in() {
	awk -v pattern="$1" '$0 ~ pattern { sum += $1 } END { print sum + 0 }' samples.txt
}

# check_split NAME POINTS EVENT PERF-RECORD-ARGUMENT...: a recording of `workload split` has three
# quarters of the two functions' samples in the first.
check_split() {
	split_name=$1 split_points=$2
	shift 2
	# On a busy host, perf would find its interrupts slow and drop samples.
	echo 0 >/proc/sys/kernel/perf_cpu_time_max_percent
	record "$split_name" "$@"
	check_recorded_split "$split_name" "$split_points"
}

# check_recorded_split NAME POINTS: the same of perf.data.
check_recorded_split() {
	split_name=$1 split_points=$2
	tabulate
	big=$(samples_in 'workload +\\[\\.\\] three_quarters') small=$(samples_in 'workload +\\[\\.\\] one_quarter')
	verdict "$split_name-samples" "$((big + small))" test $((big + small)) -ge 200
	near "$split_name" "$(awk -v a="$big" -v b="$small" 'BEGIN { print a + b ? 100 * a / (a + b) : 0 }')" 75 "$split_points"
}

# check_call_graph: perf.data, of `workload split` with -g, names the callers.
check_call_graph() {
	# On arm64, perf may add the link register's function although the frames already name it.
	chain=$(perf script -i perf.data -F ip,sym 2>/dev/null | grep -A 3 -m 1 three_quarters |
		awk '{ print $2 }' | uniq | head -n 3 | tr '\n' ' ')
	same call-graph "$chain" 'three_quarters split_job main '
}

# check_multiplexing EVENT COUNTERS: twice as many copies of the event as there are counters for it.
check_multiplexing() {
	copies=$(yes "$1" | head -n $((2 * $2)) | paste -s -d,)
	rounds=600000000
	count "$copies" workload loop "$rounds" >scaled.txt
	near multiplexed-lowest "$(sort -n scaled.txt | head -n 1)" $((LOOP_INSTRUCTIONS * rounds)) 25%
	near multiplexed-highest "$(sort -n scaled.txt | tail -n 1)" $((LOOP_INSTRUCTIONS * rounds)) 25%
	near multiplexed-share "$(awk -F, '/^[^#]/ { print $5; exit }' count.csv)" 50 20
	# Scaling goes by time, which a busy host distorts. The raw counts must add up regardless.
	near multiplexed-sum "$(count "$copies" --no-scale workload loop $((rounds / 4)) | awk '{ sum += $1 } END { printf "%.0f", sum }')" \
		$((LOOP_INSTRUCTIONS * rounds * $2 / 4)) 0.1%
}
