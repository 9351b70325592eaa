#!/bin/sh
# The handler finds no overflow, and makes no sample of it.

. /guest-tests/faults/lib.sh

sample 100003 1 5000000
check_count
check_no_sample_lost
check_stray_interrupts 25
finish_fault
