#!/bin/sh
# A counter whose interrupt was lost samples again once the driver has restarted it.

. /guest-tests/faults/lib.sh

sample 100003 100 100000
check_count
check_samples_lost
check_sampling_goes_on
finish_fault
