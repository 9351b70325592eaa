#!/bin/sh
# kvm.sh SOURCE: Intel's core driver on KVM, with counts from `perf` or from `runtime`.

. /guest-tests/kvm/lib.sh
. /guest-tests/intel_core/registers.sh

check_intel_registers
if [ "$1" = perf ]; then
	beside_busy_cpu check_known_loop instructions:u 1% 20000000
	near branches "$(count branches:u workload loop 20000000)" 20000000 1%
	check_rdpmc 1% 20000000
	check_interrupts 16000057
else
	same instructions-are-denied "$(count instructions true)" '<not supported>'
	check_interrupts 10000019
fi
finish
