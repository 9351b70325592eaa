#!/bin/sh
# The baseline: a guest that was given no PMU does not find its host's.

. /guest-tests/arm64_kvm/lib.sh

same no-driver "$(dmesg | grep 'PMU driver')" ''
same no-cycles "$(count cycles true)" '<not supported>'
succeeds user-read-traps workload mrs_traps 0
check_debugging
finish
