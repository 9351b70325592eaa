//! A profile is layers of TOML: a base, a file that extends it, and overrides. Each layer keeps
//! its text, so that an error can name the line that it comes from.

use std::collections::BTreeSet;
use std::path::Path;

use toml::de::{DeTable, DeValue};
use toml::{Table, Value};

use super::{BUILTIN, Error, input};

const MAX_FILE_MIB: u64 = 1;
const EXTENDS: &str = "extends";

pub struct Layer {
    origin: Origin,
    text: String,
    pub table: Table,
}

enum Origin {
    File(String),
    Override(String),
}

impl Origin {
    fn place(&self, text: &str, offset: usize) -> String {
        match self {
            Self::File(name) => {
                let line = 1 + text
                    .bytes()
                    .take(offset)
                    .filter(|byte| *byte == b'\n')
                    .count();
                format!("{name}, line {line}")
            }
            Self::Override(assignment) => format!("override {assignment:?}"),
        }
    }
}

impl Layer {
    pub fn builtin(name: &str) -> Result<Self, Error> {
        let wanted = name.to_ascii_lowercase();
        let (nearest, text) = BUILTIN
            .iter()
            .min_by_key(|(known, _)| {
                (
                    !known.contains(&wanted),
                    strsim::damerau_levenshtein(known, &wanted),
                )
            })
            .expect("there are built-in profiles");
        if *nearest != wanted {
            return Err(Error::Unknown {
                name: name.to_owned(),
                nearest,
            });
        }
        Self::parse(Origin::File(wanted), (*text).to_owned())
    }

    pub fn file(path: &Path) -> Result<Self, Error> {
        let text = input::text(path, MAX_FILE_MIB).map_err(|cause| Error::Read {
            path: path.to_owned(),
            cause,
        })?;
        Self::parse(Origin::File(path.display().to_string()), text)
    }

    /// `KEY=VALUE`, in which a value that is not TOML stands for a string.
    pub fn assignment(assignment: &str) -> Result<Self, Error> {
        let origin = Origin::Override(assignment.to_owned());
        let Some((key, value)) = assignment.split_once('=') else {
            return Err(Error::Invalid {
                place: origin.place("", 0),
                message: "expected KEY=VALUE".into(),
            });
        };
        let value = value.trim();
        let value: Value = value.parse().unwrap_or_else(|_| value.into());
        Self::parse(origin, format!("{key} = {value}"))
    }

    fn parse(origin: Origin, text: String) -> Result<Self, Error> {
        match text.parse() {
            Ok(table) => Ok(Self {
                origin,
                text,
                table,
            }),
            Err(error) => {
                let error: toml::de::Error = error;
                let offset = error.span().map_or(0, |span| span.start);
                let start = text
                    .get(..offset)
                    .and_then(|before| before.rfind('\n'))
                    .map_or(0, |end| end + 1);
                let line: String = text[start..]
                    .lines()
                    .next()
                    .unwrap_or_default()
                    .chars()
                    .take(80)
                    .collect();
                Err(Error::Invalid {
                    place: origin.place(&text, offset),
                    message: format!(
                        "{} in `{}`",
                        error.message(),
                        line.replace(char::is_control, " ")
                    ),
                })
            }
        }
    }

    /// The built-in profile that this layer extends.
    pub fn take_base(&mut self) -> Result<Option<Self>, Error> {
        let base = match self.table.remove(EXTENDS) {
            None => return Ok(None),
            Some(Value::String(name)) => Self::builtin(&name).map_err(|error| error.to_string()),
            Some(_) => Err("must be the name of a built-in profile, in quotes".to_owned()),
        };
        base.map(Some)
            .map_err(|message| blame(std::slice::from_ref(self), EXTENDS, &message))
    }

    /// How many parts of the dotted `key` this layer has, and where the last of them is.
    fn find(&self, key: &str) -> (usize, usize) {
        let root = DeTable::parse(&self.text)
            .ok()
            .map(|root| DeValue::Table(root.into_inner()));
        let (mut value, mut found) = (root.as_ref(), (0, 0));
        for part in key.split('.') {
            let Some(child) = value.and_then(|value| value.get(part)) else {
                break;
            };
            (value, found) = (Some(child.get_ref()), (found.0 + 1, child.span().start));
        }
        found
    }
}

/// The layers as one table, in which later ones win key by key.
pub fn merge(layers: &[Layer]) -> Result<Table, Error> {
    let mut merged = Table::new();
    for layer in layers {
        overlay(&mut merged, &layer.table)
            .map_err(|key| blame(std::slice::from_ref(layer), &key, "names a code twice"))?;
    }
    Ok(merged)
}

/// `0xC0`, `0xc0` and `0x0c0` are one key. The error is a dotted key that `above` has twice.
fn overlay(below: &mut Table, above: &Table) -> Result<(), String> {
    let code = |key: &str| {
        let digits = key.strip_prefix("0x").or(key.strip_prefix("0X"))?;
        u64::from_str_radix(digits, 16).ok()
    };
    let mut codes = BTreeSet::new();
    let mut is_repeat = |key: &&String| code(key).is_some_and(|code| !codes.insert(code));
    if let Some(key) = above.keys().find(&mut is_repeat) {
        return Err(key.clone());
    }
    below.retain(|key, _| code(key).is_none_or(|code| !codes.contains(&code)));
    for (key, value) in above {
        let Value::Table(above) = value else {
            below.insert(key.clone(), value.clone());
            continue;
        };
        let mut table = match below.remove(key) {
            Some(Value::Table(table)) => table,
            _ => Table::new(),
        };
        overlay(&mut table, above).map_err(|rest| format!("{key}.{rest}"))?;
        below.insert(key.clone(), table.into());
    }
    Ok(())
}

/// An error about `key`, placed in the last layer that comes nearest to setting it.
pub fn blame(layers: &[Layer], key: &str, message: &str) -> Error {
    let (layer, (_, offset)) = layers
        .iter()
        .map(|layer| (layer, layer.find(key)))
        .max_by_key(|(_, (depth, _))| *depth)
        .expect("a profile has a layer");
    Error::Invalid {
        place: format!(
            "{}, key `{}`",
            layer.origin.place(&layer.text, offset),
            key.escape_debug()
        ),
        message: message.replace(char::is_control, " "),
    }
}
