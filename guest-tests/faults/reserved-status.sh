#!/bin/sh
# The driver says once that it sees a reserved bit, and carries on.

. /guest-tests/faults/lib.sh

sample 100003 1 5000000
check_count
check_no_sample_lost
same said-once "$(dmesg | grep -c -E "$FAULT_LOGS")" 1
finish_fault
