#!/bin/sh
# An L3 event with no masks counts for the whole cache.

. /guest-tests/lib.sh

misses=$(count amd_l3/event=0x04,umask=0x01/ -a workload sweep 4096 1)
verdict counts "$misses" test "$misses" -gt 0
finish
