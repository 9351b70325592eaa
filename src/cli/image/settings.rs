//! The shell text that tells `images/init` what to do.

use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::new_root;
use super::userland::WORK;
use crate::cli::options::RunOptions;
use crate::cli::output::quote;
use crate::cli::root::Root;
use crate::cli::tool::Tool;
use crate::cli::transport::Protocol;
use crate::profile::Arch;

fn assignment(name: &str, value: &[u8]) -> Vec<u8> {
    [name.as_bytes(), b"=", &quote(value), b"\n"].concat()
}

/// The settings for every run.
pub fn of(
    options: &RunOptions,
    root: Option<&Root>,
    protocol: &Protocol,
    modules: &[String],
    tool: Option<&Tool>,
) -> Vec<u8> {
    let work = root.map_or(Path::new(WORK), |root| &root.work);
    let mut text = protocol.settings().into_bytes();
    text.extend(assignment("modules", modules.join(" ").as_bytes()));
    text.extend(assignment("work", work.as_os_str().as_bytes()));
    text.extend(b"job() {\n");
    let mut line = |start: &str, words: &[OsString]| {
        text.extend(start.bytes());
        for word in words {
            text.push(b' ');
            text.extend(quote(word.as_bytes()));
        }
        text.push(b'\n');
    };
    let inherited = root.map(Root::environment).unwrap_or_default();
    line("export HOME", &[&inherited[..], &options.env].concat());
    if root.is_some() && tool.is_none() {
        line(&format!("PATH={}:$PATH", new_root::PROGRAMS), &[]);
    }
    match &options.command[..] {
        command if let Some(tool) = tool => line("", &[&tool.words[..], command].concat()),
        [] if protocol.interactive => {
            let size = rustix::termios::tcgetwinsize(io::stdin())
                .map_or((0, 0), |size| (size.ws_row, size.ws_col));
            line("exec <>/dev/console >&0 2>&0", &[]);
            line(&format!("stty rows {} cols {}", size.0, size.1), &[]);
            let shell = root.map_or("ash", |_| "/bin/sh");
            line("exec setsid cttyhack", &[shell.into()]);
        }
        [] => line("launch sh", &[]),
        command => line("launch", command),
    }
    line("}", &[]);
    text
}

/// What a run under a [`Tool`] has besides. `perf` is the words that run it.
pub fn for_tool(perf: &str, arch: Arch, root: Option<&Root>) -> Vec<u8> {
    let advice = match root {
        Some(_) => "",
        None => "; --root host shows it the host's files, and --copy brings some in",
    };
    [
        assignment("_vpmu_perf", perf.as_bytes()),
        assignment("_vpmu_arch", arch.to_string().as_bytes()),
        assignment("_vpmu_advice", advice.as_bytes()),
        include_bytes!("../../../images/measure").into(),
    ]
    .concat()
}
