#!/bin/sh
# Intel's core driver, on a back end whose counts are exact.

. /guest-tests/intel_core/registers.sh

check_intel_registers
same missing-event-is-denied "$(count branch-misses true)" '<not supported>'
# Four general counters and a fixed one can count instructions.
check_exact_core 5
near reference-cycles "$(growth ref-cycles:u loop 10000000 20000000)" $((LOOP_INSTRUCTIONS * 10000000)) 0.001%
fact interrupts "$(nmis)"
finish
