//! Saving and restoring the x86 PMUs.

use std::ops::RangeInclusive;
use std::sync::Arc;

use super::rdt::ThreadRegisters;
use super::{
    AmdCoreConfig, AmdUncoreConfig, Config, Identity, IntelCoreConfig, Package, Pmu, RdtConfig,
    Topology, amd_core as amd, amd_uncore, intel_core as intel, rdt,
};
use crate::device::saved::{Prompt, collect, flaw, name, named, narrow, replay};
use crate::device::unstarted::Unstarted;
use crate::device::{CacheGeometry, CacheLevel, EventMap, Outcome, Source};
use crate::snapshot::{self, Error, MAX_VCPUS, Snapshot, hardware};

/// The MSRs that hold a vCPU's state, each before those that act on it.
const THREAD_MSRS: [RangeInclusive<u32>; 11] = [
    amd::LEGACY,
    amd::EXTENDED,
    amd::GLOBAL_STATUS..=amd::GLOBAL_CTL,
    intel::A_PMC,
    intel::FIXED_CTR,
    intel::OFFCORE_RSP,
    intel::PERFEVTSEL,
    intel::DEBUGCTL..=intel::DEBUGCTL,
    intel::FIXED_CTR_CTRL..=intel::GLOBAL_CTRL,
    rdt::QM_EVTSEL..=rdt::QM_EVTSEL,
    rdt::PQR_ASSOC..=rdt::PQR_ASSOC,
];

impl Pmu {
    /// The state of a vCPU that is not running. The back end fills in its own fields.
    pub fn save(&mut self, source: &mut dyn Source) -> snapshot::Vcpu {
        let (seams, source) = (std::mem::take(&mut self.seams), &mut Prompt(source));
        self.poll(source);
        let extended = matches!(self.rdmsr(*amd::EXTENDED.start(), source), Outcome::Done(_));
        let msrs = THREAD_MSRS.into_iter();
        let msrs = msrs.filter(|range| !(extended && *range == amd::LEGACY));
        let registers = collect(msrs.flatten(), |msr| self.rdmsr(msr, source));
        self.seams = seams;
        snapshot::Vcpu {
            registers,
            interrupt: self.core.as_mut().is_some_and(|core| *core.pmi()),
            ..Default::default()
        }
    }

    /// Has a PMU in its reset state, and with no seams yet, count on from `saved`.
    pub fn restored(
        mut self,
        saved: &snapshot::Vcpu,
        source: &mut dyn Source,
    ) -> Result<Self, Error> {
        replay(
            &saved.registers,
            &mut (&mut self, Prompt(source)),
            |(pmu, source), msr, value| match msr {
                amd::GLOBAL_STATUS => pmu.wrmsr(amd::GLOBAL_STATUS_SET, value, source),
                intel::GLOBAL_STATUS => pmu.wrmsr(intel::GLOBAL_STATUS_SET, value, source),
                rdt::QM_EVTSEL => Outcome::of(pmu.seat.as_mut(), |seat| {
                    seat.registers.restore_qm_evtsel(value)
                }),
                _ if THREAD_MSRS.iter().any(|range| range.contains(&msr)) => {
                    pmu.wrmsr(msr, value, source)
                }
                _ => Outcome::NotOurs,
            },
            |(pmu, source), msr| pmu.rdmsr(msr, source),
        )?;
        match &mut self.core {
            Some(core) => *core.pmi() = saved.interrupt,
            None if saved.interrupt => return Err(Error::invalid("a PMI comes from no PMU")),
            None => {}
        }
        Ok(self)
    }
}

impl Package {
    /// The state of the package with that `id`, none of whose vCPUs is running.
    pub fn save(&self, id: u32) -> snapshot::Package {
        let uncore = amd_uncore::MSR_RANGES.into_iter().flatten();
        let mut registers = collect(uncore.chain(rdt::L3_MASK), |msr| self.read(msr));
        // Most of the uncore's are never used, and zero is their reset value.
        registers.retain(|it| it.value != 0 || rdt::L3_MASK.contains(&it.number));
        let traffic = (self.rdt.iter()).flat_map(|rdt| rdt.bandwidth_read(&self.wiring));
        let traffic = traffic.map(|(rmid, lines)| snapshot::Traffic {
            rmid: rmid.into(),
            lines,
        });
        snapshot::Package {
            id,
            registers,
            monitoring: self.rdt.as_ref().is_some_and(|rdt| rdt.in_use()),
            traffic: traffic.collect(),
        }
    }

