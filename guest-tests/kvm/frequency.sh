#!/bin/sh
# Plain `perf record`, whose 4000 samples a second are more than the nested rig can take.

. /guest-tests/lib.sh

kernel_symbols shown
check_split split 5 cycles workload split 1200000000
named=$(samples_in '\\[k\\] [a-z_]')
verdict kernel-samples-have-names "$named" test "$named" -gt 0
driver=$(samples_in 'native_(read|write)_msr') all=$(samples_in .)
verdict samples-outside-the-driver "$((all - driver)) of $all" test $((5 * driver)) -lt "$all"
finish
