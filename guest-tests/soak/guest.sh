#!/bin/sh
# guest.sh SECONDS RATE...: samples for that long, at each of `perf record`'s rates in turn, while
# other counters are programmed and a processor goes off and on line.

. /guest-tests/lib.sh

uptime_seconds() {
	cut -d . -f 1 /proc/uptime
}

end=$(($(uptime_seconds) + $1))
shift
# On a busy host, perf would find its interrupts slow and drop samples.
echo 0 >/proc/sys/kernel/perf_cpu_time_max_percent
# Rotating the events takes many accesses, each of which is slow in the nested rig.
for interval in /sys/bus/event_source/devices/*/perf_event_mux_interval_ms; do
	echo 50 >"$interval"
done

rounds=0
# shellcheck disable=SC2154 # lib.sh counts the failures
while [ "$(uptime_seconds)" -lt $end ] && [ "$failures" = 0 ]; do
	echo round $((rounds += 1))
	# shellcheck disable=SC2016 # for the inner shell
	record "round-$rounds" cycles "$1" sh -ec '. /guest-tests/rounds.sh; count_round; sh -c "$JOB"'
	samples=$(recorded SAMPLE)
	verdict "round-$rounds-samples" "$samples" test "$samples" -gt 0
	fact samples "$samples"
	# With no counter running, the plugin has QEMU drop its translations. Otherwise those of code
	# that is long gone would pile up, as far as QEMU's limit of 1 GiB.
	[ $((rounds % 16)) != 0 ] || timeout 12 sh -c 'while workload faults 500; do :; done' 2>/dev/null
	set -- "$@" "$1"
	shift
done
same processors "$(nproc)" 2
finish
