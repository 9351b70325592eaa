#!/bin/sh
# The driver cannot load its controls while the authorization is away, and then samples again.

. /guest-tests/faults/lib.sh

sample 10007 40 1000000
check_samples_lost
check_sampling_goes_on
finish_fault
