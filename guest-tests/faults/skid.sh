#!/bin/sh
# The driver shortens each period by the skid before it, so that none is lost.

. /guest-tests/faults/lib.sh

sample 100003 1 5000000
check_count
check_no_sample_lost
near skid "$skid" 75 25
finish_fault
