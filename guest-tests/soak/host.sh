#!/bin/sh
# host.sh PROFILE ARGUMENT...: this guest as the KVM host of one that runs guest.sh.

profile=$1
shift
export VPMU_CACHE_DIR=/cache
exec sh /guest-tests/soak/watch.sh rig $((384 << 10)) \
	vpmu run --accel kvm --pmu "$profile" --cpus 2 --kernel /vmlinux --memory 384M --append mitigations=off \
	--copy /guest-tests:/guest-tests --copy /usr/bin/workload:/usr/bin/workload \
	--strict --report /out/report.json -- sh /guest-tests/soak/guest.sh "$@"
