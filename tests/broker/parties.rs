//! A `vpmu serve` of one's own, and a client of it that writes its messages byte by byte.

#![allow(dead_code, reason = "the tests and the benchmark each use a part")]

use std::fs;
use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStderr, Command, Stdio};
use std::time::Duration;

use tempfile::TempDir;

pub const GET_FEATURES: u32 = 1;
pub const SET_OWNER: u32 = 3;
pub const SET_VRING_NUM: u32 = 8;
pub const GET_PROTOCOL_FEATURES: u32 = 15;
pub const SET_PROTOCOL_FEATURES: u32 = 16;
pub const GET_CONFIG: u32 = 24;
pub const SET_CONFIG: u32 = 25;
pub const RESET_DEVICE: u32 = 34;
pub const GET_SHARED_OBJECT: u32 = 41;
/// REPLY_ACK, CONFIG, RESET_DEVICE and SHARED_OBJECT.
pub const PROTOCOL_FEATURES: u64 = 1 << 3 | 1 << 9 | 1 << 13 | 1 << 18;
pub const PATIENCE: Duration = Duration::from_secs(120);

pub fn serve(socket: &Path) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_vpmu"));
    command.args(["serve", "--socket"]).arg(socket);
    // No test may touch this host's own groups.
    command
        .arg("--resctrl")
        .arg(socket.with_file_name("resctrl"));
    command.stdin(Stdio::null()).stderr(Stdio::piped());
    command
}

pub struct Broker {
    pub process: Child,
    log: BufReader<ChildStderr>,
    pub socket: PathBuf,
}

impl Broker {
    pub fn start(folder: &TempDir) -> Self {
        Self::start_with(folder, |command| command)
    }

    pub fn start_with(folder: &TempDir, more: impl Fn(&mut Command) -> &mut Command) -> Self {
        let socket = folder.path().join("socket");
        let mut process = more(&mut serve(&socket)).spawn().unwrap();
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
    pub fn logs(&mut self, words: &str) {
        let mut lines = (&mut self.log).lines();
        assert!(
            lines.any(|line| line.unwrap().contains(words)),
            "no {words:?}"
        );
    }

    pub fn connect(&self) -> Peer {
        Peer::connect(&self.socket)
    }

    pub fn greeted(&self) -> Peer {
        Peer::greeted(&self.socket)
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

pub struct Peer(pub UnixStream);

impl Peer {
    pub fn connect(socket: &Path) -> Self {
        let stream = UnixStream::connect(socket).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        Self(stream)
    }

    /// A client that has been through the greeting.
    pub fn greeted(socket: &Path) -> Self {
        let mut peer = Self::connect(socket);
        assert!(peer.is_served());
        peer.send(SET_PROTOCOL_FEATURES, &PROTOCOL_FEATURES.to_le_bytes());
        peer.send(SET_OWNER, &[]);
        peer
    }

    /// Reads that many bytes of the configuration space.
    pub fn read(&mut self, offset: u32, size: u32) -> Vec<u8> {
        let mut body = words(&[offset, size, 0]);
        body.resize(12 + size as usize, 0);
        self.send(GET_CONFIG, &body);
        let mut reply = vec![0; 12 + body.len()];
        self.0.read_exact(&mut reply).unwrap();
        reply.split_off(24)
    }

    /// How many groups it is offered.
    pub fn groups(&mut self) -> u8 {
        self.read(0, 13)[12]
    }

    /// Has a thread moved into a group, and tells whether it was.
    pub fn assign(&mut self, thread: u32, group: u8) -> bool {
        const NEED_REPLY: u8 = 8;

        let (mut request, mut reply) = (message(SET_CONFIG, &move_of(thread, group)), [0; 20]);
        request[4] |= NEED_REPLY;
        self.0.write_all(&request).unwrap();
        self.0.read_exact(&mut reply).unwrap();
        reply[12..] == [0; 8]
    }

    pub fn send(&mut self, request: u32, body: &[u8]) {
        let _ = self.0.write_all(&message(request, body));
    }

    pub fn is_served(&mut self) -> bool {
        self.send(GET_FEATURES, &[]);
        self.0.read_exact(&mut [0; 20]).is_ok()
    }

    #[track_caller]
    pub fn await_end(mut self) {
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

pub fn words(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

pub fn message(request: u32, body: &[u8]) -> Vec<u8> {
    [&words(&[request, 1, body.len().try_into().unwrap()]), body].concat()
}

/// Cycles, in both modes.
pub fn cycles_of(thread: u32) -> Vec<u8> {
    words(&[thread, 0x300, 0, 0])
}

/// Asks to move a thread into a group, which is made if need be.
pub fn move_of(thread: u32, group: u8) -> Vec<u8> {
    [&words(&[0x40, 6, 1, thread])[..], &[group, 1]].concat()
}

/// Gives the broker in `folder` a stand-in for resctrl.
pub fn furnish(folder: &Path) {
    fill(&folder.join("resctrl"));
    fs::create_dir(folder.join("resctrl/mon_groups")).unwrap();
}

/// Makes one of this process's groups there, with the files that the kernel would give it.
pub fn furnish_group(folder: &Path, index: u8) -> PathBuf {
    let stat = fs::read_to_string("/proc/self/stat").unwrap();
    let (id, _) = stat.split_once(' ').unwrap();
    let start = stat
        .rsplit(") ")
        .next()
        .unwrap()
        .split(' ')
        .nth(19)
        .unwrap();
    let group = folder.join(format!("resctrl/mon_groups/vpmu-{id}-{start}-{index}"));
    fill(&group);
    group
}

fn fill(group: &Path) {
    fs::create_dir_all(group.join("mon_data/mon_L3_00")).unwrap();
    fs::write(group.join("mon_data/mon_L3_00/llc_occupancy"), "65536\n").unwrap();
    fs::write(group.join("tasks"), "").unwrap();
}
