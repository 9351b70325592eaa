/* The least that QEMU boots as a Linux image, and the interruption handlers. */
	.section .head, "ax"
	.org 0x10000
	j	1f
	.org 0x10008
	.ascii	"S390EP"
	/* QEMU puts the kernel's parameters in the rest of this page. */
	.org 0x11000
1:	lgfi	%r15, 0x80000
	larl	%r1, new_psws
	mvc	0x1a0(32), 0(%r1)
	mvc	0x1d0(16), 32(%r1)
	brasl	%r14, main
	larl	%r1, shut_down
	lpswe	0(%r1)

restart:
	lgfi	%r15, 0x70000
	brasl	%r14, second_cpu
	j	.

/* Leaves the old PSW as it is for the checks, and returns without its external mask and wait bit. */
external:
	mvc	0x200(16), 0x130
	ni	0x200, 0xfe
	ni	0x201, 0xfd
	lpswe	0x200

/* Carries on after the instruction, or with the PSW that a check has put at 0x210. */
program:
	clghsi	0x218, 0
	je	1f
	lpswe	0x210
1:	lpswe	0x150

	.balign 8
new_psws:
	.quad	0x0000000180000000, restart
	.quad	0x0000000180000000, external
	.quad	0x0000000180000000, program
shut_down:
	.quad	0x0002000180000000, 0xfff

	.section .note.GNU-stack, ""
