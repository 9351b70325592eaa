# shellcheck shell=sh
# shellcheck disable=SC2034 # the tests use these
# What the tests of the shared devices have in common.

. /guest-tests/x86/lib.sh

MIB=1048576
# Three times the largest L3, so that a sweep misses on every line.
SWEEP_KIB=98304
LAST_CPU=$(($(nproc) - 1))
RESCTRL=/sys/fs/resctrl

# check_l3_is_shared: the guest sees one L3 for all processors.
check_l3_is_shared() {
	same l3-shared "$(cat /sys/devices/system/cpu/cpu0/cache/index3/shared_cpu_list)" "$(cat /sys/devices/system/cpu/online)"
}

has_umc_driver() {
	grep -q amd_uncore_umc /proc/kallsyms
}

mount_resctrl() {
	succeeds mount mount -t resctrl resctrl $RESCTRL
}

# monitored GROUP EVENT
monitored() {
	cat "$RESCTRL/$1/mon_data/mon_L3_00/$2"
}
