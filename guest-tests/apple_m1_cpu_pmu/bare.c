/* The M1's PMU without a kernel. It uses PMC9, whose control bits are the high ones. */
#include "../arm64/bare.h"

#define PMCR0 s3_1_c15_c0_0
#define PMCR1 s3_1_c15_c1_0
#define PMESR1 s3_1_c15_c6_0
#define PMC9 s3_2_c15_c10_0
#define PMCR0_RUN_PMC9 (1ul << 33 | 1ul << 45 | 4 << 8)
#define PMCR0_EL0_ACCESS (1 << 30)
#define PMCR1_PMC9_AT_EL1 (1ul << 49)
#define PMESR1_PMC9_INSTRUCTIONS (0x8cul << 24)

const char compatible[] = "apple,firestorm-pmu";

int is_counting(void)
{
	return MRS(PMCR0) != 0;
}

void overflow_after(uint64_t instructions)
{
	MSR(PMESR1, PMESR1_PMC9_INSTRUCTIONS);
	MSR(PMCR1, PMCR1_PMC9_AT_EL1);
	MSR(PMC9, (1ul << 47) - instructions);
	MSR(PMCR0, PMCR0_RUN_PMC9);
}

void clear_overflow(void)
{
	MSR(PMC9, 0);
	MSR(PMCR0, PMCR0_RUN_PMC9);
}

void check_pmu(__attribute__((unused)) unsigned level)
{
	same("pmu-is-implementation-defined", MRS(id_aa64dfr0_el1) >> 8 & 15, 15);
	same("gap-between-counters-is-undefined", RAISES(MRS(s3_2_c15_c8_0)), UNDEFINED);
	MSR(PMC9, 1234);
	move_to_level(0);
	same("el0-read-is-undefined", RAISES(MRS(PMC9)), UNDEFINED);
	move_to_level(1);
	MSR(PMCR0, PMCR0_EL0_ACCESS);
	move_to_level(0);
	same("el0-read-allowed", MRS(PMC9), 1234);
}
