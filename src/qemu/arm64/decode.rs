//! Which events an A64 instruction counts as (Arm Architecture Reference Manual for A-profile,
//! "A64 instruction set encoding").

use crate::device::Event::{self, Branches, ExceptionsReturned, Loads, Stores};

/// Each class as a mask, and the value that its instructions have under it.
const BRANCHES: [(u32, u32); 4] = [
    (0x7c00_0000, 0x1400_0000), // B, BL
    (0x7c00_0000, 0x3400_0000), // CBZ, CBNZ, TBZ, TBNZ
    (0xff00_0000, 0x5400_0000), // B.cond
    (0xfe00_0000, 0xd600_0000), // BR, BLR, RET
];
const LOADS_AND_STORES: (u32, u32) = (0x0a00_0000, 0x0800_0000);

const NEITHER: &[Event] = &[];
const LOAD: &[Event] = &[Loads];
const STORE: &[Event] = &[Stores];
const BOTH: &[Event] = &[Loads, Stores];

/// Whether `word` is `ERET`, with or without pointer authentication.
pub fn is_eret(word: u32) -> bool {
    word & 0xffff_f3e0 == 0xd69f_03e0
}

/// Whether `word` is `TLBI`, or `MSR` to a translation table base register.
pub fn remaps(word: u32) -> bool {
    word & 0xfff8_f000 == 0xd508_8000 || word & 0xfff8_ffc0 == 0xd518_2000
}

/// What `word` counts as when it retires, besides an instruction.
pub fn events(word: u32) -> &'static [Event] {
    let is = |(mask, value): (u32, u32)| word & mask == value;
    if is_eret(word) {
        &[Branches, ExceptionsReturned]
    } else if BRANCHES.into_iter().any(is) {
        &[Branches]
    } else if is(LOADS_AND_STORES) {
        load_or_store(word)
    } else {
        NEITHER
    }
}

/// The group "Loads and Stores". A prefetch is neither, and an atomic operation is both.
fn load_or_store(word: u32) -> &'static [Event] {
    let field = |low: u32, width: u32| word >> low & ((1 << width) - 1);
    let bit = |position: u32| field(position, 1) == 1;
    let (size, vector, opc) = (field(30, 2), bit(26), field(22, 2));
    let by_l_bit = if bit(22) { LOAD } else { STORE };
    match field(28, 2) {
        // CAS and CASP, among the exclusive and ordered accesses.
        0 if !vector && bit(21) && (bit(23) || !bit(31)) => BOTH,
        // The rest of those, vector structures, and pairs.
        0 | 2 => by_l_bit,
        // Literals.
        1 if !bit(24) && size == 3 => NEITHER,
        1 if !bit(24) => LOAD,
        _ if vector => by_l_bit,
        3 if !bit(24) && bit(21) && field(10, 2) != 2 => {
            // LDRAA, LDRAB and LDAPR share this class with the atomic operations.
            if bit(10) || field(12, 4) == 0xc {
                LOAD
            } else {
                BOTH
            }
        }
        _ if opc == 0 => STORE,
        _ if opc == 2 && size == 3 => NEITHER,
        _ => LOAD,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn instructions_count_as_their_class() {
        let branch: &[Event] = &[Branches];
        for (text, word, expected) in [
            ("add x0, x1, x2", 0x8b02_0020, NEITHER),
            ("svc 0", 0xd400_0001, NEITHER),
            ("isb", 0xd503_3fdf, NEITHER),
            ("b .", 0x1400_0000, branch),
            ("bl .", 0x9400_0000, branch),
            ("b.ne .", 0x5400_0001, branch),
            ("cbz x0, .", 0xb400_0000, branch),
            ("tbnz x0, 33, .", 0xb708_0000, branch),
            ("blr x1", 0xd63f_0020, branch),
            ("ret", 0xd65f_03c0, branch),
            ("eret", 0xd69f_03e0, &[Branches, ExceptionsReturned]),
            ("ldr x0, .", 0x5800_0000, LOAD),
            ("prfm pldl1keep, .", 0xd800_0000, NEITHER),
            ("prfm pldl1keep, [x0]", 0xf980_0000, NEITHER),
            ("ldr x0, [x1, x2]", 0xf862_6820, LOAD),
            ("ldrsw x0, [x1], 4", 0xb880_4420, LOAD),
            ("strb w0, [x1, 1]", 0x3900_0420, STORE),
            ("str q0, [x1]", 0x3d80_0020, STORE),
            ("ldr q0, [x1]", 0x3dc0_0020, LOAD),
            ("ldp x0, x1, [sp]", 0xa940_07e0, LOAD),
            ("stp q0, q1, [sp]", 0xad00_07e0, STORE),
            ("ld1 {v0.16b}, [x0]", 0x4c40_7000, LOAD),
            ("st2 {v0.b, v1.b}[0], [x0]", 0x0d20_0000, STORE),
            ("ldxp x0, x1, [x2]", 0xc87f_0440, LOAD),
            ("stlxr w0, x1, [x2]", 0xc800_fc41, STORE),
            ("stlr x0, [x1]", 0xc89f_fc20, STORE),
            ("ldapr x0, [x1]", 0xf8bf_c020, LOAD),
            ("ldapur x0, [x1]", 0xd940_0020, LOAD),
            ("ldraa x0, [x1]", 0xf820_0420, LOAD),
            ("cas x0, x1, [x2]", 0xc8a0_7c41, BOTH),
            ("casp x0, x1, x2, x3, [x4]", 0x4820_7c82, BOTH),
            ("ldadd x0, x1, [x2]", 0xf820_0041, BOTH),
            ("swp x0, x1, [x2]", 0xf820_8041, BOTH),
        ] {
            assert_eq!(events(word), expected, "{text}");
        }
    }
}
