#!/bin/sh
# The driver neither starts a group at its counter's value, nor loses count at the wrap.

. /guest-tests/faults/resctrl.sh

# The raw counter of the first RMID that is handed out.
raw() {
	workload wrmsr 0xc8d $((1 << 32 | 2)) >/dev/null
	echo $(($(workload rdmsr 0xc8e)))
}

allow_msr_access
before=$(raw)
same starts-at-zero "$(readings 1)" 0
burst
after=$(raw)
verdict counter-wraps "from $before to $after" test "$after" -lt "$before"
near bandwidth "$(readings 1)" $BURST $((FAULT_COUNT_ERROR + 50))%
finish_fault