    /// Has a package in its reset state count on from `saved`. One that fails is of no further use,
    /// so the back end first tries [`Config::restore`].
    pub fn restore(&self, saved: &snapshot::Package) -> Result<(), Error> {
        replay(
            &saved.registers,
            &mut &*self,
            |package, msr, value| package.write(msr, value),
            |package, msr| package.read(msr),
        )?;
        for &snapshot::Traffic { rmid, lines } in &saved.traffic {
            let carry = || (self.rdt.as_ref()?).carry(rmid.try_into().ok()?, lines, &self.wiring);
            carry().ok_or_else(|| Error::invalid(format!("its PMU has no RMID {rmid}")))?;
        }
        (self.rdt.iter()).for_each(|rdt| rdt.set_in_use(saved.monitoring));
        Ok(())
    }

    fn read(&self, msr: u32) -> Outcome<u64> {
        let (wiring, thread) = (&self.wiring, ThreadRegisters::default());
        match rdt::L3_MASK.contains(&msr) {
            true => Outcome::of(self.rdt.as_ref(), |rdt| rdt.rdmsr(&thread, msr, wiring)),
            false => Outcome::of(self.uncore.as_ref(), |uncore| uncore.rdmsr(msr, wiring)),
        }
    }

    fn write(&self, msr: u32, value: u64) -> Outcome<()> {
        let (wiring, thread) = (&self.wiring, (0, &mut ThreadRegisters::default()));
        match rdt::L3_MASK.contains(&msr) {
            true => Outcome::of(self.rdt.as_ref(), |rdt| {
                rdt.wrmsr(thread, msr, value, wiring)
            }),
            false => Outcome::of(self.uncore.as_ref(), |it| it.wrmsr(msr, value, wiring)),
        }
    }
}

impl Config {
    /// This hardware in packages of that `topology`, without the state of any.
    pub fn save(&self, topology: &Topology) -> snapshot::X86 {
        let CacheGeometry { l1d, l2, l3 } = topology.cache;
        let cache = |level: CacheLevel| hardware::Cache {
            kib: level.kib,
            ways: level.ways.into(),
        };
        snapshot::X86 {
            cpu: self.cpu.map(|cpu| hardware::Identity {
                vendor: name(cpu.vendor),
                family: cpu.family.into(),
                model: cpu.model.into(),
                stepping: cpu.stepping.into(),
            }),
            smt: self.smt,
            package_size: topology.vcpus.into(),
            caches: [l1d, l2, l3].map(cache).into(),
            amd_core: self.amd_core.as_ref().map(|core| hardware::AmdCore {
                counters: core.counters.into(),
                perfmon_v2: core.perfmon_v2,
                events: core.events.save(),
            }),
            amd_uncore: self.amd_uncore.as_ref().map(|uncore| hardware::AmdUncore {
                l3_layout: name(uncore.l3_layout),
                channels: uncore.channels.into(),
                l3_events: uncore.l3_events.save(),
                df_events: uncore.df_events.save(),
                umc_events: uncore.umc_events.save(),
            }),
            intel_core: self.intel_core.as_ref().map(|core| hardware::IntelCore {
                counters: core.counters.into(),
                events: core.events.save(),
                offcore_events: core.offcore_events.save(),
            }),
            rdt: self.rdt.map(|rdt| hardware::Rdt {
                rmids: rdt.rmids.into(),
                counter_bits: rdt.counter_bits.into(),
                unit_bytes: rdt.unit_bytes,
                classes: rdt.classes.into(),
            }),
            packages: Vec::new(),
        }
    }

