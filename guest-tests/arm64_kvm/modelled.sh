#!/bin/sh
# Arm's PMUv3 driver on KVM, with cycles modelled from run time.

. /guest-tests/arm64_kvm/lib.sh

check_pmuv3
check_interrupts 3000017
same instructions-are-not-supported "$(count instructions true)" '<not supported>'
check_kernel_share
finish
