#!/bin/sh
# Apple's driver on KVM, with counts from the host's perf events.

. /guest-tests/arm64_kvm/lib.sh

check_driver 'apple_[a-z]+_pmu' 10
check_measured
finish
