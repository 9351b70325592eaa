#!/bin/sh
# Arm's PMUv3 driver on KVM, with cycles modelled from run time.

. /guest-tests/arm64_kvm/lib.sh

check_pmuv3
check_interrupts 3000017
same instructions-are-not-supported "$(count instructions true)" '<not supported>'
# shellcheck disable=SC2046 # two numbers
set -- $(count cycles:u,cycles:k sh -c 'workload half_system 4000 >truth.txt')
near kernel-share "$(awk -v user="$1" -v kernel="$2" 'BEGIN { print 100 * kernel / (user + kernel) }')" "$(cat truth.txt)" 10
finish
