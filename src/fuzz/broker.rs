//! A client of the broker, on a socket pair, with a scratch folder in place of resctrl.

use std::fs;
use std::io::{ErrorKind, Read};
use std::net::Shutdown;
use std::num::NonZeroU32;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use vhost::vhost_user::message::FrontendReq as Request;
use vmm_sys_util::sock_ctrl_msg::ScmSocket;
use vmm_sys_util::tempdir::TempDir;
use zerocopy::IntoBytes;

use super::Input;
use crate::broker::{Policy, testing};
use crate::source::broker::wire;

/// Few enough for the socket to hold them, and their replies.
const MOST_MESSAGES: usize = 32;
const HEADER: usize = 12;
// A header's flags.
const VERSION: u32 = 1;
const REPLY: u32 = 4;
const NEED_REPLY: u32 = 8;
/// Groups that are not the client's. Being empty, they could be removed.
const STRANGERS: [&str; 2] = ["vpmu-1-1-0", "other"];

/// A request, and whether a VMM could have sent it.
struct Message {
    bytes: Vec<u8>,
    is_fair: bool,
}

/// Whatever a client sends, the broker keeps none of its descriptors, touches only its groups and
/// threads, and logs a line at most. It answers all of a fair client's requests. Returns the groups
/// into which it moved the client.
pub fn broker(bytes: &[u8]) -> u64 {
    let input = &mut Input::new(bytes);
    let scratch = TempDir::new_with_prefix(std::env::temp_dir().join("vpmu-fuzz")).unwrap();
    let (mut client, server) = UnixStream::pair().unwrap();
    let policy = Policy {
        rmids: *input.pick(&[2, 0, 1, 63, 255]),
        switch_rate: NonZeroU32::new(*input.pick(&[1000, 1, 2])).unwrap(),
        resctrl: scratch.as_path().into(),
        ..Policy::default()
    };
    let (groups, prefix) = (policy.resctrl.join("mon_groups"), testing::prefix(&server));
    let last_group = policy.rmids.min(wire::MAX_GROUPS - 1);
    // Only the kernel would fill a new group with files, so one is there already.
    let index = input.up_to(3_u8);
    let tasks = furnish(&policy.resctrl, &format!("{prefix}{index}"), input);

    let mut messages: Vec<Message> = greeting();
    let is_greeted = !input.one_in(16);
    if !is_greeted {
        messages.truncate(input.up_to(messages.len() - 1));
    }
    messages.extend((0..input.up_to(MOST_MESSAGES)).map(|_| message(input)));
    let mut is_fair = is_greeted;
    let (mut witness, lent) = UnixStream::pair().unwrap();
    for message in &messages {
        let copies = if input.one_in(64) { input.up_to(40) } else { 0 };
        is_fair &= message.is_fair && copies == 0;
        let descriptors = vec![lent.as_raw_fd(); copies];
        (client.send_with_fds(&[&message.bytes[..]], &descriptors)).unwrap();
    }
    drop(lent);
    client.shutdown(Shutdown::Write).unwrap();

    let log: Vec<String> = testing::serve(policy, server);

    assert!(log.len() <= usize::from(!is_fair), "{log:?}");
    assert!(!log.concat().contains(char::is_control), "{log:?}");
    let replies = replies(&mut client);
    assert!(!is_fair || replies == messages.len(), "{replies} replies");
    // Another test may be between fork and exec, with a copy.
    (witness.set_read_timeout(Some(Duration::from_secs(60)))).unwrap();
    assert_eq!(witness.read(&mut [0]).unwrap(), 0, "a descriptor was kept");

    assert!(STRANGERS.iter().all(|name| groups.join(name).exists()));
    for group in fs::read_dir(groups).unwrap() {
        let name = group.unwrap().file_name().into_string().unwrap();
        let own: Option<u8> = name.strip_prefix(&prefix).and_then(|it| it.parse().ok());
        let is_allowed = own.is_some_and(|own| own <= last_group || own == index);
        assert!(is_allowed || STRANGERS.contains(&&*name), "{name}");
    }
    let moved = fs::read_to_string(tasks).unwrap();
    let is_own = || Path::new("/proc/self/task").join(&moved).exists();
    assert!(
        moved.is_empty() || index <= last_group && is_own(),
        "{moved}"
    );
    (!moved.is_empty()).into()
}

