/* Jobs that use x86's PMU instructions. */
#ifdef __x86_64__
#define _GNU_SOURCE
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include "workload.h"

static uint64_t rdpmc(uint32_t index)
{
	return __builtin_ia32_rdpmc(index);
}

/* rdpmc ROUNDS: prints the instructions of the known loop, as RDPMC sees them. */
JOB(rdpmc)
{
	volatile struct perf_event_mmap_page *page = map_own_counter(0);

	REQUIRE(page->cap_user_rdpmc && page->index);
	for (uint64_t i = 0; i < 200; i++) {
		uint8_t below, equal;

		asm volatile("cmp %3, %2; rdpmc; setb %0; sete %1"
			     : "=&q"(below), "=&q"(equal)
			     : "r"(i % 3), "r"(1ul), "c"(page->index - 1)
			     : "rax", "rdx", "cc");
		REQUIRE(below == (i % 3 < 1) && equal == (i % 3 == 1));
	}
	uint64_t before = read_own_counter(page, rdpmc);
	known_loop(arg[0]);
	printf("%lu\n", read_own_counter(page, rdpmc) - before);
	return 0;
}

extern const char refused_rdpmc[];

static void on_fault(int signal, siginfo_t *info, void *context)
{
	greg_t *saved = ((ucontext_t *)context)->uc_mcontext.gregs;

	(void)info;
	_exit(!(signal == SIGSEGV && saved[REG_TRAPNO] == 13 && saved[REG_RIP] == (greg_t)refused_rdpmc));
}

/* rdpmc_gp INDEX ALLOWED: succeeds if RDPMC raises #GP, with or without CR4.PCE. */
JOB(rdpmc_gp)
{
	struct sigaction action = { .sa_sigaction = on_fault, .sa_flags = SA_SIGINFO };

	sigaction(SIGSEGV, &action, NULL);
	sigaction(SIGILL, &action, NULL);
	if (arg[1])
		map_own_counter(0);
	asm volatile("refused_rdpmc: rdpmc" : : "c"(arg[0]) : "rax", "rdx");
	return 1;
}

static int open_msrs(void)
{
	int msrs = open("/dev/cpu/0/msr", O_RDWR);

	REQUIRE(msrs >= 0);
	return msrs;
}

/* rdmsr MSR: prints CPU 0's value, or GP. */
JOB(rdmsr)
{
	uint64_t value;

	if (pread(open_msrs(), &value, 8, arg[0]) == 8)
		printf("0x%lx\n", value);
	else
		puts("GP");
	return 0;
}

/* wrmsr MSR VALUE: prints done or GP. */
JOB(wrmsr)
{
	puts(pwrite(open_msrs(), &arg[1], 8, arg[0]) == 8 ? "done" : "GP");
	return 0;
}

/* strings ROUNDS: six instructions a round, one of them a REP STOSB of 1 MiB. */
JOB(strings)
{
	static char buffer[1 << 20];
	uint64_t rounds = arg[0];

	asm volatile("1: mov %2, %%rdi; mov %3, %%ecx; rep stosb;"
		     "nop; dec %0; jnz 1b"
		     : "+r"(rounds), "=m"(buffer) : "r"(buffer), "i"(sizeof(buffer))
		     : "rcx", "rdi", "cc");
	return 0;
}
#endif
