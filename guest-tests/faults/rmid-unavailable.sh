#!/bin/sh
# The driver reports the failed read, and does not take the restart for a wrap.

. /guest-tests/faults/resctrl.sh

check_readings Unavailable
finish_fault
