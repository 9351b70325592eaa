#!/bin/sh
# exact.sh VERSION: AMD's core driver, on a back end whose counts are exact.

. /guest-tests/amd_core/registers.sh

check_amd_registers "$1"
check_exact_core 6
same unavailable-event-stays-still "$(count branch-misses workload loop 1000000)" 0
fact interrupts "$(nmis)"
finish
