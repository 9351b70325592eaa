#!/bin/sh
# Runs tests/kvm's bare-metal guests on this machine's KVM: first as a user who is denied the
# counters, then as root.

set -e
export VPMU_EMULATED_HOST=1
chmod 666 /dev/kvm
echo 2 >/proc/sys/kernel/perf_event_paranoid
echo 'guest:x:1000:1000::/tmp:/bin/sh' >>/etc/passwd
su guest -c '/usr/bin/kvm-tests denied'
kvm-tests --skip denied
echo finished
