#!/bin/sh
# The witnesses of PMUv3.

. /guest-tests/witnesses/lib.sh

sysctl -q -e -w kernel.perf_user_access=1
check_perf_with_overflows armv8_pmuv3
finish
