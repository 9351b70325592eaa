# shellcheck shell=sh
# What the tests of the sampling facility share.

. /guest-tests/lib.sh

# finish_sampling: states how many alerts the guest took, and ends the test.
finish_sampling() {
	fact alerts "$(awk '$1 == "CMS:" { for (i = 2; $i ~ /^[0-9]+$/; i++) sum += $i } END { print sum + 0 }' /proc/interrupts)"
	same driver-errors "$(dmesg | grep -E -m 3 'cpum_sf.*(failed|incorrect|lost)')" ''
	finish
}
