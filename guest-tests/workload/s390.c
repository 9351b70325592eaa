/* Jobs for s390's CPU-measurement facilities. */
#ifdef __s390x__
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "workload.h"

static sigjmp_buf recovery;

static void on_illegal(int number, siginfo_t *info, void *context)
{
	(void)number, (void)context;
	siglongjmp(recovery, info->si_code);
}

/* The instruction raises SIGILL with that code. Its operand would be the word at `scratch`. */
#define RAISES(code, text)                                                                \
	switch (sigsetjmp(recovery, 1)) {                                                 \
	case 0:                                                                           \
		asm volatile(text : : "a"(scratch) : "r0", "cc", "memory");               \
		/* fall through */                                                        \
	default:                                                                          \
		require(0, text " raises " #code);                                        \
	case code:;                                                                       \
	}

/* privileged: the facilities' instructions raise a privileged-operation exception and store nothing. */
JOB(privileged)
{
	static uint64_t scratch[512];
	struct sigaction action = {.sa_sigaction = on_illegal, .sa_flags = SA_SIGINFO};

	REQUIRE(!sigaction(SIGILL, &action, NULL));
	RAISES(ILL_PRVOPC, "qsi 0(%0)");
	RAISES(ILL_PRVOPC, "lsctl 0(%0)");
	RAISES(ILL_PRVOPC, "qctri 0(%0)");
	RAISES(ILL_PRVOPC, "lcctl 0(%0)");
	RAISES(ILL_PRVOPC, "ecctr %%r0,%0");
	RAISES(ILL_PRVOPC, "scctr %%r0,%0");
	RAISES(ILL_PRVOPC, ".insn rsy,0xeb0000000017,%0,1,0(%0)");
	RAISES(ILL_PRVOPC, "exrl 0,1f; j 2f; 1: qsi 0(%0); 2:");
	RAISES(ILL_ILLOPC, ".short 0");
	for (int i = 0; i < 512; i++)
		REQUIRE(!scratch[i]);
	return 0;
}

/* facilities DOUBLEWORDS: prints which measurement facilities are in a list of that length. */
JOB(facilities)
{
	static const int wanted[] = {40, 67, 68, 142};
	uint64_t list[4] = {0};

	REQUIRE(arg[0] >= 1 && arg[0] <= 4);
	asm volatile("lgr %%r0,%1; stfle %0" : "+Q"(list) : "d"(arg[0] - 1) : "r0", "cc");
	for (int i = 0; i < 4; i++)
		if (list[wanted[i] / 64] << wanted[i] % 64 >> 63)
			printf("%d ", wanted[i]);
	return 0;
}

/* execute ROUNDS: a loop of the known length, if an EXECUTE and its target are one instruction. */
JOB(execute)
{
	uint64_t rounds = arg[0], sum = 0;

	asm volatile("j 2f; 1: aghi %1,1; 2: exrl 0,1b; exrl 0,1b; aghi %0,-1; jne 2b"
		     : "+d"(rounds), "+d"(sum) : : "cc");
	REQUIRE(sum == 2 * arg[0]);
	return 0;
}

/*
 * masked WIDTH TIMES: keeps the kernel busy with interrupts off. A write to an eventfd calls each
 * of its WIDTH * WIDTH watchers under one lock.
 */
JOB(masked)
{
	int event = eventfd(0, 0), first = 100, width = arg[0];

	for (int i = 0; i < width; i++)
		REQUIRE(dup2(event, first + i) >= 0);
	for (int i = 0; i < width; i++) {
		int poll = epoll_create1(0);
		struct epoll_event readable = {.events = EPOLLIN};

		for (int j = 0; j < width; j++)
			REQUIRE(!epoll_ctl(poll, EPOLL_CTL_ADD, first + j, &readable));
	}
	for (uint64_t i = 0; i < arg[1]; i++)
		REQUIRE(!eventfd_write(event, 1));
	return 0;
}
#endif
