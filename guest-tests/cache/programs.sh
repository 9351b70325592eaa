#!/bin/sh
# programs.sh L1-EVENT LAST-EVENT JOB...: states the user-mode misses of real programs, and leaves
# the programs and their input in /out. ENVIRONMENT has the programs' variables.

. /guest-tests/lib.sh

events=$1:u,$2:u
shift 2
cd /out || exit 1
cp /usr/bin/busybox .
workload text 30000 >input.txt
for job; do
	# shellcheck disable=SC2086 # a list
	sh /guest-tests/job.sh "$job" ./busybox input.txt perf stat -x, -o count.csv -e "$events" env -i ${ENVIRONMENT:?}
	awk -F, -v job="$job" '/^[0-9]/ { print "fact", job, $1 }' count.csv
done
finish
