//! A tiny signed Debian mirror on the loopback interface, with what an s390x guest is built from.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::{fs, thread};

use sha2::{Digest, Sha256};
use tempfile::TempDir;

use crate::{exits, fake_qemu, vpmu};

/// Where the kernel's package is.
pub const KERNEL_DEB: &str = "/pool/linux-image-1-s390x.deb";
/// The kernel in it.
pub const KERNEL: &[u8] = b"stands for a kernel";

/// Each package's suite, name, dependencies, and one file.
const PACKAGES: [(&str, &str, &str, &str); 7] = [
    (
        "bookworm-backports",
        "linux-image-s390x",
        "linux-image-1-s390x (= 1)",
        "usr/share/doc/meta",
    ),
    (
        "bookworm-backports",
        "linux-image-1-s390x",
        "initramfs-tools",
        "boot/vmlinuz-1-s390x",
    ),
    (
        "bookworm-backports",
        "linux-perf",
        "libc6, perl:any",
        "usr/bin/perf",
    ),
    ("bookworm", "busybox-static", "libc6", "bin/busybox"),
    ("bookworm", "dash", "libc6", "bin/dash"),
    ("bookworm", "ncurses-base", "libc6", "etc/terminfo/README"),
    ("bookworm", "libc6", "dpkg", "lib/libm.so.6"),
];

/// What the mirror does with a request for [`KERNEL_DEB`].
#[derive(Clone, Copy, Default)]
pub enum Behaviour {
    /// Sends it.
    #[default]
    Whole,
    /// Sends half, and closes the connection.
    Cut,
    /// Sends half, and waits for the client to go.
    Stall,
}

/// What a test can see and change.
#[derive(Default)]
pub struct State {
    pub files: HashMap<String, Vec<u8>>,
    pub requests: Vec<String>,
    pub behaviour: Behaviour,
}

pub struct Mirror {
    pub state: Arc<Mutex<State>>,
    folder: TempDir,
    url: String,
    qemu: PathBuf,
}

impl Mirror {
    pub fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let state = Arc::new(Mutex::new(State {
            files: publish(&folder),
            ..State::default()
        }));
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let shared = state.clone();
        thread::spawn(move || {
            for client in listener.incoming() {
                let state = shared.clone();
                thread::spawn(move || serve(client?, &state));
            }
        });
        let qemu = fake_qemu(folder.path(), "11.1.0");
        Self {
            state,
            folder,
            url,
            qemu,
        }
    }

    /// The cache that [`Self::fetch`] uses. It starts empty.
    pub fn cache(&self) -> PathBuf {
        self.folder.path().join("cache")
    }

    /// `vpmu fetch` from this mirror, trusting its key.
    pub fn fetch(&self) -> Command {
        let mut command = self.command("fetch");
        command.arg("--json");
        command
    }

    /// The command `name`, for a guest from this mirror.
    pub fn command(&self, name: &str) -> Command {
        let mut command = vpmu(&[name, "--pmu", "none", "--arch", "s390x", "--qemu"]);
        command
            .arg(&self.qemu)
            .env("NO_PROXY", "127.0.0.1")
            .env("VPMU_MIRROR", &self.url)
            .env("VPMU_KEYRING", self.folder.path().join("keyring"))
            .env("VPMU_CACHE_DIR", self.cache());
        command
    }

    /// How often `path` has been asked for.
    pub fn requests_for(&self, path: &str) -> usize {
        self.state
            .lock()
            .unwrap()
            .requests
            .iter()
            .filter(|asked| *asked == path)
            .count()
    }
}

fn serve(mut client: TcpStream, state: &Mutex<State>) -> std::io::Result<()> {
    let head: Vec<_> = BufReader::new(&client)
        .lines()
        .map_while(Result::ok)
        .take_while(|line| !line.is_empty())
        .collect();
    let Some(path) = head.first().and_then(|line| line.split(' ').nth(1)) else {
        return Ok(());
    };
    let (body, behaviour) = {
        let mut state = state.lock().unwrap();
        state.requests.push(path.to_owned());
        (
            state.files[path].clone(),
            if path == KERNEL_DEB {
                state.behaviour
            } else {
                Behaviour::Whole
            },
        )
    };
    write!(
        client,
        "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {}\r\n\r\n",
        body.len()
    )?;
    let (first, second) = body.split_at(body.len() / 2);
    client.write_all(first)?;
    match behaviour {
        Behaviour::Whole => client.write_all(second),
        Behaviour::Cut => Ok(()),
        Behaviour::Stall => client.read(&mut [0]).map(drop),
    }
}

/// The mirror's files. Its new key goes to `keyring` in `folder`.
fn publish(folder: &TempDir) -> HashMap<String, Vec<u8>> {
    let gpg = |arguments: &[&str]| {
        let mut gpg = Command::new("gpg");
        gpg.current_dir(folder)
            .env("GNUPGHOME", folder.path())
            .args(["--batch", "--passphrase", ""]);
        exits(0, gpg.args(arguments)).stdout
    };
    gpg(&[
        "--quick-generate-key",
        "Test mirror",
        "ed25519",
        "sign",
        "never",
    ]);
    fs::write(folder.path().join("keyring"), gpg(&["--export"])).unwrap();

    let mut files = HashMap::new();
    for suite in ["bookworm", "bookworm-backports"] {
        let mut index = String::new();
        for (_, name, depends, file) in PACKAGES.iter().filter(|package| package.0 == suite) {
            let deb = deb(file);
            index += &format!(
                "Package: {name}\nVersion: 1\nDepends: {depends}\nFilename: pool/{name}.deb\n"
            );
            index += &format!(
                "Size: {}\nSHA256: {:x}\n\n",
                deb.len(),
                Sha256::digest(&deb)
            );
            files.insert(format!("/pool/{name}.deb"), deb);
        }
        let (path, index) = ("main/binary-s390x/Packages.xz", xz(index.as_bytes()));
        let release = format!(
            "Codename: {suite}\nSHA256:\n {:x} {} {path}\n",
            Sha256::digest(&index),
            index.len()
        );
        fs::write(folder.path().join("Release"), release).unwrap();
        files.insert(
            format!("/dists/{suite}/InRelease"),
            gpg(&["--output", "-", "--clearsign", "Release"]),
        );
        files.insert(format!("/dists/{suite}/{path}"), index);
    }
    exits(
        0,
        Command::new("gpgconf")
            .args(["--kill", "gpg-agent"])
            .env("GNUPGHOME", folder.path()),
    );
    files
}

fn deb(file: &str) -> Vec<u8> {
    let mut header = tar::Header::new_gnu();
    header.set_size(KERNEL.len() as u64);
    header.set_mode(0o755);
    let mut data = tar::Builder::new(Vec::new());
    data.append_data(&mut header, file, KERNEL).unwrap();
    let data = xz(&data.into_inner().unwrap());
    let mut deb = ar::Builder::new(Vec::new());
    deb.append(
        &ar::Header::new(b"data.tar.xz".into(), data.len() as u64),
        &data[..],
    )
    .unwrap();
    deb.into_inner().unwrap()
}

fn xz(data: &[u8]) -> Vec<u8> {
    liblzma::encode_all(data, 0).unwrap()
}
