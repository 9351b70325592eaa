#!/bin/sh
# The ring fills while the alert waits. The driver then drains it, and sampling goes on.

. /guest-tests/faults/lib.sh

sample 10007 4 25000000
check_samples_lost
check_sampling_goes_on
finish_fault
