#!/bin/sh
# A late interrupt finds its counter stopped, a tick or more after the last timely one.

. /guest-tests/faults/lib.sh

sample 100003 100 25000 200000 10000
check_count
check_sampling_goes_on
check_stray_interrupts 8
finish_fault