/// Makes `root` look like resctrl, with the strangers' groups and one more. Returns its `tasks`.
fn furnish(root: &Path, group: &str, input: &mut Input) -> PathBuf {
    let group = root.join("mon_groups").join(group);
    let reading = *input.pick(&["65536\n", "0\n", "Unavailable\n", ""]);
    for folder in [root, &group] {
        let domain = folder.join("mon_data/mon_L3_00");
        fs::create_dir_all(&domain).unwrap();
        fs::write(domain.join("llc_occupancy"), reading).unwrap();
    }
    for name in STRANGERS {
        fs::create_dir(group.with_file_name(name)).unwrap();
    }
    fs::write(group.join("tasks"), "").unwrap();
    group.join("tasks")
}

/// How many replies there are, all of which must be whole.
fn replies(client: &mut UnixStream) -> usize {
    let mut bytes = Vec::new();
    if let Err(error) = client.read_to_end(&mut bytes) {
        assert_eq!(error.kind(), ErrorKind::ConnectionReset);
    }
    let (mut rest, mut count) = (&bytes[..], 0);
    while !rest.is_empty() {
        let [_, flags, size]: [u32; 3] =
            zerocopy::transmute!(*rest.first_chunk::<HEADER>().unwrap());
        assert_eq!(flags, VERSION | REPLY);
        (rest, count) = (&rest[HEADER + size as usize..], count + 1);
    }
    count
}

fn framed(request: u32, body: &[u8], is_fair: bool) -> Message {
    let header = [
        request,
        VERSION | NEED_REPLY,
        body.len().try_into().unwrap(),
    ];
    let bytes = [header.as_bytes(), body].concat();
    Message { bytes, is_fair }
}

fn greeting() -> Vec<Message> {
    let protocol = wire::PROTOCOL_FEATURES.bits();
    let requests: [(Request, &[u8]); 5] = [
        (Request::GET_FEATURES, &[]),
        (Request::GET_PROTOCOL_FEATURES, &[]),
        (Request::SET_PROTOCOL_FEATURES, protocol.as_bytes()),
        (Request::SET_FEATURES, wire::FEATURES.as_bytes()),
        (Request::SET_OWNER, &[]),
    ];
    let frame = |(request, body): (Request, _)| framed(request.into(), body, true);
    requests.map(frame).into()
}

fn message(input: &mut Input) -> Message {
    let own = std::process::id();
    let thread: u32 = match input.one_in(16) {
        // To perf and to resctrl, 0 is the caller and -1 is everyone.
        true => *input.pick(&[0, u32::MAX, own.wrapping_neg(), own | 1 << 30]),
        false => own,
    };
    let group: u8 = if input.one_in(8) {
        input.any()
    } else {
        input.up_to(3)
    };
    let config = |request: Request, offset: u32, payload: &[u8], is_fair| {
        let header = [offset, payload.len().try_into().unwrap(), 1];
        framed(
            request.into(),
            &[header.as_bytes(), payload].concat(),
            is_fair,
        )
    };
    let mut message = match input.up_to(15_u8) {
        ..6 => {
            let payload = [thread.as_bytes(), &[group, input.up_to(2)]].concat();
            config(
                Request::SET_CONFIG,
                wire::ASSIGNMENT,
                &payload,
                thread == own,
            )
        }
        6..9 => {
            let offset = wire::OCCUPANCY + 8 * u32::from(group);
            config(
                Request::GET_CONFIG,
                offset,
                &[0; 8],
                group < wire::MAX_GROUPS,
            )
        }
        9 => config(
            Request::GET_CONFIG,
            wire::OFFER,
            &[0; size_of::<wire::Offer>()],
            true,
        ),
        10..13 => {
            let name = [thread, input.up_to(9) | (1 + input.up_to(2)) << 8, 0, 0];
            framed(
                Request::GET_SHARED_OBJECT.into(),
                name.as_bytes(),
                thread == own,
            )
        }
        13 => framed(Request::RESET_DEVICE.into(), &[], true),
        14 => framed(Request::SET_OWNER.into(), &[], true),
        _ => framed(input.up_to(48), &input.bytes(48), false),
    };
    if input.one_in(32) {
        let at = input.up_to(message.bytes.len() - 1);
        match input.any() {
            0 => message.bytes.truncate(at + 1),
            bits => message.bytes[at] ^= bits,
        }
        message.is_fair = false;
    }
    message
}
