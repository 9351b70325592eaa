//! Guest kernels: Debian's, and the user's files.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use object::read::elf::ElfFile64;
use object::{Architecture, Endianness, Object, ReadCache};

use super::catalog::CATALOG;
use super::config::Config;
use super::modules::{self, Modules};
use super::tree::{canonical, file_name};
use super::{Image, Images, build_folder};
use crate::profile::Arch;

/// The packages that a kernel's metapackage leads to.
const KERNEL_PACKAGES: [&str; 4] = [
    "linux-base-",
    "linux-binary-",
    "linux-image-",
    "linux-modules-",
];

// Documentation/arch/x86/boot.rst.
const X86_SETUP_SECTS: usize = 0x1f1;
const X86_MAGIC: usize = 0x202;
const X86_PAYLOAD_OFFSET: usize = 0x248;
const X86_PAYLOAD_LENGTH: usize = 0x24c;
// Documentation/arch/arm64/booting.rst.
const ARM64_MAGIC: usize = 0x38;
// arch/s390/boot/head.S.
const S390_MAGIC: usize = 0x1_0008;
// drivers/firmware/efi/libstub/zboot-header.S.
const ZBOOT_MAGIC: usize = 4;
const PE_HEADER_OFFSET: usize = 0x3c;

/// A kernel that is ready to boot.
pub struct Kernel {
    /// The file as it was shipped or given.
    pub file: PathBuf,
    /// For Debian's x86-64 kernels, the ELF file inside `file`. It boots sooner, without KASLR.
    pub vmlinux: Option<PathBuf>,
    /// Where it came from, with its modules, unless it is the user's file.
    pub image: Option<Image>,
    /// The user's folder in which it was built, if that was given.
    pub build: Option<PathBuf>,
}

impl Kernel {
    /// Its `.config`, which a bare file lacks.
    pub fn config(&self) -> Result<Option<Config>> {
        let packaged = self.image.as_ref().map(|image| image.folder.join("config"));
        let path = packaged.or_else(|| Some(self.build.as_ref()?.join(".config")));
        path.as_deref().map(Config::read).transpose()
    }

    /// Its modules, none of them picked yet. A bare file has none to pick from.
    pub fn modules(&self) -> Option<Modules<'_>> {
        match (&self.image, &self.build) {
            (Some(image), _) => Some(Modules::new(&image.folder, Vec::new())),
            (None, Some(build)) => Some(Modules::new(build, build_folder::modules(build))),
            (None, None) => None,
        }
    }

    /// The file that boots soonest.
    pub fn quickest(&self) -> &Path {
        self.vmlinux.as_ref().unwrap_or(&self.file)
    }
}

/// The names that `--kernel` takes for `arch`.
pub fn series(arch: Arch) -> Vec<&'static str> {
    CATALOG
        .port(arch)
        .kernels
        .keys()
        .map(String::as_str)
        .collect()
}

/// The series that `choice` names, and its package.
pub(super) fn packaged(
    arch: Arch,
    choice: Option<&OsStr>,
) -> Option<(&'static String, &'static String)> {
    let choice = choice.unwrap_or(CATALOG.default_series.as_ref());
    let mut kernels = CATALOG.port(arch).kernels.iter();
    kernels.find(|(name, _)| {
        choice == name.as_str() || choice.eq_ignore_ascii_case(name) && !Path::new(choice).exists()
    })
}

impl Images<'_> {
    /// The kernel for `arch` that `choice` names: a series, a file or a build folder.
    pub fn kernel(&mut self, arch: Arch, choice: Option<&OsStr>) -> Result<Kernel> {
        let Some((name, package)) = packaged(arch, choice) else {
            return from_file(arch, choice.unwrap_or_default().as_ref());
        };
        let follow = |name: &str| {
            KERNEL_PACKAGES
                .iter()
                .any(|prefix| name.starts_with(prefix))
        };
        let image = self.image(
            &format!("linux-{name}"),
            arch,
            package,
            [(std::slice::from_ref(package), &follow)],
            |archive, [packages], folder| {
                fs::create_dir(folder.join(modules::FOLDER))?;
                archive.unpack(&format!("Linux {name}"), packages, |member| {
                    let path = canonical(&String::from_utf8_lossy(&member.path_bytes()));
                    if let Some(place) =
                        place(&path).filter(|_| member.header().entry_type().is_file())
                    {
                        io::copy(member, &mut File::create(folder.join(place))?)?;
                    }
                    Ok(())
                })?;
                let vmlinuz = fs::read(folder.join("vmlinuz"))
                    .with_context(|| format!("{package} has no kernel"))?;
                if arch == Arch::X86_64 {
                    io::copy(
                        &mut x86_payload(&vmlinuz)?,
                        &mut File::create(folder.join("vmlinux"))?,
                    )?;
                }
                Ok(())
            },
        )?;
        Ok(Kernel {
            file: image.folder.join("vmlinuz"),
            vmlinux: (arch == Arch::X86_64).then(|| image.folder.join("vmlinux")),
            image: Some(image),
            build: None,
        })
    }
}

