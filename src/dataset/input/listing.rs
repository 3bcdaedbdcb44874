//! From the user's paths to a sorted list of files, with the values of their Hive folders.

use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};
use walkdir::{DirEntry, WalkDir};

use super::tables::refuse_table;
use crate::dataset::{Control, MAX_FILES, at};
use crate::error::{Error, Result};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(in crate::dataset) struct InputFile {
    path: OsString,
    pub bytes: u64,
    /// The `name=value` folders between the user's path and the file. `None` is Hive's null.
    pub hive: Vec<(String, Option<String>)>,
}

impl InputFile {
    pub fn path(&self) -> &Path {
        self.path.as_ref()
    }
}

/// Lists the files of `inputs`, none of which may lie in `output`.
pub(in crate::dataset) fn list(
    inputs: &[PathBuf],
    output: &Path,
    control: &Control,
) -> Result<Vec<InputFile>> {
    let (mut files, mut seen, mut cleared) =
        (Vec::new(), FxHashSet::default(), FxHashSet::default());
    let is_in_hive_folder =
        |input: &&PathBuf| input.iter().any(|name| name.as_encoded_bytes().contains(&b'='));
    if let [first, _, ..] = inputs.iter().filter(is_in_hive_folder).collect::<Vec<_>>()[..] {
        tracing::warn!(input = %first.display(), "only name=value folders below an input become columns; name the folder above them to keep these");
    }
    for input in inputs {
        let real = input.canonicalize().map_err(at(input))?;
        if real.is_dir() {
            // A file that is named outright is taken at the user's word.
            real.ancestors()
                .filter(|&folder| cleared.insert(folder.to_owned()))
                .try_for_each(refuse_table)?;
        }
        let root = std::path::absolute(input).map_err(at(input))?;
        let mut found = false;
        let walk = WalkDir::new(&root).follow_links(true).sort_by_file_name().into_iter();
        for entry in walk.filter_entry(|entry| entry.depth() == 0 || !is_hidden(entry.path())) {
            control.check()?;
            let entry = match entry {
                Ok(entry) => entry,
                // The loop leads back to files that are listed anyway.
                Err(error) if error.loop_ancestor().is_some() => continue,
                Err(error) if error.depth() > 0 && error.path().is_some_and(is_hidden) => continue,
                Err(error) => {
                    return Err(at(error.path().unwrap_or(input))(
                        error.io_error().map_or(error.to_string(), ToString::to_string),
                    ));
                }
            };
            let path = entry.path();
            if entry.file_type().is_dir() {
                refuse_table(path)?;
                continue;
            }
            let (real, metadata) =
                (path.canonicalize().map_err(at(path))?, entry.metadata().map_err(at(path))?);
            if !metadata.is_file() {
                return Err(at(path)("not a regular file"));
            }
            if real.starts_with(output) {
                let (output, path) = (output.display(), path.display());
                return Err(Error::Invalid(format!(
                    "the output folder {output} holds the input {path}; choose another"
                )));
            }
            found = true;
            if seen.insert(real) {
                files.push(InputFile {
                    path: path.into(),
                    bytes: metadata.size(),
                    hive: hive_values(&root, &entry)?,
                });
            }
            if files.len() > MAX_FILES {
                return Err(Error::Invalid(format!(
                    "the input has more than {MAX_FILES} files, which is the limit"
                )));
            }
        }
        if !found {
            return Err(at(input)(
                "the folder holds no files (names that begin with . or _ are skipped)",
            ));
        }
    }
    files.sort_by(|a, b| a.path().cmp(b.path()));
    Ok(files)
}

/// Spark reads a Hive folder whatever its column is called, and so do we.
fn is_hidden(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
    name.starts_with(b".") || (name.starts_with(b"_") && !(name.contains(&b'=') && path.is_dir()))
}

fn hive_values(root: &Path, file: &DirEntry) -> Result<Vec<(String, Option<String>)>> {
    let folders = file.path().strip_prefix(root).ok().and_then(Path::parent).into_iter().flatten();
    let decode = |bytes| {
        percent_encoding::percent_decode(bytes)
            .decode_utf8()
            .map(String::from)
            .map_err(at(file.path()))
    };
    let mut values: Vec<(String, Option<String>)> = Vec::new();
    for folder in folders.map(|folder| folder.as_encoded_bytes()) {
        let Some(equals) =
            folder.iter().position(|&byte| byte == b'=').filter(|&equals| equals > 0)
        else {
            continue;
        };
        let (name, value) = (decode(&folder[..equals])?, decode(&folder[equals + 1..])?);
        if values.iter().any(|(other, _)| *other == name) {
            return Err(at(file.path())(format!("two of its folders give a value for {name:?}")));
        }
        values.push((name, (value != "__HIVE_DEFAULT_PARTITION__").then_some(value)));
    }
    Ok(values)
}

/// Shows that this rank sees the same files as the one that listed them.
pub(in crate::dataset) fn check_visible(files: &[InputFile], control: &Control) -> Result<()> {
    files.iter().try_for_each(|file| {
        control.check()?;
        let cause = match file.path().metadata() {
            Ok(metadata) if metadata.size() == file.bytes => return Ok(()),
            Ok(metadata) => {
                format!("it has {} bytes here and {} on rank 0", metadata.size(), file.bytes)
            }
            Err(error) => error.to_string(),
        };
        Err(at(file.path())(format!("{cause}; all ranks must share the file system")))
    })
}
