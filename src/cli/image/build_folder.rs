//! A kernel's build folder, as `make` leaves it.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::config::Config;

/// Each architecture's line in a `.config`, and the file that boots.
const IMAGES: [(&str, &str); 3] = [
    ("CONFIG_X86_64=y", "arch/x86/boot/bzImage"),
    ("CONFIG_ARM64=y", "arch/arm64/boot/Image"),
    ("CONFIG_S390=y", "arch/s390/boot/bzImage"),
];

/// The kernel that was built in `folder`.
pub fn kernel(folder: &Path) -> Result<PathBuf> {
    let name = folder.display();
    let config = Config::read(&folder.join(".config"))
        .with_context(|| format!("{name} is not a kernel's build folder"))?;
    let found = IMAGES.iter().find(|(setting, _)| config.has(setting));
    let (_, image) =
        found.with_context(|| format!("{name} is not configured for x86-64, arm64 or s390"))?;
    let image = folder.join(image);
    ensure!(
        image.is_file(),
        "{} is not built yet; run make",
        image.display()
    );
    Ok(image)
}

/// The modules that were built in `folder`.
pub fn modules(folder: &Path) -> Vec<PathBuf> {
    // A kernel without modules has no list. Since Linux 6.2 it names the object files.
    let list = fs::read_to_string(folder.join("modules.order")).unwrap_or_default();
    list.lines()
        .map(|path| folder.join(path).with_extension("ko"))
        .collect()
}
