#!/bin/sh
# Prints all that a deterministic run must repeat: counts, samples, timestamps, entropy and findings.

. /guest-tests/lib.sh

# More than the ports hold, so that a slow reader stalls them.
head -c 600000 /dev/zero | tr '\0' '\n'
echo "input $(md5sum)"
echo "entropy $(head -c 16 /dev/urandom | md5sum)"
echo "counts $(count instructions,cycles,instructions:u workload faults 1000 | tr '\n' ' ')"
record sampling cycles -c 100003 sh -c 'workload split 3000000; sleep 1; workload faults 1000'
perf script -i perf.data --ns -F pid,time,ip >samples.txt
cat samples.txt
verdict samples "$(wc -l <samples.txt)" test "$(wc -l <samples.txt)" -gt 0
if [ "$(uname -m)" = x86_64 ]; then
	# A finding for the report: a reserved bit of PerfEvtSel0.
	modprobe msr
	workload wrmsr 0xc0010200 $((1 << 21))
fi
dmesg
date +%s.%N
finish
