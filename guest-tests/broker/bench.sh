#!/bin/sh
# shellcheck disable=SC2016 # another shell expands the lines
# bench.sh SECONDS ROTATION-MS: what a guest's use of its PMU costs this host, with vpmu and with
# KVM's own PMU, and what an RMID switch costs. Each fact is named SIDE-LOAD-QUANTITY.

. /guest-tests/broker/lib.sh

seconds=$1 rotation_ms=$2
# Groups of four leave this host a counter for itself.
USER_GROUP='{cycles:u,instructions:u,branches:u,branch-misses:u}'
KERNEL_GROUP='{cycles:k,instructions:k,branches:k,branch-misses:k}'
# KVM intercepts the return from each NMI that it has injected.
SVM_EXIT_IRET=0x74

# window LABEL COMMAND NAMES PERF-ARGUMENT...: states what KVM did during the command, and each of
# perf's counts under the next of NAMES. perf's own start and end, which vary widely, are left out.
window() {
	window_label=$1 window_command=$2 window_names=$3
	shift 3
	perf stat -a -x, -o window.csv -D -1 --control fifo:control,ack "$@" sh -c 'cd /sys/kernel/debug/kvm
		turn() {
			echo "$1" >/tmp/control; read -r _ </tmp/ack
			read -r exits <exits; read -r pmis <nmi_injections; IFS=". " read -r s cs _ </proc/uptime
			ms=$(((s * 100 + 1$cs) * 10))
		}
		turn enable; set -- "$1" $ms $exits $pmis
		eval "$1"
		turn disable
		printf "fact $0-%s %s\n" ms $((ms - $2)) exits $((exits - $3)) pmis $((pmis - $4))' \
		"$window_label" "$window_command" 2>window.log
	awk -F, -v label="$window_label" -v names="$window_names" \
		'BEGIN { split(names, name, " ") } /^[^#]/ { print "fact", label "-" name[++n], $1 }' window.csv
}

# measure LABEL WRAPPER: the guest runs a busy loop under the wrapper. Tracing adds instructions, and
# this host's own counter adds writes to its PMU, so they are counted apart.
measure() {
	ask first "$2 sh -c 'taskset 2 workload loop 1000000000000 & $PAUSE; kill \$!' 2>/dev/null"
	sleep 1
	window "$1" "sleep $seconds" instructions -e instructions:H
	window "$1-traced" "sleep $seconds" 'handlers user-exits kicks opens periods host-writes' \
		-e kvm:kvm_exit --filter "exit_reason == $SVM_EXIT_IRET" \
		-e kvm:kvm_userspace_exit \
		-e kvm:kvm_userspace_exit --filter 'errno == -4' \
		-e syscalls:sys_enter_perf_event_open \
		-e syscalls:sys_enter_ioctl --filter 'cmd == 0x40082404' \
		-e msr:write_msr --filter 'msr >= 0xc0010200 && msr <= 0xc001020b'
	ask first ''
}

# side NAME OPTION...
side() {
	side_name=$1
	shift
	start_tenant first '' --cpus 2 "$@"
	check first "logged $side_name-driver 'AMD PMU driver'"
	ask first "echo $rotation_ms >/sys/bus/event_source/devices/cpu/perf_event_mux_interval_ms"
	measure "$side_name-multiplexing" "perf stat -e '$USER_GROUP,$KERNEL_GROUP'"
	measure "$side_name-repeating" "perf stat -e '$USER_GROUP,$USER_GROUP'"
	measure "$side_name-sampling" 'perf record -q -B -N --no-bpf-event -o perf.data -e instructions:u -c 10000019'
	measure "$side_name-idle" ''
	stop_tenant first
}

mkfifo control ack
mount -t debugfs debugfs /sys/kernel/debug
mount -t tracefs tracefs /sys/kernel/tracing
start_broker --switch-rate 1000000
side vpmu --set kvm.broker=$SOCKET
side kvm --pmu none --set kvm.in_kernel=true

mount_resctrl
start_tenant first '' --cpus 2 --set kvm.broker=$SOCKET
check first 'mount_resctrl; mkdir $RESCTRL/mon_groups/a; in_group mon_groups/a 64 1'
for load in same:/dev/null other:$RESCTRL/mon_groups/a/tasks; do
	window "rmid-${load%%:*}" "echo 'taskset 2 workload take_turns 200 >${load#*:}' >/tmp/first.in; read -r _ <&8" \
		'instructions user-exits' -e instructions:H -e kvm:kvm_userspace_exit
done
check first 'near every-switch-was-made "$(occupancy a)" $MIB $MIB'
stop_tenant first
finish
