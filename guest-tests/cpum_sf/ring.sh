#!/bin/sh
# ring.sh HERTZ: samples at one frequency, for the host to look at the ring.

. /guest-tests/cpum_sf/lib.sh

# Emulation may run faster than the nominal speed, and throttling would change the interval.
echo 0 >/proc/sys/kernel/perf_cpu_time_max_percent
record ring rB0000 -F "$1" workload loop 3000000
fact samples "$(recorded SAMPLE)"
finish_sampling
