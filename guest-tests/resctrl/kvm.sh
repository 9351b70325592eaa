#!/bin/sh
# kvm.sh RMIDS SOURCE: resctrl on KVM without a broker. It has no allocation and knows no occupancy,
# and bandwidth only if the source is `perf`.

. /guest-tests/resctrl/lib.sh

check_rdt_registers "$1" 0
same no-allocation "$(grep -c -w cat_l3 /proc/cpuinfo)" 0
same occupancy-is-unavailable "$(monitored . llc_occupancy)" Unavailable
if [ "$2" = perf ]; then
	mkdir $RESCTRL/mon_groups/stream
	check_bandwidth mon_groups/stream 4
else
	same bandwidth-is-unavailable "$(monitored . mbm_total_bytes)" Unavailable
fi
finish
