# Bare-metal guests for x86.rs. Each begins at its own symbol, in long mode with low memory
# identity-mapped, sends 64-bit results to COM1 and turns the machine off.
#
# R15 counts #GPs, R14 interrupts and R13 single steps. R12 is the PMI handler's period.

.set EVTSEL0, 0xc0010200
.set CTR0, 0xc0010201
.set CTR6, 0xc001020d
.set L3_CTR0, 0xc0010231
.set GLOBAL_STATUS, 0xc0000300
.set LVTPC, 0x834
.set CYCLES, 0x430076
.set INSTRUCTIONS, 0x4300c0
.set INTERRUPT, 0x100000
.set NMI, 0x400
.set VECTOR, 0x40
.set IDT, 0x80000
.set TSS, 0x82000
.set STACK, 0x90000
.set USER_STACK, 0x88000

.macro guest name
.globl \name
\name:
    mov esp, STACK
    call .Lsetup
.endm

.macro set msr, value
    movabs rax, \value
    mov ecx, \msr
    call .Lwrmsr
.endm

.macro send value
    mov rax, \value
    call .Lsend
.endm

.macro send_msr msr
    mov ecx, \msr
    rdmsr
    call .Lsend_edx_eax
.endm

.macro gate vector, handler
    mov edi, IDT + 16 * \vector
    lea rax, [rip + \handler]
    call .Lgate
.endm

# Spins for this many million TSC ticks.
.macro spin millions
    mov esi, \millions * 1000000
    call .Lspin
.endm

.pushsection .rodata.guests, "a"
.balign 64
.globl GUESTS_START, GUESTS_END
GUESTS_START:

guest REGISTERS
    set CTR0, -1
    send_msr CTR0
    set EVTSEL0, 0xfffffcf0002800c0
    send_msr EVTSEL0
    set GLOBAL_STATUS, 1
    send_msr GLOBAL_STATUS
    send r15
    mov ecx, CTR6
    rdmsr
    set CTR6, 0
    send r15
    jmp .Loff

guest KERNEL_RDPMC
    call .Lstart_still_counter
    xor ecx, ecx
    stc
    rdpmc
    setc bl
    call .Lsend_edx_eax
    movzx ebx, bl
    send rbx
    send r15
    mov ecx, 28
    rdpmc
    mov ecx, CTR6
    rdmsr
    send r15
    jmp .Loff

guest USER_RDPMC
    call .Lstart_still_counter
    call .Luser_rdpmc
    send r15
    mov rax, cr4
    bts eax, 8
    mov cr4, rax
    call .Luser_rdpmc
    call .Lsend_edx_eax
    send rbx
    send r15
    jmp .Loff

guest MOVED_HANDLER
    call .Lstart_still_counter
    gate 13, .Lgp_with_endbr
    spin 100
    jmp .Lread_still_counter

guest FOREIGN_HANDLER
    gate 13, .Lgp_body
.Lread_still_counter:
    call .Lstart_still_counter
    xor ecx, ecx
    rdpmc
    call .Lsend_edx_eax
    send r15
    jmp .Loff

guest SINGLE_STEP
    call .Lstart_still_counter
    pushfq
    bts qword ptr [rsp], 8
    popfq
    nop
    send r13
    jmp .Loff

guest NO_COUNTER
    spin 100
    send r15
    jmp .Loff

guest STOPPED_COUNTER
    set EVTSEL0, 0x410076
    set EVTSEL0, 0
    spin 300
    send r15
    jmp .Loff

guest NMI_PMIS
    set LVTPC, NMI
    jmp .Lfive_pmis

guest VECTORED_PMIS
    set LVTPC, VECTOR
    sti
.Lfive_pmis:
    mov r12d, 10000000
    rdtsc
    mov r8d, eax
    mov r9d, edx
    call .Lstart_sampling
.Lawait_pmis:
    cmp r14, 5
    jb .Lawait_pmis
    rdtsc
    sub eax, r8d
    sbb edx, r9d
    call .Lsend_edx_eax
    jmp .Loff

guest MASKED_PMI
    set LVTPC, NMI + 0x10000
    mov r12d, 1000
    call .Lstart_sampling
