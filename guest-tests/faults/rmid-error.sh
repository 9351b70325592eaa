#!/bin/sh
# The driver reports the failed read, and loses nothing by it.

. /guest-tests/faults/resctrl.sh

check_readings Error
finish_fault
