#!/bin/sh
# The witnesses of the CPU-measurement facilities.

. /guest-tests/witnesses/lib.sh

check_perf_anywhere cpum_cf
mount -t cgroup2 cgroup2 /sys/fs/cgroup
perf_test 'perf record tests' interrupted
finish
