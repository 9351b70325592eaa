//! `vpmu serve` on this host, with clients that misbehave. Each test has a broker of its own.

#[path = "broker/parties.rs"]
mod parties;

use std::fs::{self, File};
use std::io::{ErrorKind, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixDatagram, UnixListener};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use rustix::io::{FdFlags, fcntl_getfd};
use rustix::process::{Resource, Rlimit, setrlimit};
use tempfile::TempDir;
use vmm_sys_util::sock_ctrl_msg::ScmSocket;
use vpmu::device::{Event, Modes, Selection};
use vpmu::source::broker::Client;
use vpmu::source::occupancy::Groups;
use vpmu::source::perf::Opener;

use parties::*;

#[test]
fn nonsense_costs_a_client_only_its_own_connection() {
    let folder = TempDir::new().unwrap();
    let broker = Broker::start(&folder);
    let mut bystander = broker.greeted();
    let mut random = fastrand::Rng::with_seed(1);
    let noise = std::iter::repeat_with(|| random.u8(..))
        .take(1 << 16)
        .collect();
    for nonsense in [
        noise,
        b"GET / HTTP/1.1\r\n\r\n".to_vec(),
        words(&[GET_FEATURES, 1, u32::MAX]),
        message(999, &[]),
        message(SET_VRING_NUM, &words(&[0, 256])),
        message(SET_PROTOCOL_FEATURES, &[0xff; 8]),
        message(GET_CONFIG, &words(&[0xff8, 4, 0, 0])),
        message(GET_CONFIG, &words(&[0x104, 8, 0, 0, 0])),
        message(SET_CONFIG, &words(&[0, 4, 1, 0])),
        message(
            GET_SHARED_OBJECT,
            &words(&[std::process::id(), 0x3ff, 0, 0]),
        ),
        message(
            GET_SHARED_OBJECT,
            &words(&[std::process::id(), 0x1000, 0, 0]),
        ),
    ] {
        let mut peer = broker.greeted();
        let _ = peer.0.write_all(&nonsense);
        peer.await_end();
        assert!(bystander.is_served());
    }
    Client::connect(&broker.socket).unwrap();
}

#[test]
fn only_a_clients_own_threads_may_be_named() {
    let folder = TempDir::new().unwrap();
    let mut broker = Broker::start(&folder);
    let (mut bystander, own) = (broker.greeted(), std::process::id());
    // To perf and to resctrl, 0 is the caller and -1 is everyone.
    for stranger in [broker.process.id(), 0, u32::MAX] {
        for (request, body) in [
            (GET_SHARED_OBJECT, cycles_of(stranger)),
            (SET_CONFIG, move_of(stranger, 0)),
        ] {
            let mut peer = broker.greeted();
            peer.send(request, &body);
            peer.await_end();
            broker.logs(&format!("thread {} is not its own", stranger.cast_signed()));
        }
    }
    // This host may have nothing to give, but asking is no offence.
    bystander.send(GET_SHARED_OBJECT, &cycles_of(own));
    bystander.0.read_exact(&mut [0; 12]).unwrap();
    bystander.send(SET_CONFIG, &move_of(own, 0));
    assert!(bystander.is_served());
}

#[test]
fn a_client_that_stalls_is_dropped_and_one_that_is_idle_is_not() {
    let folder = TempDir::new().unwrap();
    let mut broker = Broker::start(&folder);
    let mut idle = broker.greeted();
    let (silent, mut in_header, mut in_body) =
        (broker.connect(), broker.greeted(), broker.greeted());
    in_header.0.write_all(&words(&[GET_FEATURES])).unwrap();
    in_body.0.write_all(&words(&[SET_CONFIG, 1, 18])).unwrap();
    assert!(idle.is_served());

    // It takes no replies, until the socket is full in both directions.
    let mut deaf = broker.greeted();
    deaf.0.set_write_timeout(Some(PATIENCE)).unwrap();
    let requests = message(GET_FEATURES, &[]).repeat(1 << 20);
    assert_ne!(
        deaf.0.write_all(&requests).unwrap_err().kind(),
        ErrorKind::WouldBlock
    );
    for peer in [silent, in_header, in_body] {
        peer.await_end();
    }
    (0..4).for_each(|_| broker.logs("it stalled"));
    assert!(idle.is_served());
}

#[test]
fn a_process_cannot_hoard_connections() {
    let folder = TempDir::new().unwrap();
    let mut broker = Broker::start(&folder);
    let mut held: Vec<_> = (0..16).map(|_| broker.greeted()).collect();
    let error = Client::connect(&broker.socket).unwrap_err();
    assert!(
        error.to_string().contains("turned this process away"),
        "{error}"
    );
    broker.logs("too many connections");
    assert!(held.iter_mut().all(Peer::is_served));
}

