#!/bin/sh
# Arm's PMUv3 driver on KVM, with counts from the host's perf events.

. /guest-tests/arm64_kvm/lib.sh

check_pmuv3
check_measured

# The strategy does not reach user space, whatever the guest allows.
echo 1 >/proc/sys/kernel/perf_user_access
workload mrs 1 2>/dev/null
same allowed-user-read-raises "$(kill -l $?)" ILL
echo 0 >/proc/sys/kernel/perf_user_access

# This function starts the counters, so some of its instructions are branches to stubs.
kernel_symbols shown
# shellcheck disable=SC2046 # two addresses
set -- $(grep -A 1 -m 1 ' armv8pmu_start$' /proc/kallsyms | cut -c 9-16)
# shellcheck disable=SC2046 # a list of numbers
kprobes armv8pmu_start $(seq 0 4 $((0x$2 - 0x$1 - 4)))
near branches-under-kprobes "$(count branches:u workload loop 20000000)" 20000000 1%
probes_hit=$(awk '$2 { hit++ } END { print hit + 0 }' $tracing/kprobe_profile)
verdict kprobes-in-the-driver "$probes_hit of $(wc -l <$tracing/kprobe_profile) hit" test "$probes_hit" -ge 10
finish
