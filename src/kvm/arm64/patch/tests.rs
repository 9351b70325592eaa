use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::fuzz::kernel_image::{
    ADD, BASE, INIT, Kernel, MRS_X0_TPIDR, MSR_PMCR_X0, PADDING, RET, RODATA, TEXT,
};

#[test]
fn accesses_in_text_and_in_init_code_branch_to_stubs_in_the_texts_padding() {
    let kernel = Kernel::at(BASE);
    kernel.put(INIT + 0x200, &[MSR_PMCR_X0, MRS_X0_TPIDR]);
    kernel.patch().unwrap();
    let stubs = [TEXT + 0x100, INIT + 0x200].map(|site| kernel.target(site).unwrap());
    assert_ne!(stubs[0], stubs[1]);
    for stub in stubs {
        assert!((PADDING as u64..RODATA as u64).contains(&stub));
        assert_eq!(kernel.get(stub), STUB);
    }
    assert_eq!(kernel.get(INIT as u64 + 0x204), [MRS_X0_TPIDR]);
}

#[test]
fn a_stub_is_known_wherever_the_kernel_maps_itself() {
    let kernel = Kernel::at(BASE);
    kernel.put(INIT, &[MSR_PMCR_X0, WFI]);
    let patch = kernel.patch().unwrap();
    for base in [BASE, 0xffff_a3c7_1e60_0000] {
        let stub = base + kernel.target(INIT).unwrap();
        let trap = |marked| Trap {
            access: Move::decode(MSR_PMCR_X0).unwrap(),
            marked,
            resume: base + INIT as u64 + 4,
        };
        assert_eq!(patch.trap(stub + 12), Some(trap(true)));
        assert_eq!(patch.trap(stub + 16), Some(trap(false)));
        for pc in [stub + 4, stub + 8, stub + 13, stub + 28, 0] {
            assert_eq!(patch.trap(pc), None);
        }
        assert!(patch.is_idle(base + INIT as u64 + 8) && !patch.is_idle(stub));
    }
}

#[test]
fn a_restored_patch_knows_the_same_stubs_and_an_impossible_one_is_refused() {
    let kernel = Kernel::at(BASE);
    kernel.put(INIT, &[MSR_PMCR_X0, WFI]);
    let (patch, mut saved) = (kernel.patch().unwrap(), snapshot::Arm64::default());
    patch.save(&mut saved);
    let wanted = |access: Move| Some(access) != Move::decode(MRS_X0_TPIDR);
    let restored = Patch::restore(&saved, wanted).unwrap();
    for site in [TEXT + 0x100, INIT] {
        let pc = BASE + kernel.target(site).unwrap() + 12;
        assert_eq!(restored.trap(pc).unwrap(), patch.trap(pc).unwrap());
    }
    assert!(restored.is_idle(BASE + INIT as u64 + 8));

    let flaws: [fn(&mut [PatchSite]); 6] = [
        |sites| sites[0].instruction = ADD,
        |sites| sites[0].instruction = MRS_X0_TPIDR,
        |sites| sites[0].address += 2,
        |sites| sites[0].address = u64::MAX - 3,
        |sites| sites[0].stub += 4,
        |sites| sites[0].stub = sites[1].stub + ALIGNMENT,
    ];
    for flaw in flaws {
        let mut saved = saved.clone();
        flaw(&mut saved.sites);
        assert!(Patch::restore(&saved, wanted).is_err(), "{saved:x?}");
    }
}

#[test]
fn tables_and_the_built_in_initramfs_are_left_alone() {
    let kernel = Kernel::at(BASE);
    kernel.put(RODATA + 0x100, &[MSR_PMCR_X0, ADD]);
    kernel.put(RODATA + 0x8000, &[MSR_PMCR_X0]);
    kernel.put(INIT + 0x2000, &[u32::from_le_bytes(*b"0707"); 28]);
    kernel.put(INIT + 0x2100, &[ADD; 0x100]);
    kernel.put(INIT + 0x2300, &[MSR_PMCR_X0]);
    let before = kernel.bytes();
    kernel.patch().unwrap();
    assert!(kernel.bytes()[RODATA..] == before[RODATA..]);
}

#[test]
fn a_kernel_that_cannot_be_patched_whole_is_refused_untouched() {
    let distance = |from: usize, to: usize| u32::try_from(from - to).unwrap().wrapping_neg();
    let (table, site) = (INIT + 0x2000, TEXT + 0x100);
    let alternative = [
        distance(table, TEXT),
        distance(table + 4, site - 4),
        0x0808_0001,
    ];
    let no_room = Refusal::NoRoom { needed: 1, room: 0 };
    let cases: [(usize, &[u32], Refusal); 8] = [
        (0x38, &[0x0008_8b1f], Refusal::NotAnImage),
        (0x18, &[1], Refusal::NotAnImage),
        (0x10, &[0x5_0000], Refusal::OutsideMemory),
        (0x14, &[1], Refusal::TooLarge),
        (site, &[ADD], Refusal::NoIdRead),
        (0x2_8000, &[MSR_PMCR_X0, RET], Refusal::Unclear(0x2_8000)),
        (table, &alternative, Refusal::InAlternative(0x1_0100)),
        (PADDING, &[ADD; 0x400], no_room),
    ];
    for (offset, words, refusal) in cases {
        let kernel = Kernel::at(BASE);
        kernel.put(offset, words);
        assert_eq!(kernel.patch().unwrap_err(), refusal);
    }
}

#[test]
fn a_kernel_is_not_patched_twice() {
    let kernel = Kernel::at(BASE);
    kernel.patch().unwrap();
    assert_eq!(kernel.patch().unwrap_err(), Refusal::NoIdRead);
}

#[test]
fn only_a_forwarded_function_id_reaches_a_hypercall() {
    let bit = FORWARDED.trailing_zeros();
    let [tbnz, orr, ..] = STUB;
    assert_eq!((tbnz >> 19 & 31, tbnz >> 5 & 0x3fff), (bit, 3));
    assert_eq!((orr >> 16 & 63, orr >> 10 & 63), (64 - bit, 0));
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: RngSeed::Fixed(4),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn an_access_amid_compressed_data_is_never_patched(mut noise: [u32; 32], after: [u32; 32]) {
        let kernel = Kernel::at(BASE);
        noise[31] = MSR_PMCR_X0;
        kernel.put(RODATA + 0x100, &[noise, after].concat());
        let _ = kernel.patch();
        prop_assert_eq!(kernel.get(RODATA as u64 + 0x100), noise);
    }
}
