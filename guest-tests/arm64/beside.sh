#!/bin/sh
# States the true length of a loop, and its count beside a busy processor.

. /guest-tests/lib.sh

rounds=100000000
fact true $((LOOP_INSTRUCTIONS * rounds))
fact counted "$(beside_busy_cpu growth instructions:u loop $rounds $((2 * rounds)))"
finish
