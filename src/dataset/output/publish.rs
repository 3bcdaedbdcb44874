//! The output path holds a whole result or nothing.
//!
//! Files are written in a hidden folder beside it, which rank 0 keeps locked:
//!
//! ```text
//! .NAME.rankwire/lock
//! .NAME.rankwire/new-XXXXXX/    this run's files, renamed to NAME at the end
//! .NAME.rankwire/previous/      the result that is being replaced, between the two renames
//! ```
//!
//! A run that gets the lock knows that whatever else is there was left by a killed one.

use std::ffi::OsString;
use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::record::{Record, SUCCESS};
use crate::dataset::at;
use crate::error::{Error, Result};

const LOCK: &str = "lock";
const PREVIOUS: &str = "previous";

/// Where the output is to go.
pub(in crate::dataset) struct Target {
    /// Absolute, and with links resolved.
    pub path: PathBuf,
    overwrite: bool,
}

/// A run's hold on its target. Dropping it removes all that was not published.
pub(in crate::dataset) struct Staging {
    target: Target,
    hidden: PathBuf,
    pub files: PathBuf,
    /// `None` on a file system that has no locks.
    lock: Option<File>,
}

fn resolve(path: &Path) -> std::io::Result<PathBuf> {
    match (path.canonicalize(), path.parent().zip(path.file_name())) {
        (Err(error), Some((parent, name))) if error.kind() == ErrorKind::NotFound => {
            match path.read_link() {
                Ok(link) => resolve(&parent.join(link)),
                Err(_) => Ok(resolve(parent)?.join(name)),
            }
        }
        (resolved, _) => resolved,
    }
}

fn sync_folder(folder: &Path) -> Result<()> {
    File::open(folder).and_then(|folder| folder.sync_all()).map_err(at(folder))
}

impl Target {
    pub fn new(output: &Path, overwrite: bool) -> Result<Self> {
        let path = std::path::absolute(output)
            .and_then(|path| resolve(&path.components().collect::<PathBuf>()))
            .map_err(at(output))?;
        Ok(Self { path, overwrite })
    }

