//! The broker's processor time, at a usual size and at ten times it. A folder stands in for resctrl,
//! so the kernel's own work there is left out.

#[path = "../tests/broker/parties.rs"]
mod parties;

use std::io::{self, Read};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;
use std::{env, thread};

use parties::{Broker, Peer, furnish, furnish_group};
use tempfile::TempDir;

/// How often a tenant goes round its RMIDs.
const ROUNDS: u32 = 10;

/// A VMM that starts its vCPUs one after another, has each moved into a group, switches to and reads
/// each of its RMIDs in turn, and then stays until its input ends.
fn tenant(folder: &Path, vcpus: u32, rmids: u8) {
    let this_thread = || rustix::process::getpid().as_raw_pid().cast_unsigned();
    let mut peer = Peer::greeted(&folder.join("socket"));
    if vcpus > 0 || rmids > 0 {
        (0..=rmids).for_each(|index| drop(furnish_group(folder, index)));
    }
    let (started, threads) = mpsc::channel();
    for _ in 0..vcpus {
        let started = started.clone();
        thread::spawn(move || {
            // SAFETY: the call has no arguments, and cannot fail.
            started.send(unsafe { libc::gettid() }).unwrap();
            thread::sleep(Duration::MAX);
        });
        assert!(peer.assign(threads.recv().unwrap().cast_unsigned(), 0));
    }
    for group in (0..ROUNDS).flat_map(|_| 1..=rmids) {
        assert!(peer.assign(this_thread(), group));
        assert_eq!(
            peer.read(0x100 + 8 * u32::from(group), 8),
            65536_u64.to_le_bytes()
        );
    }
    println!();
    io::stdin().read_to_end(&mut Vec::new()).unwrap();
}

fn processor_time(process: &Child) -> Duration {
    let mut clock = 0;
    // SAFETY: all zeros is a valid `timespec`, and each call writes one local.
    let time = unsafe {
        let mut time: libc::timespec = std::mem::zeroed();
        assert_eq!(
            libc::clock_getcpuclockid(process.id().cast_signed(), &mut clock),
            0
        );
        assert_eq!(libc::clock_gettime(clock, &mut time), 0);
        time
    };
    Duration::new(
        time.tv_sec.cast_unsigned(),
        time.tv_nsec.try_into().unwrap(),
    )
}

/// The broker's time to serve that many tenants, and for each second in which they then do nothing.
fn measure(tenants: u32, vcpus: u32, rmids: u32) -> [Duration; 2] {
    let folder = TempDir::new().unwrap();
    furnish(folder.path());
    let broker = Broker::start_with(&folder, |serve| serve.arg("--rmids=63"));
    let start = |_| {
        // Each has a PID namespace of its own, as under Firecracker's jailer.
        let mut tenant = Command::new("unshare");
        tenant.args(["--user", "--pid", "--fork"]);
        tenant.arg(env::current_exe().unwrap()).arg("--tenant");
        tenant.arg(folder.path());
        tenant.args([vcpus, rmids].map(|count| count.to_string()));
        let tenant = tenant.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut tenant = tenant.expect("unshare, of util-linux");
        let mut output = tenant.stdout.take().unwrap();
        output.read_exact(&mut [0]).expect("the tenant failed");
        tenant
    };
    let before = processor_time(&broker.process);
    let tenants: Vec<Child> = (0..tenants).map(start).collect();
    let served = processor_time(&broker.process);
    thread::sleep(Duration::from_secs(2));
    let idle = (processor_time(&broker.process) - served) / 2;
    for mut tenant in tenants {
        tenant.wait().unwrap();
    }
    [served - before, idle]
}

fn main() {
    if let [_, flag, folder, vcpus, rmids] = &env::args().collect::<Vec<_>>()[..]
        && flag == "--tenant"
    {
        return tenant(
            folder.as_ref(),
            vcpus.parse().unwrap(),
            rmids.parse().unwrap(),
        );
    }
    let row = |name: &str, count: u32, time: Duration| {
        let each = time.as_secs_f64() * 1e6 / f64::from(count);
        println!("{name:<40} {count:>5} {each:>8.1} us each");
    };
    for tenants in [100, 1000] {
        row("clients that connect", tenants, measure(tenants, 0, 0)[0]);
    }
    for tenants in [25, 250] {
        row(
            "clients that hold an RMID for a second",
            tenants,
            measure(tenants, 0, 1)[1],
        );
    }
    for vcpus in [64, 640] {
        row("vCPUs that start", vcpus, measure(1, vcpus, 0)[0]);
    }
    for rmids in [6, 60] {
        row(
            "RMIDs, switched to and read",
            rmids,
            measure(1, 0, rmids)[0] / ROUNDS,
        );
    }
}
