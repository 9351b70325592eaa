#!/bin/sh
# programs.sh L1-EVENT LAST-EVENT JOB...: states the user-mode misses of real programs, and leaves
# the programs and their input in /out.

. /guest-tests/lib.sh

events=$1:u,$2:u
shift 2
cp /usr/bin/busybox /out
workload text 30000 >/out/input.txt
for job; do
	sh /guest-tests/job.sh "$job" /out/busybox /out/input.txt perf stat -x, -o count.csv -e "$events"
	awk -F, -v job="$job" '/^[0-9]/ { print "fact", job, $1 }' count.csv
done
finish
