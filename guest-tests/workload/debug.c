/* Jobs that use arm64's debug hardware. */
#ifdef __aarch64__
#include <linux/hw_breakpoint.h>
#include <signal.h>
#include <stdio.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "workload.h"

static int steps_of_known_loop(uint64_t rounds)
{
	int status, steps = 0;
	pid_t child = fork();

	if (!child) {
		ptrace(PTRACE_TRACEME, 0, 0, 0);
		raise(SIGSTOP);
		known_loop(rounds);
		_exit(0);
	}
	while (waitpid(child, &status, 0) == child && WIFSTOPPED(status)) {
		steps += WSTOPSIG(status) == SIGTRAP;
		REQUIRE(!ptrace(PTRACE_SINGLESTEP, child, 0, 0));
	}
	return steps;
}

/* steps ROUNDS: prints how many single steps that many rounds of the known loop take. */
JOB(steps)
{
	printf("%d\n", steps_of_known_loop(arg[0] + 1) - steps_of_known_loop(1));
	return 0;
}

static volatile uint32_t watched;

__attribute__((noinline)) static void write_watched(void)
{
	watched = 1;
}

static uint64_t hits(uint32_t type, uintptr_t address, uint64_t rounds)
{
	struct perf_event_attr attr = {
		.size = sizeof(attr),
		.type = PERF_TYPE_BREAKPOINT,
		.bp_type = type,
		.bp_addr = address,
		.bp_len = HW_BREAKPOINT_LEN_4,
		.exclude_kernel = 1,
		.exclude_hv = 1,
	};
	int event = syscall(SYS_perf_event_open, &attr, 0, -1, -1, 0);
	uint64_t count;

	REQUIRE(event >= 0);
	while (rounds--)
		write_watched();
	REQUIRE(read(event, &count, sizeof(count)) == sizeof(count) && !close(event));
	return count;
}

/* watch ROUNDS: prints the hits of a watchpoint, and of a breakpoint, that should each have that many. */
JOB(watch)
{
	printf("%lu ", hits(HW_BREAKPOINT_W, (uintptr_t)&watched, arg[0]));
	printf("%lu\n", hits(HW_BREAKPOINT_X, (uintptr_t)write_watched, arg[0]));
	return 0;
}
#endif
