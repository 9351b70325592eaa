#!/bin/sh
# Arm's PMUv3 driver, on a back end whose counts are exact.

. /guest-tests/arm64/lib.sh

check_driver armv8_pmuv3 7
check_exact_core
check_multiplexing instructions:u 6

growth branches:u,ld_retired:u,exc_taken:u faults 10000 30000 >grown.txt
near branches "$(sed -n 1p grown.txt)" 20000 20
near loads "$(sed -n 2p grown.txt)" 20000 20
# The timer's interrupts come on top of the page faults.
near exceptions "$(sed -n 3p grown.txt)" 20000 10%
same unavailable-event-is-not-supported "$(count branch-misses true)" '<not supported>'

# Before v3.5, the driver chains two counters for a long event. The other one overflows.
rounds=1100000000
count inst_retired/long/u,instructions:u workload loop $rounds >long.txt
near long-event-passes-32-bits "$(sed -n 1p long.txt)" $((LOOP_INSTRUCTIONS * rounds)) 0.001%
near short-event-passes-32-bits "$(sed -n 2p long.txt)" $((LOOP_INSTRUCTIONS * rounds)) 0.001%

succeeds user-read-traps-by-default workload mrs_traps 0
echo 1 >/proc/sys/kernel/perf_user_access
near user-read "$(workload mrs 100000000)" $((LOOP_INSTRUCTIONS * 100000000)) 0.001%
succeeds user-read-can-be-single-stepped workload mrs_steps
echo 0 >/proc/sys/kernel/perf_user_access
succeeds user-read-traps-again workload mrs_traps 0

fact interrupts "$(pmu_interrupts)"
finish
