#!/bin/sh
# model.sh RMIDS CLASSES PASSES: resctrl over the cache model. PASSES is the length of the
# streaming job.

. /guest-tests/resctrl/lib.sh

MONITORED=$RESCTRL/mon_groups
l3_kib=$(tr -d K </sys/devices/system/cpu/cpu0/cache/index3/size)

occupancy() {
	monitored "$1" llc_occupancy
}

# make_group_soon NAME: waits for an RMID to leave limbo.
make_group_soon() {
	tries=0
	until mkdir "$MONITORED/$1" 2>/dev/null || [ $((tries += 1)) -gt 100 ]; do sleep 0.2; done
}

check_rdt_registers "$1" "$2"

# Give one group a known working set, and every other RMID to an idle group.
mkdir $MONITORED/job
in_group mon_groups/job 6144 3
near occupancy-outlives-its-task "$(occupancy mon_groups/job)" $((6 * MIB)) 10%
# shellcheck disable=SC2046 # a list of names
mkdir $(seq 2 $(($1 - 1)) | sed "s,^,$MONITORED/idle,")
same rmids-used-up "$(mkdir $MONITORED/again 2>&1 | grep -c 'No space')" 1

echo 65536 >$RESCTRL/info/L3_MON/max_threshold_occupancy
rmdir $MONITORED/job
# The guest looks at its limbo list once a second.
sleep 3
same dirty-rmid-stays-in-limbo "$(mkdir $MONITORED/again 2>&1 | grep -c 'busy')" 1
workload sweep $SWEEP_KIB
make_group_soon again
near evicted-rmid-returns "$(occupancy mon_groups/again)" 0 65536

# A new process would get the group's pages, and hit its lines. A file's pages are its own.
dd if=/dev/zero of=other bs=1M count=$((l3_kib / 1024 - 3)) status=none
in_group mon_groups/again 6144 3
before=$(occupancy mon_groups/again)
near occupancy "$before" $((6 * MIB)) 10%
# The oldest lines go first, so reading the file leaves about half of the group's.
dd if=other of=/dev/null bs=64k status=none
near occupancy-falls "$(occupancy mon_groups/again)" $((before / 2)) 70%
workload sweep $SWEEP_KIB
near occupancy-ends "$(occupancy mon_groups/again)" 0 65536

rmdir $MONITORED/idle*
# Newer kernels put even a clean RMID in limbo.
make_group_soon stream
check_bandwidth mon_groups/stream "$3"

if [ "$2" != 0 ]; then
	logged allocation 'resctrl: L3 allocation detected'
	mkdir $RESCTRL/narrow
	echo 'L3:0=38' >$RESCTRL/narrow/schemata
	in_group narrow 24576 2
	near three-of-twelve-ways "$(occupancy narrow)" $((l3_kib * 1024 / 4)) 10%
fi
finish
