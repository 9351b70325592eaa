/* PMUv3 with four event counters, without a kernel. */
#include "../arm64/bare.h"

enum { LD_RETIRED = 6, ST_RETIRED, INST_RETIRED, EXC_TAKEN, EXC_RETURN, BR_RETIRED = 0x21 };
#define NOT_EL1 (1u << 31)
#define NOT_EL0 (1 << 30)
#define ALSO_EL2 (1 << 27)
#define PMCR_E 1
#define PMCR_P 2
#define PMUSERENR_CR 4
#define MDCR_TPM (1 << 6)
#define HCR_TID3 (1 << 18)

const char compatible[] = "arm,armv8-pmuv3";

int is_counting(void)
{
	return MRS(pmcr_el0) & PMCR_E;
}

void overflow_after(uint64_t instructions)
{
	MSR(pmevtyper0_el0, INST_RETIRED);
	MSR(pmevcntr0_el0, -instructions);
	MSR(pmintenset_el1, 1);
	MSR(pmcntenset_el0, 1);
	MSR(pmcr_el0, PMCR_E);
}

void clear_overflow(void)
{
	MSR(pmovsclr_el0, 1);
}

static void start(uint64_t type)
{
	MSR(pmevtyper0_el0, type);
	MSR(pmcntenset_el0, 1);
	MSR(pmcr_el0, PMCR_E | PMCR_P);
}

/* The count over 100 rounds of a loop, from the first read, which it includes, to the second. */
static uint64_t count_loop(uint64_t type)
{
	uint64_t before, after, rounds = 100, memory[2];

	start(type);
	asm volatile("mrs %0, pmevcntr0_el0\n"
		     "1: stp xzr, xzr, [%3]; ldr x9, [%3]; ldadd x9, x9, [%3]; prfm pldl1keep, [%3]\n"
		     "ldp x9, x10, [%3]; subs %2, %2, 1; b.ne 1b\n"
		     "mrs %1, pmevcntr0_el0"
		     : "=&r"(before), "=&r"(after), "+r"(rounds) : "r"(memory) : "x9", "x10", "cc", "memory");
	return after - before;
}

/* The count over a visit to EL0, where one instruction faults. */
static uint64_t count_visit(uint64_t type)
{
	start(type);
	move_to_level(0);
	asm volatile("udf 0");
	move_to_level(1);
	return MRS(pmevcntr0_el0);
}

static void check_events(void)
{
	same("instructions", count_loop(INST_RETIRED), 701);
	same("loads", count_loop(LD_RETIRED), 300);
	same("stores", count_loop(ST_RETIRED), 200);
	same("branches", count_loop(BR_RETIRED), 100);
	same("el1-filtered-out", count_loop(INST_RETIRED | NOT_EL1), 0);
	same("exceptions-taken-from-el0", count_visit(EXC_TAKEN | NOT_EL1), 2);
	same("exceptions-taken-from-el1", count_visit(EXC_TAKEN | NOT_EL0), 0);
	same("exceptions-returned-from-el1", count_visit(EXC_RETURN | NOT_EL0), 3);
}

static void check_access(void)
{
	same("version", MRS(id_aa64dfr0_el1) >> 8 & 15, 6);
	same("missing-counter-is-undefined", RAISES(MRS(pmevcntr30_el0)), UNDEFINED);
	MSR(pmevcntr4_el0, 7);
	same("missing-counter-that-qemu-has-reads-zero", MRS(pmevcntr4_el0), 0);
	same("write-to-pmceid-is-undefined", RAISES(MSR(s3_3_c9_c12_6, 0)), UNDEFINED);
	move_to_level(0);
	same("el0-read-traps", RAISES(MRS(pmccntr_el0)), SYSTEM_REGISTER_TRAP);
	same("el0-write-to-pmuserenr-is-undefined", RAISES(MSR(pmuserenr_el0, 1)), UNDEFINED);
	move_to_level(1);
	MSR(pmccntr_el0, 1234);
	MSR(pmuserenr_el0, PMUSERENR_CR);
	move_to_level(0);
	same("el0-read-allowed", MRS(pmccntr_el0), 1234);
	same("el0-write-still-traps", RAISES(MSR(pmccntr_el0, 0)), SYSTEM_REGISTER_TRAP);
	same("el0-read-of-event-counter-still-traps", RAISES(MRS(pmevcntr0_el0)), SYSTEM_REGISTER_TRAP);
	same("el0-read-of-pminten-is-undefined", RAISES(MRS(pmintenset_el1)), UNDEFINED);
	move_to_level(1);
}

#define TRAPS_TO_EL2(statement) (RAISES(statement) == SYSTEM_REGISTER_TRAP && last_level == 2)

static void check_hypervisor(void)
{
	uint64_t mdcr = MRS(mdcr_el2), hcr = MRS(hcr_el2);

	same("el2-filtered-out", count_loop(INST_RETIRED), 0);
	same("el2-let-through", count_loop(INST_RETIRED | ALSO_EL2), 701);
	MSR(mdcr_el2, mdcr | MDCR_TPM);
	MSR(hcr_el2, hcr | HCR_TID3);
	MSR(pmuserenr_el0, PMUSERENR_CR);
	start(EXC_TAKEN);
	move_to_level(1);
	same("nested-write-goes-to-the-hypervisor", TRAPS_TO_EL2(MSR(pmcr_el0, 0)), 1);
	same("nested-id-read-goes-to-the-hypervisor", TRAPS_TO_EL2(MRS(id_aa64dfr0_el1)), 1);
	move_to_level(0);
	same("nested-el0-read-traps", RAISES(MRS(pmccntr_el0)), SYSTEM_REGISTER_TRAP);
	move_to_level(2);
	/* Three traps, an SVC and an HVC. */
	same("nested-guest-is-counted", MRS(pmevcntr0_el0), 5);
	MSR(pmuserenr_el0, 0);
	MSR(mdcr_el2, mdcr);
	MSR(hcr_el2, hcr);
}

void check_pmu(unsigned level)
{
	if (level == 2)
		check_hypervisor();
	move_to_level(1);
	check_events();
	check_access();
}