#[test]
fn the_socket_replaces_only_that_of_a_broker_that_has_ended() {
    let refuses = |command: &mut Command, reason: &str| {
        let output = command.output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(125) && message.contains(reason),
            "{message}"
        );
    };
    let folder = TempDir::new().unwrap();
    let first = Broker::start(&folder);
    refuses(&mut serve(&first.socket), "listens there already");
    assert!(first.connect().is_served());
    drop(first);
    assert!(Broker::start(&folder).connect().is_served());

    let file = folder.path().join("file");
    File::create(&file).unwrap().write_all(b"kept").unwrap();
    refuses(&mut serve(&file), "is not a socket");
    assert_eq!(fs::read(&file).unwrap(), b"kept");
    let socket = folder.path().join("other");
    refuses(serve(&socket).arg("--events=cycles,bogus"), "l3-misses");
    refuses(serve(&socket).arg("--allow-user=9-3"), "1000-1999");
    refuses(serve(&socket).arg("--rmids=64"), "0..=63");
}

fn furnished() -> TempDir {
    let folder = TempDir::new().unwrap();
    furnish(folder.path());
    folder
}

#[test]
fn the_groups_pass_from_a_machine_that_has_ended_to_the_next_and_to_no_other() {
    let folder = furnished();
    let broker = Broker::start(&folder);
    let first = Client::connect(&broker.socket).unwrap();
    assert_eq!((first.count(), broker.greeted().groups()), (9, 0));
    drop(first);
    let mut second = broker.greeted();
    assert_eq!(second.groups(), 9);

    // It hangs up while the broker is a quarter of a second behind with its requests.
    (second.0.write_all(&message(SET_OWNER, &[]).repeat(2500))).unwrap();
    second.0.shutdown(std::net::Shutdown::Write).unwrap();
    assert_eq!(broker.greeted().groups(), 9);
}

#[test]
fn reconnecting_renews_no_ration_of_switches() {
    let folder = furnished();
    furnish_group(folder.path(), 1);
    let broker = Broker::start_with(&folder, |serve| serve.arg("--switch-rate=1"));
    let start = Instant::now();
    let switch = |_: &u8| broker.greeted().assign(std::process::id(), 1);
    let switches = (0..12).filter(switch).count() as u64;
    assert!((1..=1 + start.elapsed().as_secs()).contains(&switches));
}

#[test]
fn a_process_cannot_churn_through_the_hosts_rmids() {
    let folder = furnished();
    let broker = Broker::start_with(&folder, |serve| serve.arg("--rmids=3"));
    let (mut peer, start) = (broker.greeted(), Instant::now());
    for _ in 0..6 {
        peer.assign(std::process::id(), 0);
        let groups = fs::read_dir(folder.path().join("resctrl/mon_groups"));
        assert_eq!(groups.unwrap().count(), 1);
        peer.send(RESET_DEVICE, &[]);
    }
    // Four at once, and then four a second.
    assert!(start.elapsed() >= Duration::from_millis(500));
}

#[test]
fn it_tells_systemd_once_it_listens_and_takes_the_descriptors_that_it_may() {
    let folder = TempDir::new().unwrap();
    let address = folder.path().join("notify");
    let systemd = UnixDatagram::bind(&address).unwrap();
    let broker = Broker::start_with(&folder, |serve| {
        let (current, maximum) = (Some(16), Some(256));
        let limit = move || Ok(setrlimit(Resource::Nofile, Rlimit { current, maximum })?);
        // SAFETY: the closure makes one system call.
        unsafe { serve.env("NOTIFY_SOCKET", &address).pre_exec(limit) }
    });
    let mut state = [0; 8];
    systemd.set_read_timeout(Some(PATIENCE)).unwrap();
    systemd.recv(&mut state).unwrap();
    assert_eq!(&state, b"READY=1\n");
    let mut clients: Vec<_> = (0..16).map(|_| broker.greeted()).collect();
    assert!(clients.iter_mut().all(Peer::is_served));
}

#[test]
fn an_event_from_the_broker_is_not_passed_on_to_other_programs() {
    let folder = TempDir::new().unwrap();
    let socket = folder.path().join("socket");
    // This host may have no counters, so a stand-in hands over some other descriptor.
    let listener = UnixListener::bind(&socket).unwrap();
    thread::spawn(move || {
        let (mut stream, mut header) = (listener.accept().unwrap().0, [0; 12]);
        while stream.read_exact(&mut header).is_ok() {
            let [request, _, size]: [u32; 3] = zerocopy::transmute!(header);
            let mut body = vec![0; size as usize];
            stream.read_exact(&mut body).unwrap();
            let (body, files) = match request {
                GET_FEATURES => (words(&[1 << 30, 0]), vec![]),
                GET_PROTOCOL_FEATURES => (PROTOCOL_FEATURES.to_le_bytes().into(), vec![]),
                SET_PROTOCOL_FEATURES => continue,
                GET_CONFIG => (
                    [&body[..12], b"vpmu\0\0\0\x02\x01\0\0\0\0"].concat(),
                    vec![],
                ),
                GET_SHARED_OBJECT => (vec![], vec![listener.as_raw_fd()]),
                _ => (words(&[0, 0]), vec![]),
            };
            let header = words(&[request, 5, body.len().try_into().unwrap()]);
            stream.send_with_fds(&[&header[..], &body], &files).unwrap();
        }
    });
    let (event, modes) = (Event::Cycles, Modes::USER);
    let client = Client::connect(&socket).unwrap();
    let event = client.open(Selection { event, modes }, 1).unwrap();
    assert_eq!(fcntl_getfd(event), Ok(FdFlags::CLOEXEC));
}
