#!/bin/sh
# shellcheck disable=SC2016,SC2317 # the tenants expand the lines, and `eventually` calls the functions
# Two tenants on one broker, with resctrl. The first is busy, and the second mostly idle.

. /guest-tests/broker/lib.sh

groups() {
	find $RESCTRL/mon_groups -maxdepth 1 -name "vpmu-$1-*" | wc -l
}

has_no_groups() {
	[ "$(groups "$1")" = 0 ]
}

mount_resctrl
start_broker
unused=$(holdings)
start_tenant first '' --cpus 2 --set kvm.broker=$SOCKET
start_tenant second 'unshare -p -f --mount-proc' --cpus 2 --pmu amd-zen4 --set kvm.broker=$SOCKET
check first 'mount_resctrl; same rmids "$(cat $RESCTRL/info/L3_MON/num_rmids)" 8'
check second mount_resctrl
first=$(vmm first) second=$(vmm second)

# The idle tenant counts on all of its vCPUs and its L3 while the other works.
ask second "perf stat -a -x, -o idle.csv -e instructions,amd_l3/event=4,umask=1,enallcores=1,enallslices=1,threadmask=3/ \
	sh -c '$PAUSE; read -r bytes <$RESCTRL/mon_data/mon_L3_00/llc_occupancy; echo \$bytes'"
busy=$(ask first 'count instructions:u workload loop 500000000')
check first 'mkdir $RESCTRL/mon_groups/a $RESCTRL/mon_groups/b; check_working_sets shared-vcpu a b'
idle_occupancy=$(ask second '')
# shellcheck disable=SC2046 # two numbers
set -- $(ask second 'grep ^[0-9] idle.csv | cut -d, -f 1')
near busy-instructions "$busy" 2000000000 1%
# The busy tenant has filled the whole L3, and missed over 500,000 times.
near idle-occupancy "$idle_occupancy" 0 $MIB
near idle-instructions "$1" 0 $((busy / 50))
near idle-l3-misses "$2" 0 50000

before=$(groups "$first")
kill_broker
check first 'same occupancy-without-broker "$(occupancy a)" Unavailable; mkdir $RESCTRL/mon_groups/c; in_group mon_groups/c 1024 1'
start_broker
same groups-outlive-the-broker "$(groups "$first")" "$before"
check first 'sleep 1; same switch-without-broker "$(occupancy c)" Unavailable'
check first 'check_working_sets recovered a b'
# The root's file adds up all groups, and so shows the whole L3 only if the root's own RMID is back.
check first 'near doubt-is-evicted "$(monitored . llc_occupancy)" $((7 * MIB)) $MIB'

kill -STOP "$broker"
check second 'same occupancy-of-stalled-broker "$(monitored . llc_occupancy)" Unavailable'
kill -CONT "$broker"
check second 'sleep 1; near occupancy-after-stall "$(monitored . llc_occupancy)" $((4 * MIB)) $((4 * MIB))'

kill_broker
start_broker --switch-rate 2
check first 'sleep 1; share_a_vcpu a b; same past-the-switch-rate "$(occupancy a) $(occupancy b)" "Unavailable Unavailable"'

# shellcheck disable=SC2046 # a list of names
mkdir $(seq 32 | sed "s,^,$RESCTRL/mon_groups/taken,") 2>/dev/null
check second 'mkdir $RESCTRL/mon_groups/a; in_group mon_groups/a 1024 1'
check second 'same host-has-no-rmids "$(occupancy a)" Unavailable'
stop_tenant second
verdict exit-frees-groups '' eventually has_no_groups "$second"

check first '(finish) | grep clean-log'
ask first "perf stat -a -e instructions,cycles $PAUSE"
before=$(groups "$first")
kill -KILL "$first"
verdict kill-frees-groups "all $before" eventually has_no_groups "$first"
verdict kill-frees-the-broker "back to $unused descriptors and threads" eventually holds "$unused"
same broker-had-no-complaint "$(grep -v listening broker.log)" ''
finish
