# shellcheck shell=sh
# This guest as a cloud's host: it runs the broker, and tenants in VMMs that have no privilege.

. /guest-tests/x86/traffic.sh

export SOCKET=/run/vpmu.sock VPMU_CACHE_DIR=/cache
# shellcheck disable=SC2034 # the tests use it
PAUSE='sh /guest-tests/broker/tenant.sh --pause'
KVM_GROUP=100
CAP_DAC_OVERRIDE=$((1 << 1)) CAP_PERFMON=$((1 << 38)) CAP_SYS_ADMIN=$((1 << 21))
# What the systemd unit leaves the broker.
capabilities=$((CAP_DAC_OVERRIDE | CAP_PERFMON | CAP_SYS_ADMIN))

chgrp $KVM_GROUP /dev/kvm
chmod 660 /dev/kvm
chmod -R a+rX /cache /guest-tests /vmlinux /usr/bin/workload
printf '%s\n' "first:x:1001:$KVM_GROUP::/tmp:/bin/sh" "second:x:1002:$KVM_GROUP::/tmp:/bin/sh" >>/etc/passwd

# eventually COMMAND...: waits up to a minute for it to succeed.
eventually() {
	eventually_tries=0
	until "$@"; do
		[ $((eventually_tries += 1)) -le 300 ] || return 1
		sleep 0.2
	done
}

# start_broker OPTION...: sets $broker.
start_broker() {
	: >broker.log
	COMMAND="exec vpmu serve --socket $SOCKET $*" workload with_capabilities $capabilities 2>>broker.log 8<&- 9<&- &
	broker=$!
	eventually grep -q -E 'listening|cannot' broker.log
}

kill_broker() {
	kill -KILL "$broker"
	wait "$broker" 2>/dev/null
}

# What the broker has open, and its threads.
holdings() {
	echo "$(find "/proc/$broker/fd/" -type l | wc -l) $(awk '$1 == "Threads:" { print $2 }' "/proc/$broker/status")"
}

holds() {
	[ "$(holdings)" = "$1" ]
}

# start_tenant USER WRAPPER OPTION...: boots a guest that runs tenant.sh, in a VMM of that user's.
start_tenant() {
	tenant_user=$1 tenant_wrapper=$2
	shift 2
	rm -f "$tenant_user".*
	mkfifo "$tenant_user.in" "$tenant_user.out"
	# Opened for both reading and writing, the input never ends.
	$tenant_wrapper su "$tenant_user" -c "exec vpmu run --accel kvm --kernel /vmlinux --memory 384M --append mitigations=off \
		--copy /guest-tests:/guest-tests --copy /usr/bin/workload:/usr/bin/workload --report $tenant_user.json $* \
		-- sh /guest-tests/broker/tenant.sh" 0<>"$tenant_user.in" >"$tenant_user.out" 2>"$tenant_user.log" &
	case $tenant_user in
	first) exec 8<first.out ;;
	second) exec 9<second.out ;;
	esac
}

# stop_tenant USER: checks that guest's log, ends it, and sends its report to /out.
stop_tenant() {
	check "$1" '(finish) | grep clean-log'
	tell "$1" exit
	eventually test -s "$1.json"
	cp "$1.json" /out
}

# vmm USER: the process ID of that user's VMM.
vmm() {
	ps -o pid,user,comm | awk -v user="$1" '$2 == user && $3 == "vpmu" { print $1 }'
}

# tell USER LINE: has that user's guest run a line of shell.
tell() {
	echo "$2" 1<>"$1.in"
}

# hear USER: prints that guest's output up to its next pause.
hear() {
	case $1 in
	first) hear_from=8 ;;
	second) hear_from=9 ;;
	esac
	while read -r hear_line <&"$hear_from"; do
		[ "$hear_line" != paused ] || return 0
		echo "$hear_line"
	done
	echo "FAIL $1-has-stopped: $(head -c 4000 "$1.log")" >&2
	exit 1
}

ask() {
	tell "$@"
	hear "$1"
}

# check USER LINE: the line makes checks of its own.
check() {
	ask "$@" >checks.txt
	cat checks.txt
	failures=$((failures + $(grep -c ^FAIL checks.txt)))
}
