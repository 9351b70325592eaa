#!/bin/sh
# counters.sh FAMILY THREADS-PER-CORE: amd_l3, amd_df and amd_umc, on every back end.

. /guest-tests/x86/traffic.sh

family=$1 threads=$2
PASSES=8
LINES=$((PASSES * SWEEP_KIB * 16))
MISSES=event=0x04,umask=0x01

# sum: adds up the numbers on standard input.
sum() {
	awk '{ sum += $1 } END { printf "%.0f", sum }'
}

# l3 FILTER...: a list of events that count L3 misses, one for each filter.
l3() {
	printf "amd_l3/$MISSES,%s/\n" "$@" | paste -s -d,
}

# check_parts NAME EXPECTED EVENTS CPU: a job on that processor shows in the last of the events,
# which has the full mask, and in the EXPECTED one, counted from 1, but in no other.
check_parts() {
	count "$3" -a taskset -c "$4" workload sweep $SWEEP_KIB $((PASSES / 2 - 1)) >counts.txt
	whole=$(tail -n 1 counts.txt)
	sed '$d' counts.txt >parts.txt
	near "$1-whole" "$whole" $((LINES / 2)) 10%
	near "$1-own-thread" "$(sed -n "$2p" parts.txt)" "$whole" 2%
	near "$1-other-threads" "$(sed "$2d" parts.txt | sum)" 0 $((whole / 50))
	near "$1-parts-add-up" "$(sum <parts.txt)" "$whole" 2%
}

logged l3-driver '6 +amd_l3 counters detected'
check_l3_is_shared
same last-core "$(cat /sys/devices/system/cpu/cpu"$LAST_CPU"/topology/core_id)" $((LAST_CPU / threads))

if [ "$family" = 17h ]; then
	logged df-driver '4 +amd_df counters detected'
	by_thread=$(l3 threadmask=1 threadmask=2 threadmask=4 threadmask=0xf8 threadmask=0xff)
	by_slice=$(l3 slicemask=1 slicemask=0xe slicemask=0xf)
	slices=4 channel_event='event=%d,umask=0x38' first_event=7
	# With four counters, each half of the channels gets a run of its own.
	channel_runs='0,1,2,3 4,5,6,7'
else
	logged df-driver '16 +amd_df counters detected'
	all=enallslices=1
	by_thread=$(l3 $all,coreid=0,threadmask=1 $all,coreid=0,threadmask=2 $all,coreid=1,threadmask=1 \
		$all,coreid=1,threadmask=2 $all,enallcores=1,threadmask=3)
	by_slice=$(l3 enallcores=1,threadmask=3,sliceid=5 $all,enallcores=1,threadmask=3)
	slices=8 channel_event='event=%d,umask=0x7fe' first_event=31
	channel_runs=0,1,2,3,4,5,6,7
fi

# A KVM host clears each page at its first use, which brings it into the cache behind the guest's back.
workload sweep "$(awk '$1 == "MemFree:" { print $2 - 65536 }' /proc/meminfo)"

for cpu in $(seq 0 "$LAST_CPU"); do
	check_parts "cpu$cpu" $((2 * (cpu / threads) + cpu % threads + 1)) "$by_thread" "$cpu"
done

count "$by_slice,amd_l3/event=0x04,umask=0xff/,amd_l3/event=0x04,umask=0xfe/,amd_l3/event=0xac,umask=0x3f/" \
	-a workload sweep 4096 19 >counts.txt
# shellcheck disable=SC2046 # four numbers
set -- $(tail -n 4 counts.txt)
near one-slice "$(head -n 1 counts.txt)" $(($1 / slices)) 5%
near hits-and-misses-are-accesses $(($1 + $3)) "$2" 2%
verdict small-buffer-hits "$3 of $2" test "$3" -gt $((17 * 4096 * 16))
same latency-stays-still "$4" 0

# The same job, as resctrl, the fabric and the memory controllers see it.
mount_resctrl
mkdir $RESCTRL/mon_groups/job
fabric=0 runs=0
for channels in $channel_runs; do
	events=$(for channel in $(echo "$channels" | tr , ' '); do
		# shellcheck disable=SC2059 # the format is the family's
		printf "amd_df/$channel_event/\n" $((first_event + 64 * channel))
	done | paste -s -d,)
	[ ! -d /sys/bus/event_source/devices/amd_umc_0 ] || events=$events,amd_umc/event=0x0a,rdwrmask=1/
	count "$events" -a sh -c "echo \$\$ >$RESCTRL/mon_groups/job/tasks; exec workload sweep $SWEEP_KIB $((PASSES - 1))" >/dev/null
	fabric=$((fabric + $(grep amd_df count.csv | sum))) runs=$((runs + 1))
done
bandwidth=$(($(monitored mon_groups/job mbm_total_bytes) / 64 / runs))
near bandwidth "$bandwidth" $LINES 5%
near fabric-agrees "$fabric" "$bandwidth" 2%
if [ "$family" = 19h ] && has_umc_driver; then
	logged umc-driver '4 amd_umc_7 counters detected'
	near controllers-agree "$(grep amd_umc count.csv | sum)" "$bandwidth" 2%
fi
finish
