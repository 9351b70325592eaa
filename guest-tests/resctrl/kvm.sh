#!/bin/sh
# kvm.sh RMIDS CLASSES SOURCE: resctrl on KVM, which knows no occupancy, and bandwidth only if the
# source is `perf`.

. /guest-tests/resctrl/lib.sh

check_rdt_registers "$1" "$2"
same occupancy-is-unavailable "$(monitored . llc_occupancy)" Unavailable
if [ "$3" = perf ]; then
	mkdir $RESCTRL/mon_groups/stream
	check_bandwidth mon_groups/stream 4
else
	same bandwidth-is-unavailable "$(monitored . mbm_total_bytes)" Unavailable
fi
finish
