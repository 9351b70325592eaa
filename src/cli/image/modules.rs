//! A kernel's modules. Its image or build folder has them all; a guest gets the few it needs.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use liblzma::read::XzDecoder;
use object::read::elf::ElfFile64;
use object::{Endianness, Object, ObjectSection};

use super::tree::{Node, Tree, file_name};

/// The folder of modules in a kernel's image.
pub const FOLDER: &str = "modules";
/// The list of the modules that are part of the kernel.
pub const BUILT_IN: &str = "modules.builtin";

/// Where in a kernel's image a file called `name` goes, if it is a module.
pub fn place(name: &str) -> Option<PathBuf> {
    (name.ends_with(".ko") || name.ends_with(".ko.xz"))
        .then(|| Path::new(FOLDER).join(normal(name)))
}

/// The kernel does not tell `-` from `_` in a module's name.
fn normal(name: &str) -> String {
    name.replace('-', "_")
}

/// The modules picked for one guest.
pub struct Modules<'a> {
    /// The image or the build folder.
    folder: &'a Path,
    /// The modules of a build folder, which are spread over it.
    built: Vec<PathBuf>,
    picked: BTreeMap<String, Module>,
}

struct Module {
    data: Vec<u8>,
    release: String,
    /// All that it needs, each before its own needs, as `modules.dep` lists them.
    needs: Vec<String>,
}

impl<'a> Modules<'a> {
    /// None yet of the modules of the image at `folder`, or of those `built` in that build folder.
    pub fn new(folder: &'a Path, built: Vec<PathBuf>) -> Self {
        Self {
            folder,
            built,
            picked: BTreeMap::new(),
        }
    }

    /// Like [`Modules::pick`], for a module that the kernel may lack altogether.
    pub fn pick_if_present(&mut self, name: &str) -> Result<bool> {
        Ok(self.path(&normal(name)).is_some() && self.pick(name)?)
    }

    /// Picks the module `name` and those it needs. Returns false if it is built into the kernel.
    pub fn pick(&mut self, name: &str) -> Result<bool> {
        let name = normal(name);
        if self.picked.contains_key(&name) {
            return Ok(true);
        }
        let Some(data) = self.read(&name)? else {
            let built_in = normal(&fs::read_to_string(self.folder.join(BUILT_IN))?);
            let file = format!("{name}.ko");
            ensure!(
                built_in.lines().any(|path| file_name(path) == file),
                "this kernel has no module {name:?}"
            );
            return Ok(false);
        };
        let elf = ElfFile64::<Endianness>::parse(&data[..])?;
        let info = String::from_utf8_lossy(
            elf.section_by_name(".modinfo")
                .context("a module has no .modinfo")?
                .data()?,
        );
        let value = |key| {
            info.split('\0')
                .find_map(|entry| entry.strip_prefix(key))
                .unwrap_or_default()
        };
        let release = value("vermagic=")
            .split(' ')
            .next()
            .unwrap_or_default()
            .to_owned();
        let mut needs = Vec::new();
        for need in value("depends=").split_terminator(',').map(normal) {
            if self.pick(&need)? {
                let chain = [std::slice::from_ref(&need), &self.picked[&need].needs].concat();
                needs.retain(|other| !chain.contains(other));
                needs.extend(chain);
            }
        }
        self.picked.insert(
            name,
            Module {
                data,
                release,
                needs,
            },
        );
        Ok(true)
    }

    /// Adds the picked modules to `tree`, where `modprobe` finds them.
    pub fn install(self, tree: &mut Tree) {
        let mut index = String::new();
        let mut folder = None;
        for (name, module) in self.picked {
            let folder = folder.get_or_insert(format!("lib/modules/{}", module.release));
            let needs: String = module
                .needs
                .iter()
                .map(|need| format!(" {need}.ko"))
                .collect();
            index += &format!("{name}.ko:{needs}\n");
            tree.insert(
                &format!("{folder}/{name}.ko"),
                Node::File(0o644, module.data),
            );
        }
        if let Some(folder) = folder {
            tree.insert(
                &format!("{folder}/modules.dep"),
                Node::File(0o644, index.into()),
            );
        }
    }

    /// The contents of the picked modules, each after those that it needs.
    pub fn in_loading_order(self) -> impl Iterator<Item = Vec<u8>> {
        let mut modules: Vec<_> = self.picked.into_values().collect();
        modules.sort_by_key(|module| module.needs.len());
        modules.into_iter().map(|module| module.data)
    }

    fn path(&self, name: &str) -> Option<PathBuf> {
        let is_it = |path: &&PathBuf| {
            path.file_stem()
                .is_some_and(|stem| normal(&stem.to_string_lossy()) == name)
        };
        let packaged = ["ko", "ko.xz"]
            .map(|extension| self.folder.join(FOLDER).join(format!("{name}.{extension}")));
        self.built
            .iter()
            .filter(is_it)
            .chain(&packaged)
            .find(|path| path.is_file())
            .cloned()
    }

    /// The module's contents. The host decompresses far faster than an emulated guest.
    fn read(&self, name: &str) -> Result<Option<Vec<u8>>> {
        let Some(path) = self.path(name) else {
            return Ok(None);
        };
        let (mut file, mut data) = (File::open(&path)?, Vec::new());
        if path.extension().is_some_and(|extension| extension == "xz") {
            XzDecoder::new(file).read_to_end(&mut data)?;
        } else {
            file.read_to_end(&mut data)?;
        }
        Ok(Some(data))
    }
}
