#!/bin/sh
# modelled.sh VERSION: AMD's core driver on KVM, with cycles modelled from run time.

. /guest-tests/kvm/lib.sh

check_amd_registers "$1"
# shellcheck disable=SC2046 # three numbers
set -- $(count cycles:u,cycles:k,instructions sh -c 'workload half_system 10000 >truth.txt')
near kernel-share "$(awk -v user="$1" -v kernel="$2" 'BEGIN { print 100 * kernel / (user + kernel) }')" "$(cat truth.txt)" 10
same instructions-stay-still "$3" 0
same user-rdpmc-stays-still "$(workload rdpmc 1000)" 0
check_rdpmc_faults

check_interrupts 10000019
finish
