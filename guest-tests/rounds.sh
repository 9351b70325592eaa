# shellcheck shell=sh
# Work that puts whatever PMU drivers the kernel has through their usual paths. It needs two
# processors.

online=/sys/devices/system/cpu/cpu1/online group=/sys/fs/resctrl/mon_groups/job
JOB="workload loop 3000000 & taskset 2 workload faults 500; wait; echo 0 >$online; echo 1 >$online"

# count_round: monitors a group, and counts JOB with more events than there are counters.
count_round() {
	events=$(yes instructions:u | head -n 12 | paste -s -d,),cycles:u
	[ ! -d /sys/bus/event_source/devices/amd_l3 ] || events=$events,amd_l3/event=0x04,umask=0x01/
	[ -d "${group%/*}" ] || mount -t resctrl resctrl /sys/fs/resctrl 2>/dev/null || :
	if mkdir "$group" 2>/dev/null; then
		echo 0 >"$group"/tasks
		workload sweep 1024 1
		cat "$group"/mon_data/*/* >/dev/null
		rmdir "$group"
	fi
	perf stat -a -o count.txt -e "$events" sh -c "$JOB"
}
