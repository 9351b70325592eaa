#!/bin/sh
# Throttling, which makes the driver lengthen the interval. The profile's longest is 10,000 cycles.

. /guest-tests/cpum_sf/lib.sh

echo 25000 >/proc/sys/kernel/perf_event_max_sample_rate
record throttled rB0000 -C 0 -c 8009 taskset 1 workload loop 30000000
throttles=$(recorded THROTTLE)
verdict throttles "$throttles" test "$throttles" -gt 1
fact samples "$(recorded SAMPLE)"
finish_sampling
