#!/bin/sh
# bench.sh LINES COPIES [WRAPPER]...: under a wrapper such as `perf stat`, runs COPIES of each job
# that standard input names, over a text of LINES lines, between the lines `start` and `end`.
# The programs and their input go to /out, for a peer on the host to be timed on.

set -e
if [ "$1" = --inside ]; then
	copies=$(seq "$2")
	echo ready
	while read -r job; do
		echo start
		running=
		for _ in $copies; do
			sh /guest-tests/job.sh "$job" /out/busybox /out/input.txt &
			running="$running $!"
		done
		for copy in $running; do wait "$copy"; done
		echo end
	done
	exit
fi

workload text "$1" >/out/input.txt
cp /usr/bin/busybox /out
[ -L /usr/bin/xz ] || cp /usr/bin/xz /usr/lib/*/ld-linux-x86-64.so.2 /usr/lib/*/libc.so.6 /usr/lib/*/liblzma.so.5 /out
copies=$2
shift 2
"$@" sh "$0" --inside "$copies"
