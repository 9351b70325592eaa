//! The user's cache folder.
//!
//! Everything in it is built under a lock and a `.part` name, then renamed. So whatever has its
//! final name is whole, however runs overlap or end, and using it takes no lock.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, io};

use anyhow::{Context, Result};
use indicatif::ProgressBar;
use sha2::{Digest, Sha256};

/// The SHA-256 of `data`, in hexadecimal.
pub fn sha256(data: impl AsRef<[u8]>) -> String {
    format!("{:x}", Sha256::digest(data))
}

/// The folder that holds downloads and what is built from them.
pub struct Cache {
    root: PathBuf,
}

impl Cache {
    /// `$VPMU_CACHE_DIR`, or `vpmu` in the XDG cache folder.
    pub fn locate() -> Result<Self> {
        let variable = |name| {
            env::var_os(name)
                .filter(|value| !value.is_empty())
                .map(PathBuf::from)
        };
        let root = variable("VPMU_CACHE_DIR")
            .or_else(|| Some(variable("XDG_CACHE_HOME")?.join("vpmu")))
            .or_else(|| Some(env::home_dir()?.join(".cache/vpmu")))
            .context("there is no home folder to keep a cache in; set VPMU_CACHE_DIR")?;
        Ok(Self {
            root: std::path::absolute(root)?,
        })
    }

    /// Where the cache is.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// The file or folder `name`, which `create` makes at the path it is given if it is missing.
    pub fn get(&self, name: &str, create: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
        let path = self.root.join(name);
        if path.exists() {
            return Ok(path);
        }
        let part = self.root.join(format!("{name}.part"));
        let _lock = self.lock(name).with_context(|| {
            format!(
                "cannot write to the cache {} (VPMU_CACHE_DIR moves it)",
                self.root.display()
            )
        })?;
        if !path.exists() {
            remove(&part)?;
            fs::create_dir_all(part.parent().unwrap_or(&self.root))?;
            if let Err(error) = create(&part).and_then(|()| Ok(sync(&part)?)) {
                remove(&part)?;
                return Err(error);
            }
            fs::rename(&part, &path)?;
        }
        Ok(path)
    }

    /// A file that holds `contents`, named after them.
    pub fn file(&self, extension: &str, contents: &[u8]) -> Result<PathBuf> {
        let name = format!("files/{:.16}.{extension}", sha256(contents));
        self.get(&name, |path| Ok(fs::write(path, contents)?))
    }

    fn lock(&self, name: &str) -> io::Result<File> {
        let folder = self.root.join("locks");
        fs::create_dir_all(&folder)?;
        let file = File::create(folder.join(name.replace('/', "-")))?;
        if file.try_lock().is_err() {
            // Like the progress bars, this shows only on a terminal.
            let waiting =
                ProgressBar::new_spinner().with_message("Waiting for another vpmu's download");
            waiting.enable_steady_tick(Duration::from_millis(100));
            file.lock()?;
            waiting.finish_and_clear();
        }
        Ok(file)
    }
}

fn remove(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(_) => Ok(()),
    }
}

/// Without this, a power cut could leave an empty file under a final name.
fn sync(path: &Path) -> io::Result<()> {
    let kind = path.symlink_metadata()?.file_type();
    if kind.is_dir() {
        fs::read_dir(path)?.try_for_each(|entry| sync(&entry?.path()))
    } else if kind.is_file() {
        File::open(path)?.sync_data()
    } else {
        Ok(())
    }
}
