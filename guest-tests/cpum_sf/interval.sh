#!/bin/sh
# Throttling, for which the driver lengthens the interval by a tenth at a time. With
# s390.sampling.max_interval=45000, the second time takes it to the limit.

. /guest-tests/cpum_sf/lib.sh

echo 5000 >/proc/sys/kernel/perf_event_max_sample_rate
perf record -q -B -N --no-bpf-event -o perf.data -C 0 -c 40009 -e rB0000 workload loop 30000000
fact throttles "$(recorded THROTTLE)"
finish
