/* Jobs for every architecture. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/reboot.h>
#include <time.h>
#include <unistd.h>

#include "workload.h"

/* loop ROUNDS */
JOB(loop)
{
	known_loop(arg[0]);
	return 0;
}

/* faults PAGES: the known loop's length for each page, with a page fault in mid-block. */
JOB(faults)
{
	uint64_t pages = arg[0];
	char *at = mmap(NULL, (pages + 1) * 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	uint64_t loaded;

	REQUIRE(at != MAP_FAILED);
	madvise(at, (pages + 1) * 4096, MADV_NOHUGEPAGE);
#if defined(__x86_64__)
	asm volatile("1: add $4096, %1; mov (%1), %2; dec %0; jnz 1b"
#elif defined(__aarch64__)
	asm volatile("1: add %1, %1, 4096; ldr %2, [%1]; subs %0, %0, 1; b.ne 1b"
#elif defined(__s390x__)
	asm volatile("1: aghi %1,4096; lg %2,0(%1); aghi %0,-1; jne 1b"
#endif
#if defined(__s390x__)
		     : "+d"(pages), "+a"(at), "=&d"(loaded) : : "cc");
#else
		     : "+r"(pages), "+r"(at), "=&r"(loaded) : : "cc");
#endif
	return 0;
}

/* A leaf function keeps no frame, and a frame-pointer walk would then skip its caller. */
__attribute__((noipa)) static void keep_frame(void) {}

__attribute__((noipa)) void three_quarters(uint64_t rounds)
{
	known_loop(3 * rounds);
	keep_frame();
}

__attribute__((noipa)) void one_quarter(uint64_t rounds)
{
	known_loop(rounds);
	keep_frame();
}

/* split ROUNDS: 75% and 25% of that many, in turns whose lengths vary so that no period fits. */
JOB(split)
{
	for (uint64_t done = 0, turn; done < arg[0]; done += 4 * turn) {
		turn = 1 + arg[0] / 800 + random() % (1 + arg[0] / 400);
		three_quarters(turn);
		one_quarter(turn);
	}
	return 0;
}

static uint64_t microseconds(clockid_t clock)
{
	struct timespec now;

	clock_gettime(clock, &now);
	return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

/* half_system MILLISECONDS: half in user mode and half in the kernel. Prints the true percentage in the kernel. */
JOB(half_system)
{
	static char buffer[1 << 18];
	uint64_t spent[2] = {0};
	int random_bytes = open("/dev/urandom", O_RDONLY);

	while (spent[0] + spent[1] < arg[0] * 1000) {
		uint64_t start = microseconds(CLOCK_THREAD_CPUTIME_ID);
		int kernel = spent[1] < spent[0];

		if (kernel)
			REQUIRE(read(random_bytes, buffer, sizeof(buffer)) > 0);
		else
			known_loop(1000000 + random() % 1000000);
		spent[kernel] += microseconds(CLOCK_THREAD_CPUTIME_ID) - start;
	}
	printf("%.1f\n", 100.0 * spent[1] / (spent[0] + spent[1]));
	return 0;
}

/* flags ROUNDS: fails if an interrupt changes a condition code or a register. */
JOB(flags)
{
	uint64_t x = 1, below = 0, check = 0;

	for (uint64_t round = 0; round < arg[0]; round++) {
		uint64_t a = x = x * 6364136223846793005 + 1442695040888963407, b = x << 17, got = 0;

		/* The jump ends a block, so an interrupt can come while the comparison is live. */
#if defined(__x86_64__)
		asm volatile("cmp %2, %1; jmp 1f; 1: setb %b0" : "+q"(got) : "r"(a), "r"(b) : "cc");
#elif defined(__aarch64__)
		asm volatile("cmp %1, %2; b 1f; nop; 1: cset %0, lo" : "+r"(got) : "r"(a), "r"(b) : "cc");
#elif defined(__s390x__)
		asm volatile("clgr %1,%2; j 1f; nopr; 1: jnl 2f; lghi %0,1; 2:"
			     : "+d"(got) : "d"(a), "d"(b) : "cc");
#endif
		below += got;
		check += ((~a & b) | (~(a ^ b) & (a - b))) >> 63;
	}
	REQUIRE(below == check);
	return 0;
}

/* reboot: an init that does nothing. */
JOB(reboot)
{
	return reboot(RB_AUTOBOOT);
}

/* text LINES: the same lines of made-up words each time, as input for real programs. */
JOB(text)
{
	for (uint64_t line = 0; line < arg[0]; line++)
		for (int words = 3 + random() % 9; words > 0; words--)
			printf("w%lx%c", random() % (1 + random() % 20000) * 2654435761 % 9999991,
			       words > 1 ? ' ' : '\n');
	return 0;
}
