#!/bin/sh
# bench.sh REPEATS COPIES JOBS LABEL=WRAPPER...: times each of JOBS under each wrapper, such as
# `perf stat`, and states the microseconds as the fact LABEL-JOB. The wrapper's own start is left out.

. /guest-tests/lib.sh

if [ "$1" = --inside ]; then
	label=$2 repeats=$3 copies=$4
	for job in $5; do
		for _ in $(seq "$repeats"); do
			start=$(workload now)
			for _ in $(seq "$copies"); do sh /guest-tests/job.sh "$job" /out/busybox /out/input.txt & done
			wait
			fact "$label-$job" $(($(workload now) - start))
		done
	done
	exit
fi

repeats=$1 copies=$2 jobs=$3
shift 3
# The programs and their input go to /out, for a peer on the host to be timed on.
workload text "${LINES_OF_INPUT:-40000}" >/out/input.txt
cp /usr/bin/busybox /out
[ "$jobs" != xz ] || cp /usr/bin/xz /usr/lib/*/ld-linux-x86-64.so.2 /usr/lib/*/libc.so.6 /usr/lib/*/liblzma.so.5 /out
for mode; do
	# shellcheck disable=SC2086 # the wrapper is a command with its options
	${mode#*=} sh "$0" --inside "${mode%%=*}" "$repeats" "$copies" "$jobs" || failures=1
done
finish
