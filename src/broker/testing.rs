//! One connection without a listener, for the fuzzer.

use std::collections::BTreeSet;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Instant;

use super::peer::Process;
use super::{Bucket, Connection, Host, LOG_RATE, Peer, Policy, Resctrl, session};

/// How the names of the groups of the client at the other end of `stream` begin.
pub fn prefix(stream: &UnixStream) -> String {
    let Process { id, start } = Peer::of(stream).unwrap().process;
    format!("vpmu-{id}-{start}-")
}

/// Serves that client until it leaves, and returns the log. The host has no events to open.
pub fn serve(policy: Policy, stream: UnixStream) -> Vec<String> {
    let (log, lines) = mpsc::channel();
    let connection = Arc::new(Connection::new(Peer::of(&stream).unwrap(), stream));
    let host = Host {
        resctrl: Resctrl::new(&policy.resctrl),
        policy,
        events: BTreeSet::new(),
        connections: Mutex::new(vec![Arc::downgrade(&connection)]),
        log: Box::new(move |line| log.send(line.to_owned()).unwrap()),
        log_ration: Mutex::new(Bucket::new(LOG_RATE, Instant::now())),
    };
    session::serve(&host, &connection);
    lines.try_iter().collect()
}
