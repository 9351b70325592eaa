#!/bin/sh
# The driver resets a memory-controller counter that has saturated, so that it counts again.

. /guest-tests/faults/lib.sh
. /guest-tests/x86/traffic.sh

has_umc_driver || skip 'the kernel has no amd_umc driver'
perf stat -x, -o intervals.csv -I 100 -a -e amd_umc_0/event=0x0a,rdwrmask=1/ \
	sh -c 'workload sweep 49152 1; sleep 0.3; workload sweep 49152 1'
awk -F, '/^[^#]/ { print $2 }' intervals.csv >intervals.txt
later=$(tail -n +2 intervals.txt | awk '{ sum += $1 } END { printf "%.0f", sum }')
verdict counts-after-saturating "$later" test "$later" -gt 16384
finish_fault
