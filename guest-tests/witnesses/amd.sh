#!/bin/sh
# amd.sh LEAF:FIELD=VALUE...: the witnesses of AMD's PMUs.

. /guest-tests/witnesses/x86.sh

check_cpuid "$@"
check_perf_with_overflows cpu
perf_test 'Event groups'
finish
