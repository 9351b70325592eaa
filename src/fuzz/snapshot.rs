//! Forged snapshots. A checksum stops only accidents, so these have a right one.

use prost::Message;

use super::Input;
use super::arm64::{APPLE, Arm64, PMUV3};
use super::twins::{Machine, Twins};
use super::x86::{AMD, INTEL, X86};
use crate::snapshot::{Error, PatchSite, Register, Snapshot, Traffic, VERSION, envelope};

/// Saves a machine that has run, and forges the snapshot. That is refused before any source is
/// touched, or else gives a machine that works. Returns 1 if it did.
pub fn snapshot(bytes: &[u8]) -> u64 {
    let input = &mut Input::new(bytes);
    let mut saved: Snapshot = match input.up_to(3_u8) {
        0 => genuine::<X86>(&AMD, input),
        1 => genuine::<X86>(&INTEL, input),
        2 => genuine::<Arm64>(&PMUV3, input),
        _ => genuine::<Arm64>(&APPLE, input),
    };
    let sealed: Vec<u8> = saved.to_bytes().unwrap();
    refuses_damage(&sealed, input);

    for _ in 0..input.up_to(3_u8) {
        forge_field(&mut saved, input);
    }
    let mut body: Vec<u8> = saved.encode_to_vec();
    for _ in 0..input.magnitude(3) {
        forge_bytes(&mut body, input);
    }
    let forged = envelope::wrap(*sealed.first_chunk().unwrap(), VERSION, &body).unwrap();
    let restored = Snapshot::from_bytes(&forged).and_then(|forged| {
        #[cfg(feature = "kvm")]
        (forged.arm64.iter()).try_for_each(super::kernel_image::restore)?;
        match forged.x86.is_some() {
            true => drive::<X86>(&forged, input),
            false => drive::<Arm64>(&forged, input),
        }
    });
    if let Err(error) = &restored {
        let message = error.to_string();
        let is_plain = message.len() < 1000 && !message.contains(char::is_control);
        assert!(is_plain, "{message:?}");
    }
    restored.is_ok().into()
}

fn genuine<M: Machine>(hardware: &[Snapshot], input: &mut Input) -> Snapshot {
    let mut twins = Twins::<M>::reset(input.pick(hardware), input);
    twins.steps(input.up_to(32), input);
    twins.migrate()
}

fn drive<M: Machine>(forged: &Snapshot, input: &mut Input) -> Result<(), Error> {
    let mut twins = Twins::<M>::new(forged, input)?;
    twins.steps(32, input);
    twins.finish();
    Ok(())
}

fn refuses_damage(sealed: &[u8], input: &mut Input) {
    let (mut damaged, at) = (sealed.to_vec(), input.up_to(sealed.len() - 1));
    match input.any() {
        0 => damaged.truncate(at),
        bits => damaged[at] ^= bits,
    }
    assert!(Snapshot::from_bytes(&damaged).is_err());
}

/// Changes that bytes would seldom hit upon, because a length must change with them.
fn forge_field(saved: &mut Snapshot, input: &mut Input) {
    let vcpu = input.up_to(saved.vcpus.len() - 1);
    let vcpu = &mut saved.vcpus[vcpu];
    let number = |input: &mut Input| input.magnitude(32).try_into().unwrap();
    match (input.up_to(7_u8), &mut saved.x86, &mut saved.arm64) {
        (0, ..) => (vcpu.interrupt, vcpu.cycle_divider) = (input.any(), number(input)),
        (1, ..) => saved.interrupts_raised = input.magnitude(64),
        (2, Some(x86), _) => forge_register(&mut x86.packages[0].registers, input),
        (3, Some(x86), _) => x86.packages[0].traffic.push(Traffic {
            rmid: number(input),
            lines: input.magnitude(64),
        }),
        (4, Some(x86), _) => {
            let mut sizes = vec![&mut x86.package_size];
            for cache in &mut x86.caches {
                sizes.extend([&mut cache.kib, &mut cache.ways]);
            }
            for rdt in x86.rdt.iter_mut() {
                sizes.extend([&mut rdt.rmids, &mut rdt.unit_bytes, &mut rdt.classes]);
            }
            let which = input.up_to(sizes.len() - 1);
            *sizes[which] = match input.any() {
                true => 1 << input.up_to(31),
                false => number(input),
            };
        }
        (2..5, _, Some(arm64)) => {
            let address = input.magnitude(64) << input.up_to(2);
            arm64.idle.push(address);
            arm64.sites.push(PatchSite {
                instruction: 0xd538_0501 ^ number(input) & 0xff,
                address,
                stub: address.wrapping_add(input.magnitude(28)) & !15,
            });
        }
        _ => forge_register(&mut vcpu.registers, input),
    }
}

fn forge_register(registers: &mut Vec<Register>, input: &mut Input) {
    let Some(last) = registers.len().checked_sub(1) else {
        let (number, value) = (input.any(), input.magnitude(64));
        return registers.push(Register { number, value });
    };
    let at = input.up_to(last);
    match input.up_to(5_u8) {
        0 => drop(registers.remove(at)),
        1 => registers.swap(at, input.up_to(last)),
        2 => registers.push(registers[at].clone()),
        3 => registers[at].number ^= 1 << input.up_to(31),
        4 => registers[at].value ^= 1 << input.up_to(63),
        _ => registers[at].value = input.magnitude(64),
    }
}

fn forge_bytes(body: &mut Vec<u8>, input: &mut Input) {
    let at = input.up_to(body.len() - 1);
    match input.up_to(7_u8) {
        // A number keeps its length.
        ..5 => body[at] = body[at] & 0x80 | input.up_to(0x7f),
        5 => body[at] ^= 0x80,
        6 => drop(body.splice(at..at, input.bytes(16))),
        // Fields that come again are merged into the first.
        _ => body.extend(input.bytes(64)),
    }
}