.Lawait_overflow:
    mov ecx, GLOBAL_STATUS
    rdmsr
    test al, 1
    jz .Lawait_overflow
    spin 50
    send r14
    jmp .Loff

# Counts in RBX the rounds that it makes between interrupts.
guest PERIOD_OF_ONE
    set LVTPC, NMI
    mov r12d, 1
    call .Lstart_sampling
    xor ebx, ebx
.Lprogress:
    inc rbx
    cmp r14, 200
    jb .Lprogress
    set EVTSEL0, 0
    send rbx
    jmp .Loff

# Sends how many core counters CPUID announces, and what one counts for 20 million instructions.
guest KNOWN_LOOP
    mov eax, 0x80000022
    xor ecx, ecx
    cpuid
    and ebx, 15
    send rbx
    set EVTSEL0, INSTRUCTIONS
    mov ecx, 10000000
.Lknown_loop:
    dec ecx
    jnz .Lknown_loop
    rdpmc
    call .Lsend_edx_eax
    jmp .Loff

# Counts cycles and instructions in user mode, kernel mode and both.
guest SIX_EVENTS
.irp modes, 1, 2, 3
    set (EVTSEL0 + 4 * \modes - 4), (0x400076 + (\modes << 16))
    set (EVTSEL0 + 4 * \modes - 2), (0x4000c0 + (\modes << 16))
.endr
    spin 1
    send_msr (CTR0 + 10)
    jmp .Loff

# Writes noise to the counters, and reads noise with RDPMC, with the PMI set to interrupt.
guest HOSTILE
    set LVTPC, NMI
    mov r12d, 1
    mov ebx, 1
    mov ebp, 3000
.Lnoise:
    imul rbx, rbx, 0x5851f42d
    inc rbx
    mov rax, rbx
    sar rax, 52
    mov rcx, rbx
    shr rcx, 40
    and ecx, 15
    test cl, 1
    jnz .Lnoise_chosen
    and eax, 0x7ff
    shl eax, 12
    and eax, 0x530000
    or eax, 0x76
.Lnoise_chosen:
    add ecx, EVTSEL0
    call .Lwrmsr
    and ecx, 7
    rdpmc
    dec ebp
    jnz .Lnoise
    send r14
    send r15
    jmp .Loff

guest WATCHFUL_OF_INSTRUCTIONS
    set (EVTSEL0 + 4), INSTRUCTIONS
    jmp .Lwatchful

# Samples with one counter and keeps reading another. Sends a word once it has begun, and after
# three more PMIs for each byte that it gets. At a zero, sends how often the count went backwards or
# leapt, a shared counter that it set at the start, and its #GPs.
guest WATCHFUL
.Lwatchful:
    set L3_CTR0, 0x123456789abc
    set (CTR0 + 2), 0x400000000000
    set (EVTSEL0 + 2), CYCLES
    set LVTPC, NMI
    mov r12d, 3000000
    call .Lstart_sampling
    # IER and MCR: the port may receive.
    mov dx, 0x3f9
    mov al, 1
    out dx, al
    mov dx, 0x3fc
    mov al, 2
    out dx, al
    xor ebx, ebx
    movabs rbp, 0x400000000000
.Lanswer:
    lea r8, [r14 + 3]
.Lawait_three:
    # Where cycles are measured, exits alone would take minutes to make a period.
    mov ecx, 30000
.Lwork:
    dec ecx
    jnz .Lwork
    call .Lwatch
    cmp r14, r8
    jb .Lawait_three
    send r14
.Lawait_byte:
    call .Lwatch
    mov dx, 0x3fd
    in al, dx
    test al, 1
    jz .Lawait_byte
    mov dx, 0x3f8
    in al, dx
    test al, al
    jnz .Lanswer
    send rbx
    send_msr L3_CTR0
    send r15
    jmp .Loff
.Lwatch:
    mov ecx, 1
    rdpmc
    shl rdx, 32
    or rax, rdx
    xchg rax, rbp
    sub rax, rbp
    neg rax
    shr rax, 36
    setnz al
    movzx eax, al
    add rbx, rax
    ret

