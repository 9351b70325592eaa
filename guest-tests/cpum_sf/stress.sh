#!/bin/sh
# Heavy sampling, throttling, CPU hotplug and a full ring.

. /guest-tests/cpum_sf/lib.sh

# stressed NAME PERF-RECORD-ARGUMENT...
stressed() {
	name=$1
	shift
	record "$name" rB0000 "$@"
	samples=$(recorded SAMPLE)
	verdict "$name-samples" "$samples" test "$samples" -ge 100
	fact samples "$samples"
}

stressed flags -c 2003 workload flags 5000000

if [ "$(nproc)" -gt 1 ]; then
	# shellcheck disable=SC2016 # for the inner shell
	stressed hotplug -a -c 50021 sh -ec 'for state in 0 1 0 1; do
		workload loop 3000000 & workload loop 3000000
		echo $state >/sys/devices/system/cpu/cpu1/online
		wait
	done'
	stressed after-hotplug -C 1 -c 50021 taskset 2 workload loop 10000000
fi

# One block has more samples than this allows in a tick.
echo 5000 >/proc/sys/kernel/perf_event_max_sample_rate
stressed throttled -a -c 40009 workload loop 30000000
throttles=$(recorded THROTTLE)
verdict throttles "$throttles" test "$throttles" -gt 0
echo 100000 >/proc/sys/kernel/perf_event_max_sample_rate

# A ring of three blocks lasts for two million cycles.
echo 2,3 >/sys/module/kernel/parameters/cpum_sfb_size
stressed masked -c 5003 workload masked 200 3
finish_sampling
