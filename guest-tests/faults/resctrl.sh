# shellcheck shell=sh
# What the faults of resource monitoring share.

. /guest-tests/x86/traffic.sh
. /guest-tests/faults/lib.sh

mount_resctrl
mkdir "$RESCTRL"/mon_groups/job

# The group's task fills a new file of this size, and so reads about as much from memory.
BURST=$((8 * MIB))

burst() {
	sh -c "echo \$\$ >$RESCTRL/mon_groups/job/tasks; exec dd if=/dev/zero of=burst.\$\$ bs=64k count=$((BURST >> 16)) status=none"
}

# readings COUNT: prints the group's bandwidth that many times.
readings() {
	# shellcheck disable=SC2046 # one word for each
	cat $(yes "$RESCTRL"/mon_groups/job/mon_data/mon_L3_00/mbm_total_bytes | head -n "$1")
}

# check_readings WORD: among readings between bursts, some are that word. The others never fall, and
# are what the bursts can account for.
check_readings() {
	for _ in 1 2 3; do
		burst
		readings 16
	done >readings.txt
	verdict reports-failure "$(grep -c "$1" readings.txt) times $1" grep -q "$1" readings.txt
	grep -v "$1" readings.txt >numbers.txt
	succeeds never-falls sort -c -n numbers.txt
	near bandwidth "$(tail -n 1 numbers.txt)" $((3 * BURST)) $((FAULT_COUNT_ERROR + 50))%
}
