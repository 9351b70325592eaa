#!/bin/sh
# repeats.sh ROUNDS: puts whatever PMU drivers the kernel has through their usual paths, again and
# again, for the rules to watch. It needs two processors.

. /guest-tests/lib.sh

online=/sys/devices/system/cpu/cpu1/online group=/sys/fs/resctrl/mon_groups/job
events=$(yes instructions:u | head -n 12 | paste -s -d,),cycles:u
[ ! -d /sys/bus/event_source/devices/amd_l3 ] || events=$events,amd_l3/event=0x04,umask=0x01/
mount -t resctrl resctrl /sys/fs/resctrl 2>/dev/null

# shellcheck disable=SC2317 # `succeeds` calls it
round() {
	set -e
	if mkdir "$group" 2>/dev/null; then
		echo 0 >"$group"/tasks
		workload sweep 1024 1
		cat "$group"/mon_data/*/* >/dev/null
		rmdir "$group"
	fi
	job="workload loop 3000000 & taskset 2 workload faults 500; wait; echo 0 >$online; echo 1 >$online"
	perf stat -a -o count.txt -e "$events" sh -c "$job"
	[ $(($1 % 2)) = 0 ] && how=-c100003 || how=-F1000
	perf record -q -B -N --no-bpf-event -o perf.data -e cycles "$how" sh -c "$job"
}

for number in $(seq "$1"); do
	succeeds "round-$number" round "$number"
done
same sampled-event "$(perf evlist -i perf.data | head -n 1)" cycles
finish