/// Where in a kernel's image the packaged file `path` goes, if anywhere.
fn place(path: &str) -> Option<PathBuf> {
    let name = file_name(path);
    if !path.starts_with("boot/") && !path.starts_with("usr/lib/modules/") {
        return None;
    }
    let plain = ["vmlinuz", "config", modules::BUILT_IN]
        .into_iter()
        .find(|kind| name.split('-').next() == Some(kind));
    plain.map(PathBuf::from).or_else(|| modules::place(name))
}

/// The decompressed kernel in a bzImage.
fn x86_payload(bzimage: &[u8]) -> Result<Box<dyn Read + '_>> {
    let payload = || {
        let setup = (usize::from(*bzimage.get(X86_SETUP_SECTS)?) + 1) * 512;
        let start = setup + word(bzimage, X86_PAYLOAD_OFFSET)?;
        // The last word is the decompressed size.
        bzimage.get(start..start + word(bzimage, X86_PAYLOAD_LENGTH)?.checked_sub(4)?)
    };
    Ok(match payload() {
        Some(zstd @ [0x28, 0xb5, 0x2f, 0xfd, ..]) => {
            Box::new(ruzstd::decoding::StreamingDecoder::new(zstd)?)
        }
        Some(lz4 @ [0x02, 0x21, 0x4c, 0x18, ..]) => {
            Box::new(lz4_flex::frame::FrameDecoder::new(lz4))
        }
        _ => bail!("Debian's kernel is compressed with neither zstd nor LZ4"),
    })
}

fn word(data: &[u8], offset: usize) -> Option<usize> {
    Some(u32::from_le_bytes(*data.get(offset..)?.first_chunk()?) as usize)
}

fn from_file(arch: Arch, path: &Path) -> Result<Kernel> {
    if path.is_dir() {
        let kernel = from_file(arch, &build_folder::kernel(path)?)?;
        return Ok(Kernel {
            build: Some(path.to_owned()),
            ..kernel
        });
    }
    let name = path.display();
    ensure!(
        path.is_file() || !path.exists(),
        "{name} is not a Linux kernel, nor a regular file"
    );
    let header = header_arch(path).with_context(|| {
        format!(
            "the kernel {name} is neither a series for {arch} ({}) nor a readable file",
            series(arch).join(", ")
        )
    })?;
    let found = header.or_else(|| vmlinux_arch(path));
    let found = found.with_context(|| {
        format!("{name} is not a Linux kernel (a bzImage, an Image or a vmlinux)")
    })?;
    ensure!(
        found == arch,
        "{name} is a kernel for {found}, but the guest's architecture is {arch}"
    );
    ensure!(
        header.is_some() || arch == Arch::X86_64,
        "{name} is a vmlinux, which {arch} cannot boot: take the image in arch/*/boot"
    );
    Ok(Kernel {
        file: path.to_owned(),
        vmlinux: None,
        image: None,
        build: None,
    })
}

/// The architecture whose boot header the file at `path` has.
fn header_arch(path: &Path) -> io::Result<Option<Arch>> {
    let head = |reader: &mut dyn Read| {
        let mut head = Vec::new();
        reader
            .take(S390_MAGIC as u64 + 8)
            .read_to_end(&mut head)
            .map(|_| head)
    };
    let mut start = head(&mut File::open(path)?)?;
    if start.starts_with(b"\x1f\x8b") {
        start = head(&mut flate2::read::GzDecoder::new(File::open(path)?)).unwrap_or_default();
    }
    let has = |offset, magic: &[u8]| {
        start
            .get(offset..)
            .is_some_and(|rest: &[u8]| rest.starts_with(magic))
    };
    let arm64_zboot = has(ZBOOT_MAGIC, b"zimg")
        && word(&start, PE_HEADER_OFFSET).is_some_and(|pe| has(pe, b"PE\0\0\x64\xaa"));
    let signs = [
        (Arch::X86_64, has(X86_MAGIC, b"HdrS")),
        (Arch::Aarch64, has(ARM64_MAGIC, b"ARM\x64") || arm64_zboot),
        (Arch::S390x, has(S390_MAGIC, b"S390EP")),
    ];
    Ok(signs
        .into_iter()
        .find_map(|(arch, found)| found.then_some(arch)))
}

/// The architecture of the file at `path`, if it is an ELF kernel rather than a program or a module.
fn vmlinux_arch(path: &Path) -> Option<Arch> {
    let file = ReadCache::new(File::open(path).ok()?);
    let elf = ElfFile64::<Endianness, _>::parse(&file).ok()?;
    elf.section_by_name(".init.text")
        .filter(|_| elf.entry() != 0)?;
    match elf.architecture() {
        Architecture::X86_64 => Some(Arch::X86_64),
        Architecture::Aarch64 => Some(Arch::Aarch64),
        Architecture::S390x => Some(Arch::S390x),
        _ => None,
    }
}
