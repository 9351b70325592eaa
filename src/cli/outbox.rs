//! Unpacking the guest's `/out`. The guest is hostile, and so is its archive.

use std::fs;
use std::io::{self, Read};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use tar::EntryType;

use super::output::note;

/// How many refused members are named.
const NAMED: usize = 10;

/// Unpacks the tar `archive`, of at most `limit` bytes, into `folder`.
///
/// It takes files, folders, and links that lead downwards. It leaves out anything else, with a note.
pub fn unpack(archive: impl Read, folder: &Path, limit: u64) -> Result<()> {
    let mut archive = tar::Archive::new(archive.take(limit));
    // A guest's clock says nothing about the host's.
    archive.set_preserve_mtime(false);
    let mut refused = 0;
    let result = archive.entries()?.try_for_each(|member| -> Result<()> {
        let mut member = member?;
        let name = member.path()?.into_owned();
        match place(&mut member, folder, &name) {
            Err(error) if error.is::<io::Error>() => {
                return Err(error.context(format!("cannot write {name:?}")));
            }
            Err(reason) if refused < NAMED => {
                refused += 1;
                note(format_args!("left {name:?} out of --out: {reason}"));
            }
            _ => {}
        }
        Ok(())
    });
    ensure!(
        archive.into_inner().limit() > 0,
        "the guest's /out is larger than its memory"
    );
    result.with_context(|| format!("cannot bring /out back into {}", folder.display()))
}

/// Writes one member. An error that is no [`io::Error`] is a reason to leave it out.
fn place(member: &mut tar::Entry<impl Read>, folder: &Path, name: &Path) -> Result<()> {
    let target = member.link_name()?.unwrap_or_default().into_owned();
    match member.header().entry_type() {
        EntryType::Directory => drop(enter(folder, name)?),
        EntryType::Regular => drop(member.unpack(locate(folder, name)?)?),
        EntryType::Symlink => {
            ensure!(
                leads_down(&target),
                "it links to {target:?}, which may be outside"
            );
            member.unpack(locate(folder, name)?)?;
        }
        EntryType::Link => {
            let (original, link) = (locate(folder, &target)?, locate(folder, name)?);
            ensure!(
                original != link
                    && original
                        .symlink_metadata()
                        .is_ok_and(|found| found.is_file()),
                "it links to no file"
            );
            // An earlier run may have left one. If it stays, linking says so.
            let _ = fs::remove_file(&link);
            fs::hard_link(original, link)?;
        }
        _ => bail!("it is not a file, a folder or a link"),
    }
    Ok(())
}

fn leads_down(path: &Path) -> bool {
    path.components()
        .all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}

/// The place for the file `name` in `folder`, with real folders above it.
fn locate(folder: &Path, name: &Path) -> Result<PathBuf> {
    let (Some(parent), Some(file)) = (name.parent(), name.file_name()) else {
        bail!("it names no file")
    };
    Ok(enter(folder, parent)?.join(file))
}

/// Creates the folder `name` in `folder`, never by way of a link.
fn enter(folder: &Path, name: &Path) -> Result<PathBuf> {
    ensure!(leads_down(name), "its path leads outside");
    let mut path = folder.to_owned();
    for part in name.components().filter(|part| *part != Component::CurDir) {
        path.push(part);
        match path.symlink_metadata() {
            Ok(found) => ensure!(found.is_dir(), "{path:?} is not a real folder"),
            Err(_) => fs::create_dir(&path)?,
        }
    }
    Ok(path)
}
