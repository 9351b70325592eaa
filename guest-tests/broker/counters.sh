#!/bin/sh
# shellcheck disable=SC2016 # the tenant expands the lines
# counters.sh [sample]: a tenant counts, and samples, through the broker and within its limits. Its
# VMM has a PID namespace of its own, as under Firecracker's jailer.

. /guest-tests/broker/lib.sh

RATE=20

# count_loop EVENT,OTHER: sets $counted and $other.
count_loop() {
	ask second "count $1 workload loop 10000000 | xargs" >counts.txt
	read -r counted other <counts.txt
}

centiseconds() {
	tr -d . </proc/uptime | cut -d ' ' -f 1
}

# A period of 1 on every vCPU, with a job and then with none.
check_period_of_one() {
	start=$(centiseconds) host_nmis=$(nmis)
	check second 'record period-of-one cycles -a -c 1 sh -c "workload flags 1000000 && sleep 1"'
	allowed=$((2 * RATE * ($(centiseconds) - start) / 100)) host_nmis=$(($(nmis) - host_nmis))
	guest_nmis=$(ask second nmis)
	verdict interrupts-are-limited "$guest_nmis of at most $allowed" test "$guest_nmis" -ge 10 -a "$guest_nmis" -le $allowed
	verdict host-is-not-spun "$host_nmis interrupts" test $host_nmis -le $((10 * allowed))
}

start_broker
start_tenant second 'unshare -p -f --mount-proc' --cpus 2 --set kvm.broker=$SOCKET --set kvm.source=perf \
	--set kvm.max_interrupt_rate=$RATE --set "'kvm.events=[\"cycles\",\"instructions\",\"branches\"]'"
count_loop instructions:u,branch-misses:u
near known-loop "$counted" 40000000 1%
same withheld-event-stays-still "$other" 0

# An event that ran on would be loaded into a counter whenever its vCPU woke.
mount -t tracefs tracefs /sys/kernel/tracing
sleep 1
same no-host-event-runs-on "$(count msr:write_msr --filter 'msr >= 0xc0010200 && msr <= 0xc001020b' -a \
	sh -c "echo 'taskset 1 sleep 0.1; taskset 2 sleep 0.1' >second.in; read -r _ <&9")" 0

process=/proc/$(vmm second)
same user-has-no-counters "$(su second -c 'perf stat -e instructions:uG true' 2>&1 | grep -c -m 1 perf_event_paranoid)" 1
same vmm-has-no-capability "$(awk '$1 == "CapEff:" { print $2 }' "$process/status")" 0000000000000000
same confined-threads "$(grep -l 'Seccomp:.2' "$process"/task/*/status | xargs awk '$1 == "Name:" && $2 ~ /^v/ { print $2 }' | sort | xargs)" \
	'vcpu0 vcpu1 vmm vpmu-broker'
same user-without-kvm "$(su nobody -c 'workload greet')" 'turned away'

[ $# = 0 ] || check_period_of_one

# Without the broker, an event that is open carries on, and one that is not holds still.
kill_broker
count_loop instructions:u,branches:u
near open-event-carries-on "$counted" 40000000 1%
same new-event-holds-still "$other" 0
# Only Debian's level 3 needs CAP_SYS_ADMIN.
echo 2 >/proc/sys/kernel/perf_event_paranoid
capabilities=$CAP_PERFMON
start_broker --allow-user 1002-1009 --allow-group 65534
sleep 1
count_loop instructions:u,branches:u
near new-event-recovers "$other" 10000000 1%
same named-group "$(su nobody -c 'workload greet')" served
same unnamed-user "$(su first -c 'workload greet')" 'turned away'

stop_tenant second
same notices "$(grep -c -E 'may not count branch-misses|away for a time.* branches' second.log)" 2
finish
