#!/bin/sh
# sample.sh EVENT: the sampling check alone, to show that it fails without a PMU.

. /guest-tests/lib.sh

check_split split 2 "$1" -c 200003 workload split 100000000
finish
