#!/bin/sh
# modelled.sh VERSION: AMD's core driver on KVM, with cycles modelled from run time.

. /guest-tests/kvm/lib.sh

check_amd_registers "$1"
check_kernel_share
same instructions-stay-still "$(count instructions true)" 0
same user-rdpmc-stays-still "$(workload rdpmc 1000)" 0
check_rdpmc_faults

check_interrupts 10000019
finish