    /// The hardware of a snapshot, on which all of its packages and vCPUs are sure to restore.
    pub fn restore(snapshot: &Snapshot) -> Result<(Self, Topology), Error> {
        let saved = snapshot.x86.as_ref().ok_or(Error::WrongArch)?;
        let (config, topology) = (config(saved)?, topology(saved)?);
        config.check_devices().map_err(flaw)?;
        if saved.packages.len() > MAX_VCPUS || !saved.packages.is_sorted_by(|a, b| a.id < b.id) {
            return Err(Error::invalid("its packages are too many or out of order"));
        }

        // A rehearsal, on devices that are connected to nothing.
        let tally = Arc::default();
        let package = || Package::new(&config, topology, Arc::new(Unstarted), Arc::clone(&tally));
        (saved.packages.iter()).try_for_each(|saved| package().restore(saved))?;
        let package = Arc::new(package());
        for vcpu in &snapshot.vcpus {
            let pmu = Pmu::new(&config, Arc::clone(&tally)).in_package(Arc::clone(&package), 0);
            pmu.restored(vcpu, &mut Unstarted)?;
        }
        Ok((config, topology))
    }
}

fn config(saved: &snapshot::X86) -> Result<Config, Error> {
    let cpu = saved.cpu.as_ref().map(|cpu| {
        Ok(Identity {
            vendor: named(&cpu.vendor)?,
            family: narrow("family", cpu.family)?,
            model: narrow("model", cpu.model)?,
            stepping: narrow("stepping", cpu.stepping)?,
        })
    });
    let amd_core = saved.amd_core.as_ref().map(|core| {
        Ok(AmdCoreConfig {
            counters: narrow("counters", core.counters)?,
            perfmon_v2: core.perfmon_v2,
            events: EventMap::restore(&core.events)?,
        })
    });
    let amd_uncore = saved.amd_uncore.as_ref().map(|uncore| {
        Ok(AmdUncoreConfig {
            l3_layout: named(&uncore.l3_layout)?,
            channels: narrow("channels", uncore.channels)?,
            l3_events: EventMap::restore(&uncore.l3_events)?,
            df_events: EventMap::restore(&uncore.df_events)?,
            umc_events: EventMap::restore(&uncore.umc_events)?,
        })
    });
    let intel_core = saved.intel_core.as_ref().map(|core| {
        Ok(IntelCoreConfig {
            counters: narrow("counters", core.counters)?,
            events: EventMap::restore(&core.events)?,
            offcore_events: EventMap::restore(&core.offcore_events)?,
        })
    });
    let rdt = saved.rdt.as_ref().map(|rdt| {
        Ok(RdtConfig {
            rmids: narrow("rmids", rdt.rmids)?,
            counter_bits: narrow("counter_bits", rdt.counter_bits)?,
            unit_bytes: rdt.unit_bytes,
            classes: narrow("classes", rdt.classes)?,
        })
    });
    Ok(Config {
        smt: saved.smt,
        cpu: cpu.transpose()?,
        amd_core: amd_core.transpose()?,
        amd_uncore: amd_uncore.transpose()?,
        intel_core: intel_core.transpose()?,
        rdt: rdt.transpose()?,
    })
}

fn topology(saved: &snapshot::X86) -> Result<Topology, Error> {
    let [l1d, l2, l3] = &saved.caches[..] else {
        return Err(Error::invalid("it has not three levels of cache"));
    };
    let level = |level: &hardware::Cache| {
        let (kib, ways) = (level.kib, narrow("ways", level.ways)?);
        Ok(CacheLevel { kib, ways })
    };
    let cache = CacheGeometry {
        l1d: level(l1d)?,
        l2: level(l2)?,
        l3: level(l3)?,
    };
    cache.check().map_err(flaw)?;
    let (size, smt) = (saved.package_size, saved.smt);
    if !(1..=MAX_VCPUS).contains(&(size as usize)) {
        return Err(Error::invalid(format!("no package has {size} vCPUs")));
    }
    let vcpus = narrow("package_size", size)?;
    Ok(Topology { vcpus, smt, cache })
}