# Starts a counter with an IDT that points at no memory.
guest WILD_IDT
    push -4096
    push -1
    lidt [rsp + 6]
    call .Lstart_still_counter
    jmp .Loff

# Under the run-time source, instructions stand still at the value written.
.Lstart_still_counter:
    set CTR0, 0x123456789abc
    set EVTSEL0, INSTRUCTIONS
    ret

.Lstart_sampling:
    call .Lreload
    set EVTSEL0, CYCLES + INTERRUPT
    ret

.Lreload:
    mov rax, r12
    neg rax
    mov ecx, CTR0
.Lwrmsr:
    mov rdx, rax
    shr rdx, 32
    wrmsr
    ret

# Runs RDPMC in ring 3, and returns in RBX the CS that follows it.
.Luser_rdpmc:
    mov rbp, rsp
    push 0x23
    push USER_STACK
    push 2
    push 0x2b
    lea rax, [rip + .Luser]
    push rax
    iretq
.Luser:
    xor ecx, ecx
    rdpmc
    ud2
.Lud:
    mov rbx, [rsp + 8]
    mov rsp, rbp
    ret

.balign 16
.Lgp_with_endbr:
    endbr64
    .byte 0x0f, 0x1f, 0x00
    cld
    jmp .Lgp_body
.balign 16
.Lgp:
    .byte 0x0f, 0x1f, 0x00
    cld
# Skips the instruction: all that fault here have two bytes.
.Lgp_body:
    inc r15
    add rsp, 8
    add qword ptr [rsp], 2
    iretq

.Ldb:
    inc r13
    btr qword ptr [rsp + 16], 8
    iretq

.Lpmi:
    # Unlike a processor, QEMU sets RF in an NMI's frame. One that came as the #GP handler began would
    # then return past the breakpoint there.
    btr qword ptr [rsp + 16], 16
    push rax
    push rcx
    push rdx
    inc r14
    set 0x80b, 0
    call .Lreload
    # As Linux does, it looks at a counter again once it has reloaded it.
    rdmsr
    pop rdx
    pop rcx
    pop rax
    iretq

.Lspin:
    rdtsc
    mov edi, eax
.Lspinning:
    rdtsc
    sub eax, edi
    cmp eax, esi
    jb .Lspinning
    ret

.Lsend_edx_eax:
    shl rdx, 32
    or rax, rdx
.Lsend:
    mov dx, 0x3f8
.rept 8
    out dx, al
    shr rax, 8
.endr
    ret

.Loff:
    mov dx, 0x600
    mov al, 0x34
    out dx, al
    hlt

.Lgate:
    mov [rdi], ax
    mov dword ptr [rdi + 2], 0x8e000010
    shr eax, 16
    mov [rdi + 6], ax
    ret

.Lsetup:
    xor r13d, r13d
    xor r14d, r14d
    xor r15d, r15d
    gate 1, .Ldb
    gate 2, .Lpmi
    gate 6, .Lud
    gate 13, .Lgp
    gate VECTOR, .Lpmi
    lea rax, [rip + .Lgdt]
    mov [rip + .Lgdtr + 2], rax
    lgdt [rip + .Lgdtr]
    lidt [rip + .Lidtr]
    mov edi, TSS
    mov dword ptr [rdi + 4], STACK - 0x1000
    mov ax, 0x30
    ltr ax
    # Opens the first 2 MiB to ring 3.
    mov rdi, cr3
.rept 3
    or byte ptr [rdi], 4
    mov rdi, [rdi]
    and rdi, -4096
.endr
    mov rax, cr3
    mov cr3, rax
    # The APIC, in x2APIC mode.
    set 0x1b, 0xfee00d00
    set 0x80f, 0x1ff
    ret

.balign 8
.Lgdt:
    .quad 0, 0, 0x00af9b000000ffff, 0x00cf93000000ffff
    .quad 0x00cff3000000ffff, 0x00affb000000ffff
    .quad 0x0000890000000067 + (TSS << 16), 0
.Lgdtr:
    .word 63
    .quad 0
.Lidtr:
    .word 0xfff
    .quad IDT
GUESTS_END:
.popsection
