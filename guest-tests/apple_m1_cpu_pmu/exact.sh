#!/bin/sh
# exact.sh CORE: Apple's driver, on a back end whose counts are exact.

. /guest-tests/arm64/lib.sh

check_driver "apple_$1_pmu" 10
check_exact_core

# Nine counters can count cycles, the last two of them by the high bits of PMCR0 and PMCR1.
count "{$(yes cycles:u | head -n 9 | paste -s -d,)}" workload loop 100000000 | sort -n >nine.txt
same nine-counters-agree "$(wc -l <nine.txt) $(uniq nine.txt | wc -l)" '9 1'
near nine-counters-count "$(head -n 1 nine.txt)" $((LOOP_INSTRUCTIONS * 100000000)) 0.01%
near branches "$(growth r8d:u loop 10000000 20000000)" 10000000 0.001%
same unavailable-event-stays-still "$(count rcb workload loop 1000000)" 0
succeeds user-read-traps workload mrs_traps 1

fact interrupts "$(pmu_interrupts)"
finish
