/* Jobs that use arm64's PMU registers. */
#ifdef __aarch64__
#include <elf.h>
#include <signal.h>
#include <stdio.h>
#include <sys/ptrace.h>
#include <sys/uio.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <unistd.h>

#include "workload.h"

/* In armv8_pmuv3's config1. */
#define USER_ACCESS 2

static uint64_t read_event_counter(uint32_t index)
{
	uint64_t value;

	asm volatile("msr pmselr_el0, %1; isb; mrs %0, pmxevcntr_el0" : "=r"(value) : "r"((uint64_t)index));
	return value;
}

/* mrs ROUNDS: prints the instructions of the known loop, as MRS sees them. */
JOB(mrs)
{
	volatile struct perf_event_mmap_page *page = map_own_counter(USER_ACCESS);

	REQUIRE(page->cap_user_rdpmc && page->index);
	uint64_t before = read_own_counter(page, read_event_counter);
	known_loop(arg[0]);
	printf("%lu\n", read_own_counter(page, read_event_counter) - before);
	return 0;
}

static void exit_on_sigill(int signal)
{
	_exit(signal != SIGILL);
}

/* mrs_traps APPLE: succeeds if reading that PMU's cycle counter raises SIGILL. */
JOB(mrs_traps)
{
	signal(SIGILL, exit_on_sigill);
	if (arg[0])
		asm volatile("mrs xzr, s3_2_c15_c0_0");
	else
		asm volatile("mrs xzr, pmccntr_el0");
	return 1;
}

/* mrs_steps: succeeds if a debugger stops at each of a run of counter reads. */
JOB(mrs_steps)
{
	struct user_regs_struct registers;
	struct iovec set = { &registers, sizeof(registers) };
	int status;
	pid_t child = fork();

	if (!child) {
		map_own_counter(USER_ACCESS);
		ptrace(PTRACE_TRACEME, 0, 0, 0);
		asm volatile("brk 0; .rept 4; mrs xzr, pmccntr_el0; .endr");
		_exit(1);
	}
	REQUIRE(waitpid(child, &status, 0) == child && !ptrace(PTRACE_GETREGSET, child, NT_PRSTATUS, &set));
	registers.pc += 4;
	REQUIRE(!ptrace(PTRACE_SETREGSET, child, NT_PRSTATUS, &set));
	for (int step = 0; step < 4; step++) {
		uint64_t next = registers.pc + 4;

		REQUIRE(!ptrace(PTRACE_SINGLESTEP, child, 0, 0) && waitpid(child, &status, 0) == child);
		REQUIRE(WIFSTOPPED(status) && WSTOPSIG(status) == SIGTRAP);
		REQUIRE(!ptrace(PTRACE_GETREGSET, child, NT_PRSTATUS, &set) && registers.pc == next);
	}
	kill(child, SIGKILL);
	return 0;
}
#endif
