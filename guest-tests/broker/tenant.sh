#!/bin/sh
# shellcheck disable=SC2317 # the host's lines call the functions
# A tenant's guest, which runs each line that its host sends. With --pause, it only pauses.

if [ "$1" = --pause ]; then
	echo paused
	read -r _
	exit
fi

. /guest-tests/resctrl/lib.sh

# Twice the host's L3.
FLUSH_KIB=16384
# shellcheck disable=SC2034 # for `in_group`
SWEEP_KIB=$FLUSH_KIB

occupancy() {
	monitored "mon_groups/$1" llc_occupancy
}

# share_a_vcpu GROUP GROUP: tasks with working sets of 1 and 2 MiB take turns on one vCPU.
share_a_vcpu() {
	# In the rig an RMID switch can outlast the usual time slice, which leaves the tasks no time.
	grep -q debugfs /proc/mounts || mount -t debugfs debugfs /sys/kernel/debug
	echo 100000000 >/sys/kernel/debug/sched/base_slice_ns
	taskset 2 workload sweep_in_group 1024 1000000000 $FLUSH_KIB >"$RESCTRL/mon_groups/$1/tasks" &
	small=$!
	taskset 2 workload sweep_in_group 2048 1000000000 $FLUSH_KIB >"$RESCTRL/mon_groups/$2/tasks" &
	for group; do
		while kill -0 $small $! && ! grep -q . "$RESCTRL/mon_groups/$group/tasks"; do sleep 0.5; done
	done
	sleep 2
	kill $small $!
	wait 2>/dev/null
}

# check_working_sets NAME GROUP GROUP
check_working_sets() {
	share_a_vcpu "$2" "$3"
	near "$1-small" "$(occupancy "$2")" $MIB 15%
	near "$1-large" "$(occupancy "$3")" $((2 * MIB)) 15%
}

while read -r line; do
	eval "$line"
	echo paused
done
