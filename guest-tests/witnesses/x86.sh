# shellcheck shell=sh
# What the witnesses of both vendors have in common.

. /guest-tests/witnesses/lib.sh

# check_cpuid LEAF:FIELD=VALUE...: cpuid decodes each field to that value. In a leaf that lists
# caches, LEAF ends with the cache's number, as in 4/3.
check_cpuid() {
	cpuid -1 | awk '
		/^   [^ ].*\):$/ { leaf = $NF; gsub(/[():]/, "", leaf); place = leaf }
		/--- cache/ { place = leaf "/" $3 }
		split($0, sides, / += /) == 2 {
			sub(/^ +/, "", sides[1])
			sub(/^0x[0-9a-f]+ \(/, "", sides[2])
			sub(/\)$| \(.*/, "", sides[2])
			print place ":" sides[1] "=" sides[2]
		}' >cpuid.txt
	for field; do
		same "cpuid ${field%=*}" "$(awk -F= -v key="${field%=*}" '$1 == key { print $2 }' cpuid.txt)" "${field##*=}"
	done
}
