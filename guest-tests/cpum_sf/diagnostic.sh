#!/bin/sh
# Diagnostic sampling, whose ring is perf's AUX buffer.

. /guest-tests/cpum_sf/lib.sh

# A driver that keeps its mutex leaves perf asleep for good, which is quicker to see than a time-out.
perf record -q -B -N --no-bpf-event -o open.data -e rBD000 true &
asleep=0
while [ $asleep -lt 30 ] && read -r _ _ state _ 2>/dev/null </proc/$!/stat && [ "$state" != Z ]; do
	if [ "$state" = D ]; then asleep=$((asleep + 1)); else asleep=0; fi
	sleep 0.2
done
verdict diagnostic-opens "perf's state was $state" test $asleep -lt 30
if [ $asleep -ge 30 ]; then
	echo finished
	exit 1
fi

check_split diagnostic 2 rBD000 -c 50021 workload split 40000000
perf report -i perf.data -D 2>/dev/null | grep -E ' (Basic|Diag|Trailer) ' >entries.txt
blocks=$(grep -c 'Trailer F.T bsdes:32 dsdes:112' entries.txt)
verdict full-blocks "$blocks" test "$blocks" -ge 100
same basic-entries "$(grep -c 'Basic .*Def:0001' entries.txt)" $((28 * blocks))
same diagnostic-entries "$(grep -c 'Diag .*Def:8001' entries.txt)" $((28 * blocks))

# With perf stopped, nothing empties the buffer.
# shellcheck disable=SC2016 # for the inner shell
record full rBD000 -C 0 -m ,64 -c 10007 taskset 1 sh -c 'kill -STOP $PPID; workload loop 30000000; kill -CONT $PPID'
logged page-count 'The AUX buffer with 64 pages for the diagnostic-sampling mode is full'
finish_sampling
