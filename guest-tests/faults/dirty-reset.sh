#!/bin/sh
# The driver clears what it finds, and takes none of it for an overflow.

. /guest-tests/faults/lib.sh

same no-interrupt-at-boot "$(interrupts_taken)" 0
if [ "$(uname -m)" = x86_64 ]; then
	modprobe msr
	# The fourth counter, which nothing has used, and the global status.
	registers='0xc0010007 0xc0000300'
	! grep -q GenuineIntel /proc/cpuinfo || registers='0xc4 0x38e'
	leftover=$(workload rdmsr "${registers% *}")
	verdict counter-is-dirty "$leftover" test $((leftover)) != 0
fi
sample 100003 1 5000000
check_count
check_no_sample_lost
same no-stray-interrupt "$interrupts" "$samples"
if grep -q -E 'perfmon_v2|arch_perfmon' /proc/cpuinfo; then
	same status-is-cleared $(($(workload rdmsr "${registers#* }"))) 0
fi
finish_fault
