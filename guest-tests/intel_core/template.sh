#!/bin/sh
# template.sh MODEL EVENTS: Intel's driver on KVM, on a processor that the VMM's CPUID describes.

. /guest-tests/kvm/lib.sh

same model "$(awk '$1 == "model" && $2 == ":" { print $3; exit }' /proc/cpuinfo)" "$1"
logged driver "Performance Events:.* $2 events,.*Intel PMU driver"
check_known_loop instructions:u 1% 20000000
succeeds default-events perf stat true
check_split split 5 cycles:u -g -c 8000009 workload split 1200000000
check_call_graph
finish
