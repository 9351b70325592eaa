#!/bin/sh
# migrate.sh PERIOD ROUNDS [steady]: records the 75/25 job, which that many rounds give some 600
# samples, while the rig moves this machine. With `steady`, the other processor counts meanwhile.

. /guest-tests/lib.sh

slice=5000000
if [ -n "$3" ]; then
	taskset 1 workload steady $slice >steady.txt &
	steady_job=$!
fi
record split cycles:u -g -c "$1" taskset 2 workload split "$2"
if [ -n "$3" ]; then
	kill "$steady_job"
	wait "$steady_job"
	read -r slices least most <steady.txt
	verdict slices "$slices" test "$slices" -ge 20
	near least-step "$least" $((LOOP_INSTRUCTIONS * slice)) 0.1%
	near greatest-step "$most" $((LOOP_INSTRUCTIONS * slice)) 0.1%
fi
check_recorded_split split 5
check_call_graph
finish
