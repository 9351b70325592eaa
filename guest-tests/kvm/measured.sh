#!/bin/sh
# measured.sh VERSION: AMD's core driver on KVM, with counts from the host's perf events.

. /guest-tests/kvm/lib.sh

check_amd_registers "$1"
beside_busy_cpu check_known_loop instructions:u 1% 20000000
near branches "$(count branches:u workload loop 20000000)" 20000000 1%
check_rdpmc 1% 20000000

echo 100 >/sys/bus/event_source/devices/cpu/perf_event_mux_interval_ms
near multiplexed-sum "$(count "$(yes instructions:u | head -n 8 | paste -s -d,)" --no-scale workload loop 300000000 |
	awk '{ sum += $1 } END { printf "%.0f", sum }')" $((6 * LOOP_INSTRUCTIONS * 300000000)) 1%

check_interrupts 16000057
finish
