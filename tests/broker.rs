//! `vpmu serve` on this host, with clients that misbehave. Each test has a broker of its own.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStderr, Command, Stdio};
use std::time::Duration;

use tempfile::TempDir;
use vpmu::source::broker::Client;

const GET_FEATURES: u32 = 1;
const SET_OWNER: u32 = 3;
const SET_VRING_NUM: u32 = 8;
const SET_PROTOCOL_FEATURES: u32 = 16;
const GET_CONFIG: u32 = 24;
const SET_CONFIG: u32 = 25;
const GET_SHARED_OBJECT: u32 = 41;
/// REPLY_ACK, CONFIG and SHARED_OBJECT.
const PROTOCOL_FEATURES: u64 = 1 << 3 | 1 << 9 | 1 << 18;
const PATIENCE: Duration = Duration::from_secs(120);

fn serve(socket: &Path) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_vpmu"));
    command.args(["serve", "--socket"]).arg(socket);
    // No test may touch this host's own groups.
    command
        .arg("--resctrl")
        .arg(socket.with_file_name("resctrl"));
    command.stdin(Stdio::null()).stderr(Stdio::piped());
    command
}

struct Broker {
    process: Child,
    log: BufReader<ChildStderr>,
    socket: PathBuf,
}

impl Broker {
    fn start(folder: &TempDir) -> Self {
        let socket = folder.path().join("socket");
        let mut process = serve(&socket).spawn().unwrap();
        let log = BufReader::new(process.stderr.take().unwrap());
        let mut broker = Self {
            process,
            log,
            socket,
        };
        broker.logs("listening on");
        broker
    }

    #[track_caller]
    fn logs(&mut self, words: &str) {
        let mut lines = (&mut self.log).lines();
        assert!(
            lines.any(|line| line.unwrap().contains(words)),
            "no {words:?}"
        );
    }

    fn connect(&self) -> Peer {
        let stream = UnixStream::connect(&self.socket).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        Peer(stream)
    }

    /// A client that has been through the greeting.
    fn greeted(&self) -> Peer {
        let mut peer = self.connect();
        assert!(peer.is_served());
        peer.send(SET_PROTOCOL_FEATURES, &PROTOCOL_FEATURES.to_le_bytes());
        peer.send(SET_OWNER, &[]);
        peer
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

struct Peer(UnixStream);

impl Peer {
    fn send(&mut self, request: u32, body: &[u8]) {
        let _ = self.0.write_all(&message(request, body));
    }

    fn is_served(&mut self) -> bool {
        self.send(GET_FEATURES, &[]);
        self.0.read_exact(&mut [0; 20]).is_ok()
    }

    #[track_caller]
    fn await_end(mut self) {
        let end = self
            .0
            .read_to_end(&mut Vec::new())
            .map_err(|error| error.kind());
        assert!(
            matches!(end, Ok(_) | Err(ErrorKind::ConnectionReset)),
            "{end:?}"
        );
    }
}

fn words(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

fn message(request: u32, body: &[u8]) -> Vec<u8> {
    [&words(&[request, 1, body.len().try_into().unwrap()]), body].concat()
}

/// Cycles, in both modes.
fn cycles_of(thread: u32) -> Vec<u8> {
    words(&[thread, 0x300, 0, 0])
}

/// Asks to move a thread into the spill group.
fn move_of(thread: u32) -> Vec<u8> {
    [&words(&[0x40, 6, 1, thread])[..], &[0, 1]].concat()
}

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
            (SET_CONFIG, move_of(stranger)),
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
    bystander.send(SET_CONFIG, &move_of(own));
    assert!(bystander.is_served());
}

#[test]
fn a_client_that_stalls_await_end_and_one_that_is_idle_is_not() {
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
