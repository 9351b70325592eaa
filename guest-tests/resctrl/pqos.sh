#!/bin/sh
# Intel's pqos monitors and allocates, through the MSRs and through resctrl.

. /guest-tests/resctrl/lib.sh

# check_pqos INTERFACE MASK WAYS: a core whose class has that mask fills that many ways of 1 MiB.
check_pqos() {
	# pqos cannot parse a list of cores where there is only one, so that core stays in class 0.
	class=0 move=
	[ "$LAST_CPU" = 0 ] || class=1 move=--alloc-assoc=core:1=$LAST_CPU
	succeeds "$1-allocates" pqos "--iface=$1" -e "llc:$class=$2" ${move:+"$move"}
	same "$1-shows-the-mask" "$(pqos "--iface=$1" -s | grep -c "L3CA COS$class => MASK $2\$")" 1
	taskset -c "$LAST_CPU" workload sweep 24576 1000000 &
	succeeds "$1-monitors" pqos "--iface=$1" -m "llc:$LAST_CPU;mbl:$LAST_CPU" -t 3 -u csv -o pqos.csv
	kill $!
	wait
	near "$1-occupancy" "$(column 'LLC[KB]')" $(($3 * 1024)) 10%
	bandwidth=$(column 'MBL[MB/s]')
	verdict "$1-bandwidth" "$bandwidth MB/s" test "${bandwidth%.*}" -gt 0
	# These two come from the core PMU, which pqos programs itself or through perf. It reads the
	# counters one by one, which on a busy host takes a while.
	near "$1-ipc" "$(column IPC)" 1 30%
	verdict "$1-misses" "$(column 'LLC Misses')" test "$(column 'LLC Misses')" -gt 0
	succeeds "$1-resets" pqos "--iface=$1" -R
}

# column NAME: its last value in pqos.csv.
column() {
	awk -F, -v name="$1" 'NR == 1 { for (i = 1; i <= NF; i++) if ($i == name) at = i } END { print $at }' pqos.csv
}

mkdir -p /var/lock
allow_msr_access
check_pqos msr 0xf 4
check_pqos os 0xfc0 6
finish
