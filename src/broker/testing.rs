//! One connection without a listener, for the fuzzer.

use std::collections::BTreeSet;
use std::os::unix::net::UnixStream;
use std::sync::mpsc;

use super::peer::Process;
use super::{Host, Peer, Policy, session};

/// How the names of the groups of the client at the other end of `stream` begin.
pub fn prefix(stream: &UnixStream) -> String {
    let Process { id, start } = Peer::of(stream).unwrap().process;
    format!("vpmu-{id}-{start}-")
}

/// Serves that client until it leaves, and returns the log. The host has no events to open.
pub fn serve(policy: Policy, stream: UnixStream) -> Vec<String> {
    let (log, lines) = mpsc::channel();
    let log = Box::new(move |line: &str| log.send(line.to_owned()).unwrap());
    let host = Host::new(policy, BTreeSet::new(), log);
    let connection = host.admit(Peer::of(&stream).unwrap(), stream).unwrap();
    session::serve(&host, &connection);
    lines.try_iter().collect()
}
