#!/bin/sh
# Counts, starts /vmlinuz with kexec, and counts again: the new kernel runs this script too.

. /guest-tests/lib.sh

cycles=$(count cycles workload loop 10000000)
verdict counts "$cycles" test "$cycles" -gt 0
if grep -q second-kernel /proc/cmdline; then
	same smap "$(grep -c -w smap /proc/cpuinfo)" 0
elif [ "$cycles" -gt 0 ]; then
	echo "$(cat /proc/cmdline) clearcpuid=smap second-kernel" | succeeds kexec workload kexec
	exit 1
fi
finish