    fn parent(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    /// Fails unless the output may be put here. Gives whether a result must be moved aside first.
    pub fn check(&self) -> Result<bool> {
        let refuse =
            |why: &str| Err(Error::Invalid(format!("the output {} {why}", self.path.display())));
        let metadata = match self.path.metadata() {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(false),
            metadata => metadata.map_err(at(&self.path))?,
        };
        if !metadata.is_dir() {
            return refuse("exists and is not a folder");
        }
        let mut occupied = false;
        for entry in fs::read_dir(&self.path).map_err(at(&self.path))? {
            let entry = entry.map_err(at(&self.path))?;
            if !self.overwrite {
                return refuse(
                    "is not empty; choose another folder, or replace an earlier result with --overwrite",
                );
            }
            let metadata = entry.metadata().map_err(at(&entry.path()))?;
            let is_marker = entry.file_name() == SUCCESS && metadata.len() == 0;
            if !(metadata.is_file() && (is_marker || Record::read(&entry.path()).is_some())) {
                return refuse(&format!(
                    "holds {:?}, which rankwire did not write, so --overwrite will not replace it",
                    entry.file_name()
                ));
            }
            occupied = true;
        }
        if occupied && metadata.permissions().readonly() {
            return refuse("is read-only, so --overwrite will not replace it");
        }
        if self.parent().metadata().map_err(at(self.parent()))?.dev() != metadata.dev() {
            return refuse(
                "is a mount point, which cannot be replaced by a rename; use a folder inside it",
            );
        }
        Ok(occupied)
    }

    /// Takes the lock, clears up after a killed run, and makes the folder for this run's files.
    pub fn stage(self) -> Result<Staging> {
        let mut name = OsString::from(".");
        name.extend([self.path.file_name().unwrap_or_default(), ".rankwire".as_ref()]);
        let hidden = self.parent().join(name);
        let lock = lock(&hidden, &self.path)?;
        let files =
            hidden.join(format!("new-{:016x}", fastrand::u64(..) ^ u64::from(std::process::id())));
        let staging = Staging { target: self, hidden, files, lock };
        staging.clear()?;
        staging.target.check()?;
        fs::create_dir(&staging.files).map_err(at(&staging.files))?;
        Ok(staging)
    }
}

fn lock(hidden: &Path, output: &Path) -> Result<Option<File>> {
    let path = hidden.join(LOCK);
    loop {
        fs::create_dir_all(hidden)
            .map_err(|cause| at(output)(format!("cannot make a folder beside it: {cause}")))?;
        if hidden.is_symlink() {
            return Err(at(hidden)("this name is rankwire's own, and must not be a link"));
        }
        let file = match File::options().append(true).create(true).open(&path) {
            // A run that was just ending has removed the folder, or below, the file.
            Err(error) if error.kind() == ErrorKind::NotFound && !path.is_symlink() => continue,
            file => file.map_err(at(&path))?,
        };
        match file.try_lock() {
            Ok(())
                if path.metadata().ok().map(|found| found.ino())
                    != Some(file.metadata().map_err(at(&path))?.ino()) => {}
            Ok(()) => return Ok(Some(file)),
            Err(TryLockError::WouldBlock) => {
                return Err(at(output)("another run of rankwire is writing to it"));
            }
            Err(TryLockError::Error(_)) => return Ok(None),
        }
    }
}

impl Staging {
    /// Puts the files in place. They must have been synced.
    pub fn publish(&self) -> Result<()> {
        let (output, marker) = (&self.target.path, self.files.join(SUCCESS));
        File::create(&marker).and_then(|marker| marker.sync_all()).map_err(at(&marker))?;
        let permissions = output.metadata().map(|existing| existing.permissions());
        sync_folder(&self.files)?;
        // The user may have put something there during the run.
        if self.target.check()? {
            fs::rename(output, self.hidden.join(PREVIOUS)).map_err(at(output))?;
        }
        fs::rename(&self.files, output).map_err(at(output))?;
        // The result stands now, so nothing may fail the run any more.
        let kept = permissions.map_or(Ok(()), |permissions| {
            fs::set_permissions(output, permissions).map_err(at(output))
        });
        if let Err(error) = kept.and(sync_folder(self.target.parent())) {
            tracing::warn!(%error, "the output is in place, but may lack its permissions or not outlive a power cut");
        }
        Ok(())
    }

    /// Puts back a result that has no successor, and removes everything else but the lock.
    fn clear(&self) -> Result<()> {
        let (previous, output) = (self.hidden.join(PREVIOUS), &self.target.path);
        if previous.exists() {
            // It is renamed before it is removed, so that a part of it is never put back.
            let succeeded = output.join(SUCCESS).exists();
            fs::rename(&previous, if succeeded { &self.files } else { output })
                .map_err(at(&previous))?;
        }
        for entry in fs::read_dir(&self.hidden).map_err(at(&self.hidden))? {
            let path = entry.map_err(at(&self.hidden))?.path();
            // Without a lock, other folders may belong to a run that is still going.
            let is_staged =
                path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"new-"));
            if path == self.files || (self.lock.is_some() && is_staged) {
                fs::remove_dir_all(&path).map_err(at(&path))?;
            }
        }
        Ok(())
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        match self.clear() {
            // This fails if another run has just begun, and the folder is then that run's.
            Ok(()) => drop(
                fs::remove_file(self.hidden.join(LOCK)).and_then(|()| fs::remove_dir(&self.hidden)),
            ),
            Err(error) => tracing::warn!(%error, "could not clear up; the next run will"),
        }
    }
}

/// Shows that this rank sees the folder that rank 0 made.
pub(in crate::dataset) fn check_staging_visible(files: &Path) -> Result<()> {
    let missing =
        |cause| at(files)(format!("{cause}; all ranks must share the output's file system"));
    fs::read_dir(files).map(drop).map_err(missing)
}
